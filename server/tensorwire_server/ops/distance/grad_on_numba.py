"""One tile's part of the gradients of a p-norm. Each pair's term is made once, for dx and dy."""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import grad_on_numpy, steps
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.micro import get, put
from tensorwire_server.ops.distance.tile_on_numba import fill_tile, step_for

# The rows of x and of y that are summed in one block. A register's worth of features from that many
# rows of y, with their sums, stays in L1, and the weights of so many pairs stay in L2.
_BLOCK_X, _BLOCK_Y = 128, 256


@overrides(grad_on_numpy.add_slopes)
def add_slopes(
    ctx: Context,
    metric: Metric,
    x: Array,
    y: Array,
    weights: Array,
    dx: Array | None,
    dy: Array | None,
) -> None:
    if dx is None:  # A distance is symmetric, so the two sides can change places.
        x, y, weights, dx, dy = y, x, weights.swapaxes(1, 2).copy(), dy, None
    step, p = step_for(metric)
    distances = weights  # Stands in where the step reads no distance.
    if metric.name == "sqeuclidean":
        weights *= 2
    elif metric.p != 1:
        distances = np.empty_like(weights)
        fill_tile(ctx, metric, x, y, distances)
        in_range = _prepare(weights.reshape(-1), distances.reshape(-1), 1 / np.finfo(x.dtype).tiny)
        if p == 2 and in_range:
            weights /= distances
        elif metric.p != math.inf:
            step = steps.Power()
    _add_slopes(step, p, x, y, weights, distances, dx, y[:0] if dy is None else dy)


@jit
def _prepare(weights: Array, distances: Array, huge: float) -> bool:
    """Takes the weight from pairs at distance 0, and gives NaN to those at distance NaN.

    Says whether every weight can be divided by its distance without leaving the float range.
    """
    n, out_of_range = simd.lanes(weights), False
    for at in range(0, weights.size, n):
        left = weights.size - at
        weight, distance = get(weights, at, left), get(distances, at, left)
        weight = simd.select(distance > 0, weight, distance)
        distance = simd.select(distance == 0, 1, distance)
        put(weights, at, left, weight)
        put(distances, at, left, distance)
        size = abs(weight)
        extreme = (size * huge < distance) | (size > distance * huge)
        out_of_range |= simd.any_lane(extreme & (size > 0))
    return not out_of_range


@jit
def _add_slopes(
    step: Any, p: float, x: Array, y: Array, weights: Array, distances: Array, dx: Any, dy: Array
) -> None:
    """Each lane is one feature. dy is empty if it is not wanted."""
    matrices, height, features = x.shape
    width, n, both = y.shape[1], simd.lanes(x), dy.size > 0
    # A register of features from each of a block of rows of y, and beside it that row's sum.
    buffer = np.empty((2 * min(width, _BLOCK_Y) + 1) * n, x.dtype)
    packed = buffer[simd.until_aligned(buffer, 0) :]
    for matrix in range(matrices):
        for left in range(0, width, _BLOCK_Y):
            columns, corner = min(_BLOCK_Y, width - left), (matrix * width + left) * features
            for top in range(matrix * height, (matrix + 1) * height, _BLOCK_X):
                end = min(top + _BLOCK_X, (matrix + 1) * height)
                fours = end - (end - top) % 4
                for k in range(0, features, n):
                    for j in range(columns):
                        simd.store(
                            packed, 2 * j * n, get(y, corner + j * features + k, features - k)
                        )
                        simd.store(packed, (2 * j + 1) * n, simd.zeros(x))
                    block = k, left, columns, both
                    for i in range(top, fours, 4):
                        _add_rows(step, p, x, dx, packed, weights, distances, block, i, 4)
                    for i in range(fours, end):
                        _add_rows(step, p, x, dx, packed, weights, distances, block, i, 1)
                    for j in range(columns if both else 0):
                        total = simd.load(packed, (2 * j + 1) * n)
                        _add(dy, corner + j * features + k, features - k, -total)


@inline
def _add_rows(
    step: Any,
    p: float,
    x: Array,
    dx: Array,
    packed: Array,
    weights: Array,
    distances: Array,
    block: Any,
    i: int,
    rows: int,
) -> None:
    """One row of x, or four, and their sums stay in registers while the packed rows of y go by."""
    (k, left, columns, both), features, width = block, x.shape[2], weights.shape[2]
    at, count, n = i * features + k, features - k, simd.lanes(x)
    x0 = x1 = x2 = x3 = get(x, at, count)
    if rows == 4:
        x1, x2 = get(x, at + features, count), get(x, at + 2 * features, count)
        x3 = get(x, at + 3 * features, count)
    s0 = s1 = s2 = s3 = simd.zeros(x)
    for j in range(columns):
        pair = i * width + left + j
        y, total = simd.load(packed, 2 * j * n), simd.load(packed, (2 * j + 1) * n)
        s0, total = _term(step, p, x0 - y, weights, distances, pair, s0, total)
        if rows == 4:
            s1, total = _term(step, p, x1 - y, weights, distances, pair + width, s1, total)
            s2, total = _term(step, p, x2 - y, weights, distances, pair + 2 * width, s2, total)
            s3, total = _term(step, p, x3 - y, weights, distances, pair + 3 * width, s3, total)
        if both:
            simd.store(packed, (2 * j + 1) * n, total)
        simd.barrier()
    _add(dx, at, count, s0)
    if rows == 4:
        _add(dx, at + features, count, s1)
        _add(dx, at + 2 * features, count, s2)
        _add(dx, at + 3 * features, count, s3)


@inline
def _term(
    step: Any,
    p: float,
    difference: Any,
    weights: Array,
    distances: Array,
    pair: int,
    a: Any,
    b: Any,
) -> Any:
    slope, weight = step.slope(
        difference, simd.broadcast(weights, pair), simd.broadcast(distances, pair), p
    )
    return simd.fma(slope, weight, a), simd.fma(slope, weight, b)


@inline
def _add(array: Array, at: int, count: int, values: Any) -> None:
    put(array, at, count, get(array, at, count) + values)
