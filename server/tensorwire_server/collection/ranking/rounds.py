"""Finds a query's best rows by boosts and groups, in rounds of exact nearest-neighbour searches.

A round takes the nearest of the rows that are left, so every other one is at least as far as the
last of them. Such a row stays only if its boosts could lift it from there above the k-th best so
far, and above the last row kept of its group if that is full. Those two only ever rise, so a row
that leaves could never have won. Of n rows taken, k are kept, and so about k / n of the rest stay.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorwire_server.collection.ranking.boosts import Boosting, Sum, slack
from tensorwire_server.collection.ranking.groups import Groups
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.corpus import nearest
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.found import NO_ROW
from tensorwire_server.ops.search.plans import part_scratch
from tensorwire_server.ops.search.request import Search

# The first round takes so many times the rows that are wanted, up to so many more than those.
_SURPLUS, _MAX_SURPLUS = 6, 4096
# A round that leaves over half the rows is followed by one that takes this many times as many.
_GROWTH, _MAX_TAKEN = 4, 1 << 18
# Reading every row's group costs about as much as a round that takes this many.
_GROUPS_READ_FROM = 512
# A row that is taken has a slot, a distance and a score, which are joined, ordered and grouped.
TAKEN_ROW_BYTES = 160
# The rows that are left are tested this many at a time, with so many bytes of scratch for each.
TESTED_ROWS, TESTED_ROW_BYTES = 1 << 16, 96


class Ranked(NamedTuple):
    """Some rows, best first."""

    slots: Array
    distances: Array
    scores: Array

    def at(self, places: Array | slice) -> "Ranked":
        return Ranked(self.slots[places], self.distances[places], self.scores[places])


def first_round(wanted: int, reorders: bool) -> int:
    """The rows to take for each query, of which one may be the query itself."""
    return 1 + (min(_SURPLUS * wanted, wanted + _MAX_SURPLUS) if reorders else wanted)


@dataclass
class Ranker:
    """Finds the ``wanted`` best rows for each query of one call."""

    ctx: Context
    wanted: int
    # NaN for none, as in `Search.limits`.
    max_distance: float
    boosting: Boosting | None
    groups: Groups | None
    # For the largest round so far.
    _claimed: int = 0

    def best(self, search: Search, first_query: int, own: Array | None) -> Iterator[Ranked]:
        """The queries share the first round. ``own`` has a slot that each must not find."""
        if self.groups:
            self._reserve(search, min(search.k or 0, search.filter.count))
        table = self._nearest(search, self.max_distance)
        for line in range(search.count):
            self.ctx.check()
            boosts = self.boosting.of_query(first_query + line) if self.boosting else None
            found = table[0][line], table[1][line]
            yield self._rounds(search, line, boosts, -1 if own is None else own[line], *found)
            del boosts

    def _rounds(
        self,
        search: Search,
        line: int,
        boosts: Sum | None,
        own: int,
        distances: Array,
        slots: Array,
    ) -> Ranked:
        best, limit, rows_left = None, self.max_distance, search.filter.count
        left: Array | None = None
        while True:
            taken, last = len(slots), float(distances[-1]) if len(slots) else math.inf
            inside = slots != NO_ROW if math.isnan(limit) else distances <= np.float64(limit)
            new = inside & (slots != own)
            best = self._kept(best, slots[new], distances[new], boosts)
            is_full = len(best.slots) == self.wanted
            if taken == rows_left or not inside[-1] or (is_full and boosts is None):
                return best
            if left is None:
                flags = search.filter.flags()
                left = np.ones(search.rows, bool) if flags is None else flags.copy()
            left[slots] = False
            by_group = self.groups is not None and taken * _GROWTH > _GROUPS_READ_FROM
            if is_full or by_group:
                reach = self._narrow(left, best, boosts, last, by_group)
                limit = float(np.fmin(limit, reach))
            eligible = Filter(search.rows, left)
            if not eligible.count:
                return best
            if 2 * eligible.count > rows_left:
                taken = max(min(taken * _GROWTH, _MAX_TAKEN), taken)
                self._reserve(search, min(taken, eligible.count))
            rows_left = eligible.count
            query = HostPart(search.queries.read(slice(line, line + 1)))
            again = replace(search, queries=query, filter=eligible, k=taken)
            (distances,), (slots,) = self._nearest(again, limit)

    def _reserve(self, search: Search, taken: int) -> None:
        """A plan covers the first round, but for the values of groups."""
        scratch = part_scratch(search.corpus.shape, 0, 1, taken, 0, search.sizes, merges=True)
        need = scratch["scratch"] + TAKEN_ROW_BYTES * taken
        need += scratch["gpu_scratch"] if self.ctx.backend.device_memory is not None else 0
        need += self.groups.scratch(taken + self.wanted) if self.groups else 0
        self.ctx.reserve(max(need - self._claimed, 0))
        self._claimed = max(need, self._claimed)

    def _nearest(self, search: Search, limit: float) -> tuple[Array, Array]:
        if not (k := min(search.k or 0, search.filter.count)):
            return np.empty((search.count, 0), search.dtype), np.empty((search.count, 0), np.int64)
        limits = None if math.isnan(limit) else np.full(search.count, limit)
        return nearest(self.ctx, replace(search, k=k, limits=limits)).to_host(self.ctx)[:2]

    def _kept(
        self, best: Ranked | None, slots: Array, distances: Array, boosts: Sum | None
    ) -> Ranked:
        """The best of the earlier rounds' rows and these. No later round brings another back."""
        rows = Ranked(slots, distances, _scores(boosts.at(slots) if boosts else 0.0, distances))
        if best is not None:
            rows = Ranked(*map(np.concatenate, zip(best, rows, strict=True)))
        # Without boosts they are in order already.
        order = np.lexsort((rows.slots, -rows.scores)) if boosts else np.arange(len(rows.slots))
        if self.groups:
            order = order[self.groups.places(rows.slots[order]) < self.groups.size]
        return rows.at(order[: self.wanted])

    def _narrow(
        self, left: Array, best: Ranked, boosts: Sum | None, distance: float, by_group: bool
    ) -> float:
        """Clears the flags of rows that cannot get in from ``distance`` or further away.

        Gives a distance from which none of the others could, or NaN.
        """
        is_full, least = len(best.slots) == self.wanted, float(best.scores[-1])
        if boosts and is_full:
            boosts.narrow(left, least, distance)
        most = -math.inf
        for tile in self.ctx.tiles(len(left), TESTED_ROWS):
            if not len(slots := tile.start + np.flatnonzero(left[tile])):
                continue
            # The place in ``best`` of the row that each has to beat, if any.
            rivals: Array | np.int64 = np.int64(-1)
            if self.groups and by_group:
                rivals = self.groups.last_of_own_group(self.ctx, best.slots, slots)
            stay = (rivals < 0) & (not is_full)
            if boosts:
                gains = boosts.at(slots)
                ceilings, scores = _scores(gains, distance), best.scores[rivals]
                stay = (
                    stay | (ceilings > scores) | (ceilings == scores) & (slots < best.slots[rivals])
                )
                most = float(np.fmax.reduce(gains, initial=most, where=stay))
            left[slots] = stay
        reach = most - least + slack(most, least)
        return reach if boosts and is_full and math.isfinite(reach) else math.nan


def _scores(gains: Array | float, distances: Array | float) -> Array:
    """In float64. Where infinities cancel, a row comes last."""
    scores: Array = np.fmax(np.subtract(gains, distances, dtype=np.float64), -np.inf)
    return scores
