"""Reads a caller's list, array or series as an Arrow array of one of the field types.

Values that no other type keeps as they were given become JSON. The server, which knows the field,
then decides whether they fit.
"""

import datetime
import decimal
import functools
import itertools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection import json_text
from tensorwire.collection.plain import Values
from tensorwire.collection.types import ARROW_TYPES, JSON, as_values
from tensorwire.errors import InvalidArgumentError
from tensorwire.frames import from_polars

# Words a row for an error, as in "of id 'a'".
Place: TypeAlias = Callable[[int], str]

# The first that fits decides, as a bool is also an int, and so is NumPy's duration.
_CLASSES: tuple[tuple[str | None, tuple[type, ...]], ...] = (
    (None, (np.timedelta64,)),
    ("bool", (bool, np.bool_)),
    ("int", (int, np.integer)),
    ("float", (float, np.floating)),
    ("string", (str,)),
    ("timestamp", (datetime.date, np.datetime64)),
    ("list", (list, tuple, np.ndarray)),
    ("json", (Mapping,)),
)
_ANY_TYPE = "a boolean, an integer, a float, a string, a timestamp, a list or a dictionary"
# JSON holds what these do not: an integer past 64 bits, and a list with a null.
_ELSE_JSON = ("int", "string_list", "int_list")
# What Arrow, NumPy and pandas raise for a value that does not convert.
_MISFIT = (pa.ArrowException, ValueError, TypeError, OverflowError, NotImplementedError)


def column(
    label: str, values: Any, place: Place, as_decimals: bool = True, one_type: bool = False
) -> pa.Array:
    """What pandas counts as missing is null, and so is what a NumPy mask hides.

    With ``one_type``, as for ids, what only JSON could hold is refused.
    With ``as_decimals``, a float32 or float16 becomes the float64 that prints as it does: 4.7, and
    not its exact value of 4.699999809265137.
    """
    if isinstance(values, set | frozenset):
        raise InvalidArgumentError(f"{label} must be a list, since a set has no order")
    length(label, values)
    try:
        plain = _plain(from_polars(values))
    except _MISFIT as error:
        kind = f"{type(values).__name__} of {getattr(values, 'dtype', 'another type')}"
        raise InvalidArgumentError(f"{label} must be {_ANY_TYPE}, got {kind}") from error
    if as_decimals:
        plain = _with_decimals(plain)
    elif isinstance(plain, list):
        plain = [float(each) if type(each) in (np.float16, np.float32) else each for each in plain]
    return (_of_objects if isinstance(plain, list) else _cast)(label, plain, place, one_type)


def compared(label: str, operator: str, values: Any) -> tuple[str, Values]:
    """A filter's test, by which a float32 equals both its shortest decimal and its exact value.

    A row has the first if it was sent as a float32, and the second if its writer had widened it.
    """
    read = functools.partial(column, label, values, lambda row: "in the filter")
    decimals = as_values(read())
    if decimals.word not in ("float", "json"):
        return operator, decimals
    exact = as_values(read(as_decimals=False)).items
    if not (more := [e for e, d in zip(exact, decimals.items, strict=True) if e != d and e == e]):
        return operator, decimals
    both = (*decimals.items, *more)
    if operator in ("$gte", "$lt", "$gt", "$lte"):
        return operator, Values("float", ((min if operator in ("$gte", "$lt") else max)(both),))
    widened = {"$eq": "$in", "$in": "$in", "$ne": "$nin", "$nin": "$nin"}.get(operator)
    return (widened, Values(decimals.word, both)) if widened else (operator, decimals)


def _plain(values: Any) -> Any:
    """A list, or an Arrow column that is not dictionary-encoded."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        if getattr(values.type, "extension_name", None) == "arrow.json":
            return values.cast(values.type.storage_type).cast(JSON)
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


def length(label: str, values: Any) -> int:
    """A lone string would otherwise be a column of its letters."""
    if hasattr(type(values), "columns"):
        raise InvalidArgumentError(f"{label} must be one column, got a {type(values).__name__}")
    if not isinstance(values, str | bytes | Mapping):
        with suppress(TypeError):  # Of a scalar, an iterator or a sparse matrix.
            return len(values)
    raise InvalidArgumentError(f"{label} must be a list of values, got {values!r:.100}")


def _word(kind: type) -> str | None:
    if json_text.is_null(kind):
        return "null"
    return next((word for word, classes in _CLASSES if issubclass(kind, classes)), None)


def _words(values: Any) -> set[str | None]:
    return set(map(_word, set(map(type, values))))


def _of_objects(label: str, values: list[Any], place: Place, one_type: bool) -> pa.Array:
    """Arrow's own guess would take True for 1.0, and 5 for a time."""
    values = _standard(label, values, place)
    words = _words(values) - {"null"}
    if "float" in words and not words <= {"int", "float"}:
        values = [None if isinstance(v, float | np.floating) and v != v else v for v in values]
        words = _words(values) - {"null"}
    if None in words or (len(words) > 1 and (one_type or "timestamp" in words)):
        each = [_word(type(value)) for value in values]
        first = next(word for word in each if word != "null")
        row = next(i for i, word in enumerate(each) if word is None or word not in ("null", first))
        rule = f"of one type, {first}" if each[row] else _ANY_TYPE
        raise _refusal(label, rule, values[row], place(row))
    word = "json" if len(words) > 1 else str(next(iter(words), "null"))
    if word == "list":
        word = _list_word(values)
    if word == "json":
        return pa.array(_each(label, values, json_text.dumps, place), JSON)

    def convert(some: Sequence[Any]) -> pa.Array:
        if word == "timestamp":
            some = [None if value is None else _microseconds(value) for value in some]
        return pa.array(some, ARROW_TYPES[word])

    if word in _ELSE_JSON and not one_type:
        with suppress(*_MISFIT):
            return convert(values)
        return pa.array(_each(label, values, json_text.dumps, place), JSON)
    return _converted(label, values, word, convert, place)


def _standard(label: str, values: list[Any], place: Place) -> list[Any]:
    """With None for each kind of null, strings for UUIDs and paths, and floats for decimals."""
    changes: dict[type, Callable[[Any], Any]] = {}
    for kind in set(map(type, values)) - {type(None)}:
        if json_text.is_null(kind):
            changes[kind] = lambda value: None
        elif issubclass(kind, json_text.AS_STRINGS):
            changes[kind] = str
        elif issubclass(kind, decimal.Decimal):
            changes[kind] = json_text.as_float
    if not changes:
        return values
    return _each(label, values, lambda v: changes[type(v)](v) if type(v) in changes else v, place)


def _list_word(lists: list[Any]) -> str:
    try:
        words = _words(itertools.chain.from_iterable(each for each in lists if each is not None))
    except TypeError:  # An array with no axes.
        return "json"
    return "string_list" if words <= {"string"} else "int_list" if words == {"int"} else "json"


def _each(label: str, values: list[Any], convert: Callable[[Any], Any], place: Place) -> list[Any]:
    """``convert`` raises a ValueError that says what a value must be."""
    converted: list[Any] = []
    try:
        for value in values:
            converted.append(None if value is None else convert(value))
    except ValueError as rule:
        raise _refusal(label, rule, values[len(converted)], place(len(converted))) from None
    return converted


def _refusal(label: str, rule: object, value: Any, place: str) -> InvalidArgumentError:
    """`repr` alone would walk all of a value that is too large or too deep."""
    short = reprlib.Repr()
    short.maxlevel, short.maxstring, short.maxother, short.maxlong = 3, 100, 100, 100
    try:
        shown = short.repr(value)
    except ValueError:  # Python prints no integer of thousands of digits.
        shown = "a longer one"
    return InvalidArgumentError(f"{label} must be {rule}, got {shown:.100} {place}")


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


def _cast(label: str, values: Any, place: Place, one_type: bool) -> pa.Array:
    kind, word = values.type, _arrow_word(values.type)

    def convert(some: Any) -> pa.Array:
        cast = pc.cast(some, ARROW_TYPES["string" if word == "json" else str(word)])
        cast = cast.combine_chunks() if isinstance(cast, pa.ChunkedArray) else cast
        if not pa.types.is_list(cast.type):
            return cast.view(JSON) if word == "json" else cast
        # Arrow's kernels disagree on whether a null list has items, and `take` leaves it none.
        cast = cast.take(np.arange(len(cast))) if cast.null_count else cast
        if cast.flatten().null_count:
            raise ValueError
        return cast

    if word in _ELSE_JSON:
        with suppress(*_MISFIT):
            return convert(values)
    elif word is not None:
        return _converted(label, values, word, convert, place)
    is_uuid = getattr(kind, "extension_name", None) == "arrow.uuid"
    if word or is_uuid or pa.types.is_nested(kind) or pa.types.is_decimal(kind):
        with suppress(*_MISFIT):  # Such as a time that Python cannot hold.
            values = [_as_written(value, kind) for value in values.to_pylist()]
    if not isinstance(values, list):
        raise InvalidArgumentError(f"{label} must be {_ANY_TYPE}, got {kind}")
    return _of_objects(label, values, place, one_type)


def _as_written(value: Any, kind: Any) -> Any:
    """Within a nested value, Arrow gives a map as pairs, and a float32 with all its digits."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {field.name: _as_written(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        pairs = [(key, _as_written(item, kind.item_type)) for key, item in value]
        return dict(pairs) if _arrow_word(kind.key_type) == "string" else pairs
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return np.float32(value) if kind == pa.float32() else value


def _arrow_word(kind: pa.DataType) -> str | None:
    types = pa.types
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lists = {"null": "string_list", "string": "string_list", "int": "int_list"}
        return lists.get(_arrow_word(kind.value_type) or "")
    tests = {
        "null": (types.is_null,),
        "bool": (types.is_boolean,),
        "int": (types.is_integer,),
        "float": (types.is_floating,),
        "string": (types.is_string, types.is_large_string, types.is_string_view),
        "timestamp": (types.is_timestamp, types.is_date),
        "json": (types.is_binary,),
    }
    return next((word for word, some in tests.items() if any(test(kind) for test in some)), None)


_RULES = {
    "int": "a 64-bit signed integer",
    "float": "a number that a float holds exactly",
    "timestamp": "a time in whole microseconds",
}


def _converted(
    label: str, values: Any, word: str, convert: Callable[[Any], pa.Array], place: Place
) -> pa.Array:
    def attempt(some: Any) -> pa.Array | None:
        try:
            return convert(some)
        except _MISFIT:
            return None

    if (array := attempt(values)) is not None:
        return array
    # Arrow does not say which value it was, so halve the rows until one is left.
    start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if attempt(values[start:middle]) is None else (middle, stop)
    if isinstance(got := values[start], pa.Scalar):
        got = (got.cast(pa.string()) if word == "timestamp" else got).as_py()
    raise _refusal(label, _RULES.get(word, "valid Unicode"), got, place(start))
