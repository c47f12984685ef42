"""Selection with a heap of entries for each query, whose top is the worst row kept."""

import threading

import numpy as np

from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu import select_on_numpy
from tensorwire_server.ops.search.cpu.select_on_numpy import Shortlist, SortedShortlist
from tensorwire_server.ops.search.found import EMPTY, Found
from tensorwire_server.ops.search.sorting import MOVE_STEP, Lists, Scored, sort
from tensorwire_server.ops.search.sorting_on_numba import before

# Larger heaps outgrow the caches, and then sorting a pile now and again is quicker.
HEAP_BELOW_K = 512


@overrides(select_on_numpy.shortlist)
def shortlist(ctx: Context, limits: Array, k: int) -> Shortlist:
    return (Heaps if k < HEAP_BELOW_K else SortedShortlist)(ctx, limits, k)


class Heaps:
    def __init__(self, ctx: Context, limits: Array, k: int) -> None:
        self.limits = limits
        self._ctx, self._k = ctx, k
        entries = np.empty(len(limits) * k, np.complex128)
        for step in ctx.tiles(len(entries), MOVE_STEP):
            entries[step] = EMPTY
        # The arguments of `push` that follow the entry.
        self.state = entries, k, np.full(len(limits), k), limits
        self._lock = threading.Lock()

    def offer(self, scored: Scored) -> None:
        if len(scored.rows):
            with self._lock:
                _push_all(scored.queries, scored.rows, scored.distances, *self.state)

    def settle(self) -> None:
        pass

    def write(self, out: Found) -> None:
        entries = self.state[0]
        if self._k > 1:
            sort(self._ctx, Lists(entries, np.arange(0, len(entries) + 1, self._k)))
        out.fill(self._ctx, entries)


@inline_without_refcounts
def push(query: int, entry: complex, heaps: Array, k: int, vacant: Array, limits: Array) -> None:
    """A heap fills from the back, where entries have little way to sink. Its top comes last."""
    top = query * k
    if not before(entry, heaps[top]):
        return
    vacant[query] = max(vacant[query] - 1, 0)
    hole, last = top + vacant[query], top + k - 1
    while 2 * hole - top < last:
        left = 2 * hole - top + 1
        child = left + before(heaps[left], heaps[min(left + 1, last)])
        if not before(entry, heaps[child]):
            break
        heaps[hole] = heaps[child]
        hole = child
    heaps[hole] = entry
    if not np.isnan(heaps[top].real):
        limits[query] = heaps[top].real


@jit
def _push_all(
    queries: Array,
    rows: Array,
    distances: Array,
    heaps: Array,
    k: int,
    vacant: Array,
    limits: Array,
) -> None:
    for i in range(queries.size):
        push(queries[i], complex(distances[i], rows[i]), heaps, k, vacant, limits)
