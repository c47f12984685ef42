"""The system calls that all of the data folder's code shares, and their errors."""

import errno
import fcntl
import os
import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorwire.errors import (
    FailedPreconditionError,
    Reason,
    ResourceExhaustedError,
    TensorwireError,
)

# No space, no quota, and a limit on the size of a file.
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Less the umask. The group is how replicas and workers of another user share the folder.
NEW_FILE_MODE, NEW_FOLDER_MODE = 0o660, 0o770
_PREFETCH_SAMPLE = 3

# How often this process has synced a file or a folder.
syncs = 0


class FormatError(ValueError):
    """A file does not hold what it should. The message completes "the file ..."."""


@contextmanager
def reporting(*paths: Path) -> Iterator[None]:
    """Turns what the disk and the format raise into errors for the caller."""
    try:
        yield
    except (OSError, FormatError) as cause:
        raise explained(cause, *paths) from None


def explained(cause: OSError | FormatError, *paths: Path) -> TensorwireError:
    if isinstance(cause, FormatError):
        return FailedPreconditionError(f"{listed(*paths)} {cause}", Reason.DAMAGED_FILE)
    if cause.errno in FULL:
        return ResourceExhaustedError(
            f"the data folder has no room for {listed(*paths)}: {cause.strerror}", Reason.DISK_FULL
        )
    return FailedPreconditionError(f"cannot use {listed(*paths)}: {cause.strerror}")


def listed(first: Path, *others: Path) -> str:
    return f"{first.name} and {len(others)} more" if others else first.name


class opened:  # noqa: N801
    """A descriptor for a ``with``. A generator would cost more than the system calls do."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY, mode: int = NEW_FILE_MODE) -> None:
        self._fd = os.open(path, flags, mode)

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)


def allow_many_open_files() -> None:
    """The usual soft limit of 1,024 is for programs that use `select`."""
    with suppress(ValueError):  # macOS refuses its own hard limit.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def write(fd: int, data: bytes | memoryview, at: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, at)
        rest, at = rest[written:], at + written


def prefetch(fd: int, offsets: Sequence[int], size: int) -> None:
    """Asks the disk for all these ranges at once, if a sample shows that they are not cached."""
    if sys.platform == "linux" and len(offsets) > _PREFETCH_SAMPLE:
        if _may_wait(fd, offsets[:: len(offsets) // _PREFETCH_SAMPLE]):
            for at in offsets:
                os.posix_fadvise(fd, at, size, os.POSIX_FADV_WILLNEED)


def _may_wait(fd: int, offsets: Sequence[int]) -> bool:
    if not hasattr(os, "RWF_NOWAIT"):  # Python was built with old headers, as conda-forge's is.
        return True
    try:
        for at in offsets:
            os.preadv(fd, [bytearray(1)], at, os.RWF_NOWAIT)
    except OSError as error:  # Some file systems cannot tell.
        return error.errno == errno.EAGAIN
    return False


def sync(fd: int) -> None:
    global syncs
    syncs += 1
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's own cache.
    else:
        os.fsync(fd)


def sync_path(path: Path) -> None:
    """Makes a file's bytes durable, or a folder's names."""
    with opened(path) as fd:
        sync(fd)
