"""Lets a call in once its memory is reserved: at once, after a bounded queue, or never."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tensorwire.errors import Reason, ResourceExhaustedError, UnavailableError
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.engine.exchange import Timing

# The queue is first come, first served, so that a large call is not starved. A call that needs no
# more than this share of the limit may pass it, if that leaves room for the first in line.
SMALL_SHARE = 1 / 64


@dataclass(eq=False)
class _Ticket:
    wants: list[tuple[Claim, int]]
    admitted: "asyncio.Future[None]"

    def check_possible(self) -> None:
        for claim, nbytes in self.wants:
            claim.budget.check_possible(nbytes)

    def try_claim(self) -> bool:
        """All budgets or none. Only the loop takes two locks, so it cannot deadlock."""
        (first, _), (last, _) = self.wants[0], self.wants[-1]
        with first.budget.lock, last.budget.lock:
            if not all(
                claim.budget.make_room(nbytes, can_wait=True) for claim, nbytes in self.wants
            ):
                return False
            return all(claim.try_resize(nbytes) for claim, nbytes in self.wants)

    def need(self, budget: Budget) -> int:
        return sum(nbytes for claim, nbytes in self.wants if claim.budget is budget)


class Admission:
    """For the host's budget and, with a GPU, the device's. Make it on the event loop."""

    def __init__(self, budgets: Sequence[Budget], max_queue: int) -> None:
        self.budgets = budgets
        self.queue: deque[_Ticket] = deque()
        # The running calls that passed the queue.
        self._passed: set[_Ticket] = set()
        self._max_queue = max_queue
        self._loop = asyncio.get_running_loop()
        for budget in budgets:
            budget.on_release = self._wake

    @asynccontextmanager
    async def admit(self, needs: Sequence[int], timing: Timing) -> AsyncIterator[list[Claim]]:
        """A claim of ``needs[i]`` bytes on budget ``i``, for as many as are given."""
        wants = [(Claim(budget), need) for budget, need in zip(self.budgets, needs, strict=False)]
        ticket = _Ticket(wants, self._loop.create_future())
        try:
            ticket.check_possible()
            if not self._try_admit(ticket, self.queue[0] if self.queue else None):
                await self._wait(ticket, timing)
            yield [claim for claim, _ in wants]
        finally:
            self._passed.discard(ticket)
            for claim, _ in wants:
                claim.release()

    def _try_admit(self, ticket: _Ticket, first: _Ticket | None) -> bool:
        """``first`` is the first in line, if ``ticket`` would have to pass it."""
        if first is None:
            return ticket.try_claim()
        for budget in self.budgets:
            need = ticket.need(budget)
            promised = sum(other.need(budget) for other in (first, *self._passed))
            with budget.lock:  # Passing calls could take turns to keep an attachment in use.
                kept = {claim for claim in budget.evictable if claim.holders > 1} | budget.costly
                promised += sum(claim.nbytes for claim in kept)
            room = min(budget.limit * SMALL_SHARE, budget.limit - budget.stored - promised)
            if need > max(room, 0):
                return False
        if admitted := ticket.try_claim():
            self._passed.add(ticket)
        return admitted

    async def _wait(self, ticket: _Ticket, timing: Timing) -> None:
        if len(self.queue) >= self._max_queue:
            raise UnavailableError(
                f"memory is in use and {len(self.queue)} calls are waiting for it; try again",
                Reason.SERVER_BUSY,
            )
        start = time.perf_counter()
        self.queue.append(ticket)
        self._wake()  # A worker may have released memory while the queue was still empty.
        try:
            await ticket.admitted
        finally:
            timing.queued += time.perf_counter() - start
            if ticket in self.queue:
                self.queue.remove(ticket)
                self._wake()

    def _wake(self) -> None:
        if self.queue:
            self._loop.call_soon_threadsafe(self._drain)

    def _drain(self) -> None:
        first = None
        for ticket in [ticket for ticket in self.queue if not ticket.admitted.done()]:
            try:
                ticket.check_possible()
            except ResourceExhaustedError as error:
                ticket.admitted.set_exception(error)
            else:
                if not self._try_admit(ticket, first):
                    first = first or ticket
                    continue
                ticket.admitted.set_result(None)
            self.queue.remove(ticket)
