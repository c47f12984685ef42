"""Adds to rows of floats in one pass, with no copy of the values."""

from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.store import rows

# The elements of the rows in one tile: well under a millisecond, unless rows repeat.
TILE = 1 << 18
# Enough sums at once to hide the latency of an addition.
LANES = 32
# Rows of the table are asked for this many before their turn, about the latency of memory.
AHEAD = 8
CACHE_LINE = 64


@overrides(rows.sums)
def sums(ctx: Context, matrix: Array, places: Array, update: rows.Update, scale: float) -> Array:
    if update.values.dtype == matrix.dtype and matrix.dtype in (np.float32, np.float64):
        out = np.empty((len(places), matrix.shape[1]), matrix.dtype)

        def add(tile: slice) -> bool:
            starts = update.starts[tile.start : tile.stop + 1]
            terms = update.values, update.sources, starts
            return _add(matrix, places[tile], *terms, scale, out[tile])

        if all(ctx.parallel(len(places), max(TILE // matrix.shape[1], 1), add)):
            return out
    # Array code also tells a sum that overflowed from one that had an infinite term.
    return rows.sums.default(ctx, matrix, places, update, scale)


@jit
def _add(
    matrix: Array,
    places: Array,
    values: Array,
    sources: Array,
    starts: Array,
    scale: float,
    out: Array,
) -> bool:
    """Gives whether every sum is finite."""
    width, finite = matrix.shape[1], True
    wide, single = simd.zeros(np.float64, LANES), simd.zeros(np.float64, 1)
    for i in range(places.size):
        later = places[min(i + AHEAD, places.size - 1)] * width
        row = places[i] * width, i * width, starts[i], starts[i + 1]
        for at in range(0, width - width % LANES, LANES):
            for line in range(0, LANES, CACHE_LINE // matrix.itemsize):
                simd.prefetch(matrix, later + at + line)
            finite &= _add_columns(matrix, values, sources, scale, out, row, at, wide)
        for at in range(width - width % LANES, width):
            finite &= _add_columns(matrix, values, sources, scale, out, row, at, single)
    return finite


@inline
def _add_columns(
    matrix: Array,
    values: Array,
    sources: Array,
    scale: float,
    out: Array,
    row: tuple[int, int, int, int],
    at: int,
    like: Any,
) -> bool:
    """One vector of a row's sums, which stays in registers while the terms go by."""
    (old, new, start, stop), width, lanes = row, matrix.shape[1], simd.lanes(like)
    total = simd.convert(simd.load(values, sources[start] * width + at, lanes), like)
    for term in range(start + 1, stop):
        total = total + simd.convert(simd.load(values, sources[term] * width + at, lanes), like)
    total = total * scale + simd.convert(simd.load(matrix, old + at, lanes), like)
    rounded = simd.convert(total, out)
    simd.store(out, new + at, rounded)
    return not simd.any_lane(rounded - rounded != 0)
