"""The scorers that list their matches: for `radius_search`, and for a k too large for a block."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire_server.backends.cuda.kernel import Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.rows_on_cuda import THREADS
from tensorwire_server.ops.rules import FLOAT32, INT64
from tensorwire_server.ops.search.cuda import select
from tensorwire_server.ops.search.cuda.queries import Queries
from tensorwire_server.ops.search.cuda.select import Scorer
from tensorwire_server.ops.search.cuda.source import OVERFLOWS, TILE_ROWS, source
from tensorwire_server.ops.search.cuda.strips import Stage
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MATCH_BYTES, Sizes

# A ``Match`` of stage.cuh is so many int64 values: its query, its distance's key, and its row.
MATCH_VALUES = 3
# The first runs fit in shared memory. Each further run in a merge costs a binary search, and saves
# some of a launch.
FIRST_RUN, MERGED_RUNS = 1024, 4
# One block reads all of a query's matches several times, so it is as large as a block can be.
SELECTING_THREADS = 1024
# A stage is expected to list 7 k matches for each query, and has room for this many times k.
ROOM_PER_K = 16

_SOURCE = source(
    "lists.cu", FIRST_RUN=FIRST_RUN, MERGED_RUNS=MERGED_RUNS, SELECTING_THREADS=SELECTING_THREADS
)
SELECT_K = Kernel(_SOURCE, "select_k")
SORT_RUNS = Kernel(_SOURCE, "sort_runs")
MERGE_RUNS = Kernel(_SOURCE, "merge_runs")
LIST_TABLE = Kernel(_SOURCE, "list_table")
WRITE_MATCHES = Kernel(_SOURCE, "write_matches")


def listed_at_first(sizes: Sizes, pairs: int) -> int:
    """The matches that a list has room for before it is known how many there are."""
    return min(pairs, 8 * sizes.listed_pairs)


def _room(k: int, rows: int) -> int:
    return blocks(min(ROOM_PER_K * k, rows), TILE_ROWS) * TILE_ROWS


def selecting_bytes(k: int, rows: int) -> int:
    """What `SelectedBest` takes for each query, if a search needs it."""
    return 8 * MATCH_VALUES * (_room(k, rows) + 2 * k) if k > select.BLOCK_K else 0


def _unfilled(ctx: Context, matches: int) -> Array:
    array: Array = ctx.xp.empty((matches, MATCH_VALUES), INT64)
    return array


def _sorted(ctx: Context, matches: Array, lists: int, size: int, spare: Array | None) -> Array:
    """Sorts each of ``lists`` lists of ``size`` matches, which end up here or in ``spare``."""
    SORT_RUNS(ctx, (blocks(size, FIRST_RUN), lists), THREADS, matches, size)
    run = FIRST_RUN
    while run < size:
        ctx.check()
        spare = _unfilled(ctx, lists * size) if spare is None else spare
        MERGE_RUNS(ctx, (blocks(size, THREADS), lists), THREADS, matches, size, run, spare)
        matches, spare, run = spare, matches, run * MERGED_RUNS
    return matches


class SelectedBest(Scorer):
    """`Best` for any k. Each stage selects, and only the answer is sorted.

    The host does not wait for a stage's count. If one has overflowed its room, which takes rows
    that come in clumps, the queries start again with stages so small that none can.
    """

    def __init__(self, ctx: Context, search: Search, queries: int) -> None:
        super().__init__(ctx, search)
        k = search.k or 0
        self._room = _room(k, search.candidate_count or search.rows)
        self._pool = _unfilled(ctx, queries * self._room)
        self._chosen, self._spare = (_unfilled(ctx, queries * k) for _ in range(2))
        self._started = self._may_overflow = False

    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None:
        queries, pool = self._queries, (self._pool, self._room)
        self._list(stage, marks, picks, *pool, None, 0)
        earlier, self._chosen, self._spare = self._chosen, self._spare, self._chosen
        SELECT_K(
            self.ctx,
            queries.count,
            SELECTING_THREADS,
            *(*pool, earlier if self._started else None, self._chosen),
            *(queries.counters, queries.limits, queries.k, queries.single, *queries.table),
        )
        self._started = True
        self._may_overflow |= stage.tiles * TILE_ROWS > self._room

    def finish(self) -> bool:
        if not self._started:
            return True
        ctx, queries, unsure = self.ctx, self._queries, self._may_overflow
        self.restart()
        size = queries.count * queries.k
        matches = _sorted(ctx, self._chosen, queries.count, queries.k, self._spare)
        into = (queries.single, *queries.table, None)
        WRITE_MATCHES(ctx, blocks(size, THREADS), THREADS, matches, size, 0, *into)
        if unsure and ctx.backend.to_host(queries.counters)[:, OVERFLOWS].any():
            self.most_rows = self._room
            return False
        return True

    def restart(self) -> None:
        self._started = self._may_overflow = False


class Listing(Scorer):
    """Has one list for all queries, with room for ``capacity`` matches, and ``size`` in it."""

    def __init__(self, ctx: Context, search: Search, capacity: int) -> None:
        super().__init__(ctx, search)
        self.matches, self.size = _unfilled(ctx, capacity), 0
        self._count = ctx.xp.zeros(1, np.uint64)

    def restart(self) -> None:
        self._rewind(0)

    def _tried(self, append: Callable[..., None]) -> int:
        """Calls ``append(matches, capacity, count)``, and gives the size that the list needs.

        If there is no room for that, the list is as it was.
        """
        append(self.matches, len(self.matches), self._count)
        needed = int(self.ctx.backend.to_host(self._count)[0])
        if needed > len(self.matches):
            self._rewind(self.size)
        else:
            self.size = needed
        return needed

    def _rewind(self, size: int) -> None:
        self.size, self._count = size, self.ctx.backend.to_device(np.array([size], np.uint64))


class Matches(Listing):
    """Lists every row within its query's limit, for all the queries of a search."""

    def __init__(self, ctx: Context, search: Search) -> None:
        self._planned = self._reserved = listed_at_first(search.sizes, search.count * search.rows)
        super().__init__(ctx, search, self._planned)

    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None:
        first = self._queries.block.start
        self._extend(lambda *into: self._list(stage, marks, picks, *into, first))

    def take_table(self, queries: Queries) -> None:
        places, table = queries.count * queries.k, (queries.k, queries.single, *queries.table)

        def append(*into: Any) -> None:
            grid = blocks(places, THREADS)
            LIST_TABLE(self.ctx, grid, THREADS, places, *table, *into, queries.block.start)

        self._extend(append)

    def found(self) -> Found:
        ctx, size, count, dtype = self.ctx, self.size, self.search.count, self.search.dtype
        # What the list was planned for is scratch, which ends with the op. The result goes on.
        ctx.reserve(min(size, self._planned) * (dtype.itemsize + INT64.itemsize))
        matches, empty = _sorted(ctx, self.matches, 1, size, None), ctx.xp.empty
        found = Found(empty(size, dtype), empty(size, INT64), empty(count + 1, INT64))
        grid = blocks(max(size, count + 1), THREADS)
        WRITE_MATCHES(ctx, grid, THREADS, matches, size, count, dtype == FLOAT32, *found)
        return found

    def _extend(self, append: Callable[..., None]) -> None:
        while True:
            if (needed := self._tried(append)) > self._reserved:
                self.ctx.reserve((needed - self._reserved) * MATCH_BYTES)
                self._reserved = needed
            if needed == self.size:
                return
            longer = _unfilled(self.ctx, needed + self.size // 2)
            longer[: self.size] = self.matches[: self.size]
            self.matches = longer
