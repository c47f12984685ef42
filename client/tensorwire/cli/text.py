"""Results as text: every digit for programs, and an aligned excerpt for people."""

import csv
import math
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO

import click
import numpy as np
from tqdm import tqdm

from tensorwire.cli.problem import printable
from tensorwire.results import Array, StoredTensor

SCREEN_ROWS = 40
# NumPy holds each number's text in 128 bytes, so this many are converted at a time.
CELLS_AT_ONCE = 1 << 16
GAP = "  "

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
    yield list(columns)
    for cells in zip(*map(matrix_lines, columns.values()), strict=True):
        yield [cell for (cell,) in cells]


def write(file: IO[str], lines: Iterable[Sequence[str]], delimiter: str = ",") -> None:
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(lines)


def show_columns(columns: Columns) -> None:
    count = len(next(iter(columns.values())))
    show([list(columns), *zip(*(_short(c[:SCREEN_ROWS]) for c in columns.values()), strict=True)])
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
    """A name from a file as a cell, which neither a terminal nor a spreadsheet will act on."""
    return "'" * name.startswith(("=", "+", "-", "@")) + printable(name)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _short(column: Array) -> list[str]:
    if column.dtype.kind != "f":
        return [str(value) for value in column]
    digits = min(np.finfo(column.dtype).precision + 1, 10)
    return [f"{value:.{digits}g}" for value in column.tolist()]
