"""Answers a search from a tree. Queries go in the tree's order, which keeps it in the caches."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.tree.layout import Tree
from tensorwire_server.ops.search.cpu.tree.walk_on_numba import SHIFT, Norm, by_cell, locate, walk
from tensorwire_server.ops.search.found import Found, chained
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MATCH_BYTES, PANEL
from tensorwire_server.ops.search.sorting import SORT_STEP, Scored, in_order

T = TypeVar("T")

# The leaves, nodes and scores of one call of the kernel, which take a millisecond or two.
WALK_STEPS = 1 << 16
# The most queries that are sorted together, which takes about as long.
MAX_SORTED = 1 << 18
# A thread takes enough queries at a time to hide Python's overhead, if their lists fit the caches.
TASK_QUERIES = 2048
TASK_PLACES = 1 << 16
# Waking a thread pays only for at least this many.
MIN_TASK_QUERIES = 64


class Queries:
    """The queries of ``search`` in a tree of its rows, of which only the flagged are eligible."""

    def __init__(self, search: Search, tree: Tree, flags: Array | None = None) -> None:
        self._search, self._tree = search, tree
        self._width = -(-(search.k or 0) // SHIFT) * SHIFT
        # Whether an array may be written to is part of a kernel's signature.
        groups = np.empty(0, np.int64) if search.groups is None else search.groups.view()
        groups.flags.writeable = False
        self._shared: tuple[Any, ...] = (
            *tree[:5],
            tuple(Norm.of(search)),
            np.empty(0, bool) if flags is None else flags,
            groups,
        )

    def answer(self, ctx: Context) -> Found:
        search = self._search
        if search.k is None:
            return chained(ctx, [self._within(ctx, block) for block in self._blocks(ctx)])
        found = Found.unfilled((search.count, search.k), search.dtype)
        self.fill(ctx, found)
        return found

    def fill(self, ctx: Context, table: Found) -> None:
        for block in self._blocks(ctx):
            self._nearest(ctx, block, table.at(block))

    def _blocks(self, ctx: Context) -> Iterator[slice]:
        size = self._search.sizes.block_bytes // (8 * self._search.features + 48) + 1
        return ctx.tiles(self._search.count, min(size, MAX_SORTED))

    def _nearest(self, ctx: Context, block: slice, out: Found) -> None:
        k = out.indices.shape[1]

        def task(some: Array, arguments: tuple[Array, ...]) -> None:
            keys, rows = np.empty((2, len(some), self._width), np.int64)
            counts = np.zeros(len(some), np.int64)
            for _ in self._walk(ctx, arguments, keys.reshape(-1), rows.reshape(-1), counts):
                pass
            out.distances[some], out.indices[some] = keys.view(np.float64)[:, :k], rows[:, :k]

        self._tasks(ctx, block, task)

    def _within(self, ctx: Context, block: slice) -> Found:
        totals = np.empty(block.stop - block.start, np.int64)

        def task(some: Array, arguments: tuple[Array, ...]) -> list[Scored]:
            keys, rows = np.empty((2, SORT_STEP), np.int64)
            counts, before = np.zeros((2, len(some)), np.int64)
            pieces = []
            for matches in self._walk(ctx, arguments, keys, rows, counts):
                ctx.reserve(matches * MATCH_BYTES)
                distances = keys[:matches].view(np.float64).copy()
                pieces.append(
                    Scored(some.repeat(counts - before), rows[:matches].copy(), distances)
                )
                before[:] = counts
            totals[some] = counts
            return pieces

        pieces = [piece for each in self._tasks(ctx, block, task) for piece in each]
        return Found.of_lists(ctx, in_order(ctx, pieces, totals), self._search.dtype)

    def _tasks(
        self, ctx: Context, block: slice, task: Callable[[Array, tuple[Array, ...]], T]
    ) -> list[T]:
        """Gives ``task`` some queries that lie together, with their arguments for `walk`."""
        search, count = self._search, block.stop - block.start
        values, limits = search.queries.read(block), search.limits_of(block)
        left_out = search.own_rows(block) if search.groups is None else search.query_groups
        if left_out is None:
            left_out = np.full(count, -1)
        elif search.groups is not None:
            left_out = left_out[block]
        order = self._order(ctx, values)

        def run(places: slice) -> T:
            some = order[places]
            queries = values.take(some, axis=0).astype(np.float64, copy=False)
            return task(some, (queries, limits[some], left_out[some]))

        share = max(-(-count // (4 * ctx.threads)), MIN_TASK_QUERIES) if ctx.threads > 1 else count
        places = min(TASK_PLACES, search.sizes.listed_pairs * 2)
        return ctx.parallel(count, min(share, TASK_QUERIES, places // (self._width + 1) + 1), run)

    def _order(self, ctx: Context, values: Array) -> Array:
        tree, count = self._tree, len(values)
        if count < MIN_TASK_QUERIES:
            return np.arange(count)
        cells, shift = np.empty(count, np.int64), (len(tree.axes) // count).bit_length()

        def find(some: slice) -> None:
            locate(tree.axes, tree.cuts, values[some].astype(np.float64), shift, cells[some])

        ctx.parallel(count, 4 * TASK_QUERIES, find)
        return by_cell(cells, (len(tree.axes) >> shift) + 1)

    def _walk(
        self, ctx: Context, arguments: tuple[Array, ...], keys: Array, rows: Array, counts: Array
    ) -> Iterator[int]:
        """Calls the kernel until all are answered, and yields what it returns."""
        search, levels = self._search, len(self._tree.levels)
        state, pending = np.array([0, levels, 0]), np.empty(levels * PANEL, np.int64)
        steps = WALK_STEPS // search.metric.cost
        own: tuple[Any, ...] = *arguments, search.k or 0, keys, rows, counts, state, pending, steps
        while state[0] < len(counts):
            ctx.check()
            yield walk(*self._shared, *own)
