"""The rows of a result as dictionaries, or as a table of Arrow or pandas."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Columns = Mapping[str, NDArray[Any]]


class Fields(dict[str, NDArray[Any]]):
    """Columns by name, with their types' words, which an array of objects does not tell."""

    def __init__(self) -> None:
        self.types: dict[str, str] = {}


def _column_name(field: str, own: _Columns) -> str:
    """A field gives way to the result's ``own`` columns, and so does one that has the new name."""
    bare = re.sub(r"^(field\.)+", "", field)
    return f"field.{field}" if bare in ("id", "distance", "score") or bare in own else field


def as_records(own: _Columns, fields: _Columns) -> list[dict[str, Any]]:
    """All columns have one entry for each row."""
    records: list[dict[str, Any]] = [{} for _ in own["id"]]
    named = {_column_name(name, own): values.ravel() for name, values in fields.items()}
    for name, values in {**own, **named}.items():
        for record, value in zip(records, values.tolist(), strict=True):
            if value is not None:
                record[name] = value
    return records


def as_table(own: _Columns, fields: _Columns) -> Any:
    import pyarrow as pa

    from tensorwire.collection.json_text import dumps
    from tensorwire.collection.types import ARROW_TYPES

    def column(values: NDArray[Any], word: str | None) -> Any:
        if values.ndim == 2:
            return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        if word == "json":
            return pa.array([None if v is None else dumps(v) for v in values], ARROW_TYPES[word])
        return pa.array(values, ARROW_TYPES.get(word or ""))

    types = getattr(fields, "types", {})
    columns = {
        name: column(values, "string" if values.dtype == object else None)
        for name, values in own.items()
    }
    for name, values in fields.items():
        columns[_column_name(name, own)] = column(values.ravel(), types.get(name))
    return pa.table(columns)


def as_frame(own: _Columns, fields: _Columns) -> Any:
    """Integers and booleans get pandas' nullable types, so that a null changes no other value."""
    import pandas as pd

    def column(values: NDArray[Any]) -> Any:
        if not isinstance(values, np.ma.MaskedArray):
            return pd.Series(list(values), dtype=object) if values.ndim == 2 else pd.Series(values)
        nullable = {"b": pd.arrays.BooleanArray, "i": pd.arrays.IntegerArray}.get(values.dtype.kind)
        return nullable(values.data, np.ma.getmaskarray(values)) if nullable else pd.Series(values)

    named = {_column_name(name, own): values.ravel() for name, values in fields.items()}
    return pd.DataFrame({name: column(values) for name, values in {**own, **named}.items()})


def summary(kind: str, ids: NDArray[Any], fields: _Columns) -> str:
    """A result's repr, which stays short however many rows and bytes it has."""
    first = [f"{each!r:.40}" for each in ids.flat[:3].tolist()] + ["..."] * (ids.size > 3)
    names = [f"{name!r:.40}" for name in list(fields)[:8]] + ["..."] * (len(fields) > 8)
    shape = " x ".join(f"{length:,}" for length in ids.shape)
    return f"<{kind}: {shape}, ids=[{', '.join(first)}], fields=[{', '.join(names)}]>"
