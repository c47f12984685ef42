"""The .npy format: reading it in any layout, and writing it with a version and a checksum."""

import io
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.lib import format as npy_format

from tensorwire.arguments import MAX_RANK, WIRE_TYPES
from tensorwire.casting import check_addressable
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.store.disk.checksums import crc32
from tensorwire_server.store.disk.system import FormatError

# Files are read and written in pieces that stay in the cache while they are summed or converted.
PIECE_BYTES = 512 << 10
# A disk writes this much whole or not at all. With at most 32 axes, the store's headers fit.
SECTOR_BYTES = 512
# Room for a header that is padded to a huge page.
MAX_HEADER_BYTES = 2 << 20
VERSION_DIGITS = 24

# The magic string and the format's version. Two bytes follow, with the length of the text.
_MAGIC = b"\x93NUMPY\x01\x00"
_TEXT_START = len(_MAGIC) + 2
_ALIGNMENT = 64
_SEALED_TEXT = re.compile(
    rb"\{'descr': '([<|][biuf][1248])', 'fortran_order': False, 'shape': \(([\d, ]*)\)\}"
    rb"#tw2:([0-9a-f]{24}):([0-9a-f]{8}):[0-9a-f]{8} *\n"
)
_STORED_TYPES = {t.str: t for t in (np.dtype(name).newbyteorder("<") for name in WIRE_TYPES)}
# Either end of a seal, so that one damaged byte cannot hide it.
_SEAL_TRACE = re.compile(rb"#tw2:|:[0-9a-f]{8}:[0-9a-f]{8}")
# Version 3 differs from 2 only in the encoding of field names, and no supported type has fields.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}

# Is shown the bytes of a file as they are read.
Observer: TypeAlias = Callable[[memoryview], None]


@dataclass(frozen=True)
class Seal:
    """What the store adds to a header, as a comment."""

    version: str
    # Of the elements' bytes, so an append goes on from it. The header has a checksum of its own.
    crc: int


@dataclass(frozen=True)
class Layout:
    """What a header says."""

    shape: Shape
    # With the file's byte order.
    dtype: DType
    fortran_order: bool
    offset: int
    # None in a file that another program wrote, or the store in format 1.
    seal: Seal | None = None

    @classmethod
    def of(cls, spec: Spec, seal: Seal) -> "Layout":
        """The layout of a new file, whose header has room for any number of rows."""
        layout = cls(spec.shape, spec.dtype.newbyteorder("<"), False, 0, seal)
        longest = replace(layout, shape=(2**63, *spec.shape[1:]))
        return replace(layout, offset=-(-len(header(longest)) // _ALIGNMENT) * _ALIGNMENT)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype.newbyteorder("="))

    @property
    def end(self) -> int:
        return self.offset + self.spec.nbytes

    @property
    def row_bytes(self) -> int:
        return Spec(self.shape[1:], self.dtype).nbytes


def header(layout: Layout) -> bytes:
    """It is padded to the layout's offset, and is longer than that if it does not fit."""
    assert layout.seal is not None
    fields = {"descr": layout.dtype.str, "fortran_order": False, "shape": layout.shape}
    text = f"{fields}#tw2:{layout.seal.version}:{layout.seal.crc:08x}:"
    start = _MAGIC + max(layout.offset - _TEXT_START, 0).to_bytes(2, "little") + text.encode()
    return (start + b"%08x" % crc32(start)).ljust(layout.offset - 1) + b"\n"


def read_layout(fd: int) -> Layout:
    """Checks the header, and that the elements are all there. Bytes after them are ignored."""
    sector = os.pread(fd, SECTOR_BYTES, 0)
    while True:
        try:
            layout = parse_sealed(sector) if _was_sealed(sector) else _read_plain(fd)
            break
        except FormatError:
            # A read that overlaps an append's rewriting of the header can get some of each.
            if sector == (sector := os.pread(fd, SECTOR_BYTES, 0)):
                raise
    size = os.fstat(fd).st_size  # After the header, which an append writes last.
    if size < layout.end:
        raise FormatError(f"is cut short: it has {size:,} bytes, and needs {layout.end:,}")
    return layout


def _was_sealed(sector: bytes) -> bool:
    """Looks only in the header, since a user's elements may be any bytes at all.

    A header ends where its length says, and also at its newline. One byte moves only one of them.
    """
    length = int.from_bytes(sector[len(_MAGIC) : _TEXT_START], "little")
    text = sector[_TEXT_START:]
    return _SEAL_TRACE.search(text, 0, max(length, text.find(b"\n"))) is not None


def parse_sealed(sector: bytes) -> Layout:
    """Accepts only the very bytes that `header` makes of what they say, checksum included."""
    match = _SEALED_TEXT.match(sector, _TEXT_START)
    if match and (dtype := _STORED_TYPES.get(match[1].decode())) is not None:
        shape = tuple(map(int, match[2].replace(b",", b" ").split()))
        layout = Layout(
            shape, dtype, False, match.end(), Seal(match[3].decode(), int(match[4], 16))
        )
        if sector.startswith(header(layout)):
            return _supported(layout)
    raise FormatError("is damaged: its header does not match its checksum")


def _read_plain(fd: int) -> Layout:
    start = os.pread(fd, _TEXT_START + 2, 0)
    # Later versions give the length in four bytes.
    length = int.from_bytes(start[len(_MAGIC) :][: 2 if start.startswith(_MAGIC) else 4], "little")
    text = io.BytesIO(os.pread(fd, len(start) + min(length, MAX_HEADER_BYTES), 0))
    try:
        read = _HEADER_READERS[npy_format.read_magic(text)]
        shape, fortran_order, dtype = read(text, max_header_size=MAX_HEADER_BYTES)
    except Exception:  # Python's parser reads the header, and has many ways to fail.
        raise FormatError("has no valid .npy header") from None
    return _supported(Layout(tuple(map(int, shape)), dtype, fortran_order, text.tell()))


def _supported(layout: Layout) -> Layout:
    try:
        check_addressable("the tensor", layout.shape)
    except ValueError:
        raise FormatError("has no valid .npy header") from None
    if layout.dtype.name not in WIRE_TYPES:
        raise FormatError(f"holds the unsupported type {layout.dtype!s:.100}")
    if len(layout.shape) > MAX_RANK or min(layout.shape, default=0) < 0:
        raise FormatError(f"has the unsupported shape {layout.shape!s:.100}")
    return layout


def read_bytes(fd: int, out: memoryview, at: int, observe: Observer | None = None) -> None:
    while out:
        count = os.preadv(fd, [out[:PIECE_BYTES]], at)
        if not count:
            raise FormatError("is cut short")
        if observe:
            observe(out[:count])
        out, at = out[count:], at + count


def read_into(
    fd: int, layout: Layout, out: Array, start: int = 0, observe: Observer | None = None
) -> None:
    """Fills ``out`` with the rows from ``start`` on."""
    if not layout.fortran_order:
        _fill(fd, layout, out, start * Spec(layout.shape[1:], layout.dtype).size, observe)
    elif out.shape == layout.shape:
        _fill(fd, layout, out.T, 0, observe)
    else:
        for column, place in enumerate(np.ndindex(*out.T.shape[:-1])):
            _fill(fd, layout, out.T[place], column * layout.shape[0] + start, observe)


def _fill(fd: int, layout: Layout, out: Array, first: int, observe: Observer | None) -> None:
    """Gives ``out``, in row-major order, the file's elements from number ``first`` on."""
    dtype = raw_type(layout)
    at = layout.offset + first * dtype.itemsize
    if out.flags.c_contiguous and out.dtype == dtype:
        read_bytes(fd, out.reshape(-1).view(np.uint8).data, at, observe)
        return
    raw = np.empty(min(PIECE_BYTES // dtype.itemsize, out.size), dtype)
    with np.nditer(
        out,
        flags=["buffered", "external_loop", "zerosize_ok"],
        op_flags=["writeonly"],
        order="C",
        buffersize=raw.size,
    ) as pieces:
        for piece in map(np.asarray, pieces):
            read_bytes(fd, raw[: piece.size].view(np.uint8).data, at, observe)
            piece[...] = raw[: piece.size]
            at += piece.nbytes


def raw_type(layout: Layout) -> DType:
    """The type to convert the elements from. Any byte but 0 is true, and kernels count on 1."""
    return np.dtype(np.uint8) if layout.dtype.kind == "b" else layout.dtype


def elements(array: Array) -> memoryview:
    """A row-major array's bytes as a file has them. They are copied only on a big-endian host."""
    little = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return little.reshape(-1).view(np.uint8).data
