"""One tile's part of the gradients of a p-norm. Each pair's term is made once, for dx and dy."""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends import simd
from tensorwire_server.backends.context import Context
from tensorwire_server.backends.jit import inline, jit
from tensorwire_server.backends.operand import Array
from tensorwire_server.ops.distance import steps
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.micro import get, put
from tensorwire_server.ops.distance.tile_on_numba import fill_tile, step_for

# Rows of each side that are summed in one run. A register's worth of features of that many rows of
# y, and of their gradients, stays in L1, and the weights of so many pairs in L2.
_RUN = 256


def add_slopes(
    ctx: Context,
    metric: Metric,
    x: Array,
    y: Array,
    weights: Array,
    dx: Array | None,
    dy: Array | None,
) -> None:
    step, p = step_for(metric)
    distances = weights  # Stands in where the step reads no distance.
    if metric.name == "sqeuclidean":
        weights *= 2
    elif metric.p != 1:
        distances = np.empty_like(weights)
        fill_tile(ctx, metric, x, y, distances)
        in_range = _prepare(weights.reshape(-1), distances.reshape(-1), np.finfo(x.dtype).tiny)
        if p == 2 and in_range:
            weights /= distances
        elif metric.p != math.inf:
            step = steps.Power()
    unwanted = np.empty((0, 0, 0), x.dtype)
    _add_slopes(
        step, p, x, y, weights, distances, *(unwanted if d is None else d for d in (dx, dy))
    )


@jit
def _prepare(weights: Array, distances: Array, tiny: float) -> bool:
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
        extreme = (size < distance * tiny) | (size * tiny > distance)
        out_of_range |= simd.any_lane(extreme & (size > 0))
    return not out_of_range


@inline
def _pair(
    step: Any,
    p: float,
    difference: Any,
    weights: Array,
    distances: Array,
    pair: int,
    dx: Any,
    dy: Any,
    wanted: tuple[bool, bool],
) -> tuple[Any, Any]:
    a, b = step.slope(difference, simd.broadcast(weights, pair), simd.broadcast(distances, pair), p)
    return simd.fma(a, b, dx), simd.fma(a, b, dy)


@jit
def _add_slopes(
    step: Any, p: float, x: Array, y: Array, weights: Array, distances: Array, dx: Array, dy: Array
) -> None:
    """Each lane is one feature. Four rows of x, and their sums, stay in registers while y goes by."""
    matrices, height, features = x.shape
    width, n = y.shape[1], simd.lanes(x)
    # A register of features from each row of y, and beside it the sum for that row.
    strip = np.empty((2 * min(width, _RUN) + 1) * n, x.dtype)
    origin, zero = simd.until_aligned(strip, 0), simd.zeros(x)
    for matrix in range(matrices):
        for left in range(0, width, _RUN):
            columns, first = min(_RUN, width - left), matrix * width + left
            for top in range(matrix * height, (matrix + 1) * height, _RUN):
                end = min(top + _RUN, (matrix + 1) * height)
                for k in range(0, features, n):
                    count = features - k
                    for j in range(columns):
                        simd.store(
                            strip, origin + 2 * j * n, get(y, (first + j) * features + k, count)
                        )
                        simd.store(strip, origin + (2 * j + 1) * n, zero)
                    for i in range(top, end, 4):
                        rows, at, pair = end - i, i * features + k, i * width + left
                        x0 = get(x, at, count)
                        x1 = get(x, at + features, count) if rows > 1 else zero
                        x2 = get(x, at + 2 * features, count) if rows > 2 else zero
                        x3 = get(x, at + 3 * features, count) if rows > 3 else zero
                        d0 = d1 = d2 = d3 = zero
                        for j in range(columns):
                            b = simd.load(strip, origin + 2 * j * n)
                            total = simd.load(strip, origin + (2 * j + 1) * n)
                            d0, total = _pair(
                                step,
                                p,
                                x0 - b,
                                weights,
                                distances,
                                pair + j,
                                d0,
                                total,
                                (True, True),
                            )
                            if rows > 1:
                                d1, total = _pair(
                                    step,
                                    p,
                                    x1 - b,
                                    weights,
                                    distances,
                                    pair + width + j,
                                    d1,
                                    total,
                                    (True, True),
                                )
                            if rows > 2:
                                d2, total = _pair(
                                    step,
                                    p,
                                    x2 - b,
                                    weights,
                                    distances,
                                    pair + 2 * width + j,
                                    d2,
                                    total,
                                    (True, True),
                                )
                            if rows > 3:
                                d3, total = _pair(
                                    step,
                                    p,
                                    x3 - b,
                                    weights,
                                    distances,
                                    pair + 3 * width + j,
                                    d3,
                                    total,
                                    (True, True),
                                )
                            simd.store(strip, origin + (2 * j + 1) * n, total)
                            simd.barrier()
                        sums = d0, d1, d2, d3
                        for row in range(min(rows, 4) if dx.size else 0):
                            _add(dx, at + row * features, count, sums[row])
                    for j in range(columns if dy.size else 0):
                        _add(
                            dy,
                            (first + j) * features + k,
                            count,
                            -simd.load(strip, origin + (2 * j + 1) * n),
                        )


@inline
def _add(array: Array, at: int, count: int, values: Any) -> None:
    put(array, at, count, get(array, at, count) + values)
