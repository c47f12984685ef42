"""The compact screen: all 8 bits of the compact copy, in the CPU's products of bytes.

A *band* of panels is unpacked into the first cache, and each quartet of queries passes over it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import borrowing, inline, jit
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.bounds import HALF_SPACE
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels
from tensorwire_server.ops.search.cpu.screens.codes_on_numba import (
    QUARTET,
    ZERO,
    CompactCorpus,
    encoded,
    joined,
    scaled,
)
from tensorwire_server.ops.search.cpu.screens.on_numpy import SEED_PANELS, Seeding, reaches
from tensorwire_server.ops.search.cpu.screens.product_on_numba import (
    BIAS,
    RESIDUAL,
    TERMS,
    hit_pairs,
    query_tests,
    surviving,
    term,
)
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL

# The sums of a band and a quartet take half the registers: 16 with AVX-512, and 8 with AVX2.
BAND = 4 if simd.HAS_BYTE_PRODUCTS and simd.REGISTER_BYTES == 64 else 1
BAND_ROWS = BAND * PANEL
# The low bits of a seed's estimate give way to its place among the panels.
_PLACE_BITS = SEED_PANELS * PANEL - 1
# The more features, the closer distances crowd together. From here on, the scores that a query's
# second 8 bits save outweigh its second product.
SPLIT_FEATURES = 2048


class CompactScreen(Seeding):
    def __init__(self, search: Search, shape: int, corpus: CompactCorpus, queries: Array) -> None:
        self.search, self.shape = search, shape
        self.rows = corpus.high.words, *corpus.low
        pieces = 1 if search.features < SPLIT_FEATURES else 2
        self.codes, self.table = encoded(queries, corpus.frame, search.metric, pieces)
        # Seeds need no precision.
        self.rough = self.codes if pieces == 1 else encoded(queries, corpus.frame, search.metric)[0]

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        tests = query_tests(self.shape, reaches(limits, self.search), self.table)
        hits = _scan(*self.rows, *tile, *self.codes, tests)
        return hit_pairs(hits, tile.numbers, self.search.sizes.listed_pairs)

    def seeds(self, sample: Panels, queries: slice, count: int) -> Pairs:
        curved = self.shape != HALF_SPACE
        span = queries.start, queries.stop
        return Pairs(*_seeds(*self.rows, *sample, *self.rough, curved, *span, count))


@inline
def _aligned(size: int) -> Array:
    words = np.empty(size + PANEL, np.int32)
    return words[simd.until_aligned(words, 0) % PANEL :][:size]


@borrowing
def _panel(panels: Array, line: int) -> Any:
    """Past the last panel, that one is done again."""
    return panels[min(line, panels.size - 1)]


@borrowing
def _unpack(
    high: Array, low: Array, terms: Array, panels: Array, first: int, quartets: int, out: Any
) -> None:
    """Joins the planes into ``band[quad, member, lane]``, which has four codes to a word.

    ``out`` is that, and the terms of the band as those of one wide panel.
    """
    octets, (band, band_terms) = high.shape[1], out
    for member in range(BAND):
        panel, ahead = _panel(panels, first + member), _panel(panels, first + BAND + member)
        for which in range(TERMS):
            simd.prefetch(terms, (ahead * TERMS + which) * PANEL)
            values = simd.load(terms, (panel * TERMS + which) * PANEL, PANEL)
            simd.store(band_terms, which * BAND_ROWS + member * PANEL, values)
        for octet in range(octets):
            at, to = (panel * octets + octet) * PANEL, 2 * octet * BAND_ROWS + member * PANEL
            if member >= quartets:  # No quartet will fetch this one.
                simd.prefetch(high, (ahead * octets + octet) * PANEL)
                simd.prefetch(low, (ahead * octets + octet) * PANEL)
            codes = joined(simd.load(high, at, PANEL), simd.load(low, at, PANEL))
            simd.store(band, to, codes[0])
            simd.store(band, to + BAND_ROWS, codes[1])


@borrowing
def _wanted(eligible: Array, first: int) -> Any:
    """A bit for each eligible row of a band."""
    bits = np.uint64(0)
    for member in range(min(BAND, eligible.size - first)):
        bits |= np.uint64(eligible[first + member]) << np.uint64(member * PANEL)
    return bits


@borrowing
def _step(sums: Any, codes: Any, quads: Array, at: int) -> Any:
    return simd.small_byte_products(sums, codes, simd.broadcast(quads, at, BAND_ROWS))


@borrowing
def _multiply(
    band: Array, quads: Array, totals: Array, query: int, out: Array, fetch: Any, ahead: int
) -> None:
    """Fills ``out[query, member, lane]`` with the products of levels, for a quartet.

    Meanwhile it fetches a panel from both planes in ``fetch``, from the offset ``ahead`` on.
    """
    depth = quads.shape[1]
    a = simd.broadcast(totals, query, BAND_ROWS) * -ZERO
    b = simd.broadcast(totals, query + 1, BAND_ROWS) * -ZERO
    c = simd.broadcast(totals, query + 2, BAND_ROWS) * -ZERO
    d = simd.broadcast(totals, query + 3, BAND_ROWS) * -ZERO
    for quad in range(depth):
        simd.prefetch(fetch[0], ahead + quad * (PANEL // 2))
        simd.prefetch(fetch[1], ahead + quad * (PANEL // 2))
        codes, at = simd.load(band, quad * BAND_ROWS, BAND_ROWS), query * depth + quad
        a, b = _step(a, codes, quads, at), _step(b, codes, quads, at + depth)
        c, d = _step(c, codes, quads, at + 2 * depth), _step(d, codes, quads, at + 3 * depth)
    simd.store(out, 0, a)
    simd.store(out, BAND_ROWS, b)
    simd.store(out, 2 * BAND_ROWS, c)
    simd.store(out, 3 * BAND_ROWS, d)


@jit
def _scan(
    high: Array,
    low: Array,
    terms: Array,
    panels: Array,
    eligible: Array,
    quads: Array,
    totals: Array,
    steps: Array,
    tests: Array,
) -> Array:
    """The hits of a tile."""
    count, panel_words = len(tests), high.shape[1] * PANEL
    split = 1 if steps.size > count else 0  # Whether each query has two pieces, side by side.
    hits = np.empty((panels.size + BAND - 1, count), np.uint16)
    band, block = _aligned(quads.shape[1] * BAND_ROWS), _aligned(QUARTET * BAND_ROWS)
    wide = _aligned(TERMS * BAND_ROWS).view(np.float32)
    for first in range(0, panels.size, BAND):
        _unpack(high, low, terms, panels, first, len(quads) // QUARTET, (band, wide))
        wanted = _wanted(eligible, first)
        for top in range(0, steps.size, QUARTET):
            # The first quartets fetch the next band between them.
            ahead = _panel(panels, first + BAND + min(top // QUARTET, BAND - 1)) * panel_words
            _multiply(band, quads, totals, top, block, (high, low), ahead)
            for query in range(top >> split, min(top + QUARTET >> split, count)):
                piece = query << split
                at = (piece - top) * BAND_ROWS
                products = scaled(simd.load(block, at, BAND_ROWS), wide, 0, steps, piece)
                if split:
                    sums = simd.load(block, at + BAND_ROWS, BAND_ROWS)
                    products += scaled(sums, wide, 0, steps, piece + 1)
                bits = surviving(products, wide, 0, tests, query) & wanted
                for member in range(BAND):
                    line = np.uint64(first + member)
                    hits[line, np.uint64(query)] = bits >> np.uint64(member * PANEL)
    return hits[: panels.size]


@jit
def _seeds(
    high: Array,
    low: Array,
    terms: Array,
    panels: Array,
    eligible: Array,
    quads: Array,
    totals: Array,
    steps: Array,
    curved: bool,
    start: int,
    stop: int,
    count: int,
) -> tuple[Array, Array]:
    """Deals the rows into several times ``count`` buckets, and takes the best buckets' best rows.

    That needs no branch, and few of the nearest rows share a bucket. An estimate carries its row's
    place in its low bits, so a minimum keeps both, and no two are equal. No proof rests on it.
    """
    # For each query, so many vectors of buckets. They are a power of 2.
    vectors = 4
    while vectors * PANEL < 4 * count:
        vectors *= 2
    best = np.full((stop - start) * vectors * PANEL, np.inf, np.float32)
    band, block = _aligned(quads.shape[1] * BAND_ROWS), _aligned(QUARTET * BAND_ROWS)
    wide, lanes = _aligned(TERMS * BAND_ROWS).view(np.float32), simd.iota(quads, BAND_ROWS)
    bases = np.empty(BAND_ROWS, np.float32)
    for first in range(0, panels.size, BAND):
        _unpack(high, low, terms, panels, first, 0, (band, wide))
        # Wild rows have an infinite residual. Their estimates end as NaN, and are ignored.
        base = term(wide, 0, BIAS, lanes) * curved + abs(term(wide, 0, RESIDUAL, lanes)) * 2**-9
        simd.store(bases, 0, base)
        wanted = _wanted(eligible, first)
        for row in range(BAND_ROWS):
            bases[row] = bases[row] if wanted >> np.uint64(row) & np.uint64(1) else np.nan
        for top in range(start - start % QUARTET, stop, QUARTET):
            _multiply(band, quads, totals, top, block, (high, low), 0)
            for query in range(max(top, start), min(top + QUARTET, stop)):
                sums = simd.load(block, (query - top) * BAND_ROWS, BAND_ROWS)
                estimates = simd.load(bases, 0, BAND_ROWS) - scaled(sums, wide, 0, steps, query)
                places = lanes + first * PANEL
                keys = simd.bitcast(simd.bitcast(estimates, lanes) & ~_PLACE_BITS | places, best)
                at = ((query - start) * vectors + (first & vectors - 1)) * PANEL
                simd.store(best, at, simd.minimum(keys, simd.load(best, at, BAND_ROWS)))
    queries = np.empty((stop - start) * count, np.int64)
    rows, taken = np.empty_like(queries), 0
    for query in range(start, stop):
        last = np.float32(-np.inf)
        for _ in range(count):
            least = simd.splat(np.float32(np.inf), PANEL)
            for vector in range((query - start) * vectors, (query - start + 1) * vectors):
                keys = simd.load(best, vector * PANEL, PANEL)
                least = simd.minimum(simd.select(keys > last, keys, np.inf), least)
            last = simd.min_lanes(least)
            if last == np.inf:
                break
            place = np.float32(last).view(np.int32) & _PLACE_BITS
            queries[taken], rows[taken] = query, panels[place // PANEL] * PANEL + place % PANEL
            taken += 1
    return queries[:taken], rows[:taken]
