"""The routine that gives every returned distance. Its bits depend on the two rows alone.

It takes every step in the order that `exact_on_numpy` lays down, so the two give the same bits.
"""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import NAMES
from tensorwire_server.ops.search.cpu import exact_on_numpy
from tensorwire_server.ops.search.cpu.exact_on_numpy import (
    LEAST_SAFE_SUM,
    POWER_LANES,
    Scorer,
)
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.cpu.rows_on_numba import (
    ROWS_AHEAD,
    Rows,
    as_rows,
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


@overrides(exact_on_numpy.scorer)
def scorer(ctx: Context, search: Search, queries: Array) -> Scorer:
    name, single = NAMES.index(search.metric.name), search.dtype == np.float32
    block = prepared(as_rows(queries), len(queries), name == COSINE)
    settings = *block, name, search.metric.p, single

    def score(matrix: Array, places: Array, pairs: Pairs, limits: Array) -> Scored:
        distances = np.empty(len(places))
        arguments = *as_rows(matrix), *settings, limits, places, *pairs, distances
        count = _score(*arguments)
        return Scored(pairs.queries[:count], pairs.rows[:count], distances[:count])

    return score


@jit
def prepared(queries: Any, count: int, cosine: bool) -> tuple[Array, Array]:
    """Queries `as_rows`, widened into memory that Numba aligns, and their squared lengths."""
    rows = Rows(*queries)
    block, squares = np.empty((count, padded(rows.features))), np.empty(count)
    for query in range(count):
        row = block[query]
        read(rows, query, row)
        squares[query] = safe_square(row) if cosine else 0.0
    return block, squares


@inline_without_refcounts
def _add_square(x: Any, y: Any, total: Any) -> Any:
    return total + (x - y) * (x - y)


@inline_without_refcounts
def _add_gap(x: Any, y: Any, total: Any) -> Any:
    return total + abs(x - y)


@inline_without_refcounts
def _add_sign(x: Any, y: Any, total: Any) -> Any:
    gap = abs(x - y)
    return total + simd.select(gap > 0, 1.0, gap)


@inline_without_refcounts
def _keep_widest(x: Any, y: Any, widest: Any) -> Any:
    gap = abs(x - y)
    return simd.select(gap != gap, gap, simd.maximum(gap, widest))


_squares, _gaps, _signs, _widest = map(lanewise, (_add_square, _add_gap, _add_sign, _keep_widest))


@inline_without_refcounts
def _powers(x: Array, at: int, y: Array, p: float, scale: float) -> float:
    total = simd.zeros(y, POWER_LANES)
    for i in range(0, y.size, POWER_LANES):
        gaps = abs(simd.load(x, at + i, POWER_LANES) - simd.load(y, i, POWER_LANES)) / scale
        for lane in range(POWER_LANES):
            gap = simd.lane(gaps, lane)
            power = gap * gap if p == 2 else gap**p
            total = simd.select(simd.iota(y, POWER_LANES) == lane, total + power, total)
    result: float = simd.sum_lanes(total)
    return result


@inline_without_refcounts
def _root(total: float, p: float) -> Any:
    """Where p is a constant 2, LLVM replaces a power, which rounds otherwise. So none is used."""
    return math.sqrt(total) if p == 2 else total ** (1 / p)


@inline_without_refcounts
def _in_range(total: float) -> bool:
    return not (total < LEAST_SAFE_SUM or total == math.inf)


@inline_without_refcounts
def _norm(x: Array, at: int, y: Array, p: float) -> Any:
    if p == 0:
        return simd.sum_lanes(_signs(x, at, y))
    if p == 1:
        return simd.sum_lanes(_gaps(x, at, y))
    if p != math.inf:
        total = simd.sum_lanes(_squares(x, at, y)) if p == 2 else _powers(x, at, y, p, 1.0)
        # With p < 1 a power is nearer to 1 than its base, and so in range.
        if p < 1 or _in_range(total):
            return _root(total, p)
    lanes = _widest(x, at, y)
    widest = math.nan if simd.any_lane(lanes != lanes) else simd.max_lanes(lanes)
    if p == math.inf or widest == 0 or widest == math.inf:
        return widest
    return widest * _root(_powers(x, at, y, p, widest), p)


@inline_without_refcounts
def _cosine_distance(product: float, squares: float) -> float:
    cosine = 0.0 if squares == 0 else product / math.sqrt(squares)
    return 0.0 if cosine > 1 else 2.0 if cosine < -1 else 1 - cosine


@inline_without_refcounts
def rounded(exact: float, single: bool) -> float:
    return float(np.float64(np.float32(exact)) if single else exact)


@inline_without_refcounts
def distance(
    x: Array, at: int, y: Array, squares: float, name: int, p: float, single: bool
) -> float:
    """From the query at ``x[at]`` to a widened row. ``squares`` is |x|² |y|², for cosine."""
    if name == MINKOWSKI:
        return rounded(_norm(x, at, y, p), single)
    if name == SQEUCLIDEAN:
        return rounded(simd.sum_lanes(_squares(x, at, y)), single)
    product = simd.sum_lanes(products(x, at, y))
    return rounded(_cosine_distance(product, squares) if name == COSINE else 0 - product, single)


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
