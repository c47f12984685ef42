"""Reads a caller's list, array or series as an Arrow array of one of the field types."""

import datetime
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.limits import MAX_ROWS_BYTES, check_field_count
from tensorwire.collection.types import ARROW_TYPES
from tensorwire.errors import InvalidArgumentError, ResourceExhaustedError
from tensorwire.frames import from_polars
from tensorwire.names import is_unicode

# Words a row for an error, as in "of id 'a'".
Place: TypeAlias = Callable[[int], str]

# The first that fits decides, as a bool is also an int, and so is NumPy's duration.
_CLASSES: tuple[tuple[str | None, tuple[type, ...]], ...] = (
    (None, (np.timedelta64,)),
    ("null", (type(None), type(np.ma.masked))),
    ("bool", (bool, np.bool_)),
    ("int", (int, np.integer)),
    ("float", (float, np.floating)),
    ("string", (str,)),
    ("timestamp", (datetime.date, np.datetime64)),
    ("string_list", (list, tuple, np.ndarray)),
)
_ANY_TYPE = "a boolean, an integer, a float, a string, a timestamp or a list of strings"
# What Arrow, NumPy and pandas raise for a value that does not convert.
_MISFIT = (pa.ArrowException, ValueError, TypeError, OverflowError, NotImplementedError)


@dataclass(frozen=True)
class Table:
    """The ids and fields that a call brings."""

    # None in an update by a filter, where each field has one value.
    ids: pa.Array | None
    fields: dict[str, pa.Array]
    # About what they take, in memory or in a message.
    nbytes: int

    def read(self) -> tuple[pa.Array | None, dict[str, pa.Array]]:
        return self.ids, self.fields


def table(op: str, ids: Any, fields: Mapping[str, Any] | None = None) -> Table:
    """The ids and each field as a column. A data frame or an Arrow table will do for ``fields``."""
    known = column(f"{op}: ids", ids, lambda row: f"at row {row}")
    columns: dict[str, pa.Array] = {}
    for name, values in _named(op, from_polars(fields)):
        check_name(f"{op}: a field's name", name)
        label = f"{op}: field {name!r:.150}"
        if name in columns:
            raise InvalidArgumentError(f"{label} must be one column, but several have that name")
        if _length(label, values) != len(known):
            raise InvalidArgumentError(
                f"{label} must have a value for each of the {len(known):,} ids, got {len(values):,}"
            )
        columns[name] = column(label, values, lambda row: f"for id {known[row].as_py()!r:.100}")
    check_field_count(len(columns), f"{op}: ")
    if (nbytes := sum(map(_size, [known, *columns.values()]))) > MAX_ROWS_BYTES:
        raise ResourceExhaustedError(
            f"{op}: ids and fields may take {MAX_ROWS_BYTES:,} bytes in one call, "
            f"got {nbytes:,}; send them in batches"
        )
    return Table(known, columns, nbytes)


def assignments(op: str, fields: Any) -> Table:
    """One value for each field, and no ids."""
    if not isinstance(fields, Mapping):
        raise InvalidArgumentError(
            f"{op}: with where, fields must map names to one value each, got {fields!r:.100}"
        )
    check_field_count(len(fields), f"{op}: ")
    columns = {}
    for name, value in fields.items():
        check_name(f"{op}: a field's name", name)
        label = f"{op}: field {name!r:.150}"
        columns[name] = column(label, [value], lambda row: "for the rows that match")
    return Table(None, columns, sum(map(_size, columns.values())))


def _size(values: pa.Array) -> int:
    """A message has a byte for a null or a boolean, and a wider length for a list than Arrow."""
    more = (values.null_count > 0) + (values.type == pa.bool_()) + 4 * pa.types.is_list(values.type)
    return int(values.nbytes + more * len(values))


def _named(op: str, fields: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(fields, pa.Table | pa.RecordBatch):
        return zip(fields.column_names, fields.columns, strict=True)
    if fields is not None and not hasattr(fields, "items"):
        raise InvalidArgumentError(f"{op}: fields must map names to columns, got {fields!r:.100}")
    return () if fields is None else fields.items()


def check_name(label: str, name: Any) -> None:
    if not isinstance(name, str) or name.startswith("$"):
        raise InvalidArgumentError(
            f"{label} must be text that does not start with $, got {name!r:.100}"
        )
    if not is_unicode(name):
        raise InvalidArgumentError(f"{label} must be valid Unicode, got {name!r:.100}")


def column(label: str, values: Any, place: Place, as_decimals: bool = True) -> pa.Array:
    """What pandas counts as missing is null, and so is what a NumPy mask hides.

    With ``as_decimals``, a float32 or float16 becomes the float64 that prints as it does: 4.7, and
    not its exact value of 4.699999809265137.
    """
    if isinstance(values, set | frozenset):
        raise InvalidArgumentError(f"{label} must be a list, since a set has no order")
    _length(label, values)
    try:
        plain = _plain(from_polars(values))
    except _MISFIT as error:
        kind = f"{type(values).__name__} of {getattr(values, 'dtype', 'another type')}"
        raise InvalidArgumentError(f"{label} must be {_ANY_TYPE}, got {kind}") from error
    if as_decimals:
        plain = _with_decimals(plain)
    return (_of_objects if isinstance(plain, list) else _cast)(label, plain, place)


def compared(label: str, operator: str, values: Any) -> tuple[str, pa.Array]:
    """A filter's test, by which a float32 equals both its shortest decimal and its exact value.

    A row has the first if it was sent as a float32, and the second if its writer had widened it.
    """
    read = functools.partial(column, label, values, lambda row: "in the filter")
    decimals = read()
    if decimals.type != pa.float64() or decimals.equals(exact := read(as_decimals=False)):
        return operator, decimals
    both = pa.concat_arrays([decimals, exact.filter(pc.not_equal(decimals, exact))])
    if operator in ("$gte", "$lt"):
        return operator, both.sort()[:1]
    if operator in ("$gt", "$lte"):
        return operator, both.sort()[-1:]
    if operator in ("$eq", "$in"):
        return "$in", both
    return ("$nin", both) if operator in ("$ne", "$nin") else (operator, decimals)


def _plain(values: Any) -> Any:
    """A list, or an Arrow column that is not dictionary-encoded."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        is_encoded = pa.types.is_dictionary(values.type)
        return values.cast(values.type.value_type) if is_encoded else values
    if hasattr(values, "isna"):
        if values.dtype == object:
            return values.to_numpy(na_value=None).tolist()
        return _plain(pa.array(values, from_pandas=True))
    if hasattr(values, "__array__"):
        values = np.asanyarray(values)
        if values.ndim == 1 and values.dtype.kind in "biuf":
            return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))
        if values.dtype.kind not in "mM":  # `tolist` makes integers of nanoseconds.
            return values.tolist()
    return list(values)


def _with_decimals(values: Any) -> Any:
    if not isinstance(values, list):
        return _decimals(values)
    for kind in {np.float16, np.float32}.intersection(map(type, values)):
        narrow = np.array([value for value in values if type(value) is kind])
        wide = iter(_decimals(pa.array(narrow)).to_pylist())
        values = [next(wide) if type(value) is kind else value for value in values]
    return values


def _decimals(values: Any) -> Any:
    """By way of the shortest text that tells each value from its neighbours."""
    if values.type == pa.float32():
        return values.cast(pa.string()).cast(pa.float64())
    if values.type == pa.float16():  # Arrow prints these as it would a wider float.
        texts = values.to_numpy(zero_copy_only=False).astype(str)
        return pa.array(texts.astype(np.float64), mask=np.asarray(values.is_null()))
    return values


def _length(label: str, values: Any) -> int:
    """A lone string would otherwise be a column of its letters."""
    if hasattr(type(values), "columns"):
        raise InvalidArgumentError(f"{label} must be one column, got a {type(values).__name__}")
    if not isinstance(values, str | bytes | Mapping):
        with suppress(TypeError):  # Of a scalar, an iterator or a sparse matrix.
            return len(values)
    raise InvalidArgumentError(f"{label} must be a list of values, got {values!r:.100}")


def _word(kind: type) -> str | None:
    pandas = sys.modules.get("pandas")  # Another thread may be halfway through importing it.
    if kind in (type(getattr(pandas, name, None)) for name in ("NA", "NaT")):
        return "null"
    return next((word for word, classes in _CLASSES if issubclass(kind, classes)), None)


def _of_objects(label: str, values: list[Any], place: Place) -> pa.Array:
    """Arrow's own guess would take True for 1.0, and 5 for a time."""
    words = {kind: _word(kind) for kind in set(map(type, values))}
    if any(word == "null" and kind is not type(None) for kind, word in words.items()):
        values = [None if words[type(value)] == "null" else value for value in values]
    first = next((words[type(value)] for value in values if value is not None), "null")
    fitting = {"null", first, *(("int", "float") if first in ("int", "float") else ())} - {None}
    if not fitting.issuperset(words.values()):
        row = next(
            i for i, v in enumerate(values) if v is not None and words[type(v)] not in fitting
        )
        rule = f"of one type, {first}" if first and words[type(values[row])] else _ANY_TYPE
        raise InvalidArgumentError(f"{label} must be {rule}, got {values[row]!r:.100} {place(row)}")
    word = "float" if "float" in words.values() else str(first)

    def convert(some: Sequence[Any]) -> pa.Array:
        if word == "timestamp":
            some = [None if value is None else _microseconds(value) for value in some]
        return pa.array(some, ARROW_TYPES[word])

    return _converted(label, values, word, convert, place)


def _microseconds(value: Any) -> int | None:
    """Since 1970. A time with no zone is in UTC."""
    if hasattr(value, "to_datetime64"):  # That of pandas, with its nanoseconds.
        value = value.to_datetime64()
    elif getattr(value, "tzinfo", None) is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    exact = np.datetime64(value)
    if np.isnat(exact):
        return None
    rounded = exact.astype("datetime64[us]")
    if rounded.astype(exact.dtype) != exact:
        raise ValueError
    return int(rounded.astype(np.int64))


def _cast(label: str, values: Any, place: Place) -> pa.Array:
    if (word := _arrow_word(values.type)) is None:
        raise InvalidArgumentError(f"{label} must be {_ANY_TYPE}, got {values.type}")

    def convert(some: Any) -> pa.Array:
        cast = pc.cast(some, ARROW_TYPES[word])
        cast = cast.combine_chunks() if isinstance(cast, pa.ChunkedArray) else cast
        # Arrow's kernels disagree on whether a null list has items, and `take` leaves it none.
        has_null_lists = word == "string_list" and cast.null_count
        return cast.take(np.arange(len(cast))) if has_null_lists else cast

    return _converted(label, values, word, convert, place)


def _arrow_word(kind: pa.DataType) -> str | None:
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return "string_list" if _arrow_word(kind.value_type) in ("string", "null") else None
    tests = {
        "null": (types.is_null,),
        "bool": (types.is_boolean,),
        "int": (types.is_integer,),
        "float": (types.is_floating,),
        "string": (types.is_string, types.is_large_string, types.is_string_view),
        "timestamp": (types.is_timestamp, types.is_date),
    }
    return next((word for word, some in tests.items() if any(test(kind) for test in some)), None)


_RULES = {
    "int": "a 64-bit signed integer",
    "float": "a number that a float holds exactly",
    "string": "valid Unicode",
    "timestamp": "a time in whole microseconds",
    "string_list": "a list of strings",
}


def _converted(
    label: str, values: Any, word: str, convert: Callable[[Any], pa.Array], place: Place
) -> pa.Array:
    def attempt(some: Any) -> pa.Array | None:
        try:
            array = convert(some)
        except _MISFIT:
            return None
        return None if word == "string_list" and pc.list_flatten(array).null_count else array

    if (array := attempt(values)) is not None:
        return array
    # Arrow does not say which value it was, so halve the rows until one is left.
    start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if attempt(values[start:middle]) is None else (middle, stop)
    got = values[start]
    shown = (
        got.cast(pa.string()).as_py() if word == "timestamp" and isinstance(got, pa.Scalar) else got
    )
    shown = shown.as_py() if isinstance(shown, pa.Scalar) else shown
    raise InvalidArgumentError(f"{label} must be {_RULES[word]}, got {shown!r:.100} {place(start)}")
