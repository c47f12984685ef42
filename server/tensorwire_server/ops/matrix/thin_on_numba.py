"""A few rows of codes times a large matrix of them, which is read once, where and as it lies.

Where the CPU cannot multiply bytes, and for int16, codes are floats that hold every sum exactly.
"""

import functools
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.matrix import thin_bytes_on_numba as thin_bytes
from tensorwire_server.ops.matrix.quantized import Coded, exact_floats, scale
from tensorwire_server.ops.matrix.thin_bytes_on_numba import STREAMS, offsets, streams
from tensorwire_server.ops.streaming import cut

# The codes of the matrix in one tile: under a millisecond of reading.
TILE = 1 << 23
# A tile is at most so wide and so deep, so that its sums and its part of `x` stay in cache.
MAX_COLUMNS, MAX_STEP = 8192, 16384


def multiply(ctx: Context, x: Coded, y: Coded, out: Array) -> None:
    """Each operand is one matrix, and ``y`` is contiguous or transposed."""
    (rows, depth), columns = x.codes.shape, out.shape[1]
    dtype, exact_depth = exact_floats(x.codes.dtype)
    by_columns = y.codes.T.flags.c_contiguous
    stored = y.codes.T if by_columns else y.codes
    as_bytes = x.codes.dtype == np.int8 and simd.HAS_BYTE_PRODUCTS
    if by_columns:
        step = min(depth, MAX_STEP)
        width = min(TILE // step, MAX_COLUMNS)
    else:
        width = min(columns, MAX_COLUMNS)
        step = min(TILE // width, MAX_STEP, exact_depth)

    def sums(tile: slice, depths: slice) -> Array:
        total = np.zeros((rows, tile.stop - tile.start), np.int64)
        for start in range(depths.start, depths.stop, step):
            ctx.check()
            codes = x.codes[:, start : min(start + step, depths.stop)]
            if as_bytes:
                kernel = thin_bytes.dots if by_columns else thin_bytes.weighted_rows
                kernel(np.ascontiguousarray(codes), stored, start, tile.start, total)
                total -= 128 * codes.sum(axis=1, dtype=np.int64, keepdims=True)
            elif by_columns:
                _dots(codes.astype(dtype, order="C"), stored, start, tile.start, exact_depth, total)
            else:
                _weighted_rows(codes.astype(dtype, order="C"), stored, start, tile.start, total)
        return total

    def finish(tile: slice, total: Array) -> None:
        scale(ctx, total, x.steps, cut(y.steps, (slice(None), tile)), out[:, tile])

    if -(-columns // width) >= ctx.threads or step >= depth:
        ctx.parallel(columns, width, lambda tile: finish(tile, sums(tile, slice(0, depth))))
        return
    share = step * -(-depth // (step * ctx.threads))
    for tile in ctx.tiles(columns, width):  # Too few tiles, so the threads share the depth.
        parts = ctx.parallel(depth, share, functools.partial(sums, tile))
        finish(tile, functools.reduce(np.add, parts))


@inline
def _floats(codes: Array, at: int, count: int, like: Array) -> Any:
    lanes = simd.lanes(like)
    if count >= lanes:
        return simd.convert(simd.convert(simd.load(codes, at, lanes), np.int32), like)
    return simd.convert(simd.convert(simd.load_first(codes, at, count, lanes), np.int32), like)


@jit
def _dots(x: Array, y: Array, start: int, first: int, exact_depth: int, out: Array) -> None:
    """``out[i, j] += <x[i], y[first + j, start:]>``"""
    (rows, depth), columns, lanes = x.shape, out.shape[1], simd.lanes(x)
    gap = -(-columns // STREAMS)
    for j0 in range(gap):
        # Past the last column, that column is done again, and not added.
        y0, y1, y2, y3 = offsets(y, first, start, streams(j0, gap, columns))
        for top in range(0, depth, exact_depth):
            end = min(top + exact_depth, depth)
            for i in range(rows):
                s0 = s1 = s2 = s3 = simd.zeros(x)
                for k in range(top, end, lanes):
                    factors = simd.load_first(x, i * depth + k, end - k)
                    s0 = simd.fma(_floats(y, y0 + k, end - k, x), factors, s0)
                    s1 = simd.fma(_floats(y, y1 + k, end - k, x), factors, s1)
                    s2 = simd.fma(_floats(y, y2 + k, end - k, x), factors, s2)
                    s3 = simd.fma(_floats(y, y3 + k, end - k, x), factors, s3)
                for stream, sums in enumerate((s0, s1, s2, s3)):
                    if j0 + stream * gap < columns:
                        out[i, j0 + stream * gap] += np.int64(simd.sum_lanes(sums))


@jit
def _weighted_rows(x: Array, y: Array, start: int, first: int, out: Array) -> None:
    """``out[i] += Σ x[i, k] * y[start + k, first:]``, for so few terms that the sums are exact."""
    (rows, depth), columns, lanes = x.shape, out.shape[1], simd.lanes(x)
    padded = columns + -columns % lanes
    sums = np.zeros((rows, padded), x.dtype)
    gap = -(-depth // STREAMS)
    for k in range(gap):
        # Past the last row, that row is read again, with a factor of 0.
        _, k1, k2, k3 = at = streams(k, gap, depth)
        y0, y1, y2, y3 = offsets(y, start, first, at)
        for i in range(rows):
            f0, f1 = x[i, k], x[i, k1] * (k + gap < depth)
            f2, f3 = x[i, k2] * (k + 2 * gap < depth), x[i, k3] * (k + 3 * gap < depth)
            for j in range(0, columns, lanes):
                total = simd.load(sums, i * padded + j)
                total = simd.fma(_floats(y, y0 + j, columns - j, x), f0, total)
                total = simd.fma(_floats(y, y1 + j, columns - j, x), f1, total)
                total = simd.fma(_floats(y, y2 + j, columns - j, x), f2, total)
                total = simd.fma(_floats(y, y3 + j, columns - j, x), f3, total)
                simd.store(sums, i * padded + j, total)
    for i in range(rows):
        for j in range(columns):
            out[i, j] += np.int64(sums[i, j])
