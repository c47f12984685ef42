"""The compact copy of a stored corpus, and the queries that meet it: points as 8-bit codes.

A stand-in is a step of its own times integers, its *levels*. Integer products are exact, so γ is 0
in the test of `bounds`, and the residuals are measured.

A row's code is its level plus 128, since the CPU multiplies unsigned bytes by signed ones. The high
and the low four bits of the codes lie in two *planes*. The high plane alone gives a coarser
stand-in, which has the middle of the 16 levels that the low bits could choose among.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import borrowing, jit
from tensorwire_server.core.attachments import Growing, Source, lengthened, mapped
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.search.bounds import FLOOR, Frame, QueryPoints, product_error
from tensorwire_server.ops.search.cpu.rows_on_numba import WIDTH
from tensorwire_server.ops.search.cpu.screens.product_on_numba import (
    STEP,
    TERMS,
    points_of,
    set_terms,
    term,
)
from tensorwire_server.ops.search.sizes import PANEL, compact_bytes

ROW_LEVELS = 127
# Either way, the sum for `MAX_FEATURES` fits in 32 bits.
QUERY_LEVELS = simd.SMALL_BYTE
# What a code exceeds its level by, and the low bits that the coarse stand-in assumes.
ZERO, MIDDLE = 128, 8
# The low four bits of each byte of a word.
NIBBLES = 0x0F0F0F0F
# Queries are multiplied this many at a time, and padded to a multiple of it.
QUARTET = 4
# A thread encodes this many values at a time, which takes about a megabyte.
ENCODING_VALUES = 1 << 17


class Plane(NamedTuple):
    """Four bits of each code, and the terms of the stand-ins that are known once they are read.

    ``words[panel, octet, lane]`` has 8 features of one row: the first four in the low halves of
    its bytes, the others in the high halves. So no sum crosses lanes.
    """

    words: Array
    terms: Array


@dataclass
class CompactCorpus(Growing):
    frame: Frame
    high: Plane
    low: Plane

    def grow(self, ctx: Context, part: Source, capacity: int) -> bool:
        """A reader may take the old arrays, the new ones or some of each: all have its rows."""
        if not self.frame.suits(part):
            return False
        arrays = [lengthened(ctx, each, -(-capacity // PANEL)) for each in (*self.high, *self.low)]
        if any(each is None for each in arrays):
            return False
        self.high, self.low = Plane._make(arrays[:2]), Plane._make(arrays[2:])
        return True

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        listed = range(part.shape[0])[rows] if isinstance(rows, slice) else rows

        def encode(step: slice) -> None:
            some = listed[step]
            strip = np.arange(some.start, some.stop) if isinstance(some, range) else some
            values = part.read(slice(some.start, some.stop) if isinstance(some, range) else some)
            points, squares = points_of(values, np.arange(len(strip)), self.frame)
            _encode(points, squares, strip, *self.high, *self.low)

        ctx.parallel(len(listed), ENCODING_VALUES // (part.shape[1] + 8) + 1, encode)


@dataclass(frozen=True)
class Compact:
    """The recipe of a `CompactCorpus`. Cosine has its own, and the other metrics share one."""

    normalise: bool

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return compact_bytes(capacity, spec.shape[1])

    def allocate(self, ctx: Context, part: Source, capacity: int) -> CompactCorpus:
        panels, octets = -(-capacity // PANEL), -(-part.shape[1] // 8)
        words = Spec((panels, octets, PANEL), np.dtype(np.int32))
        terms = Spec((panels, TERMS, PANEL), np.dtype(np.float32))
        high, low = (Plane(mapped(words), mapped(terms)) for _ in range(2))
        return CompactCorpus(Frame.sampled(part, self.normalise), high, low)


@borrowing
def _measured(levels: Any, step: float, values: Any, sums: Any) -> Any:
    """Adds to the squared length of a stand-in, and to that of its residual, in float64."""
    stand_in = simd.convert(levels, np.float64) * step
    miss = simd.convert(values, np.float64) - stand_in
    return simd.fma(stand_in, stand_in, sums[0]), simd.fma(miss, miss, sums[1])


@borrowing
def _record(terms: Array, row: int, square: float, step: float, sums: Any) -> None:
    terms[row // PANEL, STEP, row % PANEL] = step
    set_terms(terms, row, square, simd.sum_lanes(sums[0]), np.sqrt(simd.sum_lanes(sums[1])))


@borrowing
def _scatter(words: Array, at: int, pair: Any, both: bool) -> None:
    """Writes a row's words for one octet, or for it and the next."""
    simd.store(words, at, simd.part(pair, 0, 1))
    if both:
        simd.store(words, at + PANEL, simd.part(pair, 1, 1))


@jit
def _encode(
    points: Array,
    squares: Array,
    rows: Array,
    high: Array,
    coarse_terms: Array,
    low: Array,
    fine_terms: Array,
) -> None:
    features = points.shape[1]
    for i in range(rows.size):
        peak = simd.zeros(points, WIDTH)
        for j in range(0, features, WIDTH):
            values = simd.load_first(points, i * features + j, features - j, WIDTH)
            peak = simd.maximum(abs(values), peak)
        step: Any = np.float32(max(simd.max_lanes(peak) / ROW_LEVELS, FLOOR))
        panel, lane = rows[i] // PANEL, rows[i] % PANEL
        for octet in range(lane, high.shape[1], PANEL):  # A panel's rows fetch the next panel.
            simd.prefetch(high, ((panel + 1) * high.shape[1] + octet) * PANEL)
            simd.prefetch(low, ((panel + 1) * high.shape[1] + octet) * PANEL)
        fine = coarse = simd.zeros(squares, WIDTH), simd.zeros(squares, WIDTH)
        per_step = np.float32(1 / step)
        for j in range(0, features, WIDTH):
            values = simd.load_first(points, i * features + j, features - j, WIDTH)
            levels = simd.convert(simd.rint(values * per_step), np.int32)
            middles = simd.select(simd.iota(levels) < features - j, (levels & -16) + MIDDLE, 0)
            fine = _measured(levels, step, values, fine)
            coarse = _measured(middles, step, values, coarse)
            quads = simd.bitcast(simd.convert(levels + ZERO, np.uint8), high)
            first, second = simd.shuffle(quads, quads, (0, 2)), simd.shuffle(quads, quads, (1, 3))
            at, both = (panel * high.shape[1] + j // 8) * PANEL + lane, j + 8 < features
            _scatter(high, at, first >> 4 & NIBBLES | second & ~NIBBLES, both)
            _scatter(low, at, first & NIBBLES | second << 4 & ~NIBBLES, both)
        _record(coarse_terms, rows[i], squares[i], step, coarse)
        _record(fine_terms, rows[i], squares[i], step, fine)


class QueryCodes(NamedTuple):
    """The stand-ins of a block of queries."""

    # Four signed levels to a word, with zeros up to whole octets and quartets.
    quads: Array
    # The sum of each query's levels, which takes `ZERO` out of its products.
    totals: Array
    steps: Array


def encoded(
    queries: Array, frame: Frame, metric: Metric, pieces: int = 1
) -> tuple[QueryCodes, Array]:
    """Also gives their table for `query_tests`.

    With two ``pieces``, a stand-in is the sum of two lines of codes, the second for what the first
    missed. Their lengths add up to less than 6 times the sum's, and each product is rounded 4 times
    on its way into the sum, so γ is that of 24 roundings.
    """
    asking = QueryPoints.of(queries, frame, metric)
    levels, totals, steps, stand_ins = _encode_queries(asking.points, pieces)
    error = 0.0 if pieces == 1 else product_error(24)
    return QueryCodes(levels.view(np.int32), totals, steps), asking.table(stand_ins, error)


@jit
def _encode_queries(points: Array, pieces: int) -> tuple[Array, Array, Array, Array]:
    count, features = len(points) * pieces, points.shape[1]
    levels = np.zeros((count + -count % QUARTET, features + -features % 8), np.int8)
    totals, steps = np.zeros(len(levels), np.int32), np.empty(count, np.float32)
    stand_ins = np.zeros_like(points)
    for i in range(count):
        point, stand_in = points[i // pieces], stand_ins[i // pieces]
        peak, total = FLOOR * QUERY_LEVELS, 0
        for j in range(features):
            peak = max(peak, abs(point[j] - stand_in[j]))
        step = steps[i] = np.float32(peak / QUERY_LEVELS)
        for j in range(features):
            level = np.rint((point[j] - stand_in[j]) / step)
            levels[i, j] = level
            stand_in[j] += level * step
            total += int(level)
        totals[i] = total
    return levels, totals, steps, stand_ins


@borrowing
def joined(high: Any, low: Any) -> tuple[Any, Any]:
    """From an octet's words in both planes, the codes of its first four features and its last."""
    return high << 4 & ~NIBBLES | low & NIBBLES, high & ~NIBBLES | low >> 4 & NIBBLES


@borrowing
def scaled(sums: Any, terms: Array, panel: int, steps: Array, query: int) -> Any:
    """The products of stand-ins, from those of their levels."""
    products = simd.convert(sums, steps) * term(terms, panel, STEP, sums)
    return products * simd.broadcast(steps, query, simd.lanes(sums))
