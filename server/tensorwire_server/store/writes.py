"""The writes: what each asks of a name, and how it stages its effect where no reader sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol, TypeAlias

from tensorwire.casting import check_addressable, implicit_cast
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.indices import row_numbers
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart, Location, Part
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.store import rows
from tensorwire_server.store.buffers import Buffers, reserve_bytes
from tensorwire_server.store.disk.drafts import Draft, Link
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.parts import Resident, Uploaded
from tensorwire_server.store.version import Index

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
    # The bytes of its buffer, and the size that this can grow to without moving.
    capacity: int = 0
    reserve: int = 0

    def held_by(self, resident: Resident) -> "State":
        return replace(self, capacity=resident.buffer.nbytes, reserve=reserve_bytes(resident))


@dataclass(frozen=True)
class Cast:
    """The values of an append, in the stored type."""

    part: Part
    dtype: DType
    # The argument that an error names.
    label: str = "values"

    def blocks(self) -> Iterator[Array]:
        for block in self.part.blocks():
            values = block.reshape(-1)
            step = CAST_BLOCK if values.dtype != self.dtype else max(values.size, 1)
            for at in range(0, values.size, step):
                yield implicit_cast(self.label, values[at : at + step], self.dtype)

    def check(self) -> None:
        for _ in self.blocks() if self.part.dtype != self.dtype else ():
            pass


Unsaved: TypeAlias = Part | Cast


@dataclass
class Staged:
    """A name as the writes of one transaction have left it so far."""

    state: State
    resident: Resident | None = None
    # A persistent tensor's rows are those that are already on disk, and then the unsaved ones.
    saved: TensorFile | Draft | Link | None = None
    unsaved: list[Unsaved] = field(default_factory=list)
    # Rows of `resident` that the commit overwrites in place.
    patch: rows.Patch | None = None
    # Or flags for the only rows of it that stay, which the commit moves up in place.
    kept: Array | None = None
    # As in `Version`.
    tag: str = ""
    index: Index | None = None


class Space(Protocol):
    """Where a transaction's writes may put rows."""

    buffers: Buffers
    has_folder: bool

    def stays_in_file(self, name: str, spec: Spec, need: int) -> bool:
        """Whether a persistent tensor is kept out of memory, where it would ``need`` more bytes."""

    def fits(self, need: int) -> bool:
        """Whether a call can have so much memory."""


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

    def spools(self, state: State, space: Space) -> bool:
        """Whether a `source` that is sent should go from the wire straight to the disk."""
        return False


@dataclass(frozen=True, kw_only=True)
class Put(Write):
    tensor: Operand
    persistent: bool | None = None

    replaces = creates = True

    @property
    def source(self) -> Operand:
        return self.tensor

    def spools(self, state: State, space: Space) -> bool:
        return self.plan(state, space)[0].in_file

    def plan(self, state: State, space: Space) -> tuple[State, int]:
        tensor = self.tensor
        spec = Spec(tensor.shape, tensor.dtype)
        persistent = self.persistent
        if persistent is None:
            persistent = space.has_folder if state.spec is None else state.persistent
        # One that was spooled stays in its file, whatever has changed during its upload.
        is_spooled = tensor.location is Location.FILE and tensor.stored is None
        # An array that it has to copy counts too, unless the store has counted it.
        need = spec.nbytes + (tensor.copy_bytes if tensor.stored is None else 0)
        if is_spooled or (persistent and space.stays_in_file(self.name, spec, need)):
            return State(spec, persistent=True, in_file=True), tensor.block_bytes
        return State(spec, persistent, False, spec.nbytes, spec.nbytes), tensor.copy_bytes

    def stage(self, ctx: Context, old: Staged, state: State, space: Space, claim: Claim) -> Staged:
        part = self.tensor.part(ctx)
        if isinstance(part, Uploaded):
            return Staged(state, saved=part.draft)
        if state.in_file:
            on_device = part.location is Location.DEVICE
            return Staged(state, unsaved=[HostPart(part.read()) if on_device else part])
        resident = space.buffers.adopt(self.tensor.private_array(ctx), claim)
        return Staged(state.held_by(resident), resident, unsaved=[resident])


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

    @property
    def source(self) -> Operand:
        return self.values

    def spools(self, state: State, space: Space) -> bool:
        if state.spec is None:
            return self._as_put().spools(state, space)
        after, need = self.plan(state, space)
        return after.in_file and not space.fits(self.values.nbytes + need)

    def plan(self, state: State, space: Space) -> tuple[State, int]:
        values, before = self.values, state.spec
        if not values.ndim:
            raise InvalidArgumentError("values must have an axis of rows, got shape ()")
        if before is None:
            return self._as_put().plan(state, space)
        if self.persistent and not state.persistent:
            raise FailedPreconditionError(
                f"{self.name!r} is in memory, and an append cannot make it persistent; put it "
                "with persistent=True first"
            )
        spec = before.with_rows(rows.count(self.name, before) + values.shape[0])
        if values.shape[1:] != spec.shape[1:]:
            raise InvalidArgumentError(
                f"values must match the stored shape {before.shape} after the first axis, "
                f"got {values.shape}"
            )
        check_addressable("the result", spec.shape)
        scratch = CAST_BYTES * min(values.size, CAST_BLOCK) if values.dtype != spec.dtype else 0
        scratch += values.block_bytes if self._is_on_disk else 0
        stays = spec.nbytes <= state.reserve
        growth = max(spec.nbytes - state.capacity, 0) if stays else spec.nbytes
        sent = values.nbytes if values.stored is None and not self._is_on_disk else 0
        if state.in_file or (
            state.persistent and space.stays_in_file(self.name, spec, growth + scratch + sent)
        ):
            # The new rows wait for the commit, and the old ones may be copied to a new file.
            waiting = 0 if self._is_on_disk else values.copy_bytes
            return State(spec, True, in_file=True), waiting + spec.block_bytes + scratch
        capacity, reserve = max(state.capacity, spec.nbytes), max(state.reserve, spec.nbytes)
        return replace(state, spec=spec, capacity=capacity, reserve=reserve), growth + scratch

    def stage(self, ctx: Context, old: Staged, state: State, space: Space, claim: Claim) -> Staged:
        if old.state.spec is None or state.spec is None:
            return self._as_put().stage(ctx, old, state, space, claim)
        values, dtype = self.values, state.spec.dtype
        if state.in_file or old.resident is None:
            source = values.part(ctx) if self._is_on_disk else HostPart(values.private_array(ctx))
            if not self._is_on_disk:
                Cast(source, dtype).check()  # Now, so that the error names its step.
            return Staged(state, saved=old.saved, unsaved=[*old.unsaved, Cast(source, dtype)])
        resident = space.buffers.extend(old.resident, state.spec.shape[0], claim)
        added = resident.array[old.resident.shape[0] :]
        unfilled = added.reshape(-1)
        for piece in Cast(values.part(ctx), dtype).blocks():
            unfilled[: piece.size], unfilled = piece, unfilled[piece.size :]
        unsaved = [*old.unsaved, HostPart(added)]
        return replace(old, state=state.held_by(resident), resident=resident, unsaved=unsaved)

    @property
    def _is_on_disk(self) -> bool:
        return self.values.location in (Location.FILE, Location.CLUSTER)

    def _as_put(self) -> Put:
        return Put(name=self.name, tensor=self.values, persistent=self.persistent)


@dataclass(frozen=True, kw_only=True)
class _RowUpdate(Write):
    indices: Operand
    values: Operand

    def plan(self, state: State, space: Space) -> tuple[State, int]:
        if state.spec is None:
            raise NotFoundError(f"no tensor is stored as {self.name!r}")
        if state.persistent:
            raise FailedPreconditionError(
                f"{self.name!r} is persistent; to update its rows, put it with persistent=False"
            )
        picked = rows.selection(self.name, state.spec, self.indices)
        rows.check_broadcasts(self.values, picked.shape)
        row = state.spec.shape[1:]
        # The patch, and its share of the two copies that merging it with others takes.
        patch = 3 * min(picked.nbytes, state.spec.nbytes)
        return state, patch + rows.update_bytes(self.indices, self.values, row) + self._scratch(row)

    def stage(self, ctx: Context, old: Staged, state: State, space: Space, claim: Claim) -> Staged:
        assert old.resident is not None
        table = old.resident.array
        indices = row_numbers("indices", self.indices.host(ctx), len(table))
        if not indices.size or not table.size:
            return replace(old)
        update = rows.Update.of(indices, self.values.host(ctx), table.shape[1:])
        patch = self._patch(ctx, table, old.patch, update)
        return replace(old, patch=patch if old.patch is None else old.patch.then(patch))

    @abstractmethod
    def _scratch(self, row: Shape) -> int:
        """What `_patch` needs beside its result."""

    @abstractmethod
    def _patch(
        self, ctx: Context, table: Array, earlier: rows.Patch | None, update: rows.Update
    ) -> rows.Patch:
        """The rows that change. ``earlier`` is what this transaction has changed before."""


@dataclass(frozen=True, kw_only=True)
class SetRows(_RowUpdate):
    def _scratch(self, row: Shape) -> int:
        return CAST_BYTES * rows.matrix_size(self.values, row)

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

    def _scratch(self, row: Shape) -> int:
        return rows.sums_scratch(self.indices, row)

    def _patch(
        self, ctx: Context, table: Array, earlier: rows.Patch | None, update: rows.Update
    ) -> rows.Patch:
        return rows.added(ctx, table, earlier, update, self.scale)


WRITE_CLASSES: dict[str, type[Write]] = {
    "put": Put,
    "append": Append,
    "set_rows": SetRows,
    "add_to_rows": AddToRows,
    "delete": Delete,
}
