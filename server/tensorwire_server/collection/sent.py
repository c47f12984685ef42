"""The ids and fields that a call brings, and the checks that they pass."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection import limits
from tensorwire.collection.plain import ID, split_path
from tensorwire.collection.types import JSON, WORDS
from tensorwire.errors import InvalidArgumentError, Reason
from tensorwire_server.collection.fitting import MisfitError, fitted, items, word_of
from tensorwire_server.collection.ledger.sizes import value_bytes

# Parsed, as Python's objects, as Arrow's arrays and as an entry of the log.
COPIES = 8

Types: TypeAlias = Mapping[str, pa.DataType]
# Raises if the call is to stop.
Check: TypeAlias = Callable[[], None]


class SentRows(Protocol):
    """The client's `Table`, or rows that a front has yet to parse."""

    nbytes: int

    def read(self) -> tuple[pa.Array | None, dict[str, pa.Array]]: ...


def lone_ids(rows: SentRows, types: Types) -> pa.Array:
    ids, fields = rows.read()
    if fields:
        raise InvalidArgumentError("ids must come without fields")
    return checked_ids("ids", ids, types)


def checked_rows(
    rows: SentRows, types: Types, declared: Container[str] = (), check: Check = lambda: None
) -> tuple[pa.Array, dict[str, pa.Array]]:
    """The ids, and each field in the type that it is to have, wider only if undeclared."""
    ids, fields = rows.read()
    ids = checked_ids("ids", ids, types)
    if ids.type == pa.string() and (row := _first_over(ids, limits.MAX_ID_BYTES)) is not None:
        raise InvalidArgumentError(
            f"an id may take {limits.MAX_ID_BYTES} bytes, got {ids[row].as_py()!r:.100}... "
            f"at row {row}"
        )
    return ids, _fields(fields, ids, types, declared, check)


def checked_values(
    rows: SentRows, types: Types, declared: Container[str], check: Check
) -> dict[str, pa.Array]:
    """As `checked_rows`, for an update by a filter: each field has one value."""
    ids, fields = rows.read()
    if ids is not None:
        raise InvalidArgumentError("rows must have no ids beside where; test $id in the filter")
    return _fields(fields, None, types, declared, check)


def check_declared(types: Types, new: Types) -> None:
    """Holds the names of fields to their rules, as they would be with the ``new`` types."""
    if not (changed := [name for name in new if name == ID or types.get(name) != new[name]]):
        return
    for name in changed:
        if not 0 < len(name.encode()) <= limits.MAX_FIELD_NAME_BYTES or name.startswith("$"):
            raise InvalidArgumentError(
                f"a field's name must be 1 to {limits.MAX_FIELD_NAME_BYTES} bytes that do not "
                f"start with $, got {name!r:.150}"
            )
    after = {**types, **new}
    if (count := len(after.keys() - {ID})) > limits.MAX_FIELDS:
        raise InvalidArgumentError(
            f"a collection may have {limits.MAX_FIELDS} fields, and would have {count:,}"
        )
    for name in after:
        field, *keys = split_path(name)
        if keys and after.get(field) == JSON:
            raise InvalidArgumentError(
                f"a field must not be named {name!r}, which is also a path into the json field "
                f"{field!r}"
            )


def as_declared(
    name: str, values: pa.Array, kind: pa.DataType, ids: pa.Array, check: Check
) -> pa.Array:
    """Stored values in their field's new type. Strings are taken for JSON text."""
    is_text = (values.type, kind) == (pa.string(), JSON)
    try:
        if is_text and (row := pc.index(values, "NaN").as_py()) >= 0:  # It would become null.
            raise MisfitError(row)
        return fitted(values.view(JSON) if is_text else values, kind, False, check)
    except MisfitError as misfit:
        raise InvalidArgumentError(
            f"field {name!r} cannot become {WORDS[kind]}, since it has "
            f"{shown(values, misfit.row)} {_place(ids, misfit.row)}"
        ) from None


def checked_ids(label: str, ids: pa.Array | None, types: Types) -> pa.Array:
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


def shown(values: pa.Array, row: int) -> str:
    value = values.slice(row, 1)
    if pa.types.is_timestamp(value.type):  # Python's years end at 9999.
        return f"the timestamp {value.to_numpy(zero_copy_only=False)[0]}"
    with suppress(MisfitError):
        (item,) = items(value, lambda: None)
        return f"the {'int' if type(item) is int else word_of(item)} {item!r:.100}"
    return f"the text {value[0].as_py().decode()!r:.100}"


def _fields(
    fields: dict[str, pa.Array],
    ids: pa.Array | None,
    types: Types,
    declared: Container[str],
    check: Check,
) -> dict[str, pa.Array]:
    typed = {}
    for name, values in fields.items():
        label, kind = f"field {name!r:.150}", types.get(name, pa.null())
        if len(values) != (1 if ids is None else len(ids)):
            rule = "one value" if ids is None else f"a value for each of the {len(ids):,} ids"
            raise InvalidArgumentError(f"{label} must have {rule}, got {len(values):,}")
        _check_size(label, values, ids)
        try:
            typed[name] = fitted(values, kind, name not in declared, check)
        except MisfitError as misfit:
            got = f"{shown(values, misfit.row)} {_place(ids, misfit.row)}"
            raise InvalidArgumentError(_refusal(label, misfit, got)) from None
        if typed[name] is not values:
            _check_size(label, typed[name], ids)
    check_declared(types, {name: values.type for name, values in typed.items()})
    return typed


def _refusal(label: str, misfit: MisfitError, got: str) -> str:
    if misfit.rule:
        return f"{label} must be {misfit.rule}, got {got}"
    advice = "; to keep any values as they are, declare a new field as json"
    return f"{label} is of type {misfit.word}, which cannot hold {got}" + advice * (
        misfit.word != "json"
    )


def _place(ids: pa.Array | None, row: int) -> str:
    return "for the rows that match" if ids is None else f"for id {ids[row].as_py()!r:.100}"


def _check_size(label: str, values: pa.Array, ids: pa.Array | None) -> None:
    if (row := _first_over(values, limits.MAX_VALUE_BYTES)) is not None:
        raise InvalidArgumentError(
            f"a value of {label} may take {limits.MAX_VALUE_BYTES:,} bytes, got "
            f"{value_bytes(values)[row]:,} {_place(ids, row)}"
        )


def _first_over(values: pa.Array, limit: int) -> int | None:
    if values.get_total_buffer_size() <= limit:
        return None
    over = np.flatnonzero(value_bytes(values) > limit)
    return int(over[0]) if len(over) else None
