"""Boosts as plain values, their rules, and how they are read from dictionaries."""

import contextlib
import datetime
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorwire.collection.limits import MAX_BOOST_BYTES, MAX_BOOSTS
from tensorwire.collection.plain import Filter, Values
from tensorwire.collection.where import read_filter
from tensorwire.errors import InvalidArgumentError
from tensorwire.names import is_unicode

_FORMS = ({"field"}, {"where"}, {"field", "near", "half_life"}, {"field", "match"})
_NO_FIXED_LENGTH = ("Y", "M", "generic")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Boost(NamedTuple):
    """One term of a score. The parts that it has say which kind it is."""

    weight: float | None = None
    field: str | None = None
    where: Filter | None = None
    near: Values | None = None
    # In the field's unit, and in seconds for times.
    half_life: float | None = None
    # One text for all queries, or one for each.
    match: tuple[str, ...] | None = None

    @property
    def nbytes(self) -> int:
        texts = Values("string", (self.field, *(self.match or ())))
        return texts.nbytes + (self.where.nbytes if self.where else 0)

    def check(self, label: str) -> None:
        given = [key for key, value in zip(self._fields, self, strict=True) if value is not None]
        if self.weight is None or set(given[1:]) not in _FORMS:
            raise InvalidArgumentError(
                f"{label} must have a weight, and beside it a field, a where, a field with near "
                f"and half_life, or a field with match, got {', '.join(given) or 'nothing'}"
            )
        if not math.isfinite(self.weight):
            raise InvalidArgumentError(f"{label}: weight must be finite, got {self.weight}")
        if self.half_life is not None and not 0 < self.half_life < math.inf:
            raise InvalidArgumentError(
                f"{label}: half_life must be positive and finite, got {self.half_life}"
            )
        if self.near is not None:
            word, items = self.near
            is_one = word in ("int", "float", "timestamp") and len(items) == 1
            if not is_one or items[0] is None or not math.isfinite(items[0]):
                raise InvalidArgumentError(
                    f"{label}: near must be one time or finite number, got {list(items)!r:.100}"
                )


@dataclass(slots=True)
class Boosts:
    """A ``boost``, as an input of a call."""

    terms: Sequence[Boost]
    nbytes: int


def checked_boosts(label: str, count: int, unread: Iterable[Boost]) -> Boosts:
    """Holds so many boosts to their rules while they are read, from dictionaries or messages."""
    if count > MAX_BOOSTS:
        raise InvalidArgumentError(f"{label} may have at most {MAX_BOOSTS} entries, got {count:,}")
    terms, nbytes = [], 0
    for number, boost in enumerate(unread):
        boost.check(f"{label} {number}")
        terms.append(boost)
        if (nbytes := nbytes + boost.nbytes) > MAX_BOOST_BYTES:
            raise InvalidArgumentError(f"{label} may take at most {MAX_BOOST_BYTES:,} bytes")
    return Boosts(terms, nbytes)


def read_boosts(op: str, given: Any) -> Boosts | None:
    listed = given if isinstance(given, list | tuple) else [given]
    unread = (_read(f"{op}: boost {number}", each) for number, each in enumerate(listed))
    return checked_boosts(f"{op}: boost", len(listed), unread) if listed else None


def _read(label: str, given: Any) -> Boost:
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"{label} must be a dictionary, got {given!r:.100}")
    parts: dict[str, Any] = {}
    for key, value in given.items():
        if key == "where":
            parts[key] = read_filter(label, value)
        elif key == "field":
            parts[key] = _text(f"{label}: field", value)
        elif key == "match":
            is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
            texts = value if is_list else [value]
            parts[key] = tuple([_text(f"{label}: match", text) for text in texts])
            if not parts[key]:  # On the wire, that would be a boost by the field's number.
                raise InvalidArgumentError(f"{label}: match must have a text, got an empty list")
        elif key == "near":
            parts[key] = _near(f"{label}: near", value)
        elif key == "half_life" and isinstance(value, datetime.timedelta | np.timedelta64):
            parts[key] = _seconds(f"{label}: half_life", value)
            if isinstance(given.get("near"), numbers.Real):
                raise InvalidArgumentError(
                    f"{label}: half_life must be a number as near is, got {value!r:.100}"
                )
        elif key in ("weight", "half_life"):
            parts[key] = _number(f"{label}: {key}", value)
        else:
            raise InvalidArgumentError(
                f"{label} may have the keys {', '.join(Boost._fields)}, got {key!r:.100}"
            )
    return Boost(**parts)


def _text(label: str, value: Any) -> str:
    if not (isinstance(value, str) and is_unicode(value)):
        raise InvalidArgumentError(f"{label} must be text, got {value!r:.100}")
    return str.__str__(value)


def _number(label: str, value: Any) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64):
        with contextlib.suppress(OverflowError):
            return float(value)
    raise InvalidArgumentError(f"{label} must be a number, got {value!r:.100}")


def _seconds(label: str, span: Any) -> float:
    if isinstance(span, datetime.timedelta):  # NumPy 1 cannot divide one.
        return span.total_seconds()
    if np.datetime_data(span.dtype)[0] in _NO_FIXED_LENGTH:
        raise InvalidArgumentError(f"{label} must have a unit of fixed length, got {span!r}")
    return float(span / np.timedelta64(1_000_000, "us"))


def _near(label: str, value: Any) -> Values:
    if isinstance(value, numbers.Real):
        return Values("float", (_number(label, value),))
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = datetime.datetime.fromisoformat(value)
    if type(value) is datetime.datetime:  # By way of Arrow, it would add a tenth to a search.
        since = (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)) - _EPOCH
        return Values("timestamp", (since // datetime.timedelta(microseconds=1),))
    from tensorwire.collection.columns import column
    from tensorwire.collection.types import as_values

    return as_values(column(label, [value], lambda row: "in the boost"))
