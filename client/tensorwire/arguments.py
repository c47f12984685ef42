"""Turns what users pass into plain fields: arrays, names of stored tensors, and scalars."""

import numbers
import os
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tensorwire import list_columns
from tensorwire.errors import InvalidArgumentError
from tensorwire.results import Array, StoredTensor

WIRE_TYPES = (
    "bool",
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
MAX_RANK = 32
# On the wire None is "unset", which gives an option its default. These fields have none, or one
# that a caller who passes None does not mean. A pair names the op, where others allow None.
_NEVER_NONE = {
    *("name", "k", "radius", "num_classes", "how"),
    *(("cast", "dtype"), ("take", "axis"), ("topk", "axis")),
}


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


TensorLike: TypeAlias = ArrayLike | SupportsDLPack | str | StoredTensor
Fields: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Input:
    """Marks a field as a tensor argument, as the user gave it."""

    value: TensorLike | None


@dataclass(frozen=True)
class Stored:
    """A tensor argument that the server already holds."""

    name: str


class Number(np.ndarray[Any, Any]):
    """A Python number as a tensor. It is weak: it does not widen the tensor that it meets."""


def weak_if_number(value: TensorLike) -> TensorLike:
    """NumPy's scalars have a type of their own, although ``np.float64`` is also a ``float``."""
    plain = isinstance(value, int | float) and not isinstance(value, np.generic)
    return np.asarray(value).view(Number) if plain else value


def stored_name(name: str | StoredTensor) -> str:
    return name.name if isinstance(name, StoredTensor) else name


def resolve(op: str, fields: Fields, label: str | None = None) -> dict[str, Any]:
    """Replaces each `Input`, at any depth, by an array or a `Stored`, and drops what is None.

    An error begins with ``label``, or without one with ``op``.
    """
    label = label or op
    resolved = {}
    for name, value in fields.items():
        if isinstance(value, Input):
            value = _tensor(label, name, value.value)
        elif isinstance(value, dict):
            value = resolve(op, value, label)
        if value is not None:
            resolved[name] = value
        elif name in _NEVER_NONE or (op, name) in _NEVER_NONE:
            raise InvalidArgumentError(f"{label}: {name} must have a value, got None")
    return resolved


def _tensor(op: str, name: str, value: TensorLike | None) -> Array | Stored | None:
    if isinstance(value, StoredTensor):
        return Stored(value.name)
    if isinstance(value, str):
        return Stored(value)
    return None if value is None else as_array(op, name, value)


def as_array(op: str, name: str, value: Any) -> Array:
    """Views ``value`` as an array of a wire type. Strides and byte order stay as they are."""
    if np.ma.is_masked(value):
        raise InvalidArgumentError(f"{op}: {name} has masked entries; fill or drop them first")
    try:
        array = _read(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidArgumentError(f"{op}: {name} cannot be read as a tensor: {error}") from error
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind not in "biuf" or size > 8:
        raise InvalidArgumentError(
            f"{op}: {name} must hold booleans, integers or floats of up to 64 bits, "
            f"got {_contents(value, array)}"
        )
    return array


def _contents(value: Any, array: Array) -> str:
    """Names what NumPy could only wrap as objects, with the remedy where there is a usual one."""
    if array.dtype != object:
        return str(array.dtype)
    value = value.item() if isinstance(value, Number) else value
    kind = type(value).__name__
    if isinstance(value, os.PathLike):
        return f"the path {os.fspath(value)!r:.200}; read the file first, as with numpy.load"
    if hasattr(value, "toarray"):
        return f"a sparse {kind}; make it dense with its toarray()"
    if isinstance(value, Set):
        return f"a {kind}, which has no order; pass sorted(...) of it"
    if array.ndim == 0:
        return f"the {kind} {value!r:.200}"
    for item in array.flat:
        if not isinstance(item, numbers.Real | np.bool_) or np.asarray(item).dtype == object:
            return f"objects, such as {item!r:.200}"
    return "numbers held as objects; convert them with astype()"


def _read(value: Any) -> Array:
    if isinstance(value, Number):
        return value
    if hasattr(value, "detach"):  # PyTorch exports neither bfloat16 nor a tensor in a graph.
        value = value.detach()
        if str(value.dtype) == "torch.bfloat16":
            value = value.float()
    if (column := list_columns.arrow_lists(value)) is not None:
        return list_columns.from_arrow(column)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    array = np.asarray(value)
    if list_columns.holds_lists(array):
        array = list_columns.from_objects(array)
    return array.astype(np.float32) if array.dtype.type.__name__ == "bfloat16" else array
