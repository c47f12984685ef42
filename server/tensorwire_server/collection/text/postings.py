"""The postings of a whole field, which are kept and follow each write at the cost of its rows."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorwire.collection.limits import MAX_FIELDS
from tensorwire.errors import ResourceExhaustedError, UnavailableError
from tensorwire_server.collection.ledger.column import Column
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.ledger.pieces import Slots, listed
from tensorwire_server.collection.text.segments import Segment
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array

# Segments are joined up to this size, which takes a few tenths of a second. In a small budget they
# stay smaller, so that joining takes no more than an eighth of it.
SEGMENT_BYTES, _SEGMENTS_IN_ROOM = 64 << 20, 32
# Splitting a text takes up to so many times its bytes: words of one letter, each with some numbers.
SPLITTING_COPIES = 24
# Joining segments takes their result and two int64 for each posting of one, or a table of words.
_JOINING_COPIES = 3
# A slot has an owner and a length, perhaps a revision, and a place in a list of changes.
_SLOT_BYTES = 32
# The most postings of outdated texts that are too few to start again for.
_FEW_POSTINGS = 1 << 16


@dataclass(frozen=True)
class Postings:
    """For one state. A posting counts only if its segment is the owner of its slot."""

    segments: tuple[Segment, ...]
    # For each slot, the number of the segment with its text, or -1 if it is dead or null.
    owners: Array
    # The number of words in each slot's text.
    lengths: Array
    # For the first slots: the entry since which that text is known to be theirs.
    revisions: Array
    entries: int

    @property
    def nbytes(self) -> int:
        of_slots = self.owners.nbytes + self.lengths.nbytes + self.revisions.nbytes
        return of_slots + _nbytes(self.segments)

    @property
    def is_mostly_outdated(self) -> bool:
        size = sum([len(each.slots) for each in self.segments])
        return size > 2 * int(self.lengths.sum(dtype=np.int64)) + _FEW_POSTINGS


_NONE = Postings((), np.empty(0, np.int32), np.empty(0, np.uint32), np.empty(0, np.int64), -1)


def postings_of(ctx: Context, ledger: Ledger, field: str, words: Sequence[bytes]) -> Postings:
    """Those of all words or, where there is no room for so many, those of ``words`` alone."""
    key = ("postings", field)
    known: Postings = ledger.derived.get(ctx, key) or _NONE
    if known.entries == ledger.entries:
        return known
    is_latest = known.entries < ledger.entries and not ledger.tentative
    known = _NONE if known.is_mostly_outdated else known
    postings = None
    with Claim(ledger.derived.budget) as claim:
        with contextlib.suppress(ResourceExhaustedError, UnavailableError):
            if known is _NONE:  # Without room for the usual size, it does not begin.
                claim.resize(2 * ledger.column(field).nbytes)
            postings = _Update(ctx, claim, ledger, field, known).finished()
        if postings is None:
            postings, is_latest = _Update(ctx, claim, ledger, field, _NONE, words).finished(), False
    if not (is_latest and ledger.derived.put(ctx, key, postings, postings.nbytes, MAX_FIELDS)):
        shared = _nbytes([each for each in known.segments if each in postings.segments])
        ctx.host_claim.grow(postings.nbytes - shared)
    return postings


class HasWords:
    """A filter's test of whether a field has all of ``words``, and so at least one."""

    # Its first use reads the postings, however few rows it is given.
    cost = 16.0

    def __init__(self, ledger: Ledger, field: str, words: Sequence[bytes]) -> None:
        self.fields, self._ledger, self._words = {field}, ledger, words
        self._outcomes: dict[bool, Array] = {}

    def gives(self, ctx: Context, slots: Slots, outcome: bool) -> Array:
        ctx.check()
        if not self._outcomes:
            (field,), words = self.fields, self._words
            postings = postings_of(ctx, self._ledger, field, words)
            ctx.host_claim.grow(5 * len(owners := postings.owners))
            found = np.zeros(len(owners), np.uint16)
            for number, segment in enumerate(postings.segments):
                for start, stop in segment.spans(words).tolist():
                    ctx.check()
                    having = segment.slots[start:stop]
                    found[having] += owners[having] == number
            holds = found == max(len(words), 1)
            self._outcomes = {True: holds, False: (owners >= 0) & ~holds}
        return self._outcomes[outcome].take(listed(slots))


class _Update:
    """Makes one state's postings from those of another, which may be an earlier or a later one."""

    def __init__(
        self,
        ctx: Context,
        claim: Claim,
        ledger: Ledger,
        field: str,
        known: Postings,
        only: Sequence[bytes] | None = None,
    ) -> None:
        self._ctx, self._claim, self._known, self._only = ctx, claim, known, only
        self._ledger, self._column = ledger, ledger.column(field)
        slots = max(ledger.slots, len(known.owners))
        room = claim.budget.limit - claim.budget.stored
        self._largest = min(SEGMENT_BYTES, room // _SEGMENTS_IN_ROOM)
        self._held = _SLOT_BYTES * slots
        claim.resize(self._held)
        self._segments, self._revisions = list(known.segments), known.revisions
        self._owners = _padded(known.owners, slots, -1)
        self._lengths = _padded(known.lengths, slots, 0)

    def finished(self) -> Postings:
        ledger, owners, lengths = self._ledger, self._owners, self._lengths
        changed = self._changed()
        dead = np.flatnonzero(~_padded(ledger.live, len(owners), False))
        for outdated in (changed, dead):
            owners[outdated], lengths[outdated] = -1, 0
        new: list[Segment] = []
        for slots, texts in _tiles(self._column, changed[ledger.live[changed]]):
            self._ctx.check()
            self._claim.resize(self._held + SPLITTING_COPIES * texts.nbytes)
            segment, lengths[slots] = Segment.of(texts, slots, self._only)
            owners[slots] = len(self._segments)
            self._held += segment.nbytes
            new.append(segment)
            if _nbytes(new) >= self._largest:
                self._append(new)
        if new:
            self._append(new)
        return Postings(tuple(self._segments), owners, lengths, self._revisions, ledger.entries)

    def _changed(self) -> Array:
        """The slots whose text may not be the known one."""
        known, slots, entries = self._known, self._ledger.slots, self._ledger.entries
        if known.entries > entries:
            revised = _padded(known.revisions[:slots] > entries, slots, False)
            return np.flatnonzero(revised | (known.owners[:slots] < 0))
        if len(updated := self._column.updated_since(known.entries)):
            self._revisions = _padded(known.revisions, slots, 0)
            self._revisions[updated] = entries
        first_new = len(known.owners)
        return np.concatenate([updated[updated < first_new], np.arange(first_new, slots)])

    def _append(self, new: list[Segment]) -> None:
        """Joins and takes ``new``, with the last segments until one is over twice their size.

        So there are few segments, and a posting is copied only a few times in its life.
        """
        segments, owners = self._segments, self._owners
        first, size = len(segments), _nbytes(new)
        self._held -= size
        while first and segments[first - 1].nbytes <= min(2 * size, self._largest - size):
            first, size = first - 1, size + segments[first - 1].nbytes
        self._claim.resize(self._held + (1 + _JOINING_COPIES) * size)
        old = [each.only(owners[each.slots] == n) for n, each in enumerate(segments[first:], first)]
        segments[first:] = [Segment.joined(self._ctx, old + new)]
        np.minimum(owners, first, out=owners)
        self._held += segments[-1].nbytes
        new.clear()


def _nbytes(segments: Sequence[Segment]) -> int:
    return sum([each.nbytes for each in segments])


def _padded(values: Array, length: int, filler: int) -> Array:
    """A copy."""
    return np.concatenate([values, np.full(length - len(values), filler, values.dtype)])


def _tiles(column: Column, slots: Array) -> Iterator[tuple[Array, pa.Array]]:
    """Those of ``slots`` that have a text, with their texts, a piece at a time."""
    for found in column.selections(slots) if column.kind == pa.string() else ():
        own, texts = slots[found.places], found.values
        if texts.null_count:
            own, texts = own[texts.is_valid().to_numpy(zero_copy_only=False)], texts.drop_null()
        if len(own):
            yield own, texts
