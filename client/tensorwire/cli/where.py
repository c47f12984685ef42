"""``--where``: a collection's filter, written as JSON."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from tensorwire.cli.formats import times
from tensorwire.cli.problem import CommandError, quoted

_EXAMPLE = """'{"year": {"$gte": 2020}}'"""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep only the last of a repeated key, and so drop a condition."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise click.BadParameter(f"it has {quoted(repeated[0])} twice; join the two with $and.")
    return dict(pairs)


def _parse(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        where = json.loads(text, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it must be JSON, as in {_EXAMPLE} ({error}).") from None
    if not isinstance(where, dict):
        raise click.BadParameter(f"it must be a JSON object, as in {_EXAMPLE}.")
    return where


where_option = click.option(
    "--where", callback=_parse, metavar="JSON", help=f"Only the rows that match, as in {_EXAMPLE}."
)


def with_times(node: Any, types: Mapping[str, str], field: str = "") -> Any:
    """JSON has no times, so text that is compared with a timestamp field becomes one."""
    try:
        if isinstance(node, dict):
            fields = (field if key.startswith("$") and key != "$id" else key for key in node)
            return {k: with_times(node[k], types, f) for k, f in zip(node, fields, strict=True)}
        if isinstance(node, list):
            return [with_times(value, types, field) for value in node]
        is_time = isinstance(node, str) and types.get(field) == "timestamp"
        return times.formatted(node) if is_time else node
    except (ValueError, OverflowError):
        problem = f"takes a time like 2026-03-01 or 2026-03-01T09:30+01:00, got {quoted(node)}"
        raise CommandError(f"--where: {quoted(field)} {problem}") from None
    except RecursionError:
        raise CommandError("--where is nested too deeply") from None
