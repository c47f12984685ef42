"""The searches on a GPU. A group of queries goes over the corpus tile by tile: a screen lists
candidates, the exact routine scores them, and the best so far tighten the limits of the next tile.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import cast

import numpy as np

from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import rows_on_cuda as shared
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, Kind
from tensorwire_server.ops.rules import FLOAT32
from tensorwire_server.ops.search import kernels
from tensorwire_server.ops.search.cuda import screens
from tensorwire_server.ops.search.found import NO_ROW, Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MATCH_BYTES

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
# Nothing can be pruned from the first tile, so it is only as large as keeps the card busy.
FIRST_PAIRS = 1 << 12
# A tile of g times the rows before it lets about g k through for each query. A smaller g would
# save scores, and cost launches.
GROWTH = 15
# The steps of a tile, which are milliseconds on any card, and its rows, whose places are 32 bits.
TILE_WORK, TILE_ROWS = 1 << 37, 1 << 30
# A corpus that is not stored travels in tiles of this size, each while the one before is screened.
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


@overrides(kernels.nearest)
def nearest(ctx: Context, search: Search) -> Found:
    assert search.k is not None
    xp, count, k, room = ctx.xp, search.count, search.k, _room(search.k)
    distances, indices = xp.empty((count, k), search.dtype), xp.empty((count, k), np.int64)
    scan = _Scan(ctx, search, k)

    def answer(queries: slice) -> None:
        group = _Group(ctx, search, queries)
        shortlists = xp.empty((group.size, room, 2), np.int64)
        held = xp.zeros(group.size, np.int64)

        def select(first_row: int) -> None:
            SELECT_BEST(
                ctx,
                group.size,
                _selecting_threads(k),
                *(group.places, group.scores, group.counts, group.capacity, first_row, group.skip),
                *(scan.groups, group.query_groups, k, room, shortlists, held, group.limits),
            )

        if search.candidates is None:
            scan.run(group, select)
        else:
            scan.run_listed(group, search.candidates_of(queries), select)
        outputs = (group.size * k, distances[queries], indices[queries])
        grid = blocks(group.size * k, THREADS)
        WRITE_NEIGHBORS[search.dtype](
            ctx, grid, THREADS, shortlists, held, NO_ROW, room, k, *outputs
        )

    for queries in ctx.tiles(count, _group_size(count, search.features, k)):
        answer(queries)
    return Found(distances, indices)


@overrides(kernels.within)
def within(ctx: Context, search: Search) -> Found:
    xp, count = ctx.xp, search.count
    scan = _Scan(ctx, search, 0)
    # A column for each match: its row, distance and query, in the one type that a sort takes.
    parts = [xp.empty((3, 0), np.float64)]

    def answer(queries: slice) -> None:
        group = _Group(ctx, search, queries)

        def collect(first_row: int) -> None:
            width = int(group.counts.max())
            places, scores = group.places[:, :width], group.scores[:, :width]
            matched = (xp.arange(width) < group.counts[:, None]) & (scores <= group.limits[:, None])
            if group.skip is not None:
                matched &= places != (group.skip - first_row)[:, None]
            if scan.groups is not None and group.query_groups is not None:
                listed = xp.where(matched, places, 0).astype(np.int64) + first_row
                matched &= scan.groups[listed] != group.query_groups[:, None]
            if found := int(xp.count_nonzero(matched)):
                ctx.reserve(found * MATCH_BYTES)
                at = xp.nonzero(matched)
                rows = places[at].astype(np.int64) + first_row
                parts.append(xp.stack([rows, scores[at], at[0] + queries.start]))
            group.counts.fill(0)

        scan.run(group, collect)

    for queries in ctx.tiles(count, _group_size(count, search.features, 1)):
        answer(queries)
    matches = xp.concatenate(parts, axis=1)
    parts.clear()
    if not matches.size:
        return Found(
            xp.empty(0, search.dtype), xp.empty(0, np.int64), xp.zeros(count + 1, np.int64)
        )
    rows, distances, owners = matches[:, xp.lexsort(matches)]
    offsets = xp.searchsorted(xp.ascontiguousarray(owners), xp.arange(count + 1, dtype=np.float64))
    return Found(distances.astype(search.dtype), rows.astype(np.int64), offsets)


class _Group:
    """Some queries on the device, with their limits and their lists of candidates."""

    def __init__(self, ctx: Context, search: Search, queries: slice) -> None:
        xp, to_device = ctx.xp, ctx.backend.to_device
        self.host = search.queries.read(queries).astype(np.float64)
        self.size = len(self.host)
        self.queries = to_device(self.host)
        own_rows = search.own_rows(queries)
        self.skip = None if own_rows is None else to_device(own_rows)
        groups = search.query_groups
        self.query_groups = None if groups is None else to_device(groups[queries])
        # While a limit is NaN, no screen drops anything.
        self.limits = to_device(search.limits_of(queries))
        self.capacity = min(search.corpus.shape[0], max(LIST_PAIRS // self.size, 1))
        self.counts = xp.zeros(self.size, np.int32)
        self.places = xp.empty((self.size, self.capacity), np.int32)
        self.scores = xp.empty((self.size, self.capacity), np.float64)


class _Scan:
    """The corpus on the device, and the screens that have not yet proved too loose for it."""

    def __init__(self, ctx: Context, search: Search, k: int) -> None:
        self.ctx, self.search, self.k = ctx, search, k
        self.backend = cast(CudaBackend, ctx.backend)
        self.travelling = (
            search.corpus.attachments is None and search.corpus.location is Location.HOST
        )
        self.corpus = ctx.empty(search.corpus) if self.travelling else search.corpus.load(ctx)
        keep = search.filter.flags()
        self.keep = None if keep is None else ctx.backend.to_device(keep)
        self.first = 0 if keep is None else int(keep.argmax())
        self.groups = None if search.groups is None else ctx.backend.to_device(search.groups)
        self.screens = screens.screens(ctx, search) if search.candidates is None else []

    def run_listed(self, group: _Group, rows: Array, take: Callable[[int], None]) -> None:
        """`run` for each query's own ``rows``, among which -1 is none."""
        whole, to_device = slice(0, len(self.corpus)), self.backend.to_device
        if self.travelling:
            next(self.backend.upload(self.search.corpus.read(), self.corpus, [whole]))
            self.travelling = False
        rows = -np.sort(-rows, axis=1).astype(np.int32)
        for columns in self.ctx.tiles(rows.shape[1], group.capacity):
            some = np.ascontiguousarray(rows[:, columns])
            group.places[:, : some.shape[1]] = to_device(some)
            group.counts[:] = to_device((some >= 0).sum(axis=1, dtype=np.int32))
            self._score(group, whole, take)

    def run(self, group: _Group, take: Callable[[int], None]) -> None:
        """Calls ``take(first_row)`` for each tile, once its candidates are listed and scored.

        The host waits for the device only where a list could overflow. With few queries that is
        never, and with many it is once in milliseconds.
        """
        tiles = list(self._tiles(group.size))
        arrivals: Iterator[slice] = iter(tiles)
        if self.travelling:
            arrivals = self.backend.upload(self.search.corpus.read(), self.corpus, tiles)
            self.travelling = False
        screen = self.screens[0](group.host)
        next(arrivals)
        for tile in tiles:
            self._list(screen, group, tile)
            next(arrivals, None)
            while tile.stop - tile.start > group.capacity:
                counts = self.backend.to_host(group.counts)
                if len(self.screens) > 1 and self._wasteful(tile, counts):
                    del self.screens[0]
                    screen = self.screens[0](group.host)
                elif counts.max() > group.capacity:
                    # Piece by piece, no list can overflow, and the limits tighten on the way.
                    *pieces, tile = _cut(tile, group.capacity)
                    group.counts.fill(0)
                    for piece in pieces:
                        self._list(screen, group, piece)
                        self._score(group, piece, take)
                else:
                    break
                group.counts.fill(0)
                self._list(screen, group, tile)
            self._score(group, tile, take)

    def _tiles(self, queries: int) -> Iterator[slice]:
        search, k = self.search, self.k
        total = search.corpus.shape[0]
        first = self.first
        most = min(TILE_WORK // (queries * (search.features * search.metric.cost + 32)), TILE_ROWS)
        if self.travelling:
            most = min(most, TRAVELLING_BYTES // max(search.corpus.nbytes // total, 1))
        start, size = first, max(2 * k + WARP, FIRST_PAIRS // queries) if k else most
        while start < total:
            stop = min(start + max(min(size, most), 1), total)
            yield slice(start, stop)
            start, size = stop, GROWTH * (stop - first)

    def _list(self, screen: screens.Screen, group: _Group, tile: slice) -> None:
        self.ctx.check()
        keep = None if self.keep is None else self.keep[tile]
        lists = (keep, group.places, group.counts, group.capacity)
        single = self.search.dtype == FLOAT32
        screen(tile, self.corpus[tile], screens.Lists(group.limits, single, 0, *lists))

    def _wasteful(self, tile: slice, counts: Array) -> bool:
        """Whether the candidates, beyond a few times those that any screen must list, would cost
        more to score than the next screen costs to run."""
        rows = tile.stop - tile.start
        return bool(counts.mean() > rows / SCORE_COST + 4 * self.k * rows / max(tile.start, 1))

    def _score(self, group: _Group, tile: slice, take: Callable[[int], None]) -> None:
        search, rows = self.search, self.corpus[tile]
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
        take(tile.start)


def _cut(tile: slice, size: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise([*range(tile.start, tile.stop, size), tile.stop])]
