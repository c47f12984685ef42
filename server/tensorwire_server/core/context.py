"""What a running op is given: its back end, its threads, and the word to stop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import numpy as np

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.spec import Array, Spec

T = TypeVar("T")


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
        self._cancelled = cancelled

    def claiming(self, claims: Sequence[Claim]) -> Self:
        """Takes what the op reserves from ``claims``: the host's and, with a GPU, the device's."""

        def grow(nbytes: int, among: Sequence[Claim] = claims) -> None:
            for claim in among:
                claim.grow(nbytes)

        self.reserve, self.reserve_scratch = grow, lambda nbytes: grow(nbytes, claims[-1:])
        return self

    def check(self) -> None:
        """Stops the op here if its call was cancelled or has expired."""
        if self._cancelled():
            raise CallCancelledError

    def tiles(self, count: int, size: int) -> Iterator[slice]:
        """``range(count)`` in slices of ``size``, with a `check` before each."""
        for start in range(0, count, size):
            self.check()
            yield slice(start, min(start + size, count))

    def parallel(self, count: int, size: int, work: Callable[[slice], T]) -> list[T]:
        """``[work(tile) for tile in tiles(count, size)]``, on this call's threads.

        Where the tiling decides the order of a sum, ``size`` must not depend on ``threads``.
        """

        def run(task: int) -> T:
            self.check()
            with np.errstate(all="ignore"):  # Each thread has its own error state.
                return work(slice(task * size, min((task + 1) * size, count)))

        return self.backend.threads.map(run, -(-count // size), self.threads)

    def empty(self, spec: Spec) -> Array:
        """An unfilled array of the back end."""
        array: Array = self.xp.empty(spec.shape, spec.dtype)
        return array
