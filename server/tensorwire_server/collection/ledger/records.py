"""The batches of one kind of entry, read as one table."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorwire.collection.plain import ID, Values
from tensorwire_server.collection.ledger.entries import Entry
from tensorwire_server.core.spec import Array

# Up to this many rows are quicker to slice out one by one than to hand to Arrow's `take`.
_FEW_ROWS = 32


class _Batch(dict[str, pa.Array]):
    """The columns of one entry, less those that are all null."""

    @functools.cached_property
    def ids(self) -> tuple[memoryview, memoryview | None]:
        """Integers, or the offsets of strings and their UTF-8. An id is never null."""
        ids = self[ID]
        _, numbers, *text = ids.buffers()
        dtype, count = (np.int32, len(ids) + 1) if text else (np.int64, len(ids))
        view = np.frombuffer(numbers, dtype, ids.offset + count)[ids.offset :].data
        return view, memoryview(text[0] or b"") if text else None


@dataclass(frozen=True)
class Records:
    batches: tuple[_Batch, ...] = ()
    # The first row of each batch, and then the number of rows.
    starts: tuple[int, ...] = (0,)

    def __len__(self) -> int:
        return self.starts[-1]

    def extended(self, entries: Sequence[Entry]) -> "Records":
        batches, starts = [], [len(self)]
        for entry in entries:
            named = zip(entry.batch.schema.names, entry.batch.columns, strict=True)
            batches.append(_Batch((name, each) for name, each in named if each.type != pa.null()))
            starts.append(starts[-1] + len(entry.batch))
        return Records((*self.batches, *batches), (*self.starts, *starts[1:]))

    def column(self, name: str, kind: pa.DataType, start: int, stop: int) -> pa.ChunkedArray:
        """A range of rows, with no copy."""
        chunks = []
        for number in range(self._batch_of(start), self._batch_of(stop - 1) + 1 if stop else 0):
            first, end = self.starts[number : number + 2]
            count = min(stop, end) - max(start, first)
            if (values := self.batches[number].get(name)) is None:
                chunks.append(pa.nulls(count, kind))
            else:
                whole = count == end - first
                chunks.append(values if whole else values.slice(max(start - first, 0), count))
        return pa.chunked_array(chunks, kind)

    def ids(self, rows: Sequence[int]) -> Values:
        """Those of a few rows, straight from their buffers: a call of Arrow would take longer."""
        found: list[int | str] = []
        starts, text = self.starts, None
        for row in rows:
            number = bisect.bisect_right(starts, row) - 1
            (numbers, text), at = self.batches[number].ids, row - starts[number]
            if text is None:
                found.append(numbers[at])
            else:
                found.append(str(text[numbers[at] : numbers[at + 1]], "utf-8"))
        return Values("int" if text is None else "string", found)

    def take(self, name: str, kind: pa.DataType, rows: Array) -> pa.Array:
        """Arrow's own `take` would first copy the whole column into one piece."""
        if not len(rows):
            return pa.nulls(0, kind)
        if len(rows) <= _FEW_ROWS:
            return pa.concat_arrays([self._one(name, kind, row) for row in rows.tolist()])
        order = np.argsort(rows, kind="stable")
        ordered, pieces = rows[order], []
        ends = np.searchsorted(ordered, self.starts)
        for number in np.flatnonzero(np.diff(ends)).tolist():
            some = ordered[ends[number] : ends[number + 1]] - self.starts[number]
            values = self.batches[number].get(name)
            pieces.append(pa.nulls(len(some), kind) if values is None else values.take(some))
        taken = pa.concat_arrays(pieces)
        return taken if np.array_equal(ordered, rows) else taken.take(np.argsort(order))

    def _one(self, name: str, kind: pa.DataType, row: int) -> pa.Array:
        number = self._batch_of(row)
        values = self.batches[number].get(name)
        return pa.nulls(1, kind) if values is None else values.slice(row - self.starts[number], 1)

    def _batch_of(self, row: int) -> int:
        return bisect.bisect_right(self.starts, row) - 1
