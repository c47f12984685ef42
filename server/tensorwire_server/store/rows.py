"""Picking rows of a stored tensor, and adding to them."""

import numpy as np

from tensorwire.casting import cast
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.backends.indices import check_integers, check_range
from tensorwire_server.backends.operand import Array, Operand, Spec
from tensorwire_server.store.version import Version

# A bound on the temporaries of a row update, for each value and each index: five 8-byte copies.
UPDATE_BYTES = 40


def with_rows(version: Version) -> Array:
    if not version.array.ndim:
        raise InvalidArgumentError(f"{version.name!r} must have rows, got shape ()")
    return version.array


def selection(version: Version, indices: Spec) -> Spec:
    """The shape and type of the rows that ``indices`` pick."""
    array = with_rows(version)
    check_integers("indices", indices)
    if indices.ndim != 1:
        raise InvalidArgumentError(f"indices must have one axis, got shape {indices.shape}")
    return Spec((indices.size, *array.shape[1:]), array.dtype)


def checked(version: Version, indices: Operand) -> Array:
    """``indices`` as int64 row numbers."""
    check_range("indices", indices.host, len(version.array))
    return indices.host.astype(np.int64, copy=False)


def added(array: Array, indices: Array, values: Array, scale: float) -> tuple[Array, Array]:
    """The distinct ``indices``, and those rows after adding. Floats are rounded once."""
    order = np.argsort(indices, kind="stable")
    rows, starts = np.unique(indices[order], return_index=True)

    def total(terms: Array, factor: np.generic) -> Array:
        sums: Array = terms[order].astype(factor.dtype, copy=False)
        if len(rows) < len(order):
            sums = np.add.reduceat(sums, starts)
        sums *= factor
        sums += array[rows].astype(factor.dtype, copy=False)
        return sums

    with np.errstate(all="ignore"):
        rounded = total(values, np.float64(scale))
        if array.dtype.kind == "f":
            return rows, cast("the sums", rounded, array.dtype)
        if array.dtype.kind == "b":
            raise InvalidArgumentError("the stored tensor must hold numbers, got bool")
        # Integers are summed modulo 2**64, and the float sum tells whether they wrapped.
        terms = values if values.dtype.kind != "f" else cast("values", values, np.dtype(np.int64))
        factor = cast("scale", np.array([scale]), np.dtype(np.int64))[0]
        exact = total(terms, factor).astype(array.dtype)
        wrapped = np.abs(rounded - exact) >= 2.0 ** (8 * array.itemsize - 1)
    if wrapped.any():
        raise InvalidArgumentError(
            f"the sums must fit {array.dtype}, got {rounded.flat[wrapped.argmax()]:.0f}"
        )
    return rows, exact
