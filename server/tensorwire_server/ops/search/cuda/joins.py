"""A join on a GPU. The rows are coded once, and a block of queries reads only those it needs."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from tensorwire_server.backends.cuda.kernel import blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.basic.gather import gather
from tensorwire_server.ops.search import joins
from tensorwire_server.ops.search.cuda import lists, scan
from tensorwire_server.ops.search.cuda.queries import query_bytes
from tensorwire_server.ops.search.cuda.screens import TRIAL_QUERIES
from tensorwire_server.ops.search.cuda.searches import block_size_of
from tensorwire_server.ops.search.cuda.source import TILE_ROWS, TILE_WORDS
from tensorwire_server.ops.search.cuda.strips import Stage
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.join import Join
from tensorwire_server.ops.search.request import Search, Take
from tensorwire_server.ops.search.sorting import SORT_STEP, Scored

# A join often has few rows for its queries. So where memory allows, a block has this many.
LARGE_BLOCK = 8192


@overrides(joins.joined)
def joined(ctx: Context, search: Search, queries: Array, held: ExitStack) -> Join:
    if search.corpus.in_memory and len(queries) and search.filter.count:
        return _ScanningJoin(ctx, search, queries, held)
    return Join(ctx, search)


class _ScanningJoin(Join):
    def __init__(self, ctx: Context, search: Search, queries: Array, held: ExitStack) -> None:
        super().__init__(ctx, search)
        # `Join` applies the groups itself, and leaves out a query's own row.
        self._plain = replace(search, groups=None, query_groups=None, first_query=None)
        self._scan = scan.Scan(_Pairs(ctx, self._plain, queries, None), held)
        self._size = block_size_of(search)
        if self._size < min(len(queries), LARGE_BLOCK) and held.enter_context(
            ctx.borrowed(LARGE_BLOCK * query_bytes(search.features))
        ):
            self._size = LARGE_BLOCK
        if self._scan.on_trial:  # A trial may start again, so it comes before any pair is given.
            few = queries[:: blocks(len(queries), min(TRIAL_QUERIES, self._size))]
            with ctx.progress_between(0, 0, 1):
                self.pairs(few, search.filter.numbers()[: 16 * scan.JUDGED_AFTER], False, None)

    def pairs(self, queries: Array, rows: Array, triangle: bool, take: Take | None) -> None:
        ctx, whole, count = self.ctx, self._plain, len(queries)
        assert whole.limits is not None
        first = int(rows[0]) // TILE_ROWS * TILE_ROWS
        eligible = Filter.of_sorted(whole.rows, rows)
        search = replace(whole, filter=eligible, limits=whole.limits[queries])
        self._scan.scorer = scorer = _Pairs(ctx, search, queries, take)
        # The last go first. In a triangle they have the most rows, whose filter then serves all.
        for done in ctx.tiles(count, self._size):
            block = slice(count - done.stop, count - done.start)
            last = rows[block.stop - 1 if triangle else -1]
            self._scan.answer(
                block, self._picked(queries[block]), None, slice(first, int(last) + 1)
            )
            ctx.progress(1 - (block.start / count) ** (1 + triangle), 1)
        scorer.hand_over()

    def _picked(self, numbers: Array) -> Array:
        ctx, queries = self.ctx, self._scan.all_queries
        if queries is None:
            return ctx.backend.to_device(self.search.queries.read(numbers))
        if numbers[-1] - numbers[0] == len(numbers) - 1:
            return queries[int(numbers[0]) : int(numbers[-1]) + 1]
        picked: Array = ctx.xp.empty((len(numbers), queries.shape[1]), queries.dtype)
        if picked.size:
            gather(ctx, queries[None], ctx.backend.to_device(numbers), picked[None])
        return picked


class _Pairs(lists.Listing):
    """Its list never grows: it goes to ``take`` when it is full.

    A query has one of ``numbers``. Without a ``take`` it only scores, for a trial of the screen.
    """

    def __init__(self, ctx: Context, search: Search, numbers: Array, take: Take | None) -> None:
        capacity = max(lists.listed_at_first(search.sizes, len(numbers) * search.rows), TILE_ROWS)
        super().__init__(ctx, search, capacity)
        self._numbers, self._take = numbers, take
        # So that one query's matches always fit.
        self.most_rows = capacity if capacity < search.rows else self.most_rows

    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None:
        queries, before = self._queries, self.size
        if self._take is None:
            self._list(stage, marks, None, self.matches, 0, self._count, 0)
            return
        needed = self._tried(
            lambda *into: self._list(stage, marks, None, *into, queries.block.start)
        )
        if needed == self.size:
            return
        self.hand_over()
        # The marks are still there, so the queries go again, in parts that should fit.
        parts = 1 if needed - before <= len(self.matches) else 2 * (needed // len(self.matches))
        for part in self.ctx.tiles(queries.count, blocks(queries.count, parts)):
            self._queries = queries.some(part)
            self.take(
                stage, None if marks is None else marks[part.start * stage.tiles * TILE_WORDS :]
            )
        self._queries = queries

    def hand_over(self) -> None:
        if not self.size or self._take is None:
            return
        matches = self.ctx.backend.to_host(self.matches[: self.size])
        self.restart()
        for step in self.ctx.tiles(len(matches), SORT_STEP):
            queries, keys, rows = matches[step].T
            # As ``Entry::distance`` in stage.cuh.
            bits = np.where(keys < 0, keys ^ np.iinfo(np.int64).max, keys)
            self._take(Scored(self._numbers[queries], rows.copy(), bits.view(np.float64)))
