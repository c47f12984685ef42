"""Launches the kernels for a few rows times a matrix of codes. cuBLAS takes larger products."""

from collections.abc import Callable

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.matrix import quantized, weight_only
from tensorwire_server.ops.matrix.factors import Coded
from tensorwire_server.ops.streaming import GPU_COPIED_TILE, cut

THREADS = 128
# The depth that one warp of `dots` sums, and that one thread of `weighted_rows` does.
DOT_DEPTH, ROWS_DEPTH = 8192, 64
# The neighbouring columns that a thread of `weighted_rows` owns.
SPAN = 8

SOURCE = Source(
    __file__, "quantized.cu", THREADS=THREADS, DOT_DEPTH=DOT_DEPTH, ROWS_DEPTH=ROWS_DEPTH, SPAN=SPAN
)
CODES = (np.int16, np.int8)
DOTS, WEIGHTED_ROWS = (Kernel(SOURCE, name, CODES) for name in ("dots", "weighted_rows"))
FLOAT_DOTS, FLOAT_WEIGHTED_ROWS = (
    Kernel(SOURCE, name, [(dtype, codes) for dtype in FLOATS for codes in CODES])
    for name in ("float_dots", "float_weighted_rows")
)


@overrides(quantized.multiply_codes)
def multiply_codes(ctx: Context, x: Coded, y: Coded, out: Array) -> None:
    if (thin := quantized.as_thin(x, y, out)) is None:
        quantized.multiply_codes.default(ctx, x, y, out)
        return
    x, y, out = thin
    codes = ctx.xp.ascontiguousarray(x.codes)
    kernel = (DOTS if _by_columns(y) else WEIGHTED_ROWS)[codes.dtype]
    for tile in ctx.tiles(out.shape[1], GPU_COPIED_TILE // ctx.tile_divisor // len(out)):
        sums = ctx.xp.zeros((len(out), tile.stop - tile.start), np.int64)
        _launch(ctx, kernel, codes, y, tile, sums)
        quantized.scale(ctx, sums, x.steps, cut(y.steps, (slice(None), tile)), out[:, tile])


@overrides(weight_only.multiply_thin)
def multiply_thin(ctx: Context, floats: Coded, weights: Coded, out: Array) -> bool:
    if len(out) > quantized.THIN:
        return False
    x, by_columns = ctx.xp.ascontiguousarray(floats.codes, out.dtype), _by_columns(weights)
    kernel = (FLOAT_DOTS if by_columns else FLOAT_WEIGHTED_ROWS)[x.dtype, weights.codes.dtype]
    pieces = blocks(x.shape[1], DOT_DEPTH if by_columns else ROWS_DEPTH)
    width = max(GPU_COPIED_TILE // ctx.tile_divisor // (pieces * len(out)), 1)
    for tile in ctx.tiles(out.shape[1], width):
        parts = ctx.xp.empty((pieces, len(out), tile.stop - tile.start), out.dtype)
        _launch(ctx, kernel, x, weights, tile, parts)
        steps = floats.steps, cut(weights.steps, (slice(None), tile))
        quantized.scale(ctx, parts.sum(axis=0, dtype=np.float64), *steps, out[:, tile])
    return True


def _by_columns(y: Coded) -> bool:
    return bool(y.codes.T.flags.c_contiguous)


def _launch(
    ctx: Context, kernel: Callable[..., None], x: Array, y: Coded, tile: slice, sums: Array
) -> None:
    """One of the kernels for the layout of ``y``, on some of its columns."""
    (rows, depth), count = x.shape, tile.stop - tile.start
    if _by_columns(y):
        grid = blocks(rows * count * blocks(depth, DOT_DEPTH) * WARP, THREADS)
        kernel(ctx, grid, THREADS, x, rows, depth, y.codes.T[tile], count, sums)
    else:
        grid = rows * blocks(blocks(count, SPAN) * blocks(depth, ROWS_DEPTH), THREADS)
        kernel(
            ctx, grid, THREADS, x, rows, depth, y.codes, y.codes.shape[1], tile.start, count, sums
        )
