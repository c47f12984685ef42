"""A collection as one call sees it."""

from collections.abc import Sequence
from contextlib import suppress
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
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.ledger.sizes import value_bytes
from tensorwire_server.collection.names import LOG, VECTORS
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.snapshot import Snapshot
from tensorwire_server.store.store import Store
from tensorwire_server.store.version import Version

# So few rows cannot be too many, even if they are all the largest one.
_FEW_ROWS = 128
# Rows are copied into a message, and that is serialised and perhaps cut into chunks.
_ROW_COPIES = 4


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
        return _ROW_COPIES * self.wire_bytes


@dataclass(frozen=True)
class State:
    name: str
    ledger: Ledger
    vectors: Spec
    persistent: bool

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
        )

    def type_of(self, field: str) -> pa.DataType:
        """While there are no rows, any name is a field that is still to come."""
        if field not in self.ledger.types and self.ledger.count:
            known = ", ".join(map(repr, self.ledger.fields)) or "none"
            raise InvalidArgumentError(
                f"{self.name!r} has no field {field!r:.150}; its fields are: {known:.300}"
            )
        return self.ledger.types.get(field, pa.null())

    def wanted(self, fields: Sequence[str], all_fields: bool) -> list[str]:
        if all_fields and fields:
            raise InvalidArgumentError("fields must be empty beside all_fields")
        names = self.ledger.fields if all_fields else list(dict.fromkeys(fields))
        for name in names:
            self.type_of(name)
        return names

    def rows(self, ctx: Context, slots: Array, fields: Sequence[str]) -> Columns:
        """The ids and ``fields`` of ``slots``. Their size is known before any is repeated."""
        take = self.ledger.take
        if 0 < len(slots) <= _FEW_ROWS:
            columns = Columns({ID: self.ledger.rows.ids(slots.tolist())})
            for name in fields:
                columns[name] = take(name, slots)
            _reserve(ctx, columns.wire_bytes)
            return columns
        distinct, places = np.unique(slots, return_inverse=True)
        repeats, columns, total = np.bincount(places), Columns(), 0
        for name in (ID, *fields):
            ctx.check()
            try:
                values = take(name, distinct)
            except (pa.ArrowInvalid, pa.ArrowCapacityError):  # Past 32-bit offsets.
                raise _too_large() from None
            nbytes = int(value_bytes(values) @ repeats) + 8 * len(slots)
            _reserve(ctx, nbytes, total)
            columns[name], total = values.take(places), total + nbytes
        return columns


def look_up(name: str, snapshot: Snapshot) -> State:
    with snapshot.store.lock:  # Both as they are at one moment.
        log, vectors = snapshot.find(name + LOG), snapshot.find(name + VECTORS)
    if log is None or vectors is None:
        raise _missing(name, snapshot)
    ledger, part = log.index, vectors.part
    assert isinstance(ledger, Ledger)
    if part.ndim != 2 or part.shape[0] != ledger.slots:
        raise FailedPreconditionError(
            f"the two files of the collection {name!r} are not from the same moment; restore "
            "both from a backup, or delete it",
            Reason.DAMAGED_FILE,
        )
    return State(name, ledger, Spec(part.shape, part.dtype), log.file is not None)


def describe_all(store: Store) -> list[CollectionInfo]:
    """Like a tensor, a collection that is damaged is left out, and tells its users why."""
    with store.lock:
        names = [each.removesuffix(LOG) for each in store.versions if each.endswith(LOG)]
    found = []
    for name in sorted(names):
        with suppress(TensorwireError):
            found.append(look_up(name, Snapshot(store)).describe())
    return found


def read_ledger(log: Version, earlier: Version | None) -> Ledger:
    known = earlier.index if earlier else None
    try:
        if log.part.ndim != 1 or log.part.dtype != np.uint8:
            raise ValueError(f"it holds {log.part.dtype} of shape {log.part.shape}")
        return Ledger.of(log.part.read(), known if isinstance(known, Ledger) else None)
    except (ValueError, LookupError, OSError, TypeError) as error:
        raise FailedPreconditionError(
            f"{log.name!r} is not the log of a collection: {error}", Reason.DAMAGED_FILE
        ) from None


def _missing(name: str, snapshot: Snapshot) -> TensorwireError:
    lost = [each for each in (name + VECTORS, name + LOG) if snapshot.find(each) is None]
    for each in lost:
        if each in snapshot.store.unusable:
            return snapshot.store.missing(each)
    if len(lost) == 2:
        return NotFoundError(f"no collection is named {name!r}")
    return FailedPreconditionError(
        f"the collection {name!r} has lost its file {lost[0]}.npy; restore it from a backup, or "
        "delete the collection",
        Reason.DAMAGED_FILE,
    )


def _reserve(ctx: Context, nbytes: int, earlier: int = 0) -> None:
    if earlier + nbytes > MAX_ROWS_BYTES:
        raise _too_large()
    ctx.reserve(_ROW_COPIES * nbytes)


def _too_large() -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"the ids and fields of one reply may take {MAX_ROWS_BYTES:,} bytes; ask for fewer rows "
        "or fields"
    )
