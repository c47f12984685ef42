"""The compact copy of a corpus, and the queries that meet it: points as 8-bit codes.

A stand-in is a step of its own times integers, its *levels*. Integer products are exact, and the
residuals are measured. A row's code is its level plus 128, since the CPU multiplies unsigned bytes
by signed ones. Four codes make a *quad*, which is one int32.

Where the corpus has `Axes`, points are rotated first, and the head and the tail each have a step.
Otherwise the head is the whole point. A product may end at one of three *stops*: after a quarter of
the head, a half, or all of it. Each stand-in keeps the length of its *rest* beyond each stop.
"""

import math
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, inline_without_refcounts, jit
from tensorwire_server.core.attachments import Growing, Source, lengthened, mapped
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.axes import BLOCK_AXES, Axes, is_large_enough, may_have_head
from tensorwire_server.ops.search.bounds import FLOOR, HALF_SPACE, WILD, Frame
from tensorwire_server.ops.search.cpu.exact_on_numpy import LEAST_SAFE_SQUARE, WIDTH
from tensorwire_server.ops.search.cpu.rows_on_numba import padded, products
from tensorwire_server.ops.search.cpu.screens.product_on_numba import (
    STEP,
    TERMS,
    points_of,
    set_terms,
)
from tensorwire_server.ops.search.sizes import PANEL

ROW_LEVELS = 127
# Either way, the sum for `MAX_FEATURES` fits in 32 bits.
QUERY_LEVELS = simd.SMALL_BYTE
# What a code exceeds its level by, and the bits that this flips in a quad.
ZERO, _SIGNS = 128, np.int32(-0x7F7F7F80)
# The places in a row's ``rests``: one for each stop, and then the tail's step. A query's line of
# ``scales`` has those and the head's step, and its ``totals`` have the tail's in the same place.
LAST_STOP, TAIL, HEAD = 2, 3, 4
# Queries are multiplied this many at a time, and padded to a multiple of it. That gives the
# multipliers 8 registers of sums, which they need to stay busy.
GROUP = 8 if simd.HAS_BYTE_PRODUCTS and simd.REGISTER_BYTES == 64 else 4
# The more features, the closer distances crowd together. From here on, the scores that a query's
# second 8 bits save outweigh its second product.
SPLIT_FEATURES = 2048
# With two pieces, their lengths add up to less than 6 times the stand-in's, and each product is
# rounded 4 times on its way into the sum. A head, a tail and a rest take fewer.
_PRODUCT_ERROR = bounds.product_error(24)
# A thread encodes this many values at a time, which takes about a megabyte.
ENCODING_VALUES = 1 << 17
# A copy without axes is looked at again once the corpus has grown so many times.
REVIEWING_GROWTH = 4
_LINE_BYTES = 4 * PANEL
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_NO_AXES = np.empty((0, 0, BLOCK_AXES), np.float32)

# ``head[panel, quad, lane]``, so that no sum crosses lanes; ``terms`` and ``rests``, both as
# ``[panel, which, lane]``; and ``tail[panel, lane, quad]``, since few rows get that far.
RowCodes: TypeAlias = tuple[Array, Array, Array, Array]
# For each piece of each query, a line of ``quads`` of signed levels; its ``totals``, which are
# what `ZERO` adds to a product up to each stop; and its ``scales``. Then the `query_tests` table.
# The second pieces, if any, follow all the first.
QueryCodes: TypeAlias = tuple[Array, Array, Array, Array]
# What makes codes of a query: the frame's padded centre, its unit and whether it normalises; the
# blocks of the axes, or none, and their error; the head's features; the pieces.
Encoding: TypeAlias = tuple[Array, float, bool, Array, float, int, int]

_scales = inline(bounds.scales)


@dataclass
class CompactCorpus(Growing):
    frame: Frame
    axes: Axes | None
    encoding: Encoding
    rows: RowCodes
    # How many the corpus had when it was sampled.
    sampled_rows: int

    @classmethod
    def unfilled(cls, part: Source, capacity: int, frame: Frame, axes: Axes | None) -> Self:
        features = part.shape[1]
        head = features if axes is None else axes.head
        centre = np.zeros(features + -features % WIDTH)
        centre[:features] = frame.centre
        blocks, error = (axes.blocks, axes.error) if axes else (_NO_AXES, 0.0)
        pieces = 1 if features < SPLIT_FEATURES else 2
        encoding = centre, frame.unit, frame.normalise, blocks, error, head, pieces
        rows: Any = tuple(map(mapped, _specs(capacity, features, head)))
        return cls(frame, axes, encoding, rows, part.shape[0])

    def grow(self, ctx: Context, part: Source, capacity: int) -> bool:
        """A reader may take the old arrays or the new ones: both have its rows."""
        if not (self.frame.suits(part) and self._axes_suit(part)):
            return False
        rows: Any = tuple(lengthened(ctx, each, -(-capacity // PANEL)) for each in self.rows)
        if any(each is None for each in rows):
            return False
        self.rows = rows
        return True

    def _axes_suit(self, part: Source) -> bool:
        if self.axes is not None:
            return self.axes.suit(part, self.frame)
        (rows, features), then = part.shape, self.sampled_rows
        recent = is_large_enough(then, features) and rows < REVIEWING_GROWTH * then
        return recent or not may_have_head(part, self.frame)

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        listed = range(part.shape[0])[rows] if isinstance(rows, slice) else rows

        def encode(step: slice) -> None:
            some = listed[step]
            strip = np.arange(some.start, some.stop) if isinstance(some, range) else some
            values = part.read(slice(some.start, some.stop) if isinstance(some, range) else some)
            points, squares = points_of(values, np.arange(len(strip)), self.frame)
            _encode_rows(points, squares, strip, self.encoding, self.rows)

        ctx.parallel(len(listed), ENCODING_VALUES // (part.shape[1] + 8) + 1, encode)


@dataclass(frozen=True, eq=False)
class Compact:
    """The recipe of a `CompactCorpus`. There are only the two in `RECIPES`."""

    normalise: bool

    def nbytes(self, spec: Spec, capacity: int) -> int:
        """With the centre twice, and room for axes if it may get them."""
        features = spec.shape[1]
        rotated = is_large_enough(spec.shape[0], features)
        codes = sum(each.nbytes for each in _specs(capacity, features, 0 if rotated else features))
        return codes + 4 * (features + -features % WIDTH) * (4 + rotated * features)

    def allocate(self, ctx: Context, part: Source, capacity: int) -> CompactCorpus:
        frame = Frame.sampled(part, self.normalise)
        return CompactCorpus.unfilled(part, capacity, frame, Axes.sampled(ctx, part, frame))


# By whether it normalises. Cosine has its own copy, and the other metrics share one.
RECIPES = Compact(normalise=False), Compact(normalise=True)


def _specs(rows: int, features: int, head: int) -> list[Spec]:
    panels, tail_lines = -(-rows // PANEL), -((head - features) // _LINE_BYTES)
    terms = Spec((panels, TERMS, PANEL), _FLOAT32)
    heads = Spec((panels, -(-head // 4), PANEL), _INT32)
    return [heads, terms, terms, Spec((panels, PANEL, tail_lines * PANEL), _INT32)]


# What the kernels are given where there is no copy.
NO_ROW_CODES: Any = tuple(np.empty(spec.shape, spec.dtype) for spec in _specs(0, 0, 0))
NO_ENCODING: Encoding = np.empty(0), 1.0, False, _NO_AXES, 0.0, 0, 0


@inline_without_refcounts
def quads_until(stop: int, head_quads: int) -> int:
    return head_quads >> LAST_STOP - stop


@jit
def _rotated(points: Array, axes: Array) -> Array:
    """Four points at a time meet a block of axes, which stays in the first cache for them all."""
    count, features = points.shape
    out = np.empty_like(points)
    for block in range(len(axes)):
        for first in range(0, count, 4):
            at0, at1 = first * features, min(first + 1, count - 1) * features
            at2, at3 = min(first + 2, count - 1) * features, min(first + 3, count - 1) * features
            a = b = c = d = simd.zeros(points, BLOCK_AXES)
            for j in range(features):
                weights = simd.load(axes, (block * features + j) * BLOCK_AXES, BLOCK_AXES)
                a = simd.fma(weights, simd.broadcast(points, at0 + j, BLOCK_AXES), a)
                b = simd.fma(weights, simd.broadcast(points, at1 + j, BLOCK_AXES), b)
                c = simd.fma(weights, simd.broadcast(points, at2 + j, BLOCK_AXES), c)
                d = simd.fma(weights, simd.broadcast(points, at3 + j, BLOCK_AXES), d)
            for at, sums in ((at0, a), (at1, b), (at2, c), (at3, d)):
                simd.store_first(out, at + block * BLOCK_AXES, features - block * BLOCK_AXES, sums)
    return out


@inline_without_refcounts
def _take(points: Array, number: int, miss: Array, stand_in: Array) -> None:
    """Starts on a point, with a stand-in of 0 that misses all of it."""
    features = points.shape[1]
    for j in range(0, features, WIDTH):
        values = simd.load_first(points, number * features + j, features - j, WIDTH)
        simd.store(miss, j, simd.convert(values, miss))
        simd.store(stand_in, j, simd.zeros(miss, WIDTH))


@inline_without_refcounts
def _quantise(miss: Array, stand_in: Array, start: int, stop: int, most: int, levels: Array) -> Any:
    """Moves what it can of some features from ``miss`` to ``stand_in``. Gives the step."""
    peak = simd.zeros(miss, WIDTH)
    for j in range(start, stop, WIDTH):
        peak = simd.maximum(abs(simd.load(miss, j, WIDTH)), peak)
    step = np.float64(np.float32(max(simd.max_lanes(peak) / most, FLOOR)))
    per_step = 1 / step
    for j in range(start, stop, WIDTH):
        values = simd.load(miss, j, WIDTH)
        level = simd.rint(values * per_step)
        simd.store(levels, j, simd.convert(simd.convert(level, np.int32), levels))
        simd.store(miss, j, values - level * step)
        simd.store(stand_in, j, simd.load(stand_in, j, WIDTH) + level * step)
    return step


@inline_without_refcounts
def _squares(values: Array, start: int, stop: int) -> Any:
    total, whole = simd.zeros(values, WIDTH), stop - (stop - start) % WIDTH
    for j in range(start, whole, WIDTH):
        some = simd.load(values, j, WIDTH)
        total = simd.fma(some, some, total)
    if whole < stop:
        some = simd.load_first(values, whole, stop - whole, WIDTH)
        total = simd.fma(some, some, total)
    return simd.sum_lanes(total)


@inline_without_refcounts
def _measure(stand_in: Array, head: int, rests: Array) -> Any:
    """Fills ``rests``, and gives the stand-in's squared length."""
    end, square = stand_in.size, 0.0
    for stop in range(LAST_STOP, -1, -1):
        start = 4 * quads_until(stop, (head + 3) // 4)
        square += _squares(stand_in, start, end)
        rests[stop], end = math.sqrt(square), start
    return square + _squares(stand_in, 0, end)


@jit
def _encode_rows(
    points: Array, squares: Array, numbers: Array, encoding: Encoding, rows: RowCodes
) -> None:
    (_, _, _, axes, error, head, _), (heads, terms, rests, tails) = encoding, rows
    features, depth = points.shape[1], heads.shape[1]
    points = _rotated(points, axes) if axes.size else points
    miss, stand_in, own = np.empty(padded(features)), np.empty(padded(features)), np.empty(TERMS)
    quads = np.zeros(miss.size // 4 + PANEL, np.int32)
    levels = quads.view(np.int8)
    for i in range(numbers.size):
        panel, lane = numbers[i] // PANEL, numbers[i] % PANEL
        for quad in range(lane, depth, PANEL):  # A panel's rows fetch the next panel.
            simd.prefetch(heads, ((panel + 1) * depth + quad) * PANEL)
        _take(points, i, miss, stand_in)
        terms[panel, STEP, lane] = _quantise(miss, stand_in, 0, head, ROW_LEVELS, levels)
        own[TAIL] = _quantise(miss, stand_in, head, features, ROW_LEVELS, levels)
        residual = math.sqrt(_squares(miss, 0, miss.size)) + error * math.sqrt(squares[i])
        set_terms(terms, numbers[i], squares[i], _measure(stand_in, head, own), residual)
        for which in range(TERMS):
            rests[panel, which, lane] = own[which]
        for quad in range(depth):
            heads[panel, np.uint64(quad), lane] = quads[np.uint64(quad)] ^ _SIGNS
        for quad in range(0, tails.shape[2], PANEL):
            codes = simd.load(quads, depth + quad, PANEL) ^ _SIGNS
            simd.store(tails, numbers[i] * tails.shape[2] + quad, codes)


@inline
def _query_points(block: Array, features: int, shape: int, encoding: Encoding, table: Array) -> Any:
    """`QueryPoints.of`, in float32. ``table`` gets the gains, the offsets, and in the residuals'
    line how far the points may be off, which is NaN for wild ones."""
    centre, unit, normalise, _, error, _, _ = encoding
    points, flat = np.zeros((len(block), features), np.float32), shape == HALF_SPACE
    centre_length = 0.0
    for j in range(features if flat else 0):
        centre_length += abs(centre[j])
    for query in range(len(block)):
        at, point = query * centre.size, block[query]
        square = simd.sum_lanes(products(block, at, point))
        length = math.sqrt(square)
        scale = 1 / length if (normalise or flat) and square != 0 else 1.0
        along = simd.sum_lanes(products(block, at, centre)) * scale if flat else 0.0
        gain, offset, tame = _scales(shape, normalise, features, unit, length, along, centre_length)
        total = simd.zeros(block, WIDTH)
        for j in range(0, features, WIDTH):
            values = simd.load(point, j, WIDTH) * scale
            if not flat:
                values = (values - simd.load(centre, j, WIDTH)) * unit
            total = simd.fma(values, values, total)
            simd.store_first(
                points, query * features + j, features - j, simd.convert(values, points)
            )
        size = math.sqrt(simd.sum_lanes(total))
        table[0, query], table[1, query] = gain, offset
        table[3, query] = size * (bounds.FLOAT32_RESIDUAL + error)
        in_range = not flat or LEAST_SAFE_SQUARE < square < 1 / LEAST_SAFE_SQUARE
        if not (tame and in_range and size < WILD):
            table[3, query] = math.nan
            for j in range(features):
                points[query, j] = 0
    return points


@inline_without_refcounts
def _total(levels: Array, start: int, stop: int) -> Any:
    total = np.int32(0)
    for j in range(start, stop):
        total += levels[np.uint64(j)]
    return total


@jit
def encode_queries(block: Array, features: int, shape: int, encoding: Encoding) -> QueryCodes:
    """From queries that are `prepared` for the exact routine. With no pieces, it gives no codes."""
    _, _, _, axes, _, head, pieces = encoding
    count = len(block) if pieces else 0
    lines, width = count + -count % GROUP, features + -features % _LINE_BYTES
    quads = np.zeros((pieces * lines, width // 4), np.int32)
    totals = np.zeros((pieces * lines, TAIL + 1), np.int32)
    scales, table = np.zeros((pieces * lines, HEAD + 1), np.float32), np.empty((5, count))
    if not pieces:
        return quads, totals, scales, table
    points = _query_points(block, features, shape, encoding, table)
    points = _rotated(points, axes) if axes.size else points
    miss, stand_in, rests = np.empty(padded(features)), np.empty(padded(features)), np.empty(TAIL)
    every, depth = quads.view(np.int8), (head + 3) // 4
    for query in range(count):
        _take(points, query, miss, stand_in)
        for line in range(query, pieces * lines, lines):
            levels = every[line]
            scales[line, HEAD] = _quantise(miss, stand_in, 0, head, QUERY_LEVELS, levels)
            scales[line, TAIL] = _quantise(miss, stand_in, head, features, QUERY_LEVELS, levels)
            for stop in range(LAST_STOP + 1):
                totals[line, stop] = ZERO * _total(levels, 0, 4 * quads_until(stop, depth))
            totals[line, TAIL] = ZERO * _total(levels, head, features)
        length = math.sqrt(_measure(stand_in, head, rests))
        for stop in range(LAST_STOP + 1):
            scales[query, stop] = rests[stop]
        table[2, query], table[4, query] = length, length * (_PRODUCT_ERROR + bounds.SLACK)
        table[3, query] += math.sqrt(_squares(miss, 0, miss.size)) + FLOOR * (1 + length)
    return quads, totals, scales, table
