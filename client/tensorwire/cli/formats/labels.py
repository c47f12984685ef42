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
from tensorwire.cli.formats.numbers import (
    EXACT_LIMIT,
    BadValueError,
    Notation,
    first,
    matches,
    number,
)
from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.text import as_text, plain_values
from tensorwire.collection import columns, json_text
from tensorwire.collection.columns import Place
from tensorwire.collection.types import ARROW_TYPES, JSON
from tensorwire.errors import InvalidArgumentError

LEAVE_OUT = "to leave it out, name the other fields with --fields"
# Checks go in pieces, since a whole file may be more than memory or one array holds.
CHECKED_ROWS = 4096
# With a leading zero or a plus, digits are a code or a telephone number, and stay text.
_INTEGER = r"0|-?[1-9][0-9]*"
# Also with thousands separators, a currency or a unit, so that those are refused and not text.
_NUMBER = (
    r"[-−($€£]*((0|[1-9]\d*|[1-9]\d{0,2}([.,'\pZ]\d{3})+)([.,]\d+)?|(\+\d+)?[.,]\d+)"
    r"(e-\d+|e\+?([0-2]?\d?\d|30\d))?([-)%]|\pZ[^\d\pZ]{1,3})?|-?(inf|infinity|nan)"
)
_FRACTION = r"-?\d*[.,]\d*[1-9].*|-?\d+e-\d+"
# How R, PostgreSQL, spreadsheets and others write null. In a column of strings they are text.
_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"]
# Spreadsheets count days from 1900, so these are the years from 1982 to 2036.
_SERIAL, _DAY_NAME = r"[34]\d{4}", re.compile(r"(?i)(\b|_)(date|day)(\b|_)")
_BOOLS = ["false", "true", "f", "t", "no", "yes", "0", "1"]
# It needs its commas, since Python would read NumPy's ['a' 'b'] as ['ab'].
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_POSTGRES_ITEM = r'"(?:[^"\\]|\\.)*"|(?!NULL[,}])[^\s"{},\\][^"{},\\]*'


def typed(
    name: str, values: Any, options: ReadOptions, notation: Notation | None, place: Place
) -> Any:
    """An Arrow column, from one or from JSON's values. With a ``notation`` they are cells.

    One of the type `JSON` has each value's text. Bytes of any other kind are ``large_binary``.
    """
    kind = stated = options.field_types.get(name) or options.stored_types.get(name)
    is_json, is_told = isinstance(values, list), name in options.field_types
    if is_told and kind != "json" and not notation:
        values = list(map(as_text, values if is_json else plain_values(values)))
        notation = Notation("point")
    column = values
    if isinstance(values, list):
        column = as_field(name, values, place, kind, is_id=name == options.id)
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
    if kind == "int" and not is_told and name != options.id and _has_fraction(column):
        kind = "float"  # The server widens the field, unless it was declared.
    try:
        if not is_json and (column.type == JSON or (kind == "json" and _has_bytes(column))):
            return _parsed(
                column, "json", lambda text: _as_json(json_text.loads(text.decode())), []
            )
        if kind == "json" and not (is_text(column) and (notation or is_told)):
            return as_field(name, column, place, kind)
        if kind == "int" and pa.types.is_floating(column.type):
            bits = np.finfo(f"f{column.type.byte_width}").nmant + 1
            return _parsed(column.cast(pa.float64()), kind, partial(_int, bits=bits), [])
        if kind == "timestamp" and is_text(column):
            return _times(column, options.date_format, nulls)
        if (notation is None and kind != "json") or kind not in _PARSERS:
            return column
        if notation and kind == "float":  # Between commas, "1,5" may as well be two numbers.
            decimal = notation.decimal or ("point" if notation.delimiter == "," else None)
            column = replace(notation, decimal=decimal).with_points(column)
        return _parsed(column, kind, _PARSERS[kind], nulls, distinct=kind == "float" and not stated)
    except BadValueError as error:
        fix = LEAVE_OUT if stated else f"a stated type settles it, as in --field-type {name}=string"
        where = f"column {quoted(name)}, {place(error.index)}"
        raise CommandError(f"{where}: {error}; {fix}") from None


def places(ids: Any) -> Place:
    """Words a row of a file for an error, with its id if it has one."""

    def place(row: int) -> str:
        known = None if ids is None else ids[row].as_py()
        return f"row {row}" if known is None else f"row {row} (id {quoted(known)})"

    return place


def as_field(
    name: str, values: Any, place: Place, kind: str | None = None, *, is_id: bool = False
) -> Any:
    """A list or an Arrow column, in one type that a collection has. Its field's is ``kind``."""
    label, step = f"column {quoted(name)}", CHECKED_ROWS
    if isinstance(values, list):
        classes, step = set(map(type, values)) - {type(None)}, max(len(values), 1)
        may_be_json = bool(classes & {list, dict}) and not (kind and len(classes) > 1)
        if classes == {int, float} and kind != "json":
            values = [float(v) if type(v) is int and abs(v) <= EXACT_LIMIT else v for v in values]
    else:
        may_be_json = pa.types.is_nested(values.type)

    def piece(start: int) -> Any:
        some, one_type = values[start : start + step], not may_be_json and kind != "json"
        return columns.column(label, some, lambda r: f"in {place(start + r)}", one_type=one_type)

    try:
        pieces = list(map(piece, range(0, len(values), step)))
    except InvalidArgumentError as error:
        if is_id:  # They can be neither JSON nor left out.
            fix = f"; pass --field-type {name}=string" * ("Unicode" not in str(error))
            raise CommandError(f"{error}{fix}") from None
        is_mixed = "must be of one type" in str(error) and not kind
        fix = f"pass --field-type {name}=json or {name}=string, or " * is_mixed
        raise CommandError(f"{error}; {fix}{LEAVE_OUT}") from None
    types = {each.type for each in pieces} - {pa.null()}
    if kind == "json" or len(types) > 1:
        return pa.chunked_array(map(_json_column, pieces), JSON)
    common = next(iter(types), pa.null())
    return pa.chunked_array([each.cast(common) for each in pieces], common)


def _json_column(column: Any) -> Any:
    return column if column.type == JSON else pa.array(map(_as_json, plain_values(column)), JSON)


def _as_json(value: Any) -> bytes | None:
    return None if value is None else json_text.dumps(value)


def _has_bytes(column: Any) -> bool:
    return bool(column.type == pa.large_binary())


def _has_fraction(column: Any) -> bool:
    if pa.types.is_floating(column.type):
        wide = column.cast(pa.float64())
        return bool(pc.any(pc.greater(wide, pc.floor(wide))).as_py())
    return is_text(column) and bool(pc.any(matches(column, _FRACTION)).as_py())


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


def _int_list(text: str) -> list[int]:
    """In the brackets of JSON, NumPy or PostgreSQL."""
    if (text := text.strip())[:1] + text[-1:] not in ("[]", "{}"):
        raise ValueError
    return (
        list(map(_int, re.split(r"\s*,\s*|\s+", inside))) if (inside := text[1:-1].strip()) else []
    )


def _json(text: str) -> bytes | None:
    """As JSON or Python writes a value. What starts like no object, array or string is text."""
    with suppress(ValueError):
        return _as_json(json_text.loads(text))
    return _as_json(ast.literal_eval(text) if text.lstrip()[:1] in ("{", "[", '"') else text)


_PARSERS: dict[str | None, Callable[[str], Any]] = {
    "int": _int,
    "float": _float,
    "bool": lambda text: _BOOLS.index(text.lower()) % 2 == 1,
    "string_list": _string_list,
    "int_list": _int_list,
    "json": _json,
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
        except (ValueError, OverflowError, SyntaxError, TypeError, RecursionError):
            problem = f"is not of the type {kind}"
        raise BadValueError(pc.index(positions, len(values)).as_py(), f"{quoted(cell)} {problem}")
    return pa.array(values, ARROW_TYPES[kind]).take(positions)
