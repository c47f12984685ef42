"""Keeps the scored pairs that belong in an answer."""

import threading
from itertools import chain
from typing import Protocol

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.rules import FLOAT64
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MATCH_BYTES
from tensorwire_server.ops.search.sorting import Lists, Scored, in_order


class Selection(Protocol):
    """The answer so far for a block of queries. Any thread may offer pairs."""

    # For each query, the float64 distance past which no row is wanted, or NaN while all are.
    # Limits only fall, so one that is read without a lock is at worst too loose.
    limits: Array

    def offer(self, scored: Scored) -> None: ...

    def settle(self) -> None:
        """Brings the limits up to date with all that was offered."""


class Shortlist(Selection, Protocol):
    """The best ``k`` rows of each query."""

    def write(self, out: Found) -> None:
        """Fills a table with them."""


@kernel(numba=".select_on_numba")
def shortlist(ctx: Context, limits: Array, k: int) -> Shortlist:
    """An empty shortlist, which takes ``limits`` over."""
    return SortedShortlist(ctx, limits, k)


class SortedShortlist:
    """Lets offers pile up until it holds twice ``k`` rows a query, and then sorts."""

    def __init__(self, ctx: Context, limits: Array, k: int) -> None:
        self.limits = limits
        self._ctx, self._k = ctx, k
        self._best = Found.unfilled((len(limits), 0), FLOAT64)
        self._offers: list[Scored] = []
        self._counts = np.zeros(len(limits), np.int64)
        self._lock = threading.RLock()

    def offer(self, scored: Scored) -> None:
        with self._lock:
            self._offers.append(scored)
            self._counts += np.bincount(scored.queries, minlength=len(self.limits))
            if self._counts.sum() + self._best.indices.size >= 2 * len(self.limits) * self._k:
                self.settle()

    def settle(self) -> None:
        with self._lock:
            if self._counts.any():
                lists, best = self._sorted(), Found.unfilled((len(self.limits), self._k), FLOAT64)
                best.fill_with_fronts(self._ctx, lists)
                np.fmin(self.limits, best.distances[:, -1], out=self.limits)
                self._best = best

    def write(self, out: Found) -> None:
        out.fill_with_fronts(self._ctx, self._sorted())

    def _sorted(self) -> Lists:
        pieces = chain(self._best.pieces(), self._offers)
        lists = in_order(self._ctx, pieces, self._counts + self._best.counts)
        self._offers.clear()
        self._counts.fill(0)
        return lists


class Matches:
    """Every row within the limit of a query in ``block``, with its memory claimed as it arrives."""

    def __init__(self, ctx: Context, search: Search, block: slice) -> None:
        self.limits = search.limits_of(block)
        self._ctx, self._search, self._first = ctx, search, block.start
        self._offers: list[Scored] = []

    def offer(self, scored: Scored) -> None:
        self.keep(scored.at(~np.isnan(scored.distances)))

    def keep(self, matches: Scored) -> None:
        if self._search.take:
            self._search.take(matches._replace(queries=matches.queries + self._first))
        elif len(matches.rows):
            self._ctx.reserve(len(matches.rows) * MATCH_BYTES)
            self._offers.append(matches)

    def settle(self) -> None:
        pass

    def found(self) -> Found:
        offers, self._offers = self._offers, []
        counts = np.zeros(len(self.limits), np.int64)
        for offer in offers:
            self._ctx.check()
            np.add.at(counts, offer.queries, 1)
        lists = in_order(self._ctx, offers, counts)
        del offers
        return Found.of_lists(self._ctx, lists, self._search.dtype)
