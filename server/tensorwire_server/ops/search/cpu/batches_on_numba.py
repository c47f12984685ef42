"""Searches a batch of small corpora, such as point clouds, in one compiled loop.

There a general scan would spend its time in Python. This loop screens, scores and selects for one
query after another, so each row is screened with the very latest limit.

The screen is the metric itself in float64, for a panel of rows at a time. It differs from the exact
routine only in the order of a sum of terms that are not negative, so each is within (M + 2) 2⁻⁵³ of
the true sum, plus what underflow loses. A row whose rounded distance is at most the limit therefore
has a sum below `_ceiling`. If that overflows, nothing is dropped, and nor is a NaN.
"""

import copy
import math
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import NAMES, Metric
from tensorwire_server.ops.search.cpu import searches
from tensorwire_server.ops.search.cpu.exact_on_numba import COSINE, MINKOWSKI, distance, prepared
from tensorwire_server.ops.search.cpu.panels import spread
from tensorwire_server.ops.search.cpu.rows_on_numba import Rows, as_rows, padded, read, safe_square
from tensorwire_server.ops.search.cpu.select_on_numba import Heaps, push
from tensorwire_server.ops.search.cpu.tree import costs
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL, query_bytes

# Costs are in nanoseconds, roughly: to screen one value, and to score and keep a row beyond its
# features. A task takes a few milliseconds, and a general scan about one before it gets going.
SCREEN_COST, SCORE_COST = 0.15, 50
TASK_COST, SCAN_OVERHEAD = 3e6, 1e6
# With more features, the screens of a general scan are quicker than float64.
FEW_FEATURES = 16

_UNSCREENED, _SQUARES, _GAPS, _WIDEST = range(4)


@overrides(searches.small_batch)
def small_batch(ctx: Context, search: Search) -> Found | None:
    assert search.k is not None
    assert search.lengths is not None
    if search.metric.of_bits:
        return None
    if search.rows and costs.suits(search):
        # Unlike a scan, this loop has no overhead for each corpus.
        scanning = costs.of_scan(search, search.rows) - costs.SCAN_OVERHEAD
        if costs.of_own_tree(search, search.rows) < scanning:
            return None
    k, lengths, count, sizes = search.k, search.lengths, search.count, search.sizes
    rows, features, screen = search.rows, search.features, _screen_for(search.metric)
    # Of rows in random order, about this many are among the best k when they arrive.
    scores = min(rows, k * (1 + math.log(rows / k))) if screen else rows
    cost = SCREEN_COST * rows * features + scores * (SCORE_COST + features * search.metric.cost)
    suited = (screen and features <= FEW_FEATURES) or count * cost <= SCAN_OVERHEAD
    if not (suited and cost <= TASK_COST and 0 < (rows + PANEL) * features <= sizes.strip_values):
        return None

    # A task is several whole corpora, or some of the queries of one.
    room = min(sizes.strip_values * 16 // query_bytes(features, k), int(TASK_COST // cost))
    corpora, queries = max(room // (count + rows // PANEL), 1), max(min(room, count), 1)
    tasks = [
        (slice(first, min(first + corpora, len(lengths))), slice(query, query + queries))
        for first in range(0, len(lengths), corpora)
        for query in range(0, count, queries)
    ]
    found = Found.unfilled((len(lengths), count, k), search.dtype)
    name, order = NAMES.index(search.metric.name), spread(-(-rows // PANEL))
    settings = screen, name, search.metric.p, search.dtype == np.float32
    alone = copy.copy(ctx)
    alone.threads = 1

    def answer(task: slice) -> None:
        some, block = tasks[task.start]
        asking = search.queries.read(some)[:, block].reshape(-1, features)
        heaps = Heaps(alone, np.full(len(asking), np.nan), k)
        own_row = -1 if search.first_query is None else block.start
        corpus = as_rows(search.corpus.read(some).reshape(-1, features))
        batch = rows, lengths[some], order, own_row
        arguments = (
            *corpus,
            *batch,
            *prepared(as_rows(asking), len(asking), name == COSINE),
            *settings,
            *heaps.state,
        )
        _search(*arguments)
        heaps.write(Found(found.distances[some, block], found.indices[some, block]))

    ctx.parallel(len(tasks), 1, answer, reports=True)
    return found


def _screen_for(metric: Metric) -> int:
    if not metric.of_differences:
        return _UNSCREENED
    return {2: _SQUARES, 1: _GAPS, math.inf: _WIDEST}.get(metric.p, _UNSCREENED)


@inline_without_refcounts
def _ceiling(limit: float, squared: bool) -> float:
    """Allows for rounding to float32, even below its normal range, and for both sums' errors."""
    reach = limit * (1 + 2.0**-22) + 2.0**-149
    return reach * reach if squared else reach


@inline_without_refcounts
def _sums(screen: int, panels: Array, at: int, block: Array, query: int, features: int) -> Any:
    total = simd.zeros(panels, PANEL)
    for j in range(features):
        gap = simd.load(panels, at + j * PANEL, PANEL) - simd.broadcast(block, query + j, PANEL)
        if screen == _SQUARES:
            total = simd.fma(gap, gap, total)
        elif screen == _GAPS:
            total = total + abs(gap)
        else:
            total = simd.maximum(abs(gap), total)
    return total


@inline_without_refcounts
def _hits(screen: int, panels: Array, place: int, block: Array, query: int, ceiling: float) -> Any:
    """A bit for each row of a panel that survives."""
    features = panels.shape[1]
    sums = _sums(screen, panels, place * features * PANEL, block, query * block.shape[1], features)
    return np.int64(simd.mask_bits(~(sums > ceiling)))


@inline_without_refcounts
def _next_hits(
    screen: int, panels: Array, place: int, block: Array, query: int, ceiling: float
) -> tuple[int, int]:
    """The first panel from ``place`` on with a row that survives, and its `_hits`."""
    while place < len(panels):
        hits = _hits(screen, panels, place, block, query, ceiling)
        if hits:
            return place, hits
        place += 1
    return place, 0


@jit
def _search(
    raw: Array,
    kind: int,
    features: int,
    row_bytes: int,
    rows: int,
    lengths: Array,
    order: Array,
    own_row: int,
    block: Array,
    squares: Array,
    screen: int,
    name: int,
    p: float,
    single: bool,
    heaps: Array,
    k: int,
    vacant: Array,
    limits: Array,
) -> None:
    """``block`` has as many queries for each corpus. ``own_row`` is the first one's, or -1."""
    corpus, y = Rows(raw, kind, features, row_bytes), np.empty(padded(features))
    count, squared = len(block) // lengths.size, name == MINKOWSKI and screen == _SQUARES
    # Each corpus in turn, feature by feature within a panel, with the panels in ``order``.
    room, firsts = np.zeros((order.size, features, PANEL)), np.empty(order.size, np.int64)
    for number in range(lengths.size):
        length, filled = lengths[number], 0
        for first in order * PANEL:
            for row in range(first, min(first + PANEL, length) if screen else 0):
                read(corpus, number * rows + row, y)
                for j in range(features):
                    room[filled, j, row - first] = y[j]
            firsts[filled] = first
            filled += first < length
        panels = room[:filled]
        for query in range(number * count, (number + 1) * count):
            left_out = own_row + query - number * count if own_row >= 0 else -1
            place, ceiling = 0, math.nan
            while place < filled:
                # With a constant for the screen, the loop is compiled without its branches.
                if screen == _SQUARES:
                    place, hits = _next_hits(_SQUARES, panels, place, block, query, ceiling)
                else:
                    place, hits = _next_hits(screen, panels, place, block, query, ceiling)
                for lane in range(min(PANEL, length - firsts[place]) if hits else 0):
                    row = firsts[place] + lane
                    if hits >> lane & 1 and row != left_out:
                        read(corpus, number * rows + row, y)
                        both = squares[query] * safe_square(y) if name == COSINE else 0.0
                        exact = distance(block, query * y.size, y, both, name, p, single)
                        push(query, complex(exact, row), heaps, k, vacant, limits)
                        if screen:
                            ceiling = _ceiling(limits[query], squared)
                            hits = _hits(screen, panels, place, block, query, ceiling)
                place += 1
