"""Lucene's BM25, with the counts of only the rows that a call may see.

A word adds ``idf * count / (count + k1 * (1 - b + b * length / mean length))`` to a row's score,
where ``idf = log(1 + (rows - rows with it + 0.5) / (rows with it + 0.5))``.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.collection.text.postings import postings_of
from tensorwire_server.collection.text.segments import Segment
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array

K1, B = 1.2, 0.75
# For each slot: its score, and what NumPy makes of one word's postings.
SCORING_BYTES = 8 + 40
# The counts of so many fields and filters are kept.
_KEPT = 8
# The best scores are found among the maxima of this many interleaved runs of them, or more.
_RUNS = 1024


class Eligible(NamedTuple):
    """The rows that match a filter and have the field, in one state."""

    # As in `Postings`, with -1 for every other row.
    owners: Array
    lengths: Array
    rows: int
    mean_length: float
    # Whether no posting is of another row, or of an outdated text.
    has_every_posting: bool


class Query(NamedTuple):
    """Some words, looked up."""

    # Each segment with its number, and the `Segment.spans` of the words in it.
    found: list[tuple[Segment, int, Array]]
    eligible: Eligible
    idf: Array


class Bm25:
    """Scores any of ``words``, in the slots that are flagged. ``key`` stands for those flags."""

    def __init__(
        self,
        ctx: Context,
        ledger: Ledger,
        field: str,
        words: Sequence[bytes],
        flags: Array,
        key: Hashable,
    ) -> None:
        postings, self._slots = postings_of(ctx, ledger, field, words), ledger.slots
        self._segments, kept = postings.segments, ("bm25", (field, key))
        known: tuple[Array, Eligible] | None = ledger.derived.get(ctx, kept)
        if known is None or known[0] is not postings.owners:
            owners, nbytes = postings.owners, 3 * postings.owners.nbytes
            ctx.host_claim.grow(nbytes)
            if key is not None:
                owners = owners.copy()
                owners[: len(flags)] |= flags.view(np.int8) - 1  # Sets all bits where it is false.
            rows = int(np.count_nonzero(present := owners >= 0))
            total = int((postings.lengths * present).sum(dtype=np.int64))
            mean = total / rows if total else 1.0
            every = key is None and total == sum([each.total for each in self._segments])
            known = postings.owners, Eligible(owners, postings.lengths, rows, mean, every)
            if not ledger.tentative:
                ledger.derived.put(ctx, kept, known, nbytes, _KEPT)
        self._eligible = known[1]

    def scores(self, ctx: Context, words: Sequence[bytes]) -> Array:
        """For each slot. It is 0 for one that is not eligible, or has none of the words."""
        return _scores(ctx, self._query(ctx, words))[: self._slots]

    def best(self, ctx: Context, words: Sequence[bytes], k: int) -> tuple[Array, Array]:
        """The ``k`` slots with the largest scores above 0, ties in order, and those scores."""
        return best_scores(ctx, self._query(ctx, words), k)

    def _query(self, ctx: Context, words: Sequence[bytes]) -> Query:
        eligible, having = self._eligible, np.zeros(len(words), np.int64)
        found = [
            (segment, number, find_words(ctx, segment, number, words, eligible, having))
            for number, segment in enumerate(self._segments)
        ]
        return Query(found, eligible, np.log1p((eligible.rows - having + 0.5) / (having + 0.5)))


def _scores(ctx: Context, query: Query) -> Array:
    scores = np.zeros(len(query.eligible.owners))
    for segment, number, spans in query.found:
        add_scores(ctx, segment, number, spans, query.eligible, query.idf, scores)
    return scores


@kernel(numba=".bm25_on_numba")
def find_words(
    ctx: Context,
    segment: Segment,
    number: int,
    words: Sequence[bytes],
    eligible: Eligible,
    having: Array,
) -> Array:
    """Gives their `Segment.spans`, and adds to ``having`` the eligible rows that have each."""
    spans = segment.spans(words)
    for word, (start, stop) in enumerate(spans.tolist()):
        ctx.check()
        having[word] += np.count_nonzero(eligible.owners.take(segment.slots[start:stop]) == number)
    return spans


@kernel(numba=".bm25_on_numba")
def add_scores(
    ctx: Context,
    segment: Segment,
    number: int,
    spans: Array,
    eligible: Eligible,
    idf: Array,
    scores: Array,
) -> None:
    for word, (start, stop) in enumerate(spans.tolist()):
        ctx.check()
        slots = segment.slots[start:stop].astype(np.intp)
        counts = segment.counts[start:stop] * (eligible.owners[slots] == number)
        norms = K1 * (1 - B) + K1 * B / eligible.mean_length * eligible.lengths[slots]
        scores[slots] += idf[word] * counts / (counts + norms)


@kernel(numba=".bm25_on_numba")
def best_scores(ctx: Context, query: Query, k: int) -> tuple[Array, Array]:
    """See `Bm25.best`."""
    scores, runs, least = _scores(ctx, query), max(_RUNS, 4 * k), math.ulp(0)
    if len(scores) >= runs:  # Each of k runs has a score as large as the k-th largest maximum.
        maxima = scores[: len(scores) // runs * runs].reshape(-1, runs).max(axis=0)
        least = max(least, np.partition(maxima, -k)[-k])
    (slots,) = (scores >= least).nonzero()
    slots = slots[(-scores[slots]).argsort(kind="stable")[:k]]
    return slots, scores[slots]
