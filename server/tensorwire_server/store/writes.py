"""The writes: what each asks of the current version, and the version that it makes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensorwire.casting import cast, check_addressable
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire_server.backends.memory import Budget, Claim
from tensorwire_server.backends.operand import Array, Operand, Spec
from tensorwire_server.store import rows
from tensorwire_server.store.attachments import Attachments
from tensorwire_server.store.version import Version

# A full buffer grows by this share of its rows, so that an append costs its own rows, amortised.
SPARE_ROWS = 0.5
# Values are cast this many at a time. The checks of a cast take up to 24 bytes for each.
CAST_BLOCK = 1 << 16


@dataclass(frozen=True)
class Means:
    """What a write is given to work with."""

    # Covers the operands, and the bytes that `Write.plan` asked for.
    claim: Claim
    attachment_budget: Budget


@dataclass(frozen=True, kw_only=True)
class Write(ABC):
    """The fields are those of the request."""

    name: str = ""
    if_version: str | None = None

    # Whether it changes rows that readers may be looking at.
    in_place: ClassVar[bool] = False

    @abstractmethod
    def plan(self, current: Version | None) -> int:
        """Checks the shapes, and gives the bytes needed beyond the operands."""

    @abstractmethod
    def apply(self, current: Version | None, means: Means) -> Version | None:
        """Makes the next version, on a worker thread. If it raises, nothing has changed."""

    def _fresh(self, array: Array, means: Means, persistent: bool) -> Version:
        """Takes over ``array``, and its part of the call's claim."""
        attachments = Attachments(means.attachment_budget)
        claim = means.claim.split(array.nbytes)
        return Version(self.name, array, array, claim, attachments, persistent)


@dataclass(frozen=True, kw_only=True)
class Put(Write):
    tensor: Operand
    persistent: bool | None = None

    def plan(self, current: Version | None) -> int:
        if self.persistent:
            raise FailedPreconditionError("persistent=True needs a server with --data-dir")
        return 0

    def apply(self, current: Version | None, means: Means) -> Version:
        return self._fresh(self.tensor.host, means, persistent=False)


@dataclass(frozen=True, kw_only=True)
class Delete(Write):
    def plan(self, current: Version | None) -> int:
        return 0

    def apply(self, current: Version | None, means: Means) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class Append(Write):
    values: Operand

    def plan(self, current: Version | None) -> int:
        if not self.values.ndim:
            raise InvalidArgumentError("values must have an axis of rows, got shape ()")
        if current is None:
            return 0
        array = rows.with_rows(current)
        if self.values.shape[1:] != array.shape[1:]:
            raise InvalidArgumentError(
                f"values must match the stored shape {array.shape} after the first axis, "
                f"got {self.values.shape}"
            )
        needed = len(array) + self.values.shape[0]
        check_addressable("the result", (needed, *array.shape[1:]))
        regrown = self._buffer(array, needed).nbytes if needed > len(current.buffer) else 0
        return regrown + 24 * min(self.values.size, CAST_BLOCK)

    def apply(self, current: Version | None, means: Means) -> Version:
        if current is None:
            return self._fresh(self.values.host, means, persistent=False)
        start = len(current.array)
        end = start + self.values.shape[0]
        buffer = current.buffer if end <= len(current.buffer) else self._regrow(current, end, means)
        source, target = self.values.host.reshape(-1), buffer[start:end].reshape(-1)
        for at in range(0, source.size, CAST_BLOCK):
            block = slice(at, at + CAST_BLOCK)
            target[block] = cast("values", source[block], buffer.dtype)
        if buffer is current.buffer:
            return replace(current, array=buffer[:end])
        claim = means.claim.split(buffer.nbytes)
        return replace(current, array=buffer[:end], buffer=buffer, claim=claim)

    def _regrow(self, current: Version, needed: int, means: Means) -> Array:
        """A larger buffer with the same first rows, and as many spare ones as memory allows."""
        claim, array = means.claim, current.array
        spare = int(len(array) * SPARE_ROWS) if array.size else 0
        while not claim.try_resize(claim.nbytes + self._buffer(array, spare).nbytes):
            spare //= 2
        buffer = np.empty((needed + spare, *array.shape[1:]), array.dtype)
        buffer[: len(array)] = array
        return buffer

    @staticmethod
    def _buffer(array: Array, count: int) -> Spec:
        return Spec((count, *array.shape[1:]), array.dtype)


@dataclass(frozen=True, kw_only=True)
class _RowUpdate(Write):
    indices: Operand
    values: Operand

    in_place = True

    def plan(self, current: Version | None) -> int:
        if current is None:
            raise NotFoundError(f"no tensor is stored as {self.name!r}")
        if current.persistent:
            raise FailedPreconditionError(
                f"{self.name!r} is persistent; update a copy in memory, and checkpoint it with put"
            )
        shape = rows.selection(current, self.indices).shape
        if self.values.shape != shape:
            raise InvalidArgumentError(f"values must have shape {shape}, got {self.values.shape}")
        return rows.UPDATE_BYTES * (self.values.size + self.indices.size)

    def apply(self, current: Version | None, means: Means) -> Version:
        assert current is not None
        indices = rows.checked(current, self.indices)
        if self.values.size:
            changed, values = self._new_rows(current.array, indices)
            current.attachments.mark_stale(changed)
            current.array[changed] = values
        return replace(current)

    @abstractmethod
    def _new_rows(self, array: Array, indices: Array) -> tuple[Array, Array]:
        """The distinct rows that change, and their values in the stored type."""


@dataclass(frozen=True, kw_only=True)
class SetRows(_RowUpdate):
    def _new_rows(self, array: Array, indices: Array) -> tuple[Array, Array]:
        changed, last = np.unique(indices[::-1], return_index=True)
        return changed, cast("values", self.values.host, array.dtype)[::-1][last]


@dataclass(frozen=True, kw_only=True)
class AddToRows(_RowUpdate):
    scale: float = 1.0

    def _new_rows(self, array: Array, indices: Array) -> tuple[Array, Array]:
        return rows.added(array, indices, self.values.host, self.scale)


WRITES: dict[str, type[Write]] = {
    "put": Put,
    "append": Append,
    "set_rows": SetRows,
    "add_to_rows": AddToRows,
    "delete": Delete,
}
