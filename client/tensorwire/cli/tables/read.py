"""Reads one text table into a float64 matrix, in which map coordinates keep their digits."""

import itertools
from collections.abc import Iterable, Iterator

from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.formats.spool import Row, gather
from tensorwire.cli.problem import CommandError
from tensorwire.cli.tables import layout, records
from tensorwire.cli.tables.numbers import Numbers
from tensorwire.cli.tables.records import Record, is_value


def read_table(text: Iterable[str], options: ReadOptions, source: str) -> Contents:
    delimiter, rows = records.split(text, options, source)
    sample = list(itertools.islice(rows, records.SAMPLE_LINES))
    try:
        found = layout.find(sample, delimiter, options, source)
        numbers = Numbers(found, delimiter, options.decimal)
        found_rows = itertools.chain(sample[found.start :], rows)
        vectors, ids, fields = gather(_rows(found_rows, found, numbers))
    except CommandError as error:
        if delimiter == " " and sample and _is_word_row(sample[-1]):
            raise CommandError(f"{error}; for word vectors, pass --format words") from None
        raise
    names = [found.names[index] for index in found.columns] if found.names else []
    return Contents(vectors, ids, fields, cells=True, names=names)


def _rows(rows: Iterator[Record], found: layout.Layout, numbers: Numbers) -> Iterator[Row]:
    for row in rows:
        vector = numbers.of(row)
        fields = {name: row.cells[index] for name, index in found.fields.items()}
        yield Row(row.line, vector, None if found.id is None else row.cells[found.id], fields)
    numbers.finish()
    layout.refuse_totals(row)


def _is_word_row(row: Record) -> bool:
    return len(row.cells) > 2 and not is_value(row.cells[0]) and all(map(is_value, row.cells[1:]))
