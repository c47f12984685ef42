"""Row numbers: the range check that each passes before it is used, and their order."""

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.spec import Array, Spec


def check_integers(name: str, spec: Spec) -> None:
    """An empty list has no type of its own, so any will do."""
    if spec.dtype.kind not in "iu" and spec.size:
        raise InvalidArgumentError(f"{name} must hold integers, got {spec.dtype}")


def check_range(name: str, indices: Array, count: int) -> None:
    """Refuses ``indices`` unless all are in ``range(count)``."""
    for extreme in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= extreme < count:
            raise InvalidArgumentError(f"{name} must be in [0, {count}), got {extreme}")


def check_row_numbers(name: str, spec: Spec) -> None:
    """Any type will do but bool, which is more likely a mask. A list begun as [] is float64."""
    if spec.dtype.kind == "b" and spec.size:
        raise InvalidArgumentError(f"{name} must hold integers, got bool")


def row_numbers(name: str, values: Array, count: int) -> Array:
    """``values`` as int64. Refuses them unless all are whole numbers in ``range(count)``."""
    if values.dtype.kind == "f":
        whole = np.isfinite(values) & (np.floor(values) == values)
        if not whole.all():
            raise InvalidArgumentError(f"{name} must hold whole numbers, got {values[~whole][0]}")
    check_range(name, values, count)
    return values.astype(np.int64, copy=False)


def stable_order(indices: Array) -> Array:
    """The stable argsort of a vector of row numbers, in linear time.

    NumPy has a radix sort only for types of up to 16 bits, so each pass takes 16, lowest first.
    """
    order = np.argsort(indices.astype(np.uint16), kind="stable")
    for shift in range(16, int(indices.max(initial=0)).bit_length(), 16):
        digits = (indices >> shift).astype(np.uint16)
        order = order.take(np.argsort(digits.take(order), kind="stable"))
    return order
