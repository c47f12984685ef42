"""Lets a call in once its memory is reserved: at once, after a bounded queue, or never."""

import threading
from collections.abc import Sequence

from tensorwire.errors import Reason, ResourceExhaustedError, UnavailableError
from tensorwire_server.core import mappings
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.cancellation import Cancellation

# The queue is first come, first served, so that a large call is not starved. A call that needs no
# more than this share of the limit may pass it, if that leaves room for the first in line.
SMALL_SHARE = 1 / 64
# Once a call and the store each hold this share, the heap may not keep the pages that the call has
# freed. The next call may run in another arena, where it could not use them.
TRIMMED_SHARE = 1 / 16


class Reservation:
    """A call's claim on each budget, and the bytes that it needs of each to start."""

    __slots__ = ("cancellation", "claims", "needs", "waits")

    def __init__(
        self, budgets: Sequence[Budget], needs: Sequence[int], cancellation: Cancellation
    ) -> None:
        self.claims, self.needs = [*map(Claim, budgets)], needs
        self.cancellation, self.waits = cancellation, False

    def check_possible(self) -> None:
        for claim, nbytes in zip(self.claims, self.needs, strict=True):
            claim.budget.check_possible(nbytes)

    def try_claim(self) -> bool:
        """All budgets or none."""
        host, device, needs = self.claims[0], self.claims[-1], self.needs
        if host is device:
            return host.try_resize(needs[0], can_wait=True)
        with host.budget.lock:  # Which is also the device's.
            return (
                (not needs[1] or device.budget.make_room(needs[1], can_wait=True))
                and host.try_resize(needs[0], can_wait=True)
                and device.try_resize(needs[1])
            )


class Admission:
    """For the host's budget and, with a GPU, the device's."""

    def __init__(self, budgets: Sequence[Budget], max_queue: int) -> None:
        self.budgets = budgets
        self.queue: list[Reservation] = []
        # The running calls that passed the queue.
        self._passed: set[Reservation] = set()
        self._max_queue = max_queue
        self._lock = threading.Lock()
        for budget in budgets:
            budget.on_release = self._wake

    def admit(self, reservation: Reservation) -> None:
        """Waits for the memory. Whether or not it raises, `release` the reservation at the end."""
        reservation.check_possible()
        with self._lock:
            if self._try_pass(reservation, self.queue[0] if self.queue else None):
                return
            if len(self.queue) >= self._max_queue:
                raise UnavailableError(
                    f"memory is in use and {len(self.queue)} calls are waiting for it; try again",
                    Reason.SERVER_BUSY,
                )
            reservation.waits = True
            self.queue.append(reservation)
        try:
            reservation.cancellation.wait_until(lambda: self._advance(reservation))
        finally:
            with self._lock:
                if reservation.waits:
                    self.queue.remove(reservation)
            self._wake()

    def release(self, reservation: Reservation) -> None:
        self._passed.discard(reservation)
        host = reservation.claims[0]
        if min(host.nbytes, host.budget.stored) > TRIMMED_SHARE * host.budget.limit:
            mappings.trim_heap()
        for claim in reservation.claims:
            claim.try_resize(0)

    def _try_pass(self, reservation: Reservation, first: Reservation | None) -> bool:
        """``first`` is the first in line, if ``reservation`` would have to pass it."""
        if first is None:
            return reservation.try_claim()
        for number, budget in enumerate(self.budgets):
            promised = sum(other.needs[number] for other in (first, *self._passed))
            with budget.lock:  # Passing calls could take turns to keep an attachment in use.
                kept = {claim for claim in budget.evictable if claim.holders > 1} | budget.costly
                promised += sum(claim.nbytes for claim in kept)
            room = min(budget.limit * SMALL_SHARE, budget.limit - budget.stored - promised)
            if reservation.needs[number] > max(room, 0):
                return False
        if admitted := reservation.try_claim():
            self._passed.add(reservation)
        return admitted

    def _wake(self) -> None:
        """The first in line works the queue for all, as whoever frees memory may hold locks."""
        for first in self.queue[:1]:
            first.cancellation.wake()

    def _advance(self, own: Reservation) -> bool:
        """Lets in all that now fit. Tells whether ``own`` is in, or raises if it never will be."""
        with self._lock:
            if own.waits:
                own.check_possible()
            first = None
            for each in self.queue.copy():
                try:
                    each.check_possible()
                except ResourceExhaustedError:
                    each.cancellation.wake()  # To find that out for itself.
                    continue
                if self._try_pass(each, first):
                    self.queue.remove(each)
                    each.waits = False
                    each.cancellation.wake()
                else:
                    first = first or each
            return not own.waits
