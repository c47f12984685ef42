"""A few rows of floats or codes times a large matrix of codes, which is read once, as it lies.

Where the CPU cannot multiply bytes, and for int16, codes are floats that hold every sum exactly.
"""

import functools
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.matrix import thin_bytes_on_numba as thin_bytes
from tensorwire_server.ops.matrix import weight_only
from tensorwire_server.ops.matrix.factors import Coded
from tensorwire_server.ops.matrix.quantized import THIN, exact_floats, scale
from tensorwire_server.ops.matrix.thin_bytes_on_numba import (
    AHEAD_BYTES,
    STREAMS,
    Streams,
    offsets,
    streams,
)
from tensorwire_server.ops.streaming import cut

# The codes of the matrix in one tile: under a millisecond of reading.
TILE = 1 << 23
# A tile is at most so wide and so deep, so that its sums and its part of `x` stay in cache.
MAX_COLUMNS, MAX_STEP = 8192, 16384
# Past this many rows of floats it is quicker to convert tiles of the codes for BLAS.
MAX_FLOAT_ROWS = 32
# Floats are summed this many at a time, and those sums in float64.
FLOAT_DEPTH = 1024
CACHE_LINE = 64


@overrides(weight_only.multiply_thin)
def multiply_thin(ctx: Context, floats: Coded, weights: Coded, out: Array) -> bool:
    if thin := len(out) <= MAX_FLOAT_ROWS:
        multiply(ctx, floats, weights, out, exact=False)
    return thin


def multiply(ctx: Context, x: Coded, y: Coded, out: Array, exact: bool = True) -> None:
    """Each operand is one matrix, and ``y`` is contiguous or transposed.

    For ``exact`` sums ``x`` holds codes. Otherwise it is converted to the type of ``out``.
    """
    (rows, depth), columns = x.codes.shape, out.shape[1]
    dtype, max_terms = exact_floats(x.codes.dtype) if exact else (out.dtype, FLOAT_DEPTH)
    by_columns = y.codes.T.flags.c_contiguous
    stored = y.codes.T if by_columns else y.codes
    as_bytes = exact and x.codes.dtype == np.int8 and simd.HAS_BYTE_PRODUCTS
    # More rows than THIN get shorter ones, so that a tile takes no more cache and time.
    shrink = -(-rows // THIN)
    if by_columns:
        step = min(depth, MAX_STEP // shrink)
        width = min(TILE // shrink // step, MAX_COLUMNS // shrink)
    else:
        width = min(columns, MAX_COLUMNS // shrink)
        step = min(TILE // shrink // width, MAX_STEP // shrink, max_terms)

    def sums(tile: slice, depths: slice) -> Array:
        total = np.zeros((rows, tile.stop - tile.start), np.int64 if exact else np.float64)
        for start in range(depths.start, depths.stop, step):
            ctx.check()
            factors = x.codes[:, start : min(start + step, depths.stop)]
            if as_bytes:
                kernel = thin_bytes.dots if by_columns else thin_bytes.weighted_rows
                kernel(np.ascontiguousarray(factors), stored, start, tile.start, total)
                total -= 128 * factors.sum(axis=1, dtype=np.int64, keepdims=True)
                continue
            # float64 holds any sum of MAX_STEP products of codes.
            factors, part = factors.astype(dtype, order="C"), np.zeros(total.shape)
            if by_columns:
                _dots(factors, stored, start, tile.start, max_terms, part)
            else:
                _weighted_rows(factors, stored, start, tile.start, part)
            total += part.astype(total.dtype, copy=False)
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
def _floats(y: Array, at: int, like: Array) -> Any:
    return simd.convert(simd.convert(simd.load(y, at, simd.lanes(like)), np.int32), like)


@inline
def _of_streams(y: Array, starts: Streams, at: int, like: Array) -> Any:
    """A vector of codes from each stream, as floats."""
    a, b, c, d = starts[0] + at, starts[1] + at, starts[2] + at, starts[3] + at
    if at * y.itemsize % CACHE_LINE == 0:
        for place in (a, b, c, d):
            simd.prefetch(y, place + AHEAD_BYTES)
    return _floats(y, a, like), _floats(y, b, like), _floats(y, c, like), _floats(y, d, like)


@inline
def _add_to_each(sums: Any, codes: Any, factors: Any) -> Any:
    return (
        simd.fma(codes[0], factors, sums[0]),
        simd.fma(codes[1], factors, sums[1]),
        simd.fma(codes[2], factors, sums[2]),
        simd.fma(codes[3], factors, sums[3]),
    )


@inline
def _add_lanes(out: Array, i: int, first: int, gap: int, sums: Any) -> None:
    """Past the last column a stream did that column again, which is not added."""
    for stream, vector in enumerate(sums):
        if first + stream * gap < out.shape[1]:
            out[i, first + stream * gap] += simd.sum_lanes(vector)


@jit
def _dots(x: Array, y: Array, start: int, first: int, max_terms: int, out: Array) -> None:
    """``out[i, j] += <x[i], y[first + j, start:]>``. Two rows of ``x`` share each conversion."""
    (rows, depth), columns, lanes = x.shape, out.shape[1], simd.lanes(x)
    gap, whole, zero = -(-columns // STREAMS), depth - depth % lanes, simd.zeros(x)
    for j in range(gap):
        starts = offsets(y, first, start, streams(j, gap, columns))
        for top in range(0, whole, max_terms):
            end = min(top + max_terms, whole)
            for i in range(0, rows - 1, 2):
                upper = lower = zero, zero, zero, zero
                for k in range(top, end, lanes):
                    codes = _of_streams(y, starts, k, x)
                    upper = _add_to_each(upper, codes, simd.load(x, i * depth + k))
                    lower = _add_to_each(lower, codes, simd.load(x, (i + 1) * depth + k))
                _add_lanes(out, i, j, gap, upper)
                _add_lanes(out, i + 1, j, gap, lower)
            if rows % 2:
                last = zero, zero, zero, zero
                for k in range(top, end, lanes):
                    codes = _of_streams(y, starts, k, x)
                    last = _add_to_each(last, codes, simd.load(x, (rows - 1) * depth + k))
                _add_lanes(out, rows - 1, j, gap, last)
        for column in range(j, columns, gap):
            for i in range(rows):
                for k in range(whole, depth):
                    out[i, column] += x[i, k] * y[first + column, start + k]


@inline
def _factors(x: Array, i: int, at: Streams) -> Any:
    return x[i, at[0]], x[i, at[1]], x[i, at[2]], x[i, at[3]]


@inline
def _add_all(sums: Array, at: int, codes: Any, factors: Any) -> None:
    total = simd.fma(codes[0], factors[0], simd.load(sums, at))
    total = simd.fma(codes[1], factors[1], total)
    total = simd.fma(codes[2], factors[2], total)
    simd.store(sums, at, simd.fma(codes[3], factors[3], total))


@jit
def _weighted_rows(x: Array, y: Array, start: int, first: int, out: Array) -> None:
    """``out[i] += Σ x[i, k] * y[start + k, first:]``. Two rows of ``x`` share each conversion."""
    (rows, depth), columns, lanes = x.shape, out.shape[1], simd.lanes(x)
    gap, whole = depth // STREAMS, columns - columns % lanes
    sums = np.zeros((rows, whole), x.dtype)
    for k in range(gap):
        at = streams(k, gap, depth)
        starts = offsets(y, start, first, at)
        for i in range(0, rows - 1, 2):
            upper, lower = _factors(x, i, at), _factors(x, i + 1, at)
            for j in range(0, whole, lanes):
                codes = _of_streams(y, starts, j, x)
                _add_all(sums, i * whole + j, codes, upper)
                _add_all(sums, (i + 1) * whole + j, codes, lower)
        if rows % 2:
            last = _factors(x, rows - 1, at)
            for j in range(0, whole, lanes):
                _add_all(sums, (rows - 1) * whole + j, _of_streams(y, starts, j, x), last)
    for i in range(rows):
        for j in range(whole):
            out[i, j] += sums[i, j]
    # The columns that fill no vector, and the rows of `y` that no stream took.
    for k in range(depth):
        for i in range(rows):
            for j in range(whole if k < gap * STREAMS else 0, columns):
                out[i, j] += x[i, k] * y[start + k, first + j]
