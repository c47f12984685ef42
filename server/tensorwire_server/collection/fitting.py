"""The type that a field has after a write, and the write's values in that type.

A client does not know a field's type. It sends JSON where no other column keeps its values as they
were given, and any column may be for a field of any type.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection import json_text
from tensorwire.collection.types import ARROW_TYPES, JSON, WORDS

# A float holds every integer up to this.
_EXACT = 2**53
# A call can stop after so many values, or so many bytes of JSON.
_STEP_ROWS, _STEP_BYTES = 1 << 14, 1 << 20
_SCALARS = {type(None): "null", bool: "bool", float: "float", str: "string"}
_LISTS = ("string_list", "int_list")
# The word for lists that have had no item, and so may still be of either kind.
_EMPTY = "empty list"


class MisfitError(Exception):
    """The first ``row`` that a field of type ``word`` cannot hold, or that breaks a ``rule``."""

    def __init__(self, row: int, word: str = "", rule: str = "") -> None:
        self.row, self.word, self.rule = row, word, rule


def fitted(
    values: pa.Array, kind: pa.DataType, widens: bool, check: Callable[[], None]
) -> pa.Array:
    """``values`` as ``kind``, or as a wider type if the field has none yet or ``widens``."""
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    own, word = WORDS[values.type], WORDS[kind]
    if word == "null" and own == "float" and pc.all(pc.is_nan(values)).as_py():
        return pa.nulls(len(values))  # It may be pandas' way to say that a text is missing.
    if own != "json" and word in (own, "null"):
        return values
    if (own, word) == ("int", "float"):
        with suppress(pa.ArrowInvalid):  # Past `_EXACT`.
            return values.cast(kind)
    if own == "timestamp":
        raise MisfitError(pc.index(values.is_valid(), True).as_py(), word)
    if word == "json":
        return _as_json(values, check)
    start = _EMPTY if widens and word == "string_list" else word
    try:
        return _as_plain(items(values, check), start, widens)
    except MisfitError as misfit:
        is_open = own == "json" and start in ("null", _EMPTY) and not misfit.rule
        if is_open and pc.any(pc.match_substring_regex(values, r"^\s*[\[{]")).as_py():
            return _as_json(values, check)
        raise


def items(values: pa.Array, check: Callable[[], None]) -> Iterator[Any]:
    """Python's values. JSON is validated on the way."""
    is_json, unchecked = values.type == JSON, 0
    for start in range(0, len(values), _STEP_ROWS):
        check()
        some = values.slice(start, _STEP_ROWS)
        if not is_json:
            yield from some.to_pylist()
            continue
        for row, text in enumerate(some.view(pa.string()).to_numpy(zero_copy_only=False), start):
            if text is not None and (unchecked := unchecked + len(text)) > _STEP_BYTES:
                check()
                unchecked = 0
            try:
                yield None if text is None else json_text.loads(text)
            except ValueError as rule:
                raise MisfitError(row, rule=str(rule)) from None


def word_of(item: Any) -> str:
    """The narrowest type that holds a value."""
    if type(item) is int:
        return "int" if -(2**63) <= item < 2**63 else "json"
    if type(item) is not list:
        return _SCALARS.get(type(item), "json")
    if not (classes := set(map(type, item))):
        return _EMPTY
    if classes == {int} and word_of(min(item)) == word_of(max(item)) == "int":
        return "int_list"
    return "string_list" if classes == {str} else "json"


def _as_json(values: pa.Array, check: Callable[[], None]) -> pa.Array:
    """JSON's null and NaN are both null. Text that a client sent is kept as it is."""
    is_json, texts = values.type == JSON, []
    for row, item in enumerate(items(values, check)):
        if item in (math.inf, -math.inf):
            raise MisfitError(row, "json")
        try:
            is_null = item is None or item != item
            texts.append(None if is_null else b"" if is_json else json_text.dumps(item))
        except ValueError as rule:
            raise MisfitError(row, rule=str(rule)) from None
    made = pa.array(texts, JSON)
    return pc.if_else(made.is_valid(), values, made) if is_json else made


def _as_plain(given: Iterable[Any], word: str, widens: bool) -> pa.Array:
    held, is_new = [], word == "null"
    for row, item in enumerate(given):
        held.append(item)
        if (own := word_of(item)) in (word, "null") or item != item:
            continue
        if (word == "null" and own != "json") or (word == _EMPTY and own in _LISTS):
            word = own
        elif (word, own) == ("int", "float"):
            if not is_new and item.is_integer() and word_of(int(item)) == "int":
                held[-1] = int(item)
            elif is_new or widens:
                word = "float"
            else:
                raise MisfitError(row, word)
        elif (word, own) != ("float", "int") and not (word in _LISTS and own == _EMPTY):
            raise MisfitError(row, {"null": "int", _EMPTY: "string_list"}.get(word, word))
    if word != "float":
        held = [item if item == item else None for item in held]
        return pa.array(held, ARROW_TYPES["string_list" if word == _EMPTY else word])
    for row, item in enumerate(held):
        if type(item) is int and abs(item) > _EXACT:
            raise MisfitError(row, word)
    return pa.array(held, pa.float64())
