"""A table's column of lists as a matrix. A null row, or one of another length, is refused."""

import math
from typing import Any

import numpy as np

from tensorwire import promotion
from tensorwire.results import Array


def is_arrow_list(kind: Any) -> bool:
    """Whether the Arrow type ``kind`` is one of the kinds of list."""
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def refuse_nulls(column: Any) -> None:
    if column.null_count:
        raise ValueError(f"row {np.argmax(np.asarray(column.is_null()))} is null")


def from_arrow(column: Any) -> Array:
    """A view of the column's memory, if that is in one piece."""
    import pyarrow as pa
    import pyarrow.compute as pc

    refuse_nulls(column)
    lengths = np.asarray(pc.list_value_length(column))
    width = int(lengths[0]) if len(lengths) else getattr(column.type, "list_size", 0)
    if (ragged := lengths != width).any():
        row = int(ragged.argmax())
        raise ValueError(f"row {row} has length {lengths[row]}, but row 0 has {width}")
    values, shape = pc.list_flatten(column), [width]
    while isinstance(values.type, pa.FixedSizeListType) and not values.null_count:
        values, shape = pc.list_flatten(values), [*shape, values.type.list_size]
    if values.null_count:
        row = pc.index(values.is_null(), True).as_py() // math.prod(shape)
        raise ValueError(f"row {row} holds a null")
    if is_arrow_list(values.type):
        raise ValueError("its rows are lists of lists, not of numbers")
    return np.asarray(values).reshape(len(column), *shape)


def holds_lists(array: Array) -> bool:
    """Whether ``array`` is what NumPy makes of a pandas column of lists or of arrays."""
    if array.dtype != object or array.ndim != 1:
        return False
    return any(isinstance(row, list | tuple | np.ndarray) for row in array)


def from_objects(column: Array) -> Array:
    rows: list[Array] = []
    for number, given in enumerate(column):
        is_list = isinstance(given, list | tuple)
        row = promotion.from_sequence(given) if is_list else np.asarray(given)
        if row.ndim == 0:  # pandas marks a missing row with None, NaN or NA.
            raise ValueError(f"row {number} is {given!r:.50}, not a list")
        if rows and row.shape != rows[0].shape:
            raise ValueError(f"row {number} has shape {row.shape}, but row 0 has {rows[0].shape}")
        if np.ma.is_masked(given) or (row.dtype == object and any(v is None for v in row.flat)):
            raise ValueError(f"row {number} holds a null")
        rows.append(row)
    return promotion.concatenate([row[None] for row in rows])
