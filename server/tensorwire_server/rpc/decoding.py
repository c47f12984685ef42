"""Reads any request into plain fields, by its descriptor, and refuses what it does not know."""

import functools
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorwire.errors import InvalidArgumentError, Reason
from tensorwire.v1 import tensor_pb2
from tensorwire.wire import tensors
from tensorwire.wire.schema import enum_words
from tensorwire.wire.tensors import malformed
from tensorwire_server.core.operand import Operand
from tensorwire_server.engine.exchange import Output, Step


def parse(kind: type[Message], data: bytes) -> Any:
    try:
        message = kind.FromString(data)
    except DecodeError:
        raise malformed(f"the message must be a valid {kind.DESCRIPTOR.name}") from None
    refuse_unknown_fields(message)
    return message


def refuse_unknown_fields(message: Message) -> None:
    """An old server must never ignore a new option."""
    if unknown := UnknownFieldSet(message):
        raise InvalidArgumentError(
            f"this server knows no field {unknown[0].field_number} of {message.DESCRIPTOR.name}; "
            "it may be older than the client",
            Reason.UNKNOWN_FIELD,
        )


@functools.cache
def _zero_defaults(descriptor: Any) -> dict[str, Any]:
    """Protobuf leaves out a plain number that is 0, yet ``radius=0`` is as good as any other."""
    plain = [field for field in descriptor.fields if not (field.has_presence or field.enum_type)]
    return {f.name: f.default_value for f in plain if isinstance(f.default_value, int | float)}


class Decoded:
    """A request as steps with plain fields, and the operands that come with it."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.wanted: set[Output] = set()
        self.sent: list[Operand] = []
        # Those of `sent` whose bytes are still to come, by stream id.
        self.streamed: dict[int, Operand] = {}
        self.reply_as_values = False

    def decode(self, op: str, request: Message) -> None:
        self.reply_as_values = getattr(request, "reply_as_values", False)
        self.wanted = {Output(0, "")}
        self._step(op, request)

    def _step(self, op: str, request: Message) -> None:
        self.steps.append(step := Step(op))
        step.fields = self._message(request)
        step.fields.pop("reply_as_values", None)

    def _message(self, message: Message) -> dict[str, Any]:
        refuse_unknown_fields(message)
        fields = dict(_zero_defaults(message.DESCRIPTOR))
        for field, value in message.ListFields():
            fields[field.name] = self._value(field, value)
        return fields

    def _value(self, field: Any, value: Any) -> Any:
        if isinstance(value, tensor_pb2.Operand):
            self.steps[-1].operands.append(operand := self._operand(field.name, value))
            return operand
        if isinstance(value, Message):
            return self._message(value)
        if field.enum_type is not None:
            if value not in enum_words(field.enum_type):
                raise malformed(f"{field.name} must be a known {field.enum_type.name}, got {value}")
            return enum_words(field.enum_type)[value]
        return value if isinstance(value, str | int | float) else tuple(value)

    def _operand(self, name: str, message: tensor_pb2.Operand) -> Operand:
        refuse_unknown_fields(message)
        if message.HasField("stored"):
            # The engine looks up its shape and type.
            return Operand((), np.dtype(np.void), stored=message.stored)
        if not message.HasField("tensor"):
            raise malformed(f"{name} must have a tensor or the name of a stored one, got neither")
        tensor = message.tensor
        refuse_unknown_fields(tensor)
        operand = Operand(*tensors.read_spec(name, tensor), weak=tensor.weak)
        if not tensor.stream_id:
            operand.hold(tensors.read_inline(name, tensor, operand.shape, operand.dtype))
        elif tensor.data or tensor.values:
            raise malformed(f"{name} must have elements or a stream_id, got both")
        elif self.streamed.setdefault(tensor.stream_id, operand) is not operand:
            raise malformed(f"{name} must have a stream_id of its own, got {tensor.stream_id}")
        self.sent.append(operand)
        return operand
