"""Euclidean distances in float32 from one multiply-add for each coordinate, where direct
differences take a subtraction too.

With a and b the rows less a centre, and S = |a|² + |b|², the squared distance is S - 2<a, b>. That
stands only where it is at least S / 2. Every other pair is measured again, directly.

With u the unit roundoff and M features, a sum in blocks errs by γ = (SUM_BLOCK + M / SUM_BLOCK) u
times |a| |b|, which is at most S / 2. The lengths are summed in float64, so S errs by 2u S.
Centring moves the distance by u (|a| + |b|), at most 2u of it. So the square errs by at most
2γ + 9u of itself, and its root by γ + 6u.

Each step is symmetric in a and b, and a call has one centre, so ``cdist(x, x)`` is symmetric too.
"""

from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import micro, steps, tile_on_numpy
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.micro import TILE_ROWS, get, put
from tensorwire_server.ops.distance.tile_on_numba import least_sum, step_for
from tensorwire_server.ops.distance.tile_on_numpy import centre_of
from tensorwire_server.ops.distance.tiling import flat

# With fewer features or rows, centring costs more than the subtractions that it saves.
_LEAST_FEATURES, _LEAST_ROWS = 48, 256
# Up to here, the errors above are within 1e-5.
_MOST_FEATURES = {"minkowski": 4096, "sqeuclidean": 512}
# A pair that is measured again costs several, so with a larger share of them nothing is gained. It
# is judged from this many rows of each side.
_DOUBTFUL_SHARE, _SAMPLE = 1 / 16, 24


@overrides(tile_on_numpy.centred_tiles)
def centred_tiles(
    ctx: Context, metric: Metric, x: Array, y: Array, out: Array
) -> tile_on_numpy.TileFiller | None:
    if not (metric.euclidean and out.dtype == np.float32 and out.ndim == 2):
        return None
    if min(out.shape) < _LEAST_ROWS or not (
        _LEAST_FEATURES <= x.shape[1] <= _MOST_FEATURES[metric.name]
    ):
        return None
    # One sample starts a row late, so that where x is y, rows seldom meet themselves.
    xs, ys = (rows[:: len(rows) // _SAMPLE].astype(np.float32) for rows in (x[1:], y))
    centre = centre_of(ys)
    a, b = xs - centre, ys - centre
    lengths = np.square(a).sum(1)[:, None] + np.square(b).sum(1)
    if not np.mean(4 * np.einsum("ik,jk->ij", a, b) <= lengths) >= 1 - _DOUBTFUL_SHARE:
        return None
    (square, p), least = step_for(metric), least_sum(centre)

    def fill(x: Array, y: Array, out: Array) -> None:
        target, points = flat(out), (*_centred(x, centre), *_centred(y, centre))
        if _from_products(steps.Product(), square, p, least, *points, *target):
            lost = _redo(square, p, least if p == 2 else 0.0, x, y, *target)
            if lost:
                micro.rescale_doubtful(steps.Largest(), steps.Power(), p, x, y, *target)

    return fill


@jit
def _centred(rows: Array, centre: Array) -> tuple[Array, Array]:
    """A matrix less the centre, and its rows' squared lengths. Those have room for a wide load."""
    (_, count, features), n = rows.shape, simd.lanes(rows)
    points, squares = np.empty(rows.shape, np.float32), np.empty(count + 4 * n, np.float32)
    for row in range(count):
        total = simd.zeros(np.float64, n)
        for k in range(0, features, n):
            point = get(rows, row * features + k, features - k) - get(centre, k, features - k)
            put(points, row * features + k, features - k, point)
            wide = simd.convert(point, np.float64)
            total = simd.fma(wide, wide, total)
        squares[row] = simd.sum_lanes(total)
    for row in range(count, len(squares)):
        squares[row] = squares[count - 1]  # As `micro.pack` pads.
    return points, squares


@jit
def _from_products(
    product: Any,
    square: Any,
    p: float,
    least: float,
    a: Array,
    a_squares: Array,
    b: Array,
    b_squares: Array,
    out: Array,
    stride: int,
) -> bool:
    """`micro.across_rows` for one pair of matrices. Says whether it left any entry DOUBTFUL."""
    last, width, n = a.shape[1] - 1, b.shape[1], simd.lanes(product.zeros(a))
    span, panels, origin = micro.empty_panels(b, n)
    doubt = False
    for left in range(0, width, span):
        columns = min(span, width - left)
        micro.pack(b, left, columns, n, panels, origin)
        for i in range(0, last + 1, TILE_ROWS):
            rows = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
            for at in range(left, left + columns, n):
                micro.prefetch_tile(out, rows, stride, at, n)
                panel = origin + (at - left) * b.shape[2]
                totals = micro.register_tile(product, p, a, rows, panels, panel)
                place = a_squares, simd.load(b_squares, at, n), out, stride, at, width - at
                doubt |= _write(square, p, least, totals[0], rows[0], *place)
                doubt |= _write(square, p, least, totals[1], rows[1], *place)
                doubt |= _write(square, p, least, totals[2], rows[2], *place)
                doubt |= _write(square, p, least, totals[3], rows[3], *place)
    return doubt


@inline_without_refcounts
def _write(
    square: Any,
    p: float,
    least: float,
    products: Any,
    row: int,
    a_squares: Array,
    b_squares: Any,
    out: Array,
    stride: int,
    at: int,
    count: int,
) -> Any:
    lengths = simd.broadcast(a_squares, row, simd.lanes(products)) + b_squares
    squares = simd.fma(products, -2, lengths)
    trusted = (squares >= simd.maximum(least, lengths * 0.5)) & (squares < np.inf)
    result = simd.select(trusted, square.finish(squares, p), steps.DOUBTFUL)
    put(out, row * stride + at, count, result)
    return simd.any_lane(~trusted)


@jit
def _redo(square: Any, p: float, least: float, x: Array, y: Array, out: Array, stride: int) -> bool:
    """Measures the DOUBTFUL entries from differences. Says whether any is DOUBTFUL still."""
    width, n, doubt = y.shape[1], simd.lanes(x), False
    for i in range(x.shape[1]):
        for left in range(0, width, n):
            if not simd.any_lane(get(out, i * stride + left, width - left) < 0):
                continue
            for j in range(left, min(left + n, width)):
                if out[i * stride + j] < 0:
                    total = simd.part(micro.pair_total(square, p, x, i, y, j, None), 0, 1)
                    result, doubtful = square.check(total, square.finish(total, p), least)
                    simd.store(out, i * stride + j, result)
                    doubt |= doubtful
    return doubt
