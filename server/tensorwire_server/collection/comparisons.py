"""One comparison of a filter: its values, the columns that it applies to, and where it holds."""

import datetime
import math
import operator as operators
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.plain import Values
from tensorwire.collection.types import JSON, WORDS, as_arrow
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection.fitting import MisfitError, items
from tensorwire_server.collection.sent import shown
from tensorwire_server.collection.text.segments import have_all
from tensorwire_server.collection.text.words import query_words
from tensorwire_server.core.spec import Array

# For each value of a column, whether a comparison holds. What it gives for a null is not used.
Predicate: TypeAlias = Callable[[pa.Array], Array]

# Values compare with those of their own family. In a path, "json" is an integer past 64 bits.
_FAMILIES = {"int": "number", "float": "number", "json": "number"}
_FAMILIES_OF_CLASSES = {bool: "bool", int: "number", float: "number", str: "string"}
_ORDERS = {
    "gt": (pc.greater, operators.gt),
    "gte": (pc.greater_equal, operators.ge),
    "lt": (pc.less, operators.lt),
    "lte": (pc.less_equal, operators.le),
}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NANOSECONDS = re.compile(r"[.,]\d{6}0*[1-9]")


def microseconds(text: str) -> int | None:
    """Since 1970, if ``text`` is ISO 8601 and no finer than that. A time with no zone is in UTC."""
    try:
        time = datetime.datetime.fromisoformat(text)
    except ValueError:
        return None
    since = (time if time.tzinfo else time.replace(tzinfo=datetime.UTC)) - _EPOCH
    return None if _NANOSECONDS.search(text) else since // datetime.timedelta(microseconds=1)


class Comparison:
    """``$ne`` and ``$nin`` are the `negated` ``$eq`` and ``$in``."""

    def __init__(self, label: str, operator: str, given: Values) -> None:
        self.operator = {"ne": "eq", "nin": "in"}.get(operator, operator)
        self.negated = self.operator != operator
        self._label, self._given = label, given
        if self.operator != "in" and len(given.items) != 1:
            raise self._refusal(f"must be one value, got {len(given.items):,}")
        try:
            values = (
                list(items(as_arrow(given), lambda: None)) if given.word == "json" else given.items
            )
        except MisfitError as misfit:
            raise self._refusal(f"must be {misfit.rule}") from None
        # By family, and for each the first one's place among those given.
        self.values: dict[str, list[Any]] = {}
        self._firsts: dict[str, int] = {}
        for place, value in enumerate(values):
            if value is None:
                raise self._refusal("must not be null; test for nulls with $exists")
            if value != value:
                raise self._refusal("must be a number, got nan")
            family = (
                given.word if given.word == "timestamp" else _FAMILIES_OF_CLASSES.get(type(value))
            )
            if family is None:
                raise self._refusal("cannot compare lists or dictionaries; use $in or a path")
            if family not in self.values:
                self.values[family], self._firsts[family] = [], place
            self.values[family].append(value)
        self.words: list[bytes] = []
        if operator == "match":
            self.check_type("string")
            self.words = query_words(label, self.values["string"][0])

    def check_for_field(self, kind: pa.DataType) -> None:
        """A value of another type than its field is a mistake, and not a wish for no row."""
        is_list, word = pa.types.is_list(kind), WORDS[kind]
        if word == "null":
            return
        if self.operator == "match" and word != "string":
            raise self._refusal(f"needs strings, and its type is {word}")
        if is_list and self.operator not in ("in", "contains"):
            raise self._refusal("cannot compare lists; use $contains or $in")
        if self.operator == "contains" and not is_list and word != "string":
            raise self._refusal(f"needs strings or lists, and its type is {word}")
        if word == "timestamp" and (texts := self.values.pop("string", None)):
            self.values["timestamp"] = times = list(map(microseconds, texts))
            if None in times:
                text = texts[times.index(None)]
                rule = "a time or ISO 8601 text, no finer than microseconds"
                raise self._refusal(f"must be {rule}, got {text!r:.100}")
        self.check_type(word.removesuffix("_list"))

    def check_type(self, word: str) -> None:
        for family in self.values.keys() - {_FAMILIES.get(word, word)}:
            got = shown(as_arrow(self._given), self._firsts[family])
            raise self._refusal(f"must be of type {word}, got {got}")

    def predicate(self, kind: pa.DataType) -> Predicate | None:
        """None if it is unknown for every value of that type."""
        if pa.types.is_list(kind):
            if self.operator not in ("in", "contains"):
                return None
            return _of_any_item(_among(kind.value_type, self._for(kind.value_type)))
        if not (values := self._for(kind)):
            return None
        if self.operator in _ORDERS:
            return _ordered(kind, self.operator, values[0])
        if self.operator == "match":
            return lambda column: have_all(column, self.words)
        if self.operator != "contains":
            return _among(kind, values)
        if kind != pa.string():
            return None
        return lambda column: _flags(pc.match_substring(column, values[0]))

    def _for(self, kind: pa.DataType) -> list[Any]:
        word = WORDS.get(kind, "")
        return self.values.get(_FAMILIES.get(word, word), [])

    def _refusal(self, rule: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._label} {rule}")


def _nearest_int(number: float) -> int:
    return int(min(max(number, -(2**63)), 2**63 - 1))


def _nearest_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


# Each gives a value of its type with no other between that and the number. Python compares an
# integer and a float exactly, and Arrow would round one.
_NEAREST = {pa.int64(): _nearest_int, pa.float64(): _nearest_float}


def _ordered(kind: pa.DataType, operator: str, value: Any) -> Predicate:
    if kind == JSON:
        return _of_long_integers(lambda number: _ORDERS[operator][1](number, value))
    near = _NEAREST[kind](value) if kind in _NEAREST else value
    if near != value:
        is_above = operator in ("gt", "gte")
        operator = operator[:2] + "e" * (is_above == (near > value))
    compare, bound = _ORDERS[operator][0], pa.scalar(near, kind)
    return lambda column: _flags(compare(column, bound))


def _among(kind: pa.DataType, values: list[Any]) -> Predicate:
    if kind == JSON:
        return _of_long_integers(set(values).__contains__)
    if nearest := _NEAREST.get(kind):
        values = [near for value in values if (near := nearest(value)) == value]
    if len(values) == 1:
        only = pa.scalar(values[0], kind)
        return lambda column: _flags(pc.equal(column, only))
    if kind == pa.float64() and 0.0 in values:  # Arrow's hash tells the two apart.
        values = [*values, 0.0, -0.0]
    options = pc.SetLookupOptions(pa.array(values, kind))
    return lambda column: _flags(pc.is_in(column, options=options))


def _of_long_integers(holds: Callable[[int], bool]) -> Predicate:
    return lambda column: np.array([holds(int(text or 0)) for text in column.to_pylist()], bool)


def _of_any_item(predicate: Predicate) -> Predicate:
    def holds(column: pa.Array) -> Array:
        found = np.zeros(len(column), bool)
        found[pc.list_parent_indices(column).to_numpy()[predicate(column.flatten())]] = True
        return found

    return holds


def _flags(tested: pa.Array) -> Array:
    bits = np.frombuffer(tested.buffers()[1] or b"", np.uint8)
    unpacked = np.unpackbits(bits, count=tested.offset + len(tested), bitorder="little")
    return unpacked[tested.offset :].view(bool)
