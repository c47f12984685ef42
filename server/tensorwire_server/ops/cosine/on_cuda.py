"""Launches the cosine kernels."""

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, PACK_BYTES, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.cosine import on_numpy
from tensorwire_server.ops.streaming import GPU_COPIED_TILE

THREADS = 256
# Loads that a thread has in flight for each operand.
PACKS = 4
# Fewer threads than this on a row would leave parts of a memory sector unused.
MIN_LANES = 4
# Fills any card. It is a constant because it decides the order of a sum.
SUMMING_BLOCKS = 1024

SOURCE = Source(__file__, "cosine.cu", THREADS=THREADS, PACKS=PACKS)
COSINES = Kernel(SOURCE, "cosines", FLOATS)
GRADIENTS = Kernel(SOURCE, "cosine_gradients", FLOATS)


@overrides(on_numpy.cosines)
def cosines(
    ctx: Context, x: Array, y: Array, floor: float, similarity: Array, x_norm: Array, y_norm: Array
) -> None:
    shape = _shape(x, y)
    COSINES[x.dtype](ctx, _grid(x), THREADS, x, y, *shape, floor, similarity, x_norm, y_norm)


@overrides(on_numpy.gradients)
def gradients(
    ctx: Context, x: Array, y: Array, grad: Array, floor: float, dx: Array | None, dy: Array | None
) -> None:
    GRADIENTS[x.dtype](ctx, _grid(x), THREADS, x, y, grad, *_shape(x, y), floor, dx, dy, None)


@overrides(on_numpy.summed_gradient)
def summed_gradient(
    ctx: Context, x: Array, y: Array, grad: Array, floor: float, dx: Array | None
) -> Array:
    rows, width = x.shape
    per_block = THREADS // _lanes(x)
    grid = min(_grid(x), SUMMING_BLOCKS, max(GPU_COPIED_TILE // (per_block * width), 1))
    partial = ctx.xp.zeros((min(grid * per_block, rows), width), x.dtype)
    GRADIENTS[x.dtype](ctx, grid, THREADS, x, y, grad, *_shape(x, y), floor, dx, None, partial)
    total: Array = partial.sum(axis=0, dtype=np.float64)
    return total


def _lanes(x: Array) -> int:
    """The threads of a row: enough to cover it in one span, if the block has them."""
    packs = max(blocks(x.shape[1] * x.itemsize, PACK_BYTES), 1)
    wanted = max(blocks(packs, PACKS), min(packs, MIN_LANES))
    return min(1 << (wanted - 1).bit_length(), THREADS)


def _grid(x: Array) -> int:
    return blocks(len(x), THREADS // _lanes(x))


def _shape(x: Array, y: Array) -> tuple[int, int, int, int]:
    return len(x), len(y), x.shape[1], _lanes(x)
