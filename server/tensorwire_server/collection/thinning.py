"""Frees the memory of values that no live row has, a few pieces at a time.

It changes nothing that a call can see and writes no file, so it works on replicas too, and with
next to no memory to spare.
"""

import time
import weakref
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.ledger.pieces import Piece
from tensorwire_server.collection.ledger.sizes import cut
from tensorwire_server.collection.names import LOG
from tensorwire_server.core import mappings
from tensorwire_server.core.budget import Budget, busy_error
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
    """The arguments of `Ledger.thinned` for each step. It keeps no piece alive until its step."""
    columns = ledger.columns.items()
    pieces = [(name, weakref.ref(piece)) for name, column in columns for piece in column.pieces]
    sizes = np.array([piece.nbytes for _, column in columns for piece in column.pieces], int)
    stale, steps = ledger.unthinned_bytes, cut(sizes, STEP_BYTES)
    steps_to_a_trim = untrimmed_bytes(ledger.derived.budget) // STEP_BYTES + 1
    del ledger, columns
    for left, some in zip(reversed(range(len(steps))), steps, strict=True):
        yield _alive(pieces[some]), 0 if left else stale
        if left % steps_to_a_trim == 0:  # The new pieces may lie in another thread's arena.
            mappings.trim_heap()


def _alive(pieces: list[tuple[str, weakref.ref[Piece]]]) -> list[tuple[str, Piece]]:
    return [(name, piece) for name, reference in pieces if (piece := reference())]


def thin(store: Store, name: str, cancellation: Cancellation) -> None:
    # A name that no tensor has: a second pass at once would count the same bytes as freed.
    with store.turn([name + "@thinning"], cancellation):
        if not isinstance(ledger := getattr(store.versions.get(name + LOG), "index", None), Ledger):
            return
        numbering = ledger.numbering
        steps = thinning_steps(ledger) if ledger.unthinned_bytes else iter(())
        del ledger
        while _take_step(store, name + LOG, numbering, steps, cancellation):
            # While a call reads an earlier state, a step takes memory and frees none.
            wait_for_readers(store.budgets[0], max(store.spare_bytes, 0), cancellation)


def _take_step(
    store: Store,
    name: str,
    numbering: object,
    steps: Iterator[tuple[list[tuple[str, Piece]], int]],
    cancellation: Cancellation,
) -> bool:
    """Tells whether there was one, and the collection is still the same."""
    if (step := next(steps, None)) is None:
        return False
    with store.turn([name], cancellation):
        version = store.versions.get(name)
        if not (version and isinstance(ledger := version.index, Ledger)):
            return False
        if ledger.numbering is numbering:
            store.publish({name: replace(version, index=ledger.thinned(*step))})
        return ledger.numbering is numbering


def wait_for_readers(budget: Budget, spare: int, cancellation: Cancellation) -> None:
    """Until the earlier states that calls still read take little more than ``spare`` bytes."""
    patience = time.monotonic() + PATIENCE_SECONDS
    cancellation.check()
    while budget.lingering > spare + STEP_BYTES:
        if time.monotonic() > patience:
            raise busy_error()
        time.sleep(POLL_SECONDS)
        cancellation.check()
