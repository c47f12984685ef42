"""JSON Lines: an object on each line, with a list of numbers among its values."""

import json
from collections.abc import Iterator
from typing import Any

from tensorwire.cli.formats.arrow import vector_column
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.formats.spool import Row, gather
from tensorwire.cli.problem import CommandError, quoted


def read(source: Source) -> Contents:
    return Contents(*gather(_rows(source)))


def _rows(source: Source) -> Iterator[Row]:
    options, vector = source.options, None
    for number, line in source.lines():
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise CommandError(f"line {number}, character {error.pos + 1}: {error.msg}") from None
        if not isinstance(record, dict):
            raise CommandError(f"line {number} is no JSON object, as each line must be")
        if vector is None:
            lists = [name for name, value in record.items() if _holds_numbers(value)]
            vector = vector_column(list(record), lists, options.vector)
        if not isinstance(record.get(vector), list):
            raise CommandError(f"line {number} has no list under {quoted(vector)}")
        fields = {name: record[name] for name in options.field_names(record, (vector, options.id))}
        yield Row(number, record[vector], record.get(options.id), fields)


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, int | float) for item in value)
