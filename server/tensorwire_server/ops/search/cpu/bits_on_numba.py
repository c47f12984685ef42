"""The screen of bit_hamming on packed panels, straight from the corpus's own rows."""

from collections.abc import Iterator

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.bits_on_numba import (
    as_bytes,
    pack,
    padded_words,
    pair_count,
    panel_buffers,
    panel_counts,
)
from tensorwire_server.ops.distance.bits_on_numpy import PACKED_BYTES
from tensorwire_server.ops.search.cpu import bits_on_numpy
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels
from tensorwire_server.ops.search.cpu.screens.on_numpy import NoScreen, Screen
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL

# Panels are visited out of order, so each is sent for about this many bytes before its turn.
_AHEAD_BYTES = 4096
_CACHE_LINE = 64


@overrides(bits_on_numpy.pair_counts)
def pair_counts(
    ctx: Context, search: Search, x: Array, of_x: Array, y: Array, of_y: Array
) -> Array:
    return _pair_counts(as_bytes(x), of_x, as_bytes(y), of_y)


@jit
def _pair_counts(x: Array, of_x: Array, y: Array, of_y: Array) -> Array:
    counts = np.empty(len(of_x), np.int64)
    for pair in range(len(counts)):
        counts[pair] = pair_count(x, of_x[pair], y, of_y[pair])
    return counts


@overrides(bits_on_numpy.bit_screen)
def bit_screen(ctx: Context, search: Search, queries: Array) -> Screen:
    width = search.features * queries.itemsize
    in_memory = search.corpus.location is Location.HOST
    if in_memory and search.rows >= PANEL and 0 < width <= PACKED_BYTES:
        return _PanelScreen(search, queries)
    return NoScreen(search, queries)


class _PanelScreen:
    def __init__(self, search: Search, queries: Array) -> None:
        self.rows, self.queries = as_bytes(search.corpus.read()), padded_words(as_bytes(queries))
        self.most = search.sizes.listed_pairs

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        room, done = min(self.most, PANEL * len(tile.numbers) * len(self.queries)), 0
        while done < len(tile.numbers):
            pairs = np.empty((2, room), np.int64)
            done, count = _sift(self.rows, self.queries, limits, *tile, done, pairs)
            yield Pairs(pairs[0, :count], pairs[1, :count])


@jit
def _sift(
    rows: Array,
    queries: Array,
    limits: Array,
    numbers: Array,
    eligible: Array,
    first: int,
    pairs: Array,
) -> tuple[int, int]:
    """Lists the pairs within their limits, from panel ``first`` on, while another's would fit.

    Gives the place of the next panel, and the number of pairs.
    """
    width, count = rows.shape[1], 0
    size, (packed, own, spare) = PANEL * width, panel_buffers(width)
    # Every count of a packed row is exact in float32, so the limits need no margin.
    ceilings = np.empty(len(queries), np.int32)
    for query in range(len(queries)):
        ceilings[query] = max(limits[query], -1) if limits[query] < 8 * width else 8 * width
    ahead = _AHEAD_BYTES // size + 1
    for place in range(first, len(numbers)):
        if count + PANEL * len(queries) > pairs.shape[1]:
            return place, count
        later = numbers[min(place + ahead, len(numbers) - 1)] * size
        for at in range(later, later + min(size, _AHEAD_BYTES), _CACHE_LINE):
            simd.prefetch(rows, at)
        pack(rows, numbers[place] * size, width, packed, own, spare)
        for query in range(len(queries)):
            counts = simd.bitcast(panel_counts(packed, queries, query), np.int32)
            near = simd.mask_bits(counts <= simd.broadcast(ceilings, query, PANEL))
            lanes = np.int64(near) & eligible[place]
            for lane in range(PANEL if lanes else 0):
                # Written whether or not it is near, since a branch here would be a coin's toss.
                pairs[0, count], pairs[1, count] = query, numbers[place] * PANEL + lane
                count += lanes >> lane & 1
    return len(numbers), count
