"""Sizes a message and then parses it, and refuses what this server does not know."""

import functools
import re
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tensorwire.errors import InvalidArgumentError, Reason, ResourceExhaustedError
from tensorwire.wire.tensors import malformed

# Two bytes on the wire can be a hundred once parsed. Up to here that is too little to look for.
_SMALL_BYTES = 64 << 10
# A request is parsed before it has any of the budget, and may then take this much and a few
# copies. That is enough for the 1 MiB of rows that a client sends inline, however short they are.
_FREE_BYTES, _FREE_COPIES = 32 << 20, 4
# Twice what the largest pipeline has.
_MAX_MESSAGES = 1 << 15
_MESSAGE_BYTES = 256
# Protobuf doubles a list that it has outgrown, and keeps the old one.
_GROWTH = 3
# Short entries of a list are passed over by a regular expression, this many at a time.
_RUN = 1 << 12
# So any other step of the walk is one of a few fields of a message, or gets past 128 bytes.
_FREE_STEPS, _BYTES_PER_STEP = 4 * _MAX_MESSAGES, 64

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_SHORT_VALUES = {
    _VARINT: rb"[\x80-\xff]{0,9}[\x00-\x7f]",
    _FIXED_64: rb".{8}",
    _DELIMITED: rb"(?=[\x00-\x7f])(?:%s)" % b"|".join(rb"\x%02x.{%d}" % (n, n) for n in range(128)),
    _FIXED_32: rb".{4}",
}
# Each type's wire type, and its bytes in a parsed list. The others are varints of at most 8.
_TYPES = {
    FieldDescriptor.TYPE_BOOL: (_VARINT, 1),
    FieldDescriptor.TYPE_DOUBLE: (_FIXED_64, 8),
    FieldDescriptor.TYPE_FIXED64: (_FIXED_64, 8),
    FieldDescriptor.TYPE_SFIXED64: (_FIXED_64, 8),
    FieldDescriptor.TYPE_FLOAT: (_FIXED_32, 4),
    FieldDescriptor.TYPE_FIXED32: (_FIXED_32, 4),
    FieldDescriptor.TYPE_SFIXED32: (_FIXED_32, 4),
    FieldDescriptor.TYPE_STRING: (_DELIMITED, 16),
    FieldDescriptor.TYPE_BYTES: (_DELIMITED, 16),
    FieldDescriptor.TYPE_MESSAGE: (_DELIMITED, 8),
}


def parse(kind: type[Message], data: bytes, is_reserved: bool = False) -> Any:
    """Unless its `parsed_bytes` are reserved, it refuses a message that would swell."""
    if len(data) > _SMALL_BYTES and not is_reserved:
        size, limit = parsed_bytes(kind, data), _FREE_BYTES + _FREE_COPIES * len(data)
        if size > limit:
            raise ResourceExhaustedError(
                f"the request's lists would take {size:,} bytes once parsed, and may take "
                f"{limit:,}; send fewer entries, or rows as packed",
                Reason.REQUEST_TOO_LARGE,
            )
    try:
        message = kind.FromString(data)
    except DecodeError:
        raise _invalid(kind) from None
    refuse_unknown_fields(message)
    return message


def refuse_unknown_fields(message: Message) -> None:
    """An old server must never ignore a new option."""
    if unknown := UnknownFieldSet(message):
        raise _unknown(unknown[0].field_number, message.DESCRIPTOR)


def parsed_bytes(kind: type[Message], data: bytes) -> int:
    """About the most that protobuf would build. It builds nothing, and gives up early on junk."""
    size, messages = len(data), 0
    steps = _FREE_STEPS + len(data) // _BYTES_PER_STEP
    unread: list[tuple[Any, int, int]] = [(kind.DESCRIPTOR, 0, len(data))]
    try:
        while unread:
            descriptor, at, end = unread.pop()
            fields = _fields_by_tag(descriptor)
            while at < end:
                if (steps := steps - 1) < 0 or messages > _MAX_MESSAGES:
                    raise malformed(
                        f"a {kind.DESCRIPTOR.name} may hold {_MAX_MESSAGES:,} messages with a few "
                        "fields each, got more"
                    )
                tag, start = _varint(data, at)
                if (field := fields.get(tag)) is None:
                    raise _unknown(tag >> 3, descriptor) if tag >> 3 else _invalid(kind)
                if field.run and (run := field.run.match(data, at, end)):
                    size += field.entry_bytes * min(data.count(tag, at, run.end()), _RUN)
                    at = run.end()
                    continue
                if field.is_text and (longer := _longer_strings(data, at, end, tag))[0]:
                    size, at = size + field.entry_bytes * longer[0], longer[1]
                    continue
                start, at = _value(data, start, tag & 7)
                size += field.entry_bytes + field.packed_growth * (at - start)
                if field.message:
                    messages += 1
                    unread.append((field.message, start, at))
            if at > end:
                raise _invalid(kind)
    except IndexError:
        raise _invalid(kind) from None
    return size


class _Field(NamedTuple):
    # What parsing adds for each time that its tag comes, and for each byte of a packed list.
    entry_bytes: int
    packed_growth: int = 0
    message: Any = None
    run: re.Pattern[bytes] | None = None
    is_text: bool = False


@functools.cache
def _fields_by_tag(descriptor: Any) -> dict[int, _Field]:
    fields = {}
    for field in descriptor.fields:
        wire_type, item_bytes = _TYPES.get(field.type, (_VARINT, 8))
        tag = field.number << 3 | wire_type
        if field.message_type:
            fields[tag] = _Field(_MESSAGE_BYTES, message=field.message_type)
        elif field.default_value != []:  # It is no list.
            fields[tag] = _Field(0)
        else:
            pattern = rb"(?:\x%02x(?:%s)){1,%d}" % (tag, _SHORT_VALUES[wire_type], _RUN)
            run = re.compile(pattern, re.DOTALL) if tag < 0x80 else None
            packed = _Field(0, _GROWTH * item_bytes if wire_type == _VARINT else 0)
            fields[field.number << 3 | _DELIMITED] = packed
            fields[tag] = _Field(_GROWTH * item_bytes, run=run, is_text=wire_type == _DELIMITED)
    return fields


def _longer_strings(data: bytes, at: int, end: int, tag: int) -> tuple[int, int]:
    """Passes over those of 128 bytes to 16 KiB, as documents are. Gives their count, and end."""
    count = 0
    while at < end and data[at] == tag and data[at + 1] >= 0x80 > data[at + 2] > 0:
        at += 3 + data[at + 1] - 0x80 + (data[at + 2] << 7)
        count += 1
    return count, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for shift in range(0, 64, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise IndexError


def _value(data: bytes, at: int, wire_type: int) -> tuple[int, int]:
    """Where its bytes start and end."""
    if wire_type in (_FIXED_64, _FIXED_32):
        return at, at + (8 if wire_type == _FIXED_64 else 4)
    length, after = _varint(data, at)
    return (after, after + length) if wire_type == _DELIMITED else (at, after)


def _invalid(kind: type[Message]) -> InvalidArgumentError:
    return malformed(f"the message must be a valid {kind.DESCRIPTOR.name}")


def _unknown(number: int, descriptor: Any) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"this server knows no field {number} of {descriptor.name}; it may be older than the "
        "client",
        Reason.UNKNOWN_FIELD,
    )
