"""The options that say how a collection's search ranks its rows."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from tensorwire.cli.flags import Flag, flag_set
from tensorwire.cli.problem import quoted
from tensorwire.cli.where import read_object

_EXAMPLE = """'{"field": "votes", "weight": 0.01}'"""
_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}
# A match counts from 0 to 1, and the cosine distances of the best rows differ by less than that.
_MATCH_WEIGHT = 0.5


def _boosts(context: click.Context, parameter: click.Parameter, texts: list[str]) -> list[Any]:
    boosts = [read_object(text, _EXAMPLE) for text in texts]
    for boost in boosts:
        if boost.get("near") == "now":
            boost["near"] = datetime.now(UTC)
        if isinstance(span := boost.get("half_life"), str):
            parts = re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?) ?([a-z]+)", span)
            if not parts or parts[2] not in _UNITS:
                rule = f"a number, or like 30d with one of {', '.join(_UNITS)}"
                raise click.BadParameter(f"half_life must be {rule}, got {quoted(span)}.")
            boost["half_life"] = timedelta(**{_UNITS[parts[2]]: float(parts[1])})
    return boosts


def read_pair(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    field, _, rest = text.partition("=")
    if not (field and rest):
        raise click.BadParameter(f"it must be {parameter.metavar}.")
    return field, rest


def keywords(ranking: dict[str, Any], match: tuple[str, Any] | None = None) -> dict[str, Any]:
    """Those of `Collection.search`. A ``match`` has a field, and words for all queries or each."""
    ranking = dict(ranking)
    own, weight = ranking.pop("match", None), ranking.pop("match_weight", None)
    matches = [each for each in (own, match) if each]
    if weight is not None and not matches:
        raise click.UsageError("--match-weight needs --match.")
    for field, words in matches:
        boost = {
            "field": field,
            "match": words,
            "weight": _MATCH_WEIGHT if weight is None else weight,
        }
        ranking["boost"] = [*ranking.get("boost", ()), boost]
    return ranking


def _given(**values: Any) -> dict[str, Any]:
    if values["per_group"] is not None and values["group_by"] is None:
        raise click.UsageError("--per-group needs --group-by.")
    return {name: value for name, value in values.items() if value not in (None, [])}


ranking_flags = flag_set(
    "Ranking",
    "ranking",
    _given,
    Flag(["--match"], callback=read_pair, metavar="FIELD=WORDS", help="Rank by these words too."),
    Flag(["--match-weight"], type=float, help=f"What the best match adds: {_MATCH_WEIGHT}."),
    Flag(
        ["--boost"],
        multiple=True,
        callback=_boosts,
        metavar="JSON",
        help=f"Add to each row's score, as in {_EXAMPLE}. It may be repeated.",
    ),
    Flag(["--group-by"], metavar="FIELD", help="Keep only the best row for each value."),
    Flag(["--per-group"], type=int, metavar="N", help="Keep the best N for each value."),
    Flag(["--max-distance"], type=float, help="Leave out farther rows before the ranking."),
    Flag(["--offset"], type=int, metavar="N", help="Skip the best N rows: the next page."),
)
