"""The kernels of a thin product for int8 codes with VNNI, which leave only the reading to wait for.

As in `bytes_on_numba`, each code of ``y`` has 128 added, so the sums are too large by 128 times the
sum of their row of ``x``. The caller takes that off.
"""

from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.matrix.bytes_on_numba import LANES, SIGN_BITS

BYTES = 4 * LANES
# The stored rows that are read side by side. Each stream goes through its own part of a tile from
# end to end, since the CPU fetches ahead well only for streams that are long and far apart.
STREAMS = 4
Streams = tuple[int, int, int, int]
# The CPU stops fetching ahead at the end of each page, so the kernels ask for this far ahead too.
AHEAD_BYTES = 1024


@inline
def streams(row: int, gap: int, count: int) -> Streams:
    """The row that each stream is at, of a tile's ``count``, when the first is at ``row``."""
    last = count - 1
    return row, min(row + gap, last), min(row + 2 * gap, last), min(row + 3 * gap, last)


@inline
def offsets(y: Array, top: int, left: int, rows: Streams) -> Streams:
    """Where those rows start in ``y``, for a tile whose corner is ``y[top, left]``."""
    (a, b, c, d), width = rows, y.shape[1]
    corner = top * width + left
    return corner + a * width, corner + b * width, corner + c * width, corner + d * width


@inline
def _words(codes: Array, at: int, count: int) -> Any:
    if count >= BYTES:
        return simd.bitcast(simd.load(codes, at, BYTES), np.int32)
    return simd.bitcast(simd.load_first(codes, at, count, BYTES), np.int32)


@inline
def _unsigned(y: Array, at: int, count: int) -> Any:
    simd.prefetch(y, at + AHEAD_BYTES)
    return _words(y, at, count) ^ SIGN_BITS


@jit
def dots(x: Array, y: Array, start: int, first: int, out: Array) -> None:
    """``out[i, j] += <x[i], 128 + y[first + j, start:]>``"""
    (rows, depth), columns = x.shape, out.shape[1]
    gap = -(-columns // STREAMS)
    for j0 in range(gap):
        # Past the last column, that column is done again, and not added.
        y0, y1, y2, y3 = offsets(y, first, start, streams(j0, gap, columns))
        for i in range(rows):
            s0 = s1 = s2 = s3 = simd.zeros(np.int32)
            for k in range(0, depth, BYTES):
                factors = _words(x, i * depth + k, depth - k)
                s0 = simd.byte_products(s0, _unsigned(y, y0 + k, depth - k), factors)
                s1 = simd.byte_products(s1, _unsigned(y, y1 + k, depth - k), factors)
                s2 = simd.byte_products(s2, _unsigned(y, y2 + k, depth - k), factors)
                s3 = simd.byte_products(s3, _unsigned(y, y3 + k, depth - k), factors)
            for stream, sums in enumerate((s0, s1, s2, s3)):
                if j0 + stream * gap < columns:
                    out[i, j0 + stream * gap] += simd.sum_lanes(sums)


@inline
def _swap_bytes(a: Any, b: Any, bits: int, low: int) -> tuple[Any, Any]:
    """Trades the upper ``bits`` of each field in ``a`` for the lower ones in ``b``."""
    return (a & low) | ((b << bits) & ~low), ((a >> bits) & low) | (b & ~low)


@jit
def weighted_rows(x: Array, y: Array, start: int, first: int, out: Array) -> None:
    """``out[i] += Σ x[i, k] * (128 + y[start + k, first:])``

    A lane holds four neighbouring columns of one row. Four such rows are transposed within their
    lanes, so that each vector holds four depths of every fourth column.
    """
    (rows, depth), columns = x.shape, out.shape[1]
    padded = columns + -columns % BYTES
    sums = np.zeros((rows, padded), np.int32)
    gap = -(-depth // STREAMS)
    for k in range(gap):
        # Past the last row, that row is read again, with a factor of 0.
        y0, y1, y2, y3 = offsets(y, start, first, streams(k, gap, depth))
        for i in range(rows):
            four = 0
            for stream in range(-(-(depth - k) // gap)):
                four |= (x[i, k + stream * gap] & 0xFF) << 8 * stream
            factors = simd.splat(np.int32(four), LANES)
            for j in range(0, columns, BYTES):
                left = columns - j
                a, b = _unsigned(y, y0 + j, left), _unsigned(y, y1 + j, left)
                c, d = _unsigned(y, y2 + j, left), _unsigned(y, y3 + j, left)
                (a, b), (c, d) = _swap_bytes(a, b, 8, 0xFF00FF), _swap_bytes(c, d, 8, 0xFF00FF)
                (a, c), (b, d) = _swap_bytes(a, c, 16, 0xFFFF), _swap_bytes(b, d, 16, 0xFFFF)
                for byte, codes in enumerate((a, b, c, d)):
                    at = i * padded + j + byte * LANES
                    simd.store(sums, at, simd.byte_products(simd.load(sums, at), codes, factors))
    for i in range(rows):
        for j in range(columns):
            out[i, j] += sums[i, j - j % BYTES + j % 4 * LANES + j % BYTES // 4]
