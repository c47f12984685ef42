"""BM25's loops over words, postings and scores. They give the same bits as NumPy's."""

from collections.abc import Sequence

import numpy as np

from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.collection.text import bm25
from tensorwire_server.collection.text.bm25 import K1, B, Eligible
from tensorwire_server.collection.text.segments import Segment
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array

# Up to this k, the best are kept in a sorted list. Scores are compared with its last in runs.
_MAX_LISTED, _RUN = 128, 64
# In place of a segment's number, where the owners of its postings need no test.
_ANY = -2


@overrides(bm25.find_words)
def find_words(
    ctx: Context,
    segment: Segment,
    number: int,
    words: Sequence[bytes],
    eligible: Eligible,
    having: Array,
) -> Array:
    ctx.check()
    spans, number = (
        np.empty((len(words), 2), np.int64),
        _ANY if eligible.has_every_posting else number,
    )
    vocabulary, asked = (segment.text, segment.ends, segment.starts), b" ".join([*words, b""])
    _find_words(*vocabulary, asked, segment.slots, number, eligible.owners, spans, having)
    return spans


@overrides(bm25.add_scores)
def add_scores(
    ctx: Context,
    segment: Segment,
    number: int,
    spans: Array,
    eligible: Eligible,
    idf: Array,
    scores: Array,
) -> None:
    ctx.check()
    owners, lengths, _, mean_length, has_every_posting = eligible
    number = _ANY if has_every_posting else number
    norm = K1 * (1 - B), K1 * B / mean_length
    _add_scores(segment.slots, segment.counts, number, spans, owners, lengths, *norm, idf, scores)


@overrides(bm25.largest)
def largest(ctx: Context, scores: Array, k: int) -> Array:
    if k > _MAX_LISTED:
        return bm25.largest.default(ctx, scores, k)
    slots = np.empty(k, np.int64)
    return slots[: _largest(scores.view(np.int64), slots, np.zeros(k, np.int64))]


@jit
def _find_words(
    text: Array,
    ends: Array,
    starts: Array,
    asked: bytes,
    slots: Array,
    number: int,
    owners: Array,
    spans: Array,
    having: Array,
) -> None:
    """In ``asked``, a space follows each word. It sorts before every byte of a word."""
    first = 0
    for word in range(len(spans)):
        low, high, start, stop = 0, len(ends) - 1, 0, 0
        while low < high:
            middle = (low + high) // 2
            at, length = 0, ends[middle + 1] - ends[middle]
            while at < length and text[ends[middle] + at] == asked[first + at]:
                at += 1
            if at == length and asked[first + at] == 32:
                start, stop = starts[middle], starts[middle + 1]
                break
            if at == length or text[ends[middle] + at] < asked[first + at]:
                low = middle + 1
            else:
                high = middle
        while asked[first] != 32:
            first += 1
        first += 1
        spans[word, 0], spans[word, 1], found = start, stop, stop - start
        if number != _ANY:
            for slot in slots[start:stop]:
                found -= owners[slot] != number
        having[word] += found


@jit
def _add_scores(
    slots: Array,
    counts: Array,
    number: int,
    spans: Array,
    owners: Array,
    lengths: Array,
    least_norm: float,
    norm_per_word: float,
    idf: Array,
    scores: Array,
) -> None:
    for word in range(len(spans)):
        start, stop = spans[word, 0], spans[word, 1]
        own, own_counts, weight = slots[start:stop], counts[start:stop], idf[word]
        for at in range(len(own)):
            slot = own[at]
            count = own_counts[at] * (number == _ANY or owners[slot] == number)
            scores[slot] += weight * count / (count + (least_norm + norm_per_word * lengths[slot]))


@jit
def _largest(scores: Array, slots: Array, best: Array) -> int:
    """Scores are never negative, so their bits are in the same order, and quicker to compare."""
    for start in range(0, len(scores), _RUN):
        run, most = scores[start : start + _RUN], 0
        for at in range(len(run)):
            most = max(most, run[at])
        for at in range(len(run) if most > best[-1] else 0):
            place = len(best) - 1
            if run[at] > best[place]:
                while place and best[place - 1] < run[at]:
                    best[place], slots[place] = best[place - 1], slots[place - 1]
                    place -= 1
                best[place], slots[place] = run[at], start + at
    return int(np.count_nonzero(best))
