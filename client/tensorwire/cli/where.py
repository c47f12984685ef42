"""``--where``: a collection's filter, written as JSON."""

import json
from collections import Counter
from typing import Any

import click

from tensorwire.cli.flags import Decorator
from tensorwire.cli.problem import quoted

_EXAMPLE = """'{"year": {"$gte": 2020}}'"""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep only the last of a repeated key, and so drop a condition."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise click.BadParameter(f"it has {quoted(repeated[0])} twice; join the two with $and.")
    return dict(pairs)


def read_object(text: str, example: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it must be JSON, as in {example} ({error}).") from None
    if not isinstance(value, dict):
        raise click.BadParameter(f"it must be a JSON object, as in {example}.")
    return value


def filter_option(name: str, help: str) -> Decorator:
    def read(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
        return None if text is None else read_object(text, _EXAMPLE)

    return click.option(name, callback=read, metavar="JSON", help=help)


where_option = filter_option("--where", f"Only the rows that match, as in {_EXAMPLE}.")
