"""When a collection is worth writing anew, and the plan that makes its new log."""

from typing import Any

import numpy as np

from tensorwire_server.collection.state import State
from tensorwire_server.collection.writes import BYTES
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.rules import INT64
from tensorwire_server.store.ledger import entries

# So a collection at rest takes at most a third more than its live rows, and each byte that is
# written is copied three times, amortised. Less than the least is not worth a write.
STALE_SHARE = 1 / 4
LEAST_STALE_BYTES = 64 << 10
# Each entry costs a filter some microseconds. A log may have the least number of them, and one more
# for each so many bytes, which is then what merging them costs for each write.
LEAST_ENTRIES = 64
BYTES_PER_ENTRY = 64 << 10
# The size of a merged entry.
ENTRY_BYTES = 16 << 20


def is_stale(state: State) -> bool:
    """Whether dead and outdated rows take too much."""
    ledger = state.ledger
    stale = ledger.stale_bytes + state.vectors.with_rows(ledger.slots - ledger.count).nbytes
    return stale > max(STALE_SHARE * (len(ledger.log) + state.vectors.nbytes), LEAST_STALE_BYTES)


def is_fragmented(state: State) -> bool:
    return state.ledger.entries > LEAST_ENTRIES + len(state.ledger.log) // BYTES_PER_ENTRY


def compact(state: State, corpus: Operand, drops_dead: bool) -> Plan:
    """A log of few entries, and the slots that it keeps. Their order stays, and so do all ties."""
    ledger = state.ledger
    count = ledger.count if drops_dead else ledger.slots

    def run(ctx: Context) -> dict[str, Any]:
        live = ledger.live()
        slots = np.flatnonzero(live) if drops_dead else np.arange(count)
        log = [entries.header(ledger.distance, ledger.types)]
        sizes = ledger.sizes(slots).cumsum()
        for some in np.split(slots, np.flatnonzero(np.diff(sizes // ENTRY_BYTES)) + 1):
            ctx.check()
            if len(some):
                log.append(entries.rows({name: ledger.take(name, some) for name in ledger.types}))
        if count > ledger.count:
            log.append(entries.dead(np.flatnonzero(~live)))
        return {"log": entries.joined(log), "slots": slots}

    nbytes = len(ledger.log) - (min(ledger.stale_bytes, len(ledger.log)) if drops_dead else 0)
    outputs = {"log": Spec((nbytes,), BYTES), "slots": Spec((count,), INT64)}
    scratch = nbytes + 2 * min(nbytes, ENTRY_BYTES) + 32 * ledger.slots
    return Plan(outputs, run, scratch, corpus=corpus, bounded=("log",), on_host=True)
