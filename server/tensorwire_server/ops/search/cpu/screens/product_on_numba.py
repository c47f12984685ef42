"""The float screen, and the pieces of the test in `bounds` that the compact screen shares.

Terms are stored by panel, as ``terms[panel, term, lane]``. A screen's verdicts are *hits*: for
each panel and query, a uint16 with a bit set for each row that survives.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, inline_without_refcounts, jit
from tensorwire_server.core import blas
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.bounds import HALF_SPACE, WILD, Frame
from tensorwire_server.ops.search.cpu.exact_on_numpy import WIDTH
from tensorwire_server.ops.search.cpu.fetch_on_numpy import fetched
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.cpu.rows_on_numba import (
    ROWS_AHEAD,
    Rows,
    as_rows,
    padded,
    prefetch,
    read,
    safe_square,
)
from tensorwire_server.ops.search.cpu.screens import on_numpy as screens_on_numpy
from tensorwire_server.ops.search.cpu.screens.on_numpy import reaches
from tensorwire_server.ops.search.sizes import PANEL

# The terms of `bounds`, and the size of a step of the compact copy's integers.
BIAS, RESIDUAL, LENGTH, STEP = range(4)
TERMS = 4
_ALL_ROWS = (1 << PANEL) - 1
# Hits are looked through this many at a time.
_HITS = 64

_coefficients, _row_terms = inline(bounds.coefficients), inline(bounds.row_terms)


class ProductScreen(screens_on_numpy.ProductScreen):
    """Converts a strip in one pass, and tests its products while they are still in the cache."""

    def sift(self, rows: Array, limits: Array) -> Iterator[Pairs]:
        points, squares = points_of(*fetched(self.ctx, self.search.corpus, rows), self.frame)
        tests = query_tests(self.shape, reaches(limits, self.search), self.table)
        hits = _sift(blas.matmul(self.queries, points.T), squares, tests)
        for queries, places in hit_pairs(
            hits, np.arange(len(hits)), self.search.sizes.listed_pairs
        ):
            yield Pairs(queries, rows[places])


def points_of(corpus: Array, rows: Array, frame: Frame) -> tuple[Array, Array]:
    """The float32 points of ``rows``, with zeros for wild ones, and their squared lengths."""
    size = len(rows) * corpus.shape[1]
    points, squares = np.empty(size + WIDTH, np.float32), np.empty(len(rows))
    _points(*as_rows(corpus), rows, *frame, points, squares)
    return points[:size].reshape(len(rows), -1), squares


@jit
def _points(
    raw: Array,
    kind: int,
    features: int,
    row_bytes: int,
    rows: Array,
    centre: Array,
    unit: float,
    normalise: bool,
    points: Array,
    squares: Array,
) -> None:
    """Each point's padding spills into the next one's place, before that is written."""
    corpus = Rows(raw, kind, features, row_bytes)
    row, origin = np.empty(padded(features)), np.empty(padded(features))
    for j in range(0, features, WIDTH):
        simd.store(origin, j, simd.load_first(centre, j, features - j, WIDTH))
    for i in range(rows.size):
        prefetch(corpus, rows[min(i + ROWS_AHEAD, rows.size - 1)])
        read(corpus, rows[i], row)
        square = safe_square(row) if normalise else 0.0
        scale = 1 / math.sqrt(square) if square != 0 else 1.0
        total = simd.zeros(row, WIDTH)
        for j in range(0, features, WIDTH):
            exact = (simd.load(row, j, WIDTH) * scale - simd.load(origin, j, WIDTH)) * unit
            point = simd.convert(exact, points)
            simd.store(points, i * features + j, point)
            rounded = simd.convert(point, row)
            total = simd.fma(rounded, rounded, total)
        squares[i] = simd.sum_lanes(total)
        if not squares[i] < WILD * WILD:
            for j in range(0, features, WIDTH):
                simd.store(points, i * features + j, simd.zeros(points, WIDTH))


@inline_without_refcounts
def set_terms(terms: Array, row: int, point: float, stand_in: float, residual: float) -> None:
    """Writes a row's terms, given the squared lengths of its point and of its stand-in."""
    bias, residual, length = _row_terms(stand_in, residual)
    if not point < WILD * WILD:
        bias, residual, length = 0.0, -math.inf if math.isnan(point) else math.inf, 0.0
    panel, lane = row // PANEL, row % PANEL
    terms[panel, BIAS, lane] = bias
    terms[panel, RESIDUAL, lane] = residual
    terms[panel, LENGTH, lane] = length


@inline_without_refcounts
def set_test(tests: Array, i: int, shape: int, reach: float, table: Array) -> None:
    """A query's ``curved``, ``-per_residual``, ``-per_length`` and ``ceiling``."""
    per_residual, per_length, ceiling = _coefficients(
        shape, reach, table[0, i], table[1, i], table[2, i], table[3, i], table[4, i]
    )
    tests[i, 0], tests[i, 1] = shape != HALF_SPACE, -per_residual
    tests[i, 2], tests[i, 3] = -per_length, ceiling


@jit
def query_tests(shape: int, reach: Array, table: Array) -> Array:
    tests = np.empty((reach.size, 4), np.float32)
    for i in range(reach.size):
        set_test(tests, i, shape, reach[i], table)
    return tests


@inline_without_refcounts
def term(terms: Array, panel: int, which: int, like: Any) -> Any:
    """In panels that are as wide as the vector ``like``."""
    return simd.load(terms, (panel * TERMS + which) * simd.lanes(like), simd.lanes(like))


@inline_without_refcounts
def surviving(products: Any, terms: Array, panel: int, tests: Array, query: int) -> Any:
    """The test itself, for a panel and a query, as a bit for each row."""
    floors = -products
    for which in (BIAS, RESIDUAL, LENGTH):
        factor = simd.broadcast(tests, 4 * query + which, simd.lanes(floors))
        floors = simd.fma(term(terms, panel, which, floors), factor, floors)
    return simd.mask_bits(~(floors > simd.broadcast(tests, 4 * query + 3, simd.lanes(floors))))


@jit
def _sift(products: Array, squares: Array, tests: Array) -> Array:
    count, rows = products.shape
    panels = (rows + PANEL - 1) // PANEL
    terms = np.empty((panels, TERMS, PANEL), np.float32)
    for row in range(panels * PANEL):
        square = squares[min(row, rows - 1)]
        set_terms(terms, row, square, square, 0.0)
    hits = np.empty((panels, count), np.uint16)
    for query in range(count):
        for panel in range(panels):
            left = rows - panel * PANEL
            values = simd.load_first(products, query * rows + panel * PANEL, left, PANEL)
            present = np.uint64(_ALL_ROWS >> max(PANEL - left, 0))
            hits[panel, query] = surviving(values, terms, panel, tests, query) & present
    return hits


def hit_pairs(hits: Array, panels: Array, most: int) -> Iterator[Pairs]:
    """Lists the set bits of ``hits``, whose lines are those of ``panels``, row by row."""
    done, size = 0, min(hits.size * PANEL, most)
    while done < len(panels):
        queries, rows = np.empty(size, np.int64), np.empty(size, np.int64)
        done, count = _list(hits, panels, done, queries, rows)
        if count:
            yield Pairs(queries[:count], rows[:count])


@jit
def _list(hits: Array, panels: Array, first: int, queries: Array, rows: Array) -> tuple[int, int]:
    """Goes on from line ``first`` while any panel's pairs would fit. Gives where, and how many."""
    width, count = hits.shape[1], 0
    for line in range(first, panels.size):
        if count + PANEL * width > rows.size:
            return line, count
        wanted = np.uint64(0)
        for query in range(width):
            wanted |= hits[np.uint64(line), np.uint64(query)]
        while wanted:
            lane = trailing_zeros(wanted)
            wanted &= wanted - np.uint64(1)
            row, bit = panels[line] * PANEL + np.int64(lane), np.uint16(np.uint64(1) << lane)
            for start in range(0, width, _HITS):
                at, left = line * width + start, width - start
                asking = simd.mask_bits(simd.load_first(hits, at, left, _HITS) & bit != 0)
                while asking:
                    queries[count], rows[count] = start + np.int64(trailing_zeros(asking)), row
                    asking &= asking - np.uint64(1)
                    count += 1
    return panels.size, count
