"""The screen of a sketch as a register tile, whose loop only multiplies bytes and adds.

A *panel* of queries fills four registers, one to a lane, and meets two rows at a time. Each sum
starts from the two halves, so it ends as u, and is compared with its bar. Without VNNI, AVX2 adds
pairs of products into 16-bit lanes, which is twice as quick as widening them.
"""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.backends.cpu.short_products import HAS_SHORT_PRODUCTS, short_products
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import NAMES
from tensorwire_server.ops.search.bounds import Frame
from tensorwire_server.ops.search.cpu.exact_on_numba import COSINE, distance
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.cpu.rows_on_numba import (
    ROWS_AHEAD,
    Rows,
    as_rows,
    padded,
    prefetch,
    read,
    safe_square,
)
from tensorwire_server.ops.search.cpu.screens import product_on_numba
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import Sizes
from tensorwire_server.ops.search.sketch import on_numpy
from tensorwire_server.ops.search.sketch.codes import VECTOR, Codes, Grid, Side
from tensorwire_server.ops.search.sketch.on_numpy import BYTE_LEVELS, Traits
from tensorwire_server.ops.search.sorting import SORT_STEP

SHORT = HAS_SHORT_PRODUCTS and not simd.HAS_BYTE_PRODUCTS
LANE = np.int16 if SHORT else np.int32
LANES = 64 if SHORT else simd.REGISTER_BYTES
# Two products of a code and a level must fit in 16 bits: 2 * 180 * 90 does.
LEVELS = 90 if SHORT else BYTE_LEVELS
# Sums and bars start from the least int16, so that a signed comparison orders their remainders.
_ORIGIN, _TOP_BAR = (-(1 << 15), (1 << 16) - 1) if SHORT else (0, 1 << 30)
_add = short_products if SHORT else simd.byte_products
# A *run* of so many rows stays in the first cache while it meets every panel.
RUN = 64
# Survivors of the head are checked so many at a time, with their codes fetched this far ahead.
CHECKED, CHECKS_AHEAD = 256, 8
# A call ends with so many survivors, or after the time of so many products: a few milliseconds.
LISTED, CALL_PRODUCTS = SORT_STEP - CHECKED - RUN * LANES, 1 << 29
_CACHE_LINE, _ROUNDED = 64, 16

# `Codes`, with as many of them to a word as a lane has bytes.
Head: TypeAlias = tuple[Array, Array, Array, float]
# ``levels[panel, word, lane]``, negated; where each query's sum starts; and its residual.
Panels: TypeAlias = tuple[Array, Array, Array]


@overrides(on_numpy.traits)
def traits(ctx: Context, features: int) -> Traits:
    feature = 0.008 if SHORT else 0.004 if simd.HAS_BYTE_PRODUCTS else 0.06
    scan = 0.4 + 2 * feature * features
    times = 0.1, feature, 24 + features / 12, 80 + features / 2, scan, 1.2 * features
    return Traits(LEVELS, math.sqrt(2 << 16) if SHORT else math.inf, *times, 16)


@overrides(on_numpy.points_of)
def points_of(ctx: Context, matrix: Array, rows: Array, frame: Frame) -> tuple[Array, Array]:
    return product_on_numba.points_of(matrix, rows, frame)


@overrides(on_numpy.rounded)
def rounded(ctx: Context, grid: Grid, head: Array) -> tuple[Array, Array, Array]:
    return _rounded(head, grid.features, grid.width, grid.levels, grid.per_step)


@jit
def _rounded(
    head: Array, features: int, width: int, most: int, per_step: float
) -> tuple[Array, Array, Array]:
    codes = np.empty(len(head) * width + _ROUNDED, np.uint8)
    squares, misses = np.empty(len(head), np.int32), np.empty(len(head), np.float32)
    for row in range(len(head)):
        square, miss = simd.zeros(np.int32, _ROUNDED), simd.zeros(head, _ROUNDED)
        for j in range(0, width, _ROUNDED):
            values = simd.load_first(head, row * head.shape[1] + j, features - j, _ROUNDED)
            values = simd.maximum(simd.minimum(values * per_step, most), -most)
            levels = simd.convert(simd.rint(values), np.int32)
            values -= simd.rint(values)
            square, miss = square + levels * levels, miss + values * values
            # What spills into the next row's place is overwritten.
            simd.store(codes, row * width + j, simd.convert(levels + most, codes))
        squares[row], misses[row] = simd.sum_lanes(square), simd.sum_lanes(miss)
    return codes[:-_ROUNDED].reshape(len(head), width), squares, misses


@overrides(on_numpy.pair_distances)
def pair_distances(
    ctx: Context, search: Search, x: Array, of_x: Array, y: Array, of_y: Array
) -> Array:
    metric = NAMES.index(search.metric.name), search.dtype == np.float32
    return _pair_distances(as_rows(x), of_x, as_rows(y), of_y, *metric)


@jit
def _pair_distances(x: Any, of_x: Array, y: Any, of_y: Array, name: int, single: bool) -> Array:
    """Pairs of one row of ``y`` are neighbours, so it is widened once for them all."""
    queries, rows, distances = Rows(*x), Rows(*y), np.empty(of_x.size)
    query, row = np.empty(padded(rows.features)), np.empty(padded(rows.features))
    square = 0.0
    for i in range(of_x.size):
        ahead = min(i + ROWS_AHEAD, of_x.size - 1)
        prefetch(queries, of_x[ahead])
        if of_y[ahead] != of_y[ahead - 1]:
            prefetch(rows, of_y[ahead])
        if i == 0 or of_y[i] != of_y[i - 1]:
            read(rows, of_y[i], row)
            square = safe_square(row) if name == COSINE else 0.0
        read(queries, of_x[i], query)
        squares = safe_square(query) * square if name == COSINE else 0.0
        distances[i] = distance(query, 0, row, squares, name, 2.0, single)
    return distances


@overrides(on_numpy.survivors)
def survivors(ctx: Context, sizes: Sizes, queries: Side, rows: Side, lead: int) -> Iterator[Pairs]:
    panels, head = _pack(_as_words(queries.coded.head), queries.numbers), _as_words(rows.coded.head)
    asking, near = ((side.numbers, side.radii, tuple(side.coded.whole)) for side in (queries, rows))
    done, total = 0, -(-len(rows.numbers) // RUN) * len(panels[0])
    while done < total:
        ctx.check()
        out = np.empty((2, SORT_STEP), np.int64)
        done, count = _sift(panels, head, asking, near, lead, done, total, out)
        yield Pairs(*out[:, :count])


def _as_words(head: Codes) -> Head:
    return head.codes.view(LANE), *head[1:]


@jit
def _pack(head: Head, numbers: Array) -> Panels:
    """The last query fills the spare lanes."""
    (words, halves, residuals, _), panels = head, -(-numbers.size // LANES)
    depth = words.shape[1]
    levels = np.empty((panels, depth, LANES), LANE)
    starts, own = np.empty(panels * LANES, LANE), np.empty(panels * LANES, np.float32)
    for place in range(panels * LANES):
        number = numbers[min(place, numbers.size - 1)]
        source, target = words[number], levels[place // LANES]
        for word in range(depth):
            target[word, np.uint64(place % LANES)] = source[word]
        starts[place], own[place] = halves[number] + _ORIGIN, residuals[number]
    zeros = simd.bitcast(simd.splat(LEVELS, simd.bitcast(simd.zeros(LANE, LANES), np.uint8)), LANE)
    for panel in range(panels):
        # A row's codes exceed its integers by `LEVELS`. Each sum starts without what that adds.
        excess = simd.zeros(LANE, LANES)
        for at in range(panel * depth * LANES, (panel + 1) * depth * LANES, LANES):
            codes = simd.bitcast(simd.load(levels, at, LANES), np.uint8)
            negated = simd.bitcast(simd.bitcast(zeros, np.uint8) - codes, LANE)
            simd.store(levels, at, negated)
            excess = _add(excess, zeros, negated)
        simd.store(starts, panel * LANES, simd.load(starts, panel * LANES, LANES) - excess)
    return levels, starts, own


@inline_without_refcounts
def _bars(distances: Any) -> Any:
    bars = simd.minimum(distances * distances * 0.5 + 1, _TOP_BAR)
    return simd.convert(simd.convert(bars, np.int32) + _ORIGIN, LANE)


@inline_without_refcounts
def _multiply(
    levels: Array,
    panel: int,
    starts: Any,
    words: Array,
    run: Any,
    size: int,
    bars: Array,
    hits: Array,
) -> int:
    """A panel and a run. Lists each row that has survivors, with a bit for each."""
    (offsets, halves), depth, listed = run, levels.shape[1], 0
    for i in range(0, size, 2):
        first, second = offsets[np.uint64(i)], offsets[np.uint64(i + 1)]
        a = starts + simd.broadcast(halves, i, LANES)
        b = starts + simd.broadcast(halves, i + 1, LANES)
        for word in range(depth):
            own = simd.load(levels, (panel * depth + word) * LANES, LANES)
            a = _add(a, simd.broadcast(words, first + word, LANES), own)
            b = _add(b, simd.broadcast(words, second + word, LANES), own)
            simd.barrier()
        for row, sums in ((i, a), (i + 1, b)):
            bar = simd.maximum(simd.load(bars, RUN, LANES), simd.broadcast(bars, row, LANES))
            bits = simd.mask_bits(sums <= bar)
            hits[np.uint64(2 * listed)], hits[np.uint64(2 * listed + 1)] = row, bits
            listed += bits != 0
    return listed


@inline_without_refcounts
def _check(queries: Any, rows: Any, out: Array, start: int, stop: int) -> int:
    """Keeps the listed pairs from ``start`` on that also pass by their whole codes."""
    (of_x, x_radii, (x, _, x_residuals, per_step)), (of_y, y_radii, (y, _, y_residuals, _)) = (
        queries,
        rows,
    )
    width, kept = x.shape[1], start
    for i in range(start, stop):
        ahead = min(i + CHECKS_AHEAD, stop - 1)
        for j in range(0, width, _CACHE_LINE):
            simd.prefetch(x, of_x[out[0, ahead]] * width + j)
            simd.prefetch(y, of_y[out[1, ahead]] * width + j)
        query, row = out[0, i], out[1, i]
        a, b, total = of_x[query], of_y[row], simd.zeros(np.int32, 16)
        for j in range(0, width, VECTOR):
            gaps = simd.convert(simd.load(x, a * width + j, VECTOR), np.int16)
            gaps -= simd.convert(simd.load(y, b * width + j, VECTOR), np.int16)
            total += simd.pair_products(gaps, gaps)
        radius = max(x_radii[query], y_radii[row]) if y_radii.size else x_radii[query]
        out[0, kept], out[1, kept] = query, row
        kept += simd.sum_lanes(total) <= (radius * per_step + x_residuals[a] + y_residuals[b]) ** 2
    return kept


@jit
def _sift(
    panels: Panels,
    head: Head,
    queries: Any,
    rows: Any,
    lead: int,
    done: int,
    total: int,
    out: Array,
) -> tuple[int, int]:
    """Goes on from the ``done``-th meeting of a run and a panel. Gives where to, and the count.

    A bar allows for the largest residual on the other side of such a meeting.
    """
    (levels, starts, own), (words, halves, residuals, per_step) = panels, head
    (asking, radii, whole), (numbers, row_radii, _) = queries, rows
    run = np.empty(RUN, np.int64), np.empty(RUN, LANE)
    theirs, widest = np.empty(RUN, np.float32), np.float32(0)
    bars, hits = np.empty(RUN + LANES, LANE), np.empty(2 * RUN + 2, np.uint64)
    count, checked, products, resumed = 0, 0, CALL_PRODUCTS, done
    while done < total and checked < LISTED and products > 0:
        first, panel = done // len(levels) * RUN, done % len(levels)
        size, at = min(numbers.size - first, RUN), panel * LANES
        if panel == 0 or done == resumed:
            widest = np.float32(0)
            for i in range(RUN):
                place = first + min(i, size - 1)
                number = numbers[place]
                run[0][i], run[1][i] = number * words.shape[1], halves[number]
                theirs[i] = row_radii[place] * per_step + residuals[number] if row_radii.size else 0
                widest = max(widest, residuals[number])
        done += 1
        if first < at + LANES - 1 + lead:
            mine = simd.load(own, at, LANES)
            reach = simd.load_first(radii, at, radii.size - at, LANES) * per_step + mine
            simd.store(bars, RUN, _bars(reach + widest))
            simd.store(bars, 0, _bars(simd.load(theirs, 0, RUN) + simd.max_lanes(mine)))
            listed = _multiply(
                levels, panel, simd.load(starts, at, LANES), words, run, size, bars, hits
            )
            products -= RUN * LANES * (words.shape[1] * words.itemsize + 8)
            for hit in range(listed):
                row, bits = first + np.int64(hits[2 * hit]), hits[2 * hit + 1]
                while bits:
                    query, bits = at + np.int64(trailing_zeros(bits)), bits & bits - np.uint64(1)
                    out[0, count], out[1, count] = query, row
                    count += (query < asking.size) & (row < min(numbers.size, query + lead))
        if count - checked >= CHECKED or done == total or products <= 0:
            if whole[0].size:
                products -= (count - checked) * (8 * whole[0].shape[1] + 2048)
                count = _check(queries, rows, out, checked, count)
            checked = count
    return done, count
