"""Selection with a heap for each query, whose top is the worst row kept."""

import threading

import numpy as np

from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu import select_on_numpy
from tensorwire_server.ops.search.cpu.select_on_numpy import NO_ROW, Shortlist
from tensorwire_server.ops.search.cpu.tiles import Scored

# Steps of sorting between checks for cancellation: a few milliseconds.
SORTING_STEPS = 1 << 15


@overrides(select_on_numpy.shortlist)
def shortlist(ctx: Context, limits: Array, k: int) -> Shortlist:
    return _Heaps(limits, k)


@overrides(select_on_numpy.in_order)
def in_order(ctx: Context, scored: Scored, counts: Array) -> tuple[Array, Array]:
    offsets = np.concatenate(([0], counts.cumsum()))
    distances, rows = np.empty_like(scored.distances), np.empty_like(scored.rows)
    places = offsets.copy()
    for part in ctx.tiles(len(rows), 16 * SORTING_STEPS):
        _group(*scored.at(part), places, distances, rows)
    _sort_lists(ctx, distances, rows, offsets, int(counts.max()))
    return distances, rows


class _Heaps:
    def __init__(self, limits: Array, k: int) -> None:
        self.limits = limits
        self._k = k
        self._distances = np.full(len(limits) * k, np.nan)
        self._rows = np.full(len(limits) * k, NO_ROW)
        self._vacant = np.full(len(limits), k)
        self._lock = threading.Lock()

    def offer(self, scored: Scored) -> None:
        if len(scored.rows):
            with self._lock:
                _offer(*scored, self._distances, self._rows, self._k, self._vacant, self.limits)

    def settle(self) -> None:
        pass

    def ranked(self, ctx: Context) -> tuple[Array, Array]:
        k = self._k
        _sort_lists(ctx, self._distances, self._rows, np.arange(0, len(self._rows) + 1, k), k)
        return self._distances.reshape(-1, k), self._rows.reshape(-1, k)


def _sort_lists(ctx: Context, distances: Array, rows: Array, offsets: Array, longest: int) -> None:
    def sort(lists: slice) -> None:
        for steps in ctx.tiles(2 * longest, SORTING_STEPS):
            _heap_sort(
                distances, rows, offsets[lists.start : lists.stop + 1], steps.start, steps.stop
            )

    ctx.parallel(len(offsets) - 1, SORTING_STEPS // (2 * longest + 1) + 1, sort)


@inline
def _after(distance: float, row: int, other: float, other_row: int) -> bool:
    """Whether a row comes after another: by distance, then by number, with NaN last."""
    if abs(distance - other) > 0:
        return distance > other
    return row > other_row if np.isnan(distance) == np.isnan(other) else np.isnan(distance)


@inline
def _sink(
    distances: Array, rows: Array, start: int, size: int, place: int, distance: float, row: int
) -> None:
    """Puts an entry at ``place`` in the heap at ``start``, or as far below as it belongs."""
    hole, last = start + place, start + size - 1
    while 2 * hole - start < last:
        left = 2 * hole - start + 1
        right = min(left + 1, last)
        child = left + _after(distances[right], rows[right], distances[left], rows[left])
        if not _after(distances[child], rows[child], distance, row):
            break
        distances[hole], rows[hole] = distances[child], rows[child]
        hole = child
    distances[hole], rows[hole] = distance, row


@jit
def _offer(
    queries: Array,
    new_rows: Array,
    new_distances: Array,
    distances: Array,
    rows: Array,
    k: int,
    vacant: Array,
    limits: Array,
) -> None:
    """A heap fills from the back, where entries have little way to sink. Its top comes last."""
    for i in range(queries.size):
        query, distance, row = queries[i], new_distances[i], new_rows[i]
        top = query * k
        if _after(distances[top], rows[top], distance, row):
            vacant[query] = max(vacant[query] - 1, 0)
            _sink(distances, rows, top, k, vacant[query], distance, row)
            if not np.isnan(distances[top]):
                limits[query] = distances[top]


@jit
def _heap_sort(distances: Array, rows: Array, offsets: Array, first: int, last: int) -> None:
    """Takes steps ``first`` to ``last`` for each list. One of n entries is sorted after 2 n."""
    for i in range(offsets.size - 1):
        start, size = offsets[i], offsets[i + 1] - offsets[i]
        for step in range(first, min(last, 2 * size)):
            # The first n steps build the heap from the back, and the rest move its top there.
            building = step < size
            place = size - 1 - step if building else 2 * size - 1 - step
            distance, row = distances[start + place], rows[start + place]
            if not building:
                distances[start + place], rows[start + place] = distances[start], rows[start]
            heap, hole = (size, place) if building else (place, 0)
            if heap:
                _sink(distances, rows, start, heap, hole, distance, row)


@jit
def _group(
    queries: Array,
    rows: Array,
    distances: Array,
    places: Array,
    to_distances: Array,
    to_rows: Array,
) -> None:
    for i in range(queries.size):
        place = places[queries[i]]
        places[queries[i]] += 1
        to_distances[place], to_rows[place] = distances[i], rows[i]
