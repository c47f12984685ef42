"""Picking rows of a stored tensor, and working out what an update makes of them."""

import math
from typing import NamedTuple, Self

import numpy as np

from tensorwire.arguments import MAX_RANK
from tensorwire.casting import cast, check_addressable, implicit_cast
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.indices import check_row_numbers, stable_order
from tensorwire_server.core.spec import Array, Shape, Spec

# Bounds on the temporaries for an index, and for a term that array code sums: 8-byte copies.
BYTES_PER_INDEX, BYTES_PER_TERM = 64, 48
# Array code sums a block of columns at a time: about so many terms, but at least so many columns,
# since fewer would use little of each cache line.
BLOCK_TERMS, MIN_COLUMNS = 1 << 16, 8


def count(name: str, spec: Spec) -> int:
    if not spec.ndim:
        raise InvalidArgumentError(f"{name!r} must have rows, got shape ()")
    return spec.shape[0]


def selection(name: str, spec: Spec, indices: Spec) -> Spec:
    """The shape and type of the rows that ``indices`` pick."""
    check_row_numbers("indices", indices)
    count(name, spec)
    picked = Spec((*indices.shape, *spec.shape[1:]), spec.dtype)
    if picked.ndim > MAX_RANK:
        raise InvalidArgumentError(f"the rows may have {MAX_RANK} axes, got shape {picked.shape}")
    check_addressable("the result", picked.shape)
    return picked


def check_broadcasts(values: Spec, shape: Shape) -> None:
    pairs = zip(values.shape[::-1], shape[::-1], strict=False)
    if values.ndim > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise InvalidArgumentError(f"values must broadcast to shape {shape}, got {values.shape}")


class Update(NamedTuple):
    """Values for rows, grouped by row, with no copy of a value that serves several.

    ``rows[i]`` gets ``values[sources[starts[i] : starts[i + 1]]]``, in the caller's order.
    """

    # Sorted and distinct.
    rows: Array
    starts: Array
    sources: Array
    # A matrix, with each of the tensor's rows flattened.
    values: Array

    @classmethod
    def of(cls, indices: Array, values: Array, row: Shape) -> Self:
        leading = _leading(values.shape, row)
        if values.shape != (*leading, *row):  # That view is read-only, and so is copied below.
            values = np.broadcast_to(values, (*leading, *row))
        # Numba would compile its kernel again for an array that is read-only.
        matrix = np.require(values.reshape(-1, math.prod(row)), None, ("C", "W"))
        sources = np.broadcast_to(np.arange(len(matrix)).reshape(leading), indices.shape).flatten()
        rows = indices.ravel()
        if (rows[1:] < rows[:-1]).any():  # Those of a sparse gradient are in order already.
            order = stable_order(rows)
            rows, sources = rows.take(order), sources.take(order)
        starts = np.flatnonzero(np.concatenate([[True], rows[1:] != rows[:-1], [True]]))
        return cls(rows.take(starts[:-1]), starts, sources, matrix)


class Patch(NamedTuple):
    """Sorted, distinct rows, and their new values: flattened, and in the stored type."""

    rows: Array
    values: Array

    def then(self, later: "Patch") -> "Patch":
        rows, first = np.unique(np.concatenate([later.rows, self.rows]), return_index=True)
        return Patch(rows, np.concatenate([later.values, self.values])[first])

    def apply(self, table: Array) -> None:
        table.reshape(len(table), -1)[self.rows] = self.values


def update_bytes(indices: Spec, values: Spec, row: Shape) -> int:
    """What `Update.of` needs."""
    return BYTES_PER_INDEX * indices.size + matrix_size(values, row) * values.dtype.itemsize


def matrix_size(values: Spec, row: Shape) -> int:
    """The elements of `Update.values`."""
    return math.prod(_leading(values.shape, row)) * math.prod(row)


def _leading(values: Shape, row: Shape) -> Shape:
    return values[: max(len(values) - len(row), 0)]


def overwritten(table: Array, update: Update) -> Patch:
    """Of the values for one row, the last wins."""
    last = update.sources[update.starts[1:] - 1]
    return Patch(update.rows, implicit_cast("values", update.values, table.dtype)[last])


def added(ctx: Context, table: Array, earlier: Patch | None, update: Update, scale: float) -> Patch:
    """The rows after adding ``scale`` times their values. Floats are rounded once."""
    matrix, places = table.reshape(len(table), -1), update.rows
    if earlier is not None:
        known, matrix = Patch(update.rows, matrix[update.rows]).then(earlier)
        places = np.searchsorted(known, update.rows)
    return Patch(update.rows, sums(ctx, matrix, places, update, scale))


def warm(ctx: Context) -> None:
    """Compiles the kernels of `added`."""
    for dtype in (np.float32, np.float64):
        table = np.ones((1, 1), dtype)
        added(ctx, table, None, Update.of(np.zeros(1, np.int64), table, (1,)), 1.0)


@kernel(numba=".rows_on_numba")
def sums(ctx: Context, matrix: Array, places: Array, update: Update, scale: float) -> Array:
    """``matrix[places]`` plus the update, in the matrix's type. A sum that does not fit raises."""
    out = np.empty((len(places), matrix.shape[1]), matrix.dtype)
    for block in ctx.tiles(matrix.shape[1], max(BLOCK_TERMS // len(update.sources), MIN_COLUMNS)):
        terms = update._replace(values=update.values[:, block])
        out[:, block] = _block_sums(matrix[:, block], places, terms, scale)
    return out


def sums_scratch(indices: Spec, row: Shape) -> int:
    """What `sums` needs beside its result."""
    terms = max(BLOCK_TERMS, MIN_COLUMNS * indices.size)
    return BYTES_PER_TERM * min(terms, indices.size * math.prod(row))


def _block_sums(matrix: Array, places: Array, update: Update, scale: float) -> Array:
    def total(values: Array, factor: np.generic) -> Array:
        result: Array = values[update.sources].astype(factor.dtype, copy=False)
        if len(places) < len(result):
            result = np.add.reduceat(result, update.starts[:-1])
        result *= factor
        result += matrix[places].astype(factor.dtype, copy=False)
        return result

    values, dtype = update.values, matrix.dtype
    with np.errstate(all="ignore"):
        try:
            with np.errstate(over="raise"):
                rounded = total(values, np.float64(scale))
        except FloatingPointError:
            raise InvalidArgumentError(
                f"the sums must fit {dtype}, got one past the range of float64"
            ) from None
        if dtype.kind == "f":
            return cast("the sums", rounded, dtype)
        # Integers are summed modulo 2**64, and the float sum tells whether they wrapped. With a
        # 32-bit scale, each of its terms is off by less than 2**(64 + 31 - 52), far below 2**63.
        terms = values if values.dtype.kind != "f" else cast("values", values, np.dtype(np.int64))
        factor = cast("scale", np.array([scale]), np.dtype(np.int32)).astype(np.int64)[0]
        exact = total(terms, factor).view(np.uint64 if dtype == np.uint64 else np.int64)
        wrapped = np.abs(rounded - exact) >= 2.0**63
    if wrapped.any():
        raise InvalidArgumentError(
            f"the sums must fit {dtype}, got {rounded.flat[wrapped.argmax()]:.0f}"
        )
    return cast("the sums", exact, dtype)
