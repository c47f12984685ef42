"""Cuts the pairs of rows of two batches of matrices into tiles. Only shapes decide how."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorwire_server.core.spec import Array, DType, Shape
from tensorwire_server.ops.streaming import Tile

# The most elements of one operand in a tile, unless a single row has more.
BLOCK_ELEMENTS = 1 << 19
# This many rows of x repay packing the rows of y. Beyond it a tile grows wider instead, so that a
# thread writes long rows of the result, and touches fresh pages that no other thread waits for.
_ENOUGH_ROWS = 256
# Cuts fall on multiples of this, which the register tiles divide.
_GRAIN = 32


def _cut(extent: int, most: int) -> int:
    if most >= extent:
        return extent
    return most - most % _GRAIN if most > _GRAIN else max(most, 1)


class PairTiling:
    """Tiles of at most ``pairs`` pairs over a non-empty ``shape``, which is (*batch, P, R).

    A tile is a part of one matrix, or several whole matrices. It has a slice for each batch axis,
    one for the rows of x, and one for the rows of y.
    """

    def __init__(
        self, shape: Shape, features: int, pairs: int, block_elements: int = BLOCK_ELEMENTS
    ) -> None:
        *batch, height, width = self.shape = shape
        pairs = max(pairs, 1)
        block_rows = max(block_elements // max(features, 1), 1)
        wanted_rows = max(min(math.isqrt(pairs), _ENOUGH_ROWS), pairs // min(width, block_rows))
        rows = _cut(height, min(wanted_rows, block_rows))
        columns = _cut(width, min(pairs // rows, block_rows))
        # How many whole matrices a tile still has room for.
        room = 1
        if (rows, columns) == (height, width):
            room = min(pairs // (height * width), block_rows // max(height, width))
        sizes = [rows, columns]
        for extent in reversed(batch):
            sizes.insert(0, max(min(extent, room), 1))
            room //= extent
        # The extents of a whole tile, and the number of tiles, along each axis.
        self.sizes = tuple(sizes)
        self.counts = tuple(-(-extent // size) for extent, size in zip(shape, sizes, strict=True))
        self.count = math.prod(self.counts)
        self.pairs = math.prod(sizes)
        # The elements of both operands in one tile.
        self.elements = math.prod(sizes[:-2]) * (rows + columns) * features

    def __getitem__(self, number: int) -> Tile:
        tile = []
        for extent, size, count in zip(
            self.shape[::-1], self.sizes[::-1], self.counts[::-1], strict=True
        ):
            number, at = divmod(number, count)
            tile.append(slice(at * size, min((at + 1) * size, extent)))
        return tuple(tile[::-1])

    def __iter__(self) -> Iterator[Tile]:
        return map(self.__getitem__, range(self.count))

    def visits(self, shape: Shape, side: int) -> int:
        """How many tiles hold each row of x (``side`` 0) or y (1), which has ``shape``."""
        batch = zip(self.counts[:-2], shape[:-2], strict=True)
        return self.counts[-1 - side] * math.prod(count for count, extent in batch if extent == 1)


def extents(tile: Tile) -> Shape:
    return tuple(part.stop - part.start for part in tile)


def rows_of(array: Array, tile: Tile, side: int) -> Array:
    """The view of x (``side`` 0) or y (1) that a tile reads. Broadcast axes keep length 1."""
    batch = zip(tile[:-2], array.shape[:-2], strict=True)
    return array[(*(slice(1) if extent == 1 else part for part, extent in batch), tile[side - 2])]


def block_of(array: Array, tile: Tile, side: int, dtype: DType) -> Array:
    """`rows_of`, as a row-major (matrices, rows, features) of ``dtype``. Copies only if it must."""
    rows, batch = rows_of(array, tile, side), extents(tile[:-2])
    if rows.shape[:-2] != batch:
        rows = np.broadcast_to(rows, batch + rows.shape[-2:]).astype(dtype, order="C")
    return stacked(np.ascontiguousarray(rows, dtype))


def flat(out: Array) -> tuple[Array, int]:
    """All that lies from the first entry of ``out`` to its last, and the length of a row there."""
    if out.flags.c_contiguous:
        return out.reshape(-1), out.shape[-1]
    rows = out.reshape(-1, out.shape[-1])
    stride = rows.strides[0] // out.itemsize
    return as_strided(out, ((len(rows) - 1) * stride + out.shape[-1],), (out.itemsize,)), stride


def stacked(array: Array) -> Array:
    """With one batch axis. For a tile of a row-major array, that is a view."""
    return array.reshape(-1, *array.shape[-2:])
