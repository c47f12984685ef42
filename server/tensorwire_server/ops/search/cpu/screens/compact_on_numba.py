"""The compact screen: a stored corpus's points as int8, a quarter of the bytes of float32.

A row's stand-in is its own step times integers up to 127, and a query's the same with 16 bits.
Integer products are exact, so γ is 0 in the test of `bounds`, and the residuals are measured.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.attachments import Source, mapped
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.search.bounds import FLOOR, Frame, QueryPoints
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels
from tensorwire_server.ops.search.cpu.rows_on_numba import WIDTH
from tensorwire_server.ops.search.cpu.screens.on_numpy import reaches
from tensorwire_server.ops.search.cpu.screens.product_on_numba import (
    STEP,
    TERMS,
    hit_pairs,
    points_of,
    query_tests,
    set_terms,
    surviving,
    term,
)
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL, compact_bytes

ROW_LEVELS = 127
QUERY_LEVELS = 32767
# With a query's integers summing to this in size, plus a half each from rounding, a product with
# a row's stays under 2³¹.
QUERY_TOTAL = 1 << 24
# A thread encodes this many values at a time, which takes about a megabyte.
ENCODING_VALUES = 1 << 17


@dataclass
class CompactCorpus:
    """``codes[panel, pair, lane]`` is two neighbouring features of one row, as the bytes of an
    int16. So one multiply-add takes a pair of features for 8 rows, and no sum crosses lanes."""

    frame: Frame
    codes: Array
    terms: Array

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        listed = range(part.shape[0])[rows] if isinstance(rows, slice) else rows

        def encode(step: slice) -> None:
            some = listed[step]
            strip = np.arange(some.start, some.stop) if isinstance(some, range) else some
            values = part.read(slice(some.start, some.stop) if isinstance(some, range) else some)
            _encode(
                *points_of(values, np.arange(len(strip)), self.frame), strip, self.codes, self.terms
            )

        ctx.parallel(len(listed), ENCODING_VALUES // (part.shape[1] + 8) + 1, encode)


@dataclass(frozen=True)
class Compact:
    """The recipe of a `CompactCorpus`. Cosine has its own, and the other metrics share one."""

    normalise: bool

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return compact_bytes(capacity, spec.shape[1])

    def allocate(self, ctx: Context, part: Source, capacity: int) -> CompactCorpus:
        panels, pairs = -(-capacity // PANEL), (part.shape[1] + 1) // 2
        codes = mapped(Spec((panels, pairs, PANEL), np.dtype(np.int16)))
        terms = mapped(Spec((panels, TERMS, PANEL), np.dtype(np.float32)))
        return CompactCorpus(Frame.sampled(part, self.normalise), codes, terms)


@jit
def _encode(points: Array, squares: Array, rows: Array, codes: Array, terms: Array) -> None:
    features = points.shape[1]
    for i in range(rows.size):
        peak = simd.zeros(points, WIDTH)
        for j in range(0, features, WIDTH):
            values = simd.load_first(points, i * features + j, features - j, WIDTH)
            peak = simd.maximum(abs(values), peak)
        step = np.float32(max(simd.max_lanes(peak) / ROW_LEVELS, FLOOR))
        panel, lane = rows[i] // PANEL, rows[i] % PANEL
        length = residual = simd.zeros(squares, WIDTH)
        for j in range(0, features, WIDTH):
            values = simd.load_first(points, i * features + j, features - j, WIDTH)
            levels = simd.rint(values / step)
            stand_in = simd.convert(levels, squares) * step
            miss = simd.convert(values, squares) - stand_in
            length, residual = simd.fma(stand_in, stand_in, length), simd.fma(miss, miss, residual)
            pairs = simd.bitcast(simd.convert(simd.convert(levels, np.int32), np.int8), codes)
            for pair in range(min(WIDTH, features - j + 1) // 2):
                codes[panel, j // 2 + pair, lane] = simd.lane(pairs, pair)
        terms[panel, STEP, lane] = step
        set_terms(
            terms, rows[i], squares[i], simd.sum_lanes(length), np.sqrt(simd.sum_lanes(residual))
        )


class CompactScreen:
    def __init__(self, search: Search, shape: int, corpus: CompactCorpus, queries: Array) -> None:
        self.search, self.shape, self.corpus = search, shape, corpus
        asking = QueryPoints.of(queries, corpus.frame, search.metric)
        magnitudes = np.abs(asking.points)
        steps = np.maximum(
            magnitudes.max(axis=1) / QUERY_LEVELS, magnitudes.sum(axis=1) / QUERY_TOTAL
        )
        self.steps = np.maximum(steps, FLOOR).astype(np.float32)
        levels = np.rint(asking.points / self.steps[:, None])
        self.table = asking.table(levels * self.steps[:, None], 0.0)
        codes = np.zeros((len(queries), 2 * corpus.codes.shape[1]), np.int16)
        codes[:, : search.features] = levels
        self.pairs = codes.view(np.int32)

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        tests = query_tests(self.shape, reaches(limits, self.search), self.table)
        hits = _scan(self.corpus.codes, self.corpus.terms, *tile, self.pairs, self.steps, tests)
        return hit_pairs(hits, tile.numbers, self.search.sizes.listed_pairs)


@inline
def _times(codes: Array, panel: int, pairs: Array, query: int, j: int) -> Any:
    """Pair ``j`` of a panel's rows times that of a query."""
    depth = pairs.shape[1]
    rows = simd.bitcast(simd.load(codes, (panel * depth + j) * PANEL, PANEL), np.int8)
    pair = simd.bitcast(simd.broadcast(pairs, query * depth + j, PANEL), np.int16)
    return simd.pair_products(simd.convert(rows, np.int16), pair)


@inline
def _four_sums(codes: Array, panels: Any, pairs: Array, queries: Any, ahead: int, pace: int) -> Any:
    """Four panels times four queries, one to one. Where the four are the same, so are the loads.

    With AVX2 the sums take 8 registers, and leave the rest for operands.
    """
    a = b = c = d = simd.zeros(pairs, PANEL)
    for j in range(pairs.shape[1]):
        simd.prefetch(codes, ahead + j * pace)
        a += _times(codes, panels[0], pairs, queries[0], j)
        b += _times(codes, panels[1], pairs, queries[1], j)
        c += _times(codes, panels[2], pairs, queries[2], j)
        d += _times(codes, panels[3], pairs, queries[3], j)
    return a, b, c, d


@inline
def _verdict(sums: Any, terms: Array, panel: int, steps: Array, tests: Array, query: int) -> Any:
    products = simd.convert(sums, steps) * term(terms, panel, STEP)
    return surviving(products * simd.broadcast(steps, query, PANEL), terms, panel, tests, query)


@jit
def _scan(
    codes: Array,
    terms: Array,
    panels: Array,
    eligible: Array,
    pairs: Array,
    steps: Array,
    tests: Array,
) -> Array:
    """The hits of a tile, whose four quarters advance together.

    Queries go four at a time over one panel, and any that are left go singly over a panel from each
    quarter. A lone query waits on memory, which gives a core half as much again in four streams.
    """
    count, depth = pairs.shape
    quartets, last = count // 4, panels.size - 1
    quarter = last // 4 + 1
    hits = np.empty((panels.size, count), np.uint16)
    # The quartets of queries fetch the next panel between them, while they compute.
    pace = -(-PANEL // max(quartets, 1))
    for first in range(quarter):
        for line in range(first, panels.size, quarter):
            panel = panels[line]
            following = panels[line + quarter if line + quarter <= last else min(first + 1, last)]
            for which in range(TERMS):
                simd.prefetch(terms, (following * TERMS + which) * PANEL)
            for quartet in range(quartets):
                q = 4 * quartet
                ahead = depth * (following * PANEL + min(quartet * pace, PANEL - pace))
                same = panel, panel, panel, panel
                sums = _four_sums(codes, same, pairs, (q, q + 1, q + 2, q + 3), ahead, pace)
                for i, total in enumerate(sums):
                    bits = _verdict(total, terms, panel, steps, tests, q + i)
                    hits[line, q + i] = bits & eligible[line]
        second, third = min(first + quarter, last), min(first + 2 * quarter, last)
        four = first, second, third, min(first + 3 * quarter, last)
        apart = panels[first], panels[second], panels[third], panels[four[3]]
        for q in range(4 * quartets, count):
            sums = _four_sums(codes, apart, pairs, (q, q, q, q), 0, 0)
            for i, total in enumerate(sums):
                bits = _verdict(total, terms, apart[i], steps, tests, q)
                hits[four[i], q] = bits & eligible[four[i]]
    return hits
