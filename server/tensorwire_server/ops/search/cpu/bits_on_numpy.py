"""The screen and the exact routine of bit_hamming. Their queries keep the corpus's type."""

from collections.abc import Iterator

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.bits_on_numpy import as_words, differing_bits
from tensorwire_server.ops.search.cpu.exact_on_numpy import Scorer
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels, marked_pairs
from tensorwire_server.ops.search.cpu.screens.on_numpy import Screen
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sorting import Scored


def bit_scorer(ctx: Context, search: Search, queries: Array) -> Scorer:
    def score(matrix: Array, places: Array, pairs: Pairs, limits: Array) -> Scored:
        counts = pair_counts(ctx, search, queries, pairs.queries, matrix, places)
        distances = counts.astype(search.dtype).astype(np.float64, copy=False)
        return Scored(*pairs, distances).at(~(distances > limits[pairs.queries]))

    return score


@kernel(numba=".bits_on_numba")
def pair_counts(
    ctx: Context, search: Search, x: Array, of_x: Array, y: Array, of_y: Array
) -> Array:
    """The bits in which each of the rows ``x[of_x]`` differs from the same of ``y[of_y]``."""
    counts = np.empty(len(of_x), np.int64)
    for chunk in ctx.tiles(len(counts), search.sizes.chunk_values // max(search.features, 1) or 1):
        counts[chunk] = differing_bits(as_words(x[of_x[chunk]]), as_words(y[of_y[chunk]]))
    return counts


@kernel(numba=".bits_on_numba")
def bit_screen(ctx: Context, search: Search, queries: Array) -> Screen:
    """It counts every bit, so it lets through just the pairs that are within their limit."""
    return _StripScreen(ctx, search, as_words(queries))


class _StripScreen:
    def __init__(self, ctx: Context, search: Search, queries: Array) -> None:
        self.ctx, self.search, self.queries = ctx, search, queries

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        search, sizes, queries = self.search, self.search.sizes, self.queries
        for rows in tile.strips(sizes, len(queries), search.features):
            strip = as_words(search.corpus.read(rows))
            distances = np.empty((len(rows), len(queries)), search.dtype)
            for chunk in self.ctx.tiles(len(rows), sizes.chunk_values // max(queries.size, 1) or 1):
                distances[chunk] = differing_bits(strip[chunk, None], queries)
            yield from marked_pairs(~(distances > limits), rows, sizes.listed_pairs)
