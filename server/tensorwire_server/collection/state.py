"""A collection as one call sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorwire.collection.limits import MAX_ROWS_BYTES
from tensorwire.collection.plain import ID, Values
from tensorwire.collection.types import WORDS
from tensorwire.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    Reason,
    ResourceExhaustedError,
    TensorwireError,
)
from tensorwire.results import CollectionInfo
from tensorwire_server.collection.ledger.ledger import ROW_COPIES, Ledger
from tensorwire_server.collection.names import LOG, VECTORS
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.snapshot import Snapshot
from tensorwire_server.store.store import Store

# Up to this many ids are quicker to read without Arrow.
_FEW_ROWS = 128
# Rows that cannot take more than this are not worth measuring.
_SMALL_BYTES = 256 << 10
# What a value takes in a reply beside its own bytes, also a null.
_ROW_BYTES = 8


class Columns(dict[str, pa.Array | Values]):
    """The ids and fields of some rows, as an output. A few ids are `Values`."""

    @property
    def wire_bytes(self) -> int:
        # A boolean or a null is a bit or nothing here, and a byte on the wire.
        total = 0
        for each in self.values():
            if isinstance(each, Values):
                total += each.nbytes
            else:
                total += each.get_total_buffer_size() + 2 * len(each)
        return total

    @property
    def nbytes(self) -> int:
        """The memory that they take until they are sent."""
        return ROW_COPIES * self.wire_bytes


@dataclass(frozen=True)
class State:
    name: str
    ledger: Ledger
    vectors: Spec
    persistent: bool
    vectors_version: str
    # Whether the vectors are in their file alone.
    in_file: bool = False
    log_bytes: int = 0

    @property
    def stale_since(self) -> float | None:
        """See `Commit`. A log of format 2 does not tell, and so counts as long overdue."""
        ledger = self.ledger
        if not self.persistent:
            return None
        return ledger.commit.stale_since if ledger.commits or not ledger.stale_bytes else 0.0

    @property
    def metric(self) -> str:
        return self.ledger.distance.metric

    @property
    def dim(self) -> int:
        return self.vectors.shape[1]

    def describe(self) -> CollectionInfo:
        ledger = self.ledger
        words = {name: WORDS[kind] for name, kind in ledger.types.items()}
        id_type = words.pop(ID)
        return CollectionInfo(
            self.name,
            self.dim,
            ledger.distance.metric,
            ledger.distance.p,
            self.vectors.dtype,
            self.persistent,
            ledger.count,
            None if id_type == "null" else id_type,
            words,
            ledger.commit.number,
        )

    def type_of(self, field: str) -> pa.DataType:
        """While there are no rows, any name is a field that is still to come."""
        if field not in self.ledger.types and self.ledger.count:
            raise self.no_such_field(field)
        return self.ledger.types.get(field, pa.null())

    def no_such_field(self, field: str) -> InvalidArgumentError:
        known = ", ".join(map(repr, self.ledger.fields)) or "none"
        return InvalidArgumentError(
            f"{self.name!r} has no field {field!r:.150}; its fields are: {known:.300}"
        )

    def wanted(self, fields: Sequence[str], all_fields: bool) -> list[str]:
        if all_fields and fields:
            raise InvalidArgumentError("fields must be empty beside all_fields")
        names = self.ledger.fields if all_fields else list(dict.fromkeys(fields))
        for name in names:
            self.type_of(name)
        return names

    def rows(self, ctx: Context, slots: Array, fields: Sequence[str]) -> Columns:
        """The ids and ``fields`` of ``slots``. Their memory is reserved before any is copied."""
        ids, others = self.ledger.columns[ID], [*map(self.ledger.column, fields)]
        nbytes = len(slots) * (
            ids.largest + _ROW_BYTES + sum([c.largest + _ROW_BYTES for c in others])
        )
        if nbytes > _SMALL_BYTES:
            distinct, repeats = np.unique(slots, return_counts=True)
            nbytes = _ROW_BYTES * len(slots) * (1 + len(others))
            for column in (ids, *others):
                ctx.check()
                nbytes += int(column.sizes(distinct) @ repeats)
        if nbytes > MAX_ROWS_BYTES:
            raise ResourceExhaustedError(
                f"the ids and fields of one reply may take {MAX_ROWS_BYTES:,} bytes; ask for fewer "
                "rows or fields"
            )
        ctx.reserve(ROW_COPIES * nbytes)
        is_few = 0 < len(slots) <= _FEW_ROWS
        columns = Columns({ID: ids.ids(slots.tolist()) if is_few else ids.take(slots)})
        for name, column in zip(fields, others, strict=True):
            ctx.check()
            columns[name] = column.take(slots)
        return columns


def look_up(name: str, snapshot: Snapshot) -> State:
    with snapshot.store.lock:  # Both as they are at one moment.
        log, vectors = snapshot.find(name + LOG), snapshot.find(name + VECTORS)
    if log is None or vectors is None:
        raise _missing(name, snapshot)
    ledger, part = log.index, vectors.part
    assert isinstance(ledger, Ledger)
    check_same_moment(name, ledger, part, vectors.tag)
    spec, in_file = Spec(part.shape, part.dtype), part.location is Location.FILE
    return State(name, ledger, spec, log.file is not None, vectors.tag, in_file, log.part.shape[0])


def current(store: Store, name: str) -> State:
    """For work that reads no vectors, or has the collection's turn."""
    return look_up(name, Snapshot(store, refuses_stale=False))


def check_same_moment(name: str, ledger: Ledger, vectors: Spec, version: str) -> None:
    is_whole = len(vectors.shape) == 2 and vectors.shape[0] == ledger.slots
    if not (is_whole and ledger.commit.vectors in (version, None)):
        raise FailedPreconditionError(
            f"the two files of the collection {name!r} are not from the same moment; restore "
            "both from a backup, or delete it",
            Reason.DAMAGED_FILE,
        )


def lost_file(name: str, tensor: str) -> TensorwireError:
    return FailedPreconditionError(
        f"the collection {name!r} has lost its file {tensor}.npy; restore it from a backup, or "
        "delete the collection",
        Reason.DAMAGED_FILE,
    )


def _missing(name: str, snapshot: Snapshot) -> TensorwireError:
    lost = [each for each in (name + VECTORS, name + LOG) if snapshot.find(each) is None]
    for each in lost:
        if each in snapshot.store.unusable:
            return snapshot.store.missing(each)
    if len(lost) == 2:
        return NotFoundError(f"no collection is named {name!r}")
    return lost_file(name, lost[0])
