"""The messages of collections that need no Arrow: filters going out, and replies coming in."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorwire.collection.boosts import Boost
from tensorwire.collection.plain import ID, MASKED, Condition, Values
from tensorwire.collection.records import Fields
from tensorwire.errors import FailedPreconditionError
from tensorwire.results import Array, CollectionInfo
from tensorwire.v1 import collection_pb2, compute_pb2
from tensorwire.wire import tensors
from tensorwire.wire.schema import enum_numbers, enum_words

_TYPES = enum_words(collection_pb2.FieldType.DESCRIPTOR)
_METRICS = enum_words(compute_pb2.Metric.DESCRIPTOR)
_TYPE_NUMBERS = enum_numbers(collection_pb2.FieldType.DESCRIPTOR)
_OPERATORS = enum_numbers(collection_pb2.FilterOperator.DESCRIPTOR)
# For each type, the list that has an entry for each row, and what a null has there.
LISTS = {
    "null": ("nulls", True),
    "bool": ("bools", False),
    "int": ("ints", 0),
    "float": ("floats", 0.0),
    "string": ("strings", ""),
    "timestamp": ("ints", 0),
    "string_list": ("ints", 0),
    "int_list": ("ints", 0),
    "json": ("strings", ""),
}
# For each type of list, where its items are.
ITEMS = {"string_list": "strings", "int_list": "items"}


def declared_fields(pairs: Iterable[tuple[str, str]]) -> list[dict[str, Any]]:
    """Those of some ``Field`` messages."""
    return [{"name": name, "type": _TYPE_NUMBERS[word]} for name, word in pairs]


def filter_fields(condition: Condition) -> dict[str, Any]:
    """Those of a ``Filter`` message."""
    operator, conditions, field, values = condition
    if values is None:
        return {"operator": _OPERATORS[operator], "filters": list(map(filter_fields, conditions))}
    return {"operator": _OPERATORS[operator], "field": field, "values": column_fields(values)}


def boost_fields(boost: Boost) -> dict[str, Any]:
    """Those of a ``Boost`` message."""
    where, near = boost.where, boost.near
    messages = {
        "where": where and filter_fields(where.condition),
        "near": near and column_fields(near),
    }
    return boost._asdict() | messages


def column_fields(values: Values) -> dict[str, Any]:
    """Those of a ``Column`` message."""
    (word, items), (name, filler) = values, LISTS[values.word]
    fields: dict[str, Any] = {"type": _TYPE_NUMBERS[word]}
    if None in items:
        fields["nulls"] = [item is None for item in items]
    if word in ITEMS:
        fields[ITEMS[word]] = [each for item in items for each in item or ()]
        fields[name] = [len(item or ()) for item in items]
    else:
        fields[name] = [filler if item is None else item for item in items]
    return fields


def collection_info(message: collection_pb2.CollectionInfo) -> CollectionInfo:
    """What only a newer server knows is "unknown", or for a dtype ``void``."""
    return CollectionInfo(
        message.name,
        message.dim,
        _METRICS.get(message.metric, "unknown"),
        message.p if message.HasField("p") else None,
        tensors.DTYPES.get(message.dtype, np.dtype(np.void)),
        message.persistent,
        message.count,
        None if (word := _TYPES.get(message.id_type, "unknown")) == "null" else word,
        {field.name: _TYPES.get(field.type, "unknown") for field in message.fields},
        message.commit,
    )


def read_rows(rows: collection_pb2.Rows) -> Fields:
    """The ids and each field, as NumPy arrays."""
    columns = Fields()
    if _TYPES.get(rows.ids.type) == "int":
        columns[ID] = np.array(rows.ids.ints[:], np.int64)
    elif rows.HasField("ids"):
        columns[ID] = _column(rows.ids)
    for each in rows.fields:
        columns[each.name], columns.types[each.name] = _column(each), _TYPES[each.type]
    return columns


def _column(message: collection_pb2.Column) -> Array:
    word, nulls = _TYPES.get(message.type, "unknown"), message.nulls[:]
    if word in MASKED:
        values = np.array(getattr(message, LISTS[word][0])[:], MASKED[word])
        return np.ma.MaskedArray(values, nulls or np.zeros(len(values), bool))
    items: list[Any] = getattr(message, ITEMS.get(word, "strings"))[:]
    if word in ITEMS:
        ends = np.cumsum(message.ints[:], dtype=np.int64).tolist()
        items = [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    elif word == "json":
        items = [json.loads(text or "null") for text in items]
    elif word == "null":
        items = [None] * len(nulls)
    elif word != "string":
        raise FailedPreconditionError(
            f"the field {message.name!r} has the type {message.type}, which this client does not "
            "know; upgrade the package tensorwire"
        )
    objects: Array = np.fromiter(items, object, len(items))
    if nulls:
        objects[np.flatnonzero(nulls)] = None
    return objects
