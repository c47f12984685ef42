"""Reads the ids and fields of a call, given as columns, as a frame or row by row."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tensorwire.collection.columns import column, length
from tensorwire.collection.limits import MAX_ROWS_BYTES, check_field_count
from tensorwire.errors import InvalidArgumentError, ResourceExhaustedError
from tensorwire.names import is_unicode


@dataclass(frozen=True)
class Table:
    """The ids and fields that a call brings."""

    # None in an update by a filter, where each field has one value.
    ids: pa.Array | None
    fields: dict[str, pa.Array]
    # About what they take, in memory or in a message.
    nbytes: int

    def read(self) -> tuple[pa.Array | None, dict[str, pa.Array]]:
        return self.ids, self.fields


def table(op: str, ids: Any, fields: Any = None) -> Table:
    """The ids and each field as a column."""
    known = column(f"{op}: ids", ids, lambda row: f"at row {row}", one_type=True)
    columns: dict[str, pa.Array] = {}
    for name, values in _named(op, fields, len(known)):
        label = _label(op, name)
        if name in columns:
            raise InvalidArgumentError(f"{label} must be one column, but several have that name")
        if length(label, values) != len(known):
            raise InvalidArgumentError(
                f"{label} must have a value for each of the {len(known):,} ids, got {len(values):,}"
            )
        columns[name] = column(label, values, lambda row: f"for id {known[row].as_py()!r:.100}")
    check_field_count(len(columns), f"{op}: ")
    if (nbytes := sum(map(_size, [known, *columns.values()]))) > MAX_ROWS_BYTES:
        raise ResourceExhaustedError(
            f"{op}: ids and fields may take {MAX_ROWS_BYTES:,} bytes in one call, "
            f"got {nbytes:,}; send them in batches"
        )
    return Table(known, columns, nbytes)


def assignments(op: str, fields: Any) -> Table:
    """One value for each field, and no ids."""
    if not isinstance(fields, Mapping):
        raise InvalidArgumentError(
            f"{op}: with where, fields must map names to one value each, got {fields!r:.100}"
        )
    check_field_count(len(fields), f"{op}: ")
    columns = {
        name: column(_label(op, name), [value], lambda row: "for the rows that match")
        for name, value in fields.items()
    }
    return Table(None, columns, sum(map(_size, columns.values())))


def _size(values: pa.Array) -> int:
    """A message has a byte for a null or a boolean, and a wider length for a list than Arrow."""
    more = (values.null_count > 0) + (values.type == pa.bool_()) + 4 * pa.types.is_list(values.type)
    return int(values.nbytes + more * len(values))


def _named(op: str, fields: Any, count: int) -> Iterable[tuple[Any, Any]]:
    if isinstance(fields, pa.Table | pa.RecordBatch):
        return zip(fields.column_names, fields.columns, strict=True)
    if hasattr(type(fields), "get_columns"):  # A frame of Polars.
        return zip(fields.columns, fields.get_columns(), strict=True)
    if isinstance(fields, list | tuple):
        fields = _columns_of_rows(op, fields, count)
    if fields is not None and not hasattr(fields, "items"):
        raise InvalidArgumentError(
            f"{op}: fields must map names to columns, or be a list of dictionaries, "
            f"got {fields!r:.100}"
        )
    return () if fields is None else fields.items()


def _columns_of_rows(op: str, rows: Sequence[Any], count: int) -> dict[Any, list[Any]]:
    if len(rows) != count:
        raise InvalidArgumentError(
            f"{op}: fields must have a dictionary for each of the {count:,} ids, got {len(rows):,}"
        )
    columns: dict[Any, list[Any]] = {}
    for number, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise InvalidArgumentError(
                f"{op}: fields must be a list of dictionaries, got {row!r:.100} at row {number}"
            )
        # A column cannot say "as it was", so a name that one row left out would erase its value.
        if op == "update_rows" and row.keys() != rows[0].keys():
            raise InvalidArgumentError(
                f"{op}: each row must change the same fields, but rows 0 and {number} differ in "
                f"{next(iter(row.keys() ^ rows[0].keys()))!r:.150}"
            )
        for name, value in row.items():
            if name not in columns:
                check_field_count(len(columns) + 1, f"{op}: ")
                columns[name] = [None] * count
            columns[name][number] = value
    return columns


def _label(op: str, name: Any) -> str:
    """What an error about this field begins with, if it has a name that can be sent."""
    if not isinstance(name, str) or name.startswith("$"):
        raise InvalidArgumentError(
            f"{op}: a field's name must be text that does not start with $, got {name!r:.100}"
        )
    if not is_unicode(name):
        raise InvalidArgumentError(f"{op}: a field's name must be valid Unicode, got {name!r:.100}")
    return f"{op}: field {name!r:.150}"
