"""Reads a collection's log, at a start or as a replica follows."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tensorwire.errors import FailedPreconditionError, Reason, TensorwireError
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger.entries import Distance, Entry, Kind
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.thinning import is_worth_thinning, thinning_steps
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.parts import Part
from tensorwire_server.store.version import Version

_SENSELESS = (pa.ArrowException, ValueError, LookupError, OSError, TypeError, AttributeError)


def read_ledger(name: str, log: Part, earlier: Version | None, claim: Claim) -> Ledger:
    """``log`` is the ``earlier`` version with more entries. ``claim`` grows by what those add."""
    try:
        return _read(log, earlier, claim)
    except (TensorwireError, MemoryError):
        raise
    except _SENSELESS as error:
        raise FailedPreconditionError(
            f"{name!r} is not the log of a collection: {error!s:.300}", Reason.DAMAGED_FILE
        ) from None


def _read(log: Part, earlier: Version | None, claim: Claim) -> Ledger:
    if log.ndim != 1 or log.dtype != np.uint8:
        raise ValueError(f"it holds {log.dtype} of shape {log.shape}")
    known = earlier.index if earlier and isinstance(earlier.index, Ledger) else None
    ledger, budget, own = known, claim.budget, claim.nbytes - (known.nbytes if known else 0)
    for batch in _batches(log, earlier.part.size if earlier and known else 0):
        if ledger is None:
            if batch[0].kind is not Kind.HEADER:
                raise ValueError("it has no header")
            ledger = Ledger(Distance(**batch[0].notes["distance"]), budget)
        ledger = ledger.applied(batch)
        # The log may hold far more than its live rows. The writer did not keep that either. But
        # thinning would only copy the pieces of a ledger that is in use.
        is_short = own + ledger.nbytes > budget.limit - budget.stored
        if known is None and (is_short or is_worth_thinning(ledger)):
            for pieces, stale in thinning_steps(ledger):
                ledger = ledger.thinned(pieces, stale)
        budget.check_possible(nbytes := max(own + ledger.nbytes, 0))
        claim.insist(nbytes)  # Calls that hold the memory must not keep a replica behind.
    if ledger is None:
        raise ValueError("it is empty")
    return ledger


def _batches(log: Part, start: int) -> Iterator[list[Entry]]:
    """Small entries are far quicker to apply together."""
    batch = []
    for entry, end in entries.decode(log, start):
        batch.append(entry)
        if end - start >= entries.ENTRY_BYTES or end == log.size:
            yield batch
            batch, start = [], end
