"""One tensor's file: how it is written, grown and read, so that a crash leaves it whole."""

import errno
import fcntl
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tensorwire.errors import FailedPreconditionError, Reason, ResourceExhaustedError
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store import npy

DRAFT_PATTERN = ".tensorwire-*.tmp"

# No space, no quota, and a limit on the size of a file.
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InDoubtError(FailedPreconditionError):
    """The disk failed in a write's last step, so the file may be as before the write or after."""

    def __init__(self, path: Path, cause: OSError) -> None:
        super().__init__(
            f"{path.name} may or may not hold the last write ({cause.strerror}); restart the "
            "server to read it, or put or delete the name",
            Reason.DAMAGED_FILE,
        )


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turns what the disk and the format raise into errors for the caller."""
    try:
        yield
    except npy.FormatError as error:
        raise FailedPreconditionError(f"{path.name} {error}", Reason.DAMAGED_FILE) from None
    except OSError as error:
        if error.errno in _FULL:
            raise ResourceExhaustedError(
                f"the data folder has no room for {path.name}: {error.strerror}", Reason.DISK_FULL
            ) from None
        raise FailedPreconditionError(f"cannot use {path.name}: {error.strerror}") from None


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def sync(fd: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's own cache.
    else:
        os.fsync(fd)


def _write(fd: int, data: bytes | memoryview, at: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest[: npy.PIECE_BYTES], at)
        rest, at = rest[written:], at + written


def modified_ns(fd: int) -> int:
    return os.fstat(fd).st_mtime_ns


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class TensorFile:
    """A file through its appends. Rows that it has never change; a `put` makes another."""

    def __init__(self, path: Path, layout: npy.Layout, status: os.stat_result) -> None:
        self.path = path
        self.layout = layout
        # Tells this file from all others that have had its path.
        self.identity = secrets.token_hex(12)
        self.modified_ns = status.st_mtime_ns
        # How the store last left it, or None during an append.
        self._stamp: tuple[int, ...] | None = _stamp(status)
        # For good, even if the file is put back: a worker may have kept the other one's rows.
        self._changed = False

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator[tuple["TensorFile", int]]:
        """Also gives a descriptor, whose rows no put, append or delete will change."""
        with reporting(path):
            if not path.is_file():  # Opening a pipe would wait for ever.
                raise npy.FormatError("is not a regular file")
            with opened(path) as fd:
                status = os.fstat(fd)
                yield cls(path, npy.read_layout(fd), status), fd

    def check_unchanged(self) -> None:
        """Refuses to go on with a file that another program has changed or removed."""
        stamp = self._stamp
        with reporting(self.path):
            # An append may also begin between the first look at the stamp and the second.
            if stamp and _stamp(self.path.stat()) != stamp and self._stamp is stamp:
                self._changed = True
            if self._changed:
                raise npy.FormatError(
                    "was changed by another program; restart the server to read it"
                )

    def read(self, spec: Spec, start: int = 0) -> Array:
        """As many rows as ``spec`` has, from ``start`` on."""
        out = np.empty(spec.shape, spec.dtype)
        with self._reading() as fd:
            npy.read_into(fd, self.layout, out, start)
        return out

    def take(self, indices: Array) -> Array:
        spec = self.layout.spec
        out = np.empty((len(indices), *spec.shape[1:]), spec.dtype)
        with self._reading() as fd:
            for place, row in enumerate(indices.tolist()):
                npy.read_into(fd, self.layout, out[place : place + 1], row)
        return out

    @contextmanager
    def _reading(self) -> Iterator[int]:
        with reporting(self.path), opened(self.path) as fd:
            yield fd
        self.check_unchanged()

    def can_grow(self) -> bool:
        """Whether it is laid out as the store would, and no link shares it with another path."""
        with reporting(self.path):
            own = not self.path.is_symlink() and self.path.stat().st_nlink == 1
        ours = self.layout == npy.Layout.of(self.layout.spec)
        return own and ours and os.access(self.path, os.W_OK)

    def grow(self, spec: Spec, rows: Iterable[Array]) -> None:
        """Adds ``rows``, to make ``spec``. They count only once the header says so."""
        with reporting(self.path), opened(self.path, os.O_WRONLY) as fd:
            self._stamp = None
            try:
                self._write_rows(fd, rows)
                try:
                    _write(fd, npy.header(spec), 0)
                    sync(fd)
                except OSError as error:
                    raise InDoubtError(self.path, error) from None
                self.layout, self.modified_ns = npy.Layout.of(spec), modified_ns(fd)
            finally:
                self._stamp = _stamp(os.fstat(fd))

    def _write_rows(self, fd: int, rows: Iterable[Array]) -> None:
        end = self.layout.end
        try:
            for block in rows:
                _write(fd, npy.elements(block), end)
                end += block.nbytes
            os.ftruncate(fd, end)  # A crash may have left more.
            sync(fd)
        except BaseException:
            with suppress(OSError):  # This only gives the space back.
                os.ftruncate(fd, self.layout.end)
            raise


class Draft:
    """A file being written under a hidden name. Closing it removes it, unless it was renamed."""

    def __init__(self, target: Path, spec: Spec) -> None:
        self.target = target
        self.spec = Spec(spec.shape, spec.dtype)
        self._end = len(npy.header(spec))
        self._path = target.with_name(DRAFT_PATTERN.replace("*", secrets.token_hex(12)))
        self._renamed = False
        with reporting(target):
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def write(self, data: bytes | memoryview) -> None:
        """The next bytes of the elements."""
        with reporting(self.target):
            _write(self._fd, data, self._end)
        self._end += len(data)

    def finish(self) -> None:
        with reporting(self.target):
            _write(self._fd, npy.header(self.spec), 0)
            sync(self._fd)

    def rename(self) -> TensorFile:
        with reporting(self.target):
            status = os.fstat(self._fd)
            self._path.replace(self.target)
        self._renamed = True
        return TensorFile(self.target, npy.Layout.of(self.spec), status)

    def close(self) -> None:
        os.close(self._fd)
        if not self._renamed:
            with suppress(OSError):  # The next start would remove it.
                self._path.unlink()
