"""One tile's part of the gradients, on the calling thread.

x is (B, P, M), y is (B, R, M) and the weights are (B, P, R), all row-major and of one float type.
The weights may be overwritten. Those of dx and dy that are given are filled.
"""

import math

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.tile_on_numpy import differences, fill_tile, unit_rows
from tensorwire_server.ops.distance.tiling import rows_of


def fill_gradients(
    ctx: Context,
    metric: Metric,
    x: Array,
    y: Array,
    weights: Array,
    dx: Array | None,
    dy: Array | None,
) -> None:
    if metric.of_differences:
        for out in (dx, dy):
            if out is not None:
                out.fill(0)
        add_slopes(ctx, metric, x, y, weights, dx, dy)
        return
    np.negative(weights, out=weights)
    lengths: tuple[Array | None, ...] = (None, None)
    if metric.name == "cosine":
        (x, y), lengths = zip(unit_rows(ctx, x), unit_rows(ctx, y), strict=True)
    sides = (dx, weights, x, y), (dy, weights.swapaxes(1, 2), y, x)
    for (out, factors, own, other), length in zip(sides, lengths, strict=True):
        if out is not None:
            blas.matmul(factors, other, out=out)
            if length is not None:
                _through_normalising(out, own, length)


def _through_normalising(gradient: Array, units: Array, lengths: Array) -> None:
    """Turns a gradient by ``units`` into one by the rows themselves: only turning them counts."""
    gradient -= units * np.einsum("bik,bik->bi", units, gradient)[..., None]
    gradient /= np.where(lengths == 0, np.inf, lengths)


@kernel(numba=".grad_on_numba")
def add_slopes(
    ctx: Context,
    metric: Metric,
    x: Array,
    y: Array,
    weights: Array,
    dx: Array | None,
    dy: Array | None,
) -> None:
    """Adds each pair's weighted derivative by ``x - y`` to dx, and takes it from dy."""
    distances = np.ones_like(weights)
    if metric.name == "minkowski" and metric.p != 1:
        fill_tile(ctx, metric, x, y, distances)
        weights[distances == 0] = 0
        weights[np.isnan(distances)] = np.nan
        distances[distances == 0] = 1
    for tile, difference in differences(ctx, x, y):
        terms = _terms(metric, difference, distances[tile][..., None], weights[tile][..., None])
        if metric.p <= 1:
            terms[difference == 0] = 0
        if dx is not None:
            rows_of(dx, tile, 0)[...] += terms.sum(2, np.float64)
        if dy is not None:
            rows_of(dy, tile, 1)[...] -= terms.sum(1, np.float64)


def _terms(metric: Metric, difference: Array, distance: Array, weight: Array) -> Array:
    p = metric.p
    slopes: Array
    if metric.name == "sqeuclidean":
        slopes = 2 * difference
    elif p == 1:
        slopes = np.sign(difference)
    elif p == 2:
        slopes = difference / distance
    elif p == math.inf:
        slopes = np.sign(difference) * (np.abs(difference) == distance)
    else:
        share = np.minimum(np.abs(difference) / distance, 1)
        # Half of the power goes to the weight, which may bring back a slope that would underflow.
        root = share ** share.dtype.type((p - 1) / 2)
        slopes, weight = np.copysign(root, difference), root * weight
    slopes *= weight
    return slopes
