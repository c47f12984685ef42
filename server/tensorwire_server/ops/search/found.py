"""The result of a search, and the merge of the results for several parts of a corpus.

A distance depends on its query and its row alone, and the order is total. So a merged result is
the same however the corpus was cut.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, DType, Shape
from tensorwire_server.ops.search.sorting import MOVE_STEP, SORT_STEP, Lists, Scored, copy, in_order

# An empty place in a table has a NaN at this row, so it comes after every real one.
NO_ROW = 1 << 62
EMPTY = complex(np.nan, NO_ROW)


class Found(NamedTuple):
    """Each query's rows, nearest first by their rounded distance, then by index, with NaN last.

    For a given k it is a table, with a line for each query. Otherwise it is flat, and query i owns
    the places from ``offsets[i]`` up to the next offset.
    """

    distances: Array
    indices: Array
    offsets: Array | None = None

    @classmethod
    def unfilled(cls, shape: Shape, dtype: DType) -> "Found":
        return cls(np.empty(shape, dtype), np.empty(shape, np.int64))

    @classmethod
    def of_lists(cls, ctx: Context, lists: Lists, dtype: DType) -> "Found":
        found = cls.unfilled(lists.entries.shape, dtype)
        found.fill(ctx, lists.entries)
        return found._replace(offsets=lists.offsets)

    @property
    def counts(self) -> Array:
        """The number of places that each query has."""
        if self.offsets is None:
            return np.full(len(self.indices), self.indices.shape[1])
        return np.diff(self.offsets)

    def at(self, lines: slice | int) -> "Found":
        """A view of some lines of a table."""
        return Found(self.distances[lines], self.indices[lines])

    def to_host(self, ctx: Context) -> "Found":
        return Found(*ctx.backend.all_to_host([a for a in self if a is not None]))

    def to_device(self, ctx: Context) -> "Found":
        return Found._make(a if a is None else ctx.backend.to_device(a) for a in self)

    def fill(self, ctx: Context, entries: Array) -> None:
        """Gives each place its entry."""
        copy(ctx, entries.real, self.distances.reshape(-1))
        copy(ctx, entries.imag, self.indices.reshape(-1))

    def fill_with_fronts(self, ctx: Context, lists: Lists) -> None:
        """Gives each line of a table as much of its sorted list as it has places for."""
        distances, indices = self.distances.reshape(-1), self.indices.reshape(-1)
        for step in ctx.tiles(len(indices), 4 * SORT_STEP):
            queries, ranks = np.divmod(np.arange(step.start, step.stop), self.indices.shape[1])
            places = lists.offsets[queries] + ranks
            present = places < lists.offsets[queries + 1]
            entries = np.full(len(places), EMPTY)
            entries[present] = lists.entries[places[present]]
            distances[step], indices[step] = entries.real, entries.imag

    def shift(self, ctx: Context, start: int) -> None:
        """Numbers the rows of a part that begins at row ``start`` as the whole tensor does."""
        indices = self.indices.reshape(-1)
        for step in ctx.tiles(len(indices) if start else 0, MOVE_STEP):
            np.minimum(indices[step] + start, NO_ROW, out=indices[step])

    def pieces(self) -> Iterator[Scored]:
        """Every place, `SORT_STEP` at a time."""
        distances, indices = self.distances.reshape(-1), self.indices.reshape(-1)
        ends = self.counts.cumsum()
        for start in range(0, len(indices), SORT_STEP):
            step = slice(start, min(start + SORT_STEP, len(indices)))
            queries = ends.searchsorted(np.arange(step.start, step.stop), "right")
            yield Scored(queries, indices[step], distances[step].astype(np.float64))


def merged(ctx: Context, answers: Sequence[Found], k: int | None) -> Found:
    """From the answers of the same queries in different rows: all in order, or the best ``k``."""
    if len(answers) == 1 and k in (None, answers[0].indices.shape[-1]):
        return answers[0]
    counts, dtype = np.sum([each.counts for each in answers], axis=0), answers[0].distances.dtype
    lists = in_order(ctx, chain.from_iterable(each.pieces() for each in answers), counts)
    if k is None:
        return Found.of_lists(ctx, lists, dtype)
    best = Found.unfilled((len(counts), k), dtype)
    best.fill_with_fronts(ctx, lists)
    return best


def chained(ctx: Context, answers: Sequence[Found]) -> Found:
    """From the flat answers of successive queries, one for them all."""
    if len(answers) == 1:
        return answers[0]
    offsets = np.concatenate([[0], *(each.counts for each in answers)]).cumsum()
    whole, start = Found.unfilled((offsets[-1],), answers[0].distances.dtype), 0
    for distances, indices, _ in answers:
        copy(ctx, distances, whole.distances[start : start + len(indices)])
        copy(ctx, indices, whole.indices[start : start + len(indices)])
        start += len(indices)
    return whole._replace(offsets=offsets)
