"""The parts of a collection's requests. Arrow is imported only by those that need it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorwire.collection.limits import MAX_ROWS_BYTES
from tensorwire.errors import InvalidArgumentError, ResourceExhaustedError
from tensorwire.names import is_unicode
from tensorwire.v1 import collection_pb2, tensor_pb2
from tensorwire.wire.schema import enum_words
from tensorwire.wire.tensors import DATA_TYPES, INLINE_BYTES


def rows(op: str, ids: Any, fields: Mapping[str, Any] | None = None) -> Any:
    """A `Rows` message. A large one is packed, so that it can be streamed."""
    from tensorwire.collection.columns import table
    from tensorwire.wire.columns import write_rows

    columns, message = table(op, ids, fields), collection_pb2.Rows()
    if (nbytes := sum(each.nbytes for each in columns.values())) > MAX_ROWS_BYTES:
        raise ResourceExhaustedError(
            f"{op}: ids and fields may take {MAX_ROWS_BYTES:,} bytes in one call, "
            f"got {nbytes:,}; send them in batches"
        )
    write_rows(message, columns)
    if message.ByteSize() <= INLINE_BYTES:
        return message
    return {"packed": np.frombuffer(message.SerializeToString(), np.uint8)}


def choice(op: str, where: Mapping[str, Any] | None, ids: Any = None) -> dict[str, Any]:
    """Which rows a call is about."""
    chosen = {}
    if ids is not None:
        chosen["ids"] = rows(op, list(ids) if isinstance(ids, set | frozenset) else ids)
    if where is not None:
        from tensorwire.collection.where import Where

        chosen["where"] = Where(op, where).message
    return chosen


def wanted(op: str, fields: Sequence[str] | None) -> dict[str, Any]:
    if fields is None:
        return {"all_fields": True}
    names = tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"{op}: fields must be a list of names, got {fields!r:.100}")
    for name in names:
        if not is_unicode(name):
            raise InvalidArgumentError(f"{op}: fields must be valid Unicode, got {name!r:.100}")
    return {"fields": names} if names else {}


def after(op: str, last_id: str | int | None) -> collection_pb2.Column | None:
    if last_id is None:
        return None
    from tensorwire.collection.columns import column
    from tensorwire.wire.columns import write_column

    message = collection_pb2.Column()
    write_column(message, column(f"{op}: after", [last_id], lambda row: "as the id"))
    return message


def dtype_word(op: str, dtype: DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    try:
        return enum_words(tensor_pb2.DataType.DESCRIPTOR)[DATA_TYPES[np.dtype(dtype)]]
    except (KeyError, TypeError):
        raise InvalidArgumentError(
            f"{op}: dtype must be a type of real numbers, got {dtype!r:.100}"
        ) from None
