"""Folds float32 and float64 values at memory speed, in vectors of float64.

A fold's state is a pair of vectors: the results so far, and their rounding errors, which only a sum
of float64 values uses. A minimum is the maximum of the negated values, negated.
"""

from typing import Any, NamedTuple

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.basic import reduction
from tensorwire_server.ops.basic.reduction import Fold
from tensorwire_server.ops.rules import FLOAT32, FLOAT64
from tensorwire_server.ops.streaming import Tile, stream

# The same on every CPU, since it decides the order of a sum.
LANES = 16
# Columns are folded this many rows at a time, and so many at once that their state stays in cache.
ROWS, COLUMNS = 8, 4096
# In elements: far enough ahead to cover the latency of memory.
PREFETCH_DISTANCE = 1024


class _Task(NamedTuple):
    length: int
    # The first of each, and the one after the last.
    segments: tuple[int, int]
    columns: tuple[int, int]
    scale: float
    divisor: float


@overrides(reduction.fold_segments)
def fold_segments(
    ctx: Context, x: Array, fold: Fold, length: int, scale: float, divisor: float, out: Array
) -> None:
    if x.dtype not in (FLOAT32, FLOAT64):
        reduction.fold_segments.default(ctx, x, fold, length, scale, divisor, out)
        return
    function = _maxima if fold != "sum" else _sums if x.dtype == FLOAT32 else _compensated_sums
    if fold == "min":
        scale = divisor = -1
    shape = (*out.shape[:2], out.shape[3])

    def work(tile: Tile) -> None:
        segments, columns = tile[1].indices(shape[1])[:2], tile[2].indices(shape[2])[:2]
        task = _Task(length, segments, columns, float(scale), float(divisor))
        function(x[tile[0]], task, out[tile[0]])

    stream(ctx, shape, length, work, converts=False)


@inline
def _add(total: Any, error: Any, values: Any) -> tuple[Any, Any]:
    return total + values, error


@inline
def _add_compensated(total: Any, error: Any, values: Any) -> tuple[Any, Any]:
    """Knuth's TwoSum: what is added to ``error`` is exactly what the new total lacks."""
    new = total + values
    part = new - total
    return new, error + ((total - (new - part)) + (values - part))


@inline
def _keep_larger(best: Any, error: Any, values: Any) -> tuple[Any, Any]:
    return simd.select(values != values, values, simd.maximum(values, best)), error


@inline
def _finished(total: Any, error: Any, divisor: float, out: Array) -> tuple[Any, Any]:
    """The terms of a result. An infinite sum has no error to speak of."""
    error = simd.select(abs(total) < np.inf, error, 0)
    if out.shape[2] == 1:
        # Adding an error of 0 would turn -0 into +0.
        total = simd.select(error == 0, total, total + error)
        # A division takes longer than a short sum, and float32 hides the reciprocal's rounding.
        total = total / divisor if out.itemsize == 8 and divisor != 1 else total * (1 / divisor)
    return simd.convert(total, out), simd.convert(error, out)


@inline
def _fold_row(step: Any, start: float, x: Array, at: int, count: int, scale: float) -> Any:
    """The state after ``count`` neighbouring values, in vectors of one lane."""
    if count < LANES:
        one, one_error = simd.splat(start, 1), simd.zeros(np.float64, 1)
        for j in range(at, at + count):
            one, one_error = step(one, one_error, scale * simd.convert(simd.load(x, j, 1), one))
        return one, one_error
    a, e = simd.splat(start, LANES), simd.zeros(np.float64, LANES)
    rest = count % LANES
    for j in range(at, at + count - rest, LANES):
        simd.prefetch(x, j + PREFETCH_DISTANCE)
        a, e = step(a, e, scale * simd.convert(simd.load(x, j, LANES), a))
    if rest:
        last = scale * simd.convert(simd.load(x, at + count - LANES, LANES), a)
        a, e = step(a, e, simd.select(simd.iota(a) >= LANES - rest, last, start))
    b, f = step(simd.part(a, 0, 8), simd.part(e, 0, 8) + simd.part(e, 1, 8), simd.part(a, 1, 8))
    c, g = step(simd.part(b, 0, 4), simd.part(f, 0, 4) + simd.part(f, 1, 4), simd.part(b, 1, 4))
    d, h = step(simd.part(c, 0, 2), simd.part(g, 0, 2) + simd.part(g, 1, 2), simd.part(c, 1, 2))
    return step(simd.part(d, 0, 1), simd.part(h, 0, 1) + simd.part(h, 1, 1), simd.part(d, 1, 1))


@inline
def _fold(step: Any, start: float, x: Array, task: _Task, out: Array) -> None:
    length, segments, columns, scale, divisor = task
    (outer, count, inner), terms = x.shape, out.shape[2]
    state = np.empty(2 * COLUMNS)
    # Short rows are asked for a group ahead. Long ones would then share too few cache sets.
    ahead = ROWS * inner if inner < PREFETCH_DISTANCE else 8 * LANES
    for i in range(outer):
        for segment in range(segments[0], segments[1]):
            source = (i * count + segment * length) * inner
            target = (i * out.shape[1] + segment) * terms * inner
            rows = min(length, count - segment * length)
            if inner == 1:
                one, one_error = _fold_row(step, start, x, source, rows, scale)
                pair = _finished(one, one_error, divisor, out)
                for term in range(terms):
                    simd.store(out, target + term, pair[term])
                continue
            for first in range(columns[0], columns[1], COLUMNS):
                width = min(COLUMNS, columns[1] - first)
                for top in range(0, rows, ROWS):
                    for j in range(0, width, LANES):
                        a, e = simd.splat(start, LANES), simd.zeros(np.float64, LANES)
                        if top:
                            a, e = simd.load(state, j, LANES), simd.load(state, COLUMNS + j, LANES)
                        for row in range(top, min(top + ROWS, rows)):
                            at = source + row * inner + first + j
                            simd.prefetch(x, at + ahead)
                            # Lanes past the last column are folded too, and never stored.
                            if at + LANES <= x.size:
                                values = simd.load(x, at, LANES)
                            else:
                                values = simd.load_first(x, at, width - j, LANES)
                            a, e = step(a, e, scale * simd.convert(values, a))
                        if top + ROWS < rows:
                            simd.store(state, j, a)
                            simd.store(state, COLUMNS + j, e)
                            continue
                        results = _finished(a, e, divisor, out)
                        for term in range(terms):
                            at = target + term * inner + first + j
                            simd.store_first(out, at, width - j, results[term])


@jit
def _sums(x: Array, task: _Task, out: Array) -> None:
    _fold(_add, 0.0, x, task, out)


@jit
def _compensated_sums(x: Array, task: _Task, out: Array) -> None:
    _fold(_add_compensated, 0.0, x, task, out)


@jit
def _maxima(x: Array, task: _Task, out: Array) -> None:
    _fold(_keep_larger, -np.inf, x, task, out)
