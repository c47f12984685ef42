"""What ops derive from a stored tensor. The store counts it, and does not understand it."""

import functools
import sys
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.core.attachments import A, Growing, Recipe, Source
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Spec

# An attachment that is outgrown is made anew with this much room, so that appends cost their own
# rows, amortised, and whatever it sampled keeps up with the data.
GROWTH = 1.5
# One that grows where it is takes less. Without spare rows it would get no huge pages.
GROWTH_IN_PLACE = 1.125
# New rows are filled this much at a time, so that calls with short deadlines still get it done.
FILL_STEP_BYTES = 64 << 20
# In the background it is this much, as a write in place has to wait for a step to end.
BACKGROUND_STEP_BYTES = 4 << 20
# How often a call that waits for another's filling looks whether it should stop or give way.
CHECK_SECONDS = 0.005


@dataclass
class _Entry:
    attachment: Any
    claim: Claim
    capacity: int
    filled: int = 0
    # Which of the filled rows were since changed in place, if any.
    stale: NDArray[np.bool_] | None = None
    # So many of the first rows are filled, and not stale.
    ready: int = 0

    def backlog(self, rows: int) -> int:
        """How many rows must be derived, for a tensor of ``rows``."""
        stale = self.stale
        return max(rows - self.filled, 0) + (0 if stale is None else int(np.count_nonzero(stale)))


class Attachments:
    """The attachments of one tensor, through its appends and row updates.

    Each is brought up to date once a call asks for it, so writes never wait for one.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        # Guarded by the budget's lock, since eviction may come from any thread.
        self._entries: dict[Recipe[Any], _Entry] = {}
        self._building: dict[Recipe[Any], threading.Lock] = {}
        self._closed = False

    def get(self, ctx: Context, recipe: Recipe[A], part: Source) -> A | None:
        some = self.get_some(ctx, recipe, part, sys.maxsize)
        return None if some is None else some[0]

    def get_ready(
        self, ctx: Context, recipe: Recipe[A], part: Source, most: int
    ) -> tuple[A, int] | None:
        budget, rows, some = self._budget, part.shape[0], None
        with budget.lock:
            entry = self._entries.get(recipe)
            if entry is not None and entry.ready >= rows > 0:
                self._lend(ctx, recipe, part)
                return entry.attachment, rows
            # One that is outgrown may have to be made anew.
            backlog = rows if entry is None or entry.capacity < rows else entry.backlog(rows)
            defer = ctx.defer if backlog > most or self._is_being_derived(recipe) else None
            # Its memory is claimed at once, or this call would ask for what cannot be had.
            if defer and entry is None and self._borrow(ctx, recipe, part) is None:
                return None
            if defer and entry is not None and entry.ready:
                self._lend(ctx, recipe, part)
                some = entry.attachment, entry.ready
        if defer is None:
            return self.get_some(ctx, recipe, part, sys.maxsize)
        defer(self, recipe, functools.partial(self._step, recipe))
        return some

    def _step(self, recipe: Recipe[Any], ctx: Context, part: Source) -> bool:
        """Derives some rows. Tells whether more are to come."""
        if self._is_being_derived(recipe):  # By a call, which derives them all.
            return False
        some = self.get_some(ctx, recipe, part, _rows_in(BACKGROUND_STEP_BYTES, part))
        return some is not None and some[1] < part.shape[0]

    def _is_being_derived(self, recipe: Recipe[Any]) -> bool:
        return recipe in self._building and self._building[recipe].locked()

    def get_some(
        self, ctx: Context, recipe: Recipe[A], part: Source, most: int
    ) -> tuple[A, int] | None:
        """Derives, or waits for, no more than ``most`` rows. Also gives how many are ready."""
        with self._budget.lock:
            if (
                (entry := self._entries.get(recipe))
                and entry.ready >= part.shape[0] > 0
                and entry.stale is None
            ):
                self._lend(ctx, recipe, part)
                return entry.attachment, part.shape[0]
            turn, patience = self._building.setdefault(recipe, threading.Lock()), 0.0
        with ctx.unscheduled():
            while not turn.acquire(timeout=patience):
                if meanwhile := self._meanwhile(ctx, recipe, part, most):
                    return meanwhile
                ctx.check()
                patience = CHECK_SECONDS
            try:
                return self._advance(ctx, recipe, part, most)
            finally:
                turn.release()

    def mark_stale(self, rows: NDArray[np.int64]) -> None:
        """Notes that ``rows`` were changed in place, while nobody reads the tensor."""
        with self._budget.lock:
            for entry in self._entries.values():
                if entry.stale is None:
                    entry.stale = np.zeros(entry.filled, np.bool_)
                entry.stale[rows[rows < entry.filled]] = True
                entry.ready = int(rows.min(initial=entry.ready))

    def close(self) -> None:
        """Drops them all. Calls that are using one keep it until they end."""
        with self._budget.lock:
            self._closed = True
            for recipe in list(self._entries):
                self._drop(recipe)

    def _meanwhile(
        self, ctx: Context, recipe: Recipe[A], part: Source, most: int
    ) -> tuple[A, int] | None:
        """What is there while another call fills it, unless that is worth waiting for."""
        with self._budget.lock:
            entry, rows = self._entries.get(recipe), part.shape[0]
            if entry is None or entry.attachment is None:
                return None
            if entry.ready < rows and entry.backlog(rows) <= most:
                return None
            self._lend(ctx, recipe, part)
            return entry.attachment, min(entry.ready, rows)

    def _advance(
        self, ctx: Context, recipe: Recipe[A], part: Source, most: int
    ) -> tuple[A, int] | None:
        self._grow(ctx, recipe, part)
        entry = self._borrow(ctx, recipe, part)
        if entry is None:
            return None
        if entry.attachment is None:
            attachment = recipe.allocate(ctx, part, entry.capacity)
            ctx.backend.synchronize()
            entry.attachment = attachment
        if entry.stale is not None or entry.filled < part.shape[0]:
            self._update(ctx, entry, part, most)
        return entry.attachment, min(entry.ready, part.shape[0])

    def _grow(self, ctx: Context, recipe: Recipe[Any], part: Source) -> None:
        """Lengthens one that appends have outgrown, if it can be."""
        with self._budget.lock:
            entry, rows = self._entries.get(recipe), part.shape[0]
            if entry is None or entry.capacity >= rows or not isinstance(entry.attachment, Growing):
                return
            capacity = self._claim(entry.claim, recipe, part, int(rows * GROWTH_IN_PLACE))
            if capacity is None:
                return
            entry.claim.retain()
        with entry.claim:
            if entry.attachment.grow(ctx, part, capacity):
                entry.capacity = capacity

    def _borrow(self, ctx: Context, recipe: Recipe[Any], part: Source) -> _Entry | None:
        with self._budget.lock:
            entry = self._entries.get(recipe)
            wanted = rows = part.shape[0]
            if entry is not None and entry.capacity < rows:
                wanted = max(rows, int(entry.capacity * GROWTH) + 1)
                self._drop(recipe)
                entry = None
            if entry is None:
                claim = Claim(self._budget)
                if self._closed or (capacity := self._claim(claim, recipe, part, wanted)) is None:
                    return None
                entry = self._entries[recipe] = _Entry(None, claim, capacity)
            self._lend(ctx, recipe, part)
            return entry

    def _claim(self, claim: Claim, recipe: Recipe[Any], part: Source, capacity: int) -> int | None:
        """Resizes ``claim`` for the rows of ``part``, and up to ``capacity``. Tells for how many.

        Only from free memory: two that evicted each other would be made for every call.
        """
        spec, rows = Spec(part.shape, part.dtype), part.shape[0]
        free = self._budget.limit - self._budget.used + claim.nbytes
        while capacity > rows and recipe.nbytes(spec, capacity) > free:
            capacity = rows + (capacity - rows) // 4
        if (nbytes := recipe.nbytes(spec, capacity)) > free:
            return None
        claim.resize(nbytes)
        return capacity

    def _lend(self, ctx: Context, recipe: Recipe[Any], part: Source) -> None:
        """Keeps it until the call ends, and marks it as the last used. Hold the budget's lock."""
        budget, entry = self._budget, self._entries[recipe]
        if not part.in_memory:
            budget.costly.add(entry.claim)
        budget.evictable.pop(entry.claim, None)
        budget.evictable[entry.claim] = lambda: self._drop(recipe)
        # With the entry, since a GPU may still be reading its arrays when the op has let go.
        ctx.attached.append((entry.claim.retain(), entry))

    def _update(self, ctx: Context, entry: _Entry, part: Source, most: int) -> None:
        """A cancelled update leaves its rows marked as they were, for the next call to redo."""
        if entry.stale is not None:
            stale = np.flatnonzero(entry.stale)
            if len(stale):
                entry.attachment.fill(ctx, part, stale[:most])
                ctx.backend.synchronize()
            if len(stale) > most:
                entry.stale[stale[:most]], entry.ready = False, int(stale[most])
                return
            entry.ready, entry.stale, most = entry.filled, None, most - len(stale)
        step = _rows_in(FILL_STEP_BYTES, part)
        end = min(entry.filled + most, part.shape[0])
        while entry.filled < end:
            stop = min(entry.filled + step, end)
            entry.attachment.fill(ctx, part, slice(entry.filled, stop))
            ctx.backend.synchronize()
            entry.ready = entry.filled = stop

    def _drop(self, recipe: Recipe[Any]) -> None:
        claim = self._entries.pop(recipe).claim
        del self._budget.evictable[claim]
        self._budget.costly.discard(claim)
        claim.release()


def _rows_in(nbytes: int, part: Source) -> int:
    return max(nbytes * part.shape[0] // max(part.nbytes, 1), 1)
