"""What a running op is given: its back end, its threads, and the word to pause or stop."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self, TypeVar

import numpy as np

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.gate import Gate
from tensorwire_server.core.spec import Array, Spec

T = TypeVar("T")

# For calls that no scheduler knows of.
_ALWAYS_OPEN = Gate()


class CallCancelledError(Exception):
    """Nobody waits for this call's result any more."""


class Context:
    """One call's access to its back end."""

    def __init__(
        self,
        backend: Backend,
        threads: int,
        cancelled: Callable[[], bool] = lambda: False,
        reserve: Callable[[int], None] = lambda nbytes: None,
        gate: Gate | None = None,
    ) -> None:
        self.backend = backend
        self.xp: Any = backend.xp
        self.threads = threads
        # Claims bytes for a result whose size only the data can tell, or raises
        # ResourceExhaustedError. Any thread may call it.
        self.reserve = reserve
        # The same for bytes that never leave the back end's memory.
        self.reserve_scratch = reserve
        # Closed when the op ends, to let go of the attachments that it used.
        self.cleanup = ExitStack()
        # Without attachments a call is slower, and leaves their memory to its results.
        self.attaches = True
        # An op whose plan was made smaller divides the size of its tiles by this.
        self.tile_divisor = 1
        self._budget: Budget | None = None
        self._cancelled = cancelled
        self._gate = gate or _ALWAYS_OPEN

    def claiming(self, claims: Sequence[Claim]) -> Self:
        """Takes what the op reserves from ``claims``: the host's and, with a GPU, the device's."""

        def grow(nbytes: int, among: Sequence[Claim] = claims) -> None:
            for claim in among:
                claim.grow(nbytes)

        self.reserve, self.reserve_scratch = grow, lambda nbytes: grow(nbytes, claims[-1:])
        self._budget = claims[-1].budget if claims else None
        return self

    @property
    def free_bytes(self) -> int:
        """What `reserve_scratch` could have now, with nothing evicted."""
        return self._budget.limit - self._budget.used if self._budget else sys.maxsize

    @contextmanager
    def borrowed(self, nbytes: int) -> Iterator[bool]:
        """Scratch that the op can do without, for the length of a block. Tells if it was had."""
        if not self.attaches:
            yield False
        elif self._budget is None:
            self.reserve_scratch(nbytes)
            yield True
        else:
            with Claim(self._budget) as claim:
                yield claim.try_resize(nbytes)

    def check(self) -> None:
        """Pauses while other calls have the cores, and stops the op if its call was cancelled.

        Any of the call's threads may come here, but none with a lock that another call needs.
        """
        self._gate.pass_through()
        if self._cancelled():
            raise CallCancelledError

    def unscheduled(self) -> AbstractContextManager[None]:
        """Inside, the call never pauses, and no other pauses for it.

        This is for waiting on something else, and for work that other calls may be waiting on.
        """
        return self._gate.exempt()

    def tiles(self, count: int, size: int) -> Iterator[slice]:
        """``range(count)`` in slices of ``size``, with a `check` before each."""
        for start in range(0, count, size):
            self.check()
            yield slice(start, min(start + size, count))

    def parallel(self, count: int, size: int, work: Callable[[slice], T]) -> list[T]:
        """``[work(tile) for tile in tiles(count, size)]``, on this call's threads.

        Where the tiling decides the order of a sum, ``size`` must not depend on ``threads``.
        """

        # With one thread, this may be inside a tile that is counted already.
        in_progress = self._gate.tiles if self.threads > 1 else []

        def run(task: int) -> T:
            in_progress.append(None)
            try:
                self.check()
                with np.errstate(all="ignore"):  # Each thread has its own error state.
                    return work(slice(task * size, min((task + 1) * size, count)))
            finally:
                in_progress.pop()

        return self.backend.threads.map(run, -(-count // size), self.threads)

    def empty(self, spec: Spec) -> Array:
        """An unfilled array of the back end."""
        array: Array = self.xp.empty(spec.shape, spec.dtype)
        return array
