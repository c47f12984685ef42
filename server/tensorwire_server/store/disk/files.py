"""A tensor's file at one version, and reading it."""

import hashlib
import itertools
import os
import resource
import secrets
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path

import numpy as np

from tensorwire.errors import UnavailableError
from tensorwire_server.core import mappings
from tensorwire_server.core.parts import RowReader
from tensorwire_server.core.spec import BLOCK_BYTES, Array
from tensorwire_server.store.disk import npy
from tensorwire_server.store.disk.checksums import adler32, crc32
from tensorwire_server.store.disk.npy import Layout, Seal
from tensorwire_server.store.disk.system import FormatError, explained, opened, prefetch, reporting

# One more system call costs about as much as copying this many bytes that are not wanted.
GAP_BYTES = 2048
# If a pipe has taken the file's place, a blocking open would wait for ever.
_TO_READ = os.O_RDONLY | os.O_NONBLOCK


class Role(Enum):
    """What this process is to the data folder."""

    WRITER = auto()
    # Another process may append to a file, or replace it.
    READER = auto()
    # A reader that will soon open whatever has taken a file's place.
    FOLLOWER = auto()


def lineage(version: str) -> str:
    """The digits that an append keeps, which tell a file from those that replace it."""
    return version[: npy.VERSION_DIGITS // 2]


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(eq=False)
class Inode:
    """What a file's versions share. Rows that it has never change, and a `put` makes another."""

    path: Path
    role: Role
    # How the store last found or left it, or None during an append.
    stamp: tuple[int, int, int] | None
    identity: str = field(default_factory=lambda: secrets.token_hex(12))
    # While it is open, the rows outlive the file's name.
    fd: int | None = None
    # For good, even if the file is put back: a worker may have kept the other one's rows.
    changed: bool = False
    # Where it is until the writer has finished a commit that a reader already shows.
    draft: Path | None = None

    def keep(self, fd: int) -> None:
        """Keeps the file open, unless that would leave too few descriptors for connections."""
        if self.fd is not None:
            return
        copy = os.dup(fd)  # It gets the lowest number that is free.
        if copy < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            self.fd, self._close = copy, weakref.finalize(self, os.close, copy)
        else:
            os.close(copy)

    def close(self) -> None:
        if self.fd is not None:
            self.fd = None
            self._close()


@dataclass
class _Sums:
    """Of the bytes read so far."""

    crc: int = 0
    # Only for a file with no seal, whose version has to come from its contents.
    adler: int | None = None

    def add(self, data: memoryview) -> None:
        self.crc = crc32(data, self.crc)
        if self.adler is not None:
            self.adler = adler32(data, self.adler)


class TensorFile:
    """Its methods wait for the disk, and any thread may call them."""

    def __init__(self, inode: Inode, layout: Layout, modified_ns: int) -> None:
        self.inode = inode
        self.layout = layout
        self.spec = layout.spec
        self.modified_ns = modified_ns
        self._seal = layout.seal

    @classmethod
    def open(cls, path: Path, role: Role, draft: Path | None = None) -> "TensorFile":
        """Reads the header alone, and keeps the file open."""
        source = draft or path
        with reporting(path):
            if not source.is_file():  # Opening a pipe would wait for ever.
                raise FormatError("is not a regular file")
            with opened(source) as fd:
                status = os.fstat(fd)
                inode = Inode(path, role, stamp_of(status), draft=draft)
                file = cls(inode, npy.read_layout(fd), status.st_mtime_ns)
                inode.keep(fd)
        return file

    @property
    def path(self) -> Path:
        draft = self.inode.draft
        return draft if draft and draft.exists() else self.inode.path

    @property
    def identity(self) -> str:
        """The same through appends, and never the same for another file."""
        return self.inode.identity

    @property
    def seal(self) -> Seal:
        """For a file whose header has none, it is known after `load`."""
        assert self._seal is not None
        return self._seal

    @property
    def lineage(self) -> str | None:
        return lineage(self._seal.version) if self._seal else None

    def continues(self, earlier: "TensorFile") -> bool:
        """Whether, by its header, it is ``earlier`` with more rows or none."""
        if earlier.inode.changed:
            return False
        if self.layout.seal is None:
            return self.inode.stamp == earlier.inode.stamp
        new, old = self.layout, earlier.layout
        alike = new == replace(old, shape=new.shape[:1] + old.shape[1:], seal=new.seal)
        return self.lineage == earlier.lineage and alike and new.shape >= old.shape

    def load(self, out: Array | None = None, earlier: "TensorFile | None" = None) -> None:
        """Reads it all and checks its checksum. The elements go to ``out``, if there is one.

        If it `continues` an ``earlier`` version, only the rows since then are read.
        """
        layout, at, start = self.layout, self.layout.offset, 0
        sums = _Sums() if self._seal else _Sums(adler=1)
        if earlier is not None:
            at, start, sums = earlier.layout.end, earlier.spec.shape[0], _Sums(earlier.seal.crc)
        # Without a seal, a reader cannot tell a writer's append from another program's change.
        with self._reading(check=bool(self._seal) or self.inode.role is Role.WRITER) as fd:
            if out is not None:
                npy.read_into(fd, layout, out[start:] if start else out, start, sums.add)
            else:
                piece = memoryview(bytearray(min(npy.PIECE_BYTES, layout.end - at)))
                for first in range(at, layout.end, npy.PIECE_BYTES):
                    npy.read_bytes(fd, piece[: layout.end - first], first, sums.add)
        if self._seal is None:
            digest = hashlib.sha256(f"{layout.shape} {layout.dtype.str} ".encode())
            digest.update(f"{layout.fortran_order} {sums.crc} {sums.adler}".encode())
            self._seal = Seal(digest.hexdigest()[: npy.VERSION_DIGITS], sums.crc)
        self._check_sum(sums)
        if earlier is not None:
            self.inode.identity = earlier.identity

    def read(self, rows: range | None = None) -> Array:
        """Consecutive rows, or everything."""
        out = mappings.empty(self.spec if rows is None else self.spec.with_rows(len(rows)))
        if rows is None or out.shape == self.spec.shape:
            self.load(out)
        else:
            with self._reading() as fd:
                npy.read_into(fd, self.layout, out, rows.start)
        return out

    def blocks(self) -> Iterator[Array]:
        """All elements, a block of rows at a time. Damage is raised in place of the last block."""
        if self.spec.nbytes <= BLOCK_BYTES:
            yield self.read()
            return
        rows, step, sums = self.spec.shape[0], self.spec.block_rows, _Sums()
        for start in range(0, rows, step):
            out = np.empty((min(step, rows - start), *self.spec.shape[1:]), self.spec.dtype)
            with self._reading() as fd:
                npy.read_into(fd, self.layout, out, start, sums.add)
            if start + step >= rows and not self.layout.fortran_order:
                self._check_sum(sums)
            yield out

    def take(self, indices: Array, read_rows: RowReader | None = None) -> Array:
        """The rows ``indices``, which are all in range."""
        with self._reading() as fd:
            return _take(fd, self.layout, indices, read_rows)

    def hold(self) -> None:
        """Lets readers go on after the file is replaced. If that fails, they will say why."""
        with suppress(OSError), opened(self.path) as fd:
            self.inode.keep(fd)

    def remote(self) -> "RemoteFile":
        return RemoteFile(self.path, self.layout, self.modified_ns)

    def check_unchanged(self) -> None:
        """Refuses to go on if its path now leads to another file, or another program changed it."""
        with self._reading(by_path=True):
            pass

    @contextmanager
    def _reading(self, by_path: bool = False, check: bool = True) -> Iterator[int]:
        """Gives a descriptor, and afterwards makes sure that it was still the same file."""
        fd = None if by_path else self.inode.fd
        try:
            with ExitStack() as reading:
                if fd is None:
                    fd, check = reading.enter_context(opened(self.path, _TO_READ)), True
                if check:  # Also after a failed read, which a change would explain best.
                    reading.callback(self.check_stamp, fd)
                yield fd
        except (OSError, FormatError) as cause:
            if self.inode.role is not Role.FOLLOWER:
                raise explained(cause, self.inode.path) from None
            self.inode.changed = True
            problem = str(explained(cause, self.inode.path))
            raise UnavailableError(f"this replica has to catch up: {problem}") from None

    def check_stamp(self, fd: int) -> None:
        """Raises `FormatError` unless ``fd`` is this file, as the store last left it."""
        inode, stamp = self.inode, self.inode.stamp
        # An append may also begin between the first look at the stamp and the second.
        if stamp and (now := stamp_of(os.fstat(fd))) != stamp and inode.stamp is stamp:
            if inode.role is not Role.WRITER and self._was_appended(fd, stamp, now):
                inode.stamp = now
            else:
                inode.changed = True
        if inode.changed:
            remedy = "" if inode.role is Role.FOLLOWER else "; restart the server to read it"
            raise FormatError(f"was changed by another program{remedy}")

    def _was_appended(self, fd: int, before: tuple[int, ...], now: tuple[int, ...]) -> bool:
        if now[0] != before[0]:
            return False
        layout = npy.read_layout(fd)
        if layout.seal is None:  # The rows of its first append come before its first seal.
            return layout == self.layout and now[1] > layout.end
        return lineage(layout.seal.version) == self.lineage

    def _check_sum(self, sums: _Sums) -> None:
        with reporting(self.inode.path):
            if sums.crc != self.seal.crc:
                raise FormatError("is damaged: its elements do not match their checksum")


def _take(fd: int, layout: Layout, indices: Array, read_rows: RowReader | None) -> Array:
    out = np.empty((len(indices), *layout.shape[1:]), layout.spec.dtype)
    if not out.size:
        return out
    step = max(npy.PIECE_BYTES // max(layout.row_bytes, GAP_BYTES), 1)
    for first in range(0, len(out), step):
        some = slice(first, first + step)
        _gather(fd, layout, indices[some], out[some], read_rows)
    return out


def _gather(fd: int, layout: Layout, rows: Array, out: Array, read_rows: RowReader | None) -> None:
    """Reads rows that lie close together as one range, and others one by one."""
    size, first, last = layout.row_bytes, int(rows.min()), int(rows.max())
    is_large = size > npy.PIECE_BYTES
    if not is_large and (last + 1 - first) * size <= len(rows) * (size + GAP_BYTES):
        span = np.empty((last + 1 - first, *out.shape[1:]), out.dtype)
        npy.read_into(fd, layout, span, first)
        np.take(span, rows - first, axis=0, out=out, mode="clip")  # "raise" would copy once more.
        return
    if is_large or layout.fortran_order:
        for place, row in enumerate(rows.tolist()):
            npy.read_into(fd, layout, out[place : place + 1], row)
        return
    offsets = layout.offset + size * rows.astype(np.int64)
    prefetch(fd, offsets.tolist(), size)
    as_stored = npy.raw_type(layout) == out.dtype
    if read_rows and as_stored and read_rows(fd, offsets, out.reshape(len(out), -1).view(np.uint8)):
        return
    data = b"".join(map(os.pread, itertools.repeat(fd), itertools.repeat(size), offsets.tolist()))
    if len(data) < out.nbytes:
        raise FormatError("is cut short")
    out[...] = np.frombuffer(data, npy.raw_type(layout)).reshape(out.shape)


@dataclass(frozen=True)
class RemoteFile:
    """A version of a file, for another machine to read. Afterwards the server checks the file."""

    path: Path
    layout: Layout
    modified_ns: int

    def read(self, rows: range) -> Array:
        out = mappings.empty(self.layout.spec.with_rows(len(rows)))
        with self._reading() as fd:
            npy.read_into(fd, self.layout, out, rows.start)
        return out

    def take(self, indices: Array, read_rows: RowReader | None = None) -> Array:
        with self._reading() as fd:
            return _take(fd, self.layout, indices, read_rows)

    @contextmanager
    def _reading(self) -> Iterator[int]:
        with reporting(self.path), opened(self.path) as fd:
            if os.fstat(fd).st_mtime_ns < self.modified_ns:
                raise UnavailableError(f"its {self.path.name} is older than the server's")
            yield fd
