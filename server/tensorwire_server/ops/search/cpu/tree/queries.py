"""Answers a search from a tree. Queries go in the tree's order, which keeps it in the caches."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.select_on_numpy import Matches
from tensorwire_server.ops.search.cpu.tree import costs
from tensorwire_server.ops.search.cpu.tree.layout import Tree
from tensorwire_server.ops.search.cpu.tree.walk_on_numba import SHIFT, Norm, by_cell, locate, walk
from tensorwire_server.ops.search.found import Found, chained
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL
from tensorwire_server.ops.search.sorting import MOVE_STEP, SORT_STEP, Scored

# The leaves, nodes and scores of one call of the kernel, which take a millisecond or two.
WALK_STEPS = 1 << 15
# The most queries that are sorted together, which takes about as long.
MAX_SORTED = 1 << 18
# Fewer queries share too little of the tree to gain by being sorted.
MIN_SORTED = 512
# Threads take queries in tasks: several each, to end together, but of so many nanoseconds at least.
TASKS_EACH, MIN_TASK_COST = 8, 1e5
# The queries that are converted and located between two checks.
LOCATING_STEP = 1 << 14

_NO_FLAGS, _NO_LIMITS, _NO_ROWS = (np.empty(0, dtype) for dtype in (bool, np.float64, np.int64))
_NO_SINGLES, _NO_DOUBLES = np.empty((0, 0), np.float32), np.empty((0, 0), np.float64)


class Queries:
    """The queries of ``search`` in a tree of its rows, of which only the flagged are eligible."""

    def __init__(self, search: Search, tree: Tree, flags: Array = _NO_FLAGS) -> None:
        self._search, self._tree = search, tree
        # Whether an array may be written to is part of a kernel's signature.
        groups = (_NO_ROWS if search.groups is None else search.groups).view()
        groups.flags.writeable = False
        self._shared = tree[:5], tuple(Norm.of(search)), flags, groups
        self._block = min(search.sizes.block_bytes // (8 * search.features + 48) + 1, MAX_SORTED)

    def answer(self, ctx: Context) -> Found:
        search = self._search
        if search.k is None:
            blocks = ctx.tiles(search.count, self._block, reports=True)
            return chained(ctx, [self._within(ctx, block) for block in blocks])
        found = Found.unfilled((search.count, search.k), search.dtype)
        self.fill(ctx, found)
        return found

    def fill(self, ctx: Context, found: Found) -> None:
        # Answers land all over the table, so the kernel's first call would map all of its pages.
        if found.indices.size > MOVE_STEP:
            lines = MOVE_STEP // found.indices.shape[1]
            ctx.parallel(len(found.indices), lines, lambda some: _clear(found.at(some)))
        width = -(-found.indices.shape[1] // SHIFT) * SHIFT
        for block in ctx.tiles(self._search.count, self._block, reports=True):
            self._walk(ctx, block, found.at(block), width, lambda matches: None)

    def _within(self, ctx: Context, block: slice) -> Found:
        matches = Matches(ctx, self._search, block)

        def keep(listed: Array) -> None:
            keys, rows, queries = listed.copy()
            matches.keep(Scored(queries, rows, keys.view(np.float64)))

        no_table = Found.unfilled((block.stop - block.start, 0), self._search.dtype)
        self._walk(ctx, block, no_table, SORT_STEP, keep)
        return matches.found()

    def _walk(
        self, ctx: Context, block: slice, out: Found, width: int, keep: Callable[[Array], None]
    ) -> None:
        """Calls `walk` with lists of ``width`` places, and shows them to ``keep`` each time."""
        search = self._search
        queries, order = self._sorted(ctx, search.queries.read(block))
        limits = _NO_LIMITS if search.limits is None else search.limits_of(block)
        left_out = search.left_out(block)
        single = search.dtype == np.float32
        distances = (out.distances, _NO_DOUBLES) if single else (_NO_SINGLES, out.distances)
        own = queries, limits, _NO_ROWS if left_out is None else left_out, (*distances, out.indices)
        arguments: tuple[Any, ...] = *self._shared, *own

        def task(places: slice) -> None:
            lists = np.empty((3, width), np.int64)
            state = np.zeros((len(self._tree.levels) + 1) * PANEL, np.int64)
            every: tuple[Any, ...] = *arguments, order[places], lists, state
            every += (WALK_STEPS // search.metric.cost,)
            while state[0] < places.stop - places.start:
                ctx.check()
                keep(lists[:, : walk(*every)])

        tasks = 1
        if ctx.threads > 1:
            rows = len(self._tree.points) * PANEL
            cost = len(order) * costs.of_query(search, rows, rows)
            tasks = min(TASKS_EACH * ctx.threads, max(int(cost / MIN_TASK_COST), 1))
        ctx.parallel(len(order), -(-len(order) // tasks), task, reports=True)

    def _sorted(self, ctx: Context, values: Array) -> tuple[Array, Array]:
        """The queries in float64, and the order to take them in."""
        tree, count = self._tree, len(values)
        if count < MIN_SORTED:
            return values.astype(np.float64), np.arange(count)
        queries, cells = np.empty(values.shape), np.empty(count, np.int64)
        shift = (len(tree.axes) // count).bit_length()

        def find(some: slice) -> None:
            queries[some] = values[some]
            locate(tree.axes, tree.cuts, queries[some], shift, cells[some])

        ctx.parallel(count, LOCATING_STEP, find)
        return queries, by_cell(cells, (len(tree.axes) >> shift) + 1)


def _clear(table: Found) -> None:
    table.distances[:] = table.indices[:] = 0
