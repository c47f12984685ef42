"""The .npy format: reading it in any layout, and writing it in one that can grow in place."""

import io
import os
from dataclasses import dataclass

import numpy as np
from numpy.lib import format as npy_format

from tensorwire.arguments import MAX_RANK, WIRE_TYPES
from tensorwire.casting import check_addressable
from tensorwire_server.core.spec import Array, DType, Shape, Spec

# Files are read and written in pieces that stay in the cache while they are converted.
PIECE_BYTES = 1 << 20
# Room for a header that is padded to a huge page.
MAX_HEADER_BYTES = 2 << 20

# Version 3 differs from 2 only in the encoding of field names, and no supported type has fields.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}


class FormatError(ValueError):
    """A file holds no tensor. The message completes "the file ..."."""


@dataclass(frozen=True)
class Layout:
    """Where a file keeps its elements."""

    shape: Shape
    # With the file's byte order.
    dtype: DType
    fortran_order: bool
    offset: int

    @classmethod
    def of(cls, spec: Spec) -> "Layout":
        """The layout that the store writes."""
        return cls(spec.shape, spec.dtype.newbyteorder("<"), False, len(header(spec)))

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, np.dtype(self.dtype.name))

    @property
    def end(self) -> int:
        return self.offset + self.spec.nbytes


def header(spec: Spec) -> bytes:
    """NumPy pads it for 21 digits of rows, so its length is the same however a tensor grows.

    With at most 32 axes it is within the first 512 bytes, which a disk writes whole or not at all.
    """
    descr = spec.dtype.newbyteorder("<").str
    text = io.BytesIO()
    npy_format.write_array_header_1_0(
        text, {"descr": descr, "fortran_order": False, "shape": spec.shape}
    )
    return text.getvalue()


def read_layout(fd: int) -> Layout:
    """Checks the header, and that the elements are all there. Bytes after them are ignored."""
    start = io.BytesIO(os.pread(fd, MAX_HEADER_BYTES, 0))
    size = os.fstat(fd).st_size  # After the header, which an append writes last.
    try:
        read = _HEADER_READERS[npy_format.read_magic(start)]
        shape, fortran_order, dtype = read(start, max_header_size=MAX_HEADER_BYTES)
        check_addressable("the tensor", shape)
    except Exception:  # Python's parser reads the header, and has many ways to fail.
        raise FormatError("has no valid .npy header") from None
    if dtype.name not in WIRE_TYPES:
        raise FormatError(f"holds the unsupported type {dtype!s:.100}")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise FormatError(f"has the unsupported shape {shape!s:.100}")
    layout = Layout(tuple(map(int, shape)), dtype, fortran_order, start.tell())
    if size < layout.end:
        raise FormatError(f"is cut short: it has {size:,} bytes, and needs {layout.end:,}")
    return layout


def read_into(fd: int, layout: Layout, out: Array, start: int = 0) -> None:
    """Fills ``out`` with the rows from ``start`` on."""
    if not layout.fortran_order:
        _fill(fd, layout, out, start * Spec(layout.shape[1:], layout.dtype).size)
    elif out.shape == layout.shape:
        _fill(fd, layout, out.T, 0)
    else:
        for column, place in enumerate(np.ndindex(*out.T.shape[:-1])):
            _fill(fd, layout, out.T[place], column * layout.shape[0] + start)


def _fill(fd: int, layout: Layout, out: Array, first: int) -> None:
    """Gives ``out``, in row-major order, the file's elements from number ``first`` on."""
    # Any byte but 0 is true, and kernels count on 1.
    dtype = np.dtype(np.uint8) if layout.dtype.kind == "b" else layout.dtype
    at = layout.offset + first * dtype.itemsize
    with np.nditer(
        out,
        flags=["buffered", "external_loop", "zerosize_ok"],
        op_flags=["writeonly"],
        order="C",
        buffersize=min(PIECE_BYTES // dtype.itemsize, out.size),
    ) as pieces:
        for piece in map(np.asarray, pieces):
            data = os.pread(fd, piece.nbytes, at)
            if len(data) < piece.nbytes:
                raise FormatError("is cut short")
            piece[...] = np.frombuffer(data, dtype)
            at += len(data)


def elements(array: Array) -> memoryview:
    """A row-major array's bytes as a file has them. They are copied only on a big-endian host."""
    little = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return little.reshape(-1).view(np.uint8).data
