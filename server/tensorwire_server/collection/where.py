"""A filter on ids and fields: its checks against a collection, and the slots that it matches."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.plain import ID, Condition, Filter
from tensorwire.collection.types import WORDS, as_arrow
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection.ledger.entries import SLOT
from tensorwire_server.collection.ledger.ledger import KEPT_MASKS, Mask
from tensorwire_server.collection.sent import as_type, shown
from tensorwire_server.collection.state import State
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.filter import FixedMask

# Rows are scanned this many at a time, so that a call can stop and its scratch stays small.
SCANNED_ROWS = 1 << 17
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

    def test(self, column: Callable[[str], pa.ChunkedArray], rows: int) -> pa.ChunkedArray:
        """True, false or null for each row."""
        if self.values is not None:
            return self._compare(column(self.field), self.values)
        tests = (each.test(column, rows) for each in self.tests)
        if self.operator == "not":
            return pc.invert(next(tests))
        if not self.tests:
            return _constant(self.operator == "and", rows)
        return functools.reduce(pc.and_kleene if self.operator == "and" else pc.or_kleene, tests)

    def _compare(self, column: pa.ChunkedArray, values: pa.Array) -> pa.ChunkedArray:
        if self.operator == "exists":
            return column.is_valid() if values[0].as_py() else column.is_null()
        if not len(values):
            return _constant(self.operator == "nin", len(column))
        if column.type == pa.null():
            return _constant(None, len(column))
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


def _constant(value: bool | None, rows: int) -> pa.ChunkedArray:
    return pa.chunked_array([pa.repeat(pa.scalar(value, pa.bool_()), rows)])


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
        ledger = state.ledger
        masks = ledger.masks
        known = masks.get(self.key)
        if known is not None and known.entries > ledger.entries:
            return HostPart(self._extended(ctx, state, None))  # A later state has its place.
        if known is None or known.entries < ledger.entries:
            flags = FixedMask(self._extended(ctx, state, known))
            known = Mask(flags, ledger.entries, len(ledger.updates))
        masks.pop(self.key, None)
        masks[self.key] = known
        for key in list(masks)[:-KEPT_MASKS]:
            masks.pop(key, None)
        return known.flags

    def _extended(self, ctx: Context, state: State, known: Mask | None) -> Array:
        ledger = state.ledger
        if self.condition is None:
            return ledger.live()
        condition = _Test.of(self.condition, state)
        flags = np.empty(ledger.slots, bool)
        scanned = 0 if known is None else known.flags.size
        if known is not None:
            flags[:scanned] = known.flags.array

        def scan(rows: slice, slots: Array | None) -> Array:
            @functools.cache
            def column(name: str) -> pa.ChunkedArray:
                ctx.check()
                kind = ledger.types.get(name, pa.null())
                if slots is not None and name == ID:
                    return pa.chunked_array([ledger.take(ID, slots)])
                records = ledger.rows if slots is None else ledger.updates
                return records.column(name, kind, rows.start, rows.stop)

            tested = condition.test(column, rows.stop - rows.start)
            matches: Array = tested.combine_chunks().fill_null(False).to_numpy(zero_copy_only=False)
            return matches

        for rows in _tiles(scanned, ledger.slots):
            flags[rows] = scan(rows, None)
        for rows in _tiles(known.updates if known else 0, len(ledger.updates)):
            slots = ledger.updates.column(SLOT, pa.int64(), rows.start, rows.stop).to_numpy()
            flags[slots] = scan(rows, slots)  # Of a repeated slot, NumPy keeps the last.
        flags &= ledger.live()
        return flags


def _tiles(start: int, stop: int) -> list[slice]:
    return [slice(at, min(at + SCANNED_ROWS, stop)) for at in range(start, stop, SCANNED_ROWS)]


EVERY_ROW = Where()


def filter_of(ctx: Context, where: Operand | None) -> Where:
    if where is None:
        return EVERY_ROW
    given: Filter = where.value(ctx)
    return Where(given.condition, given.key)


def filter_scratch(slots: int, where: Operand | None) -> int:
    return 2 * slots + (32 * min(slots, SCANNED_ROWS) if where else 0)
