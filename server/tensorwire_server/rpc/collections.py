"""The messages of collections: rows and filters coming in, and answers going out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tensorwire.collection import limits
from tensorwire.collection.boosts import Boost, Boosts, checked_boosts
from tensorwire.collection.plain import DECLARABLE, Condition, Filter, FilterReader
from tensorwire.errors import InvalidArgumentError, ResourceExhaustedError
from tensorwire.results import CollectionInfo
from tensorwire.v1 import collection_pb2, compute_pb2
from tensorwire.wire import columns, tensors
from tensorwire.wire.columns import write_rows as write_rows
from tensorwire.wire.schema import enum_numbers, enum_words
from tensorwire.wire.tensors import malformed
from tensorwire_server.collection.sent import COPIES
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.rpc.parsing import parse, parsed_bytes, refuse_unknown_fields

_OPERATORS = enum_words(collection_pb2.FilterOperator.DESCRIPTOR)
_LISTS = ("nulls", "bools", "ints", "floats", "strings", "items")
_TYPES = enum_numbers(collection_pb2.FieldType.DESCRIPTOR)
_WORDS = enum_words(collection_pb2.FieldType.DESCRIPTOR)
_METRICS = enum_numbers(compute_pb2.Metric.DESCRIPTOR)
# Beside the parsed rows: the tensor, its bytes, and Arrow's arrays, which take up to two.
_OTHER_COPIES = 4


@dataclass(frozen=True)
class _UnreadRows:
    """They are read only once the call has its memory and its thread."""

    nbytes: int
    read: Callable[[], tuple[pa.Array | None, dict[str, pa.Array]]]


class PackedRows:
    """Rows whose bytes are a tensor, which may be yet to come."""

    def __init__(self, name: str, message: collection_pb2.Rows, packed: Spec | Array) -> None:
        refuse_unknown_fields(message)
        has_columns = message.HasField("ids") or message.fields
        if has_columns or packed.ndim != 1 or packed.dtype != np.uint8:
            raise malformed(f"{name} must have columns, or else be packed as a list of uint8")
        if packed.nbytes > limits.MAX_ROWS_BYTES:
            raise ResourceExhaustedError(
                f"{name} may take {limits.MAX_ROWS_BYTES:,} bytes, got {packed.nbytes:,}"
            )
        self._name, self.nbytes = name, packed.nbytes
        self._data = b""
        if isinstance(packed, np.ndarray):
            self.arrived(packed)

    def arrived(self, packed: Array) -> None:
        """The call is planned again after this, and reserves `COPIES` times ``nbytes``."""
        self._data = data = packed.tobytes()
        need = parsed_bytes(collection_pb2.Rows, data) + _OTHER_COPIES * len(data)
        self.nbytes = max(len(data), need // COPIES)

    def read(self) -> tuple[pa.Array | None, dict[str, pa.Array]]:
        return _read(self._name, parse(collection_pb2.Rows, self._data, is_reserved=True))


def column(label: str, message: collection_pb2.Column) -> pa.Array:
    refuse_unknown_fields(message)
    return columns.read_column(label, message)


def rows(name: str, message: collection_pb2.Rows) -> _UnreadRows:
    refuse_unknown_fields(message)
    return _UnreadRows(message.ByteSize(), lambda: _read(name, message))


def _read(name: str, message: collection_pb2.Rows) -> tuple[pa.Array | None, dict[str, pa.Array]]:
    if message.HasField("packed"):
        raise malformed(f"{name} must be packed only once")
    limits.check_field_count(len(message.fields))
    fields = {}
    for each in message.fields:
        if each.name in fields:
            raise InvalidArgumentError(f"field {each.name!r:.150} must come once, got it twice")
        fields[each.name] = column(f"field {each.name!r:.150}", each)
    return column("ids", message.ids) if message.HasField("ids") else None, fields


def declarations(fields: Sequence[collection_pb2.Field]) -> tuple[tuple[str, str], ...]:
    """Pairs of a name and a type's word."""
    limits.check_field_count(len(fields))
    words: dict[str, str] = {}
    for field in fields:
        refuse_unknown_fields(field)
        label = f"field {field.name!r:.150}"
        if _WORDS.get(field.type) not in DECLARABLE:
            raise malformed(f"{label} must have a known FieldType but NULL, got {field.type}")
        if field.name in words:
            raise InvalidArgumentError(f"{label} must come once, got it twice")
        words[field.name] = _WORDS[field.type]
    return tuple(words.items())


def where(message: collection_pb2.Filter) -> Filter:
    reader = FilterReader("where")

    def condition(node: collection_pb2.Filter, depth: int) -> Condition:
        refuse_unknown_fields(node)
        listed = node.values
        reader.count(depth, max([len(getattr(listed, name)) for name in _LISTS]))
        if (operator := _OPERATORS.get(node.operator)) is None:
            raise malformed(f"where must have a known FilterOperator, got {node.operator}")
        if operator not in ("and", "or", "not"):
            if node.filters or not node.HasField("values"):
                raise malformed(f"where: ${operator} must have values, and no filters")
            refuse_unknown_fields(listed)
            values = columns.read_values(f"where: ${operator} of {node.field!r:.150}", listed)
            return reader.test(operator, node.field, values)
        if node.field or node.HasField("values") or (operator == "not" and len(node.filters) != 1):
            raise malformed(f"where: ${operator} must have filters alone, and $not just one")
        return Condition(operator, tuple(condition(each, depth + 1) for each in node.filters))

    return reader.finish(condition(message, 1))


def boosts(messages: Sequence[collection_pb2.Boost]) -> Boosts:
    def boost(message: collection_pb2.Boost) -> Boost:
        refuse_unknown_fields(message)
        parts = {field.name: value for field, value in message.ListFields()}
        if "where" in parts:
            parts["where"] = where(message.where)
        if "near" in parts:
            refuse_unknown_fields(message.near)
            parts["near"] = columns.read_values("boost: near", message.near)
        parts["match"] = tuple(message.match) or None
        return Boost(**parts)

    return checked_boosts("boost", len(messages), map(boost, messages))


def describe(message: Any, info: CollectionInfo) -> None:
    message.name, message.dim, message.metric = info.name, info.dim, _METRICS[info.metric]
    message.dtype, message.persistent = tensors.DATA_TYPES[info.dtype], info.persistent
    message.count, message.id_type = info.count, _TYPES[info.id_type or "null"]
    message.commit = info.commit
    if info.p is not None:
        message.p = info.p
    for name, word in info.fields.items():
        message.fields.add(name=name, type=_TYPES[word])


def pages(listed: list[CollectionInfo]) -> Iterator[collection_pb2.ListCollectionsResponse]:
    for info in listed:
        describe((page := collection_pb2.ListCollectionsResponse()).info, info)
        yield page


def packed(table: Mapping[str, pa.Array]) -> Array:
    write_rows(message := collection_pb2.Rows(), table)
    return np.frombuffer(message.SerializeToString(), np.uint8)
