"""Gives a file's ids and fields their types. Text has none, and JSON has none for a time.

A type is settled for the whole column, and then every cell must be of it.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.cli.formats import times
from tensorwire.cli.formats.numbers import BadValueError, Notation, first, matches, number
from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.text import as_text, plain_values
from tensorwire.collection import columns
from tensorwire.collection.types import ARROW_TYPES
from tensorwire.errors import InvalidArgumentError

LEAVE_OUT = "to leave it out, name the other fields with --fields"
# With a leading zero or a plus, digits are a code or a telephone number, and stay text.
_INTEGER = r"0|-?[1-9][0-9]*"
# Also with thousands separators, a currency or a unit, so that those are refused and not text.
_NUMBER = (
    r"[-−($€£]*((0|[1-9]\d*|[1-9]\d{0,2}([.,'\pZ]\d{3})+)([.,]\d+)?|(\+\d+)?[.,]\d+)"
    r"(e-\d+|e\+?([0-2]?\d?\d|30\d))?([-)%]|\pZ[^\d\pZ]{1,3})?|-?(inf|infinity|nan)"
)
# How R, PostgreSQL, spreadsheets and others write null. In a column of strings they are text.
_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"]
# Spreadsheets count days from 1900, so these are the years from 1982 to 2036.
_SERIAL, _DAY_NAME = r"[34]\d{4}", re.compile(r"(?i)(\b|_)(date|day)(\b|_)")
_BOOLS = ["false", "true", "f", "t", "no", "yes", "0", "1"]
# It needs its commas, since Python would read NumPy's ['a' 'b'] as ['ab'].
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_POSTGRES_ITEM = r'"(?:[^"\\]|\\.)*"|(?!NULL[,}])[^\s"{},\\][^"{},\\]*'


def typed(name: str, values: Any, options: ReadOptions, notation: Notation | None) -> Any:
    """An Arrow column, from one or from JSON's values. With a ``notation`` they are cells."""
    kind = stated = options.field_types.get(name) or options.stored_types.get(name)
    is_json = isinstance(values, list)
    if name in options.field_types and not notation:
        values = list(map(as_text, values if is_json else plain_values(values)))
        notation = Notation("point")
    column = checked(name, values) if isinstance(values, list) else values
    if column.null_count == len(column):
        return pa.nulls(len(column))
    if name == options.id and not kind:
        kind = "int" if notation and _are_integers(column) else "string"
    elif not kind and (notation or is_json):
        kind = guessed(column, options.date_format, cells=bool(notation))
        if kind == "int" and _DAY_NAME.search(name) and pc.all(matches(column, _SERIAL)).as_py():
            raise CommandError(
                f"column {quoted(name)} may hold a spreadsheet's numbers for days; "
                f"save them as dates, or pass --field-type {name}=int"
            )
    nulls = _NULLS if stated else [""]
    try:
        if kind == "int" and pa.types.is_floating(column.type):
            bits = np.finfo(f"f{column.type.byte_width}").nmant + 1
            return _parsed(column.cast(pa.float64()), kind, partial(_int, bits=bits), [])
        if kind == "timestamp" and is_text(column):
            return _times(column, options.date_format, nulls)
        if notation is None or kind not in _PARSERS:
            return column
        if kind == "float":  # Between commas, "1,5" may as well be two numbers.
            decimal = notation.decimal or ("point" if notation.delimiter == "," else None)
            column = replace(notation, decimal=decimal).with_points(column)
        return _parsed(column, kind, _PARSERS[kind], nulls, distinct=kind == "float" and not stated)
    except BadValueError as error:
        fix = LEAVE_OUT if stated else f"a stated type settles it, as in --field-type {name}=string"
        raise CommandError(f"column {quoted(name)}, row {error.index}: {error}; {fix}") from None


def checked(name: str, values: Any, first_row: int = 0) -> Any:
    """``values`` as an Arrow array of a type that a collection has."""
    try:
        return columns.column(f"column {quoted(name)}", values, lambda r: f"in row {first_row + r}")
    except InvalidArgumentError as error:
        raise CommandError(f"{error}; pass --field-type {name}=string, or {LEAVE_OUT}") from None


def is_text(column: Any) -> bool:
    return column.type in (pa.string(), pa.large_string())


def guessed(column: Any, date_format: str | None = None, *, cells: bool = False) -> str | None:
    """The type that text looks like. It may still be refused as that."""
    if not is_text(column):
        return None
    texts = column.filter(pc.invert(pc.is_in(column, pa.array(_NULLS)))).drop_null()
    if cells and pc.all(matches(texts, _INTEGER)).as_py():
        return "int" if _are_integers(texts) else "string"
    for kind, pattern in {"float": _NUMBER, "bool": "true|false"}.items():
        if cells and pc.all(matches(texts, pattern)).as_py():
            return kind
    with suppress(ValueError, IndexError):
        if date_format and times.formatted(texts[0].as_py(), date_format):
            return "timestamp"
    # One stray cell must not make text of dates, since text compares without an error.
    return "timestamp" if (pc.mean(matches(texts, times.ANY)).as_py() or 0) > 0.5 else "string"


def _are_integers(cells: Any) -> bool:
    with suppress(pa.ArrowInvalid):  # Past 64 bits, only text keeps their digits.
        return bool(pc.all(matches(cells, _INTEGER)).as_py() and len(cells.cast(pa.int64())))
    return False


def _int(value: Any, bits: int = 53) -> int:
    """Pandas makes floats of integers if one is missing, and may round those of more ``bits``."""
    if not (parts := re.fullmatch(rf"({_INTEGER})(\.0*)?", str(value))):
        raise ValueError
    if not -(2**63) <= (whole := int(parts[1])) < 2**63 or (parts[2] and abs(whole) >= 2**bits):
        raise ValueError
    return whole


def _float(text: str) -> float:
    value = number(text.removesuffix("."))
    overflows = value in (np.inf, -np.inf) and text[-1].isdigit()
    if overflows or isinstance(value, str) or (isinstance(value, int) and value != float(value)):
        raise ValueError
    return float(value)


def _string_list(text: str) -> Any:
    """As PostgreSQL, JSON or Python writes one. They differ in their escapes."""
    if re.fullmatch(rf"\{{(({_POSTGRES_ITEM})(, *({_POSTGRES_ITEM}))*)?\}}", text := text.strip()):
        items = re.findall(_POSTGRES_ITEM, text)
        return [re.sub(r"\\(.)", r"\1", s[1:-1]) if s[0] == '"' else s.strip() for s in items]
    if not re.fullmatch(rf"\[\s*(({_STRING})\s*(,\s*({_STRING})\s*)*)?\]", text):
        raise ValueError
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(text)


_PARSERS: dict[str | None, Callable[[str], Any]] = {
    "int": _int,
    "float": _float,
    "bool": lambda text: _BOOLS.index(text.lower()) % 2 == 1,
    "string_list": _string_list,
}


def _times(column: Any, date_format: str | None, nulls: list[str]) -> Any:
    """As ISO 8601, by ``date_format``, or in the one order of day, month and year that fits."""
    parsers = [partial(times.spelled, order=order) for order in times.DAY_ORDERS]
    if date_format or pc.all(matches(column, times.ISO)).as_py():
        parsers = [partial(times.formatted, form=date_format)]
    readings, faults = [], []
    for parse in parsers:
        try:
            readings.append(_parsed(column, "timestamp", parse, nulls))
        except BadValueError as error:
            faults.append(error)
    if not readings:
        fault = max(faults, key=lambda error: error.index)
        is_fine = re.search(r":\d\d[.,]\d{7}", column[fault.index].as_py())
        fix = "which has no nanoseconds" if is_fine else "pass its --date-format, such as %d/%m/%y"
        raise BadValueError(fault.index, f"{fault}{',' if is_fine else ';'} {fix}")
    if (row := first(pc.not_equal(readings[0], readings[-1]))) is not None:
        problem = "may have the day or the month first; pass --date-format %d/%m/%Y or %m/%d/%Y"
        raise BadValueError(row, f"{quoted(column[row].as_py())} {problem}")
    return readings[0]


def _parsed(
    column: Any, kind: Any, parse: Callable[[Any], Any], nulls: list[str], distinct: bool = False
) -> Any:
    """Each different cell is parsed once. With ``distinct``, no two may give one number."""
    positions = pc.index_in(column, cells := pc.unique(column))
    values: list[Any] = []
    seen: dict[str, str] = {}
    for cell in cells.to_pylist():
        try:
            value = None if cell is None or cell in nulls else parse(cell)
            if not distinct or value is None or seen.setdefault(str(value), cell) == cell:
                values.append(value)
                continue
            problem = f"would be the same number as {quoted(seen[str(value)])}"
        except (ValueError, OverflowError, SyntaxError):
            problem = f"is not of the type {kind}"
        raise BadValueError(pc.index(positions, len(values)).as_py(), f"{quoted(cell)} {problem}")
    return pa.array(values, ARROW_TYPES[kind]).take(positions)
