"""The ids or one field, in one state of a collection."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tensorwire.collection.plain import Values
from tensorwire_server.collection.ledger.pieces import Piece, Selection, Slots, listed
from tensorwire_server.collection.ledger.sizes import cut, value_bytes, varies, width
from tensorwire_server.core.spec import Array

# Reading a piece takes some tens of microseconds beside its values, and a write may have to copy
# one for each column.
PIECE_BYTES = 256 << 10
# Up to this many look-ups are quicker one by one than with NumPy and Arrow's `take`.
_FEW = 32


@dataclass(frozen=True)
class Column:
    """It never changes. The next state shares its pieces, and so costs only its own values."""

    kind: pa.DataType
    # The entry that made it. A field that is dropped and comes again is another column.
    since: int
    # The values that rows were upserted with, less nulls, in order of slot.
    base: tuple[Piece, ...] = ()
    # The values of updates. Each overrides the base and the patches before it.
    patches: tuple[Piece, ...] = ()
    # The first slot of each piece of the base.
    firsts: tuple[int, ...] = ()
    nbytes: int = 0
    # The number of values in the pieces, and a bound on the size of one.
    count: int = 0
    largest: int = 0

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.base + self.patches

    @property
    def has_items(self) -> bool:
        """For lists: whether any has had an item."""
        return self.largest > width(self.kind)

    def selections(self, slots: Slots) -> Iterator[Selection]:
        """Each slot is in one at most. One that is in none is null, and so may a patch's be."""
        if not len(slots):
            return
        start = max(bisect.bisect_right(self.firsts, slots[0]) - 1, 0)
        base: Sequence[Piece] = self.base[start : bisect.bisect_right(self.firsts, slots[-1])]
        if len(slots) < len(base):
            numbers = np.searchsorted(self.firsts, listed(slots), "right") - 1
            base = [self.base[number] for number in np.unique(numbers[numbers >= 0]).tolist()]
        patches, overridden = self._patches_within(int(slots[0]), int(slots[-1]) + 1), None
        for number, piece in enumerate(itertools.chain(patches, base)):
            if (found := piece.select(slots)) is None:
                continue
            if overridden is not None and (hidden := overridden[found.places]).any():
                if hidden.all():
                    continue
                found = found.only(~hidden)
            if number < len(patches):
                overridden = np.zeros(len(slots), bool) if overridden is None else overridden
                overridden[found.places] = True
            yield found

    def take(self, slots: Array) -> pa.Array:
        """The values of live slots, in any order and with any repeats."""
        if not (len(slots) and self.count):
            return pa.nulls(len(slots), self.kind)
        if len(slots) * (1 + len(self.patches)) <= _FEW:
            return pa.concat_arrays([*map(self._one, slots.tolist())])
        places = None
        if (slots[1:] <= slots[:-1]).any():
            slots, places = np.unique(slots, return_inverse=True)
        picks, chunks, count = np.full(len(slots), -1), [pa.nulls(0, self.kind)], 0
        for found in self.selections(slots):
            chunks.append(found.values)
            picks[found.places] = np.arange(count, count := count + len(chunks[-1]))
        values = pa.concat_arrays(chunks)
        if places is None and count == len(slots) and not self.patches:
            return values
        picks = picks if places is None else picks[places]
        return values.take(pa.array(picks, mask=picks < 0))

    def ids(self, slots: Sequence[int]) -> Values:
        """`take` for a few ids, straight from their buffers: a call of Arrow would take longer."""
        found: list[int | str] = []
        text = None
        for slot in slots:
            piece = self.base[bisect.bisect_right(self.firsts, slot) - 1]
            (numbers, text), at = piece.buffers, piece.index(slot)
            assert at is not None
            found.append(
                numbers[at] if text is None else str(text[numbers[at] : numbers[at + 1]], "utf-8")
            )
        return Values("int" if text is None else "string", found)

    def are_few(self, slots: Slots) -> bool:
        """Whether looking them up one by one is quicker than a call of Arrow for each piece."""
        return len(slots) * (1 + len(self.patches)) <= _FEW * (len(self.base) + len(self.patches))

    def gathered(self, slots: Array) -> Iterator[tuple[Array, pa.Array]]:
        """A few strings from many pieces, less nulls, with their places among ``slots``.

        Each is a cache miss. One join waits for many of those at once, which Python cannot.
        """
        wanted, texts = slots.tolist(), list[memoryview | None]([None] * len(slots))
        if self.base:
            numbers = np.searchsorted(self.firsts, slots, "right") - 1
            texts = [*map(Piece.text, map(self.base.__getitem__, numbers.tolist()), wanted)]
        for patch in self.patches:
            if found := patch.select(slots):
                for place in listed(found.places).tolist():
                    texts[place] = patch.text(wanted[place])
        sizes = np.array([-1 if text is None else len(text) for text in texts], np.int32)
        for run in cut(sizes.clip(0), 4 * PIECE_BYTES):
            places = run.start + np.flatnonzero(sizes[run] >= 0)
            ends = np.concatenate([[0], sizes[places]]).cumsum(dtype=np.int32)
            buffers = map(pa.py_buffer, (ends, b"".join(filter(None, texts[run]))))
            yield places, pa.StringArray.from_buffers(len(places), *buffers)

    def sizes(self, slots: Slots) -> Array:
        """What each slot's value takes, found without touching it. It is 0 for no value."""
        sizes = np.zeros(len(slots), np.int64)
        for found in self.selections(slots):
            sizes[found.places] = found.sizes()
        return sizes

    def updated_since(self, entry: int) -> Array:
        """The slots that later entries have updated, and perhaps some more."""
        later = [patch.slots() for patch in self.patches if patch.written > entry]
        return np.unique(np.concatenate(later)) if later else np.empty(0, np.int64)

    def extended(
        self, new: Iterable[tuple[Slots, pa.Array]], entry: int, updates: bool = False
    ) -> "Column":
        """With a copy of the values of later slots, or of ``updates`` to earlier ones."""
        pieces, largest = list[Piece](), self.largest
        for slots, values in new:
            if not updates and values.null_count:
                valid = np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False))
                slots, values = listed(slots)[valid], values.take(valid)
            if not len(values):
                continue
            sizes = width(self.kind) + value_bytes(values)
            largest = max(largest, int(sizes.max()) if varies(self.kind) else width(self.kind))
            if largest * len(values) <= PIECE_BYTES:
                pieces.append(Piece(slots, values, entry))
            else:
                pieces += [Piece(slots[at], values[at], entry) for at in cut(sizes, PIECE_BYTES)]
        old = self.patches if updates else self.base
        kept, added = _merged(old, pieces)
        nbytes = self.nbytes + _nbytes(added) - _nbytes(old[kept:])
        count = self.count + _count(added) - _count(old[kept:])
        base, patches, firsts = self.base, self.patches, self.firsts
        if updates:
            patches = (*old[:kept], *added)
        else:
            base, firsts = (*old[:kept], *added), (*firsts[:kept], *[p.first for p in added])
        return Column(self.kind, self.since, base, patches, firsts, nbytes, count, largest)

    def current(self, piece: Piece, live: Array) -> Array:
        """For each value of one of its pieces, whether a live row still has it."""
        slots = piece.slots()
        flags: Array = live[slots]
        patches = self._patches_within(piece.first, piece.stop)
        for patch in itertools.takewhile(lambda patch: patch is not piece, patches):
            if found := patch.select(slots):
                flags[found.places] = False
        return flags

    def replaced(self, successors: Mapping[Piece, Piece | None]) -> "Column":
        """With smaller pieces, or none, for some of its own. Small neighbours then become one."""

        def rebuilt(old: Sequence[Piece]) -> list[Piece]:
            pieces: list[Piece] = []
            for piece in old:
                if (new := successors.get(piece, piece)) is None:
                    continue
                if new is not piece and pieces and pieces[-1].nbytes + new.nbytes <= PIECE_BYTES:
                    new = Piece.joined([pieces.pop(), new])
                pieces.append(new)
            return pieces

        return self._with(rebuilt(self.base), rebuilt(self.patches))

    def mapped(self, successor: Callable[[Piece], Piece | None]) -> "Column":
        base, patches = (filter(None, map(successor, each)) for each in (self.base, self.patches))
        return self._with(list(base), list(patches))

    def _with(self, base: list[Piece], patches: list[Piece]) -> "Column":
        return replace(
            self,
            base=tuple(base),
            patches=tuple(patches),
            firsts=tuple(piece.first for piece in base),
            nbytes=_nbytes(base + patches),
            count=_count(base + patches),
        )

    def _patches_within(self, first: int, stop: int) -> list[Piece]:
        """The latest first."""
        return [each for each in self.patches[::-1] if each.first < stop and first < each.stop]

    def _one(self, slot: int) -> pa.Array:
        number = bisect.bisect_right(self.firsts, slot)
        for piece in (*reversed(self.patches), *self.base[max(number - 1, 0) : number]):
            if (index := piece.index(slot)) is not None:
                return piece.values.slice(index, 1)
        return pa.nulls(1, self.kind)


def _merged(old: Sequence[Piece], new: Sequence[Piece]) -> tuple[int, list[Piece]]:
    """How many ``old`` pieces stay, and copies of the rest and the ``new``, joined.

    A piece joins the one before it until that is over twice its size, or the two would be too
    large. So there are few pieces, and a value is copied only a few times in its life.
    """
    kept, groups = len(old), list[tuple[list[Piece], int]]()
    for piece in new:
        group, size = [piece], piece.nbytes
        while groups or kept:
            before, nbytes = groups[-1] if groups else ([old[kept - 1]], old[kept - 1].nbytes)
            if nbytes > 2 * size or nbytes + size > PIECE_BYTES:
                break
            kept -= not groups
            del groups[-1:]
            group, size = before + group, size + nbytes
        groups.append((group, size))
    return kept, [Piece.joined(group) for group, _ in groups]


def _nbytes(pieces: Sequence[Piece]) -> int:
    return sum([piece.nbytes for piece in pieces])


def _count(pieces: Sequence[Piece]) -> int:
    return sum([len(piece.values) for piece in pieces])
