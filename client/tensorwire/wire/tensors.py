"""Arrays to and from ``Tensor`` messages."""

import math
import sys
from typing import Any, Protocol

import numpy as np

from tensorwire.arguments import MAX_RANK, WIRE_TYPES, Number
from tensorwire.casting import cast, check_addressable, first_rounded
from tensorwire.errors import InvalidArgumentError, Reason
from tensorwire.results import Array, DType
from tensorwire.v1.tensor_pb2 import DataType, Tensor

DTYPES = {DataType.Value(f"DATA_TYPE_{name.upper()}"): np.dtype(name) for name in WIRE_TYPES}
DATA_TYPES = {
    dtype.newbyteorder(order): code for code, dtype in DTYPES.items() for order in ("<", ">")
}
_LITTLE_ENDIAN = {dtype.newbyteorder("<") for dtype in DTYPES.values()}

# Below this many bytes, one message beats a stream of chunks.
INLINE_BYTES = 1 << 20


def malformed(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(message, Reason.MALFORMED_REQUEST)


class Shaped(Protocol):
    """An array, or the description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def nbytes(self) -> int: ...


def describe(tensor: Tensor, array: Shaped) -> None:
    """Gives ``tensor`` the type and shape of ``array``."""
    tensor.dtype = DATA_TYPES[array.dtype]
    tensor.shape.extend(array.shape)
    tensor.weak = isinstance(array, Number)


def write_data(tensor: Tensor, array: Array) -> None:
    describe(tensor, array)
    tensor.data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def inline_fields(array: Array) -> dict[str, Any]:
    """Those of the ``Tensor`` that `write_data` would make."""
    dtype = array.dtype
    little = array if dtype in _LITTLE_ENDIAN else array.astype(dtype.newbyteorder("<"))
    fields = {"dtype": DATA_TYPES[dtype], "shape": array.shape, "data": little.tobytes()}
    return fields | {"weak": True} if type(array) is Number else fields


def write_values(tensor: Tensor, array: Array) -> None:
    """Integers that a double would round are written as data."""
    doubles = array.astype(np.float64)
    if first_rounded(array, doubles) is not None:
        write_data(tensor, array)
        return
    describe(tensor, array)
    tensor.values.extend(doubles.ravel().tolist())


def read_spec(name: str, tensor: Tensor) -> tuple[tuple[int, ...], DType]:
    """The shape and type of ``tensor``, once they are known to make an array."""
    extents = tensor.shape
    if len(extents) > MAX_RANK:
        raise malformed(f"{name} may have at most {MAX_RANK} axes, got {len(extents)}")
    shape = tuple(extents[:])  # Iterating over the field itself ends in a costly exception.
    if shape and min(shape) < 0:
        raise malformed(f"{name} may have no negative extent, got shape {shape}")
    if shape and tensor.weak:
        raise malformed(f"{name} may be weak only if it has no axes, got shape {shape}")
    if tensor.dtype in DTYPES:
        dtype: DType = DTYPES[tensor.dtype]
    elif tensor.dtype == DataType.DATA_TYPE_UNSPECIFIED and (tensor.values or 0 in shape):
        dtype = np.dtype(np.float64)
    else:
        raise malformed(f"{name} must have a known dtype, got {tensor.dtype}")
    check_addressable(name, shape)
    return shape, dtype


def read_inline(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: DType) -> Array:
    """The elements that ``tensor`` itself carries, as a fresh array."""
    data, size = tensor.data, math.prod(shape)
    if tensor.values:
        if data:
            raise malformed(f"{name} must have data or values, got both")
        if len(tensor.values) != size:
            raise malformed(
                f"{name} must have {size} values for shape {shape}, got {len(tensor.values)}"
            )
        doubles = np.array(tensor.values, np.float64)
        array = cast(name, doubles, dtype).reshape(shape)
        if dtype.kind in "iu" and (largest := np.abs(doubles).max()) >= 2.0**53:
            raise InvalidArgumentError(
                f"{name} must have integers of 2^53 or more in data, as values may have rounded "
                f"them, got one of size {largest:.0f}"
            )
        return array
    if len(data) != size * dtype.itemsize:
        raise malformed(
            f"{name} must have {size * dtype.itemsize} bytes for {dtype} of shape {shape}, "
            f"got {len(data)}"
        )
    return to_native(np.frombuffer(data, dtype).reshape(shape).copy())


def to_native(array: Array) -> Array:
    """Makes the wire's bytes valid elements on this machine, in place."""
    if array.dtype == np.bool_:
        np.minimum(array.view(np.uint8), np.uint8(1), out=array.view(np.uint8))
    return array if sys.byteorder == "little" else array.byteswap(inplace=True)
