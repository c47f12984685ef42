"""Results as text: every digit for programs, and an aligned excerpt for people."""

import csv
import json
import math
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
import numpy as np
from tqdm import tqdm

from tensorwire.cli.problem import printable
from tensorwire.results import Array, StoredTensor

SCREEN_ROWS = 40
# NumPy holds each number's text in 128 bytes, so this many are converted at a time.
CELLS_AT_ONCE = 1 << 16
GAP = "  "
SCREEN_CELL = 48
# Of JSON Lines: the types of the fields whose values would pass for another's.
TYPES_KEY = "$types"
# A field of such a name would hide a column of the results.
_RESERVED = re.compile(r"(field\.)*(query|query_id|rank|index|id|distance|score|vector)")
# A spreadsheet takes this for a formula. With the 's in it, the guard can be told from the text.
_FORMULA = re.compile(r"'*\s*[-=+@]")
# Control characters but tab and line feed become _x001B_ and so on, as in Excel's own files.
_CODE = "_x00(0[0-8B-F]|[189][0-9A-F]|[57]F)_"
_CONTROL = re.compile(rf"[\x00-\x08\x0b-\x1f\x7f-\x9f]|_(?={_CODE[1:-1]})")
_json = json.JSONEncoder(ensure_ascii=False, default=str).encode

# Each is a NumPy vector of numbers, a matrix with a row for each cell, or an Arrow column.
Columns = Mapping[str, Any]


def as_rows(tensor: Array) -> Array:
    """A matrix whose rows run along the last axis. A vector becomes a column."""
    if tensor.ndim < 2:
        return tensor.reshape(-1, 1)
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def matrix_lines(tensor: Array, delimiter: str) -> Iterator[str]:
    """Each number in the fewest digits that read back as the same value."""
    rows = as_rows(tensor.view(np.uint8) if tensor.dtype == bool else tensor)
    for (block,) in _row_blocks({"": rows}) if rows.size else ():
        yield from (delimiter.join(cells) + "\n" for cells in block.astype(str).tolist())


def column_lines(columns: Columns, delimiter: str) -> Iterator[str]:
    # Not by the csv module, which writes empty text and null alike.
    needs_quotes = re.compile(rf'^$|^\s|\s$|["\n{delimiter}]').search

    def cell(value: Any) -> str:
        if (text := as_text(value)) is None:
            return ""
        text = guarded(text) if isinstance(value, str) else _escaped(text)
        return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text

    yield delimiter.join(map(cell, columns)) + "\n"
    for block in _row_blocks(columns):
        cells = (
            c.astype(str).tolist() if _is_numeric(c) else map(cell, _cell_values(c)) for c in block
        )
        yield from (delimiter.join(row) + "\n" for row in zip(*cells, strict=True))


def _cell_values(column: Any) -> list[Any]:
    """JSON stays text, in which 3 and "3" differ."""
    return plain_values(column.cast("string") if is_json(column) else column)


def is_json(column: Any) -> bool:
    return str(getattr(column, "type", "")) == "binary"


def json_lines(columns: Columns) -> Iterator[str]:
    """An object for each row, with text exactly as it is."""
    for block in _row_blocks(columns):
        for values in zip(*map(plain_values, block), strict=True):
            yield _json(dict(zip(columns, values, strict=True))) + "\n"


def _row_blocks(columns: Columns) -> Iterator[list[Any]]:
    width = sum(math.prod(getattr(column, "shape", ())[1:]) for column in columns.values())
    step = max(CELLS_AT_ONCE // max(width, 1), 1)
    for start in range(0, len(next(iter(columns.values()))), step):
        yield [column[start : start + step] for column in columns.values()]


def as_text(value: Any) -> str | None:
    spell = _json if isinstance(value, list | dict | bool) else str
    return None if value is None else spell(value)


def plain_values(column: Any) -> list[Any]:
    """As JSON has them: a float in its fewest digits, and a time as text."""
    if isinstance(column, np.ndarray):
        column = column.astype(str).astype(float) if column.dtype.kind == "f" else column
        return list(column.tolist())
    if is_json(column):
        return [json.loads(text or "null") for text in column.to_pylist()]
    if not str(column.type).startswith("timestamp"):
        is_float32 = column.type == "float32"
        return list((column.cast("string").cast("float64") if is_float32 else column).to_pylist())
    times = np.datetime_as_string(np.asarray(column), timezone="UTC").tolist()
    return [None if time == "NaT" else re.sub(r"\.0+Z", "Z", time) for time in times]


def _is_numeric(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1


def show_columns(columns: Columns) -> None:
    count = len(next(iter(columns.values())))
    shown = (_excerpts(column[:SCREEN_ROWS]) for column in columns.values())
    show([list(map(printable, columns)), *zip(*shown, strict=True)])
    if count > SCREEN_ROWS:
        click.echo(f"{SCREEN_ROWS} of {count:,} rows; -o FILE or a pipe gets them all")


def show_matrix(first_rows: Array, shape: tuple[int, ...]) -> None:
    """Shows the corner that fits the terminal, with row and column numbers."""
    room = shutil.get_terminal_size().columns
    corner = as_rows(first_rows)[:SCREEN_ROWS, : room // len(GAP)]
    columns = [["", *map(str, range(len(corner)))]]
    for index, column in enumerate(corner.T):
        columns.append([str(index), *_short(column)])
    used = np.cumsum([max(map(len, column)) + len(GAP) for column in columns]) - len(GAP)
    columns = columns[: max(int((used <= room).sum()), 2)]
    show(list(zip(*columns, strict=True)))
    whole = len(corner) * (len(columns) - 1) == math.prod(shape)
    rest = "" if whole else ", shown in part; -o FILE or a pipe gets it all"
    click.echo(f"{shape_text(shape)} {first_rows.dtype}{rest}")


def show(lines: Sequence[Sequence[str]]) -> None:
    """Aligns the cells under a bold first line."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = (cell.rjust(width) for cell, width in zip(line, widths, strict=True))
        click.echo(GAP.join(cells) if number else click.style(GAP.join(cells), bold=True))


def report(lines: Sequence[Sequence[str]]) -> None:
    """A short table: aligned on a terminal, and CSV in a pipe."""
    if sys.stdout.isatty():
        show(lines)
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows(lines)


def describe(tensors: Sequence[StoredTensor]) -> None:
    lines = [["name", "shape", "dtype", "size", "persistent", "version"]]
    for tensor in tensors:
        size = size_text(math.prod(tensor.shape) * tensor.dtype.itemsize)
        shape, persistent = shape_text(tensor.shape), "yes" if tensor.persistent else "no"
        lines.append([tensor.name, shape, tensor.dtype.name, size, persistent, tensor.version])
    report(lines)


def size_text(nbytes: int) -> str:
    """Rounded for people, and in bytes for programs."""
    return tqdm.format_sizeof(nbytes, "B") if sys.stdout.isatty() else str(nbytes)


def column_name(field: str) -> str:
    return f"field.{field}" if _RESERVED.fullmatch(field) else field


def field_name(column: str) -> str:
    return column.removeprefix("field.") if _RESERVED.fullmatch(column) else column


def inert(name: str) -> str:
    """A name from a file as a `guarded` cell of one line."""
    return guarded(printable(name))


def guarded(text: str) -> str:
    """Text that neither a terminal nor a spreadsheet will act on."""
    return "'" * bool(_FORMULA.match(text)) + _escaped(text)


def unguarded(cell: str) -> str:
    text = re.sub(_CODE, lambda code: chr(int(code[1], 16)), cell)
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda control: f"_x{ord(control[0]):04X}_", text)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _excerpts(column: Any) -> list[str]:
    if _is_numeric(column):
        return _short(column)
    cells = (printable(as_text(value) or "") for value in plain_values(column))
    return [cell if len(cell) <= SCREEN_CELL else f"{cell[: SCREEN_CELL - 3]}..." for cell in cells]


def _short(column: Array) -> list[str]:
    if column.dtype.kind != "f":
        return [str(value) for value in column]
    digits = min(np.finfo(column.dtype).precision + 1, 10)
    return [f"{value:.{digits}g}" for value in column.tolist()]
