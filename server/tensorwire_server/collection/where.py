"""The slots that a filter matches, which are kept and follow each write."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorwire.collection.plain import Condition, Filter
from tensorwire_server.collection.conditions import bound
from tensorwire_server.collection.ledger.ledger import FILTER_SCRATCH
from tensorwire_server.collection.paths import Paths
from tensorwire_server.collection.state import State
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.filter import FixedMask

# Rows are scanned this many at a time, so that a call's scratch stays small.
SCANNED_ROWS = 1 << 17
# The masks of so many filters are kept.
KEPT_MASKS = 8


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
        test = bound(self.condition, state, Paths(ctx, ledger))
        flags, scanned = np.empty(ledger.slots, bool), 0
        if known is not None:
            flags[: (scanned := known.flags.size)] = known.flags.array
            for name in test.fields:
                updated = ledger.column(name).updated_since(known.entries)
                for tile in ctx.tiles(len(updated), SCANNED_ROWS):
                    flags[updated[tile]] = test.gives(ctx, updated[tile], True)
        for start in range(scanned, ledger.slots, SCANNED_ROWS):
            stop = min(start + SCANNED_ROWS, ledger.slots)
            flags[start:stop] = test.gives(ctx, range(start, stop), True)
        flags &= ledger.live
        return flags


EVERY_ROW = Where()


def filter_of(ctx: Context, where: Operand | None) -> Where:
    if where is None:
        return EVERY_ROW
    given: Filter = where.value(ctx)
    return Where(given.condition, given.key)


def filter_scratch(slots: int, where: object) -> int:
    return FILTER_SCRATCH * slots + (32 * min(slots, SCANNED_ROWS) if where else 0)
