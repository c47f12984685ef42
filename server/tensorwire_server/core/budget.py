"""A memory budget, and the claims that calls, stored tensors and attachments hold on it."""

import threading
import weakref
from collections.abc import Callable
from typing import Self

from tensorwire.errors import Reason, ResourceExhaustedError, UnavailableError


def busy_error() -> UnavailableError:
    return UnavailableError("other calls hold the memory; try again", Reason.SERVER_BUSY)


class Budget:
    """Counts the bytes of one kind of memory. Any thread may use it."""

    def __init__(self, limit: int, kind: str = "memory", beside: "Budget | None" = None) -> None:
        """It shares the lock of the one that it is ``beside``. Two locks could not be kept in an
        order, since the garbage collector may give memory back under either."""
        self.limit = limit
        self.used = 0
        # The part of `used` that no wait will free.
        self.stored = 0
        # The part of `used` that is stored no longer, and that calls are still reading.
        self.lingering = 0
        self.lock: threading.RLock = beside.lock if beside else threading.RLock()
        # Claims that may be taken back while nobody uses them, least recently used first, each
        # with the function that drops it.
        self.evictable: dict[Claim, Callable[[], None]] = {}
        # Those of them that it takes reading a whole file to make again.
        self.costly: set[Claim] = set()
        self.on_release: Callable[[], None] = lambda: None
        self._kind = kind

    def check_possible(self, nbytes: int) -> None:
        """Refuses what would not fit even if no other call were running."""
        if nbytes > self.limit - self.stored:
            stored = f", of which stored tensors take {self.stored:,}" if self.stored else ""
            raise ResourceExhaustedError(
                f"needs {nbytes:,} bytes of {self._kind}, "
                f"and the limit is {self.limit:,} bytes{stored}"
            )

    def count_until_freed(self, owner: object, nbytes: int) -> None:
        """For memory that goes with ``owner``, whoever is last to refer to that."""

        def change(by: int) -> None:
            with self.lock:
                self.used, self.lingering = self.used + by, self.lingering + by
            self.on_release()

        change(nbytes)
        weakref.finalize(owner, change, -nbytes).atexit = False

    def make_room(self, nbytes: int, can_wait: bool = False) -> bool:
        """Whether ``nbytes`` are free, after evicting if that is enough. Hold the lock.

        A call that ``can_wait`` evicts nothing costly, unless it could never fit beside that.
        """
        if self.used + nbytes <= self.limit:
            return True
        idle = [claim for claim in self.evictable if claim.holders == 1]
        if can_wait and self.stored + sum(c.nbytes for c in self.costly) + nbytes <= self.limit:
            idle = [claim for claim in idle if claim not in self.costly]
        if self.used - sum(claim.nbytes for claim in idle) + nbytes > self.limit:
            return False
        for claim in idle:
            if self.used + nbytes > self.limit:
                self.evictable[claim]()
        return True


class Claim:
    """Bytes of a budget, which go back to it when the last holder lets go."""

    __slots__ = ("budget", "holders", "nbytes")

    def __init__(self, budget: Budget) -> None:
        self.budget, self.nbytes, self.holders = budget, 0, 1

    def try_resize(self, nbytes: int, can_wait: bool = False) -> bool:
        """For ``can_wait``, see `Budget.make_room`."""
        budget = self.budget
        with budget.lock:
            growth = nbytes - self.nbytes
            short = growth > 0 and budget.used + growth > budget.limit
            if short and not budget.make_room(growth, can_wait):
                return False
            budget.used += growth
            self.nbytes = nbytes
        if growth < 0:
            budget.on_release()
        return True

    def resize(self, nbytes: int) -> None:
        """Never waits: two calls that each waited for more while holding some would deadlock."""
        if not self.try_resize(nbytes):
            self.budget.check_possible(nbytes)
            raise busy_error()

    def insist(self, nbytes: int) -> None:
        """For memory that is taken already, or that a call has claimed and will give back."""
        with self.budget.lock:
            if not self.try_resize(nbytes):
                for claim in [each for each in self.budget.evictable if each.holders == 1]:
                    self.budget.evictable[claim]()
                self.budget.used += nbytes - self.nbytes
                self.nbytes = nbytes

    def grow(self, nbytes: int) -> None:
        with self.budget.lock:
            self.resize(self.nbytes + nbytes)

    def split(self, nbytes: int) -> "Claim":
        """Moves ``nbytes`` into a claim of their own, to outlive this one."""
        part = Claim(self.budget)
        with self.budget.lock:
            self.resize(max(self.nbytes, nbytes))
            self.nbytes -= nbytes
            part.nbytes = nbytes
        return part

    def absorb(self, other: "Claim") -> None:
        """The reverse of `split`."""
        with self.budget.lock:
            self.nbytes, other.nbytes = self.nbytes + other.nbytes, 0

    def retain(self) -> Self:
        with self.budget.lock:
            self.holders += 1
        return self

    def release(self) -> None:
        with self.budget.lock:
            self.holders -= 1
            if self.holders == 0:
                self.try_resize(0)
            elif self.holders == 1 and self in self.budget.evictable:
                self.budget.on_release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
