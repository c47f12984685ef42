"""One state of a collection's ids and fields."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from tensorwire.collection.plain import ID
from tensorwire.collection.types import WORDS
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger.column import PIECE_BYTES, Column
from tensorwire_server.collection.ledger.entries import SLOT, Commit, Distance, Entry, Kind
from tensorwire_server.collection.ledger.pieces import Piece, Slots
from tensorwire_server.collection.ledger.runs import Runs
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.cache import Cache
from tensorwire_server.core.spec import Array

# Beside the columns, whether or not it is made yet: whether a slot is live, with room to grow, its
# id's hash with its number, and its place in order of id.
SLOT_BYTES = 2 + 16 + 8
# The most that a call needs for each slot while it runs: to sort those hashes, and for a filter.
SLOT_SCRATCH, FILTER_SCRATCH = 32, 2
# A row is there so many times while it is written or read: gathered, ordered, encoded and sent.
ROW_COPIES = 4
_NO_COLUMN = Column(pa.null(), 0)


@dataclass
class _Pending:
    """Entries whose values have yet to join the columns, which costs about as much for many."""

    rows: dict[str, list[tuple[Slots, pa.Array]]] = field(default_factory=lambda: defaultdict(list))
    updates: list[tuple[Array, Mapping[str, pa.Array]]] = field(default_factory=list)
    dead: list[Array] = field(default_factory=list)


class Ledger:
    """What a log says. Nothing that it says changes, so a call may read it while others write."""

    def __init__(self, distance: Distance, budget: Budget) -> None:
        self.distance = distance
        # The ids, and then the fields in the order in which they came.
        self.columns = {ID: _NO_COLUMN}
        self.types: dict[str, pa.DataType] = {ID: pa.null()}
        # The fields whose type no write may change.
        self.declared: frozenset[str] = frozenset()
        # The number of slots, and of those that are live.
        self.slots = self.count = 0
        # The number of entries so far, which tells the later of two states.
        self.entries = 0
        self.commit = Commit(0, None, None)
        # The commits in the log, which a start has to go through.
        self.commits = 0
        # Roughly the bytes of values that no live row has: in the log, and still in the pieces.
        self.stale_bytes = self.unthinned_bytes = 0
        # The most that `nbytes` has been since the log began.
        self._peak_bytes = 0
        # The same object in all states whose slots mean the same, and so until a compaction.
        self.numbering = object()
        # Shared by all states with these slots and types. A value says which `entries` it is for.
        self.derived = Cache(budget)
        # Whether it may never be committed, and so must put nothing into `derived`.
        self.tentative = False
        # Indexes of the first slots, which `ids` extends on demand and later states inherit.
        self.by_hash: tuple[Runs, int] = Runs(), 0
        self.by_id: tuple[Array, int] = np.empty(0, np.int64), 0
        # True beyond the last slot, so that states share it until a slot dies.
        self._flags: Array = np.ones(0, bool)

    @property
    def fields(self) -> list[str]:
        return [name for name in self.types if name != ID]

    @property
    def live(self) -> Array:
        """Whether each slot holds a row. It must not be changed."""
        return self._flags[: self.slots]

    @property
    def nbytes(self) -> int:
        return SLOT_BYTES * self.slots + sum([each.nbytes for each in self.columns.values()])

    @property
    def scratch_bytes(self) -> int:
        """What it may take to search it, to read or delete any row, or to compact it."""
        copied = [
            min(c.nbytes, PIECE_BYTES + ROW_COPIES * c.largest) for c in self.columns.values()
        ]
        return (SLOT_SCRATCH + FILTER_SCRATCH) * self.slots + sum(copied)

    @property
    def loading_bytes(self) -> int:
        """A start goes through every state of the log, and so through the largest."""
        return max(self._peak_bytes - self.nbytes, 0)

    @property
    def rewritten_bytes(self) -> int:
        """A bound on the size of its log after a compaction."""
        values = sum([c.nbytes + entries.SLOT_BYTES * c.count for c in self.columns.values()])
        headers = (3 + values // entries.ENTRY_BYTES) * len(self.columns)
        return values + entries.COLUMN_HEADER_BYTES * headers

    def column(self, name: str) -> Column:
        """A field that it does not know is null."""
        return self.columns.get(name, _NO_COLUMN)

    def take(self, name: str, slots: Array) -> pa.Array:
        return self.column(name).take(slots)

    def applied(self, new: Iterable[Entry], tentative: bool = False) -> "Ledger":
        """The state after these entries. It raises `ValueError` if they make no sense here."""
        ledger, pending = copy.copy(self), _Pending()
        ledger.columns, ledger.tentative = self.columns.copy(), tentative
        for entry in new:
            ledger.entries += 1
            if entry.kind is Kind.COMMIT:
                ledger.commit, ledger.commits = Commit(**entry.notes["commit"]), ledger.commits + 1
            elif entry.kind in (Kind.HEADER, Kind.FIELDS):
                ledger._settle(pending)
                ledger._set_fields(entry)
                pending = _Pending()
            else:
                ledger._queue(entry, pending)
        ledger._settle(pending)
        ledger._peak_bytes = max(self._peak_bytes, ledger.nbytes)
        return ledger

    def thinned(self, pieces: Sequence[tuple[str, Piece]], stale: int) -> "Ledger":
        """The same state, in which these pieces have only the values of live rows. So many
        ``stale`` bytes count as dealt with."""
        ledger, successors = copy.copy(self), defaultdict[str, dict[Piece, Piece | None]](dict)
        ledger.unthinned_bytes = max(self.unthinned_bytes - stale, 0)
        for name, piece in pieces:
            if not (kept := self.column(name).current(piece, self.live)).all():
                successors[name][piece] = piece.only(kept, piece.slots())
        ledger.columns = {
            name: column.replaced(successors[name]) if name in successors else column
            for name, column in self.columns.items()
        }
        if ID in successors:  # Searching that order takes the id of any slot in it.
            order, covered = ledger.by_id
            ledger.by_id = order[self.live[order]], covered
        return ledger

    def renumbered(self, kept: Array) -> "Ledger":
        """With only the slots that are flagged. It shares the values, as far as it is thinned."""
        ledger, numbers = copy.copy(self), kept.cumsum() - 1

        def moved(piece: Piece) -> Piece | None:
            return piece.only(kept[slots := piece.slots()], numbers[slots])

        ledger.columns = {name: column.mapped(moved) for name, column in self.columns.items()}
        ledger._flags = self.live[kept]
        ledger.slots, ledger.numbering = len(ledger._flags), object()
        ledger.derived, (runs, indexed) = Cache(self.derived.budget), self.by_hash
        ledger.by_hash = runs.renumbered(kept, numbers), int(np.count_nonzero(kept[:indexed]))
        ledger.by_id = np.empty(0, np.int64), 0
        return ledger

    def rewritten(self, commit: Commit, freed: int) -> "Ledger":
        """The same state, for a new log of one commit that lacks ``freed`` stale bytes."""
        ledger = copy.copy(self)
        ledger.commit, ledger.commits, ledger.stale_bytes = commit, 1, self.stale_bytes - freed
        ledger._peak_bytes = ledger.nbytes + ledger.stale_bytes
        return ledger

    def retire(self, successors: Sequence[object]) -> None:
        """The values that no successor has stay counted for as long as a call still reads them."""
        heirs = [each for each in successors if isinstance(each, Ledger)]
        if all(heir.derived is not self.derived for heir in heirs):
            self.derived.close()
        if any(heir.nbytes >= self.nbytes and heir.derived is self.derived for heir in heirs):
            return
        inherited = {id(piece.values) for heir in heirs for piece in heir._pieces()}
        for piece in self._pieces():
            if id(piece.values) not in inherited:
                self.derived.budget.count_until_freed(piece.values, piece.nbytes)

    def _pieces(self) -> list[Piece]:
        return [piece for column in self.columns.values() for piece in column.pieces]

    def _set_fields(self, entry: Entry) -> None:
        self.declared = frozenset(entry.notes.get("declared", ()))
        for name in self.columns.keys() - entry.columns.keys():
            # With its name, so that a field which had no value leaves the log too.
            self.stale_bytes += self.columns[name].nbytes + len(name)
        self._set_types({name: values.type for name, values in entry.columns.items()})

    def _set_types(self, types: dict[str, pa.DataType]) -> None:
        if types == self.types:
            return
        if types[ID] not in (pa.null(), pa.string(), pa.int64()) or set(types.values()) - {*WORDS}:
            raise ValueError("it has a column of an unknown type")
        old = self.columns
        self.columns = {
            name: _converted(old[name], kind) if name in old else Column(kind, self.entries)
            for name, kind in types.items()
        }
        self.types, self.derived = types, Cache(self.derived.budget)

    def _queue(self, entry: Entry, pending: _Pending) -> None:
        columns = {name: values for name, values in entry.columns.items() if name != SLOT}
        for name, values in columns.items():
            if (kind := self.types.get(name)) != values.type:
                if kind in (None, pa.null()):  # Format 2 has no entry of fields.
                    self._set_types(self.types | {name: values.type})
                elif values.type != pa.null():
                    raise ValueError(f"the type of {name!r:.150} changes")
        if entry.kind is Kind.ROWS:
            if columns[ID].null_count:
                raise ValueError("an id is null")
            slots: Slots = range(self.slots, self.slots + len(columns[ID]))
            self.slots, self.count = self.slots + len(slots), self.count + len(slots)
        else:
            slots = entry.slots
            if (
                slots.dtype != np.int64
                or ID in columns
                or slots.min() < 0
                or slots.max() >= self.slots
            ):
                raise ValueError("it names a slot that it does not have")
            if entry.kind is Kind.DEAD:
                return pending.dead.append(slots)
            if entry.kind is Kind.UPDATES:
                return pending.updates.append((slots, columns))
        for name, values in columns.items():
            pending.rows[name].append((slots, values))
        return None

    def _settle(self, pending: _Pending) -> None:
        columns, stale = self.columns, 0
        if self.slots > len(self._flags):
            spare = self.slots * 3 // 2 - len(self._flags)
            self._flags = np.concatenate([self._flags, np.ones(spare, bool)])
        for name, new in pending.rows.items():
            columns[name] = columns[name].extended(new, self.entries)
        for named, changed in pending.updates:
            slots, from_end = np.unique(named[::-1], return_index=True)  # The last wins.
            for name, values in changed.items():
                if (column := columns[name]).kind != pa.null():
                    stale += int(column.sizes(slots).sum())
                    last = values.take(len(named) - 1 - from_end).cast(column.kind)
                    columns[name] = column.extended([(slots, last)], self.entries, updates=True)
        if pending.dead:
            slots = np.unique(np.concatenate(pending.dead))
            self._flags = self._flags.copy()
            self.count -= int(np.count_nonzero(self._flags[slots]))
            self._flags[slots] = False
            stale += sum([int(column.sizes(slots).sum()) for column in columns.values()])
        self.stale_bytes += stale
        self.unthinned_bytes += stale


def _converted(column: Column, kind: pa.DataType) -> Column:
    """The writer has made sure that the values of live rows stay what they were."""
    if kind == column.kind:
        return column
    if not column.count:
        return Column(kind, column.since)

    def converted(piece: Piece) -> Piece:
        values = piece.values
        if pa.types.is_list(column.kind):  # No live row's list has an item.
            empty = b"[]" if kind == pa.binary() else ()
            values = pa.array(
                [empty if each else None for each in values.is_valid().tolist()], kind
            )
        return Piece(piece.slots(), values.cast(kind, safe=False), piece.written)

    return replace(column.mapped(converted), kind=kind, largest=max(column.largest, 8))
