"""What ops derive from a stored tensor. The store counts it, and does not understand it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.core.attachments import A, Recipe, Source
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Spec

# An attachment that is outgrown is made anew with this much room, so that appends cost their own
# rows, amortised, and whatever it sampled keeps up with the data.
GROWTH = 1.5
# New rows are filled this much at a time, so that calls with short deadlines still get it done.
FILL_STEP_BYTES = 64 << 20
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


class Attachments:
    """The attachments of one tensor, through its appends and row updates.

    Each is brought up to date by the next call that asks for it, so writes never wait for one.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        # Guarded by the budget's lock, since eviction may come from any thread.
        self._entries: dict[Recipe[Any], _Entry] = {}
        self._building: dict[Recipe[Any], threading.Lock] = {}
        self._closed = False

    def get(self, ctx: Context, recipe: Recipe[A], part: Source) -> A | None:
        with ctx.unscheduled(), self._turn(ctx, recipe):
            entry = self._borrow(ctx, recipe, part)
            if entry is None:
                return None
            if entry.attachment is None:
                entry.attachment = recipe.allocate(ctx, part, entry.capacity)
                ctx.backend.synchronize()
            if entry.stale is not None or entry.filled < part.shape[0]:
                self._update(ctx, entry, part)
            attachment: A = entry.attachment
            return attachment

    def mark_stale(self, rows: NDArray[np.int64]) -> None:
        """Notes that ``rows`` were changed in place, while nobody reads the tensor."""
        with self._budget.lock:
            for entry in self._entries.values():
                if entry.stale is None:
                    entry.stale = np.zeros(entry.filled, np.bool_)
                entry.stale[rows[rows < entry.filled]] = True

    def close(self) -> None:
        """Drops them all. Calls that are using one keep it until they end."""
        with self._budget.lock:
            self._closed = True
            for recipe in list(self._entries):
                self._drop(recipe)

    @contextmanager
    def _turn(self, ctx: Context, recipe: Recipe[Any]) -> Iterator[None]:
        with self._budget.lock:
            lock = self._building.setdefault(recipe, threading.Lock())
        while not lock.acquire(timeout=CHECK_SECONDS):
            ctx.check()
        try:
            yield
        finally:
            lock.release()

    def _borrow(self, ctx: Context, recipe: Recipe[Any], part: Source) -> _Entry | None:
        budget = self._budget
        with budget.lock:
            entry = self._entries.get(recipe)
            capacity = rows = part.shape[0]
            if entry is not None and entry.capacity < rows:
                capacity = max(rows, int(entry.capacity * GROWTH) + 1)
                self._drop(recipe)
                entry = None
            if entry is None:
                # Only from free memory: two that evicted each other would be made for every call.
                spec, free = Spec(part.shape, part.dtype), budget.limit - budget.used
                while capacity > rows and recipe.nbytes(spec, capacity) > free:
                    capacity = rows + (capacity - rows) // 4
                nbytes = recipe.nbytes(spec, capacity)
                if self._closed or nbytes > free:
                    return None
                entry = self._entries[recipe] = _Entry(None, Claim(budget), capacity)
                entry.claim.resize(nbytes)
            if not part.in_memory:
                budget.costly.add(entry.claim)
            budget.evictable.pop(entry.claim, None)
            budget.evictable[entry.claim] = lambda: self._drop(recipe)
            ctx.cleanup.enter_context(entry.claim.retain())
            # A GPU may still be reading the arrays when the op has let go of them.
            ctx.cleanup.callback(lambda: entry)
            return entry

    def _update(self, ctx: Context, entry: _Entry, part: Source) -> None:
        """A cancelled update leaves its rows marked as they were, for the next call to redo."""
        if entry.stale is not None and entry.stale.any():
            entry.attachment.fill(ctx, part, np.flatnonzero(entry.stale))
            ctx.backend.synchronize()
        entry.stale = None
        rows = part.shape[0]
        while entry.filled < rows:
            stop = min(entry.filled + max(FILL_STEP_BYTES * rows // max(part.nbytes, 1), 1), rows)
            entry.attachment.fill(ctx, part, slice(entry.filled, stop))
            ctx.backend.synchronize()
            entry.filled = stop

    def _drop(self, recipe: Recipe[Any]) -> None:
        claim = self._entries.pop(recipe).claim
        del self._budget.evictable[claim]
        self._budget.costly.discard(claim)
        claim.release()
