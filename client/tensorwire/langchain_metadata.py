"""How a document's metadata lies in a collection's fields, and how a filter finds all of it."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta, timezone
from typing import Any, TypeAlias

import numpy as np

from tensorwire.collection.where import read_filter
from tensorwire.errors import InvalidArgumentError
from tensorwire.methods.collections import Collection

Filter: TypeAlias = Mapping[str, Any]

# The field that holds, as one JSON object, the metadata that no field of its own can.
JSON_FIELD = "metadata_json"
# A timestamp field has no zone. This one has, as JSON, the seconds east of UTC of each aware time.
OFFSETS_FIELD = "metadata_utc_offsets"
_SCALARS = bool, int, float, str, datetime, np.bool_, np.integer, np.floating
# What JSON makes of a key that is not a string.
_CONVERTED_KEY = re.compile(r"-?(\d[\d.e+-]*|Infinity)|NaN|true|false|null")
_PAGE_ROWS = 1000


def to_fields(metadata: Mapping[str, Any], text_field: str) -> dict[str, Any]:
    fields, rest, offsets = {}, {}, {}
    for key, value in metadata.items():
        if not (_names_a_field(key, text_field) and _fits_a_field(value)):
            rest[key] = value
            continue
        fields[key] = value
        if isinstance(value, datetime) and value.tzinfo and (at := value.utcoffset()) is not None:
            offsets[key] = at.total_seconds()
    if offsets:
        fields[OFFSETS_FIELD] = json.dumps(offsets)
    # Even as a null, so that a filter can test this field before its first value comes.
    fields[JSON_FIELD] = _to_json(rest, beside=fields) if rest else None
    return fields


def from_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """``fields`` are those of one row, less its text and its nulls."""
    rest: dict[str, Any] = json.loads(fields.pop(JSON_FIELD, "{}"))
    for key, seconds in json.loads(fields.pop(OFFSETS_FIELD, "{}")).items():
        if key in fields:
            zone = timezone(timedelta(seconds=seconds))
            fields[key] = fields[key].replace(tzinfo=UTC).astimezone(zone)
    return fields | rest


def _names_a_field(key: object, text_field: str) -> bool:
    is_name = isinstance(key, str) and key[:1] not in ("", "$")
    return is_name and key not in (text_field, JSON_FIELD, OFFSETS_FIELD)


def _fits_a_field(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, _SCALARS)


def _to_json(rest: Mapping[Any, Any], beside: Mapping[str, Any]) -> str:
    """JSON's keys are strings, so of the keys 1 and "1" only one would come back."""

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("two keys are the same as strings")
        return found

    try:
        text = json.dumps(rest)
        keys = json.loads(text, object_pairs_hook=distinct).keys() - {OFFSETS_FIELD}
        distinct([(key, None) for key in (*keys, *beside)])
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"the metadata under {list(rest)} must fit a field or JSON: {error}"
        ) from None
    return text


def seeing_json(collection: Collection, where: Filter, text_field: str) -> Filter:
    """``where``, made right for the values in JSON, which the server would take for nulls.

    ``$exists`` finds them. Any other test of a key that has one is refused. If a write brings the
    first one meanwhile, such a test is unknown for that document, as if the write had come later.
    """
    read_filter("filter", where)  # It refuses what could not be walked.
    fields = collection.info().fields
    if JSON_FIELD not in fields:
        return where

    @functools.cache
    def first_holder(key: str) -> Any:
        documents = _whether_held(collection, key, _mentions(key, text_field))
        return next((each for each, held in documents if held), None)

    def rewrite(key: str, operator: str, value: Any) -> Filter:
        test = {key: {operator: value}}
        if key == "$id":
            return test
        if operator != "$exists" or not isinstance(value, bool | np.bool_):
            if (holder := first_holder(key)) is not None:
                raise InvalidArgumentError(
                    f"a filter can test {key!r:.150} only with $exists, as the document "
                    f"{holder!r:.100} has a value for it that is kept as JSON; add such documents "
                    "again with a number, a string or a list of strings there"
                )
            return test
        mentions = _mentions(key, text_field)
        held = dict(_whether_held(collection, key, mentions))
        others = [each for each in held if not held[each]]
        in_json = {"$and": [{JSON_FIELD: {"$exists": True}}, mentions, {"$id": {"$nin": others}}]}
        # A key that no document has stays in the filter, for the server to refuse.
        is_json_alone = key not in fields and any(held.values())
        exists = in_json if is_json_alone else {"$or": [{key: {"$exists": True}}, in_json]}
        return exists if value else {"$not": exists}

    return _map_tests(where, rewrite)


def _mentions(key: str, text_field: str) -> Filter:
    """Matches the documents whose JSON has a value for ``key``, and some that have it nested."""
    # Most keys are there only for a list, a dictionary or None, and many documents may have None.
    is_plain = _names_a_field(key, text_field) and not _CONVERTED_KEY.fullmatch(key)
    starts = ("[", "{") if is_plain else ("",)
    return {"$or": [{JSON_FIELD: {"$contains": f"{json.dumps(key)}: {each}"}} for each in starts]}


def _whether_held(collection: Collection, key: str, among: Filter) -> Iterator[tuple[Any, bool]]:
    """Each id, and whether its JSON has a value for ``key`` at the top."""
    last = None
    while True:
        page = collection.get(where=among, fields=[JSON_FIELD], limit=_PAGE_ROWS, after=last)
        for last, text in zip(page.ids.tolist(), page.fields[JSON_FIELD], strict=True):
            yield last, json.loads(text).get(key) is not None
        if len(page.ids) < _PAGE_ROWS:
            return


def _map_tests(
    where: Any, rewrite: Callable[[str, str, Any], Filter], field: str | None = None
) -> Filter:
    """With each test of one field by one operator rewritten. Under a field, keys are operators."""
    if not isinstance(where, Mapping):
        where = {"$eq": where}
    parts: list[Filter] = []
    for key, value in where.items():
        if key == "$not":
            parts.append({key: _map_tests(value, rewrite, field)})
        elif field is not None:
            parts.append(rewrite(field, key, value))
        elif key in ("$and", "$or"):
            parts.append({key: [_map_tests(each, rewrite) for each in value]})
        else:
            parts.append(_map_tests(value, rewrite, key))
    return parts[0] if len(parts) == 1 else {"$and": parts}
