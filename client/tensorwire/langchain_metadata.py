"""How a document's metadata lies in a collection's fields."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from tensorwire.collection import json_text
from tensorwire.collection.limits import MAX_FIELD_NAME_BYTES, MAX_FIELDS
from tensorwire.collection.plain import split_path
from tensorwire.collection.types import JSON
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, PermissionDeniedError
from tensorwire.methods.collections import Collection
from tensorwire.names import is_unicode

# The field that holds, as one JSON object, the metadata that no field of its own can.
JSON_FIELD = "metadata_json"
# A timestamp has no zone. This has the seconds east of UTC of each aware time, and null for a date.
OFFSETS_FIELD = "metadata_utc_offsets"
# What release 0.2.0 wrote to `JSON_FIELD`, where that has NaN or an infinity and so is not JSON.
ORIGINAL_FIELD = "metadata_json_original"
# The documents whose JSON is a string, as release 0.2.0 writes it also into a `json` field.
AS_TEXT = {JSON_FIELD: {"$gte": ""}}

# The first that fits decides, as a bool is also an int.
_CLASSES: dict[str, tuple[type, ...]] = {
    "bool": (bool, np.bool_),
    "int": (int, np.integer),
    "float": (float, np.floating, Decimal),
    "string": (str, *json_text.AS_STRINGS),
    "timestamp": (date, np.datetime64),
}


class Layout:
    """Where the metadata of one write goes, beside the fields that the collection has.

    ``metadatas`` come with their ids. With ``widens``,
    a fraction is meant for its key's ``int`` field, which the server may refuse.
    """

    def __init__(
        self,
        types: Mapping[str, str],
        text_field: str,
        metadatas: Iterable[tuple[Any, Mapping[Any, Any]]],
        widens: bool,
    ) -> None:
        # As they will be after the write.
        self.types = {text_field: "string", **types}
        self._own = {text_field, JSON_FIELD, OFFSETS_FIELD, ORIGINAL_FIELD}
        self._metadatas = [(id, _with_string_keys(id, each)) for id, each in metadatas]
        room = MAX_FIELDS - len(self.types.keys() | self._own)
        for _, metadata in self._metadatas:
            for key, value in metadata.items():
                if key not in self.types and room > 0 and self._is_name(key):
                    # Even if it never gets a value, so that a filter knows the key.
                    self.types[key], room = "null", room - 1
                kind, word = self.types.get(key), _word(value)
                may_widen = widens or types.get(key) != "int"
                is_first = kind == "null" and word not in ("json", "nan") and key not in self._own
                if is_first or (may_widen and (kind, word) == ("int", "float")):
                    self.types[key] = word

    def columns(self) -> dict[str, Any]:
        rows = [self._row(id, metadata) for id, metadata in self._metadatas]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        texts = [name for name in names if name == JSON_FIELD or self.types.get(name) == "json"]
        return columns | {name: pa.array(columns[name], JSON) for name in texts}

    def _row(self, id: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        rest: dict[str, Any] = {}
        offsets: dict[str, float | None] = {}
        for key, value in metadata.items():
            kind, word = None if key in self._own else self.types.get(key), _word(value)
            if kind == "json" and word not in ("null", "nan"):
                fields[key] = _dumps(id, key, value)
            elif kind == word != "null" or (kind == "float" and _is_exact(word, value)):
                fields[key] = value
                if isinstance(value, date) and not isinstance(value, datetime):
                    offsets[key] = None
                elif isinstance(value, datetime) and (offset := value.utcoffset()) is not None:
                    offsets[key] = offset.total_seconds()
            else:
                rest[key] = None if word == "nan" else value
                fields |= {key: None} if kind else {}
        if offsets:
            fields[OFFSETS_FIELD] = json.dumps(offsets)
        if rest:
            # Key by key, so that an error names one.
            members = [_dumps(id, key, {key: value})[1:-1] for key, value in rest.items()]
            fields[JSON_FIELD] = b"{%b}" % b",".join(members)
        return fields

    def _is_name(self, key: str) -> bool:
        if key in self._own or key.startswith("$") or not is_unicode(key):
            return False
        field, *keys = split_path(key)
        is_path = keys and (field == JSON_FIELD or self.types.get(field) == "json")
        return 0 < len(key.encode()) <= MAX_FIELD_NAME_BYTES and not is_path


def _word(value: Any) -> str:
    """The narrowest type that holds it. NaN has none, since it may stand for a missing text."""
    if json_text.is_null(type(value)):
        return "null"
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        for word in ("string", "int"):
            if all(_scalar_word(item) == word for item in value):
                return f"{word}_list"
    return _scalar_word(value)


def _scalar_word(value: Any) -> str:
    word = next((word for word, classes in _CLASSES.items() if isinstance(value, classes)), "json")
    if word == "int" and not -(2**63) <= value < 2**63:
        return "json"
    return "nan" if word == "float" and value != value else word


def _is_exact(word: str, value: Any) -> bool:
    return word == "nan" or (word == "int" and abs(int(value)) <= 2**53)


def _with_string_keys(id: Any, metadata: Mapping[Any, Any]) -> Mapping[str, Any]:
    try:
        return json_text.with_string_keys(metadata)
    except ValueError as rule:
        raise InvalidArgumentError(f"the metadata for id {id!r:.100} must be {rule}") from None


def _dumps(id: Any, key: str, value: Any) -> bytes:
    try:
        return json_text.dumps(value, any_keys=True)
    except ValueError as rule:
        raise InvalidArgumentError(
            f"the metadata {key!r:.150} for id {id!r:.100} must be {rule}"
        ) from None


def from_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """``fields`` are those of one row, less its text and its nulls."""
    rest = fields.pop(ORIGINAL_FIELD, fields.pop(JSON_FIELD, {}))
    for key, seconds in json.loads(fields.pop(OFFSETS_FIELD, "{}")).items():
        if isinstance(time := fields.get(key), datetime):
            zone = timezone(timedelta(seconds=seconds or 0))
            fields[key] = (
                time.date() if seconds is None else time.replace(tzinfo=UTC).astimezone(zone)
            )
    return fields | dict(json.loads(rest) if isinstance(rest, str) else rest)


def upgrade(collection: Collection) -> None:
    """Makes JSON of the strings that release 0.2.0 wrote to `JSON_FIELD`."""
    is_declared = collection.info().fields[JSON_FIELD] == "json"
    # Declaring the field converts all the others at once.
    not_finite = {"$or": [{JSON_FIELD: {"$contains": word}} for word in ("NaN", "Infinity")]}
    rows = collection.get(where=AS_TEXT if is_declared else not_finite, fields=[JSON_FIELD])
    try:
        for text in {each for each in rows.fields[JSON_FIELD] if isinstance(each, str)}:
            value = json.loads(text, parse_constant=lambda word: None)
            changes = {JSON_FIELD: value if is_declared else json.dumps(value)}
            changes |= {ORIGINAL_FIELD: text} if json.dumps(value) != text else {}
            # By its text and not its id, so that a document which changes meanwhile is safe.
            collection.update(fields=changes, where={JSON_FIELD: text})
        collection.declare_fields({JSON_FIELD: "json"})
    except (FailedPreconditionError, PermissionDeniedError) as error:
        raise FailedPreconditionError(
            f"release 0.2.0 wrote to {collection.name!r}, so a client that may write must make "
            f"this call once, to convert {JSON_FIELD} ({error})"
        ) from None
