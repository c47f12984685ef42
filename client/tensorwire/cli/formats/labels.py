"""Gives a file's ids and fields their types. Text has none, and JSON has none for a time."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from tensorwire.cli.formats.arrow import BATCH_ROWS
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.errors import InvalidArgumentError

# With a leading zero or a plus, digits are a code or a telephone number, and stay text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_FLOAT = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?|inf|nan)", re.IGNORECASE)
# A field of floats also takes .5, 5. and +5, which are no reason to make a new one.
_ANY_FLOAT = re.compile(
    r"[-+]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf|nan)", re.IGNORECASE
)
# Python would take any character for the T, as in the code 2024-03-01-0001, and drop nanoseconds.
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d([.,]\d{1,6}0*)?)?( ?(Z|[-+][\d:]+))?)?", re.ASCII
)
# It needs its commas, since Python would read NumPy's ['a' 'b'] as ['ab'].
_STRING = r"""('([^'\\]|\\.)*'|"([^"\\]|\\.)*")"""
_STRING_LIST = re.compile(rf"\[\s*({_STRING}\s*(,\s*{_STRING}\s*)*)?\]")


def integer(text: str) -> int:
    if not (_INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63):
        raise ValueError(text)
    return int(text)


def timestamp(text: str) -> datetime:
    """ISO 8601, in UTC unless it has an offset."""
    if not _TIME.fullmatch(text):
        raise ValueError(text)
    time = datetime.fromisoformat(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _float(text: str, pattern: re.Pattern[str] = _FLOAT) -> float:
    if not pattern.fullmatch(text):
        raise ValueError(text)
    value, whole = float(text), text.removeprefix("+").removesuffix(".")
    rounded = _INTEGER.fullmatch(whole) and int(whole) != value
    if rounded or (math.isinf(value) and text[-1].isdigit()):
        raise ValueError(text)
    return value


def _whole(number: Any, bits: int = 53) -> int:
    """Pandas makes floats of integers if one is missing, and may round those of more ``bits``."""
    is_exact = isinstance(number, float) and number.is_integer() and abs(number) < 2**bits
    if not (is_exact or type(number) is int):
        raise ValueError(number)
    return int(number)


def _whole_cell(text: str) -> int:
    digits, point, fraction = text.partition(".")
    if fraction.strip("0"):
        raise ValueError(text)
    return _whole(float(integer(digits))) if point else integer(digits)


def _string_list(text: str) -> Any:
    """As JSON or Python writes one. They differ in their escapes."""
    if not _STRING_LIST.fullmatch(text := text.strip()):
        raise ValueError(text)
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def _bool(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


# In the order in which they are tried, by the names of a collection's types.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": integer,
    "float": _float,
    "bool": _bool,
    "timestamp": timestamp,
}
# For a field that has its type already, so that nothing is guessed.
_FIELD_PARSERS: dict[str, Callable[[str], Any]] = _PARSERS | {
    "int": _whole_cell,
    "float": partial(_float, pattern=_ANY_FLOAT),
    "string_list": _string_list,
}


def ids(contents: Contents, kind: str | None = None) -> Any:
    """An Arrow column. Cells are integers if all can be, unless the collection's ``kind`` says."""
    import pyarrow as pa

    column = contents.ids
    if contents.cells:
        column = [cell or None for cell in column]
        if kind == "int":
            column = _parsed("the ids", column, kind, integer)
        elif kind != "string":
            column = _inferred(column, ["int"])
    column = _checked("the ids", column) if isinstance(column, list) else column
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.null_count:
        raise CommandError(f"row {column.is_null().to_pylist().index(True)} has no id")
    if not (pa.types.is_integer(column.type) or isinstance(column[0].as_py(), str)):
        raise CommandError(f"the ids must be integers or strings, got {column.type}")
    return column


def field(contents: Contents, name: str, kind: str | None = None) -> Any:
    """An Arrow column, of the type ``kind`` that the field has, or else of the first that fits."""
    import pyarrow as pa

    what, values = f"field {quoted(name)}", contents.fields[name]
    if not isinstance(values, list):
        if kind != "int" or not pa.types.is_floating(values.type):
            # In pieces, since a whole file's text may be more than one array holds.
            for start in range(0, len(values), BATCH_ROWS):
                _checked(what, values[start : start + BATCH_ROWS], start)
            return values
        bits = np.finfo(f"f{values.type.byte_width}").nmant + 1
        floats = values.cast(pa.float64()).to_pylist()
        return _checked(what, _parsed(what, floats, kind, partial(_whole, bits=bits)))
    if contents.cells:
        values = [cell or None for cell in values]
    if not all(isinstance(value, str | None) for value in values):
        values = _parsed(what, values, kind, _whole) if kind == "int" else values
    elif kind in _FIELD_PARSERS and (contents.cells or kind == "timestamp"):
        values = _parsed(what, values, kind, _FIELD_PARSERS[kind])
    elif kind != "string":
        values = _inferred(values, list(_PARSERS) if contents.cells else ["timestamp"])
    return _checked(what, values)


def _checked(what: str, values: Any, first_row: int = 0) -> Any:
    from tensorwire.collection.columns import column

    try:
        return column(what, values, lambda row: f"in row {first_row + row}")
    except InvalidArgumentError as error:
        raise CommandError(str(error)) from None


def _inferred(texts: list[str | None], candidates: list[str]) -> list[Any]:
    for kind in candidates:
        try:
            return [None if text is None else _PARSERS[kind](text) for text in texts]
        except (ValueError, OverflowError):
            continue
    return texts


def _parsed(what: str, given: list[Any], kind: str, parse: Callable[[Any], Any]) -> list[Any]:
    values: list[Any] = []
    try:
        for value in given:
            values.append(None if value is None else parse(value))
    except (ValueError, OverflowError, SyntaxError):
        raise CommandError(
            f"{what} must be of the collection's type, {kind}, "
            f"got {reprlib.repr(value)} in row {len(values)}"
        ) from None
    return values
