"""What a commit writes before it counts: a new file under a hidden name, or rows past the last."""

import os
import secrets
import stat
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.disk import npy
from tensorwire_server.store.disk.checksums import crc32
from tensorwire_server.store.disk.files import Inode, Role, TensorFile, stamp_of
from tensorwire_server.store.disk.lock import LockLostError
from tensorwire_server.store.disk.modes import Permissions, created
from tensorwire_server.store.disk.npy import Layout, Seal
from tensorwire_server.store.disk.system import FULL, reporting, sync, sync_path, write

DRAFT_PATTERN = ".tensorwire-*.tmp"


def draft_path(target: Path, version: str) -> Path:
    return target.with_name(DRAFT_PATTERN.replace("*", f"{version}-{target.name}"))


def new_version(lineage: str | None = None) -> str:
    """Random, so that not even a restart uses it again. An append keeps the ``lineage``."""
    lineage = lineage or ""
    return lineage + secrets.token_hex((npy.VERSION_DIGITS - len(lineage)) // 2)


def _write_summing(fd: int, data: bytes | memoryview, at: int, crc: int) -> int:
    view = memoryview(data)
    for start in range(0, len(view), npy.PIECE_BYTES):
        piece = view[start : start + npy.PIECE_BYTES]
        write(fd, piece, at + start)
        crc = crc32(piece, crc)
    return crc


class Draft:
    """A file being written. Closing it removes it, unless a commit has taken it over.

    It gets the permissions of the file that it is ``like``, by default the one that it replaces.
    On a full disk it asks ``make_room`` for some bytes, and tries again if that gives True.
    """

    def __init__(
        self,
        target: Path,
        spec: Spec,
        version: str | None = None,
        like: Path | None = None,
        make_room: Callable[[int], bool] = lambda nbytes: False,
    ) -> None:
        self.target, self._make_room = target, make_room
        self._like = like or target
        self.committed = False
        self.spec = Spec(spec.shape, spec.dtype)
        self.version = version or new_version()
        self._open = ExitStack()
        self._end, self._crc = Layout.of(spec, Seal(self.version, 0)).offset, 0
        self.path = draft_path(target, self.version)
        with reporting(target):
            self._fd = self._open.enter_context(created(self.path, Permissions.of(self._like)))

    def write(self, data: bytes | memoryview) -> None:
        """The next bytes of the elements."""
        self._crc = self._write_at(data, self._end, self._crc)
        self._end += len(data)

    def _write_at(self, data: bytes | memoryview, at: int, crc: int = 0) -> int:
        with reporting(self.target):
            while True:
                try:
                    return _write_summing(self._fd, data, at, crc)
                except OSError as error:
                    if error.errno not in FULL or not self._make_room(len(data)):
                        raise

    def fill(self, blocks: Iterable[Array]) -> None:
        """Writes all the elements, and finishes."""
        for block in blocks:
            self.write(npy.elements(block))
        self.finish()

    def sync(self) -> None:
        """Makes what is written so far durable, which leaves less for `finish` to wait for."""
        with reporting(self.target):
            sync(self._fd)

    def finish(self, spec: Spec | None = None) -> None:
        """``spec`` gives the number of rows, if that was not known at the start."""
        if spec is not None:
            assert (spec.shape[1:], spec.dtype) == (self.spec.shape[1:], self.spec.dtype)
            self.spec = Spec(spec.shape, spec.dtype)
        layout = Layout.of(self.spec, Seal(self.version, self._crc))
        assert self._end == layout.end
        self._write_at(npy.header(layout), 0)
        with reporting(self.target):
            if permissions := Permissions.of(self._like):  # They may have changed during an upload.
                permissions.give_to(self._fd)
            sync(self._fd)
            status = os.fstat(self._fd)
            self._open.close()
        inode = Inode(self.target, Role.WRITER, stamp_of(status), draft=self.path)
        self.file = TensorFile(inode, layout, status.st_mtime_ns)

    def close(self) -> None:
        with suppress(OSError):
            self._open.close()
        if not self.committed:
            with suppress(OSError):  # The next start would remove it.
                self.path.unlink()


class Link:
    """Like a finished `Draft`, but it is another name's sealed file, by a hard link."""

    def __init__(self, target: Path, source: TensorFile, check_lock: Callable[[], None]) -> None:
        self.target, self.source, self._check_lock = target, source, check_lock
        self.committed = False
        self.spec, self.version = source.spec, source.seal.version
        self.path = draft_path(target, self.version)
        os.link(source.path, self.path)
        with ExitStack() as on_failure, reporting(target):
            on_failure.callback(self.close)
            sync_path(self.path)  # The log could redo its header only under its old name.
            on_failure.pop_all()
        inode = Inode(target, Role.WRITER, source.inode.stamp, draft=self.path)
        self.file = TensorFile(inode, source.layout, source.modified_ns)

    def take_over(self) -> None:
        """Once the old name is gone, so that its readers know appends under the new one as ours."""
        inode = self.file.inode = self.source.inode
        inode.path, inode.draft = self.target, None

    def close(self) -> None:
        if not self.committed:
            with suppress(OSError, LockLostError):
                self._check_lock()  # The next writer's link would have the same name.
                self.path.unlink()


def can_grow(file: TensorFile, spec: Spec) -> bool:
    """Whether a sealed header for ``spec`` can replace its own, and no link shares the file."""
    layout, path = file.layout, file.path
    with reporting(path):
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode) or status.st_nlink > 1 or not os.access(path, os.W_OK):
            return False
    if layout.fortran_order or layout.dtype != layout.dtype.newbyteorder("<"):
        return False
    if layout.offset > npy.SECTOR_BYTES:
        return False
    return len(npy.header(replace(layout, shape=spec.shape, seal=file.seal))) == layout.offset


class Tail:
    """Rows being added to a file that `can_grow`. Closing it cuts them off, unless committed.

    Another writer's rows would be in the same place, so it checks the lock before each change.
    """

    def __init__(self, before: TensorFile, check_lock: Callable[[], None]) -> None:
        self.committed = False
        self._before = self.file = before
        self._check_lock = check_lock
        with reporting(before.inode.path):
            # If a pipe has taken the file's place, a blocking open would wait for ever.
            self._fd = os.open(before.path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                before.check_stamp(self._fd)
            except BaseException:
                os.close(self._fd)
                raise
        before.inode.stamp = None

    def fill(self, spec: Spec, version: str, blocks: Iterable[Array]) -> None:
        """The header stays as it is, so the rows do not count yet."""
        before, fd = self._before, self._fd
        end, crc = before.layout.end, before.seal.crc
        for block in blocks:
            self._check_lock()
            crc = _write_summing(fd, npy.elements(block), end, crc)
            end += block.nbytes
        if (status := os.fstat(fd)).st_size > end:  # A crash left more.
            self._check_lock()
            os.ftruncate(fd, end)
            status = os.fstat(fd)
        sync(fd)
        layout = replace(before.layout, shape=spec.shape, seal=Seal(version, crc))
        assert end == layout.end
        # What it will be once it has its header.
        self.file = TensorFile(before.inode, layout, status.st_mtime_ns)

    @property
    def follows_a_seal(self) -> bool:
        """Whether it has bytes, and the header before it a checksum to go on from."""
        before = self._before.layout
        return before.seal is not None and self.file.layout.end > before.end

    def close(self) -> None:
        before = self._before
        if not self.committed:  # This only gives the space back.
            with suppress(OSError, LockLostError):
                self._check_lock()
                os.ftruncate(self._fd, before.layout.end)
        try:
            os.close(self._fd)
            before.inode.stamp = stamp_of(before.path.stat())
        except OSError:
            before.inode.changed = True
