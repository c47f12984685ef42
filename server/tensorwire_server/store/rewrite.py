"""The next version of a tensor, made from nothing while others still write to the last."""

import numpy as np

from tensorwire_server.core.budget import Claim
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.disk import npy
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import Staged, State


class Rewrite:
    """Rows go to a new file if it is ``persistent``, and to memory if it has a ``claim`` for them.

    ``spec`` has as many rows as are expected, and there may be more or fewer.
    """

    def __init__(
        self, transaction: Transaction, name: str, spec: Spec, persistent: bool, claim: Claim | None
    ) -> None:
        self._transaction, self._name, self._claim = transaction, name, claim
        self._spec, self._resident = spec.with_rows(0), None
        self._draft = transaction.draft(name, spec) if persistent else None
        if claim is not None:
            empty = transaction.buffers.adopt(np.empty(self._spec.shape, spec.dtype), claim)
            self._resident = transaction.buffers.extend(empty, spec.shape[0], claim).with_length(0)

    def add(self, rows: Array) -> None:
        first = self._spec.shape[0]
        self._spec = self._spec.with_rows(first + len(rows))
        if self._draft is not None:
            self._draft.write(npy.elements(rows))
        if self._resident is not None and self._claim is not None:
            buffers = self._transaction.buffers
            self._resident = buffers.extend(self._resident, first + len(rows), self._claim)
            self._resident.array[first:] = rows

    def sync(self) -> None:
        if self._draft is not None:
            self._draft.sync()

    def stage(self) -> str:
        """Once the transaction has its turn. Gives the new version."""
        draft, resident = self._draft, self._resident
        if draft is not None:
            draft.finish(self._spec)
        state = State(self._spec, draft is not None, in_file=resident is None)
        staged = Staged(state.held_by(resident) if resident else state, resident, draft)
        return self._transaction.replace(self._name, staged)
