"""Sends one file's ids, vectors and fields to a collection, in batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.cli import progress, text
from tensorwire.cli.formats import labels
from tensorwire.cli.formats.labels import CHECKED_ROWS, LEAVE_OUT
from tensorwire.cli.formats.numbers import first
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.collection.columns import Place
from tensorwire.collection.limits import MAX_VALUE_BYTES
from tensorwire.collection.types import JSON
from tensorwire.errors import ResourceExhaustedError, TensorwireError
from tensorwire.names import is_unicode
from tensorwire.results import Array

# Of vectors, ids and fields together. Each batch is one write, with one flush of the disk.
BATCH_BYTES = 16 << 20


def send(
    collection: Any,
    types: Mapping[str, str],
    contents: Contents,
    first_id: int | None,
    keep_last: bool,
    replace_where: Any,
    timeout: float | None,
) -> None:
    """Checks the whole file first. ``types`` are those that the collection has."""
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
        if (field := text.field_name(name)) in fields:
            raise CommandError(f"several columns are the field {quoted(field)}")
        column = _checked(name, column, labels.places(contents.ids))
        fields[field] = column if len(kept) == len(column) else column.take(rows[kept])

    size = ids.nbytes + vectors.nbytes + sum(column.nbytes for column in fields.values())
    ids, step = ids.take(kept), max(BATCH_BYTES * len(kept) // max(size, 1), 1)
    if replace_where is not None:  # Each batch would delete the one before.
        step = max(len(ids), 1)
    new = [name for name in fields if types.get(name) != "json" and fields[name].type == JSON]
    # Without a dictionary among its first values, a field might get a narrower type.
    unsure = [n for n in new if first(pc.starts_with(fields[n][:step], "{")) is None]
    if declared := {name: "json" for name in unsure if types.get(name, "null") == "null"}:
        collection.declare_fields(declared, timeout=timeout)
    with progress.bar("upsert", " rows") as report:
        for start in range(0, max(len(ids), 1), step):
            report(start, len(ids))
            some = slice(start, start + step)
            batch = {name: column[some] for name, column in fields.items()}
            # A slice of a mapped file is not copied.
            block = vectors[some if len(kept) == len(vectors) else kept[some]]
            try:
                collection.upsert(
                    ids[some], block, fields=batch, replace_where=replace_where, timeout=timeout
                )
            except TensorwireError as error:
                after = f"; the first {start:,} rows are stored, and are safe to send again"
                after *= bool(start)
                if replace_where is not None and isinstance(error, ResourceExhaustedError):
                    after = (
                        "; --replace-where needs the whole file in one commit, so no row changed"
                    )
                raise CommandError(f"{error}{after}") from None


def _checked(name: str, column: Any, place: Place) -> Any:
    if name.startswith("$") or not is_unicode(name):
        raise CommandError(f"no field can be named {quoted(name)}; {LEAVE_OUT}")
    column = labels.as_field(name, column, place)
    if column.type in (JSON, pa.string()):
        row = first(pc.greater(pc.binary_length(column), MAX_VALUE_BYTES))
        if row is not None:
            problem = f"a value may take {MAX_VALUE_BYTES:,} bytes; {LEAVE_OUT}"
            raise CommandError(f"column {quoted(name)}, {place(row)}: {problem}")
    return column


def _last_of_each(ids: Any, rows: Array, keep_last: bool) -> Array:
    last = len(ids) - 1 - np.asarray(pc.index_in(ids, ids[::-1]))
    if not ((is_last := last == np.arange(len(ids))).all() or keep_last):
        at = int(is_last.argmin())
        raise CommandError(
            f"rows {rows[at]} and {rows[last[at]]} both have the id "
            f"{quoted(ids[at].as_py())}; pass --keep-last to store only the last of each id"
        )
    return np.flatnonzero(is_last)
