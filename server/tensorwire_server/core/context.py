"""What a running op is given: its operands' values, its share of the machine, and the word to
pause or stop."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.gate import Gate
from tensorwire_server.core.spec import Array, Spec

T = TypeVar("T")
# Takes the attachments of a stored tensor, a key, and ``step(ctx, part)``. It runs that in the
# background on the tensor's current rows, for as long as it gives true, unless the key has a step.
Defer: TypeAlias = Callable[[Any, Hashable, Callable[["Context", Any], object]], None]


class Context:
    """One call's access to its back end."""

    # Where the work now running starts, and how long it is, as shares of the whole call.
    _span = 0.0, 1.0

    def __init__(
        self,
        backend: Backend,
        threads: int,
        values: list[Any] | None = None,
        claims: Sequence[Claim] = (),
        gate: Gate | None = None,
        defer: Defer | None = None,
    ) -> None:
        self.backend = backend
        self.xp: Any = backend.xp
        # By `Operand.slot`: a `Part` for each tensor, and any other input as it is.
        self.values = values or []
        # The next three follow from the workspace that the running step was granted.
        self.threads = threads
        # An op that can work in smaller tiles divides their size by this.
        self.tile_divisor = 1
        # Whether it may spend free memory on speed, for attachments and `borrowed` scratch.
        self.may_borrow = True
        # The attachments in use, each with a hold on its claim.
        self.attached: list[tuple[Claim, object]] = []
        # The addresses of the stored rows that it has used on a GPU. See `Runner._as_own`.
        self.resident: list[range] = []
        # Without it, a call derives its attachments itself.
        self.defer = defer
        self.gate = gate or Gate(Cancellation())
        # Call it between tiles, on any thread, but never with a lock that another call needs.
        self.check = self.gate.pass_through
        # The call's claims on the host's memory and, with a GPU, on the device's.
        self._claims = claims

    @property
    def host_claim(self) -> Claim:
        """For a step that stores what it has reserved."""
        return self._claims[0]

    def reserve(self, nbytes: int) -> None:
        """Claims bytes for a result whose size only the data can tell, or raises."""
        for claim in self._claims:
            claim.grow(nbytes)

    def reserve_scratch(self, nbytes: int) -> None:
        """`reserve`, for bytes that never leave the back end's memory."""
        for claim in self._claims[-1:]:
            claim.grow(nbytes)

    @contextmanager
    def borrowed(self, nbytes: int) -> Iterator[bool]:
        """Scratch that the op can do without, for the length of a block. Tells if it was had."""
        if self.may_borrow and self._claims:
            with Claim(self._claims[-1].budget) as claim:
                yield claim.try_resize(nbytes)
        else:
            yield self.may_borrow

    def release_attachments(self) -> None:
        """Lets the budget take them back. A GPU must have finished reading them."""
        while self.attached:
            self.attached.pop()[0].release()

    def unscheduled(self) -> AbstractContextManager[None]:
        """Inside, the call never pauses, and no other pauses for it.

        This is for waiting on something else, and for work that other calls may be waiting on.
        """
        return self.gate.exempt()

    def progress(self, done: float, total: float) -> None:
        """Notes how far the work is, in any unit and on any thread. It only stores a number."""
        start, length = self._span
        if length:
            self.gate.cancellation.share_done = start + length * done / (total or 1)

    def without_progress(self) -> "Context":
        """A copy for pieces of work that run side by side, whose own `progress` would mislead."""
        quiet = copy.copy(self)
        quiet._span = 0.0, 0.0
        return quiet

    @contextmanager
    def progress_between(self, start: float, stop: float, total: float) -> Iterator[None]:
        """Inside, `progress` from none to all counts as that from ``start`` to ``stop``."""
        outer = first, length = self._span
        unit = length / (total or 1)
        self._span = first + start * unit, (stop - start) * unit
        try:
            yield
        finally:
            self._span = outer
        self.progress(stop, total)

    def tiles(self, count: int, size: int, *, reports: bool = False) -> Iterator[slice]:
        """``range(count)`` in slices of ``size``, with a `check` before each.

        A loop that ``reports`` is all the work, and each tile its share of the `progress`.
        """
        for start in range(0, count, size):
            self.check()
            tile = slice(start, min(start + size, count))
            if reports and count > size:
                with self.progress_between(start, tile.stop, count):
                    yield tile
            else:
                yield tile

    def parallel(
        self, count: int, size: int, work: Callable[[slice], T], *, reports: bool = False
    ) -> list[T]:
        """``[work(tile) for tile in tiles(count, size)]``, on this call's threads.

        Where the tiling decides the order of a sum, ``size`` must not depend on ``threads``.
        If it ``reports``, then ``work`` must not.
        """
        if self.threads == 1 or count <= size:
            return [work(tile) for tile in self.tiles(count, size, reports=reports)]
        in_progress, tasks, finished = self.gate.tiles, -(-count // size), itertools.count(1)

        def run(task: int) -> T:
            in_progress.append(None)
            try:
                self.check()
                with np.errstate(all="ignore"):  # Each thread has its own error state.
                    return work(slice(task * size, min((task + 1) * size, count)))
            finally:
                in_progress.pop()
                if reports:
                    self.progress(next(finished), tasks)

        return self.backend.threads.map(run, tasks, self.threads)

    def empty(self, spec: Spec) -> Array:
        """An unfilled array of the back end."""
        array: Array = self.xp.empty(spec.shape, spec.dtype)
        return array
