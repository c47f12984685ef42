"""Reads what users pass as a tensor."""

import itertools
import numbers
import os
import sys
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tensorwire import frames, list_columns, promotion
from tensorwire.errors import InvalidArgumentError
from tensorwire.results import Array, StoredTensor

WIRE_TYPES = (
    "bool",
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
MAX_RANK = 32
WIRE_DTYPES = frozenset(map(np.dtype, WIRE_TYPES))
# The items of a list that can have no missing values of their own.
_PLAIN_ITEMS = frozenset({bool, int, float, np.ndarray, *(dtype.type for dtype in WIRE_DTYPES)})


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


TensorLike: TypeAlias = ArrayLike | SupportsDLPack | str | StoredTensor
Fields: TypeAlias = Mapping[str, Any]
# What ``__dlpack_device__`` gives: a kind of device, and its number.
Device: TypeAlias = tuple[int, int]
_CUDA, _CUDA_MANAGED = 2, 13


@dataclass(frozen=True, eq=False)
class OnDevice:
    """A caller's array on an embedded engine's GPU, which reads it there."""

    array: Any

    @property
    def stream(self) -> int | None:
        """The address of PyTorch's current stream, for a tensor of PyTorch's."""
        if not (_is_torch(self.array) and self.array.is_cuda):
            return None
        return int(sys.modules["torch"].cuda.current_stream(self.array.device).cuda_stream)

    @property
    def writes(self) -> int:
        """How often it has been changed in place, if its library keeps count."""
        try:
            return int(self.array._version)
        except (AttributeError, RuntimeError):  # PyTorch keeps none in inference mode.
            return 0


def device_of(value: Any) -> Device | None:
    try:
        device: Device = value.__dlpack_device__()
    except (AttributeError, BufferError, TypeError, ValueError):  # DLPack cannot carry it.
        return None
    return device


def exportable(value: Any) -> Any:
    """PyTorch exports neither bfloat16, nor a tensor in a graph, nor one that is lazily negated."""
    if hasattr(value, "detach"):
        value = value.detach()
    if _is_torch(value):
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value.resolve_neg()
    return value


class Number(np.ndarray[Any, Any]):
    """A Python number as a tensor. It is weak: it does not widen the tensor that it meets."""


def weak_if_number(value: TensorLike) -> TensorLike:
    """NumPy's scalars have a type of their own, although ``np.float64`` is also a ``float``."""
    plain = isinstance(value, int | float) and not isinstance(value, np.generic)
    return np.asarray(value).view(Number) if plain else value


def identity(array: Array | OnDevice) -> Hashable:
    """Equal for views of the same elements, which need to be sent only once."""
    if isinstance(array, OnDevice):
        return OnDevice, id(array.array)
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def stored_name(name: str | StoredTensor) -> str:
    return name.name if isinstance(name, StoredTensor) else name


def check_column_order(op: str, arguments: Fields) -> None:
    """Features are paired by position, which is not what two frames with the same names mean."""
    names = {name: frames.column_names(value) for name, value in arguments.items()}
    for first, second in itertools.combinations(names, 2):
        if place := frames.misordered(names[first], names[second]):
            raise InvalidArgumentError(
                f"{op}: {first} and {second} must have their columns in the same order, but {place}"
            )


def as_array(op: str, name: str, value: Any) -> Array:
    """Views ``value`` as an array of a wire type. Strides and byte order stay as they are."""
    if _is_masked(value):
        raise InvalidArgumentError(f"{op}: {name} has masked entries; fill or drop them first")
    try:
        array = _read(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidArgumentError(f"{op}: {name} cannot be read as a tensor: {error}") from error
    check_numbers(op, name, value, array)
    return array


def check_numbers(op: str, name: str, value: Any, array: Array) -> None:
    """``array`` is what was read of ``value``, on any device."""
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind not in "biuf" or size > 8:
        raise InvalidArgumentError(
            f"{op}: {name} must hold booleans, integers or floats of up to 64 bits, "
            f"got {_contents(value, array)}"
        )


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_masked(value: Any) -> bool:
    """NumPy's test alone also reads a private attribute of pandas' arrays."""
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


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
    if isinstance(value, list | tuple):
        array = promotion.from_sequence(_with_rows_read(value))
    elif (column := frames.read(value)) is not None:
        array = column
    else:
        array = _from_array_like(value)
    return array.astype(np.float32) if array.dtype.type.__name__ == "bfloat16" else array


def _with_rows_read(rows: Sequence[Any]) -> Sequence[Any]:
    """NumPy would drop the mask and the labels of a row, and read the nulls of a series as NaN."""
    kinds = set(map(type, rows))
    if kinds <= {list, tuple}:  # A matrix takes one pass, and no call for each row.
        kinds = set(map(type, itertools.chain.from_iterable(rows)))
    if kinds <= _PLAIN_ITEMS:
        return rows
    read, names = [], frames.column_names(rows)
    for number, row in enumerate(rows):
        if _is_masked(row):
            raise ValueError(f"row {number} has masked entries")
        if names and (place := frames.misordered(names, frames.column_names(row))):
            raise ValueError(f"rows 0 and {number} must have the same order, but {place}")
        try:
            column = _with_rows_read(row) if isinstance(row, list | tuple) else frames.read(row)
        except ValueError as error:
            raise ValueError(f"in item {number}, {error}") from None
        read.append(row if column is None else column)
    return read


def _from_array_like(value: Any) -> Array:
    value = exportable(value)
    kind = (device_of(value) or (None,))[0]
    # PyTorch and CuPy copy to the host only when they are asked to.
    if _is_torch(value):
        value = value.cpu()
    elif kind in (_CUDA, _CUDA_MANAGED) and hasattr(value, "get"):
        value = value.get()
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value, device="cpu") if kind == _CUDA else np.from_dlpack(value)
    array = promotion.from_sequence(value) if isinstance(value, Sequence) else np.asarray(value)
    return list_columns.from_objects(array) if list_columns.holds_lists(array) else array
