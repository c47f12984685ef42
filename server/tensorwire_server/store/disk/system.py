"""The system calls that all of the data folder's code shares, and their errors."""

import errno
import fcntl
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorwire.errors import FailedPreconditionError, Reason, ResourceExhaustedError

# No space, no quota, and a limit on the size of a file.
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FormatError(ValueError):
    """A file does not hold what it should. The message completes "the file ..."."""


@contextmanager
def reporting(*paths: Path) -> Iterator[None]:
    """Turns what the disk and the format raise into errors for the caller."""
    try:
        yield
    except FormatError as error:
        raise FailedPreconditionError(f"{listed(*paths)} {error}", Reason.DAMAGED_FILE) from None
    except OSError as error:
        if error.errno in FULL:
            raise ResourceExhaustedError(
                f"the data folder has no room for {listed(*paths)}: {error.strerror}",
                Reason.DISK_FULL,
            ) from None
        raise FailedPreconditionError(f"cannot use {listed(*paths)}: {error.strerror}") from None


def listed(first: Path, *others: Path) -> str:
    return f"{first.name} and {len(others)} more" if others else first.name


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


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


def sync(fd: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's own cache.
    else:
        os.fsync(fd)


def sync_path(path: Path) -> None:
    """Makes a file's bytes durable, or a folder's names."""
    with opened(path) as fd:
        sync(fd)
