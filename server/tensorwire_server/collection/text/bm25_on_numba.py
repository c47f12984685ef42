"""BM25's loops over postings. They give the same bits as NumPy's."""

from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.collection.text import bm25
from tensorwire_server.collection.text.bm25 import K1, B, Eligible
from tensorwire_server.collection.text.segments import Segment
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array


@overrides(bm25.count_rows)
def count_rows(
    ctx: Context, segment: Segment, number: int, spans: Array, eligible: Eligible, having: Array
) -> None:
    ctx.check()
    _count_rows(segment.slots, number, spans, eligible.owners, having)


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
    owners, lengths, _, mean_length = eligible
    norm = K1 * (1 - B), K1 * B / mean_length
    _add_scores(segment.slots, segment.counts, number, spans, owners, lengths, *norm, idf, scores)


@jit
def _count_rows(slots: Array, number: int, spans: Array, owners: Array, having: Array) -> None:
    for word in range(len(spans)):
        own, found = slots[spans[word, 0] : spans[word, 1]], 0
        for at in range(len(own)):
            found += owners[own[at]] == number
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
            count = own_counts[at] * (owners[slot] == number)
            scores[slot] += weight * count / (count + (least_norm + norm_per_word * lengths[slot]))
