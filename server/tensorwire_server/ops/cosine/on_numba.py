"""Cosines and their gradients in one pass over memory.

All arithmetic is float64, which still outruns memory. No sum of float32 products leaves its range,
so only float64 rows are ever read a second time, scaled by a power of two.
"""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends import simd
from tensorwire_server.backends.context import Context
from tensorwire_server.backends.jit import inline, jit
from tensorwire_server.backends.operand import Array
from tensorwire_server.ops.cosine.on_numpy import MAX_SHIFT

# Two registers for each of three sums hide the latency of a multiply-add.
STEP = 2 * simd.REGISTER_BYTES // 8
# Summing across lanes costs more than this many elements do one at a time.
SHORT_ROW = 8
# Rows are measured in blocks, so that roots and divisions run on whole vectors. A block's elements
# are still in the nearest cache when the gradient reads them again.
BLOCK_ROWS = 256
BLOCK_ELEMENTS = 2048
# In a sum above 2^-500, the products that underflowed, each below 2^-1022, are far under the last
# bit. Products of two norms, and of a norm's inverse with a gradient, stay in range as well.
SMALL, LARGE = 2.0**-500, 2.0**500

# What a block knows of each pair of rows. The first three are those of the scaled rows.
COSINE, X_NORM, Y_NORM, X_SCALE, Y_SCALE = range(5)


def cosines(
    ctx: Context, x: Array, y: Array, floor: float, similarity: Array, x_norm: Array, y_norm: Array
) -> None:
    _cosines(x, y, floor, similarity, x_norm, y_norm)


def gradients(
    ctx: Context, x: Array, y: Array, grad: Array, floor: float, dx: Array | None, dy: Array | None
) -> None:
    _gradients(x, y, grad, floor, _or_empty(dx, x), _or_empty(dy, x), np.empty(0))


def summed_gradient(
    ctx: Context, x: Array, y: Array, grad: Array, floor: float, dx: Array | None
) -> Array:
    total = np.zeros(x.shape[1] + STEP)  # Padded, so that every store is a whole one.
    _gradients(x, y, grad, floor, _or_empty(dx, x), x[:0], total)
    return total[:-STEP]


def _or_empty(array: Array | None, like: Array) -> Array:
    """An empty array says "not wanted" without another compilation."""
    return like[:0] if array is None else array


@inline
def _load(array: Array, offset: int, count: int) -> Any:
    """A vector of float64, with zeros after the first ``count`` lanes."""
    if count >= STEP:
        return simd.convert(simd.load(array, offset, STEP), np.float64)
    return simd.convert(simd.load_first(array, offset, count, STEP), np.float64)


@inline
def _sums(
    x: Array, x_at: int, x_scale: float, y: Array, y_at: int, y_scale: float
) -> tuple[float, float, float]:
    """``<x, y>``, ``<x, x>`` and ``<y, y>`` of the scaled rows that start at the given offsets."""
    width = x.shape[1]
    xy = xx = yy = simd.zeros(np.float64, STEP)
    for j in range(0, width, STEP):
        a, b = _load(x, x_at + j, width - j) * x_scale, _load(y, y_at + j, width - j) * y_scale
        xy, xx, yy = simd.fma(a, b, xy), simd.fma(a, a, xx), simd.fma(b, b, yy)
    return simd.sum_lanes(xy), simd.sum_lanes(xx), simd.sum_lanes(yy)


@inline
def _short_sums(x: Array, x_row: int, y: Array, y_row: int) -> tuple[float, float, float]:
    xy = xx = yy = 0.0
    for j in range(x.shape[1]):
        a, b = np.float64(x[np.uint64(x_row), j]), np.float64(y[np.uint64(y_row), j])
        xy, xx, yy = xy + a * b, xx + a * a, yy + b * b  # type: ignore[assignment]
    return xy, xx, yy


@inline
def _scale(rows: Array, row: int, floor: float) -> float:
    """The power of two that brings the row's largest magnitude, or else the floor, near 1."""
    largest = simd.splat(floor, STEP)
    width = rows.shape[1]
    for j in range(0, width, STEP):
        largest = simd.maximum(abs(_load(rows, row * width + j, width - j)), largest)
    exponent = math.frexp(simd.max_lanes(largest))[1]
    return math.ldexp(1.0, -min(max(exponent, -MAX_SHIFT), MAX_SHIFT))


@inline
def _inverse(norm: float) -> float:
    return 0.0 if norm == 0 else 1 / norm


@jit
def _measure(x: Array, y: Array, floor: float, first: int, count: int, block: Array) -> None:
    """Fills ``block`` for ``count`` rows from ``first`` on."""
    width, y_step = x.shape[1], int(len(y) > 1)
    for i in range(count):
        x_row, y_row = first + i, (first + i) * y_step
        if width < SHORT_ROW:
            xy, xx, yy = _short_sums(x, x_row, y, y_row)
        else:
            xy, xx, yy = _sums(x, x_row * width, 1.0, y, y_row * width, 1.0)
        x_scale = y_scale = 1.0
        if x.itemsize == 8 and not (
            SMALL < xx < LARGE and SMALL < yy < LARGE and abs(xy) > SMALL and floor < LARGE
        ):
            x_scale, y_scale = _scale(x, x_row, floor), _scale(y, y_row, floor)
            xy, xx, yy = _sums(x, x_row * width, x_scale, y, y_row * width, y_scale)
        block[COSINE, i], block[X_NORM, i], block[Y_NORM, i] = xy, xx, yy
        block[X_SCALE, i], block[Y_SCALE, i] = x_scale, y_scale

    for i in range(0, count, STEP):
        x_floor = floor * simd.load(block, X_SCALE * BLOCK_ROWS + i, STEP)
        y_floor = floor * simd.load(block, Y_SCALE * BLOCK_ROWS + i, STEP)
        x_norm = simd.maximum(x_floor, simd.sqrt(simd.load(block, X_NORM * BLOCK_ROWS + i, STEP)))
        y_norm = simd.maximum(y_floor, simd.sqrt(simd.load(block, Y_NORM * BLOCK_ROWS + i, STEP)))
        dot, norms = simd.load(block, COSINE * BLOCK_ROWS + i, STEP), x_norm * y_norm
        cosine = simd.select(norms == 0, dot, dot / norms)
        simd.store(block, COSINE * BLOCK_ROWS + i, simd.minimum(1, simd.maximum(-1, cosine)))
        simd.store(block, X_NORM * BLOCK_ROWS + i, x_norm)
        simd.store(block, Y_NORM * BLOCK_ROWS + i, y_norm)


@jit
def _cosines(
    x: Array, y: Array, floor: float, similarity: Array, x_norm: Array, y_norm: Array
) -> None:
    block = np.ones((5, BLOCK_ROWS))
    for first in range(0, len(x), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(x) - first)
        _measure(x, y, floor, first, count, block)
        for i in range(count):
            row = np.uint64(first + i)
            similarity[row] = block[COSINE, i]
            x_norm[row] = block[X_NORM, i] / block[X_SCALE, i]
        for i in range(min(count, len(y) - first)):
            y_norm[np.uint64(first + i)] = block[Y_NORM, i] / block[Y_SCALE, i]


@inline
def _row_gradient(
    own: tuple[Array, int, float, float],
    other: tuple[Array, int, float, float],
    grad: float,
    cosine: float,
    out: Array,
    out_at: int,
    adds: bool,
) -> None:
    """One row's gradient. Each side is its array, its offset, its inverse norm and its scale."""
    (u, u_at, u_inverse, u_scale), (v, v_at, v_inverse, v_scale) = own, other
    toward, away = grad * u_inverse * v_inverse, -grad * u_inverse * cosine * u_inverse
    width = u.shape[1]
    for j in range(0, width, STEP):
        a, b = _load(u, u_at + j, width - j) * u_scale, _load(v, v_at + j, width - j) * v_scale
        terms = simd.fma(toward, b, away * a) * u_scale
        if adds:
            terms += _load(out, out_at + j, STEP)
        # A partial store is slow, so a row spills into the next, which is written after it.
        if out_at + j + STEP <= out.size:
            simd.store(out, out_at + j, simd.convert(terms, out))
        else:
            simd.store_first(out, out_at + j, width - j, simd.convert(terms, out))


@jit
def _gradients(
    x: Array, y: Array, grad: Array, floor: float, dx: Array, dy: Array, total: Array
) -> None:
    width, y_step = x.shape[1], int(len(y) > 1)
    block = np.ones((5, BLOCK_ROWS))
    rows = min(max(BLOCK_ELEMENTS // width, 1), BLOCK_ROWS)
    for first in range(0, len(x), rows):
        count = min(rows, len(x) - first)
        _measure(x, y, floor, first, count, block)
        for i in range(count):
            at, g, cosine = (first + i) * width, np.float64(grad[first + i]), block[COSINE, i]
            of_x = (x, at, _inverse(block[X_NORM, i]), block[X_SCALE, i])
            of_y = (y, at * y_step, _inverse(block[Y_NORM, i]), block[Y_SCALE, i])
            if dx.size:
                _row_gradient(of_x, of_y, g, cosine, dx, at, False)
            if dy.size:
                _row_gradient(of_y, of_x, g, cosine, dy, at, False)
            if total.size:
                _row_gradient(of_y, of_x, g, cosine, total, 0, True)
