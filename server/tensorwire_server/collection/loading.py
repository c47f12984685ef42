"""Reads a collection's log, at a start or as a replica follows."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from tensorwire.errors import FailedPreconditionError, Reason, TensorwireError
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger.column import Column
from tensorwire_server.collection.ledger.entries import Distance, Entry, Kind
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.names import LOG
from tensorwire_server.collection.state import check_same_moment
from tensorwire_server.collection.thinning import (
    is_worth_thinning,
    thinning_steps,
    wait_for_readers,
)
from tensorwire_server.core import mappings
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.parts import Part
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.parts import FilePart
from tensorwire_server.store.store import untrimmed_bytes
from tensorwire_server.store.version import Version

_SENSELESS = (pa.ArrowException, ValueError, LookupError, OSError, TypeError, AttributeError)


def read_ledger(name: str, log: Part, earlier: Version | None, claim: Claim) -> Ledger:
    """``log`` is the ``earlier`` version with more entries. ``claim`` grows by what those add."""
    known = earlier.index if earlier and isinstance(earlier.index, Ledger) else None
    budget, others = claim.budget, claim.nbytes - (known.nbytes if known else 0)
    if known is None:  # A replica may just have given up the last ledger, to make room for this.
        spare = max(budget.limit - budget.stored - 2 * log.nbytes, 0)
        wait_for_readers(budget, spare, Cancellation())
        if log.nbytes > untrimmed_bytes(budget):
            mappings.trim_heap()
    with _reporting_damage(name):
        ledger = known or _first_state(log, budget)
        for batch, is_last in _batches(log, earlier.part.size if earlier and known else 0):
            ledger = ledger.applied(batch)
            # The log may hold far more than its live rows, which the writer did not keep either.
            # But thinning would only copy the pieces of a ledger that is in use.
            is_short = others + ledger.nbytes > budget.limit - budget.stored
            is_due = is_short or is_last or is_worth_thinning(ledger)
            if known is None and ledger.unthinned_bytes and is_due:
                for pieces, stale in thinning_steps(ledger):
                    ledger = ledger.thinned(pieces, stale)
            budget.check_possible(nbytes := max(others + ledger.nbytes, 0))
            claim.insist(nbytes)  # Calls that hold the memory must not keep a replica behind.
    return ledger


def check_files(collection: str, log: TensorFile, vectors: TensorFile) -> None:
    """Raises what a server would, for files whose checksums are right. It keeps no values."""
    with _reporting_damage(collection + LOG):
        ledger = _first_state(part := FilePart(log, log.spec), Budget(0))
        for batch, _ in _batches(part, 0):
            ledger = ledger.applied(batch)
            ledger.columns = {n: Column(c.kind, c.since) for n, c in ledger.columns.items()}
    check_same_moment(collection, ledger, vectors.spec, vectors.seal.version)


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (TensorwireError, MemoryError):
        raise
    except _SENSELESS as error:
        raise FailedPreconditionError(
            f"{name!r} is not the log of a collection: {error!s:.300}", Reason.DAMAGED_FILE
        ) from None


def _first_state(log: Part, budget: Budget) -> Ledger:
    if log.ndim != 1 or log.dtype != np.uint8 or not log.size:
        raise ValueError(f"it holds {log.dtype} of shape {log.shape}")
    first, _ = next(entries.decode(log, 0))
    if first.kind is not Kind.HEADER:
        raise ValueError("it has no header")
    return Ledger(Distance(**first.notes["distance"]), budget)


def _batches(log: Part, start: int) -> Iterator[tuple[list[Entry], bool]]:
    """Small entries are far quicker to apply together. Each batch says whether it is the last."""
    batch = []
    for entry, end in entries.decode(log, start):
        batch.append(entry)
        if end - start >= entries.ENTRY_BYTES or end == log.size:
            yield batch, end == log.size
            batch, start = [], end
