"""The writes: what each asks of a name, and how it stages its effect where no reader sees it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

import numpy as np

from tensorwire.casting import cast, check_addressable
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire_server.core.attachments import Attachments
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart, Location, Part
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store import rows
from tensorwire_server.store.files import Draft, TensorFile
from tensorwire_server.store.parts import Resident, Uploaded

# A full buffer grows by this share of its rows, so that an append costs its own rows, amortised.
SPARE_ROWS = 0.5
# Values are cast this many at a time, and a cast with its checks takes this much for each.
CAST_BLOCK = 1 << 16
CAST_BYTES = 24


@dataclass(frozen=True)
class State:
    """All that planning a write needs to know of a name."""

    # None while it has no tensor.
    spec: Spec | None = None
    # Also for a file that could not be loaded, and so has no tensor.
    persistent: bool = False
    # Whether its rows are in its file alone.
    in_file: bool = False
    # The rows that its buffer has room for.
    capacity: int = 0


@dataclass
class Staged:
    """A name as the writes of one transaction have left it so far."""

    state: State
    resident: Resident | None = None
    # A persistent tensor's rows are those that are already on disk, and then the unsaved ones.
    saved: TensorFile | Draft | None = None
    unsaved: list[Part] = field(default_factory=list)
    # Rows of `resident` that the commit overwrites in place.
    patch: rows.Patch | None = None
    token: str = ""


class Space(Protocol):
    """Where a transaction's writes may put rows."""

    def stays_in_file(self, spec: Spec) -> bool:
        """Whether a persistent tensor of ``spec`` is kept out of memory. It needs a folder."""

    def resident(
        self, array: Array, buffer: Array, claim: Claim, attachments: Attachments | None = None
    ) -> Resident:
        """Takes over ``buffer``, and its part of ``claim``."""


@dataclass(frozen=True, kw_only=True)
class Write(ABC):
    """The fields are those of the request."""

    name: str = ""
    if_version: str | None = None

    # Whether nothing that the name held is kept, and whether a missing name comes to be.
    replaces: ClassVar[bool] = False
    creates: ClassVar[bool] = False

    @abstractmethod
    def plan(self, state: State, space: Space) -> tuple[State, int]:
        """Checks the shapes. Gives the name's next state, and the bytes beyond the operands."""

    @abstractmethod
    def stage(self, ctx: Context, old: Staged, state: State, space: Space, claim: Claim) -> Staged:
        """Reaches the ``state`` that `plan` gave, and changes nothing that readers see."""

    @property
    def source(self) -> Operand | None:
        """An operand that it reads wherever that lies. The others are in memory."""
        return None


@dataclass(frozen=True, kw_only=True)
class Put(Write):
    tensor: Operand
    persistent: bool | None = None

    replaces = creates = True

    @property
    def source(self) -> Operand:
        return self.tensor

    def plan(self, state: State, space: Space) -> tuple[State, int]:
        spec = Spec(self.tensor.shape, self.tensor.dtype)
        persistent = state.persistent if self.persistent is None else self.persistent
        if persistent and space.stays_in_file(spec):
            return State(spec, persistent, in_file=True), self.tensor.block_bytes
        capacity = spec.shape[0] if spec.ndim else 0
        return State(spec, persistent, capacity=capacity), self.tensor.copy_bytes

    def stage(self, ctx: Context, old: Staged, state: State, space: Space, claim: Claim) -> Staged:
        part = self.tensor.part
        if isinstance(part, Uploaded):
            return Staged(state, saved=part.draft)
        if state.in_file:
            on_device = part.location is Location.DEVICE
            return Staged(state, unsaved=[HostPart(part.read()) if on_device else part])
        array = self.tensor.private_array()
        resident = space.resident(array, array, claim)
        return Staged(state, resident, unsaved=[resident])


@dataclass(frozen=True, kw_only=True)
class Delete(Write):
    replaces = True

    def plan(self, state: State, space: Space) -> tuple[State, int]:
        return State(), 0

    def stage(self, ctx: Context, old: Staged, state: State, space: Space, claim: Claim) -> Staged:
        return Staged(state)


@dataclass(frozen=True, kw_only=True)
class Append(Write):
    values: Operand
    persistent: bool | None = None

    creates = True

    def plan(self, state: State, space: Space) -> tuple[State, int]:
        values, before = self.values, state.spec
        if not values.ndim:
            raise InvalidArgumentError("values must have an axis of rows, got shape ()")
        if before is None:
            return self._as_put().plan(state, space)
        spec = before.with_rows(rows.count(self.name, before) + values.shape[0])
        if values.shape[1:] != spec.shape[1:]:
            raise InvalidArgumentError(
                f"values must match the stored shape {before.shape} after the first axis, "
                f"got {values.shape}"
            )
        check_addressable("the result", spec.shape)
        if state.in_file:
            # The new rows wait for the commit, and the old ones may be copied to a new file.
            as_they_are = values.dtype == spec.dtype and not values.copy_bytes
            room = (0 if as_they_are else values.size * spec.dtype.itemsize) + spec.block_bytes
        else:
            room = spec.nbytes if state.capacity < spec.shape[0] else 0
        after = replace(state, spec=spec, capacity=max(state.capacity, spec.shape[0]))
        return after, room + CAST_BYTES * min(values.size, CAST_BLOCK)

    def stage(self, ctx: Context, old: Staged, state: State, space: Space, claim: Claim) -> Staged:
        if old.state.spec is None or state.spec is None:
            return self._as_put().stage(ctx, old, state, space, claim)
        dtype = state.spec.dtype
        start, stop, resident = old.state.spec.shape[0], state.spec.shape[0], old.resident
        if resident is not None:
            if len(resident.buffer) < stop:
                buffer = _regrown(resident, stop, claim)
                resident = space.resident(buffer[:stop], buffer, claim, resident.attachments)
                state = replace(state, capacity=len(buffer))
            else:
                resident = resident.with_length(stop)
            added = self._cast_into(resident.array[start:])
        elif self.values.dtype == dtype:
            added = self.values.private_array()
        else:
            added = self._cast_into(np.empty(self.values.shape, dtype))
        return replace(old, state=state, resident=resident, unsaved=[*old.unsaved, HostPart(added)])

    def _as_put(self) -> Put:
        return Put(name=self.name, tensor=self.values, persistent=self.persistent)

    def _cast_into(self, out: Array) -> Array:
        source, target = self.values.host.reshape(-1), out.reshape(-1)
        for at in range(0, source.size, CAST_BLOCK):
            target[at : at + CAST_BLOCK] = cast("values", source[at : at + CAST_BLOCK], out.dtype)
        return out


def _regrown(old: Resident, needed: int, claim: Claim) -> Array:
    """A larger buffer that starts with the old rows, and has as many spare as memory allows."""
    spare = int(old.shape[0] * SPARE_ROWS) if old.size else 0
    while not claim.try_resize(claim.nbytes + old.with_rows(spare).nbytes):
        spare //= 2
    buffer = np.empty(old.with_rows(needed + spare).shape, old.dtype)
    buffer[: old.shape[0]] = old.array
    return buffer


@dataclass(frozen=True, kw_only=True)
class _RowUpdate(Write):
    indices: Operand
    values: Operand

    def plan(self, state: State, space: Space) -> tuple[State, int]:
        if state.spec is None:
            raise NotFoundError(f"no tensor is stored as {self.name!r}")
        if state.persistent:
            raise FailedPreconditionError(
                f"{self.name!r} is persistent; update a copy in memory, and checkpoint it with put"
            )
        picked = rows.selection(self.name, state.spec, self.indices)
        rows.check_broadcasts(self.values, picked.shape)
        return state, rows.UPDATE_BYTES * (picked.size + self.indices.size)

    def stage(self, ctx: Context, old: Staged, state: State, space: Space, claim: Claim) -> Staged:
        assert old.resident is not None
        table = old.resident.array
        indices = rows.checked(self.indices, len(table))
        if not indices.size or not table.size:
            return replace(old)
        update = rows.Update.of(indices, self.values.host, table.shape[1:])
        patch = self._patch(ctx, table, old.patch, update)
        return replace(old, patch=patch if old.patch is None else old.patch.then(patch))

    @abstractmethod
    def _patch(
        self, ctx: Context, table: Array, earlier: rows.Patch | None, update: rows.Update
    ) -> rows.Patch:
        """The rows that change. ``earlier`` is what this transaction has changed before."""


@dataclass(frozen=True, kw_only=True)
class SetRows(_RowUpdate):
    def _patch(
        self, ctx: Context, table: Array, earlier: rows.Patch | None, update: rows.Update
    ) -> rows.Patch:
        return rows.overwritten(table, update)


@dataclass(frozen=True, kw_only=True)
class AddToRows(_RowUpdate):
    scale: float = 1.0

    def plan(self, state: State, space: Space) -> tuple[State, int]:
        if state.spec is not None and state.spec.dtype.kind == "b":
            raise InvalidArgumentError(f"{self.name!r} must hold numbers, got bool")
        return super().plan(state, space)

    def _patch(
        self, ctx: Context, table: Array, earlier: rows.Patch | None, update: rows.Update
    ) -> rows.Patch:
        return rows.added(ctx, table, earlier, update, self.scale)


WRITES: dict[str, type[Write]] = {
    "put": Put,
    "append": Append,
    "set_rows": SetRows,
    "add_to_rows": AddToRows,
    "delete": Delete,
}
