"""Frees the memory of values that no live row has, a few pieces at a time.

It changes nothing that a call can see and writes no file, so it works on replicas too, and with
next to no memory to spare.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.ledger.pieces import Piece
from tensorwire_server.collection.ledger.sizes import cut
from tensorwire_server.collection.names import LOG
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.store.store import Store

# It looks at every piece, so it waits until this share of them is stale.
UNTHINNED_SHARE = 1 / 8
LEAST_UNTHINNED_BYTES = 64 << 10
# A write waits for one step at most, which takes about a millisecond.
STEP_BYTES = 1 << 20


def is_worth_thinning(ledger: Ledger) -> bool:
    return ledger.unthinned_bytes > max(UNTHINNED_SHARE * ledger.nbytes, LEAST_UNTHINNED_BYTES)


def thinning_steps(ledger: Ledger) -> Iterator[tuple[list[tuple[str, Piece]], int]]:
    """The arguments of `Ledger.thinned` for each step. It holds no piece after that."""
    pieces = [(name, piece) for name, column in ledger.columns.items() for piece in column.pieces]
    stale, sizes = ledger.unthinned_bytes, np.array([piece.nbytes for _, piece in pieces], int)
    steps = [pieces[some] for some in reversed(cut(sizes, STEP_BYTES))]
    del ledger, pieces
    while steps:
        yield steps.pop(), 0 if steps else stale


def thin(store: Store, name: str, cancellation: Cancellation) -> None:
    key = name + LOG
    if not isinstance(ledger := getattr(store.versions.get(key), "index", None), Ledger):
        return
    numbering, steps = ledger.numbering, thinning_steps(ledger) if ledger.unthinned_bytes else ()
    del ledger
    for pieces, stale in steps:
        cancellation.check()
        with store.turn([key], cancellation):
            version = store.versions.get(key)
            if not (version and isinstance(version.index, Ledger)):
                return
            if version.index.numbering is not numbering:
                return
            store.publish({key: replace(version, index=version.index.thinned(pieces, stale))})
