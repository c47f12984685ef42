"""CSV with a whole vector in one cell, as pandas saves a column of lists or of arrays.

Its other cells are often prose, so the file is plain CSV, in which ``#`` starts no comment.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from tensorwire.cli.formats.options import DELIMITERS, ReadOptions
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.formats.spool import Row, gather
from tensorwire.cli.problem import CommandError, quoted

# Python, NumPy and PostgreSQL each have their brackets.
_LIST = re.compile(r"\s*[\[({](.*)[\])}]\s*", re.DOTALL)
# How NumPy 2 prints its scalars inside a list.
_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_LIST_START = re.compile(r"\s*(\[|[({](?=.*[,\s]))\s*(np\.|[-+.]*\d)")
MAX_CELL_CHARACTERS = 1 << 24


def find_header(lines: Sequence[str], options: ReadOptions) -> tuple[int, str] | None:
    """The number of lines above the one that names ``--vector``, and the delimiter there."""
    for above, line in itertools.islice(enumerate(lines), options.skip_lines, None):
        for delimiter, records in _splits([line], options):
            if options.vector in [cell.strip() for cell in next(records, [])]:
                return above, delimiter
    return None


def refuse_lists(lines: Sequence[str], options: ReadOptions) -> None:
    """Where lists would be read as numbers, names the option that reads them."""
    for _, records in _splits(lines[options.skip_lines :], options):
        first = list(itertools.islice(filter(any, records), 4))
        if len(first) < 2 or len(set(map(len, first))) > 1:
            continue
        for name, *cells in zip(*first, strict=True):
            if all(_LIST_START.match(cell) and _LIST.fullmatch(cell) for cell in cells):
                if options.columns is None and _LIST.fullmatch(name):
                    raise CommandError("it holds lists; add a header, and pass --vector")
                if options.columns in (None, name):
                    raise CommandError(f"column {quoted(name)} holds lists; pass --vector {name}")


def _splits(
    lines: Sequence[str], options: ReadOptions
) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """The records under each delimiter that the file may have."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    for name, delimiter in DELIMITERS.items():
        if options.delimiter == name or (options.delimiter is None and name != "space"):
            yield delimiter, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def read(lines: Iterator[str], above: int, delimiter: str, options: ReadOptions) -> Contents:
    return Contents(*gather(_rows(_records(lines, above, delimiter), options)), cells=True)


def _records(lines: Iterator[str], above: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    below = itertools.islice(lines, above, None)
    header = next(below)
    # Unless the header is padded too, a space after a delimiter is part of the text.
    padded = f"{delimiter} " in header
    reader = csv.reader(
        itertools.chain([header], below), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    line = above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise CommandError(
            f"line {line}: it cannot be split into cells ({error}); check its quotes"
        ) from None


def _rows(records: Iterator[tuple[int, list[str]]], options: ReadOptions) -> Iterator[Row]:
    names = [name.strip() for name in next(records)[1]]
    fields = options.field_names(names, (options.vector, options.id))
    for name in filter(None, (options.vector, options.id, *fields)):
        if names.count(name) > 1:
            raise CommandError(f"several columns are named {quoted(name)}")
    for line, cells in records:
        if len(cells) != len(names):
            raise CommandError(
                f"line {line} has {len(cells)} cells, but the header has {len(names)}"
            )
        record: dict[str | None, str] = dict(zip(names, cells, strict=True))
        vector = _numbers(record[options.vector], line)
        yield Row(line, vector, record.get(options.id), {name: record[name] for name in fields})


def _numbers(cell: str, line: int) -> list[float]:
    if "..." in cell:
        raise CommandError(
            f"line {line}: NumPy left out part of the vector when it was saved, as '...'; "
            "save the column as lists, or the table as Parquet"
        )
    if inside := _LIST.fullmatch(_SCALAR.sub(r"\1", cell)):
        try:
            return list(map(float, inside[1].split("," if "," in cell else None)))
        except ValueError:
            pass
    raise CommandError(f"line {line}: {quoted(cell)} is not a list of numbers, like [0.5, 1.5]")
