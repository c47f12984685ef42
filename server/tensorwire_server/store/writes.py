"""The writes: what each asks of the current version, and the version that it makes."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensorwire.casting import cast, check_addressable
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store import rows
from tensorwire_server.store.files import Draft, TensorFile
from tensorwire_server.store.folder import Folder
from tensorwire_server.store.version import Resident, Version

# A full buffer grows by this share of its rows, so that an append costs its own rows, amortised.
SPARE_ROWS = 0.5
# Values are cast this many at a time, and a cast with its checks takes this much for each.
CAST_BLOCK = 1 << 16
CAST_BYTES = 24


@dataclass(frozen=True)
class Slot:
    """A name as a write finds it."""

    current: Version | None
    # Also for a file that could not be loaded, and so has no version.
    has_file: bool
    data_folder: Folder | None
    attachment_budget: Budget

    @property
    def folder(self) -> Folder:
        """For a write that has or makes a file."""
        assert self.data_folder is not None
        return self.data_folder


@dataclass(frozen=True, kw_only=True)
class Write(ABC):
    """The fields are those of the request."""

    name: str = ""
    if_version: str | None = None

    # Whether nothing that the name held is kept, and whether a missing name comes to be.
    replaces: ClassVar[bool] = False
    creates: ClassVar[bool] = False

    @abstractmethod
    def plan(self, slot: Slot) -> int:
        """Checks the shapes, and gives the bytes needed beyond the operands."""

    @abstractmethod
    def apply(self, slot: Slot, claim: Claim) -> Version | None:
        """Makes the next version, on a worker thread. If it raises, nothing has changed.

        ``claim`` covers the operands and the bytes that `plan` asked for.
        """

    def disturbs_readers(self, current: Version) -> bool:
        """A resident version outlives its file, but the readers of a sharded one need that."""
        return current.resident is None


@dataclass(frozen=True, kw_only=True)
class Put(Write):
    tensor: Operand
    persistent: bool | None = None

    replaces = creates = True

    def persists(self, slot: Slot) -> bool:
        return slot.has_file if self.persistent is None else self.persistent

    def is_sharded(self, slot: Slot) -> bool:
        return self.persists(slot) and slot.folder.is_sharded(self.tensor)

    def plan(self, slot: Slot) -> int:
        if self.persistent and slot.data_folder is None:
            raise FailedPreconditionError("persistent=True needs a server with --data-dir")
        return 0

    def apply(self, slot: Slot, claim: Claim) -> Version:
        array = self.tensor.host
        spec, file = Spec(array.shape, array.dtype), None
        if self.persists(slot):
            if not slot.has_file:
                slot.folder.check_new(self.name)
            file = slot.folder.save(self.name, spec, [array])
        elif slot.has_file:
            slot.folder.remove(self.name)
        if self.is_sharded(slot):
            return Version(self.name, spec, None, file)
        return Version(self.name, spec, Resident.of(array, claim, slot.attachment_budget), file)


@dataclass(frozen=True, kw_only=True)
class Install(Write):
    """A `Put` of a sharded tensor, whose elements went straight to a draft."""

    draft: Draft

    replaces = creates = True

    def plan(self, slot: Slot) -> int:
        return 0

    def apply(self, slot: Slot, claim: Claim) -> Version:
        if not slot.has_file:
            slot.folder.check_new(self.name)
        return Version(self.name, self.draft.spec, None, slot.folder.install(self.draft))


@dataclass(frozen=True, kw_only=True)
class Delete(Write):
    replaces = True

    def plan(self, slot: Slot) -> int:
        return 0

    def apply(self, slot: Slot, claim: Claim) -> None:
        if slot.has_file:
            slot.folder.remove(self.name)


@dataclass(frozen=True, kw_only=True)
class Append(Write):
    values: Operand
    persistent: bool | None = None

    creates = True

    def plan(self, slot: Slot) -> int:
        if not self.values.ndim:
            raise InvalidArgumentError("values must have an axis of rows, got shape ()")
        current = slot.current
        if current is None:
            return self._as_put().plan(slot)
        spec = self._result(current)
        if self.values.shape[1:] != spec.shape[1:]:
            raise InvalidArgumentError(
                f"values must match the stored shape {current.spec.shape} after the first axis, "
                f"got {self.values.shape}"
            )
        check_addressable("the result", spec.shape)
        outgrown = current.resident and len(current.resident.buffer) < spec.shape[0]
        room = spec.nbytes if outgrown else current.block_bytes
        return room + CAST_BYTES * min(self.values.size, CAST_BLOCK)

    def disturbs_readers(self, current: Version) -> bool:
        return not current.resident and not (current.file and current.file.can_grow())

    def apply(self, slot: Slot, claim: Claim) -> Version:
        current = slot.current
        if current is None:
            return self._as_put().apply(slot, claim)
        spec = self._result(current)
        blocks = self._cast_blocks(spec)
        if current.resident is None:
            return Version(self.name, spec, None, self._extend(slot, current, blocks))
        resident = current.resident
        buffer = resident.buffer
        if len(buffer) < spec.shape[0]:
            buffer = _regrown(current, resident.array, spec.shape[0], claim)
        added = unfilled = buffer[current.rows : spec.shape[0]].reshape(-1)
        for block in blocks:
            unfilled[: block.size], unfilled = block, unfilled[block.size :]
        file = self._extend(slot, current, [added])
        held = resident.claim if buffer is resident.buffer else claim.split(buffer.nbytes)
        grown = Resident(buffer[: spec.shape[0]], buffer, held, resident.attachments)
        return Version(self.name, spec, grown, file)

    def _as_put(self) -> Put:
        return Put(name=self.name, tensor=self.values, persistent=self.persistent)

    def _result(self, current: Version) -> Spec:
        return current.with_rows(current.rows + self.values.shape[0])

    def _cast_blocks(self, spec: Spec) -> Iterator[Array]:
        values = self.values.host.reshape(-1)
        for at in range(0, values.size, CAST_BLOCK):
            yield cast("values", values[at : at + CAST_BLOCK], spec.dtype)

    def _extend(self, slot: Slot, current: Version, added: Iterable[Array]) -> TensorFile | None:
        """Adds the rows to the file, if there is one. One from elsewhere is first written anew."""
        file, spec = current.file, self._result(current)
        if file is None:
            return None
        file.check_unchanged()
        if not file.can_grow():
            return slot.folder.save(self.name, spec, itertools.chain(current.blocks(), added))
        file.grow(spec, added)
        return file


def _regrown(current: Version, array: Array, needed: int, claim: Claim) -> Array:
    """A larger buffer that starts with ``array``, and has as many spare rows as memory allows."""
    spare = int(len(array) * SPARE_ROWS) if array.size else 0
    while not claim.try_resize(claim.nbytes + current.with_rows(spare).nbytes):
        spare //= 2
    buffer = np.empty(current.with_rows(needed + spare).shape, array.dtype)
    buffer[: len(array)] = array
    return buffer


@dataclass(frozen=True, kw_only=True)
class _RowUpdate(Write):
    indices: Operand
    values: Operand

    def plan(self, slot: Slot) -> int:
        current = slot.current
        if current is None:
            raise NotFoundError(f"no tensor is stored as {self.name!r}")
        if current.file:
            raise FailedPreconditionError(
                f"{self.name!r} is persistent; update a copy in memory, and checkpoint it with put"
            )
        shape = rows.selection(current, self.indices).shape
        if self.values.shape != shape:
            raise InvalidArgumentError(f"values must have shape {shape}, got {self.values.shape}")
        return rows.UPDATE_BYTES * (self.values.size + self.indices.size)

    def disturbs_readers(self, current: Version) -> bool:
        return True

    def apply(self, slot: Slot, claim: Claim) -> Version:
        current = slot.current
        assert current is not None
        assert current.resident is not None
        indices = rows.checked(current, self.indices)
        if self.values.size:
            changed, values = self._new_rows(current.resident.array, indices)
            current.resident.attachments.mark_stale(changed)
            current.resident.array[changed] = values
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

    def plan(self, slot: Slot) -> int:
        if slot.current and slot.current.spec.dtype.kind == "b":
            raise InvalidArgumentError(f"{self.name!r} must hold numbers, got bool")
        return super().plan(slot)

    def _new_rows(self, array: Array, indices: Array) -> tuple[Array, Array]:
        return rows.added(array, indices, self.values.host, self.scale)


WRITES: dict[str, type[Write]] = {
    "put": Put,
    "append": Append,
    "set_rows": SetRows,
    "add_to_rows": AddToRows,
    "delete": Delete,
}
