"""The postings of some texts: for each word, the slots that have it, and how often."""

import bisect
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire_server.collection.text.words import split
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array


class Segment:
    """It never changes. Word ``i`` owns ``starts[i]:starts[i + 1]`` of ``slots``, which ascend
    there, and of ``counts``."""

    def __init__(self, words: pa.Array, starts: Array, slots: Array, counts: Array) -> None:
        # The words' offsets and UTF-8, as copies: Numba would compile again for read-only arrays.
        _, ends, text = words.buffers()
        self.ends = np.frombuffer(ends, np.int32, len(words) + 1).copy()
        self.text = np.frombuffer(text or b"", np.uint8, self.ends[-1]).copy()
        buffers = map(pa.py_buffer, (self.ends, self.text))
        self.words = pa.StringArray.from_buffers(len(words), *buffers)
        self.starts, self.slots, self.counts = starts, slots, counts
        self.total = int(counts.sum(dtype=np.int64))
        self.nbytes: int = words.nbytes + starts.nbytes + slots.nbytes + counts.nbytes

    @classmethod
    def of(
        cls, texts: pa.Array, slots: Array, only: Sequence[bytes] | None = None
    ) -> tuple["Segment", Array]:
        """Of all words or ``only`` some. With it comes the number of all words in each text."""
        words, rows = split(texts)
        lengths = np.bincount(rows, minlength=len(texts))
        if only is not None:
            wanted = pc.is_in(words, pa.array(only, pa.string()))
            words, rows = words.filter(wanted), rows[wanted.to_numpy(zero_copy_only=False)]
        distinct, numbers = _numbered(words)
        pairs, counts = np.unique(numbers << 32 | slots[rows], return_counts=True)
        starts = pairs.searchsorted(np.arange(len(distinct) + 1) << 32)
        return cls(distinct, starts, pairs.astype(np.uint32), counts.astype(np.uint32)), lengths

    @classmethod
    def joined(cls, ctx: Context, segments: Sequence["Segment"]) -> "Segment":
        """No two may have the same slot."""
        if len(segments) == 1:
            return segments[0]
        distinct, numbers = _numbered(pa.concat_arrays([each.words for each in segments]))
        sizes = np.concatenate([np.diff(each.starts) for each in segments])
        starts = np.append(0, np.bincount(numbers, sizes).astype(np.int64).cumsum())
        slots, counts = np.empty(starts[-1], np.uint32), np.empty(starts[-1], np.uint32)
        unfilled, done = starts.copy(), 0
        for each in segments:
            ctx.check()
            own = slice(done, done := done + len(each.words))
            places = np.repeat(unfilled[numbers[own]] - each.starts[:-1], sizes[own])
            places += np.arange(len(places))
            slots[places], counts[places] = each.slots, each.counts
            unfilled[numbers[own]] += sizes[own]
        descends = slots[1:] < slots[:-1]
        descends[starts[1:-1] - 1] = False
        if descends.any():  # Some texts were updated.
            ctx.check()
            order = np.repeat(np.arange(len(distinct)) << 32, np.diff(starts))
            order = np.bitwise_or(order, slots, out=order).argsort()
            slots, counts = slots[order], counts[order]
        return cls(distinct, starts, slots, counts)

    def only(self, kept: Array) -> "Segment":
        """With the postings that are flagged, and the words that still have one."""
        if kept.all():
            return self
        sizes = np.add.reduceat(kept, self.starts[:-1], dtype=np.int64)
        words, starts = self.words.filter(sizes > 0), np.append(0, sizes[sizes > 0].cumsum())
        return Segment(words, starts, self.slots[kept], self.counts[kept])

    def spans(self, words: Sequence[bytes]) -> Array:
        """For each word, where its postings start and stop."""
        ends, text, count = self.ends.data, self.text.data, len(self.words)

        def word_at(number: int) -> bytes:
            return text[ends[number] : ends[number + 1]].tobytes()

        numbers: list[int] = []
        for word in words:
            at = bisect.bisect_left(range(count), word, key=word_at)
            numbers += at, at + (at < count and word_at(at) == word)
        return self.starts[numbers].reshape(-1, 2)


def _numbered(words: pa.Array) -> tuple[pa.Array, Array]:
    """The distinct words in order, and each word's place among them."""
    encoded = words.dictionary_encode()
    order = pc.sort_indices(encoded.dictionary)
    places = np.empty(len(order), np.int64)
    places[order.to_numpy()] = np.arange(len(order))
    return encoded.dictionary.take(order), places[encoded.indices.to_numpy()]


def have_all(texts: pa.Array, words: Sequence[bytes]) -> Array:
    """Whether each text has all of ``words``, and so at least one."""
    segment, _ = Segment.of(texts.fill_null(""), np.arange(len(texts)), words)
    flags: Array = np.bincount(segment.slots, minlength=len(texts)) == max(len(words), 1)
    return flags
