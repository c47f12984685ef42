"""The writes that one commit makes to one collection."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.plain import ID
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger import ids as index
from tensorwire_server.collection.ledger.entries import ENTRY_BYTES, Commit, Entry
from tensorwire_server.collection.ledger.sizes import cut, value_bytes, width
from tensorwire_server.collection.names import LOG, VECTORS
from tensorwire_server.collection.state import State
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart, Location, Part
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.writes import Append

Columns = Mapping[str, pa.Array]


@dataclass
class Batch:
    """Each write sees those before it. A copy of the batch is unchanged by later ones."""

    # As it was committed last, and after the `entries`.
    before: State
    state: State
    entries: tuple[Entry, ...] = ()
    vectors: tuple[Part, ...] = ()
    # Upserts that are checked, and have no entries yet: many cost little more than one.
    waiting: tuple[Columns, ...] = ()
    waiting_bytes: int = 0
    # Whether any write may need more space than it frees.
    grows: bool = False

    def add(self, new: Sequence[Entry]) -> None:
        """For a `settled` batch."""
        if new:
            ledger = self.state.ledger.applied(new, tentative=True)
            self.state, self.entries = replace(self.state, ledger=ledger), (*self.entries, *new)

    def upsert(self, ctx: Context, columns: Columns, nbytes: int, vectors: Part) -> None:
        """``columns`` have the ledger's types, and take about ``nbytes``."""
        if self.waiting_bytes + nbytes > ENTRY_BYTES:
            self.settled(ctx)
        self.waiting, self.waiting_bytes = (*self.waiting, columns), self.waiting_bytes + nbytes
        self.vectors, self.grows = (*self.vectors, vectors), True

    def settled(self, ctx: Context) -> State:
        """After all the writes so far."""
        if self.waiting:
            ledger, columns = self.state.ledger, _joined(self.waiting)
            replaced = index.find(ctx, ledger, columns[ID])
            repeated = ledger.slots + _repeated(columns[ID])
            new = []
            for rows, some in in_entries(ctx, columns, self.waiting_bytes):
                new += entries.rows(ledger.slots + rows.start, some.items())
            self.add(new + entries.dead(np.union1d(replaced[replaced >= 0], repeated)))
            self.waiting, self.waiting_bytes = (), 0
        return self.state

    def stage(self, ctx: Context, transaction: Transaction, number: int | None = None) -> None:
        """As the commit of that ``number``, by default the next."""
        state, last = self.settled(ctx), self.before.ledger
        version, stale_since = self.before.vectors_version, self.before.stale_since
        if self.vectors:
            rows = _Rows(self.vectors, state.vectors)
            version = append(ctx, transaction, state.name + VECTORS, rows)
        if stale_since is None and state.ledger.stale_bytes > last.stale_bytes:
            stale_since = time.time()
        end = entries.commit(Commit(number or last.commit.number + 1, version, stale_since))
        if state.persistent:  # Otherwise nothing would ever read the log.
            encoded = HostPart(entries.encode([*self.entries, end]))
            append(ctx, transaction, state.name + LOG, encoded)
        transaction.set_index(state.name + LOG, state.ledger.applied([end]))


def append(
    ctx: Context, transaction: Transaction, name: str, rows: Part, persistent: bool | None = None
) -> str:
    """Stages rows that stay as they are until the commit, and gives the tensor's new version."""
    values = Operand(rows.shape, rows.dtype, 0, rows.location, expendable=True)
    write = Append(name=name, values=values, persistent=persistent)
    stored = transaction.stage(Context(ctx.backend, 1, [rows]), write, ctx.host_claim, 0)
    assert stored is not None
    return stored.version


def in_entries(ctx: Context, columns: Columns, nbytes: int) -> Iterator[tuple[slice, Columns]]:
    """Runs of rows that each suit one entry. All the rows take about ``nbytes``."""
    if nbytes <= ENTRY_BYTES:
        yield slice(0, None), columns
        return
    sizes = sum(width(each.type) + value_bytes(each) for each in columns.values())
    for rows in cut(np.asarray(sizes), ENTRY_BYTES):
        ctx.check()
        yield rows, {name: values[rows] for name, values in columns.items()}


class _Rows(Part):
    """Several matrices as one, which can be read only in blocks, as if it were in a file."""

    location = Location.FILE

    def __init__(self, parts: Sequence[Part], like: Spec) -> None:
        super().__init__(like.with_rows(sum([part.shape[0] for part in parts])))
        self._parts = parts

    def read(self, rows: slice | Array | None = None) -> Array:
        raise NotImplementedError

    def blocks(self, rows: Array | None = None) -> Iterator[Array]:
        """Each in its own type, which an append casts."""
        return (block for part in self._parts for block in part.blocks())


def _joined(tables: Sequence[Columns]) -> Columns:
    if len(tables) == 1:
        return tables[0]
    types = {name: values.type for table in tables for name, values in table.items()}
    return {
        name: pa.concat_arrays(
            [t[name] if name in t else pa.nulls(len(t[ID]), kind) for t in tables]
        )
        for name, kind in types.items()
    }


def _repeated(ids: pa.Array) -> Array:
    """The rows whose id comes again later."""
    if len(ids) == 1 or len((encoded := pc.dictionary_encode(ids)).dictionary) == len(ids):
        return np.empty(0, np.int64)
    codes, last = encoded.indices.to_numpy(), np.zeros(len(ids), np.int64)
    np.maximum.at(last, codes, np.arange(len(ids)))
    return np.flatnonzero(last[codes] != np.arange(len(ids)))
