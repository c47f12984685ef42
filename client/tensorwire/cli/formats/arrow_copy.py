"""Copies a Parquet or Arrow table without some rows, with all its columns, types and metadata."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensorwire.cli import files
from tensorwire.cli.formats import arrow
from tensorwire.cli.formats.batches import grouped
from tensorwire.cli.formats.source import Source
from tensorwire.cli.problem import CommandError
from tensorwire.results import Array

# Rows are written in groups of about 32 MiB: a block's values, at this many bytes each.
_VALUE_BYTES = 32


def write(
    source: Source, removed: Array, file: IO[bytes], kind: str, passed: Callable[[int], None]
) -> None:
    """``passed`` is told how many rows have been read."""
    is_parquet = files.reader(source).endswith("parquet")
    with (arrow.open_parquet if is_parquet else arrow.open_ipc)(source) as table:
        schema = _with_index(table)

        def kept() -> Iterator[Any]:
            start = 0
            with files.naming_errors(source):
                for batch in table.read(schema.names):
                    batch.validate(full=True)
                    for offset in range(0, len(batch), arrow.BATCH_ROWS):
                        some = batch.slice(offset, arrow.BATCH_ROWS)
                        first, last = removed.searchsorted([start, start + len(some)])
                        yield from _without(some, removed[first:last] - start)
                        passed(start := start + len(some))

        is_stream = kind == ".arrows" or (table.is_stream and kind == ".arrow")
        writer = pa.ipc.new_stream if is_stream else pa.ipc.new_file
        if is_parquet or kind == ".parquet":
            writer = functools.partial(pq.ParquetWriter, write_page_checksum=True)
        try:
            with writer(file, schema) as output:
                for group in grouped(kept(), _values_in):
                    output.write_table(pa.Table.from_batches(group, schema))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise CommandError(f"{source.label}: it cannot be written as {kind}: {error}") from None


def _values_in(batch: Any) -> int:
    """Not by ``nbytes``, which Arrow 17 does not know for views of text."""
    return int(batch.get_total_buffer_size()) // _VALUE_BYTES + 1


def _without(batch: Any, rows: Array) -> Any:
    """By joining the runs between those rows, since Arrow's filter does not take every type."""
    starts, stops = np.append(0, rows + 1).tolist(), np.append(rows, len(batch)).tolist()
    runs = [batch[start:stop] for start, stop in zip(starts, stops, strict=True) if start < stop]
    return pa.Table.from_batches(runs, batch.schema).combine_chunks().to_batches()


def _with_index(table: arrow.Table) -> Any:
    """The copy's schema. Of an evenly spaced index pandas stores only the ends, which are wrong
    after a removal. So it becomes a column, unless it merely numbers the rows."""
    schema = table.schema
    for name, rows in table.ranges.items():
        if (name, rows.start, rows.step) == ("__index_level_0__", 0, 1):
            return schema.remove(schema.get_field_index(name))
        about = schema.pandas_metadata
        column = {"name": about["index_columns"][0]["name"], "field_name": name, "metadata": None}
        about["columns"].append(column | {"pandas_type": "int64", "numpy_type": "int64"})
        about["index_columns"] = [name]
        return schema.with_metadata(schema.metadata | {b"pandas": json.dumps(about)})
    return schema
