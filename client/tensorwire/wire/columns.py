"""Columns of ids and fields, between protobuf and Arrow."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.plain import ID, Values
from tensorwire.collection.types import ARROW_TYPES, WORDS, as_values
from tensorwire.v1.collection_pb2 import Column, FieldType, Rows
from tensorwire.wire.rows import ITEMS, LISTS, column_fields
from tensorwire.wire.schema import enum_numbers, enum_words
from tensorwire.wire.tensors import malformed

# Values pass through Python objects this many at a time, which bounds their memory and lets other
# threads run.
_STEP = 1 << 14
_NUMBERS, _WORDS = enum_numbers(FieldType.DESCRIPTOR), enum_words(FieldType.DESCRIPTOR)


def write_rows(message: Rows, table: Mapping[str, pa.Array | Values]) -> None:
    for name, values in table.items():
        column = message.ids if name == ID else message.fields.add(name=name)
        if isinstance(values, Values):
            column.MergeFrom(Column(**column_fields(values)))
        else:
            write_column(column, values)


def write_column(message: Any, values: pa.Array) -> None:
    word, has_nulls = WORDS[values.type], values.null_count > 0
    message.type = _NUMBERS[word]
    if has_nulls:
        _append(message.nulls, values.is_null())
    if word in ITEMS:
        _append(getattr(message, ITEMS[word]), values.flatten())
        values = pc.list_value_length(values)
    elif word == "json":
        values = values.view(pa.string())
    elif word == "timestamp":
        values = values.view(pa.int64())
    if word != "null":
        name, filler = LISTS[word]
        _append(getattr(message, name), values.fill_null(filler) if has_nulls else values)


def _append(entries: Any, values: pa.Array) -> None:
    for start in range(0, len(values), _STEP):
        # By way of NumPy, which is several times as quick as Arrow's own `to_pylist`.
        entries.extend(values.slice(start, _STEP).to_numpy(zero_copy_only=False).tolist())


def _checked(label: str, message: Column) -> tuple[str, Any]:
    """Its type's word, and the list that has an entry for each row."""
    if (word := _WORDS.get(message.type)) is None:
        raise malformed(f"{label} must have a known FieldType, got {message.type}")
    name = LISTS[word][0]
    used = {"name", "type", "nulls", name, ITEMS.get(word, name)}
    for field, _ in message.ListFields():
        if field.name not in used:
            raise malformed(f"{label} is of type {word}, and must have no {field.name}")
    entries = getattr(message, name)
    if len(message.nulls) not in (0, len(entries)):
        raise malformed(
            f"{label} must have no nulls or one for each of its {len(entries):,} {name}, "
            f"got {len(message.nulls):,}"
        )
    return word, entries


def read_values(label: str, message: Column) -> Values:
    word, entries = _checked(label, message)
    if message.nulls or word in ITEMS:
        return as_values(read_column(label, message))
    return Values(word, tuple(entries[:]))


def read_column(label: str, message: Column) -> pa.Array:
    word, entries = _checked(label, message)
    if word == "null":
        return pa.nulls(len(entries))
    nulls = _array(message.nulls, pa.bool_()) if message.nulls else None
    if word in ITEMS:
        return _lists(label, message, word, nulls)
    values = _array(entries, ARROW_TYPES[word])
    return values if nulls is None else pc.if_else(nulls, pa.scalar(None, values.type), values)


def _lists(label: str, message: Column, word: str, nulls: pa.Array | None) -> pa.Array:
    name = ITEMS[word]
    lengths, total = _array(message.ints, pa.int64()).to_numpy(), len(getattr(message, name))
    if ((lengths < 0) | (lengths > total)).any() or lengths.sum() != total:
        raise malformed(f"{label} must have lengths in ints that add up to its {total:,} {name}")
    items = _array(getattr(message, name), ARROW_TYPES[word].value_type)
    if nulls is not None:  # Arrow's kernels disagree on whether a null list has items.
        valid = ~np.asarray(nulls)
        items, lengths = items.filter(np.repeat(valid, lengths)), lengths * valid
    offsets = pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=nulls)


def _array(entries: Any, kind: pa.DataType) -> pa.Array:
    def pieces() -> Iterator[pa.Array]:
        for start in range(0, max(len(entries), 1), _STEP):
            yield pa.array(entries[start : start + _STEP], kind)

    return pa.concat_arrays(pieces())
