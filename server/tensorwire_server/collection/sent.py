"""The ids and fields that a call brings, and the checks that they pass."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection import limits
from tensorwire.collection.plain import ID
from tensorwire.collection.types import WORDS
from tensorwire.errors import InvalidArgumentError, Reason
from tensorwire_server.collection.ledger.sizes import value_bytes

# Parsed, as Python's objects, as Arrow's arrays and as an entry of the log.
COPIES = 8
# A float holds every integer up to this.
_EXACT = 2**53


class SentRows(Protocol):
    """The client's `Table`, or rows that a front has yet to parse."""

    nbytes: int

    def read(self) -> tuple[pa.Array | None, dict[str, pa.Array]]: ...


def lone_ids(rows: SentRows, types: Mapping[str, pa.DataType]) -> pa.Array:
    ids, fields = rows.read()
    if fields:
        raise InvalidArgumentError("ids must come without fields")
    return checked_ids("ids", ids, types)


def checked_rows(
    rows: SentRows, types: Mapping[str, pa.DataType]
) -> tuple[pa.Array, dict[str, pa.Array]]:
    """The ids, and each field in the type that the collection has for it."""
    ids, fields = rows.read()
    ids = checked_ids("ids", ids, types)
    if ids.type == pa.string() and (row := _first_over(ids, limits.MAX_ID_BYTES)) is not None:
        raise InvalidArgumentError(
            f"an id may take {limits.MAX_ID_BYTES} bytes, got {ids[row].as_py()!r:.100}... "
            f"at row {row}"
        )
    if (count := len(types.keys() | fields.keys()) - 1) > limits.MAX_FIELDS:
        raise InvalidArgumentError(
            f"a collection may have {limits.MAX_FIELDS} fields, and would have {count:,}"
        )
    return ids, {name: _field(name, each, ids, types) for name, each in fields.items()}


def checked_ids(label: str, ids: pa.Array | None, types: Mapping[str, pa.DataType]) -> pa.Array:
    if ids is None:
        raise InvalidArgumentError("rows must have a column of ids", Reason.MALFORMED_REQUEST)
    if not len(ids):
        return pa.nulls(0, types[ID])
    if ids.null_count:
        row = pc.index(ids.is_null(), True).as_py()
        raise InvalidArgumentError(f"{label} must not be null, got a null at row {row}")
    allowed = (pa.string(), pa.int64()) if types[ID] == pa.null() else (types[ID],)
    if ids.type not in allowed:
        rule = " or ".join(WORDS[kind] for kind in allowed)
        raise InvalidArgumentError(f"{label} must be of type {rule}, got {shown(ids, 0)}")
    return ids


def as_type(values: pa.Array, kind: pa.DataType) -> pa.Array | int:
    """``values`` as a field of type ``kind`` holds them, or else the first row that it cannot."""
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if kind in (values.type, pa.null()):
        return values
    misfits = values.is_valid()
    if (values.type, kind) == (pa.int64(), pa.float64()):
        misfits = pc.or_(pc.greater(values, _EXACT), pc.less(values, -_EXACT))
        if not pc.any(misfits).as_py():
            return values.cast(kind)
    return int(pc.index(misfits, True).as_py())


def shown(values: pa.Array, row: int) -> str:
    value = values.slice(row, 1)
    if pa.types.is_timestamp(value.type):  # Python's years end at 9999.
        return f"the timestamp {value.to_numpy(zero_copy_only=False)[0]}"
    return f"the {WORDS[value.type]} {value[0].as_py()!r:.100}"


def _field(
    name: str, values: pa.Array, ids: pa.Array, types: Mapping[str, pa.DataType]
) -> pa.Array:
    label = f"field {name!r:.150}"
    if not 0 < len(name.encode()) <= limits.MAX_FIELD_NAME_BYTES or name.startswith("$"):
        raise InvalidArgumentError(
            f"a field's name must be 1 to {limits.MAX_FIELD_NAME_BYTES} bytes that do not start "
            f"with $, got {name!r:.150}"
        )
    if len(values) != len(ids):
        raise InvalidArgumentError(
            f"{label} must have a value for each of the {len(ids):,} ids, got {len(values):,}"
        )
    kind = types.get(name, pa.null())
    if isinstance(typed := as_type(values, kind), int):
        raise InvalidArgumentError(
            f"{label} is of type {WORDS[kind]}, which cannot hold {shown(values, typed)} "
            f"for id {ids[typed].as_py()!r:.100}"
        )
    if (row := _first_over(typed, limits.MAX_VALUE_BYTES)) is not None:
        raise InvalidArgumentError(
            f"a value of {label} may take {limits.MAX_VALUE_BYTES:,} bytes, got "
            f"{value_bytes(typed)[row]:,} for id {ids[row].as_py()!r:.100}"
        )
    return typed


def _first_over(values: pa.Array, limit: int) -> int | None:
    if values.get_total_buffer_size() <= limit:
        return None
    over = np.flatnonzero(value_bytes(values) > limit)
    return int(over[0]) if len(over) else None
