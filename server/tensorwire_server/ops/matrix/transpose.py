"""Permutes the axes of a tensor. The default is NumPy's own strided copy, a box at a time."""

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.matrix.permutation import Boxes, simplified
from tensorwire_server.ops.streaming import Tile, stream

# The elements of a box: it stays in a core's own cache, and its runs span many cache lines.
BOX = 1 << 15
# A box's padded copy, or the tables of its offsets.
BYTES_PER_ELEMENT = 32
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def transpose(ctx: Context, x: Array, axes: Shape, out: Array) -> None:
    """``out = x.transpose(axes)``, for contiguous arrays of any type that are not empty."""
    shape, moves = simplified(x.shape, axes)
    # Only bits are moved, so one kernel serves all the types of a size.
    bits, moved = _UNSIGNED[x.itemsize], [shape[axis] for axis in moves]
    permute(ctx, x.reshape(shape).view(bits), moves, out.reshape(moved).view(bits))


@kernel(numba=".transpose_on_numba", cuda=".transpose_on_cuda")
def permute(ctx: Context, x: Array, axes: Shape, out: Array) -> None:
    """``out = x.transpose(axes)``, for a simplified permutation of unsigned integers."""
    boxes, moved = Boxes.of(x.shape, axes, BOX), x.transpose(axes)
    counts = boxes.counts

    def work(tile: Tile) -> None:
        for number in range(len(boxes))[tile[0]]:
            corner = zip(np.unravel_index(number, counts), boxes.sides, strict=True)
            box = tuple(slice(index * side, (index + 1) * side) for index, side in corner)
            # Rows of a large array may all map to the same few cache sets. Those of a copy do not.
            out[box] = moved[box] if axes[-1] == x.ndim - 1 else moved[box].copy("K")

    stream(ctx, (len(boxes),), boxes.volume, work, converts=False)
