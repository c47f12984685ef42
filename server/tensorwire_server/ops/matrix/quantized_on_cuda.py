"""Launches the kernels for a few rows of codes times a matrix. cuBLAS takes larger products."""

import numpy as np

from tensorwire_server.backends.cuda.kernel import WARP, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.matrix import quantized
from tensorwire_server.ops.matrix.quantized import Coded
from tensorwire_server.ops.streaming import GPU_COPIED_TILE, cut

THREADS = 128
# The depth that one warp of `dots` sums, and that one thread of `weighted_rows` does.
DOT_DEPTH, ROWS_DEPTH = 8192, 64
# The neighbouring columns that a thread of `weighted_rows` owns.
SPAN = 8

SOURCE = Source(
    __file__, "quantized.cu", THREADS=THREADS, DOT_DEPTH=DOT_DEPTH, ROWS_DEPTH=ROWS_DEPTH, SPAN=SPAN
)
DOTS = Kernel(SOURCE, "dots", (np.int16, np.int8))
WEIGHTED_ROWS = Kernel(SOURCE, "weighted_rows", (np.int16, np.int8))


@overrides(quantized.multiply_codes)
def multiply_codes(ctx: Context, x: Coded, y: Coded, out: Array) -> None:
    if (thin := quantized.as_thin(x, y, out)) is None:
        quantized.multiply_codes.default(ctx, x, y, out)
        return
    x, y, out = thin
    codes, (rows, depth) = ctx.xp.ascontiguousarray(x.codes), x.codes.shape
    for tile in ctx.tiles(out.shape[1], GPU_COPIED_TILE // ctx.tile_divisor // rows):
        count = tile.stop - tile.start
        sums = ctx.xp.zeros((rows, count), np.int64)
        if y.codes.T.flags.c_contiguous:
            grid = blocks(rows * count * blocks(depth, DOT_DEPTH) * WARP, THREADS)
            DOTS[codes.dtype](ctx, grid, THREADS, codes, rows, depth, y.codes.T[tile], count, sums)
        else:
            grid = rows * blocks(blocks(count, SPAN) * blocks(depth, ROWS_DEPTH), THREADS)
            matrix = y.codes, out.shape[1], tile.start, count
            WEIGHTED_ROWS[codes.dtype](ctx, grid, THREADS, codes, rows, depth, *matrix, sums)
        quantized.scale(ctx, sums, x.steps, cut(y.steps, (slice(None), tile)), out[:, tile])
