"""Scores the pairs that a screen has marked, and keeps those that a search wants."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tensorwire_server.backends.cuda.kernel import Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, Kind, type_code
from tensorwire_server.ops.rules import FLOAT32, INT64
from tensorwire_server.ops.search.cuda.queries import Queries
from tensorwire_server.ops.search.cuda.source import TILE_ROWS, source
from tensorwire_server.ops.search.cuda.strips import Stage, Strip
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MATCH_BYTES, Sizes

# Up to this k, a block sorts its best entries in shared memory, beside as many new ones.
BLOCK_K = 1024
# Few queries share out this many blocks, which fill any card.
SCORING_BLOCKS = 512

_SOURCE = source("select.cu", BLOCK_K=BLOCK_K, BATCH=BLOCK_K)
SCORE = Kernel(_SOURCE, "score_marked", (False, True))
LIST_TABLE = Kernel(_SOURCE, "list_table")
WRITE_TABLE = Kernel(_SOURCE, "write_table")
WRITE_MATCHES = Kernel(_SOURCE, "write_matches")
PAD_TABLE = Kernel(_SOURCE, "pad_table")
COPY_FRONTS = Kernel(_SOURCE, "copy_fronts")


def listed_at_first(sizes: Sizes, pairs: int) -> int:
    """The matches that a list has room for before it is known how many there are."""
    return min(pairs, 8 * sizes.listed_pairs)


def sharing_blocks(queries: int, rows: int) -> int:
    """The blocks that share one query's marks. Each takes at least a word of 64."""
    return max(min(SCORING_BLOCKS // queries, blocks(rows, 64)), 1)


class Scorer(ABC):
    """Takes the marked pairs of one stage after another: see ``score_marked``."""

    def __init__(self, ctx: Context, search: Search) -> None:
        self.ctx, self.search = ctx, search

    @cached_property
    def _flags(self) -> Array | None:
        """Candidates have been filtered already."""
        return self.search.filter.flags() if self.search.candidates is None else None

    @cached_property
    def _groups(self) -> Array | None:
        groups = self.search.groups
        return None if groups is None else self.ctx.backend.to_device(groups)

    def enter(self, strip: Strip, queries: Queries) -> None:
        """Names the rows and the queries of the stages that follow."""
        rows, to_device = strip.rows, self.ctx.backend.to_device
        numbers = keep = None
        if strip.numbers is not None:
            numbers = to_device(strip.numbers)
        elif self._flags is not None:
            bits = np.packbits(self._flags[strip.first :][: strip.length], bitorder="little")
            keep = to_device(np.append(bits, np.zeros(-len(bits) % 8, np.uint8)).view(np.uint64))
        self._queries = queries
        self._rows, self._numbering = rows, (strip.first, numbers, strip.lengths)
        self._filters = (keep, self._groups, queries.groups, queries.first_own)

    @abstractmethod
    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None: ...

    def restart(self) -> None:  # noqa: B027
        """Forgets what the present queries have found, but for their table."""

    def _score(self, listing: bool, work: tuple[Any, ...], share: int, *pool: Any) -> None:
        queries = self._queries
        state = (queries.limits, queries.counters, queries.k, *queries.table)
        search, rows = self.search, (self._rows, type_code(self._rows), *self._numbering)
        metric = (Kind.of(search.metric), search.metric.p, queries.single)
        pairs = (queries.scored, queries.height, search.features, *metric, *rows)
        arguments = (*pairs, *work, *self._filters, *state, *pool)
        SCORE[listing](self.ctx, (share, queries.count), THREADS, *arguments)

    def _share(self, stage: Stage) -> int:
        return sharing_blocks(self._queries.count, stage.tiles * TILE_ROWS)


class Best(Scorer):
    """Keeps each query's table up to date, in one launch. For a k up to `BLOCK_K`."""

    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None:
        queries, share = self._queries, self._share(stage)
        capacity = share * queries.k
        pool = self.ctx.xp.empty((queries.count, capacity, 2), INT64) if share > 1 else None
        self._score(False, (*stage, marks, picks), share, pool, capacity, None, 0)


class _List:
    """``List`` of select.cu. ``reserve`` is told of the bytes of any matches past ``planned``."""

    def __init__(self, ctx: Context, planned: int, reserve: Callable[[int], None]) -> None:
        self.ctx, self.planned, self._reserve = ctx, planned, reserve
        self._keys, self._reserved, self.size = ctx.xp.empty((3, planned), INT64), planned, 0

    def extend(self, append: Callable[[Array, int, Array], None]) -> None:
        """Calls ``append(keys, capacity, count)``, and again with more room if that ran out."""
        while True:
            count = self.ctx.backend.to_device(np.array([self.size], np.uint64))
            append(self._keys, self._keys.shape[1], count)
            size = int(self.ctx.backend.to_host(count)[0])
            if size > self._reserved:
                self._reserve((size - self._reserved) * MATCH_BYTES)
                self._reserved = size
            if size <= self._keys.shape[1]:
                self.size = size
                return
            self._keys = self._copy(size + self.size // 2)

    def sorted(self) -> tuple[Array, Array, int]:
        """The arguments that make a ``Sorted`` of select.cu."""
        keys = self._copy(self.size)
        order = self.ctx.xp.lexsort(keys) if self.size else self.ctx.xp.empty(0, INT64)
        return keys, order, self.size

    def _copy(self, capacity: int) -> Array:
        keys: Array = self.ctx.xp.empty((3, capacity), INT64)
        for key in range(3 * bool(self.size)):  # Each is one plain copy, which needs no kernel.
            keys[key, : self.size] = self._keys[key, : self.size]
        return keys


def _list_table(ctx: Context, queries: Queries, *into: Any) -> None:
    places, table = queries.count * queries.k, (queries.k, queries.single, *queries.table)
    LIST_TABLE(ctx, blocks(places, THREADS), THREADS, places, *table, *into)


class SortedBest(Scorer):
    """`Best` for any k: the whole card sorts the table together with each stage's matches."""

    def __init__(self, ctx: Context, search: Search, planned: int) -> None:
        super().__init__(ctx, search)
        self._list = _List(ctx, planned, ctx.reserve_scratch)

    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None:
        ctx, queries = self.ctx, self._queries
        table, places = (queries.k, queries.single, *queries.table), queries.count * queries.k

        def append(*into: Any) -> None:
            _list_table(ctx, queries, *into, 0)
            self._score(True, (*stage, marks, picks), self._share(stage), *into, 0)

        self._list.size = 0
        self._list.extend(append)
        arguments = (*self._list.sorted(), queries.count, *table, queries.limits)
        WRITE_TABLE(ctx, blocks(places, THREADS), THREADS, *arguments)


class Matches(Scorer):
    """Lists every row within its query's limit, for all the queries of a search."""

    def __init__(self, ctx: Context, search: Search) -> None:
        super().__init__(ctx, search)
        self._list = _List(
            ctx, listed_at_first(search.sizes, search.count * search.rows), ctx.reserve
        )

    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None:
        work, share, first = (*stage, marks, picks), self._share(stage), self._queries.block.start
        self._list.extend(lambda *into: self._score(True, work, share, *into, first))

    def take_table(self, queries: Queries) -> None:
        self._list.extend(lambda *into: _list_table(self.ctx, queries, *into, queries.block.start))

    def restart(self) -> None:
        assert self._queries.block.start == 0
        self._list.size = 0

    def found(self) -> Found:
        xp, size, count, dtype = self.ctx.xp, self._list.size, self.search.count, self.search.dtype
        # What the list was planned for is scratch, which ends with the op. The result goes on.
        self.ctx.reserve(min(size, self._list.planned) * (dtype.itemsize + INT64.itemsize))
        found = Found(xp.empty(size, dtype), xp.empty(size, INT64), xp.empty(count + 1, INT64))
        grid = blocks(max(size, count + 1), THREADS)
        WRITE_MATCHES(
            self.ctx, grid, THREADS, *self._list.sorted(), count, dtype == FLOAT32, *found
        )
        return found


def padded(ctx: Context, table: Found, rows: int) -> Found:
    """`kernels.pad`. The host waits for one number, the width."""
    size, k, single = table.indices.size, table.indices.shape[-1], table.distances.dtype == FLOAT32
    longest = ctx.xp.zeros(1, INT64)
    PAD_TABLE(ctx, blocks(size, THREADS), THREADS, size, k, single, *table[:2], rows, longest)
    if (width := int(ctx.backend.to_host(longest)[0])) == k:
        return table
    cut = [ctx.xp.empty((size // k, width), each.dtype) for each in table[:2]]
    size = size // k * width
    COPY_FRONTS(ctx, blocks(size, THREADS), THREADS, size, k, single, *table[:2], width, *cut)
    return Found(*cut)
