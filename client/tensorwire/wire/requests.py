"""Builds a request from a method's fields, as one message or as a stream."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tensorwire.arguments import Fields
from tensorwire.call import Stored
from tensorwire.errors import InvalidArgumentError
from tensorwire.results import Array
from tensorwire.v1.tensor_pb2 import Operand, Tensor
from tensorwire.wire import chunks, tensors
from tensorwire.wire.schema import enum_numbers

# Called with the bytes moved so far, and the bytes in all.
Progress: TypeAlias = Callable[[int, int], object]

_INT64_MAX = 2**63 - 1
_STORED = Operand.DESCRIPTOR.fields_by_name["stored"]
_KINDS = {
    FieldDescriptor.TYPE_BOOL: "True or False",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_INT64: "a 64-bit integer",
    FieldDescriptor.TYPE_STRING: "text",
}
_LISTS = {
    FieldDescriptor.TYPE_INT64: "a list of integers",
    FieldDescriptor.TYPE_STRING: "a list of names",
}


def tensor_bytes(fields: Fields) -> int:
    """The bytes of all arrays and ready messages in ``fields``."""
    total = 0
    for value in fields.values():
        if isinstance(value, np.ndarray):
            total += value.nbytes
        elif isinstance(value, Message):
            total += value.ByteSize()
        elif isinstance(value, dict):
            total += tensor_bytes(value)
        elif isinstance(value, list):
            total += sum(item.nbytes for item in value if isinstance(item, np.ndarray))
    return total


def identity(array: Array) -> Hashable:
    """Equal for views of the same elements, which need to be sent only once."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def check_progress(op: str, progress: object) -> None:
    if progress is not None and not callable(progress):
        raise InvalidArgumentError(
            f"{op}: progress must be a function of (done, total), got {progress!r:.200}"
        )


class Request:
    """A serialised request. With ``stream_large``, its arrays follow as chunks if they are large.

    It is built whole before anything is sent, since gRPC hides errors raised while streaming.
    """

    def __init__(
        self,
        op: str,
        kind: type[Message],
        fields: Fields,
        *,
        stream_large: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.op = op
        check_progress(op, progress)
        self._progress = progress
        self._total = tensor_bytes(fields)
        self._streamed = stream_large and self._total > tensors.INLINE_BYTES
        self.arrays: list[Array] = []
        self._stream_ids: dict[Hashable, int] = {}
        message = kind()
        self._fill(message, fields)
        if self._streamed:
            self._total = sum(array.nbytes for array in self.arrays)
        self.header = message.SerializeToString()

    def begin(self) -> None:
        """Reports the bytes that go with the header. Call it before sending that."""
        self._report(sum(array.nbytes for array in self.arrays))

    def chunks(self) -> Iterator[bytes]:
        """The messages after the header."""
        unsent = sum(array.nbytes for array in self.arrays)
        for stream_id, array in enumerate(self.arrays, 1):
            for message, size in chunks.encode(stream_id, array):
                unsent -= size
                self._report(unsent)
                yield message

    def _report(self, unsent: int) -> None:
        """Bytes are reported before they go, so a callback that raises leaves the request short."""
        if self._progress is not None:
            self._progress(self._total - unsent, self._total)

    def _fill(self, message: Message, fields: Fields) -> None:
        for name, value in fields.items():
            field = message.DESCRIPTOR.fields_by_name[name]
            if field.message_type is None:
                self._set_scalar(message, field, value)
            elif isinstance(value, Stored):
                self._set_scalar(getattr(message, name), _STORED, value.name)
            elif isinstance(value, Message):
                getattr(message, name).CopyFrom(value)
            elif isinstance(value, dict):
                getattr(message, name).SetInParent()
                self._fill(getattr(message, name), value)
            elif isinstance(value, list):
                for item in value:
                    self._fill_item(getattr(message, name).add(), item)
            elif field.message_type is Tensor.DESCRIPTOR:
                self._set_tensor(getattr(message, name), value)
            else:
                self._set_tensor(getattr(message, name).tensor, value)

    def _fill_item(self, message: Any, item: Array | Fields | bytes) -> None:
        """An entry of a list: a tensor, a message's fields, or a message that is serialised."""
        if isinstance(item, np.ndarray):
            self._set_tensor(message, item)
        elif isinstance(item, bytes):
            message.MergeFromString(item)
        else:
            self._fill(message, item)

    def _set_tensor(self, tensor: Tensor, array: Array) -> None:
        if self._streamed:
            if identity(array) not in self._stream_ids:
                self.arrays.append(array)
                self._stream_ids[identity(array)] = len(self.arrays)
            tensors.describe(tensor, array)
            tensor.stream_id = self._stream_ids[identity(array)]
        else:
            tensors.write_data(tensor, array)

    def _set_scalar(self, message: Message, field: Any, value: Any) -> None:
        name = field.name
        if field.enum_type is not None:
            numbers = enum_numbers(field.enum_type)
            if not isinstance(value, str) or value not in numbers:
                raise self._refusal(name, f"one of {', '.join(numbers)}", value)
            value = numbers[value]
        elif isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if name == "k" and isinstance(value, int):  # Any k works, and no corpus has more rows.
            value = min(value, _INT64_MAX)
        repeated = getattr(getattr(message, name), "extend", None)
        if repeated and value in ((), []):  # On the wire it would mean "unset".
            raise self._refusal(name, "a list of at least one integer, or None", value)
        try:
            if _misread(field, value):
                raise TypeError
            repeated(value) if repeated else setattr(message, name, value)
        except (TypeError, ValueError, OverflowError):
            kind = _LISTS[field.type] if repeated else _KINDS[field.type]
            raise self._refusal(name, kind, value) from None

    def _refusal(self, name: str, rule: str, value: Any) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.op}: {name} must be {rule}, got {value!r:.200}")


def _misread(field: Any, value: Any) -> bool:
    """Protobuf takes True for 1, 2 for True, and a set or a dict for a list in some order."""
    if field.type == FieldDescriptor.TYPE_BOOL:
        return value not in (False, True)
    return isinstance(value, bool | set | frozenset | dict)
