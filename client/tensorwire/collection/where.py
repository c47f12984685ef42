"""Reads the dictionary of a ``where`` as a `Filter`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwire.collection.limits import MAX_FILTER_BYTES
from tensorwire.collection.plain import ID, Condition, Filter, FilterReader, Values
from tensorwire.names import is_unicode

_LOGICAL = ("$and", "$or", "$not")
_COMPARISONS = (
    *("$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$in", "$nin"),
    *("$contains", "$match", "$exists"),
)
# The classes of values that need no Arrow to be read, with their type's word and its own class.
_PLAIN: dict[type, tuple[str, Any]] = {
    **dict.fromkeys((bool, np.bool_), ("bool", bool)),
    **dict.fromkeys((int, np.int64, np.int32), ("int", int)),
    **dict.fromkeys((float, np.float64), ("float", float)),
    **dict.fromkeys((str, np.str_), ("string", str)),
}


def read_filter(op: str, where: Mapping[str, Any]) -> Filter:
    reader = _Reader(f"{op}: where")
    read = reader.finish(reader.all_of(where, 1))
    if read.nbytes > MAX_FILTER_BYTES:
        raise reader.refusal(
            f"may take at most {MAX_FILTER_BYTES:,} bytes, got {read.nbytes:,}; "
            "to get or delete many rows by id, pass ids="
        )
    return read


class _Reader(FilterReader):
    def all_of(self, where: Any, depth: int, field: str | None = None) -> Condition:
        """The entries of one dictionary must all hold, and so must the operators of one field."""
        if type(where) is not dict and not isinstance(where, Mapping):
            raise self.refusal(f"must be made of dictionaries, got {where!r:.100}")
        if len(where) != 1:
            self.count(depth)
            depth += 1
        parts = []
        for key, value in where.items():
            if field is None:
                parts.append(self._entry(key, value, depth))
            elif key == "$not":
                self.count(depth)
                parts.append(Condition("not", (self._field(field, value, depth + 1),)))
            else:
                parts.append(self._comparison(field, key, value, depth))
        return parts[0] if len(parts) == 1 else Condition("and", tuple(parts))

    def _entry(self, key: Any, value: Any, depth: int) -> Condition:
        if key in _LOGICAL:
            self.count(depth)
            if key != "$not" and not isinstance(value, list | tuple):
                raise self.refusal(f"must have a list after {key}, got {value!r:.100}")
            parts = [self.all_of(each, depth + 1) for each in ([value] if key == "$not" else value)]
            return Condition(key[1:], tuple(parts))
        if not isinstance(key, str) or (key.startswith("$") and key != ID):
            raise self.refusal(f"must name a field, $id, $and, $or or $not, got {key!r:.100}")
        if not is_unicode(key):
            raise self.refusal(f"must name fields in valid Unicode, got {key!r:.150}")
        return self._field(str.__str__(key), value, depth)

    def _field(self, field: str, value: Any, depth: int) -> Condition:
        if type(value) in _PLAIN or not isinstance(value, (dict, Mapping)):
            return self._comparison(field, "$eq", value, depth)
        if not value:
            raise self.refusal(f"must have an operator for {field!r:.150}, got {{}}")
        return self.all_of(value, depth, field)

    def _comparison(self, field: str, operator: Any, value: Any, depth: int) -> Condition:
        if operator not in _COMPARISONS:
            raise self.refusal(
                f"must test {field!r:.150} with one of {' '.join(_COMPARISONS)}, "
                f"got {operator!r:.100}"
            )
        given = value if operator in ("$in", "$nin") else [value]
        given = list(given) if isinstance(given, (set, frozenset)) else given
        if (values := _plain(given)) is None:
            from tensorwire.collection.columns import compared

            label = f"{self.label}: {operator} of {field!r:.150}"
            operator, values = compared(label, operator, given)
        self.count(depth, len(values.items))
        return self.test(operator[1:], field, values)


def _plain(given: Any) -> Values | None:
    """A list of values of one usual class, if there is nothing to convert or to refuse."""
    if type(given) not in (list, tuple) or len(classes := set(map(type, given))) != 1:
        return None
    if (found := _PLAIN.get(classes.pop())) is None:
        return None
    word, items = found[0], tuple(map(found[1], given))
    if word == "int" and not (min(items) >= -(2**63) and max(items) < 2**63):
        return None
    return None if word == "string" and not is_unicode("".join(items)) else Values(word, items)
