"""Makes one array of numbers of several types, without changing an integer.

NumPy's own choice is float64 for 64-bit integers beside floats, and for int64 beside uint64.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tensorwire.casting import first_rounded
from tensorwire.results import Array


def may_be_rounded(array: Array) -> Array | None:
    """Marks the elements that may once have been other 64-bit integers, if there are any."""
    if array.dtype != np.float64:
        return None
    sizes = np.abs(array)
    if sizes.max(initial=0) < 2.0**53:
        return None
    marks: Array = (sizes >= 2.0**53) & (sizes <= 2.0**64)
    return marks if marks.any() else None


def from_sequence(numbers: Sequence[Any]) -> Array:
    """The array of a list of numbers, at any depth."""
    array = np.asarray(numbers)
    if (marks := may_be_rounded(array)) is None:
        return array
    given = np.asarray(numbers, object)
    # An array with no axes stays one among objects.
    items = [each.item() if hasattr(each, "item") else each for each in given.flat]
    are_integers = all(isinstance(each, Integral) for each in items)
    if are_integers and (dtype := _integer_type(min(items), max(items))):
        return np.array(items, dtype).reshape(array.shape)
    for at in np.flatnonzero(marks):
        if items[at] != float(items[at]):
            raise _refusal(items[at])
    return array


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    joined, kinds = np.concatenate(arrays, axis), {each.dtype.kind for each in arrays}
    if joined.dtype.kind != "f" or kinds == {"f"}:
        return joined
    if "f" not in kinds:
        least = min(int(each.min(initial=0)) for each in arrays)
        if dtype := _integer_type(least, max(int(each.max(initial=0)) for each in arrays)):
            return np.concatenate(arrays, axis, dtype=dtype, casting="unsafe")
    for each in arrays:
        if (at := first_rounded(each, each.astype(joined.dtype, copy=False))) is not None:
            raise _refusal(each.flat[at])
    return joined


def _integer_type(least: int, greatest: int) -> str | None:
    return "int64" if greatest < 2**63 else "uint64" if least >= 0 else None


def _refusal(integer: Any) -> ValueError:
    return ValueError(
        f"its other numbers need float64, which would round the integer {integer}; "
        "convert them all to one type first"
    )
