"""Parses a message, and refuses what this server does not know."""

from typing import Any

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorwire.errors import InvalidArgumentError, Reason
from tensorwire.wire.tensors import malformed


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
