"""Some values of one column, with their slots: the unit in which its memory comes and goes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tensorwire_server.collection.ledger.sizes import value_bytes, varies, width
from tensorwire_server.core.spec import Array

# Ascending, and distinct.
Slots: TypeAlias = range | Array
# Python's and Arrow's objects for one piece.
_OBJECT_BYTES = 768


class Piece:
    """It never changes, and is never empty. ``written`` is the last entry that it has values of."""

    def __init__(self, slots: Slots, values: pa.Array, written: int) -> None:
        self.values, self.written = values, written
        self.first, self.stop = int(slots[0]), int(slots[-1]) + 1
        self.nbytes: int = values.nbytes + _OBJECT_BYTES
        # Unless its slots are consecutive: where each run of them starts, counted from the first,
        # and that run's first value, with the number of values last. So a slot that it lacks costs
        # nothing, whether it lacks few or nearly all.
        self._runs: tuple[Array, Array] | None = None
        if (span := self.stop - self.first) > len(values):
            assert isinstance(slots, np.ndarray)
            firsts, kind = np.flatnonzero(np.diff(slots, prepend=-2) > 1), np.min_scalar_type(span)
            starts = (slots[firsts] - self.first).astype(kind)
            self._runs = starts, np.append(firsts, len(values)).astype(kind)
            self.nbytes += 2 * starts.nbytes

    @staticmethod
    def joined(pieces: "Sequence[Piece]") -> "Piece":
        """In memory of its own. Where several have a slot, the last wins."""
        values = pa.concat_arrays([piece.values for piece in pieces])
        written, stop = max([piece.written for piece in pieces]), pieces[0].first
        for piece in pieces:
            if piece.first != stop or piece._runs:
                break
            stop = piece.stop
        else:
            return Piece(range(pieces[0].first, stop), values, written)
        slots = np.concatenate([piece.slots() for piece in pieces])
        if (slots[1:] <= slots[:-1]).any():
            slots, from_end = np.unique(slots[::-1], return_index=True)
            values = values.take(len(values) - 1 - from_end)
        return Piece(slots, values, written)

    def slots(self) -> Array:
        if self._runs is None:
            return np.arange(self.first, self.stop)
        starts, firsts = (each.astype(np.int64) for each in self._runs)
        skipped = np.repeat(self.first + starts - firsts[:-1], np.diff(firsts))
        slots: Array = skipped + np.arange(len(skipped))
        return slots

    def index(self, slot: int) -> int | None:
        """Where the value of ``slot`` is, if it has one."""
        if not self.first <= slot < self.stop:
            return None
        index = slot - self.first
        if self._runs is None:
            return index
        starts, firsts = self._runs
        run = starts.searchsorted(starts.dtype.type(index), "right") - 1
        index += int(firsts[run]) - int(starts[run])
        return index if index < firsts[run + 1] else None

    def text(self, slot: int) -> memoryview | None:
        """The UTF-8 of a string where it lies, or None for a null or a slot that it lacks."""
        at, values = self.index(slot), self.values
        if at is None or (values.null_count and not values[at].is_valid):
            return None
        offsets, text = self.buffers
        return text and text[offsets[at] : offsets[at + 1]]

    def select(self, slots: Slots) -> "Selection | None":
        """Its values for those of ``slots`` that it has."""
        first = self.first
        if isinstance(slots, range):
            start, stop = max(slots.start, first), min(slots.stop, self.stop)
            if start >= stop:
                return None
            if self._runs is None:
                places = slice(start - slots.start, stop - slots.start)
                return Selection(self, places, slice(start - first, stop - first))
            own = self.slots()
            rows = slice(*own.searchsorted([start, stop]).tolist())
            return Selection(self, own[rows] - slots.start, rows) if len(own[rows]) else None
        start, stop = slots.searchsorted((first, self.stop)).tolist()
        if start == stop:
            return None
        wanted = slots[start:stop]
        if self._runs is None:
            return Selection(self, slice(start, stop), wanted - first)
        own = self.slots()
        if len(own) < len(wanted):  # The shorter list is looked up in the longer.
            indices, found = _common(own, wanted)
        else:
            found, indices = _common(wanted, own)
        return Selection(self, start + found, indices) if len(found) else None

    def only(self, kept: Array, slots: Array) -> "Piece | None":
        """With the values that are flagged as ``kept``, where ``slots`` has a slot for each."""
        if not kept.any():
            return None
        values = self.values if kept.all() else self.values.take(np.flatnonzero(kept))
        return Piece(slots[kept], values, self.written)

    @functools.cached_property
    def buffers(self) -> tuple[memoryview, memoryview | None]:
        """For ids and strings: the integers, or the offsets of the strings and their UTF-8."""
        _, numbers, *text = self.values.buffers()
        view = memoryview(numbers).cast("B").cast("i" if text else "q")
        return view, memoryview(text[0] or b"") if text else None


class Selection(NamedTuple):
    """The values that one piece has for some of the slots that were asked for."""

    piece: Piece
    # Where they belong among those slots, and where they are in the piece.
    places: slice | Array
    indices: slice | Array

    @property
    def values(self) -> pa.Array:
        return self.of(self.piece.values)

    def of(self, parallel: pa.Array) -> pa.Array:
        """The same rows of an array that was derived from the piece's values, one for one."""
        return (
            parallel[self.indices] if type(self.indices) is slice else parallel.take(self.indices)
        )

    def sizes(self) -> Array | int:
        values = self.piece.values
        own = value_bytes(values, self.indices) if varies(values.type) else 0
        return own + width(values.type)

    def only(self, kept: Array) -> "Selection":
        return Selection(self.piece, listed(self.places)[kept], listed(self.indices)[kept])


def listed(numbers: slice | range | Array) -> Array:
    return numbers if isinstance(numbers, np.ndarray) else np.arange(numbers.start, numbers.stop)


def _common(few: Array, many: Array) -> tuple[Array, Array]:
    """The places in each of the numbers that both have."""
    places = np.minimum(many.searchsorted(few), len(many) - 1)
    found = np.flatnonzero(many[places] == few)
    return found, places[found]
