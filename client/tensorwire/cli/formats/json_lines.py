"""JSON Lines: an object on each line, with a list of numbers among its values."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tensorwire.cli.formats.batches import Row, gather, of_rows
from tensorwire.cli.formats.source import SAMPLE_LINES, Contents, Source
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.text import TYPES_KEY
from tensorwire.collection.limits import MAX_JSON_DEPTH

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^]["{}]++|.')


def read(source: Source) -> Contents:
    records = _records(source)
    if not (sample := list(itertools.islice(records, SAMPLE_LINES))):
        raise CommandError("it holds no rows")
    items = [item for _, record in sample for item in record.items()]
    lists = list(dict.fromkeys(name for name, value in items if _is_vector(value)))
    numeric = [(n, v) for n, v in items if _is_vector(v) and {*map(type, v)} <= {int, float}]
    lengths = {name: len(value) for name, value in reversed(numeric)}
    options = source.options
    vector = options.vector_column(list(dict(items)), lists, lengths.get)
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
        except RecursionError:
            problem = f"is nested more than {MAX_JSON_DEPTH} deep"
            raise CommandError(
                f"line {number}{_too_deep(line, source.options.id)} {problem}"
            ) from None
        if not isinstance(record, dict):
            raise CommandError(f"line {number} is no JSON object, as each line must be")
        yield number, record


def _too_deep(line: str, id: str | None) -> str:
    """The id and the key at fault in a line that Python cannot parse, from its top level alone."""
    depth, top, key = 0, [], ""
    for token in _TOKEN.findall(line):
        depth -= token in ("]", "}")
        if depth <= 1:
            top.append(token)
        depth += token in ("[", "{")
        if depth > MAX_JSON_DEPTH + 1 and not key:
            key = next((each for each in reversed(top) if each[0] == '"'), "?")
    try:
        known = json.loads("".join(top)).get(id)
        return f" (id {quoted(known)})" * (known is not None) + f": {quoted(json.loads(key))}"
    except (ValueError, AttributeError):
        return ""


def _is_vector(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, int | float) for item in value)
