"""JSON Lines: an object on each line, with a list of numbers among its values."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from tensorwire.cli.formats.batches import Row, gather, of_rows
from tensorwire.cli.formats.source import SAMPLE_LINES, Contents, Source
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.text import TYPES_KEY


def read(source: Source) -> Contents:
    records = _records(source)
    if not (sample := list(itertools.islice(records, SAMPLE_LINES))):
        raise CommandError("it holds no rows")
    items = [item for _, record in sample for item in record.items()]
    lists = list(dict.fromkeys(name for name, value in items if _is_vector(value)))
    options = source.options
    vector = options.vector_column(list(dict(items)), lists)
    types = {**sample[0][1].get(TYPES_KEY, {}), **options.stored_types}

    def rows() -> Iterator[Row]:
        for line, record in itertools.chain(sample, records):
            if not isinstance(values := record.get(vector), list | None):
                raise CommandError(f"line {line} has no list under {quoted(vector)}")
            names = options.label_columns(list(record), [vector, TYPES_KEY])
            yield Row(line, values, {name: record[key] for name, key in names.items()})

    return gather(source.with_options(stored_types=types), of_rows(rows()))


def _records(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in source.lines():
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            problem = f"is no JSON object: {error.msg} at character {error.pos + 1}"
            raise CommandError(f"line {number}, {quoted(line.strip())}, {problem}") from None
        if not isinstance(record, dict):
            raise CommandError(f"line {number} is no JSON object, as each line must be")
        yield number, record


def _is_vector(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, int | float) for item in value)
