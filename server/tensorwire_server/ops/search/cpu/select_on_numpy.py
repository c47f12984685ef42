"""Keeps the scored pairs that belong in an answer, and puts them in order."""

import threading
from typing import Protocol

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.sizes import MATCH_BYTES
from tensorwire_server.ops.search.cpu.tiles import Scored

# An empty place in a shortlist holds a NaN at this row, so it comes after every real one.
NO_ROW = np.iinfo(np.int64).max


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

    def ranked(self, ctx: Context) -> tuple[Array, Array]:
        """The distances and the rows, in order."""


@kernel(numba=".select_on_numba")
def shortlist(ctx: Context, limits: Array, k: int) -> Shortlist:
    """An empty shortlist, which takes ``limits`` over."""
    return _SortedShortlist(limits, k)


@kernel(numba=".select_on_numba")
def in_order(ctx: Context, scored: Scored, counts: Array) -> tuple[Array, Array]:
    """The distances and rows, by query and then in order. Query ``i`` has ``counts[i]``."""
    order = _order(scored)
    return scored.distances[order], scored.rows[order]


def _order(scored: Scored) -> Array:
    order: Array = np.lexsort((scored.rows, scored.distances, scored.queries))
    return order


class _SortedShortlist:
    """Lets offers pile up until they outnumber what is kept, and then sorts."""

    def __init__(self, limits: Array, k: int) -> None:
        self.limits = limits
        self._k = k
        queries = np.arange(len(limits)).repeat(k)
        self._parts = [
            Scored(queries, np.full_like(queries, NO_ROW), np.full(len(queries), np.nan))
        ]
        self._pending = 0
        self._lock = threading.RLock()

    def offer(self, scored: Scored) -> None:
        with self._lock:
            self._parts.append(scored)
            self._pending += len(scored.rows)
            if self._pending >= len(self.limits) * self._k:
                self.settle()

    def settle(self) -> None:
        with self._lock:
            if len(self._parts) > 1:
                pile = Scored.joined(self._parts)
                self._parts.clear()
                counts = np.bincount(pile.queries)
                firsts = (counts.cumsum() - counts)[:, None] + np.arange(self._k)
                best = pile.at(_order(pile)[firsts.ravel()])
                np.fmin(self.limits, best.distances[self._k - 1 :: self._k], out=self.limits)
                self._parts, self._pending = [best], 0

    def ranked(self, ctx: Context) -> tuple[Array, Array]:
        self.settle()
        (best,) = self._parts
        return best.distances.reshape(-1, self._k), best.rows.reshape(-1, self._k)


class Matches:
    """Every row within a radius, with its memory claimed as it arrives."""

    def __init__(self, ctx: Context, queries: int, radius: float) -> None:
        self.limits = np.full(queries, float(radius))
        self._reserve = ctx.reserve
        self._parts: list[Scored] = []

    def offer(self, scored: Scored) -> None:
        matches = scored.at(~np.isnan(scored.distances))
        if len(matches.rows):
            self._reserve(len(matches.rows) * MATCH_BYTES)
            self._parts.append(matches)

    def settle(self) -> None:
        pass

    def ranked(self, ctx: Context) -> tuple[Array, Array, Array]:
        """The distances and rows, by query and then in order, and how many each query has."""
        matches = Scored.joined(self._parts)
        self._parts.clear()
        counts = np.bincount(matches.queries, minlength=len(self.limits))
        return *in_order(ctx, matches, counts), counts
