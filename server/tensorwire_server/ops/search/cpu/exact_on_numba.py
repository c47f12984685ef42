"""The routine that gives every returned distance. Its bits depend on the two rows alone.

Feature ``i`` goes to lane ``i % WIDTH`` of a float64 sum, and the lanes are added as a fixed tree.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import borrowing, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import NAMES
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.cpu import exact_on_numpy
from tensorwire_server.ops.search.cpu.exact_on_numpy import (
    LEAST_SAFE_SUM,
    RowScorer,
    Scorer,
    by_pairs,
)
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.cpu.rows_on_numba import (
    ROWS_AHEAD,
    WIDTH,
    Rows,
    lanewise,
    padded,
    prefetch,
    products,
    read,
    safe_square,
)
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sorting import Scored

MINKOWSKI, SQEUCLIDEAN, COSINE = map(NAMES.index, ("minkowski", "sqeuclidean", "cosine"))
# So many rows meet a query at a time. Their sums hide each other's latency, and share its loads.
TOGETHER = 4


@overrides(exact_on_numpy.scorer)
def scorer(ctx: Context, search: Search, queries: Array) -> Scorer:
    settings = _settings(search, queries)

    def score(matrix: Array, places: Array, pairs: Pairs, limits: Array) -> Scored:
        distances = np.empty(len(places))
        arguments = *Rows.of(matrix), *settings, limits, places, *pairs, distances
        count = _score(*arguments)
        return Scored(pairs.queries[:count], pairs.rows[:count], distances[:count])

    return score


@overrides(exact_on_numpy.row_scorer)
def row_scorer(ctx: Context, search: Search, queries: Array, score: Scorer) -> RowScorer:
    if bounds.region(search.metric) is None:
        return by_pairs(score, len(queries))
    settings = _settings(search, queries)

    def score_rows(matrix: Array, places: Array, rows: Array, limits: Array) -> Scored:
        size = len(rows) * len(queries)
        out = np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size)
        arguments = *Rows.of(matrix), *settings, limits, places, rows, *out
        count = _score_rows(*arguments)
        return Scored(*(each[:count] for each in out))

    return score_rows


def _settings(search: Search, queries: Array) -> tuple[Array, Array, int, float, bool]:
    name = NAMES.index(search.metric.name)
    return *prepared(queries, name == COSINE), name, search.metric.p, search.dtype == np.float32


@jit
def prepared(queries: Array, cosine: bool) -> tuple[Array, Array]:
    """The queries padded, in memory that Numba aligns for vectors, and their squared lengths."""
    count, features = queries.shape
    block, squares = np.empty((count, padded(features))), np.empty(count)
    for query in range(count):
        row = block[query]
        for i in range(0, features, WIDTH):
            simd.store(row, i, simd.load_first(queries, query * features + i, features - i, WIDTH))
        squares[query] = safe_square(row) if cosine else 0.0
    return block, squares


@borrowing
def _add_square(x: Any, y: Any, total: Any) -> Any:
    return simd.fma(x - y, x - y, total)


@borrowing
def _add_gap(x: Any, y: Any, total: Any) -> Any:
    return total + abs(x - y)


@borrowing
def _add_sign(x: Any, y: Any, total: Any) -> Any:
    gap = abs(x - y)
    return total + simd.select(gap > 0, 1.0, gap)


@borrowing
def _keep_widest(x: Any, y: Any, widest: Any) -> Any:
    gap = abs(x - y)
    return simd.select(gap != gap, gap, simd.maximum(gap, widest))


_squares, _gaps, _signs, _widest = map(lanewise, (_add_square, _add_gap, _add_sign, _keep_widest))


@borrowing
def _powers(x: Array, at: int, y: Array, p: float, scale: float) -> float:
    total = simd.zeros(y, 4)
    for i in range(0, y.size, 4):
        gaps = abs(simd.load(x, at + i, 4) - simd.load(y, i, 4)) / scale
        for lane in range(4):
            power = simd.lane(gaps, lane) ** p
            total = simd.select(simd.iota(y, 4) == lane, total + power, total)
    result: float = simd.sum_lanes(total)
    return result


@borrowing
def _in_range(total: float) -> bool:
    return not (total < LEAST_SAFE_SUM or total == math.inf)


@borrowing
def _norm(x: Array, at: int, y: Array, p: float) -> Any:
    if p == 0:
        return simd.sum_lanes(_signs(x, at, y))
    if p == 1:
        return simd.sum_lanes(_gaps(x, at, y))
    if p != math.inf:
        total = simd.sum_lanes(_squares(x, at, y)) if p == 2 else _powers(x, at, y, p, 1.0)
        # With p < 1 a power is nearer to 1 than its base, and so in range.
        if p < 1 or _in_range(total):
            return math.sqrt(total) if p == 2 else total ** (1 / p)
    lanes = _widest(x, at, y)
    widest = math.nan if simd.any_lane(lanes != lanes) else simd.max_lanes(lanes)
    if p == math.inf or widest == 0 or widest == math.inf:
        return widest
    return widest * _powers(x, at, y, p, widest) ** (1 / p)


@borrowing
def _cosine_distance(product: float, squares: float) -> float:
    cosine = 0.0 if squares == 0 else product / math.sqrt(squares)
    return 0.0 if cosine > 1 else 2.0 if cosine < -1 else 1 - cosine


@borrowing
def _from_sum(total: float, squares: float, name: int) -> float:
    """For a sum of squared differences or of products, with any metric but `MINKOWSKI`."""
    if name == COSINE:
        return _cosine_distance(total, squares)
    return total if name == SQEUCLIDEAN else 0 - total


@borrowing
def _rounded(exact: float, single: bool) -> float:
    return float(np.float64(np.float32(exact)) if single else exact)


@borrowing
def distance(
    x: Array, at: int, y: Array, squares: float, name: int, p: float, single: bool
) -> float:
    """From the query at ``x[at]`` to a widened row. ``squares`` is |x|² |y|², for cosine."""
    if name == MINKOWSKI:
        return _rounded(_norm(x, at, y, p), single)
    lanes = _squares(x, at, y) if name == SQEUCLIDEAN else products(x, at, y)
    return _rounded(_from_sum(simd.sum_lanes(lanes), squares, name), single)


@jit
def _score(
    raw: Array,
    kind: int,
    features: int,
    row_bytes: int,
    block: Array,
    squares: Array,
    name: int,
    p: float,
    single: bool,
    limits: Array,
    places: Array,
    queries: Array,
    rows: Array,
    distances: Array,
) -> int:
    """Moves the pairs within their limit to the front, and counts them.

    Pairs of one row are neighbours, so it is widened once for all its queries.
    """
    corpus = Rows(raw, kind, features, row_bytes)
    y = np.empty(padded(features))
    kept, held, square = 0, -1, 0.0
    for pair in range(places.size):
        ahead = min(pair + ROWS_AHEAD, places.size - 1)
        if pair < ahead and places[ahead] != places[ahead - 1]:
            prefetch(corpus, places[ahead])
        query, place = queries[pair], places[pair]
        if place != held:
            read(corpus, place, y)
            held, square = place, safe_square(y) if name == COSINE else 0.0
        exact = distance(block, query * y.size, y, squares[query] * square, name, p, single)
        queries[kept], rows[kept], distances[kept] = query, rows[pair], exact
        kept += not exact > limits[query]
    return kept


def _together(step: Callable[..., Any]) -> Callable[..., None]:
    """`lanewise` and `sum_lanes`, for each of the `TOGETHER` lines of ``y``."""

    @borrowing
    def fold(x: Array, at: int, y: Array, totals: Array) -> None:
        a = b = c = d = simd.zeros(y, WIDTH)
        size = y.shape[1]
        for i in range(0, size, WIDTH):
            values = simd.load(x, at + i, WIDTH)
            a = step(values, simd.load(y, i, WIDTH), a)
            b = step(values, simd.load(y, size + i, WIDTH), b)
            c = step(values, simd.load(y, 2 * size + i, WIDTH), c)
            d = step(values, simd.load(y, 3 * size + i, WIDTH), d)
        totals[0], totals[1] = simd.sum_lanes(a), simd.sum_lanes(b)
        totals[2], totals[3] = simd.sum_lanes(c), simd.sum_lanes(d)

    return fold


_squares_together, _products_together = _together(_add_square), _together(simd.fma)


@jit
def _score_rows(
    raw: Array,
    kind: int,
    features: int,
    row_bytes: int,
    block: Array,
    squares: Array,
    name: int,
    p: float,
    single: bool,
    limits: Array,
    places: Array,
    listed: Array,
    queries: Array,
    rows: Array,
    distances: Array,
) -> int:
    """`_score` of every query with each listed row, for the metrics that have a `bounds.region`."""
    corpus = Rows(raw, kind, features, row_bytes)
    y = np.zeros((TOGETHER, padded(features)))
    own_squares, totals, kept = np.zeros(TOGETHER), np.empty(TOGETHER), 0
    for first in range(0, places.size, TOGETHER):
        count = min(TOGETHER, places.size - first)
        for i in range(count):
            prefetch(corpus, places[min(first + TOGETHER + i, places.size - 1)])
            read(corpus, places[first + i], y[i])
            if name == COSINE:
                own_squares[i] = safe_square(y[i])
        for query in range(len(block)):
            at = query * y.shape[1]
            if name in (MINKOWSKI, SQEUCLIDEAN):
                _squares_together(block, at, y, totals)
            else:
                _products_together(block, at, y, totals)
            for i in range(count):
                if name != MINKOWSKI:
                    exact = _from_sum(totals[i], squares[query] * own_squares[i], name)
                elif _in_range(totals[i]):
                    exact = math.sqrt(totals[i])
                else:
                    exact = _norm(block, at, y[i], p)
                exact = _rounded(exact, single)
                if not exact > limits[query]:
                    queries[kept], rows[kept], distances[kept] = query, listed[first + i], exact
                    kept += 1
    return kept
