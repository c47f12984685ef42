"""What an array can hold: the values of another type, and a shape."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire.results import Array, DType


def cast(name: str, values: Array, dtype: DType) -> Array:
    """``values`` as ``dtype``. Floats may round but not overflow, and integers must be exact."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if dtype.kind == "f":
            lost = np.isinf(result) & np.isfinite(values)
        else:
            # A round trip alone would miss a wrapped sign, a saturated 2**63, and float16's -inf.
            lost = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
            if values.dtype.kind == "f" and dtype.kind != "b":
                lost |= np.isinf(values) | (values >= np.float64(np.iinfo(dtype).max + 1))
    if lost.any():
        raise InvalidArgumentError(f"{name} must fit {dtype}, got {values.flat[lost.argmax()]}")
    return result


def implicit_cast(name: str, values: Array, dtype: DType) -> Array:
    """`cast`, for a conversion that the caller did not ask for: no integer may round either."""
    result = cast(name, values, dtype)
    if (rounded := first_rounded(values, result)) is not None:
        raise InvalidArgumentError(
            f"{name} must fit {dtype}, got the integer {values.flat[rounded]}, which it would "
            "round; convert it to a float first if that will do"
        )
    return result


def first_rounded(values: Array, floats: Array) -> int | None:
    """The flat index of the first integer of ``values`` that is another number in ``floats``."""
    if values.dtype.kind not in "iu" or floats.dtype.kind != "f":
        return None
    exact = 2 ** (np.finfo(floats.dtype).nmant + 1)
    if -exact <= int(values.min(initial=0)) and int(values.max(initial=0)) <= exact:
        return None
    with np.errstate(all="ignore"):
        # The largest integers round up to one past their type, from where a cast may saturate.
        past = floats >= np.float64(np.iinfo(values.dtype).max + 1)
        rounded = past | (floats.astype(values.dtype) != values)
    return int(rounded.argmax()) if rounded.any() else None


def check_addressable(name: str, shape: Iterable[int]) -> None:
    """NumPy refuses even an empty array whose other extents overflow, in the widest type."""
    if math.prod(filter(None, shape)) > sys.maxsize // 8:
        raise InvalidArgumentError(f"{name} is too large to address, with shape {shape}")
