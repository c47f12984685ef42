"""Checks a method's fields against its request in the protos, and makes a `Call` of them.

This comes before either transport, so both get the same call and give the same errors.
"""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from tensorwire import arguments
from tensorwire.arguments import MAX_RANK, WIRE_DTYPES, Device, Fields, OnDevice
from tensorwire.call import Arguments, Call, Input, Step, Stored
from tensorwire.casting import check_addressable
from tensorwire.errors import InvalidArgumentError, Reason
from tensorwire.names import is_unicode
from tensorwire.results import Array, StoredTensor

# `make generate` writes it from the protos' descriptors, so that this needs no protobuf.
RPCS = json.loads(resources.files("tensorwire.v1").joinpath("signatures.json").read_bytes())

_INT64_MAX = 2**63 - 1
# Booleans are left out, since NumPy lets one hold any byte.
_READY_DTYPES = WIRE_DTYPES - {np.dtype(bool)}
# On the wire None is "unset", which gives an option its default. These fields have none, or one
# that a caller who passes None does not mean. A pair names the op, where others allow None.
_NEVER_NONE = {
    *("name", "k", "radius", "num_classes", "how", "field", "text"),
    *(("cast", "dtype"), ("take", "axis"), ("topk", "axis")),
}
# More than any one request has.
_INPUTS = [Input(number) for number in range(32)]


class _MisfitError(Exception):
    """A scalar is not what its field takes. The argument says what that is."""


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _integer(value: Any) -> int:
    try:
        if not isinstance(value := _plain(value), bool):
            return operator.index(value)
    except TypeError:
        pass
    raise _MisfitError("a 64-bit integer")


def _int64(value: Any) -> int:
    number = value if type(value) is int else _integer(value)
    if not -_INT64_MAX - 1 <= number <= _INT64_MAX:
        raise _MisfitError("a 64-bit integer")
    return number


def _k(value: Any) -> int:
    """Any k works, and no corpus has more rows."""
    if type(value) is int and 0 <= value <= _INT64_MAX:
        return value
    return _int64(min(_integer(value), _INT64_MAX))


def _double(value: Any) -> float:
    """Adding 0.0 turns -0.0 into it, as the two would share a plan and give other bits."""
    try:
        if type(value) is float or not isinstance(value := _plain(value), bool | str | bytes):
            return float(value) + 0.0
    except (TypeError, ValueError, OverflowError):
        pass
    raise _MisfitError("a number")


def _bool(value: Any) -> bool:
    if type(value) is not bool and _plain(value) not in (False, True):
        raise _MisfitError("True or False")
    return bool(value)


def _string(value: Any) -> str:
    if not (isinstance(value, str) and (value.isascii() or is_unicode(value))):
        raise _MisfitError("text")
    return value if type(value) is str else str.__str__(value)


def _word(words: Sequence[str], value: Any) -> str:
    if not isinstance(value, str) or value not in words:
        raise _MisfitError(f"one of {', '.join(words)}")
    return value if type(value) is str else str.__str__(value)


def _int64_list(value: Any) -> tuple[int, ...]:
    try:
        if isinstance(value, set | frozenset | dict | str | bytes):
            raise TypeError
        numbers = tuple(map(_int64, _plain(value)))
    except (TypeError, _MisfitError):
        raise _MisfitError("a list of integers") from None
    if not numbers:  # On the wire it would mean "unset".
        raise _MisfitError("a list of at least one integer, or None")
    return numbers


_SCALARS: dict[str, Callable[[Any], Any]] = {
    "int64": _int64,
    "double": _double,
    "bool": _bool,
    "string": _string,
    "int64 list": _int64_list,
    "string list": tuple,  # The names of fields, which a collection has checked.
    "pair list": tuple,  # Their names and types, likewise.
}


class _Signature(NamedTuple):
    """One message of a request."""

    tensors: frozenset[str]
    scalars: dict[str, Callable[[Any], Any]]
    messages: dict[str, "_Signature"]
    never_none: frozenset[str]
    # The fields that the wire cannot leave unset, with the value that they then have.
    zeros: dict[str, Any]


def _compile(op: str, message: Fields) -> _Signature:
    kinds = message["takes"]
    scalars: dict[str, Callable[[Any], Any]] = {}
    messages = {}
    for name, kind in kinds.items():
        if isinstance(kind, dict):
            messages[name] = _compile(op, kind)
        elif isinstance(kind, list):
            scalars[name] = functools.partial(_word, kind)
        elif kind in _SCALARS:
            scalars[name] = _k if name == "k" else _SCALARS[kind]
    tensors = frozenset(name for name in kinds if kinds[name] == "tensor")
    never_none = frozenset(name for name in kinds if _NEVER_NONE & {name, (op, name)})
    return _Signature(tensors, scalars, messages, never_none, message["zeros"])


_SIGNATURES = {op: _compile(op, rpc) for op, rpc in RPCS.items()}


def call_of(op: str, fields: Fields, device: Device | None = None) -> Call:
    """The call of a lone step. An array on ``device`` stays there."""
    inputs: list[Any] = []
    step = op, _arguments(op, _SIGNATURES[op], fields, inputs, (), device)
    return Call(op, (tuple.__new__(Step, step),), inputs)  # `Step(...)` is one more Python call.


def step_of(
    label: str, op: str, fields: Fields, inputs: list[Any], stand_in: type, device: Device | None
) -> Step:
    """A step of a pipeline. A tensor that is a ``stand_in`` goes among ``inputs`` as it is."""
    return Step(op, _arguments(label, _SIGNATURES[op], fields, inputs, stand_in, device))


def _arguments(
    label: str,
    signature: _Signature,
    fields: Fields,
    inputs: list[Any],
    stand_in: Any,
    device: Device | None,
) -> Arguments:
    """Adds the fields that are data to ``inputs``. Every call comes through here, so it is flat."""
    tensors, scalars, messages, never_none, zeros = signature
    checked, converted = zeros.copy(), {}
    for name, value in fields.items():
        if value is None:
            if name in never_none:
                raise InvalidArgumentError(f"{label}: {name} must have a value, got None")
            continue
        if name in tensors:
            if type(value) is np.ndarray:
                if value.dtype not in _READY_DTYPES or not value.size or value.ndim > MAX_RANK:
                    value = _array(label, name, value)
            elif isinstance(value, (str, StoredTensor)):
                value = _stored(label, name, value)
            elif device and arguments.device_of(value) == device:
                value = OnDevice(value)
            elif not isinstance(value, stand_in):
                converted[name], value = value, _array(label, name, value)
        elif name in scalars:
            try:
                checked[name] = scalars[name](value)
            except _MisfitError as rule:
                raise _refusal(label, name, rule, value) from None
            continue
        elif name in messages:
            checked[name] = _arguments(label, messages[name], value, inputs, stand_in, device)
            continue
        checked[name] = _INPUTS[len(inputs)]
        inputs.append(value)
    if len(converted) > 1:
        arguments.check_column_order(label, converted)
    return Arguments(checked.items())


def _stored(label: str, name: str, given: str | StoredTensor) -> Stored:
    try:
        return Stored(_string(given if isinstance(given, str) else given.name))
    except _MisfitError:
        raise _refusal(label, name, "a name in valid Unicode", given) from None


def _array(label: str, name: str, given: Any) -> Array:
    """`as_array`, held to what a server would take."""
    is_ready = type(given) is np.ndarray and given.dtype in WIRE_DTYPES
    array: Array = given if is_ready else arguments.as_array(label, name, given)
    if array.ndim > MAX_RANK:
        raise InvalidArgumentError(
            f"{label}: {name} may have at most {MAX_RANK} axes, got {array.ndim}",
            Reason.MALFORMED_REQUEST,
        )
    if not array.size:
        check_addressable(f"{label}: {name}", array.shape)
    elif array.dtype == np.bool_ and array.view(np.uint8).max() > 1:
        return np.asarray(array.view(np.uint8) != 0)
    return array


def _refusal(label: str, name: str, rule: object, value: Any) -> InvalidArgumentError:
    return InvalidArgumentError(f"{label}: {name} must be {rule}, got {_plain(value)!r:.200}")
