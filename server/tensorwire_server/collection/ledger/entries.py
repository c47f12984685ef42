"""The format of the log: Arrow IPC streams of one batch each, one after another."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum

import numpy as np
import pyarrow as pa

from tensorwire_server.core import mappings
from tensorwire_server.core.spec import Array, Spec

SLOT = "$slot"


class Kind(StrEnum):
    # The first entry. It has no rows, and its columns give the types so far.
    HEADER = "header"
    # The id and the fields of each of the next slots. A field that is missing is null.
    ROWS = "rows"
    # The same for earlier slots, which a column names.
    UPDATES = "updates"
    # Slots whose rows were deleted or replaced.
    DEAD = "dead"


@dataclass(frozen=True)
class Distance:
    """What the header says beyond types. The vectors have their own width and dtype."""

    metric: str
    p: float | None


@dataclass(frozen=True)
class Entry:
    kind: Kind
    batch: pa.RecordBatch

    @property
    def distance(self) -> Distance:
        return Distance(**json.loads(self.batch.schema.metadata[b"distance"]))


def header(distance: Distance, types: Mapping[str, pa.DataType]) -> pa.Buffer:
    columns = {name: pa.array([], kind) for name, kind in types.items()}
    return _encode(Kind.HEADER, columns, distance=json.dumps(asdict(distance)))


def rows(columns: Mapping[str, pa.Array]) -> pa.Buffer:
    return _encode(Kind.ROWS, _lean(columns))


def updates(slots: Array, fields: Mapping[str, pa.Array]) -> pa.Buffer:
    return _encode(Kind.UPDATES, {SLOT: pa.array(slots, pa.int64()), **_lean(fields)})


def dead(slots: Array) -> pa.Buffer:
    return _encode(Kind.DEAD, {SLOT: pa.array(slots, pa.int64())})


def _lean(columns: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    """A column of the null type takes no room."""
    return {n: pa.nulls(len(c)) if c.null_count == len(c) else c for n, c in columns.items()}


def _encode(kind: Kind, columns: Mapping[str, pa.Array], **metadata: str) -> pa.Buffer:
    batch = pa.record_batch(dict(columns), metadata={"kind": kind.value, **metadata})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def joined(entries: Sequence[pa.Buffer]) -> Array:
    """As the values of an append."""
    return joined_within(sum(each.size for each in entries), entries)


def joined_within(nbytes: int, entries: Iterable[pa.Buffer]) -> Array:
    """`joined`, for entries that come one by one, and take at most ``nbytes``."""
    log, end = mappings.empty(Spec((nbytes,), np.dtype(np.uint8))), 0
    for entry in entries:
        log[end : end + entry.size] = np.frombuffer(entry, np.uint8)
        end += entry.size
    # The rest of a mapping was never touched, and takes no memory. That of the heap does.
    return log[:end] if end == nbytes or mappings.Mapping.of(log) else log[:end].copy()


def first(log: Array) -> Entry:
    for entry in read(log):
        return entry
    raise ValueError("it is empty")


def read(log: Array) -> Iterator[Entry]:
    """The batches lie in the log's own memory."""
    source = pa.BufferReader(pa.py_buffer(log))
    while source.tell() < len(log):
        (batch,) = pa.ipc.open_stream(source)
        batch.validate()
        yield Entry(Kind(batch.schema.metadata[b"kind"].decode()), batch)
