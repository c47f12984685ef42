"""A filter's conditions, checked against a collection and ordered by their cost."""

import functools
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
import pyarrow as pa

from tensorwire.collection.plain import Condition, split_path
from tensorwire.collection.types import ARROW_TYPES, JSON
from tensorwire_server.collection.comparisons import Comparison
from tensorwire_server.collection.ledger.column import Column
from tensorwire_server.collection.ledger.pieces import Slots, listed
from tensorwire_server.collection.paths import Path, Paths
from tensorwire_server.collection.state import State
from tensorwire_server.collection.text.postings import HasWords
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array

# A cost is about the bytes that a test reads for one row. Searching text, and parsing it, each
# take so many times as long as comparing it.
_SEARCH_COST, _PARSE_COST = 8, 100
# Once no more than this share of the rows is undecided, the next test is given only those.
# Picking them out takes longer than a cheap test of all, and less than a costly one.
_NARROWED_SHARE, _NARROWED_SHARE_IF_COSTLY, _COSTLY = 1 / 4, 1 / 2, 64
# So many scattered strings are looked up at a time. Each takes 200 bytes meanwhile.
_GATHERED_ROWS = 2048


class Test(Protocol):
    # The fields that it reads.
    fields: set[str]
    cost: float

    def gives(self, ctx: Context, slots: Slots, outcome: bool) -> Array:
        """Whether it is true, or else false, for each live slot. For an unknown it is neither."""


def bound(condition: Condition, state: State, paths: Paths) -> Test:
    operator, conditions, name, given = condition
    if given is None:
        return _Logical(operator, [bound(each, state, paths) for each in conditions])
    comparison = Comparison(f"where: ${operator} of {name!r:.150}", operator, given)
    ledger, (field, keys) = state.ledger, _field_and_keys(name, state)
    column = ledger.column(field)
    if operator == "exists":
        comparison.check_type("bool")
    elif column.kind != JSON and not _has_only_empty_lists(column, field in ledger.declared):
        comparison.check_for_field(column.kind)
    if operator == "match" and column.kind != JSON:
        return HasWords(ledger, field, comparison.words)
    searches = operator in ("contains", "match")

    def cost(columns: Iterable[Column]) -> float:
        nbytes = sum([each.nbytes for each in columns]) / max(ledger.slots, 1)
        return 0 if operator == "exists" else nbytes * (_SEARCH_COST if searches else 1)

    if column.kind != JSON or (operator == "exists" and not keys):
        return _OfValues(comparison, field, lambda slots: [column], cost([column]))
    path = Path(field, tuple(keys), given.word == "timestamp")
    kept, parsing = paths.kept(path), _PARSE_COST * column.nbytes / max(ledger.slots, 1)
    read = functools.partial(paths.columns, path)
    return _OfValues(comparison, field, read, cost(kept.columns.values()) if kept else parsing)


def _field_and_keys(name: str, state: State) -> tuple[str, list[str]]:
    types = state.ledger.types
    if name not in types:
        field, *keys = split_path(name)
        # A field that has had only nulls may yet be of JSON.
        if field in types and (not keys or types[field] in (JSON, pa.null())):
            return field, keys
    state.type_of(name)
    return name, []


def _has_only_empty_lists(column: Column, is_declared: bool) -> bool:
    """Such a field counts as of strings, but its first items may be of another type."""
    is_open = column.kind == ARROW_TYPES["string_list"] and not is_declared
    return is_open and not column.has_items


class _Logical:
    def __init__(self, operator: str, tests: list[Test]) -> None:
        self._operator, self._tests = operator, sorted(tests, key=lambda test: test.cost)
        self.fields = {name for test in tests for name in test.fields}
        self.cost: float = sum([test.cost for test in tests])

    def gives(self, ctx: Context, slots: Slots, outcome: bool) -> Array:
        if self._operator == "not":
            return self._tests[0].gives(ctx, slots, not outcome)
        # One test decides a row if it fails where all must hold, or holds where any may.
        all_must = (self._operator == "and") == outcome
        undecided = np.ones(len(slots), bool)
        for test in self._tests:
            share = _NARROWED_SHARE_IF_COSTLY if test.cost > _COSTLY else _NARROWED_SHARE
            if (count := np.count_nonzero(undecided)) > share * len(slots):
                undecided &= test.gives(ctx, slots, outcome) == all_must
            elif count:
                left = np.flatnonzero(undecided)
                some = left + slots.start if isinstance(slots, range) else slots[left]
                undecided[left] = test.gives(ctx, some, outcome) == all_must
        return undecided if all_must else ~undecided


class _OfValues:
    """A comparison with a field or a path. ``read`` gives its values, in a column for each type."""

    def __init__(
        self,
        comparison: Comparison,
        field: str,
        read: Callable[[Slots], Iterable[Column]],
        cost: float,
    ) -> None:
        self._comparison, self._read = comparison, read
        self._predicate = functools.cache(comparison.predicate)
        self.fields, self.cost = {field}, cost

    def gives(self, ctx: Context, slots: Slots, outcome: bool) -> Array:
        comparison = self._comparison
        wants_true = outcome != comparison.negated
        if not comparison.values:  # Nothing is among no values, not even a null.
            return np.full(len(slots), not wants_true)
        is_exists = comparison.operator == "exists"
        holds, known = np.zeros(len(slots), bool), np.zeros(len(slots), bool)
        for column in self._read(slots):
            predicate = None if is_exists else self._predicate(column.kind)
            if predicate and column.kind == pa.string() and column.are_few(slots):
                for tile in ctx.tiles(len(slots), _GATHERED_ROWS):
                    for places, texts in column.gathered(listed(slots[tile])):
                        ctx.check()
                        holds[tile][places] |= predicate(texts)
                        known[tile][places] = True
                continue
            for found in column.selections(slots) if is_exists or predicate else ():
                ctx.check()
                valid: Array | bool = True
                if found.piece.values.null_count:
                    valid = found.values.is_valid().to_numpy(zero_copy_only=False)
                if is_exists or not wants_true:
                    known[found.places] |= valid
                if predicate:
                    tested = predicate(found.values)
                    holds[found.places] |= tested if valid is True else tested & valid
        if is_exists:
            return known if comparison.values["bool"][0] == outcome else ~known
        return holds if wants_true else known & ~holds
