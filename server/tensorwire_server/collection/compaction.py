"""When a collection is worth writing anew, and the plan that makes its new log."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.ledger.sizes import width
from tensorwire_server.collection.state import State
from tensorwire_server.collection.writes import BYTES
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.registry import internal
from tensorwire_server.ops.rules import INT64

# So a collection at rest takes at most a third more than its live rows, and each byte that is
# written is copied three times, amortised. Less than the least is not worth a write.
STALE_SHARE = 1 / 4
LEAST_STALE_BYTES = 64 << 10
# With little memory to spare, it is worth this much copying to compact while a copy still fits.
URGENT_STALE_SHARE = 1 / 32
# Each entry costs a filter some microseconds. A log may have the least number of them, and one more
# for each so many bytes, which is then what merging them costs for each write.
LEAST_ENTRIES = 64
BYTES_PER_ENTRY = 64 << 10
# The size of a merged entry. It is there four times while it is gathered, ordered and encoded.
ENTRY_BYTES, ENTRY_COPIES = 4 << 20, 4
# Beyond its rows, each column of an entry takes less than this: its name, its type and padding.
COLUMN_HEADER_BYTES = 1024
# Lists of the slots and their sizes.
SLOT_SCRATCH = 40


def is_stale(state: State, free: int) -> bool:
    """Whether dead and outdated rows take too much, with ``free`` bytes of memory left."""
    ledger = state.ledger
    dead = state.vectors.with_rows(ledger.slots - ledger.count).nbytes
    stale, total = ledger.stale_bytes + dead, len(ledger.log) + state.vectors.nbytes
    if stale <= max(URGENT_STALE_SHARE * total, LEAST_STALE_BYTES):
        return False
    # Persistent vectors need no room, as they can go to their file.
    held, wasted = (len(ledger.log), ledger.stale_bytes) if state.persistent else (total, stale)
    copying = held - wasted + _scratch(state, min(held, ENTRY_BYTES))
    # A copy fits now, and would not once as much again has gone stale.
    urgent = 0 < free - copying < wasted
    return urgent or stale > STALE_SHARE * total


def is_fragmented(state: State) -> bool:
    ledger = state.ledger
    # Entries are cut as if no field were null, so even a small log may come out with this many.
    merged = ledger.slots * width(ledger.types.values()) // ENTRY_BYTES
    return ledger.entries > LEAST_ENTRIES + merged + len(ledger.log) // BYTES_PER_ENTRY


def sizes(state: State, drops_dead: bool) -> dict[str, int]:
    """The arguments of `new_log` that say how much memory it needs."""
    ledger = state.ledger
    each = ledger.sizes(_kept(ledger, drops_dead))
    count, total, largest = len(each), int(each.sum()), int(each.max(initial=0))
    # There is also the header, and an entry of the dead slots that stay.
    columns = (total // ENTRY_BYTES + 3) * len(ledger.types)
    nbytes = total + COLUMN_HEADER_BYTES * columns + INT64.itemsize * (count - ledger.count)
    scratch = _scratch(state, min(total, ENTRY_BYTES + largest))
    return {"count": count, "nbytes": nbytes, "scratch": scratch}


@internal
def new_log(state: Operand, drops_dead: bool, count: int, nbytes: int, scratch: int) -> Plan:
    """A log of few entries, and the slots that it keeps. Their order stays, and so do all ties."""

    def run(ctx: Context) -> dict[str, Any]:
        ledger = state.value(ctx).ledger
        slots = _kept(ledger, drops_dead)
        return {"log": entries.joined_within(nbytes, _entries(ctx, ledger, slots)), "slots": slots}

    outputs = {"log": Spec((nbytes,), BYTES), "slots": Spec((count,), INT64)}
    return Plan(outputs, run, scratch, bounded=("log",), on_host=True)


def _kept(ledger: Ledger, drops_dead: bool) -> Array:
    return np.flatnonzero(ledger.live()) if drops_dead else np.arange(ledger.slots)


def _entries(ctx: Context, ledger: Ledger, slots: Array) -> Iterator[pa.Buffer]:
    yield entries.header(ledger.distance, ledger.types)
    ends = np.flatnonzero(np.diff(ledger.sizes(slots).cumsum() // ENTRY_BYTES)) + 1
    for some in np.split(slots, ends) if len(slots) else ():
        ctx.check()
        yield entries.rows({name: ledger.take(name, some) for name in ledger.types})
    if len(dead := np.flatnonzero(~ledger.live(slots))):
        yield entries.dead(dead)


def _scratch(state: State, entry_bytes: int) -> int:
    return ENTRY_COPIES * entry_bytes + SLOT_SCRATCH * state.ledger.slots
