"""Turns a filter on documents' metadata into one that looks wherever a key's value may lie."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeAlias

from tensorwire.collection.plain import ID, split_path
from tensorwire.collection.where import read_filter
from tensorwire.errors import InvalidArgumentError
from tensorwire.langchain_metadata import AS_TEXT, JSON_FIELD, upgrade
from tensorwire.methods.collections import Collection

Filter: TypeAlias = Mapping[str, Any]

_OF_ITEMS = ("$in", "$nin", "$contains")
# Values compare only with those of their own family.
_FAMILIES = {"bool": "bool", "int": "number", "float": "number", "str": "string"}
_FAMILIES |= {"string": "string", "timestamp": "timestamp"}


class Filters:
    """For one call on a collection whose fields have these ``types``."""

    def __init__(
        self,
        collection: Collection,
        types: Mapping[str, str],
        text_field: str,
        as_id: Callable[[Any], Any],
    ) -> None:
        self._collection, self._types = collection, dict(types)
        self._text_field, self._as_id = text_field, as_id

    def rewritten(self, where: Filter | None) -> Filter | None:
        if where is None or where == {}:
            return None
        read_filter("filter", where)  # It refuses what could not be walked.
        return self._node(where, None, False)

    def check_groups(self, key: Any, where: Filter | None) -> None:
        """The server would take a value in JSON for null, and so for a group of its own."""
        if isinstance(key, str) and key != self._text_field and self._may_be_in_json(key):
            held = {"$and": [{_path(JSON_FIELD, key): {"$exists": True}}, where or {}]}
            for id in self._collection.get(where=held, fields=[], limit=1).ids.tolist():
                raise InvalidArgumentError(
                    f"group_by needs values of one type, but the {key!r:.150} of the document "
                    f"{id!r:.100} does not fit that key's field"
                )

    def _node(self, where: Any, name: str | None, is_negated: bool) -> Filter:
        """Under the ``name`` of a key, the entries are operators."""
        parts: list[Filter] = []
        for key, value in (where if isinstance(where, Mapping) else {"$eq": where}).items():
            if key == "$not":
                parts.append({key: self._node(value, name, not is_negated)})
            elif name is not None:
                parts.append(self._test(name, key, value, is_negated))
            elif key in ("$and", "$or"):
                parts.append({key: [self._node(each, None, is_negated) for each in value]})
            else:
                parts.append(self._node(value, key, is_negated))
        return parts[0] if len(parts) == 1 else {"$and": parts}

    def _test(self, name: str, operator: str, value: Any, is_negated: bool) -> Filter:
        if name == ID and operator in ("$in", "$nin"):
            value = list(map(self._as_id, value))
        elif name == ID and operator in ("$eq", "$ne"):
            value = self._as_id(value)
        if name in (ID, self._text_field, JSON_FIELD):
            return {name: {operator: value}}
        tests: list[Filter] = []
        is_known = False
        # A name with dots is a path, or else one key as it stands.
        for key, *inner in dict.fromkeys([tuple(split_path(name)), (name,)]):
            if key == JSON_FIELD and inner:
                (key, *inner), is_known = inner, True
            elif (kind := self._types.get(key)) and key != self._text_field:
                is_known = True
                if kind == "json" or not inner:
                    field = _path(key, *inner) if inner else key
                    found = [{operator: each} for each in _comparable(kind, operator, value)]
                    if not found and kind.endswith("_list") and operator in _OF_ITEMS:
                        # No list has such an item, which is an answer where there is a list.
                        is_wanted = (operator == "$nin") != is_negated
                        found = [{"$exists": not is_negated}] * is_wanted
                    tests += [{field: each} for each in found]
            if self._may_be_in_json(key):
                tests.append({_path(JSON_FIELD, key, *inner): {operator: value}})
                held = {_path(JSON_FIELD, key): {"$exists": True}}
                is_known = is_known or self._collection.count(where=held) > 0
        if not is_known:
            return {name: {operator: value}}  # The server refuses it, as it may be a misspelling.
        # Where the value does not lie, a comparison is unknown. That must not hide the answer of
        # the place where it does: true if that is wanted, and false under a $not.
        needs_all = not value if operator == "$exists" else is_negated
        return tests[0] if len(tests) == 1 else {"$and" if needs_all else "$or": tests}

    def _may_be_in_json(self, key: str) -> bool:
        """What release 0.2.0 wrote is upgraded only for a key that needs it."""
        if self._has_text:
            # That release put nothing but null, lists and dictionaries there in place of a field.
            starts = ("[", "{") if key in self._types and key != self._text_field else ("",)
            mentions = [{JSON_FIELD: {"$contains": f"{json.dumps(key)}: {s}"}} for s in starts]
            if self._collection.count(where={"$or": mentions}):
                upgrade(self._collection)
                self._types[JSON_FIELD], self._has_text = "json", False
        return self._types.get(JSON_FIELD) == "json"

    @functools.cached_property
    def _has_text(self) -> bool:
        kind = self._types.get(JSON_FIELD)
        return kind == "string" or (kind == "json" and self._collection.count(where=AS_TEXT) > 0)


def _path(*keys: str) -> str:
    return ".".join(re.sub(r"[.\\]", r"\\\g<0>", key) for key in keys)


def _comparable(kind: str, operator: str, value: Any) -> list[Any]:
    """The operand less what a field of that type would refuse, in a list that may be empty.

    As in a path, such a value is no mistake: it is meant for the documents that have its type.
    """
    if operator == "$exists" or kind in ("null", "json"):
        return [value]
    if kind.endswith("_list"):
        if operator not in _OF_ITEMS:
            return []
    elif kind != "string" and operator in ("$contains", "$match"):
        return []
    values = read_filter("filter", {"key": {operator: value}}).condition.values
    assert values is not None
    is_mixed, own = values.word == "json", _FAMILIES[kind.removesuffix("_list")]

    def compares(item: Any) -> bool:
        family = _FAMILIES.get(type(item).__name__ if is_mixed else values.word, own)
        if (family, own) == ("string", "timestamp"):
            return _is_time(item)
        # Strings may be times, so the server's refusal is better than passing them over.
        return family == own or (family, own) == ("timestamp", "string")

    items = [json.loads(text or "null") for text in values.items] if is_mixed else values.items
    kept = list(filter(compares, items))
    return [value] if len(kept) == len(items) else [kept] * bool(kept)


def _is_time(text: Any) -> bool:
    try:
        return bool(datetime.fromisoformat(text))
    except (ValueError, TypeError):
        return False
