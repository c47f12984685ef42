"""The routine that gives every returned distance. Its bits depend on the two rows alone.

Feature ``i`` goes to lane ``i % WIDTH`` of a float64 sum, and the lanes are added as a fixed tree.
"""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import NAMES
from tensorwire_server.ops.search.cpu import exact_on_numpy
from tensorwire_server.ops.search.cpu.exact_on_numpy import LEAST_SAFE_SUM, Scorer
from tensorwire_server.ops.search.cpu.rows_on_numba import (
    ROWS_AHEAD,
    WIDTH,
    Rows,
    folder,
    padded,
    prefetch,
    products,
    read,
    safe_square,
)
from tensorwire_server.ops.search.cpu.tiles import Pairs, Scored
from tensorwire_server.ops.search.request import Search

_MINKOWSKI, _SQEUCLIDEAN, _COSINE = map(NAMES.index, ("minkowski", "sqeuclidean", "cosine"))


@overrides(exact_on_numpy.scorer)
def scorer(ctx: Context, search: Search, queries: Array, skip: Array) -> Scorer:
    corpus, name = Rows.of(search.corpus.host), NAMES.index(search.metric.name)
    block, squares = _prepared(queries, name == _COSINE)
    settings = (*corpus, block, squares, skip, name, search.metric.p, search.dtype == np.float32)

    def score(pairs: Pairs, limits: Array) -> Scored:
        distances = np.empty(len(pairs.rows))
        count = _score(*settings, limits, *pairs, distances)
        return Scored(pairs.queries[:count], pairs.rows[:count], distances[:count])

    return score


@jit
def _prepared(queries: Array, cosine: bool) -> tuple[Array, Array]:
    """The queries padded, in memory that Numba aligns for vectors, and their squared lengths."""
    count, features = queries.shape
    block, squares = np.empty((count, padded(features))), np.empty(count)
    for query in range(count):
        row = block[query]
        for i in range(0, features, WIDTH):
            simd.store(row, i, simd.load_first(queries, query * features + i, features - i, WIDTH))
        squares[query] = safe_square(row) if cosine else 0.0
    return block, squares


@inline
def _add_square(x: Any, y: Any, total: Any) -> Any:
    return simd.fma(x - y, x - y, total)


@inline
def _add_gap(x: Any, y: Any, total: Any) -> Any:
    return total + abs(x - y)


@inline
def _add_sign(x: Any, y: Any, total: Any) -> Any:
    gap = abs(x - y)
    return total + simd.select(gap > 0, 1.0, gap)


@inline
def _keep_widest(x: Any, y: Any, widest: Any) -> Any:
    gap = abs(x - y)
    return simd.select(gap != gap, gap, simd.maximum(gap, widest))


_squares, _gaps, _signs, _widest = map(folder, (_add_square, _add_gap, _add_sign, _keep_widest))


@inline
def _powers(x: Array, at: int, y: Array, p: float, scale: float) -> float:
    total = simd.zeros(y, 4)
    for i in range(0, y.size, 4):
        gaps = abs(simd.load(x, at + i, 4) - simd.load(y, i, 4)) / scale
        for lane in range(4):
            power = simd.lane(gaps, lane) ** p
            total = simd.select(simd.iota(y, 4) == lane, total + power, total)
    result: float = simd.sum_lanes(total)
    return result


@inline
def _norm(x: Array, at: int, y: Array, p: float) -> Any:
    if p == 0:
        return simd.sum_lanes(_signs(x, at, y))
    if p == 1:
        return simd.sum_lanes(_gaps(x, at, y))
    if p != math.inf:
        total = simd.sum_lanes(_squares(x, at, y)) if p == 2 else _powers(x, at, y, p, 1.0)
        # With p < 1 a power is nearer to 1 than its base, and so in range.
        if p < 1 or not (total < LEAST_SAFE_SUM or total == math.inf):
            return math.sqrt(total) if p == 2 else total ** (1 / p)
    lanes = _widest(x, at, y)
    widest = math.nan if simd.any_lane(lanes != lanes) else simd.max_lanes(lanes)
    if p == math.inf or widest == 0 or widest == math.inf:
        return widest
    return widest * _powers(x, at, y, p, widest) ** (1 / p)


@inline
def _cosine_distance(product: float, squares: float) -> float:
    cosine = 0.0 if squares == 0 else product / math.sqrt(squares)
    return 0.0 if cosine > 1 else 2.0 if cosine < -1 else 1 - cosine


@jit
def _score(
    raw: Array,
    kind: int,
    features: int,
    row_bytes: int,
    block: Array,
    squares: Array,
    skip: Array,
    name: int,
    p: float,
    single: bool,
    limits: Array,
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
    for pair in range(rows.size):
        ahead = min(pair + ROWS_AHEAD, rows.size - 1)
        if pair < ahead and rows[ahead] != rows[ahead - 1]:
            prefetch(corpus, rows[ahead])
        query, row = queries[pair], rows[pair]
        if row != held:
            read(corpus, row, y)
            held, square = row, safe_square(y) if name == _COSINE else 0.0
        at = query * y.size
        if name == _MINKOWSKI:
            distance = _norm(block, at, y, p)
        elif name == _SQEUCLIDEAN:
            distance = simd.sum_lanes(_squares(block, at, y))
        else:
            product = simd.sum_lanes(products(block, at, y))
            distance = 0 - product
            if name == _COSINE:
                distance = _cosine_distance(product, squares[query] * square)
        if single:
            distance = np.float64(np.float32(distance))
        if not distance > limits[query] and row != skip[query]:
            queries[kept], rows[kept], distances[kept] = query, row, distance
            kept += 1
    return kept
