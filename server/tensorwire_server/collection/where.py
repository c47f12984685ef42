"""A filter on ids and fields: its checks against a collection, and the slots that it matches."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.plain import Condition, Filter
from tensorwire.collection.types import WORDS, as_arrow
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection.ledger.column import Column
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.ledger.pieces import Slots, listed
from tensorwire_server.collection.sent import as_type, shown
from tensorwire_server.collection.state import State
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.filter import FixedMask

# Rows are scanned this many at a time, so that a call can stop and its scratch stays small.
SCANNED_ROWS = 1 << 17
# The masks of so many filters are kept.
KEPT_MASKS = 8
# Once no more than this share of the rows is undecided, the next test is given only those.
_NARROWED_SHARE = 1 / 4
_COMPARISONS = {
    "eq": pc.equal,
    "ne": pc.not_equal,
    "gt": pc.greater,
    "gte": pc.greater_equal,
    "lt": pc.less,
    "lte": pc.less_equal,
}
_STRINGS = (pa.string(), pa.list_(pa.string()), pa.null())


@dataclass(frozen=True)
class _Test:
    """A `Condition`, with its values in Arrow and in the type of its field."""

    operator: str
    tests: tuple["_Test", ...] = ()
    field: str = ""
    values: pa.Array | None = None

    @classmethod
    def of(cls, condition: Condition, state: State) -> "_Test":
        operator, conditions, field, given = condition
        if given is None:
            return cls(operator, tuple(cls.of(each, state) for each in conditions))
        values, kind = as_arrow(given), state.type_of(field)
        label = f"where: ${operator} of {field!r:.150}"
        if values.null_count:
            raise InvalidArgumentError(f"{label} must not be null; test for nulls with $exists")
        if values.type == pa.float64() and pc.any(pc.is_nan(values)).as_py():
            raise InvalidArgumentError(f"{label} must be a number, got nan")
        if operator not in ("in", "nin") and len(values) != 1:
            raise InvalidArgumentError(f"{label} must be one value, got {len(values):,}")
        if operator == "exists":
            kind = pa.bool_()
        elif operator == "contains":
            if kind not in _STRINGS:
                raise InvalidArgumentError(f"{label} needs strings, and its type is {WORDS[kind]}")
            kind = pa.string()
        elif pa.types.is_list(kind) or pa.types.is_list(values.type):
            raise InvalidArgumentError(f"{label} cannot compare lists; use $contains or $in")
        if isinstance(typed := as_type(values, kind), int):
            raise InvalidArgumentError(
                f"{label} must be of type {WORDS[kind]}, got {shown(values, typed)}"
            )
        return cls(operator, field=field, values=typed)

    def gives(self, ctx: Context, ledger: Ledger, slots: Slots, outcome: bool) -> Array:
        """Whether it is true, or else false, for each slot. For an unknown it is neither."""
        if self.values is not None:
            return self._compare(ctx, ledger.column(self.field), slots, self.values, outcome)
        if self.operator == "not":
            return self.tests[0].gives(ctx, ledger, slots, not outcome)
        # One test decides a row if it fails where all must hold, or holds where any may.
        all_must = (self.operator == "and") == outcome
        undecided = np.ones(len(slots), bool)
        for test in self.tests:
            if np.count_nonzero(undecided) > _NARROWED_SHARE * len(slots):
                undecided &= test.gives(ctx, ledger, slots, outcome) == all_must
            else:
                left = np.flatnonzero(undecided)
                undecided[left] = test.gives(ctx, ledger, listed(slots)[left], outcome) == all_must
        return undecided if all_must else ~undecided

    def _compare(
        self, ctx: Context, column: Column, slots: Slots, values: pa.Array, outcome: bool
    ) -> Array:
        if not len(values):
            return np.full(len(slots), (self.operator == "nin") == outcome)
        exists, flags = self.operator == "exists", np.zeros(len(slots), bool)
        for found in column.selections(slots):
            ctx.check()
            some = found.values
            tested = some.is_valid() if exists else self._test(some, values)
            tested = tested if exists or outcome else pc.invert(tested)
            flags[found.places] = tested.fill_null(False).to_numpy(zero_copy_only=False)
        return ~flags if exists and values[0].as_py() != outcome else flags

    def _test(self, column: pa.Array, values: pa.Array) -> pa.Array:
        """True, false or null for each of the column's values."""
        if self.operator in _COMPARISONS:
            return _COMPARISONS[self.operator](column, values[0])
        if self.operator == "contains":
            if column.type == pa.string():
                return pc.match_substring(column, values[0].as_py())
            found = np.zeros(len(column), bool)
            equal = pc.equal(pc.list_flatten(column), values[0])
            found[pc.list_parent_indices(column).filter(equal).to_numpy()] = True
        else:
            if column.type == pa.float64():  # Or -0.0 would not be among [0.0].
                column, values = pc.add(column, 0.0), pc.add(values, 0.0)
            found = pc.is_in(column, values)
            found = pc.invert(found) if self.operator == "nin" else found
        return pc.if_else(column.is_valid(), found, pa.scalar(None, pa.bool_()))

    def fields(self) -> set[str]:
        return (
            {self.field} if self.values is not None else {f for t in self.tests for f in t.fields()}
        )


class _Mask(NamedTuple):
    """The slots that matched a filter in one state, from which a later state's follow cheaply."""

    flags: HostPart
    entries: int


@dataclass(slots=True)
class Where:
    """A `Filter`, as the engine uses it."""

    # None matches every row.
    condition: Condition | None = None
    # Equal only for filters that are the same.
    key: Hashable = None

    def flags(self, ctx: Context, state: State) -> Array:
        return self.mask(ctx, state).array

    def mask(self, ctx: Context, state: State) -> HostPart:
        """For each slot, whether it is live and matches. It is kept, so it must not be changed.

        Only the entries that came since this filter was last used are scanned.
        """
        ledger, key = state.ledger, ("mask", self.key)
        known: _Mask | None = ledger.derived.get(ctx, key)
        if known is not None and known.entries == ledger.entries:
            return known.flags
        if known is not None and known.entries > ledger.entries:
            return HostPart(self._extended(ctx, state, None))  # A later state has its place.
        flags = FixedMask(self._extended(ctx, state, known))
        if not ledger.tentative:
            # With up to as much again for the order in which searches visit the rows.
            ledger.derived.put(ctx, key, _Mask(flags, ledger.entries), 2 * flags.size, KEPT_MASKS)
        return flags

    def _extended(self, ctx: Context, state: State, known: _Mask | None) -> Array:
        ledger = state.ledger
        if self.condition is None:
            return ledger.live
        test, flags, scanned = _Test.of(self.condition, state), np.empty(ledger.slots, bool), 0
        if known is not None:
            flags[: (scanned := known.flags.size)] = known.flags.array
            for name in test.fields():
                updated = ledger.column(name).updated_since(known.entries)
                for tile in ctx.tiles(len(updated), SCANNED_ROWS):
                    flags[updated[tile]] = test.gives(ctx, ledger, updated[tile], True)
        for start in range(scanned, ledger.slots, SCANNED_ROWS):
            stop = min(start + SCANNED_ROWS, ledger.slots)
            flags[start:stop] = test.gives(ctx, ledger, range(start, stop), True)
        flags &= ledger.live
        return flags


EVERY_ROW = Where()


def filter_of(ctx: Context, where: Operand | None) -> Where:
    if where is None:
        return EVERY_ROW
    given: Filter = where.value(ctx)
    return Where(given.condition, given.key)


def filter_scratch(slots: int, where: object) -> int:
    return 2 * slots + (32 * min(slots, SCANNED_ROWS) if where else 0)
