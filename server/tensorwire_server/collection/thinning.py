"""Frees the memory of values that no live row has, a few pieces at a time.

It changes nothing that a call can see and writes no file, so it works on replicas too, and with
next to no memory to spare.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorwire.errors import Reason, UnavailableError
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.ledger.pieces import Piece
from tensorwire_server.collection.ledger.sizes import cut
from tensorwire_server.collection.names import LOG
from tensorwire_server.core import mappings
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.store.store import Store, untrimmed_bytes

# It looks at every piece, so it waits until this share of them is stale.
UNTHINNED_SHARE = 1 / 8
LEAST_UNTHINNED_BYTES = 64 << 10
# A write waits for one step at most, which takes about a millisecond.
STEP_BYTES = 1 << 20
# How it waits for calls that still read the pieces that it has replaced.
PATIENCE_SECONDS, POLL_SECONDS = 30.0, 0.002


def is_worth_thinning(ledger: Ledger) -> bool:
    return ledger.unthinned_bytes > max(UNTHINNED_SHARE * ledger.nbytes, LEAST_UNTHINNED_BYTES)


def thinning_steps(ledger: Ledger) -> Iterator[tuple[list[tuple[str, Piece]], int]]:
    """The arguments of `Ledger.thinned` for each step. It holds no piece after that."""
    pieces = [(name, piece) for name, column in ledger.columns.items() for piece in column.pieces]
    stale, sizes = ledger.unthinned_bytes, np.array([piece.nbytes for _, piece in pieces], int)
    steps = [pieces[some] for some in reversed(cut(sizes, STEP_BYTES))]
    steps_to_a_trim = untrimmed_bytes(ledger.derived.budget) // STEP_BYTES + 1
    del ledger, pieces
    while steps:
        yield steps.pop(), 0 if steps else stale
        if len(steps) % steps_to_a_trim == 0:  # The new pieces may lie in another thread's arena.
            mappings.trim_heap()


def thin(store: Store, name: str, cancellation: Cancellation) -> None:
    key = name + LOG
    if not isinstance(ledger := getattr(store.versions.get(key), "index", None), Ledger):
        return
    numbering, steps = ledger.numbering, thinning_steps(ledger) if ledger.unthinned_bytes else ()
    del ledger
    for pieces, stale in steps:
        _wait_for_readers(store, cancellation)
        with store.turn([key], cancellation):
            version = store.versions.get(key)
            if not (version and isinstance(version.index, Ledger)):
                return
            if version.index.numbering is not numbering:
                return
            store.publish({key: replace(version, index=version.index.thinned(pieces, stale))})


def _wait_for_readers(store: Store, cancellation: Cancellation) -> None:
    """While a call reads an earlier state, a step takes memory and frees none."""
    budget, patience = store.budgets[0], time.monotonic() + PATIENCE_SECONDS
    cancellation.check()
    while budget.lingering > max(store.spare_bytes, 2 * STEP_BYTES):
        if time.monotonic() > patience:
            raise UnavailableError("other calls hold the memory; try again", Reason.SERVER_BUSY)
        time.sleep(POLL_SECONDS)
        cancellation.check()
