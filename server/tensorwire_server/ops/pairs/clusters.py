"""DBSCAN, mostly in one pass over the pairs.

Counts only grow, so two rows that have enough neighbours already can be united at once. Any other
pair waits until the counts are final. A row makes fewer than ``min_samples`` pairs wait, so their
memory follows the rows. If a large ``min_samples`` makes them too many, they are found again.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.pairs.rows import first_copies, has_copies, without_zeros
from tensorwire_server.ops.pairs.union import roots_of, unite
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.found import NO_ROW
from tensorwire_server.ops.search.joins import joined
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sorting import SORT_STEP, Scored

# At most so many pairs wait for each row.
MAX_WAITING = 16

# Takes the two rows of each of some pairs.
Visit: TypeAlias = Callable[[Array, Array], None]


def waiting_pairs(rows: int, min_samples: int) -> int:
    return rows * min(min_samples - 1, MAX_WAITING)


def dbscan(ctx: Context, search: Search, min_samples: int) -> tuple[Array, Array]:
    """Each row's label, and whether it is core."""
    assert search.limits is not None
    firsts, radii = np.arange(search.rows), search.limits
    if has_copies(ctx, search):
        search = without_zeros(ctx, search)
        # Only then is each of the other rows sure to be within the radius of its copies.
        if search.metric.name != "neg_dot" and radii[0] >= 0:
            firsts = first_copies(ctx, search)
    weights, rows = np.bincount(firsts, minlength=search.rows), search.filter.numbers()
    rows, clusters = rows[weights[rows] > 0], _Clusters(ctx, weights, min_samples)
    with ExitStack() as held:
        join = joined(ctx, replace(search, filter=Filter.of_sorted(search.rows, rows)), rows, held)
        join.among(rows, clusters.count)

        def visit_waiting(visit: Visit) -> None:
            if clusters.waiting > clusters.pairs.shape[1]:
                join.among(rows, lambda pairs: visit(pairs.queries, pairs.rows))
            else:
                for step in ctx.tiles(clusters.waiting, SORT_STEP):
                    visit(*clusters.pairs[:, step])

        visit_waiting(clusters.unite_cores)
        clusters.number()
        visit_waiting(clusters.reach)
    labels = np.where(clusters.labels == NO_ROW, -1, clusters.labels)
    return labels[firsts], clusters.counts[firsts] >= min_samples


class _Clusters:
    """Of rows that each stand for so many ``weights``."""

    def __init__(self, ctx: Context, weights: Array, min_samples: int) -> None:
        self._ctx = ctx
        self._weights, self._enough, self.counts = weights, min_samples, weights.copy()
        # A tree for each cluster's core rows, whose root is the first of them.
        self._parents = np.arange(len(weights))
        # The pairs that wait, and their number, which may be more than there is room for.
        self.pairs = np.empty((2, waiting_pairs(len(weights), min_samples)), np.int64)
        self.waiting = 0
        self.labels = np.full(len(weights), NO_ROW)

    def count(self, pairs: Scored) -> None:
        a, b, _ = pairs
        np.add.at(self.counts, a, self._weights[b])
        np.add.at(self.counts, b, self._weights[a])
        core = self._both_core(a, b)
        unite(self._ctx, self._parents, a[core], b[core])
        start, self.waiting = self.waiting, self.waiting + len(a) - int(np.count_nonzero(core))
        if self.waiting <= self.pairs.shape[1]:
            self.pairs[:, start : self.waiting] = a[~core], b[~core]

    def unite_cores(self, a: Array, b: Array) -> None:
        core = self._both_core(a, b)
        unite(self._ctx, self._parents, a[core], b[core])

    def number(self) -> None:
        """Labels the core rows. A root comes no later than its rows, so its label is ready."""
        core, clusters = np.flatnonzero(self.counts >= self._enough), 0
        for step in self._ctx.tiles(len(core), SORT_STEP):
            roots = roots_of(self._parents, core[step])
            new = roots[roots == core[step]]
            self.labels[new] = np.arange(clusters, clusters := clusters + len(new))
            self.labels[core[step]] = self.labels[roots]

    def reach(self, a: Array, b: Array) -> None:
        """A core row passes its label to a neighbour that has no lower one."""
        for giver, taker in ((a, b), (b, a)):
            core = self.counts[giver] >= self._enough
            np.minimum.at(self.labels, taker[core], self.labels[giver[core]])

    def _both_core(self, a: Array, b: Array) -> Array:
        both: Array = np.minimum(self.counts[a], self.counts[b]) >= self._enough
        return both
