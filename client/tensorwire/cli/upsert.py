"""Sends one file's ids, vectors and fields to a collection, in batches."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.cli import progress, text
from tensorwire.cli.formats import labels
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.errors import TensorwireError
from tensorwire.names import is_unicode
from tensorwire.results import Array

# Of vectors, ids and fields together. Each batch is one write, with one flush of the disk.
BATCH_BYTES = 16 << 20
# Checks go in pieces, since a whole file may be more than memory or one array holds.
CHECKED_ROWS = 4096


def send(upsert: Any, contents: Contents, first_id: int | None, keep_last: bool) -> None:
    """Calls ``upsert`` for each batch, once the whole file is checked."""
    vectors, fields = contents.vectors, {}
    rows = np.arange(len(vectors)) if contents.rows is None else contents.rows
    if first_id is not None and not -(2**63) <= first_id < 2**63 - int(rows.max(initial=0)):
        raise CommandError(f"from --first-id {first_id}, its ids do not fit 64 bits")
    ids = contents.ids.take(rows) if first_id is None else pa.array(first_id + rows)
    kept = _last_of_each(ids, rows, keep_last)
    for start in range(0, len(vectors), CHECKED_ROWS):
        if not (is_finite := np.isfinite(vectors[start : start + CHECKED_ROWS]).all(axis=1)).all():
            wrong = quoted(ids[start + int(is_finite.argmin())].as_py())
            raise CommandError(f"the vector of id {wrong} has NaN or infinity")
    for name, column in contents.fields.items():
        if name.startswith("$") or not is_unicode(name):
            raise CommandError(f"no field can be named {quoted(name)}; {labels.LEAVE_OUT}")
        for start in range(0, len(column), CHECKED_ROWS):
            labels.checked(name, column[start : start + CHECKED_ROWS], start)
        if (name := text.field_name(name)) in fields:
            raise CommandError(f"several columns are the field {quoted(name)}")
        fields[name] = column if len(kept) == len(column) else column.take(rows[kept])

    size = ids.nbytes + vectors.nbytes + sum(column.nbytes for column in fields.values())
    ids, step = ids.take(kept), max(BATCH_BYTES * len(kept) // max(size, 1), 1)
    with progress.bar("upsert", " rows") as report:
        for start in range(0, len(ids), step):
            report(start, len(ids))
            some = slice(start, start + step)
            batch = {name: column[some] for name, column in fields.items()}
            try:
                upsert(ids[some], vectors[kept[some]], fields=batch)
            except TensorwireError as error:
                stored = f"; the first {start:,} rows are stored, and are safe to send again"
                raise CommandError(f"{error}{stored * bool(start)}") from None


def _last_of_each(ids: Any, rows: Array, keep_last: bool) -> Array:
    last = len(ids) - 1 - np.asarray(pc.index_in(ids, ids[::-1]))
    if not ((is_last := last == np.arange(len(ids))).all() or keep_last):
        first = int(is_last.argmin())
        raise CommandError(
            f"rows {rows[first]} and {rows[last[first]]} both have the id "
            f"{quoted(ids[first].as_py())}; pass --keep-last to store only the last of each id"
        )
    return np.flatnonzero(is_last)
