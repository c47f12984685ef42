"""Reads one text table into a matrix."""

import array
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensorwire.cli.tables import layout, records
from tensorwire.cli.tables.numbers import Numbers
from tensorwire.cli.tables.options import TableOptions
from tensorwire.results import Array


class Table(NamedTuple):
    # Float64, in which map coordinates keep their digits.
    values: Array
    # Of the columns that were read. Empty without a header.
    names: list[str]


def read_table(text: Iterable[str], options: TableOptions, source: str) -> Table:
    delimiter, rows = records.split(text, options, source)
    sample = list(itertools.islice(rows, records.SAMPLE_LINES))
    found = layout.find(sample, delimiter, options, source)
    numbers = Numbers(found, delimiter, options.decimal)
    values = array.array("d")
    for row in itertools.chain(sample[found.start :], rows):
        values.extend(numbers.of(row))
    numbers.finish()
    layout.refuse_totals(row)
    names = [found.names[index] for index in found.columns] if found.names else []
    return Table(np.frombuffer(values).reshape(-1, len(found.columns)), names)
