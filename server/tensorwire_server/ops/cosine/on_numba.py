"""Cosines and their gradients in one pass over memory.

All arithmetic is float64, which still outruns memory. No sum of float32 products leaves its range,
so only float64 rows are ever read a second time, scaled by a power of two.
"""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.cosine import on_numpy
from tensorwire_server.ops.cosine.on_numpy import GRAD_REACH, MAX_SHIFT

LANES = simd.REGISTER_BYTES // 8
# Two registers for each of three sums hide the latency of a multiply-add.
STEP = 2 * LANES
# In elements. Widening takes so many instructions that the CPU would not look far enough ahead.
PREFETCH_DISTANCE = 512
# Rows are measured in blocks, so that roots and divisions run on whole vectors. A block's elements
# are still in the nearest cache when the gradient reads them again.
BLOCK_ROWS = 128
BLOCK_ELEMENTS = 2048
# In a sum above 2^-500, the products that underflowed, each below 2^-1022, are far under the last
# bit. Between these bounds a product of two norms is in range as well.
SMALL, LARGE = 2.0**-500, 2.0**500

# A block is a flat array with these fields, each a value per row. Norms are those of scaled rows.
# A row u, paired with v, has the gradient (TOWARD v + AWAY u) ROOT², in scaled rows.
FIELDS = COSINE, X_NORM, Y_NORM, X_SCALE, Y_SCALE, TOWARD, AWAY, ROOT = range(
    0, 8 * BLOCK_ROWS, BLOCK_ROWS
)
BLOCK_SIZE = FIELDS.stop


@overrides(on_numpy.cosines)
def cosines(
    ctx: Context, x: Array, y: Array, floor: float, similarity: Array, x_norm: Array, y_norm: Array
) -> None:
    _cosines(x, y, floor, similarity, x_norm, y_norm)


@overrides(on_numpy.gradients)
def gradients(
    ctx: Context, x: Array, y: Array, grad: Array, floor: float, dx: Array | None, dy: Array | None
) -> None:
    _gradients(x, y, grad, floor, _or_empty(dx, x), _or_empty(dy, x), np.empty(0))


@overrides(on_numpy.summed_gradient)
def summed_gradient(
    ctx: Context, x: Array, y: Array, grad: Array, floor: float, dx: Array | None
) -> Array:
    total = np.zeros(x.shape[1] + LANES)  # Padded, so that every store is a whole one.
    _gradients(x, y, grad, floor, _or_empty(dx, x), x[:0], total)
    return total[:-LANES]


def _or_empty(array: Array | None, like: Array) -> Array:
    """An empty array says "not wanted" without another compilation."""
    return like[:0] if array is None else array


@inline
def _load(array: Array, offset: int, count: int) -> Any:
    """A vector of float64, with zeros after the first ``count`` lanes."""
    if count >= LANES:
        return simd.convert(simd.load(array, offset, LANES), np.float64)
    return simd.convert(simd.load_first(array, offset, count, LANES), np.float64)


@inline
def _prefetch(x: Array, x_at: int, y: Array, y_at: int) -> None:
    simd.prefetch(x, x_at + PREFETCH_DISTANCE)
    simd.prefetch(y, y_at + PREFETCH_DISTANCE)


@inline
def _sums(
    x: Array, x_at: int, x_scale: float, y: Array, y_at: int, y_scale: float
) -> tuple[float, float, float]:
    """``<x, y>``, ``<x, x>`` and ``<y, y>`` of the scaled rows that start at the given offsets."""
    width = x.shape[1]
    whole = width - width % STEP
    xy = xx = yy = simd.zeros(np.float64)
    xy2 = xx2 = yy2 = xy
    for j in range(0, whole, STEP):
        _prefetch(x, x_at + j, y, y_at + j)
        a, b = _load(x, x_at + j, LANES) * x_scale, _load(y, y_at + j, LANES) * y_scale
        xy, xx, yy = simd.fma(a, b, xy), simd.fma(a, a, xx), simd.fma(b, b, yy)
        k = j + LANES
        a, b = _load(x, x_at + k, LANES) * x_scale, _load(y, y_at + k, LANES) * y_scale
        xy2, xx2, yy2 = simd.fma(a, b, xy2), simd.fma(a, a, xx2), simd.fma(b, b, yy2)
    for j in range(whole, width, LANES):
        a, b = _load(x, x_at + j, width - j) * x_scale, _load(y, y_at + j, width - j) * y_scale
        xy, xx, yy = simd.fma(a, b, xy), simd.fma(a, a, xx), simd.fma(b, b, yy)
    return simd.sum_lanes(xy + xy2), simd.sum_lanes(xx + xx2), simd.sum_lanes(yy + yy2)


@inline
def _scale(rows: Array, at: int, floor: float) -> float:
    """The power of four that brings the row's largest magnitude, or else the floor, near 1."""
    largest = simd.splat(floor)
    width = rows.shape[1]
    for j in range(0, width, LANES):
        largest = simd.maximum(abs(_load(rows, at + j, width - j)), largest)
    exponent = math.frexp(simd.max_lanes(largest))[1]
    return math.ldexp(1.0, -(min(max(exponent, -MAX_SHIFT), MAX_SHIFT) & ~1))


@inline
def _scales(rows: Array, block: Array, at: int) -> Any:
    """A vector of scales, which for float32 rows the compiler can drop."""
    return simd.load(block, at) if rows.itemsize == 8 else simd.splat(1.0)


@jit
def _measure(x: Array, y: Array, floor: float, first: int, count: int, block: Array) -> None:
    """Fills in the cosines, norms and scales of ``count`` rows from ``first`` on."""
    width = x.shape[1]
    y_step = width * (len(y) > 1)
    for i in range(count):
        x_at, y_at = (first + i) * width, (first + i) * y_step
        _prefetch(x, x_at + width, y, y_at + width)
        if width <= LANES:  # Without the loops, which would cost more than the row.
            a, b = _load(x, x_at, width), _load(y, y_at, width)
            xy, xx, yy = simd.sum_lanes(a * b), simd.sum_lanes(a * a), simd.sum_lanes(b * b)
        else:
            xy, xx, yy = _sums(x, x_at, 1.0, y, y_at, 1.0)
        if x.itemsize == 8:
            x_scale = y_scale = 1.0
            if not (min(xx, yy, abs(xy)) > SMALL and max(xx, yy, floor) < LARGE):
                x_scale, y_scale = _scale(x, x_at, floor), _scale(y, y_at, floor)
                xy, xx, yy = _sums(x, x_at, x_scale, y, y_at, y_scale)
            block[X_SCALE + i], block[Y_SCALE + i] = x_scale, y_scale
        block[COSINE + i], block[X_NORM + i], block[Y_NORM + i] = xy, xx, yy

    # In `maximum` and `minimum` a NaN survives in second place.
    for i in range(0, count, LANES):
        x_sums, y_sums = simd.load(block, X_NORM + i), simd.load(block, Y_NORM + i)
        x_norm = simd.maximum(floor * _scales(x, block, X_SCALE + i), simd.sqrt(x_sums))
        y_norm = simd.maximum(floor * _scales(x, block, Y_SCALE + i), simd.sqrt(y_sums))
        dot, norms = simd.load(block, COSINE + i), x_norm * y_norm
        cosine = simd.select(norms == 0, dot, dot / norms)
        simd.store(block, COSINE + i, simd.minimum(1, simd.maximum(-1, cosine)))
        simd.store(block, X_NORM + i, x_norm)
        simd.store(block, Y_NORM + i, y_norm)


@inline
def _store(out: Array, at: int, count: int, values: Any) -> None:
    """Writes ``count`` lanes. A partial store is slow, so it may also write what comes next."""
    if count >= LANES or at + LANES <= out.size:
        simd.store(out, at, simd.convert(values, out))
    else:
        simd.store_first(out, at, count, simd.convert(values, out))


@jit
def _cosines(
    x: Array, y: Array, floor: float, similarity: Array, x_norm: Array, y_norm: Array
) -> None:
    block = np.ones(BLOCK_SIZE)
    for first in range(0, len(x), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(x) - first)
        _measure(x, y, floor, first, count, block)
        for i in range(0, count, LANES):
            _store(similarity, first + i, count - i, simd.load(block, COSINE + i))
            norms = simd.load(block, X_NORM + i) / _scales(x, block, X_SCALE + i)
            _store(x_norm, first + i, count - i, norms)
            if first + i < len(y):
                norms = simd.load(block, Y_NORM + i) / _scales(x, block, Y_SCALE + i)
                _store(y_norm, first + i, len(y) - first - i, norms)


@inline
def _inverse(norms: Any) -> Any:
    return simd.select(norms == 0, 0, 1 / norms)


@inline
def _terms(
    u: Array, u_at: int, v: Array, v_at: int, out: Array, at: int, count: int, factors: Any
) -> None:
    toward, away, u_scale, v_scale, root = factors
    a, b = _load(u, u_at, count) * u_scale, _load(v, v_at, count) * v_scale
    terms = simd.fma(toward, b, away * a) * root * root
    _store(out, at, count, terms + _load(out, at, LANES) if out.ndim == 1 else terms)


@jit
def _block_gradient(
    u: Array, v: Array, side: np.intp, grad: Array, first: int, count: int, block: Array, out: Array
) -> None:
    """The gradient of ``u``, paired with ``v``, for a block. A 1-D ``out`` takes the rows' sum."""
    swap = BLOCK_ROWS * int(side)  # Each of y's fields follows x's.
    for i in range(0, count, LANES):
        u_inverse = _inverse(simd.load(block, X_NORM + swap + i))
        v_inverse = _inverse(simd.load(block, Y_NORM - swap + i))
        weight = _load(grad, first + i, count - i)
        if u.itemsize == 8:
            shift = simd.select(abs(weight) > GRAD_REACH, GRAD_REACH, simd.splat(1.0))
            shift = simd.select(abs(weight) < 1 / GRAD_REACH, 1 / GRAD_REACH, shift)
            weight /= shift * shift
            simd.store(block, ROOT + i, simd.sqrt(simd.load(block, X_SCALE + swap + i)) * shift)
        weight *= u_inverse
        simd.store(block, TOWARD + i, weight * v_inverse)
        simd.store(block, AWAY + i, -weight * simd.load(block, COSINE + i) * u_inverse)

    width = u.shape[1]
    whole = width - width % STEP
    u_step, v_step, out_step = width * (len(u) > 1), width * (len(v) > 1), width * (out.ndim > 1)
    for i in range(count):
        u_at, v_at, out_at = (first + i) * u_step, (first + i) * v_step, (first + i) * out_step
        toward, away = simd.broadcast(block, TOWARD + i), simd.broadcast(block, AWAY + i)
        u_scale = block[X_SCALE + swap + i] if u.itemsize == 8 else 1.0
        v_scale = block[Y_SCALE - swap + i] if u.itemsize == 8 else 1.0
        factors = toward, away, u_scale, v_scale, block[ROOT + i] if u.itemsize == 8 else 1.0
        for j in range(0, whole, STEP):
            simd.prefetch(u, u_at + j + BLOCK_ELEMENTS)  # Keeps memory busy with the next block.
            simd.prefetch(v, v_at + j + BLOCK_ELEMENTS)
            for k in range(j, j + STEP, LANES):
                _terms(u, u_at + k, v, v_at + k, out, out_at + k, LANES, factors)
        for k in range(whole, width, LANES):
            _terms(u, u_at + k, v, v_at + k, out, out_at + k, width - k, factors)


@jit
def _gradients(
    x: Array, y: Array, grad: Array, floor: float, dx: Array, dy: Array, total: Array
) -> None:
    block = np.ones(BLOCK_SIZE)
    x_side, y_side = np.intp(0), np.intp(1)  # Literals would each be compiled apart.
    rows = min(max(BLOCK_ELEMENTS // x.shape[1], 1), BLOCK_ROWS)
    for first in range(0, len(x), rows):
        count = min(rows, len(x) - first)
        _measure(x, y, floor, first, count, block)
        if dx.size:
            _block_gradient(x, y, x_side, grad, first, count, block, dx)
        if dy.size:
            _block_gradient(y, x, y_side, grad, first, count, block, dy)
        if total.size:
            _block_gradient(y, x, y_side, grad, first, count, block, total)
