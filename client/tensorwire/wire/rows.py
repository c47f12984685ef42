"""Reads a collection's replies into NumPy arrays. It needs no Arrow."""

from typing import Any

import numpy as np

from tensorwire.errors import FailedPreconditionError
from tensorwire.results import Array, CollectionInfo
from tensorwire.v1 import collection_pb2, compute_pb2
from tensorwire.wire import tensors
from tensorwire.wire.replies import Reply
from tensorwire.wire.schema import enum_words

_TYPES = enum_words(collection_pb2.FieldType.DESCRIPTOR)
_METRICS = enum_words(compute_pb2.Metric.DESCRIPTOR)
_MASKED = {
    "bool": ("bools", "bool"),
    "int": ("ints", "int64"),
    "float": ("floats", "float64"),
    "timestamp": ("ints", "datetime64[us]"),
}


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
    )


def read_rows(
    reply: Reply, body: Any, name: str, shape: tuple[int, ...] | None = None
) -> tuple[Array, dict[str, Array]]:
    """The ids and the fields of the `Rows` called ``name``."""
    rows = getattr(body, name)
    if rows.HasField("packed"):
        rows = collection_pb2.Rows.FromString(reply.tensors.pop(f"{name}.packed").tobytes())
    ids = (
        np.array(rows.ids.ints[:], np.int64)
        if _TYPES.get(rows.ids.type) == "int"
        else _column(rows.ids)
    )
    shape = ids.shape if shape is None else shape
    return ids.reshape(shape), {each.name: _column(each).reshape(shape) for each in rows.fields}


def _column(message: collection_pb2.Column) -> Array:
    word, nulls = _TYPES.get(message.type), np.array(message.nulls[:], bool)
    if word in _MASKED:
        name, dtype = _MASKED[word]
        values = np.array(getattr(message, name)[:], dtype)
        return np.ma.MaskedArray(values, nulls if len(nulls) else np.zeros(len(values), bool))
    items: list[Any] = message.strings[:]
    if word == "string_list":
        ends = np.cumsum(message.ints[:], dtype=np.int64).tolist()
        items = [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    elif word == "null":
        items = [None] * len(nulls)
    elif word != "string":
        raise FailedPreconditionError(
            f"the field {message.name!r} has the type {message.type}, which this client does not "
            "know; upgrade the package tensorwire"
        )
    objects: Array = np.fromiter(items, object, len(items))
    objects[np.flatnonzero(nulls)] = None
    return objects
