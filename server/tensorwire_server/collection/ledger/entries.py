"""The format of the log: Arrow IPC streams of one batch each, one after another."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensorwire.collection.plain import ID
from tensorwire_server.collection.ledger.pieces import Slots, listed
from tensorwire_server.collection.ledger.sizes import width
from tensorwire_server.core.parts import Part
from tensorwire_server.core.spec import BLOCK_BYTES, Array

SLOT = "$slot"
SLOT_BYTES = 8
# Rows are written about this much to an entry, as an entry is read whole.
ENTRY_BYTES = 512 << 10
# An entry's schema and padding take less than this for each column.
COLUMN_HEADER_BYTES = 512
# Without them, Arrow lets variables of the environment choose an older format.
_IPC_OPTIONS = pa.ipc.IpcWriteOptions()


class Kind(StrEnum):
    # The first entry. It has no rows, and its columns give the types so far.
    HEADER = "header"
    # The same columns again: all fields and their types from now on.
    FIELDS = "fields"
    # The id and the fields of each of the next slots. A field that is missing is null.
    ROWS = "rows"
    # A field that few of those slots have, which a column names.
    SPARSE = "sparse"
    # New values of some fields for earlier slots, which a column names.
    UPDATES = "updates"
    # Slots whose rows were deleted or replaced.
    DEAD = "dead"
    # The last entry of each commit. It has no columns.
    COMMIT = "commit"


class Distance(NamedTuple):
    """What the header says beyond types. The vectors have their own width and dtype."""

    metric: str
    p: float | None


class Commit(NamedTuple):
    number: int
    # The version of the vectors that this log goes with. Format 2 did not say.
    vectors: str | None
    # Since when the files hold values that were deleted, in seconds since 1970.
    stale_since: float | None


class Entry(NamedTuple):
    kind: Kind
    columns: Mapping[str, pa.Array]
    # Stored as JSON, in the schema's metadata.
    notes: Mapping[str, Any] = {}

    @property
    def slots(self) -> Array:
        slots: Array = self.columns[SLOT].to_numpy()
        return slots


def header(distance: Distance) -> Entry:
    return Entry(Kind.HEADER, {ID: pa.nulls(0)}, {"distance": distance._asdict()})


def fields(types: Mapping[str, pa.DataType], declared: Collection[str]) -> Entry:
    columns = {name: pa.nulls(0, kind) for name, kind in types.items()}
    return Entry(Kind.FIELDS, columns, {"declared": sorted(declared)})


def rows(first: int, columns: Iterable[tuple[str, pa.Array]]) -> list[Entry]:
    """For the slots from ``first`` on. A null takes a value's width, unless the field is sparse."""
    dense, sparse = {}, []
    for name, values in columns:
        if (count := len(values) - values.null_count) == 0:
            continue
        if values.null_count * width(values.type) <= SLOT_BYTES * count + COLUMN_HEADER_BYTES:
            dense[name] = values
        else:
            valid = np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False))
            sparse.append(_of_slots(Kind.SPARSE, first + valid, {name: values.take(valid)}))
    return [Entry(Kind.ROWS, dense), *sparse]


def updates(slots: Slots, columns: Mapping[str, pa.Array]) -> Entry:
    return _of_slots(Kind.UPDATES, slots, columns)


def dead(slots: Array) -> list[Entry]:
    step = ENTRY_BYTES // SLOT_BYTES
    return [_of_slots(Kind.DEAD, slots[at : at + step], {}) for at in range(0, len(slots), step)]


def commit(details: Commit) -> Entry:
    return Entry(Kind.COMMIT, {}, {"commit": details._asdict()})


def _of_slots(kind: Kind, slots: Slots, columns: Mapping[str, pa.Array]) -> Entry:
    return Entry(kind, {SLOT: pa.array(listed(slots), pa.int64()), **columns})


def encode(entries: Iterable[Entry]) -> Array:
    sink = pa.BufferOutputStream()
    for kind, columns, notes in entries:
        metadata = {"kind": kind.value} | {key: json.dumps(note) for key, note in notes.items()}
        batch = pa.RecordBatch.from_arrays([*columns.values()], [*columns], metadata=metadata)
        with pa.ipc.new_stream(sink, batch.schema, options=_IPC_OPTIONS) as writer:
            writer.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)


def decode(log: Part, start: int) -> Iterator[tuple[Entry, int]]:
    """The entries from byte ``start`` on, each with its end. Little more than one is in memory."""
    source = _Reader(log, start)
    while source.position < log.size:
        (batch,) = pa.ipc.open_stream(source)
        batch.validate(full=True)  # Or a wrong offset would be followed out of its buffer.
        notes = {key.decode(): note for key, note in batch.schema.metadata.items()}
        kind = Kind(notes.pop("kind").decode())
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield Entry(kind, columns, {k: json.loads(v) for k, v in notes.items()}), source.position


class _Reader:
    """As much of a file's interface as Arrow needs. It reads no more than there is."""

    closed = False

    def __init__(self, log: Part, position: int) -> None:
        self._log, self.position = log, position
        self._ahead = memoryview(b"")

    def read(self, nbytes: int) -> memoryview:
        if nbytes > len(self._ahead):
            stop = min(self.position + max(nbytes, BLOCK_BYTES), self._log.size)
            self._ahead = self._log.read(slice(self.position, stop)).data
        data, self._ahead = self._ahead[:nbytes], self._ahead[nbytes:]
        self.position += len(data)
        return data
