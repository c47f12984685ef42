"""Filters and short columns as plain Python values, which are quick to make, hash and read."""

import hashlib
import json
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorwire.collection.limits import MAX_FILTER_DEPTH, MAX_FILTER_VALUES, MAX_FILTERS
from tensorwire.collection.records import Fields
from tensorwire.errors import InvalidArgumentError
from tensorwire.results import Array

# The ids' name among the columns of a table, and in a filter.
ID = "$id"
DECLARABLE = ("bool", "int", "float", "string", "timestamp", "string_list", "int_list", "json")
# The types whose fields are masked arrays. The others are arrays of objects.
MASKED = {"bool": "bool", "int": "int64", "float": "float64", "timestamp": "datetime64[us]"}
# What a condition takes in a message, beside its field's name and its values.
_CONDITION_BYTES = 16
# A filter up to this size is its own key. Keys are kept, and outside the memory budget.
_LARGEST_KEY_BYTES = 4096


class Values(NamedTuple):
    """A column. A null is None, a timestamp is microseconds since 1970, and JSON is text.

    The type's ``word`` tells 1, 1.0 and True apart, which are equal and hash alike.
    """

    word: str
    items: Sequence[Any]

    @property
    def nbytes(self) -> int:
        """About what it takes in a message."""
        if self.word not in ("string", "json"):
            return (1 if self.word == "bool" else 8) * len(self.items)
        return len("".join(filter(None, self.items)).encode()) + 2 * len(self.items)


class Condition(NamedTuple):
    """One node of a filter: ``and``, ``or`` or ``not`` of others, or a test of a field."""

    operator: str
    conditions: tuple["Condition", ...] = ()
    field: str = ""
    values: Values | None = None

    def settled(self) -> bool | None:
        """What it gives for every row, if an empty ``and`` or ``or`` decides that."""
        parts = [each.settled() for each in self.conditions]
        if self.operator == "not":
            return None if parts[0] is None else not parts[0]
        if self.operator not in ("and", "or"):
            return None
        decisive = self.operator == "or"
        if decisive in parts:
            return decisive
        return None if None in parts else not decisive


@dataclass(slots=True)
class Filter:
    """A ``where``, as an input of a call."""

    condition: Condition
    # Equal only for filters that are the same.
    key: Hashable
    nbytes: int


class FilterReader:
    """Holds a filter to its limits while it is read, from a dictionary or from a message."""

    _conditions = _values = _nbytes = 0

    def __init__(self, label: str) -> None:
        self.label = label

    def count(self, depth: int, values: int = 0) -> None:
        """Call it for each condition, before going into it."""
        self._conditions += 1
        self._values += values
        if depth > MAX_FILTER_DEPTH:
            raise self.refusal(f"may be at most {MAX_FILTER_DEPTH} levels deep")
        if self._conditions > MAX_FILTERS:
            raise self.refusal(f"may have at most {MAX_FILTERS:,} conditions; use $in")
        if self._values > MAX_FILTER_VALUES:
            raise self.refusal(f"may have at most {MAX_FILTER_VALUES:,} values")

    def test(self, operator: str, field: str, values: Values) -> Condition:
        self._nbytes += len(field.encode()) + values.nbytes
        return Condition(operator, (), field, values)

    def finish(self, condition: Condition) -> Filter:
        nbytes = self._nbytes + _CONDITION_BYTES * self._conditions
        if nbytes <= _LARGEST_KEY_BYTES:
            return Filter(condition, condition, nbytes)
        return Filter(condition, hashlib.sha256(repr(condition).encode()).digest(), nbytes)

    def refusal(self, rule: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.label} {rule}")


def split_path(path: str) -> list[str]:
    """A field's name and then keys. A backslash keeps the next dot or backslash within a key."""
    keys = [""]
    for part in re.split(r"(\\[.\\]|\.)", path):
        if part == ".":
            keys.append("")
        else:
            keys[-1] += part[1] if part in ("\\.", "\\\\") else part
    return keys


def as_numpy(columns: Mapping[str, Any], shape: tuple[int, ...]) -> Fields:
    """The rows of a result. A reply has them so already, and the engine as `Values` or in Arrow."""
    arrays = Fields()
    arrays.types |= getattr(columns, "types", {})
    for name, column in columns.items():
        if isinstance(column, Values):  # A few ids.
            column = np.array(column.items, np.int64 if column.word == "int" else object)
        elif not isinstance(column, np.ndarray):
            arrays.types[name], column = _from_arrow(name, column)
        arrays[name] = column.reshape(shape)
    return arrays


def _from_arrow(name: str, column: Any) -> tuple[str, Array]:
    """Its type's word, and an array of its own, since Arrow's may be the store's memory."""
    from tensorwire.collection.types import WORDS

    word = WORDS[column.type]
    if word == "string":
        return word, column.to_numpy(zero_copy_only=False)
    if word == "json":
        values = (json.loads(text or "null") for text in column.to_pylist())
        return word, np.fromiter(values, object, len(column))
    if word not in MASKED:
        return word, np.fromiter(column.to_pylist(), object, len(column))
    nulls = np.zeros(len(column), bool)
    if column.null_count:
        nulls[:] = column.is_null().to_numpy(zero_copy_only=False)
        column = column.fill_null(False if word == "bool" else 0)
    array = np.array(column.to_numpy(zero_copy_only=False), MASKED[word])
    return word, array if name == ID else np.ma.MaskedArray(array, nulls)
