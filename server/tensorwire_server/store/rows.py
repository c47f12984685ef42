"""Picking rows of a stored tensor, and adding to them."""

import numpy as np

from tensorwire.casting import cast, check_addressable
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.indices import check_integers, check_range
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.version import Version

# A bound on the temporaries of a row update, for each value and each index: six 8-byte copies.
UPDATE_BYTES = 48


def selection(version: Version, indices: Spec) -> Spec:
    """The shape and type of the rows that ``indices`` pick."""
    check_integers("indices", indices)
    if indices.ndim != 1:
        raise InvalidArgumentError(f"indices must have one axis, got shape {indices.shape}")
    picked = version.with_rows(indices.size)
    check_addressable("the result", picked.shape)
    return picked


def checked(version: Version, indices: Operand) -> Array:
    """``indices`` as int64 row numbers."""
    check_range("indices", indices.host, version.rows)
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
        try:
            with np.errstate(over="raise"):
                rounded = total(values, np.float64(scale))
        except FloatingPointError:
            raise InvalidArgumentError(
                f"the sums must fit {array.dtype}, got one past the range of float64"
            ) from None
        if array.dtype.kind == "f":
            return rows, cast("the sums", rounded, array.dtype)
        # Integers are summed modulo 2**64, and the float sum tells whether they wrapped. With a
        # 32-bit scale, each of its terms is off by less than 2**(64 + 31 - 52), far below 2**63.
        terms = values if values.dtype.kind != "f" else cast("values", values, np.dtype(np.int64))
        factor = cast("scale", np.array([scale]), np.dtype(np.int32)).astype(np.int64)[0]
        exact = total(terms, factor).view(np.uint64 if array.dtype == np.uint64 else np.int64)
        wrapped = np.abs(rounded - exact) >= 2.0**63
    if wrapped.any():
        raise InvalidArgumentError(
            f"the sums must fit {array.dtype}, got {rounded.flat[wrapped.argmax()]:.0f}"
        )
    return rows, cast("the sums", exact, array.dtype)
