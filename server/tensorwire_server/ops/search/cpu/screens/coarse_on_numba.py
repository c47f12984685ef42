"""The coarse screen, for a few queries, which wait on memory and not on arithmetic.

It reads the high plane of the compact copy, and both planes only for the panels that keep a row.
Both tests are that of `bounds`, each for its own stand-ins. The second is the compact screen's.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import borrowing, jit
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels
from tensorwire_server.ops.search.cpu.screens.codes_on_numba import (
    MIDDLE,
    NIBBLES,
    ZERO,
    CompactCorpus,
    encoded,
    joined,
    scaled,
)
from tensorwire_server.ops.search.cpu.screens.on_numpy import reaches
from tensorwire_server.ops.search.cpu.screens.product_on_numba import (
    TERMS,
    hit_pairs,
    query_tests,
    surviving,
)
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL

# Each stream is fetched this many cache lines ahead. Both nearer and farther are slower.
OCTETS_AHEAD = 12
# One panel in so many tries the coarse test for its tile.
TRIAL_DIVISOR = 24
# That test costs over half of the fine one, so it pays only if it keeps at most this share.
MAX_KEPT_SHARE = 0.35


class CoarseScreen:
    def __init__(self, search: Search, shape: int, corpus: CompactCorpus, queries: Array) -> None:
        self.search, self.shape, self.rows = search, shape, (*corpus.high, *corpus.low)
        self.codes, self.table = encoded(queries, corpus.frame, search.metric)

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        tests = query_tests(self.shape, reaches(limits, self.search), self.table)
        hits = _sift(self.rows, *tile, tuple(self.codes), tests)
        return hit_pairs(hits, tile.numbers, self.search.sizes.listed_pairs)


@borrowing
def _place(panels: Array, lines: Array, queries: Array, terms: Array, i: int, last: int) -> Any:
    """Entry ``i`` of the list: its panel, its query, and the next panel of its stream.

    Past the last entry, that one is done again.
    """
    ahead = panels[lines[min(i + 1, last)]]
    for which in range(TERMS):
        simd.prefetch(terms, (ahead * TERMS + which) * PANEL)
    return panels[lines[min(i, last)]], queries[min(i, last)], ahead


@borrowing
def _octet(words: Array, place: Any, octet: int) -> Any:
    (panel, _, ahead), octets = place, words.shape[1]
    coming = octet + OCTETS_AHEAD
    simd.prefetch(words, ((panel if coming < octets else ahead - 1) * octets + coming) * PANEL)
    return simd.load(words, (panel * octets + octet) * PANEL, PANEL)


@borrowing
def _add(total: Any, codes: Any, quads: Array, query: int, octet: int) -> Any:
    at = query * quads.shape[1] + 2 * octet
    total = simd.small_byte_products(total, codes[0], simd.broadcast(quads, at, PANEL))
    return simd.small_byte_products(total, codes[1], simd.broadcast(quads, at + 1, PANEL))


@borrowing
def _add_coarse(total: Any, high: Array, quads: Array, place: Any, octet: int) -> Any:
    bits = _octet(high, place, octet)
    return _add(total, (bits & NIBBLES, bits >> 4 & NIBBLES), quads, place[1], octet)


@borrowing
def _add_fine(total: Any, high: Array, low: Array, quads: Array, place: Any, octet: int) -> Any:
    codes = joined(_octet(high, place, octet), _octet(low, place, octet))
    return _add(total, codes, quads, place[1], octet)


@jit
def _thin(rows: Any, coarse: Any, panels: Array, codes: Any, tests: Array, hits: Array) -> None:
    """Clears the hits that fail the test, with the coarse stand-ins or the fine ones.

    It lists the panels and queries that still have a hit. The list's four quarters advance
    together, since memory gives a core half as much again in four streams.
    """
    (high, coarse_terms, low, fine_terms), (quads, totals, steps) = rows, codes
    terms = coarse_terms if coarse else fine_terms
    lines, queries = np.empty(hits.size + 1, np.uint32), np.empty(hits.size + 1, np.uint32)
    listed, block = 0, np.empty(4 * PANEL, np.int32)
    for line in range(panels.size):
        for query in range(steps.size):
            lines[listed], queries[listed] = line, query
            listed += hits[line, query] != 0
    last, quarter = listed - 1, (listed + 3) // 4
    for first in range(quarter):
        p0 = _place(panels, lines, queries, terms, first, last)
        p1 = _place(panels, lines, queries, terms, first + quarter, last)
        p2 = _place(panels, lines, queries, terms, first + 2 * quarter, last)
        p3 = _place(panels, lines, queries, terms, first + 3 * quarter, last)
        a = b = c = d = simd.zeros(quads, PANEL)
        if coarse:
            for j in range(high.shape[1]):
                a, b = _add_coarse(a, high, quads, p0, j), _add_coarse(b, high, quads, p1, j)
                c, d = _add_coarse(c, high, quads, p2, j), _add_coarse(d, high, quads, p3, j)
        else:
            for j in range(high.shape[1]):
                a, b = _add_fine(a, high, low, quads, p0, j), _add_fine(b, high, low, quads, p1, j)
                c, d = _add_fine(c, high, low, quads, p2, j), _add_fine(d, high, low, quads, p3, j)
        simd.store(block, 0, simd.join(simd.join(a, b), simd.join(c, d)))
        for i in range((last - first) // quarter + 1):
            line, query = lines[first + i * quarter], queries[first + i * quarter]
            sums = simd.load(block, i * PANEL, PANEL)
            if coarse:
                sums = (sums << 4) + MIDDLE * totals[query]
            products = scaled(sums - ZERO * totals[query], terms, panels[line], steps, query)
            hits[line, query] &= surviving(products, terms, panels[line], tests, query)


@jit
def _sift(rows: Any, panels: Array, eligible: Array, codes: Any, tests: Array) -> Array:
    """The hits of a tile. A trial on its first panels tells whether the coarse test pays."""
    hits = np.empty((panels.size, len(tests)), np.uint16)
    for line in range(panels.size):
        for query in range(len(tests)):
            hits[line, query] = eligible[line]
    # Unlike constants, these compile `_thin` only once.
    coarse, fine = np.bool_(True), np.bool_(False)
    trial, kept = panels.size // TRIAL_DIVISOR + 1, 0
    _thin(rows, coarse, panels[:trial], codes, tests, hits[:trial])
    for bits in hits[:trial].flat:
        kept += bits != 0
    if kept <= MAX_KEPT_SHARE * hits[:trial].size:
        _thin(rows, coarse, panels[trial:], codes, tests, hits[trial:])
    _thin(rows, fine, panels, codes, tests, hits)
    return hits
