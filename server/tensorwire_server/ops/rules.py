"""Shape and type rules that several families share.

Messages name the argument, the rule and the value. The op's name is put in front of them later.
"""

from itertools import zip_longest

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.indices import check_range
from tensorwire_server.core.operand import CONVERTED_TILE, Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, DType, Shape, Spec

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT64 = np.dtype(np.int64)


def float_type(*operands: Spec | None) -> DType:
    """float32, unless an operand holds values that it cannot."""
    for operand in operands:
        if operand is not None and operand.dtype.itemsize >= 4 and operand.dtype != FLOAT32:
            return FLOAT64
    return FLOAT32


def converted_bytes(dtype: DType, *operands: Spec | None) -> int:
    """The scratch for loading whole operands as ``dtype``."""
    copied = [operand for operand in operands if operand is not None and operand.dtype != dtype]
    return sum(operand.size for operand in copied) * dtype.itemsize


def check_shape(name: str, operand: Spec, shape: Shape) -> None:
    if operand.shape != shape:
        raise InvalidArgumentError(f"{name} must have shape {shape}, got {operand.shape}")


def checked_axis(name: str, axis: int, operand: Spec) -> int:
    """``axis`` counted from the front."""
    if not -operand.ndim <= axis < operand.ndim:
        raise InvalidArgumentError(f"{name} must be an axis of shape {operand.shape}, got {axis}")
    return axis % operand.ndim


def checked_indices(ctx: Context, name: str, indices: Operand, count: int) -> Array:
    """``indices`` as an int64 array of the back end, once all are in ``range(count)``.

    They are checked where they lie, so at most their extremes come back from a GPU.
    """
    on_device = indices.location is Location.DEVICE
    values = (indices.load(ctx) if on_device else indices.host(ctx)).reshape(-1)
    for tile in ctx.tiles(values.size, max(values.size, 1) if on_device else CONVERTED_TILE):
        check_range(name, values[tile], count)
    return indices.load(ctx, INT64)


def broadcast_batch(x: Shape, y: Shape, what: str = "batch axes") -> Shape:
    """The batch axes of x and y broadcast, in integers that cannot overflow."""
    pairs = list(zip_longest(x[::-1], y[::-1], fillvalue=1))[::-1]
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise InvalidArgumentError(f"the {what} of x and y must broadcast, got {x} and {y}")
    return tuple(b if a == 1 else a for a, b in pairs)


def wanted_gradients(wrt: str | None, x: Spec, y: Spec, dtype: DType) -> dict[str, Spec]:
    """The outputs ``dx`` and ``dy``, less the one that ``wrt`` leaves out."""
    if wrt not in (None, "x", "y"):
        raise InvalidArgumentError(f"wrt must be one of x, y, got {wrt!r}")
    inputs = {"x": x, "y": y}
    return {f"d{name}": Spec(inputs[name].shape, dtype) for name in inputs if wrt in (None, name)}
