"""Results as text: every digit for programs, and an aligned excerpt for people."""

import csv
import json
import math
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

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
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# Each is a vector, which may be masked or hold text, or a matrix with a row for each cell.
Columns = Mapping[str, Array]


def as_rows(tensor: Array) -> Array:
    """A matrix whose rows run along the last axis. A vector becomes a column."""
    if tensor.ndim < 2:
        return tensor.reshape(-1, 1)
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def matrix_lines(tensor: Array) -> Iterator[Sequence[str]]:
    """Each number in the fewest digits that read back as the same value."""
    rows = as_rows(tensor.view(np.uint8) if tensor.dtype == bool else tensor)
    step = max(CELLS_AT_ONCE // max(rows.shape[1], 1), 1)
    for start in range(0, len(rows) if rows.size else 0, step):
        yield from rows[start : start + step].astype(str).tolist()


def column_lines(columns: Columns) -> Iterator[Sequence[str]]:
    yield list(map(inert_cell, columns))
    for block in _row_blocks(columns):
        yield from zip(*map(_cells, block), strict=True)


def json_lines(columns: Columns) -> Iterator[str]:
    """An object for each row, with text exactly as it is."""
    for block in _row_blocks(columns):
        for values in zip(*map(_values, block), strict=True):
            yield json.dumps(dict(zip(columns, values, strict=True)), ensure_ascii=False) + "\n"


def _row_blocks(columns: Columns) -> Iterator[list[Array]]:
    width = sum(math.prod(column.shape[1:]) for column in columns.values())
    step = max(CELLS_AT_ONCE // max(width, 1), 1)
    for start in range(0, len(next(iter(columns.values()))), step):
        yield [column[start : start + step] for column in columns.values()]


def _values(column: Array) -> list[Any]:
    """As JSON has them: None where masked, a float in its fewest digits, and a time as text."""
    data = np.ma.getdata(column)
    if data.dtype.kind == "f":
        data = data.astype(str).astype(np.float64)
    elif data.dtype.kind == "M":
        data = np.char.replace(np.datetime_as_string(data, timezone="UTC"), ".000000Z", "Z")
    return list(np.ma.array(data, mask=np.ma.getmask(column)).tolist())


def _cells(column: Array) -> list[str]:
    if _is_numeric(column):
        return list(column.astype(str).tolist())
    return list(map(_cell, _values(column)))


def _cell(value: Any) -> str:
    if isinstance(value, str | None):
        return inert_cell(value or "")
    return _escaped(json.dumps(value, ensure_ascii=False))


def _is_numeric(column: Array) -> bool:
    return column.ndim == 1 and column.dtype.kind in "iuf" and not np.ma.is_masked(column)


def write(file: IO[str], lines: Iterable[Sequence[str]], delimiter: str = ",") -> None:
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(lines)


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
        write(sys.stdout, lines)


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


def inert(name: str) -> str:
    """A name from a file as an `inert_cell` of one line."""
    return inert_cell(printable(name))


def inert_cell(text: str) -> str:
    """Text that neither a terminal nor a spreadsheet will act on. It keeps tabs and line feeds."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + _escaped(text)


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda control: printable(control[0]), text)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _excerpts(column: Array) -> list[str]:
    if _is_numeric(column):
        return _short(column)
    cells = (printable(v if isinstance(v, str) else _cell(v)) for v in _values(column))
    return [cell if len(cell) <= SCREEN_CELL else f"{cell[: SCREEN_CELL - 3]}..." for cell in cells]


def _short(column: Array) -> list[str]:
    if column.dtype.kind != "f":
        return [str(value) for value in column]
    digits = min(np.finfo(column.dtype).precision + 1, 10)
    return [f"{value:.{digits}g}" for value in column.tolist()]
