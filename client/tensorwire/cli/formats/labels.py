"""Gives a file's ids and fields their types. Text has none, and JSON has none for a time."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from tensorwire.cli.formats.source import Contents
from tensorwire.cli.problem import CommandError, quoted

# With a leading zero or a plus, digits are a code or a telephone number, and stay text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_FLOAT = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?|inf|nan)", re.IGNORECASE)
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


def integer(text: str) -> int:
    if not (_INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63):
        raise ValueError(text)
    return int(text)


def timestamp(text: str) -> datetime:
    """ISO 8601, in UTC unless it has an offset."""
    if not _DATE.match(text):
        raise ValueError(text)
    time = datetime.fromisoformat(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _float(text: str) -> float:
    if not _FLOAT.fullmatch(text) or (_INTEGER.fullmatch(text) and int(text) != float(text)):
        raise ValueError(text)
    return float(text)


def _bool(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


# In the order in which they are tried, by the names of a collection's types.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": integer,
    "float": _float,
    "bool": _bool,
    "timestamp": timestamp,
}


def ids(contents: Contents, kind: str | None = None) -> Any:
    """An Arrow column. Cells are integers if all can be, unless the collection's ``kind`` says."""
    import pyarrow as pa

    if contents.cells:
        column = _column("the ids", [cell or None for cell in contents.ids], kind, ["int"])
    else:
        column = _column("the ids", contents.ids, None, [])
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.null_count:
        raise CommandError(f"row {column.is_null().to_pylist().index(True)} has no id")
    if not (pa.types.is_integer(column.type) or isinstance(column[0].as_py(), str)):
        raise CommandError(f"the ids must be integers or strings, got {column.type}")
    return column


def field(contents: Contents, name: str, kind: str | None = None) -> Any:
    """An Arrow column, of the type ``kind`` that the field has, or else of the first that fits."""
    what, column = f"field {quoted(name)}", contents.fields[name]
    if contents.cells:
        return _column(what, [cell or None for cell in column], kind, list(_PARSERS))
    return _column(what, column, kind if kind in ("timestamp", "string") else None, ["timestamp"])


def _column(what: str, values: Any, kind: str | None, candidates: list[str]) -> Any:
    import pyarrow as pa

    if not isinstance(values, list):
        return values
    if all(isinstance(value, str | None) for value in values):
        if kind in (None, "null"):
            values = _inferred(values, candidates)
        elif kind != "string":
            values = _parsed(what, values, str(kind))
    try:
        return pa.array(values)
    except (ValueError, TypeError, OverflowError) as error:
        raise CommandError(f"{what} must be of one type, within 64 bits: {error}") from None


def _inferred(texts: list[str | None], candidates: list[str]) -> list[Any]:
    for kind in candidates:
        try:
            return [None if text is None else _PARSERS[kind](text) for text in texts]
        except (ValueError, OverflowError):
            continue
    return texts


def _parsed(what: str, texts: list[str | None], kind: str) -> list[Any]:
    parse = json.loads if kind == "string_list" else _PARSERS[kind]
    values: list[Any] = []
    try:
        for text in texts:
            values.append(None if text is None else parse(text))
    except (ValueError, OverflowError, RecursionError):
        raise CommandError(
            f"{what} must be of the collection's type, {kind}, "
            f"got {quoted(str(text))} in row {len(values)}"
        ) from None
    return values
