"""Frames and columns of pandas, Polars and Arrow as arrays. A missing value is refused, by row.

NumPy alone would read one as NaN. Among NumPy's floats in pandas, NaN is a float like any other.
"""

import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tensorwire import list_columns, promotion
from tensorwire.results import Array


def _is(value: Any, library: str, *classes: str) -> bool:
    """Nothing can be of a library's classes until its import, on any thread, has defined them."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, n, ()) for n in classes))


def from_polars(value: Any) -> Any:
    """A frame or a series of Polars as Arrow's, which keeps its nulls. Anything else as it is."""
    if _is(value, "polars", "Series") and _is(value.dtype, "polars", "Object"):
        return value.to_list()  # Arrow would get the objects' addresses.
    return value.to_arrow() if _is(value, "polars", "DataFrame", "Series") else value


def read(value: Any) -> Array | None:
    """None if ``value`` is neither a frame nor a column."""
    value = from_polars(value)
    if _is(value, "pyarrow", "Table", "RecordBatch"):
        return _matrix(value.column_names, value.columns, len(value))
    if _is(value, "pandas", "DataFrame"):
        dtypes = set(value.dtypes)
        if len(dtypes) == 1 and isinstance(dtype := dtypes.pop(), np.dtype) and dtype.kind != "O":
            return np.asarray(value)  # With no copy.
        return _matrix(value.columns, [column for _, column in value.items()], len(value))
    if _is(value, "pyarrow", "Array", "ChunkedArray"):
        return _arrow_column(value)
    if _is(value, "pandas", "Series", "Index") or _is(
        value, "pandas.api.extensions", "ExtensionArray"
    ):
        return _pandas_column(value)
    return None


def _matrix(names: Sequence[Hashable], columns: Sequence[Any], rows: int) -> Array:
    blocks = []
    for name, column in zip(names, columns, strict=True):
        try:
            array = read(column)
        except ValueError as error:
            raise ValueError(f"in column {name!r:.100}, {error}") from None
        assert array is not None
        blocks.append(array[:, None] if array.ndim == 1 else array)
    return promotion.concatenate(blocks, axis=1) if blocks else np.empty((rows, 0))


def _arrow_column(column: Any) -> Array:
    import pyarrow as pa

    if list_columns.is_arrow_list(column.type):
        return list_columns.from_arrow(column)
    if pa.types.is_dictionary(column.type):  # Its values may have nulls that it does not count.
        return _arrow_column(column.cast(column.type.value_type))
    list_columns.refuse_nulls(column)
    if pa.types.is_struct(column.type):
        return _matrix([field.name for field in column.type], column.flatten(), len(column))
    return np.asarray(column)


def _pandas_column(column: Any) -> Array:
    if hasattr(column.dtype, "pyarrow_dtype"):
        import pyarrow as pa

        return _arrow_column(pa.array(column))
    if not isinstance(column.dtype, np.dtype) and (missing := np.asarray(column.isna())).any():
        raise ValueError(f"row {missing.argmax()} is null")
    array = np.asarray(column, getattr(column.dtype, "numpy_dtype", None))
    return list_columns.from_objects(array) if list_columns.holds_lists(array) else array


def column_names(value: Any) -> Sequence[Hashable] | None:
    """Those of a frame, or of rows that were taken out of one."""
    if type(value) is np.ndarray:  # Quicker than the tests below.
        return None
    if isinstance(value, list | tuple):
        return column_names(value[0]) if value and _is(value[0], "pandas", "Series") else None
    if _is(value, "polars", "Series") and _is(value.dtype, "polars", "Struct"):
        return list(value.struct.fields)
    if _is(getattr(value, "type", None), "pyarrow", "StructType"):
        return [field.name for field in value.type]
    if _is(value, "pyarrow", "Table", "RecordBatch"):
        return list(value.column_names)
    if _is(value, "pandas", "DataFrame") or _is(value, "polars", "DataFrame"):
        return list(value.columns)
    if _is(value, "pandas", "Series") and value.index.inferred_type == "string":
        return list(value.index)
    return None


def misordered(names: Sequence[Hashable] | None, others: Sequence[Hashable] | None) -> str | None:
    """If these are the same names in another order, words the first place where they differ."""
    if names is None or others is None or names == others or Counter(names) != Counter(others):
        return None
    at = next(at for at, name in enumerate(names) if name != others[at])
    return f"column {at} is {names[at]!r:.100} in one and {others[at]!r:.100} in the other"
