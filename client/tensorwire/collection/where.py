"""Turns the dictionary of a `where` into the protocol's tree."""

import functools
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.columns import column
from tensorwire.collection.limits import MAX_FILTER_BYTES, MAX_FILTER_DEPTH, MAX_FILTERS
from tensorwire.errors import InvalidArgumentError
from tensorwire.v1.collection_pb2 import Filter, FilterOperator
from tensorwire.wire.columns import write_column
from tensorwire.wire.schema import enum_numbers

_NUMBERS = {f"${word}": n for word, n in enum_numbers(FilterOperator.DESCRIPTOR).items()}
_LOGICAL = ("$and", "$or", "$not")
_COMPARISONS = [operator for operator in _NUMBERS if operator not in _LOGICAL]


class Where:
    """The entries of one dictionary must all hold, and so must the operators of one field."""

    def __init__(self, op: str, where: Mapping[str, Any]) -> None:
        self._label = f"{op}: where"
        self._count = 0
        self.message = Filter()
        self._all(self.message, where, 1)
        if (size := self.message.ByteSize()) > MAX_FILTER_BYTES:
            raise self._refusal(
                f"may take at most {MAX_FILTER_BYTES:,} bytes, got {size:,}; "
                "to get or delete many rows by id, pass ids="
            )

    def _all(self, message: Any, where: Any, depth: int, field: str | None = None) -> None:
        if not isinstance(where, Mapping):
            raise self._refusal(f"must be made of dictionaries, got {where!r:.100}")
        if len(where) != 1:
            self._begin(message, "$and", depth)
        for key, value in where.items():
            child, level = (
                (message, depth) if len(where) == 1 else (message.filters.add(), depth + 1)
            )
            if field is None:
                self._entry(child, key, value, level)
            elif key == "$not":
                self._begin(child, key, level)
                self._field(child.filters.add(), field, value, level + 1)
            else:
                self._comparison(child, field, key, value, level)

    def _entry(self, message: Any, key: Any, value: Any, depth: int) -> None:
        if key in _LOGICAL:
            self._begin(message, key, depth)
            if key != "$not" and not isinstance(value, list | tuple):
                raise self._refusal(f"must have a list after {key}, got {value!r:.100}")
            for each in [value] if key == "$not" else value:
                self._all(message.filters.add(), each, depth + 1)
        elif not isinstance(key, str) or (key.startswith("$") and key != "$id"):
            raise self._refusal(f"must name a field, $id, $and, $or or $not, got {key!r:.100}")
        else:
            self._field(message, key, value, depth)

    def _field(self, message: Any, field: str, value: Any, depth: int) -> None:
        if not isinstance(value, Mapping):
            self._comparison(message, field, "$eq", value, depth)
        elif not value:
            raise self._refusal(f"must have an operator for {field!r:.150}, got {{}}")
        else:
            self._all(message, value, depth, field)

    def _comparison(self, message: Any, field: str, operator: Any, value: Any, depth: int) -> None:
        if operator not in _COMPARISONS:
            raise self._refusal(
                f"must test {field!r:.150} with one of {' '.join(_COMPARISONS)}, "
                f"got {operator!r:.100}"
            )
        label = f"{self._label}: {operator} of {field!r:.150}"
        values = value if operator in ("$in", "$nin") else [value]
        values = list(values) if isinstance(values, set | frozenset) else values
        try:
            message.field = field
        except ValueError:
            raise self._refusal(f"must name fields in valid Unicode, got {field!r:.150}") from None
        read = functools.partial(column, label, values, lambda row: "in the filter")
        if (compared := read()).type == pa.float64():
            operator, compared = _for_both(operator, compared, read(as_decimals=False))
        self._begin(message, operator, depth)
        write_column(message.values, compared)

    def _begin(self, message: Any, operator: str, depth: int) -> None:
        """The server has the same limits, but a dictionary may contain itself."""
        self._count += 1
        if depth > MAX_FILTER_DEPTH:
            raise self._refusal(f"may be at most {MAX_FILTER_DEPTH} levels deep")
        if self._count > MAX_FILTERS:
            raise self._refusal(f"may have at most {MAX_FILTERS:,} conditions; use $in")
        message.operator = _NUMBERS[operator]

    def _refusal(self, rule: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._label} {rule}")


def _for_both(operator: str, decimals: pa.Array, exact: pa.Array) -> tuple[str, pa.Array]:
    """The test by which a float32 equals both its shortest decimal and its exact value.

    A row has the first if it was sent as a float32, and the second if its writer had widened it.
    """
    if decimals.equals(exact):
        return operator, decimals
    both = pa.concat_arrays([decimals, exact.filter(pc.not_equal(decimals, exact))])
    if operator in ("$gte", "$lt"):
        return operator, both.sort()[:1]
    if operator in ("$gt", "$lte"):
        return operator, both.sort()[-1:]
    if operator in ("$eq", "$in"):
        return "$in", both
    return ("$nin", both) if operator in ("$ne", "$nin") else (operator, decimals)
