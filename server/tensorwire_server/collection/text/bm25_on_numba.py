"""BM25's loops over words, postings and scores. They give the same bits as NumPy's.

Indices are unsigned in the inner loops, or Numba would test each for counting from the end.
"""

from collections.abc import Sequence

import numpy as np

from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.collection.text import bm25
from tensorwire_server.collection.text.bm25 import K1, B, Eligible, Query
from tensorwire_server.collection.text.segments import Segment
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array

# Up to this k, the best are kept in a sorted list. Scores are compared with its last in runs.
_MAX_LISTED, _RUN = 128, 64
# For the best alone, so many slots are scored at a time. Their scores stay in the first cache.
_BLOCK = 4096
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
    _add_scores(segment.slots, segment.counts, spans, *_weighing(number, eligible), idf, scores)


@overrides(bm25.best_scores)
def best_scores(ctx: Context, query: Query, k: int) -> tuple[Array, Array]:
    if k > _MAX_LISTED:
        return bm25.best_scores.default(ctx, query, k)
    slots, scores, count = np.zeros(k, np.int64), np.zeros(k), 0
    for segment, number, spans in query.found:
        ctx.check()
        weighing = _weighing(number, query.eligible)
        count = _best(segment.slots, segment.counts, spans, *weighing, query.idf, slots, scores)
    return slots[:count], scores[:count]


def _weighing(number: int, eligible: Eligible) -> tuple[int, Array, Array, float]:
    owners, lengths, _, mean_length, has_every_posting = eligible
    return _ANY if has_every_posting else number, owners, lengths, K1 * B / mean_length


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
    spans: Array,
    number: int,
    owners: Array,
    lengths: Array,
    norm_per_word: float,
    idf: Array,
    scores: Array,
) -> None:
    for word in range(len(spans)):
        for at in range(np.uint64(spans[word, 0]), np.uint64(spans[word, 1])):
            slot = slots[at]
            count = counts[at] * (number == _ANY or owners[slot] == number)
            scores[slot] += _score(idf[word], count, norm_per_word * lengths[slot])


@jit
def _best(
    slots: Array,
    counts: Array,
    spans: Array,
    number: int,
    owners: Array,
    lengths: Array,
    norm_per_word: float,
    idf: Array,
    best_slots: Array,
    best: Array,
) -> int:
    """Adds one segment's rows to the best so far, and gives how many of those there are."""
    scores, nexts = np.zeros(_BLOCK), spans[:, 0].copy()
    while True:
        first = len(owners)
        for word in range(len(spans)):
            if nexts[word] < spans[word, 1]:
                first = min(first, slots[nexts[word]])
        if first == len(owners):
            return int(np.count_nonzero(best))
        for word in range(len(spans)):
            at, stop, weight = np.uint64(nexts[word]), np.uint64(spans[word, 1]), idf[word]
            while at < stop and slots[at] < first + _BLOCK:
                slot = slots[at]
                count = counts[at] * (number == _ANY or owners[slot] == number)
                added = _score(weight, count, norm_per_word * lengths[slot])
                scores[np.uint64(slot - first)] += added
                at += np.uint64(1)
            nexts[word] = at
        _list_best(scores.view(np.int64), first, best_slots, best.view(np.int64))
        scores.fill(0)


@inline_without_refcounts
def _score(idf: float, count: int, length_norm: float) -> float:
    return idf * count / (count + (K1 * (1 - B) + length_norm))


@inline_without_refcounts
def _list_best(scores: Array, first: int, slots: Array, best: Array) -> None:
    """Scores are never negative, so their bits are in the same order, and quicker to compare."""
    for start in range(0, _BLOCK, _RUN):
        run, most = scores[start : start + _RUN], 0
        for at in range(len(run)):
            most = max(most, run[at])
        # An earlier segment may have later slots, so a tie can still win.
        for at in range(_RUN if most >= max(best[-1], 1) else 0):
            score, slot, place = run[at], first + start + at, len(best)
            while place and (score, -slot) > (best[place - 1], -slots[place - 1]):
                place -= 1
            if place < len(best):
                for later in range(len(best) - 1, place, -1):
                    best[later], slots[later] = best[later - 1], slots[later - 1]
                best[place], slots[place] = score, slot
