"""One state of a collection's ids and fields."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorwire.collection.plain import ID
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger.entries import SLOT, Entry, Kind
from tensorwire_server.collection.ledger.records import Records
from tensorwire_server.collection.ledger.runs import Runs
from tensorwire_server.collection.ledger.sizes import value_bytes, width
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Array

# The masks of so many filters are kept, at a byte for each slot, and up to another for the order
# in which searches visit their rows.
KEPT_MASKS = 8
# Beside the log, whether or not it is made yet: when a slot died and its sizes, with room to grow,
# its id's hash and its place in order of id, and the masks.
SLOT_BYTES = 15 + 16 + 8 + 2 * KEPT_MASKS
UPDATE_BYTES = 16
# The objects that stand for one column of one entry.
COLUMN_BYTES = 512
_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Mask:
    """The slots that matched a filter in one state, from which a later state's follow cheaply."""

    flags: HostPart
    entries: int
    updates: int


class Ledger:
    """What a log says. Nothing that it says changes, so a call may read it while others write.

    The next state shares its arrays and its indexes, and so costs only its own entries.
    """

    def __init__(self, log: Array, first: Entry) -> None:
        self.distance = first.distance
        self.types: dict[str, pa.DataType] = {ID: pa.null()}
        self.rows, self.updates = Records(), Records()
        # The number of live rows.
        self.count = 0
        self.entries = 0
        self.log = log[:0]
        # Roughly the bytes of the log that compacting it would free.
        self.stale_bytes = 0
        # Indexes of the first slots, which `ids` extends on demand and later states inherit.
        self.by_hash: tuple[Runs, int] = (Runs(), 0)
        self.by_id: Array = np.empty(0, np.int64)
        # By filter, least recently used first. All states share it.
        self.masks: dict[Hashable, Mask] = {}
        self._columns = 0
        self._updates_of = Runs()
        # For each slot, the entry that ended it. Later states write there, but only later entries.
        self._died: Array = np.empty(0, np.int32)
        # For each slot, the `value_bytes` of its id and its fields. Later states overwrite them.
        self._id_bytes: Array = np.empty(0, np.uint16)
        self._field_bytes: Array = np.empty(0, np.uint32)

    @staticmethod
    def of(log: Array, earlier: "Ledger | None") -> "Ledger":
        """``earlier`` may be any state of the same name. It helps if ``log`` grew where it lay."""
        if earlier is None or earlier.log.ctypes.data != log.ctypes.data:
            earlier = Ledger(log, entries.first(log))
        ledger = copy.copy(earlier)
        ledger._apply(list(entries.read(log[len(earlier.log) :])))
        ledger.log = log
        return ledger

    @property
    def slots(self) -> int:
        return len(self.rows)

    @property
    def fields(self) -> list[str]:
        return [name for name in self.types if name != ID]

    @property
    def nbytes(self) -> int:
        """The memory that it may take beside the log."""
        return (
            SLOT_BYTES * self.slots
            + UPDATE_BYTES * len(self.updates)
            + COLUMN_BYTES * self._columns
        )

    def live(self, slots: Array | None = None) -> Array:
        """Whether each slot, or each of those given, holds a row."""
        died = self._died[: self.slots] if slots is None else self._died[slots]
        flags: Array = died > self.entries
        return flags

    def take(self, name: str, slots: Array) -> pa.Array:
        """The ids or one field of some slots. A field that it does not know is null."""
        kind = self.types.get(name, pa.null())
        if name == ID or (latest := self._latest_updates(slots)) is None:
            return self.rows.take(name, kind, slots)
        updated = latest >= 0
        both = [self.rows.take(name, kind, slots[~updated])]
        both.append(self.updates.take(name, kind, latest[updated]))
        return pa.concat_arrays(both).take(np.argsort(np.argsort(updated, kind="stable")))

    def sizes(self, slots: Array) -> Array:
        """The most that each slot takes in a new entry. Only the latest state knows."""
        sizes: Array = self._field_bytes[slots].astype(np.int64) + self._id_bytes[slots]
        return sizes + width(self.types.values())

    def _latest_updates(self, slots: Array) -> Array | None:
        """For each slot a row of `updates`, or -1. None if none has one."""
        if not self._updates_of.runs:
            return None
        places, rows = self._updates_of.find(slots)
        latest = np.full(len(slots), -1)
        np.maximum.at(latest, places, rows)
        return latest if len(places) else None

    def _apply(self, new: list[Entry]) -> None:
        self.entries += len(new)
        self.types = self.types.copy()
        for entry in new:
            self._columns += entry.batch.num_columns
            for field in entry.batch.schema:
                if field.name != SLOT and self.types.get(field.name, pa.null()) == pa.null():
                    self.types[field.name] = field.type
        of_kind = {kind: [entry for entry in new if entry.kind is kind] for kind in Kind}
        self._add_rows(of_kind[Kind.ROWS])
        if updates := of_kind[Kind.UPDATES]:
            self._add_updates(updates)
        if dead := of_kind[Kind.DEAD]:
            slots = _slots(dead)
            self._died[slots] = self.entries
            self.count -= len(slots)
            self.stale_bytes += int(self.sizes(slots).sum())

    def _add_rows(self, new: list[Entry]) -> None:
        before, self.rows = self.slots, self.rows.extended(new)
        self.count += self.slots - before
        if self.slots > len(self._died):
            spare = 0, self.slots * 3 // 2 - before
            self._died = np.pad(self._died[:before], spare, constant_values=_NEVER)
            self._id_bytes = np.pad(self._id_bytes[:before], spare)
            self._field_bytes = np.pad(self._field_bytes[:before], spare)
        for entry in new:
            slots = slice(before, before + len(entry.batch))
            self._id_bytes[slots] = value_bytes(entry.batch[ID])
            self._field_bytes[slots] = _field_bytes(entry)
            before = slots.stop

    def _add_updates(self, new: list[Entry]) -> None:
        first, self.updates = len(self.updates), self.updates.extended(new)
        slots, written = _slots(new), np.concatenate([_field_bytes(entry) for entry in new])
        self._updates_of = self._updates_of.with_pairs(slots, first + np.arange(len(slots)))
        distinct = np.unique(slots)
        earlier = int(self._field_bytes[distinct].sum())
        self._field_bytes[slots] = written  # Of a repeated slot, NumPy keeps the last.
        outdated = earlier + int(written.sum()) - int(self._field_bytes[distinct].sum())
        self.stale_bytes += outdated + len(slots) * width([pa.int64(), *self.types.values()])


def _field_bytes(entry: Entry) -> Array:
    total = np.zeros(len(entry.batch), np.int64)
    for name, values in zip(entry.batch.schema.names, entry.batch.columns, strict=True):
        if name != ID:
            total += value_bytes(values)
    return total


def _slots(some: list[Entry]) -> Array:
    return np.concatenate([entry.batch[SLOT].to_numpy() for entry in some])
