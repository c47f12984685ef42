"""The compact screen: the codes of the compact copy, in the CPU's products of bytes.

It takes a *run* of panels at a time, and keeps a list of *entries*: a panel, a query, a bit for
each row that is left, and the products so far. At a stop, the product of the two rests' lengths
stands in for the features to come. By Cauchy's inequality that is at least what they will add, so
the test of `bounds` drops no row there that it would keep at the end.

A trial on a few entries picks the first stop for the run, so the tighter the limit, the less is
read. What is left goes on to the end of the head by panels, and then through the tail by rows.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, inline_without_refcounts, jit
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.exact_on_numba import prepared
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels
from tensorwire_server.ops.search.cpu.rows_on_numba import as_rows
from tensorwire_server.ops.search.cpu.screens.codes_on_numba import (
    GROUP,
    HEAD,
    LAST_STOP,
    TAIL,
    CompactCorpus,
    QueryCodes,
    RowCodes,
    encode_queries,
    quads_until,
)
from tensorwire_server.ops.search.cpu.screens.on_numpy import reaches
from tensorwire_server.ops.search.cpu.screens.product_on_numba import (
    STEP,
    TERMS,
    hit_pairs,
    query_tests,
    surviving,
    term,
)
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL

# A run has at most so many entries, whose products stay in the second cache, and so many panels,
# all of which are screened with the same limits.
RUN_ENTRIES, RUN_PANELS = 2048, 256
# Fewer queries wait on memory and not on arithmetic, so each takes its own way through the panels.
MIN_GROUPED_QUERIES = 3
# A stop is taken if it leaves at most so many of a trial's entries. Short runs have no trial.
TRIAL_ENTRIES, MAX_TRIAL_LEFT, MIN_TRIED_ENTRIES = 8, 1, 256
# Heads are fetched this many cache lines ahead of their use, and tails this many entries.
QUADS_AHEAD, ENTRIES_AHEAD = 12, 6
ALL_ROWS = (1 << PANEL) - 1

# Each entry as one int64 (see `_entry`), their products, and room for the sums of a group.
Entries: TypeAlias = tuple[Array, Array, Array]


class CompactScreen:
    """For a copy that has the first ``copied`` panels. It lets all rows of the others through."""

    def __init__(
        self, search: Search, shape: int, copy: CompactCorpus, copied: int, queries: Array
    ) -> None:
        self.search, self.shape, self.rows, self.copied = search, shape, copy.rows, copied
        block = prepared(as_rows(queries), len(queries), copy.frame.normalise)[0]
        self.codes = encode_queries(block, search.features, shape, copy.encoding)

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        tests = query_tests(self.shape, reaches(limits, self.search), self.codes[-1])
        hits = _hits(self.rows, self.copied, *tile, self.codes, tests)
        return hit_pairs(hits, tile.numbers, self.search.sizes.listed_pairs)


@jit
def _hits(
    rows: RowCodes, copied: int, panels: Array, eligible: Array, codes: QueryCodes, tests: Array
) -> Array:
    hits, size = np.zeros((panels.size, len(tests)), np.uint16), run_panels(len(tests))
    entries = no_entries(min(size, panels.size) * len(tests))
    for first in range(0, panels.size, size):
        run = slice(first, first + size)
        for i in range(sift(rows, copied, panels[run], eligible[run], codes, tests, entries)):
            line, query, bits = parts_of(entries[0][i])
            hits[first + line, query] = bits
    for line in range(panels.size):
        for query in range(len(tests) if panels[line] >= copied else 0):
            hits[line, query] = eligible[line]
    return hits


@inline_without_refcounts
def run_panels(queries: int) -> int:
    return max(min(RUN_ENTRIES // queries, RUN_PANELS), 1)


@inline
def no_entries(most: int) -> Entries:
    products = np.empty((most + GROUP) * PANEL, np.float32)
    return np.empty(most + GROUP, np.int64), products, np.empty(GROUP * PANEL, np.int32)


@inline_without_refcounts
def _entry(line: int, query: int, bits: Any) -> Any:
    """``line`` is the place of its panel in the run."""
    return line << 40 | query << PANEL | np.int64(bits)


@inline_without_refcounts
def parts_of(entry: int) -> tuple[int, int, Any]:
    return entry >> 40, entry >> PANEL & 0xFFFFFF, entry & ALL_ROWS


@inline_without_refcounts
def _add(sums: Any, codes: Any, quads: Array, at: int) -> Any:
    return simd.small_byte_products(sums, codes, simd.broadcast(quads, at, PANEL))


@inline_without_refcounts
def _scaled(sums: Any, steps: Any, codes: QueryCodes, line: int, until: int, step: int) -> Any:
    """The products of stand-ins, from those of a panel's codes and a line of levels."""
    _, totals, scales, _ = codes
    levels = sums - simd.broadcast(totals, line * (TAIL + 1) + until, PANEL)
    own = simd.broadcast(scales, line * (HEAD + 1) + step, PANEL)
    return simd.convert(levels, scales) * steps * own


@inline_without_refcounts
def _left(
    products: Any, rows: RowCodes, panel: int, stop: int, scales: Array, tests: Array, query: int
) -> Any:
    """A bit for each row that passes the test at a stop."""
    rest = simd.broadcast(scales, query * (HEAD + 1) + stop, PANEL)
    most = simd.fma(term(rows[2], panel, stop, products), rest, products)
    return np.int64(surviving(most, rows[1], panel, tests, query))


@inline_without_refcounts
def _prefetch_terms(rows: RowCodes, panel: int, stop: int) -> None:
    for which in range(TERMS):
        simd.prefetch(rows[1], (panel * TERMS + which) * PANEL)
    simd.prefetch(rows[2], (panel * TERMS + stop) * PANEL)


@inline_without_refcounts
def _multiply_group(
    heads: Array, at: int, ahead: int, depth: int, quads: Array, line: int, out: Array
) -> None:
    """One panel and `GROUP` lines of levels. Meanwhile it fetches the panel at ``ahead``."""
    a = b = c = d = e = f = g = h = simd.zeros(quads, PANEL)
    width = quads.shape[1]
    for quad in range(depth):
        simd.prefetch(heads, ahead + quad * PANEL)
        codes, own = simd.load(heads, at + quad * PANEL, PANEL), line * width + quad
        a, b = _add(a, codes, quads, own), _add(b, codes, quads, own + width)
        c, d = _add(c, codes, quads, own + 2 * width), _add(d, codes, quads, own + 3 * width)
        if GROUP == 8:
            e, f = _add(e, codes, quads, own + 4 * width), _add(f, codes, quads, own + 5 * width)
            g, h = _add(g, codes, quads, own + 6 * width), _add(h, codes, quads, own + 7 * width)
    simd.store(out, 0, simd.join(simd.join(a, b), simd.join(c, d)))
    if GROUP == 8:
        simd.store(out, 4 * PANEL, simd.join(simd.join(e, f), simd.join(g, h)))


@inline_without_refcounts
def _by_groups(
    rows: RowCodes,
    copied: int,
    panels: Array,
    eligible: Array,
    codes: QueryCodes,
    tests: Array,
    stop: int,
    entries: Entries,
) -> int:
    """Takes every query through each panel up to ``stop``. Lists the entries that are left."""
    (heads, terms, _, tails), (quads, _, scales, _), (keys, products, sums) = rows, codes, entries
    # Where a fair share is left, writing every entry costs less than mispredicting which.
    often = np.int64(tails.size > 0 and stop == LAST_STOP)
    count, words, listed = len(tests), heads.shape[1] * PANEL, 0
    lines, depth = count + -count % GROUP, quads_until(stop, heads.shape[1])
    for line in range(panels.size):
        panel, ahead = panels[line], panels[min(line + 1, panels.size - 1)]
        if panel >= copied:
            continue
        _prefetch_terms(rows, ahead, stop)
        steps, wanted = simd.load(terms, (panel * TERMS + STEP) * PANEL, PANEL), eligible[line]
        for first in range(0, count, GROUP):
            start = listed
            for piece in range(first, len(quads), lines):
                _multiply_group(heads, panel * words, ahead * words, depth, quads, piece, sums)
                for i in range(min(GROUP, count - first)):
                    own = simd.load(sums, i * PANEL, PANEL)
                    total = _scaled(own, steps, codes, piece + i, stop, HEAD)
                    if piece != first:
                        total += simd.load(products, (start + i) * PANEL, PANEL)
                    if piece + lines < len(quads):
                        simd.store(products, (start + i) * PANEL, total)
                        continue
                    bits = _left(total, rows, panel, stop, scales, tests, first + i) & wanted
                    if bits | often:
                        keys[np.uint64(listed)] = _entry(line, first + i, bits)
                        simd.store(products, listed * PANEL, total)
                        listed += bits != 0
    return listed


@inline_without_refcounts
def _stream(rows: RowCodes, panels: Array, keys: Array, i: int, last: int, stop: int) -> Any:
    """For an entry: where its panel's head starts, its query, and where the next one's starts.

    Past the last entry, that one is done again.
    """
    (line, query, _), words = parts_of(keys[min(i, last)]), rows[0].shape[1] * PANEL
    ahead = panels[parts_of(keys[min(i + 1, last)])[0]]
    _prefetch_terms(rows, ahead, stop)
    return panels[line] * words, query, ahead * words


@inline_without_refcounts
def _advance(
    sums: Any, heads: Array, quads: Array, stream: Any, piece: int, quad: int, depth: int
) -> Any:
    (at, query, ahead), coming = stream, quad + min(QUADS_AHEAD, depth)
    simd.prefetch(heads, (at if coming < depth else ahead - depth * PANEL) + coming * PANEL)
    codes = simd.load(heads, at + quad * PANEL, PANEL)
    return _add(sums, codes, quads, (piece + query) * quads.shape[1] + quad)


@jit
def _thin(
    rows: RowCodes,
    panels: Array,
    codes: QueryCodes,
    tests: Array,
    stop: int,
    entries: Entries,
    listed: int,
) -> int:
    """Takes the listed entries up to ``stop``, and keeps those that are left.

    The list's four quarters advance together, since memory gives a core half as much again in four
    streams.
    """
    (heads, terms, _, _), (quads, _, scales, _), (keys, products, sums) = rows, codes, entries
    lines, depth = len(tests) + -len(tests) % GROUP, quads_until(stop, heads.shape[1])
    last, quarter = listed - 1, (listed + 3) // 4
    for first in range(quarter):
        p = _stream(rows, panels, keys, first, last, stop)
        q = _stream(rows, panels, keys, first + quarter, last, stop)
        r = _stream(rows, panels, keys, first + 2 * quarter, last, stop)
        s = _stream(rows, panels, keys, first + 3 * quarter, last, stop)
        for piece in range(0, len(quads), lines):
            a = b = c = d = simd.zeros(quads, PANEL)
            for quad in range(depth):
                a = _advance(a, heads, quads, p, piece, quad, depth)
                b = _advance(b, heads, quads, q, piece, quad, depth)
                c = _advance(c, heads, quads, r, piece, quad, depth)
                d = _advance(d, heads, quads, s, piece, quad, depth)
            simd.store(sums, 0, simd.join(simd.join(a, b), simd.join(c, d)))
            for which in range((last - first) // quarter + 1):
                i, own = first + which * quarter, simd.load(sums, which * PANEL, PANEL)
                line, query, bits = parts_of(keys[i])
                steps = simd.load(terms, (panels[line] * TERMS + STEP) * PANEL, PANEL)
                total = _scaled(own, steps, codes, piece + query, stop, HEAD)
                if piece:
                    total += simd.load(products, i * PANEL, PANEL)
                simd.store(products, i * PANEL, total)
                if piece + lines == len(quads):
                    bits &= _left(total, rows, panels[line], stop, scales, tests, query)
                    keys[i] = _entry(line, query, bits)
    kept = 0
    for i in range(listed):
        keys[kept] = keys[i]
        simd.store(products, kept * PANEL, simd.load(products, i * PANEL, PANEL))
        kept += keys[i] & ALL_ROWS != 0
    return kept


@inline_without_refcounts
def _prefetch_tails(rows: RowCodes, panels: Array, entry: int) -> None:
    (line, _, bits), tails = parts_of(entry), rows[3]
    simd.prefetch(rows[2], (panels[line] * TERMS + TAIL) * PANEL)
    while bits:
        at = (panels[line] * PANEL + trailing_zeros(bits)) * tails.shape[2]
        for quad in range(0, tails.shape[2], PANEL):
            simd.prefetch(tails, at + quad)
        bits &= bits - 1


@inline_without_refcounts
def _through_tails(
    rows: RowCodes, panels: Array, codes: QueryCodes, tests: Array, entries: Entries, listed: int
) -> int:
    """Adds the tails to the products of the rows that are left, and tests them once more."""
    (heads, terms, rests, tails), quads, (keys, products, _) = rows, codes[0], entries
    depth, kept = tails.shape[2], 0
    for i in range(min(ENTRIES_AHEAD, listed)):
        _prefetch_tails(rows, panels, keys[i])
    for i in range(listed):
        if i + ENTRIES_AHEAD < listed:
            _prefetch_tails(rows, panels, keys[i + ENTRIES_AHEAD])
        line, query, bits = parts_of(keys[i])
        panel, own = panels[line], query * quads.shape[1] + heads.shape[1]
        sums, waiting = simd.zeros(quads, PANEL), bits
        while waiting:
            lane, row = trailing_zeros(waiting), simd.zeros(quads, PANEL)
            waiting &= waiting - 1
            for quad in range(0, depth, PANEL):
                tail = simd.load(tails, (panel * PANEL + lane) * depth + quad, PANEL)
                row = simd.small_byte_products(row, tail, simd.load(quads, own + quad, PANEL))
            sums = simd.select(simd.iota(sums) == np.int32(lane), simd.sum_lanes(row), sums)
        steps = simd.load(rests, (panel * TERMS + TAIL) * PANEL, PANEL)
        total = simd.load(products, i * PANEL, PANEL)
        total += _scaled(sums, steps, codes, query, TAIL, TAIL)
        bits &= np.int64(surviving(total, terms, panel, tests, query))
        keys[kept] = _entry(line, query, bits)
        simd.store(products, kept * PANEL, total)
        kept += bits != 0
    return kept


@inline_without_refcounts
def _list(copied: int, panels: Array, eligible: Array, count: int, step: int, keys: Array) -> int:
    """Lists one in ``step`` of the run's entries, with all their eligible rows."""
    listed, line, query = 0, 0, 0
    while line < panels.size:
        keys[listed] = _entry(line, query, eligible[line])
        listed += panels[line] < copied
        query += step
        while query >= count:
            line, query = line + 1, query - count
    return listed


@jit
def sift(
    rows: RowCodes,
    copied: int,
    panels: Array,
    eligible: Array,
    codes: QueryCodes,
    tests: Array,
    entries: Entries,
) -> int:
    """Lists the entries that survive among a run's copied panels, with their whole products."""
    count, size = len(tests), panels.size * len(tests)
    # Unlike a constant, this compiles `_thin` only once.
    stop: Any = np.int64(LAST_STOP)
    last = stop
    while size >= MIN_TRIED_ENTRIES and stop:
        listed = _list(copied, panels, eligible, count, size // TRIAL_ENTRIES + 1, entries[0])
        if _thin(rows, panels, codes, tests, stop - 1, entries, listed) > MAX_TRIAL_LEFT:
            break
        stop -= 1
    if count < MIN_GROUPED_QUERIES:
        listed = _list(copied, panels, eligible, count, 1, entries[0])
        listed = _thin(rows, panels, codes, tests, stop, entries, listed)
    else:
        listed = _by_groups(rows, copied, panels, eligible, codes, tests, stop, entries)
    if stop < last:
        listed = _thin(rows, panels, codes, tests, last, entries, listed)
    return _through_tails(rows, panels, codes, tests, entries, listed) if rows[3].size else listed
