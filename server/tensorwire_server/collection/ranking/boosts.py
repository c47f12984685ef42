"""What the boosts add to each row's score, and which rows could gain at least so much."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from tensorwire.collection.boosts import Boost
from tensorwire.collection.limits import MAX_FIELDS
from tensorwire.collection.types import WORDS
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.state import State
from tensorwire_server.collection.text.bm25 import SCORING_BYTES, Bm25
from tensorwire_server.collection.text.words import query_words
from tensorwire_server.collection.where import Where
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array

# A bound is loosened by this share of the magnitudes in it. Each of its few dozen operations rounds
# by 2**-53 of one of them, so no row is ruled out by rounding. The second covers underflow.
_SLACK, _TINY = 1e-9, 1e-300
_NUMBERS = ("int", "float")


def slack(*numbers: float) -> float:
    return _SLACK * sum(map(abs, numbers)) + _TINY


class Term(Protocol):
    @property
    def most(self) -> float:
        """It adds no more than this to any row."""

    def at(self, slots: Array) -> Array:
        """What it adds to these slots, or NaN for nothing."""

    def reaching(self, least: float) -> Array | bool:
        """Flags at least the slots to which it adds ``least`` or more, but for rounding."""


class _Multiple(NamedTuple):
    """``weight * (values / unit)``."""

    values: Array
    weight: float
    most: float
    unit: float = 1.0

    def at(self, slots: Array) -> Array:
        return self.weight * (self.values[slots] / self.unit)

    def reaching(self, least: float) -> Array | bool:
        limit = least / self.weight * self.unit
        if least > 0:
            return self.values >= limit if self.weight > 0 else self.values <= limit
        return ~(self.values < limit if self.weight > 0 else self.values > limit)  # Nulls too.


class _Decay(NamedTuple):
    values: Array
    weight: float
    most: float
    near: float
    half_life: float

    def at(self, slots: Array) -> Array:
        halvings = np.abs(self.values[slots] - self.near) / self.half_life
        added: Array = self.weight * np.exp2(-halvings)
        return added

    def reaching(self, least: float) -> Array | bool:
        if not 0 < least < self.weight:
            return least <= self.most
        reach = self.half_life * (math.log2(self.weight) - math.log2(least))
        return (self.values >= self.near - reach) & (self.values <= self.near + reach)


class _Match(NamedTuple):
    """It becomes a term once the query is known."""

    bm25: Bm25
    weight: float
    # For each query.
    words: list[list[bytes]]

    def term(self, ctx: Context, query: int) -> Term:
        scores = self.bm25.scores(ctx, self.words[query])
        return _Multiple(scores, self.weight, max(self.weight, 0), scores.max(initial=0) or 1.0)


class Sum:
    """The boosts of one query."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms, self._bounds = terms, [term.most for term in terms]

    def at(self, slots: Array) -> Array:
        total = np.zeros(len(slots))
        for term in self._terms:
            added = term.at(slots)
            np.add(total, added, out=total, where=added == added)
        return total

    def narrow(self, flags: Array, score: float, distance: float) -> None:
        """Clears the flags of slots that cannot have ``score`` at ``distance``, or most of them."""
        spare = sum(self._bounds) - distance - score + slack(score, distance, *self._bounds)
        if spare < 0:
            flags[:] = False
        elif spare < math.inf:
            for term in self._terms:
                flags &= term.reaching(term.most - spare)


class Boosting:
    """A call's boosts, checked against a collection, for so many queries among matching rows."""

    def __init__(
        self, ctx: Context, state: State, boosts: Sequence[Boost], where: Where, queries: int
    ) -> None:
        self._ctx, self._state, self._where, self._queries = ctx, state, where, queries
        terms = [self._bound(f"boost {number}", boost) for number, boost in enumerate(boosts)]
        self._terms = [term for term, boost in zip(terms, boosts, strict=True) if boost.weight]

    def of_query(self, query: int) -> Sum:
        ctx = self._ctx
        return Sum([t.term(ctx, query) if isinstance(t, _Match) else t for t in self._terms])

    def _bound(self, label: str, boost: Boost) -> Term | _Match:
        ctx, state, (weight, field, where, near, half_life, match) = self._ctx, self._state, boost
        assert weight is not None
        if where is not None:
            ctx.host_claim.grow(state.ledger.slots)
            return _Multiple(
                Where(where.condition, where.key).flags(ctx, state), weight, max(weight, 0)
            )
        assert field is not None
        if match is not None:
            return self._match(label, field, weight, match)
        is_time = near is not None and near.word == "timestamp"
        label += f": with {'a time' if is_time else 'a number'} as near," if near else ":"
        check_type(state, f"{label} field", field, ("timestamp",) if is_time else _NUMBERS)
        values, lowest, highest, _ = _numbers(ctx, state.ledger, field)
        if near is None or half_life is None:
            return _Multiple(values, weight, max(weight * lowest, weight * highest))
        half_life *= 1e6 if is_time else 1
        return _Decay(values, weight, max(weight, 0), float(near.items[0]), half_life)

    def _match(self, label: str, field: str, weight: float, texts: Sequence[str]) -> Term | _Match:
        ctx, state = self._ctx, self._state
        if len(texts) not in (1, self._queries):
            raise InvalidArgumentError(
                f"{label}: match must be one text, or one for each of the {self._queries:,} "
                f"queries, got {len(texts):,}"
            )
        check_type(state, f"{label}: field", field, ("string",))
        words = [query_words(f"{label}: match", texts[t.start]) for t in ctx.tiles(len(texts), 1)]
        ctx.host_claim.grow(SCORING_BYTES * state.ledger.slots)
        asked, flags = list(set().union(*words)), self._where.flags(ctx, state)
        match = _Match(Bm25(ctx, state.ledger, field, asked, flags, self._where.key), weight, words)
        return match.term(ctx, 0) if len(texts) == 1 else match


def check_type(state: State, label: str, field: str, words: Sequence[str]) -> None:
    if (word := WORDS[state.type_of(field)]) not in (*words, "null"):
        raise InvalidArgumentError(
            f"{label} {field!r:.150} must be of type {' or '.join(words)}, and its type is {word}"
        )


class _Numbers(NamedTuple):
    """A field in one state, with NaN for a null, and bounds that have 0 between them."""

    values: Array
    lowest: float
    highest: float
    entries: int


def _numbers(ctx: Context, ledger: Ledger, field: str) -> _Numbers:
    """They are kept, and only the slots that were written since are read."""
    key, column = ("numbers", field), ledger.column(field)
    known: _Numbers | None = ledger.derived.get(ctx, key)
    if known is not None and known.entries == ledger.entries:
        return known
    is_latest = not ledger.tentative and (known is None or known.entries < ledger.entries)
    if known is None or known.entries > ledger.entries:
        known = _Numbers(np.empty(0), 0.0, 0.0, ledger.entries)
    ctx.host_claim.grow(8 * ledger.slots)
    values, (_, lowest, highest, since) = np.empty(ledger.slots), known
    values[: len(known.values)] = known.values
    updated, added = column.updated_since(since), range(len(known.values), ledger.slots)
    values[updated] = values[added.start :] = np.nan
    for slots in (updated, added):
        for found in column.selections(slots):
            ctx.check()
            some = found.values
            some = some.view(pa.int64()) if pa.types.is_timestamp(some.type) else some
            numbers = some.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            if slots is added:
                values[added.start :][found.places] = numbers
            else:
                values[updated[found.places]] = numbers
            lowest = float(np.fmin.reduce(numbers, initial=lowest))
            highest = float(np.fmax.reduce(numbers, initial=highest))
    derived = _Numbers(values, lowest, highest, ledger.entries)
    if is_latest:
        ledger.derived.put(ctx, key, derived, values.nbytes, MAX_FIELDS)
    return derived
