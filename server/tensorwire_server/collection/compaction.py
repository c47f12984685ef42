"""Writes a collection anew without its dead rows, while calls go on reading and writing it.

It copies one state, and then what has changed since, until little is left. Only for that rest
does it hold up writes. Rows keep their order, and so do all ties.
"""

import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from tensorwire.collection.plain import ID
from tensorwire.errors import Reason, TensorwireError
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger.entries import ENTRY_BYTES, Commit, Entry
from tensorwire_server.collection.ledger.ledger import ROW_COPIES, SLOT_BYTES, SLOT_SCRATCH, Ledger
from tensorwire_server.collection.ledger.sizes import cut
from tensorwire_server.collection.names import LOG, VECTORS, tensors_of
from tensorwire_server.collection.state import State, look_up
from tensorwire_server.collection.thinning import thin
from tensorwire_server.core import mappings
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.parts import Part
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.disk.files import TensorFile
from tensorwire_server.store.rewrite import Rewrite
from tensorwire_server.store.snapshot import Snapshot
from tensorwire_server.store.store import Store
from tensorwire_server.store.transaction import Transaction
from tensorwire_server.store.version import Version

# So a collection at rest takes at most a third more than its live rows, and each byte that is
# written is copied three times, amortised. Less than the least is not worth a write.
STALE_SHARE = 1 / 4
LEAST_STALE_BYTES = 64 << 10
# A commit takes about a kilobyte of the log, and a tenth of a millisecond of a start. The log may
# have the least number of them, and one more for each so many bytes that compacting it would copy.
LEAST_COMMITS = 1024
BYTES_PER_COMMIT = 8 << 10
# Writes wait once a round has copied no more than this, or after so many rounds.
LAST_ROUND_BYTES, MAX_ROUNDS = 1 << 20, 8
# The sizes of so many rows are worked out at a time.
_SIZED_ROWS = 1 << 16
# A block from a file is thinned out in so many parts, which keeps the copies small.
_BLOCK_PARTS = 8


class SupersededError(Exception):
    """The collection was deleted, renamed or replaced meanwhile."""


def stale_bytes(state: State) -> int:
    """What a compaction would free: on disk, or in memory for a collection with no files."""
    ledger = state.ledger
    dead = state.vectors.with_rows(ledger.slots - ledger.count)
    return dead.nbytes + (ledger.stale_bytes if state.persistent else SLOT_BYTES * dead.shape[0])


def would_help(state: State) -> bool:
    return bool(stale_bytes(state)) or state.stale_since is not None or is_worth_compacting(state)


def is_worth_compacting(state: State) -> bool:
    ledger = state.ledger
    copied = state.log_bytes if state.persistent else ledger.nbytes
    copied += state.vectors.nbytes * (ledger.count < ledger.slots)  # Or they stay as they are.
    if stale_bytes(state) > max(STALE_SHARE * copied, LEAST_STALE_BYTES):
        return True
    return state.persistent and ledger.commits > LEAST_COMMITS + copied // BYTES_PER_COMMIT


def compact(store: Store, name: str, cancellation: Cancellation) -> None:
    """Afterwards no file holds a value that had been deleted before."""
    with (
        closing(Transaction(store)) as transaction,
        Claim(store.budgets[0]) as scratch,
        Claim(store.budgets[0]) as vectors,
    ):
        mappings.trim_heap()  # A write that was refused has left pages that it could not use.
        copy = _Copy(transaction, name, scratch, vectors, cancellation)
        copy.catch_up()
        thin(store, name, cancellation)  # So that the new ledger can share all its values.
        for _ in range(MAX_ROUNDS):
            copy.sync()
            if copy.catch_up() <= LAST_ROUND_BYTES:
                break
        transaction.take_turn(tensors_of(name), cancellation)
        copy.catch_up()
        copy.stage()
        transaction.commit(cancellation, frees_space=True)
    mappings.trim_heap()


class _Copy:
    """The new log and the new vectors, as far as they have come."""

    def __init__(
        self,
        transaction: Transaction,
        name: str,
        scratch: Claim,
        for_vectors: Claim,
        cancellation: Cancellation,
    ) -> None:
        self._transaction, self._name, self._cancellation = transaction, name, cancellation
        self._store, self._began = transaction.store, time.time()
        state = look_up(name, Snapshot(self._store))
        ledger, live = state.ledger, state.vectors.with_rows(state.ledger.count)
        self._numbering, self._drops_slots = ledger.numbering, ledger.count < ledger.slots
        # No write may take this room, but calls may hold it while they wait for this very work.
        copied = ROW_COPIES * min(ENTRY_BYTES, ledger.nbytes) + state.vectors.block_bytes
        scratch.insist(SLOT_SCRATCH * ledger.slots + copied)
        self._log = self._vectors = None
        if state.persistent:
            most = Spec((min(ledger.rewritten_bytes, ledger.nbytes),), np.dtype(np.uint8))
            self._log = Rewrite(transaction, name + LOG, most, True, None)
        if self._drops_slots:
            fits = live.nbytes <= self._store.spare_bytes and for_vectors.try_resize(live.nbytes)
            # Without room for a copy, they give way to their file, or else move up where they are.
            if fits or state.persistent:
                claim = for_vectors if fits else None
                self._vectors = Rewrite(transaction, name + VECTORS, live, state.persistent, claim)
        # Of the state that it has copied: which slots it kept, which were live, and so on.
        self._kept: Array = np.empty(0, bool)
        self._live, self._entries = self._kept, 0
        self._columns: dict[str, int] = {}
        self._fields: Entry | None = None
        self._file: TensorFile | None = None
        # These it leaves out. What goes stale from now on, it may have copied already.
        self._freed = ledger.stale_bytes

    def catch_up(self) -> int:
        """Copies what has changed, and tells how many bytes that took."""
        snapshot = Snapshot(self._store)
        try:
            for name in tensors_of(self._name):
                snapshot.find(name)
            snapshot.take(self._cancellation)
            self._check()
            ledger, done, copied = look_up(self._name, snapshot).ledger, len(self._kept), 0
            if ledger.numbering is not self._numbering:
                raise SupersededError
            new = ledger.live[done:] if self._drops_slots else np.ones(ledger.slots - done, bool)
            self._kept = np.concatenate([self._kept, new])
            if self._log is not None:
                for some in self._changes(ledger, done):
                    self._check()
                    self._log.add(encoded := entries.encode(some))
                    copied += len(encoded)
            if self._vectors is not None:
                for block in self._new_vectors(snapshot.get(self._name + VECTORS), done):
                    self._check()
                    self._vectors.add(block)
                    copied += block.nbytes
            self._live, self._entries = ledger.live, ledger.entries
            return copied
        finally:
            snapshot.release()

    def sync(self) -> None:
        for each in filter(None, (self._log, self._vectors)):
            each.sync()

    def stage(self) -> None:
        """With the turn, and caught up."""
        state, name = look_up(self._name, Snapshot(self._store)), self._name
        ledger, version = state.ledger, state.vectors_version
        if self._vectors is not None:
            version = self._vectors.stage()
        elif self._drops_slots:
            version = self._transaction.keep_in_place(name + VECTORS, self._kept)
        stale_since = self._began if ledger.stale_bytes > self._freed else None
        commit = Commit(ledger.commit.number, version, stale_since)
        if self._log is not None:
            self._log.add(entries.encode([entries.commit(commit)]))
            self._log.stage()
        ledger = ledger.renumbered(self._kept) if self._drops_slots else ledger
        self._transaction.set_index(name + LOG, ledger.rewritten(commit, self._freed))

    def _check(self) -> None:
        self._cancellation.check()
        index = getattr(self._store.versions.get(self._name + LOG), "index", None)
        if not isinstance(index, Ledger) or index.numbering is not self._numbering:
            raise SupersededError

    def _changes(self, ledger: Ledger, done: int) -> Iterator[list[Entry]]:
        """The entries from the state that it has copied, of ``done`` slots, to this one."""
        if self._fields is None:
            yield [entries.header(ledger.distance)]
        columns = {name: column.since for name, column in ledger.columns.items()}
        if again := {n for n, since in self._columns.items() if columns.get(n, since) != since}:
            # They were dropped, and have come again.
            yield [entries.fields({n: k for n, k in ledger.types.items() if n not in again}, ())]
        if (fields := entries.fields(ledger.types, ledger.declared)) != self._fields or again:
            yield [fields]
        self._columns, self._fields = columns, fields
        kept, live, first = self._kept, ledger.live, int(np.count_nonzero(self._kept[:done]))
        for slots in _in_entries(ledger, [*ledger.columns], done + np.flatnonzero(kept[done:])):
            yield entries.rows(first, ((name, _values(ledger, name, slots)) for name in columns))
            first += len(slots)
        numbers = kept.cumsum() - 1
        for name, column in ledger.columns.items() if done else ():
            updated = column.updated_since(self._entries)
            for slots in _in_entries(ledger, [name], updated[(updated < done) & live[updated]]):
                yield [entries.updates(numbers[slots], {name: column.take(slots)})]
        died = kept & ~live
        died[:done] &= self._live
        yield entries.dead(numbers[died])

    def _new_vectors(self, version: Version, done: int) -> Iterator[Array]:
        """Those that come from a file are held to its checksum, or they would get a new one."""
        part, file, earlier = version.part, version.file, self._file
        try:
            if done and file and earlier and not part.in_memory:
                file.load(None, earlier if file.continues(earlier) else None)
            if done or part.in_memory:
                yield from Part.blocks(part, done + np.flatnonzero(self._kept[done:]))
            else:
                for block in part.blocks():
                    rows = np.flatnonzero(self._kept[done : (done := done + len(block))])
                    yield from (block[some] for some in np.array_split(rows, _BLOCK_PARTS))
        except TensorwireError as error:
            if error.reason == Reason.DAMAGED_FILE:  # Searches would go on reading those rows.
                self._store.set_aside(version, error)
            raise
        self._file = file


def _in_entries(ledger: Ledger, names: list[str], slots: Array) -> Iterator[Array]:
    for at in range(0, len(slots), _SIZED_ROWS):
        some = slots[at : at + _SIZED_ROWS]
        sizes = sum(ledger.columns[name].sizes(some) for name in names)
        yield from (some[rows] for rows in cut(np.asarray(sizes), ENTRY_BYTES))


def _values(ledger: Ledger, name: str, slots: Array) -> pa.Array:
    """A slot that died during the copy may have lost its id already."""
    values = ledger.take(name, slots)
    if name == ID and values.null_count:
        return values.fill_null("" if values.type == pa.string() else 0)
    return values
