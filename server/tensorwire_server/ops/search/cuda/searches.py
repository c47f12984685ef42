"""The searches on a GPU. A group of queries goes over the corpus slab by slab: a screen lists
candidates, the exact routine scores them, and the best so far tighten the limits of the next slab.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import cast

import numpy as np

from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import rows_on_cuda as shared
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, Kind
from tensorwire_server.ops.rules import FLOAT32
from tensorwire_server.ops.search.cpu import searches
from tensorwire_server.ops.search.cpu.sizes import MATCH_BYTES
from tensorwire_server.ops.search.cuda import screens
from tensorwire_server.ops.search.request import Search

# A shortlist with up to this much room is sorted in shared memory, of which that is 32 KiB.
SHARED_ENTRIES = 2048
MOST_SELECTING_THREADS = 1024

_SOURCE = shared.source(
    __file__,
    "select.cu",
    SHARED_ENTRIES=SHARED_ENTRIES,
    MOST_SELECTING_THREADS=MOST_SELECTING_THREADS,
)
SCORE = Kernel(_SOURCE, "score")
SELECT_BEST = Kernel(_SOURCE, "select_best")
WRITE_NEIGHBORS = Kernel(_SOURCE, "write_neighbors", FLOATS)

# A group reads the corpus once. At this many queries that is nothing beside the arithmetic.
GROUP_QUERIES, GROUP_BYTES = 1024, 32 << 20
# The candidates that a group's lists hold between them.
LIST_PAIRS = 1 << 22
# Nothing can be pruned from the first slab, so it is only as large as keeps the card busy.
FIRST_PAIRS = 1 << 12
# A slab of g times the rows before it lets about g k through for each query. A smaller g would
# save scores, and cost launches.
GROWTH = 15
# The steps of a slab, which are milliseconds on any card, and its rows, whose places are 32 bits.
SLAB_WORK, SLAB_ROWS = 1 << 37, 1 << 30
# A corpus that is not stored travels in slabs of this size, each while the one before is screened.
TRAVELLING_BYTES = 64 << 20
# A score costs about this many of the next screen's tests.
SCORE_COST = 64


def _selecting_threads(k: int) -> int:
    return min(max(blocks(k, 2 * WARP), 2) * WARP, MOST_SELECTING_THREADS)


def _room(k: int) -> int:
    """A sort frees at least half of a shortlist, and room for a candidate from each thread."""
    return k + max(k, 2 * _selecting_threads(k))


def _query_bytes(features: int, k: int) -> int:
    """In float64, in the forms of two screens, and with its shortlist."""
    return 24 * features + 16 * _room(k) + 256


def _group_size(queries: int, features: int, k: int) -> int:
    return max(min(queries, GROUP_QUERIES, GROUP_BYTES // _query_bytes(features, k)), 1)


def search_scratch(queries: int, rows: int, features: int, k: int) -> int:
    """The bytes that `nearest` or `within` takes, less the matches."""
    group = _group_size(queries, features, k)
    row_bytes = 8 * features + 32
    strip = min(rows * row_bytes, max(screens.STRIP_BYTES, row_bytes))
    # Products and their stand-ins; or, while codes are made, rows and their codes.
    strip += max(4 * min(group * rows, screens.STRIP_PAIRS), strip)
    # A place and a score; and for a radius, the flags and running counts that pick out matches.
    lists = 24 * min(group * rows, LIST_PAIRS)
    return group * _query_bytes(features, k) + 8 * features + rows + strip + lists


@overrides(searches.nearest)
def nearest(ctx: Context, search: Search, k: int) -> tuple[Array, Array]:
    xp, count, room = ctx.xp, search.queries.shape[0], _room(k)
    distances, indices = xp.empty((count, k), search.dtype), xp.empty((count, k), np.int64)
    sweep = _Sweep(ctx, search, k)

    def answer(queries: slice) -> None:
        group = _Group(ctx, search, queries, np.nan)
        shortlists = xp.empty((group.size, room, 2), np.int64)
        held = xp.zeros(group.size, np.int64)

        def select(first_row: int) -> None:
            SELECT_BEST(
                ctx,
                group.size,
                _selecting_threads(k),
                *(group.places, group.scores, group.counts, group.capacity, first_row, group.skip),
                *(k, room, shortlists, held, group.limits),
            )

        sweep.run(group, select)
        outputs = (group.size * k, distances[queries], indices[queries])
        grid = blocks(group.size * k, THREADS)
        WRITE_NEIGHBORS[search.dtype](ctx, grid, THREADS, shortlists, room, k, *outputs)

    for queries in ctx.tiles(count, _group_size(count, search.features, k)):
        answer(queries)
    return distances, indices


@overrides(searches.within)
def within(ctx: Context, search: Search, radius: float) -> tuple[Array, Array, Array]:
    xp, count = ctx.xp, search.queries.shape[0]
    sweep = _Sweep(ctx, search, 0)
    # A column for each match: its row, distance and query, in the one type that a sort takes.
    parts = [xp.empty((3, 0), np.float64)]

    def answer(queries: slice) -> None:
        group = _Group(ctx, search, queries, radius)

        def collect(first_row: int) -> None:
            width = int(group.counts.max())
            places, scores = group.places[:, :width], group.scores[:, :width]
            matched = (xp.arange(width) < group.counts[:, None]) & (scores <= radius)
            if group.skip is not None:
                matched &= places != (group.skip - first_row)[:, None]
            if found := int(xp.count_nonzero(matched)):
                ctx.reserve(found * MATCH_BYTES)
                at = xp.nonzero(matched)
                rows = places[at].astype(np.int64) + first_row
                parts.append(xp.stack([rows, scores[at], at[0] + queries.start]))
            group.counts.fill(0)

        sweep.run(group, collect)

    for queries in ctx.tiles(count, _group_size(count, search.features, 1)):
        answer(queries)
    matches = xp.concatenate(parts, axis=1)
    parts.clear()
    if not matches.size:
        return xp.empty(0, search.dtype), xp.empty(0, np.int64), xp.zeros(count + 1, np.int64)
    rows, distances, owners = matches[:, xp.lexsort(matches)]
    offsets = xp.searchsorted(xp.ascontiguousarray(owners), xp.arange(count + 1, dtype=np.float64))
    return distances.astype(search.dtype), rows.astype(np.int64), offsets


class _Group:
    """Some queries on the device, with their limits and their lists of candidates."""

    def __init__(self, ctx: Context, search: Search, queries: slice, limit: float) -> None:
        xp, to_device = ctx.xp, ctx.backend.to_device
        self.host = search.queries.host[queries].astype(np.float64)
        self.size = len(self.host)
        self.queries = to_device(self.host)
        self.skip = None if search.skip is None else to_device(search.skip[queries])
        # While a limit is NaN, no screen drops anything.
        self.limits = xp.full(self.size, limit, np.float64)
        self.capacity = min(search.corpus.shape[0], max(LIST_PAIRS // self.size, 1))
        self.counts = xp.zeros(self.size, np.int32)
        self.places = xp.empty((self.size, self.capacity), np.int32)
        self.scores = xp.empty((self.size, self.capacity), np.float64)


class _Sweep:
    """The corpus on the device, and the screens that have not yet proved too loose for it."""

    def __init__(self, ctx: Context, search: Search, k: int) -> None:
        self.ctx, self.search, self.k = ctx, search, k
        self.backend = cast(CudaBackend, ctx.backend)
        self.travelling = search.corpus.part.attachments is None
        self.corpus = ctx.empty(search.corpus) if self.travelling else search.corpus.load(ctx)
        self.keep = None if search.keep is None else ctx.backend.to_device(search.keep)
        self.ladder = screens.ladder(ctx, search)

    def run(self, group: _Group, take: Callable[[int], None]) -> None:
        """Calls ``take(first_row)`` for each slab, once its candidates are listed and scored.

        The host waits for the device only where a list could overflow. With few queries that is
        never, and with many it is once in milliseconds.
        """
        slabs = list(self._slabs(group.size))
        arrivals: Iterator[slice] = iter(slabs)
        if self.travelling:
            arrivals = self.backend.upload(self.search.corpus.host, self.corpus, slabs)
            self.travelling = False
        screen = self.ladder[0](group.host)
        next(arrivals)
        for slab in slabs:
            self._list(screen, group, slab)
            next(arrivals, None)
            while slab.stop - slab.start > group.capacity:
                counts = self.backend.to_host(group.counts)
                if len(self.ladder) > 1 and self._wasteful(slab, counts):
                    del self.ladder[0]
                    screen = self.ladder[0](group.host)
                elif counts.max() > group.capacity:
                    # Piece by piece, no list can overflow, and the limits tighten on the way.
                    *pieces, slab = _cut(slab, group.capacity)
                    group.counts.fill(0)
                    for piece in pieces:
                        self._list(screen, group, piece)
                        self._score(group, piece, take)
                else:
                    break
                group.counts.fill(0)
                self._list(screen, group, slab)
            self._score(group, slab, take)

    def _slabs(self, queries: int) -> Iterator[slice]:
        search, k = self.search, self.k
        total = search.corpus.shape[0]
        first = 0 if search.keep is None else int(search.keep.argmax())
        most = min(SLAB_WORK // (queries * (search.features * search.metric.cost + 32)), SLAB_ROWS)
        if self.travelling:
            most = min(most, TRAVELLING_BYTES // max(search.corpus.host[:1].nbytes, 1))
        start, size = first, max(2 * k + WARP, FIRST_PAIRS // queries) if k else most
        while start < total:
            stop = min(start + max(min(size, most), 1), total)
            yield slice(start, stop)
            start, size = stop, GROWTH * (stop - first)

    def _list(self, screen: screens.Screen, group: _Group, slab: slice) -> None:
        self.ctx.check()
        keep = None if self.keep is None else self.keep[slab]
        lists = (keep, group.places, group.counts, group.capacity)
        single = self.search.dtype == FLOAT32
        screen(slab, self.corpus[slab], screens.Lists(group.limits, single, 0, *lists))

    def _wasteful(self, slab: slice, counts: Array) -> bool:
        """Whether the candidates, beyond a few times those that any screen must list, would cost
        more to score than the next screen costs to run."""
        rows = slab.stop - slab.start
        return bool(counts.mean() > rows / SCORE_COST + 4 * self.k * rows / max(slab.start, 1))

    def _score(self, group: _Group, slab: slice, take: Callable[[int], None]) -> None:
        search, rows = self.search, self.corpus[slab]
        # Enough blocks for the card, which loop over however many candidates there are.
        across = min(blocks(4 * self.backend.processors, group.size), shared.team_grid(len(rows)))
        SCORE(
            self.ctx,
            (across, group.size),
            THREADS,
            *(group.queries, rows, shared.type_code(rows), search.features),
            *(Kind.of(search.metric), search.metric.p, search.dtype == FLOAT32),
            *(group.places, group.counts, group.capacity, group.scores),
        )
        take(slab.start)


def _cut(slab: slice, size: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise([*range(slab.start, slab.stop, size), slab.stop])]
