"""Reads a text table, whose vectors are its columns of numbers or one column of lists."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tensorwire.cli.formats.batches import Batch, gather, grouped, of_columns, of_lists
from tensorwire.cli.formats.numbers import Notation, first, matches, of_cells
from tensorwire.cli.formats.source import SAMPLE_LINES, Contents, Line, Source
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.tables import layout
from tensorwire.cli.tables.records import Dialect, is_comment, is_value, without_comment
from tensorwire.cli.text import unguarded

_TOTALS = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_LIST = r"\s*[\[({]\s*([^,\s][^,]*(,\s*[^,\s][^,]*)*,?)?[\])}]\s*"
_WORD_AND_NUMBERS = re.compile(r"[^\W\d]+( [-+]?\d[-+.\de]*){2,}\s*", re.IGNORECASE)
_JSON_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"')
_FIX = "; pick other columns with --columns, or pass --skip-lines past a title"
# An empty cell is null, and "" is empty text.
_NULLS = {"null_values": [""], "strings_can_be_null": True, "quoted_strings_can_be_null": False}


def read(source: Source) -> Contents:
    lines = source.lines(blank=True)
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    dialect = Dialect(source.options, start := "".join(text for _, text in sample))
    try:
        return _read(source, dialect, dialect.records(itertools.chain(sample, lines)))
    except CommandError as error:
        if found := _JSON_OBJECT.match(start):
            fix = "save it with an object on each line, and " * bool(found[1])
            raise CommandError(f"it is JSON; {fix}pass --format jsonl") from None
        if any(_WORD_AND_NUMBERS.fullmatch(text) for _, text in sample[:2]):
            raise CommandError(f"{error}; for word vectors, pass --format words") from None
        raise


def _read(source: Source, dialect: Dialect, records: Iterator[Line]) -> Contents:
    sample = list(itertools.islice(records, SAMPLE_LINES))
    found, last = layout.find(sample, dialect, source), sample[-1]
    notation = Notation(source.options.decimal, dialect.delimiter)
    # Programs write tables of lists, so there a space at either end of a cell is part of its text.
    has_spaces = f"{dialect.delimiter} " in dict(sample)[found.model] or ' "[' in last[1]
    is_padded = has_spaces or not found.is_list

    def rows() -> Iterator[Line]:
        nonlocal last
        for number, text in itertools.chain(sample, records):
            if found.comments and "#" in text and number > found.top:
                if is_comment(text):
                    if source.options.comments is None:
                        _refuse_unsure_comment(number, dialect.cells(text), found)
                    continue
                text = text if found.labels else without_comment(text)
            if number > found.top:
                yield (last := (number, dialect.unpadded(text) if is_padded else text))

    def numbers(cells: Any) -> Any:
        return of_cells(cells) if found.is_list else of_cells(notation.with_points(cells), _FIX)

    groups = grouped(rows(), lambda row: len(row[1]) // 8 + 1)  # A number takes some 8 characters.
    names = [] if found.is_list else [found.names[index] for index in found.vectors]
    batches = (_batch(group, dialect, found) for group in groups)
    contents = gather(source, batches, numbers, names, found.labels, notation)
    if names and any(map(_TOTALS.fullmatch, dialect.cells(last[1]))):
        # Totals may be rounded, and some columns may have a mean instead.
        totals, sums = contents.vectors[-1], contents.vectors[:-1].sum(axis=0)
        summed = np.isclose(totals, sums, rtol=0.01, atol=0)[totals != 0]
        if 2 * summed.sum() >= len(summed) > 0:
            raise CommandError(f"line {last[0]} holds totals; remove it, or move it up if not")
    return contents


def _refuse_unsure_comment(line: int, cells: list[str], found: layout.Layout) -> None:
    has_label = len(cells) == found.size and 0 not in found.vectors
    if has_label and all(is_value(cells[index]) for index in found.vectors):
        raise CommandError(f"line {line} may be a row; pass --comments or --no-comments")


def _batch(rows: list[Line], dialect: Dialect, found: layout.Layout) -> Batch:
    lines, columns = [number for number, _ in rows], _columns(rows, dialect, found)
    vectors = [pc.if_else(pc.equal(columns[i], ""), None, columns[i]) for i in found.vectors]
    labels = {n: _unguarded(columns[found.names.index(key)]) for n, key in found.labels.items()}
    items = of_lists(_lists(vectors[0], lines)) if found.is_list else of_columns(vectors)
    return Batch(*items, labels, lines)


def _columns(rows: list[Line], dialect: Dialect, found: layout.Layout) -> list[Any]:
    names, width = list(map(str, range(found.size))), len(found.names)
    data = "\n".join([dialect.delimiter.join(names), *(text for _, text in rows), ""]).encode()
    with suppress(pa.ArrowInvalid):
        columns = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=len(data)),
            csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), **_NULLS),
        ).columns
        if len(columns[0]) == len(rows) and not any(any(c.to_pylist()) for c in columns[width:]):
            return [column.combine_chunks() for column in columns]
    for number, text in rows:
        if len(cells := dialect.cells(text)) != found.size or any(cells[width:]):
            fix = "--comments if it is one" if is_comment(text) else "--skip-lines past a title"
            raise CommandError(
                f"line {number} has {len(cells)} cell{'s' * (len(cells) > 1)}, but line "
                f"{found.model} has {width if any(cells[width:]) else found.size}; pass {fix}"
            )
    raise CommandError("a quoted cell has a space before it; remove that, or pad the header too")


def _lists(cells: Any, lines: list[int]) -> Any:
    if (row := first(pc.invert(matches(cells, _LIST)))) is not None:
        raise CommandError(f"line {lines[row]}: {quoted(cells[row].as_py())} is no list of numbers")
    if (row := first(pc.match_substring(cells, "..."))) is not None:
        raise CommandError(f"line {lines[row]}: NumPy cut the vector short with '...'; save lists")
    # NumPy prints its scalars as np.float32(0.5), and its arrays without commas.
    inside = pc.utf8_slice_codeunits(pc.ascii_trim_whitespace(cells), 1, -1)
    inside = pc.replace_substring_regex(inside, r"np\.\w+\(([^()]*)\)", r"\1")
    inside = pc.ascii_trim_whitespace(pc.replace_substring(inside, ",", " "))
    return pc.ascii_split_whitespace(inside)


def _unguarded(cells: Any) -> Any:
    if first(pc.match_substring_regex(cells, "^'|_x00")) is None:
        return cells
    return pa.array([cell and unguarded(cell) for cell in cells.to_pylist()], pa.string())
