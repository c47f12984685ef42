"""Finds the rows that have a near one before them which stays.

A run of rows with few pairs among them is settled from the list of those. Any other is halved: the
first half is settled, the second meets only what stays of it, and is then settled in turn. So no
pair is kept for long, and a duplicate is never compared with the rows after its run.
"""

from contextlib import ExitStack

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.pairs.rows import has_copies, without_zeros
from tensorwire_server.ops.search.found import NO_ROW
from tensorwire_server.ops.search.joins import joined
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import Sizes
from tensorwire_server.ops.search.sorting import Scored

# A run is listed only if its rows may have this many pairs each.
PAIRS_PER_ROW = 8
# A listed pair: as it arrives, joined to the others, sorted, and as Python's integers.
LISTED_BYTES = 160


def listed_pairs(sizes: Sizes) -> int:
    """The most that a run may have. Going through them takes some milliseconds."""
    return 4 * sizes.listed_pairs


class _TooManyPairsError(Exception):
    """A run has to be halved."""


class Duplicates:
    """Of the rows that pass the filter."""

    def __init__(self, ctx: Context, search: Search) -> None:
        self._ctx, self._most = ctx, listed_pairs(search.sizes)
        # For each row, the nearest earlier one that stays, among those that it has met.
        self.originals, self.distances = np.full(search.rows, NO_ROW), np.full(search.rows, np.inf)
        if has_copies(ctx, search):
            search = without_zeros(ctx, search)
        rows = search.filter.numbers()
        with ExitStack() as held:
            self._join = joined(ctx, search, rows, held)
            self._settle(rows)
            del self._join

    def _settle(self, run: Array) -> None:
        """These rows have met all earlier ones that stay."""
        if (self.originals[run] != NO_ROW).all():
            return
        if len(run) * PAIRS_PER_ROW <= self._most:
            try:
                self._settle_by_list(run)
            except _TooManyPairsError:
                pass
            else:
                return
        first, second = np.array_split(run, 2)
        with self._ctx.progress_between(0, 1, 4):
            self._settle(first)
        with self._ctx.progress_between(1, 3, 4):
            self._join.across(second, first[self.originals[first] == NO_ROW], self._meet)
        with self._ctx.progress_between(3, 4, 4):
            self._settle(second)

    def _settle_by_list(self, run: Array) -> None:
        pieces, room = [], self._most

        def keep(pairs: Scored) -> None:
            nonlocal room
            pieces.append(pairs)
            room -= len(pairs.rows)
            if room < 0:
                raise _TooManyPairsError

        # Duplicates that are known already only look for a nearer original.
        known = self.originals[run] != NO_ROW
        self._join.among(run[~known], keep)
        if pieces:
            pairs = Scored(*map(np.concatenate, zip(*pieces, strict=True)))
            pairs, gone = pairs.at(pairs.queries.argsort()), set()
            for later, earlier in zip(pairs.queries.tolist(), pairs.rows.tolist(), strict=True):
                if earlier not in gone:
                    gone.add(later)
            self._meet(pairs.at(~np.isin(pairs.rows, list(gone))))
        with self._ctx.progress_between(1, 1, 1):
            self._join.across(run[known], run[self.originals[run] == NO_ROW], self._meet_earlier)

    def _meet_earlier(self, pairs: Scored) -> None:
        self._meet(pairs.at(pairs.rows < pairs.queries))

    def _meet(self, pairs: Scored) -> None:
        """Each query keeps the nearest of its rows, and of equally near ones the lowest."""
        queries, rows, distances = pairs
        self.originals[queries[distances < self.distances[queries]]] = NO_ROW
        np.minimum.at(self.distances, queries, distances)
        nearest = distances == self.distances[queries]
        np.minimum.at(self.originals, queries[nearest], rows[nearest])
