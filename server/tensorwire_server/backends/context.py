"""What a running op is given: its back end, its threads, and the word to stop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorwire_server.backends.backend import Backend
from tensorwire_server.backends.operand import A, Array, Operand, Recipe, Spec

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
        self._cancelled = cancelled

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

    def load(self, operand: Operand, dtype: DTypeLike | None = None) -> Array:
        """An operand as an array of the back end. The plan's scratch must cover a conversion."""
        array = operand.host
        if self.backend.device_memory is not None:
            resident = self.attachment(operand, _KeepOnDevice()) if operand.ndim else None
            if resident is None and operand.stored is not None:
                self.reserve_scratch(operand.nbytes)  # Admission counted on its being resident.
            array = resident.array[: len(array)] if resident else self.backend.to_device(array)
        return array if dtype is None else array.astype(dtype, copy=False)

    def attachment(self, operand: Operand, recipe: Recipe[A]) -> A | None:
        """What ``recipe`` derives from a stored operand. None if unstored, or memory is short."""
        if operand.attachments is None:
            return None
        return operand.attachments.get(self, recipe, operand.host)


@dataclass
class _DeviceCopy:
    array: Array

    def fill(self, ctx: Context, tensor: Array, rows: slice | NDArray[np.int64]) -> None:
        where = rows if isinstance(rows, slice) else ctx.backend.to_device(rows)
        self.array[where] = ctx.backend.to_device(tensor[rows])


@dataclass(frozen=True)
class _KeepOnDevice:
    def nbytes(self, spec: Spec, capacity: int) -> int:
        return Spec((capacity, *spec.shape[1:]), spec.dtype).nbytes

    def allocate(self, ctx: Context, tensor: Array, capacity: int) -> _DeviceCopy:
        return _DeviceCopy(ctx.empty(Spec((capacity, *tensor.shape[1:]), tensor.dtype)))
