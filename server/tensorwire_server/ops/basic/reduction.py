"""Sums, means, minima and maxima along the middle axis of an ``(outer, length, inner)`` array.

The order of a sum depends on the shape alone. Sums are kept in float64, and those of float64 values
also carry their rounding errors along, so each has twice the precision of its values.
"""

import math
from typing import Literal, TypeAlias

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops.basic.arithmetic import BYTES_PER_CHECK, check_overflow
from tensorwire_server.ops.basic.segments import segments_in
from tensorwire_server.ops.plan import Scratch
from tensorwire_server.ops.rules import FLOAT64, INT64
from tensorwire_server.ops.streaming import Tile, stream, tile_scratch

Fold: TypeAlias = Literal["sum", "min", "max"]

# A segment has about this many elements, and at least so many rows that its results are few.
SEGMENT_ELEMENTS, MIN_SEGMENT_ROWS = 4096, 256
# The array code's temporaries: those of a sum with its errors, and those of any other fold.
BYTES_PER_COMPENSATED, BYTES_PER_ELEMENT = 40, 16
# Float64 values times this cannot overflow, however many are summed.
SHRINK = 2.0**-64


def scratch(layout: Shape, dtype: DType, how: str) -> Scratch:
    outer, count, inner = layout
    length = _segment_length(layout)
    needs = tile_scratch(math.prod(layout), length, BYTES_PER_COMPENSATED, BYTES_PER_ELEMENT)
    # Two values for each segment, and at most as many again in all later rounds.
    partial = 0 if count <= length else 2 * 2 * outer * -(-count // length) * inner * 8
    checked = how in ("sum", "mean") and (dtype == FLOAT64 or _may_overflow(dtype, count))
    return {"scratch": partial + checked * outer * inner * BYTES_PER_CHECK, **needs}


def reduce(ctx: Context, x: Array, how: str, dtype: DType) -> Array:
    """The result, as ``(outer, inner)``, for an ``x`` that is not empty."""
    if how in ("min", "max"):
        return _folded(ctx, x, "min" if how == "min" else "max", dtype)
    divisor = x.shape[1] if how == "mean" else 1
    result = _folded(ctx, x, "sum", dtype, divisor=divisor)
    if dtype == INT64 and _may_overflow(x.dtype, x.shape[1]):
        check_overflow(ctx.xp, "sum", result, _folded(ctx, x, "sum", FLOAT64))
    elif x.dtype == FLOAT64 and not (finite := ctx.xp.isfinite(result)).all():
        # Perhaps only a partial sum overflowed.
        shrunk = _folded(ctx, x, "sum", dtype, SHRINK, divisor * SHRINK)
        result = ctx.xp.where(finite, result, shrunk)
    return result


@kernel(numba=".reduction_on_numba", cuda=".reduction_on_cuda")
def fold_segments(
    ctx: Context, x: Array, fold: Fold, length: int, scale: float, divisor: float, out: Array
) -> None:
    """Folds each segment of ``length`` rows into ``out``, of ``(outer, segments, terms, inner)``.

    A float sum is that of ``scale * x``, over ``divisor``; only float64 values are ever scaled. If
    ``out`` has two terms, the second is the sum's rounding error. An int64 sum wraps.
    """

    def work(tile: Tile) -> None:
        for numbers, values in segments_in(x, length, tile):
            target = out[tile[0], numbers, :, tile[2]]
            if fold != "sum":
                target[:, :, 0] = getattr(values, fold)(axis=2)
            elif out.dtype == INT64:
                target[:, :, 0] = values.sum(axis=2, dtype=INT64)
            elif x.dtype != FLOAT64:
                target[:, :, 0] = values.sum(axis=2, dtype=FLOAT64) / divisor
            elif out.shape[2] == 2:
                target[:, :, 0], target[:, :, 1] = _compensated_sum(values * scale)
            else:
                target[:, :, 0] = np.add(*_compensated_sum(values * scale)) / divisor

    stream(ctx, (*out.shape[:2], out.shape[3]), length, work, converts=True)


def _segment_length(layout: Shape) -> int:
    _, count, inner = layout
    return min(count, max(SEGMENT_ELEMENTS // max(inner, 1), MIN_SEGMENT_ROWS))


def _may_overflow(dtype: DType, count: int) -> bool:
    return dtype.kind != "f" and count << 8 * dtype.itemsize > 1 << 63


def _folded(
    ctx: Context, x: Array, fold: Fold, dtype: DType, scale: float = 1, divisor: float = 1
) -> Array:
    outer, _, inner = x.shape
    while (length := _segment_length(x.shape)) < x.shape[1]:
        float_sum = fold == "sum" and dtype != INT64
        terms = 2 if float_sum and x.dtype == FLOAT64 else 1
        shape = (outer, -(-x.shape[1] // length), terms, inner)
        partial = ctx.empty(Spec(shape, FLOAT64 if float_sum else dtype))
        fold_segments(ctx, x, fold, length, scale, 1, partial)
        x, scale = partial.reshape(outer, -1, inner), 1
    out = ctx.empty(Spec((outer, 1, 1, inner), dtype))
    fold_segments(ctx, x, fold, length, scale, divisor, out)
    return out.reshape(outer, inner)


def _compensated_sum(values: Array) -> tuple[Array, Array]:
    """Sums along axis 2 in pairs, in place, and the totals of what rounding took from them."""
    errors = np.zeros_like(values[:, :, 0])
    while (count := values.shape[2]) > 1:
        a, b = values[:, :, : count // 2], values[:, :, count - count // 2 :]
        # Knuth's TwoSum: the expression in the sum is exactly a + b - total.
        total = a + b
        b_part = total - a
        errors += ((a - (total - b_part)) + (b - b_part)).sum(axis=2)
        a[...] = total
        values = values[:, :, : count - count // 2]
    sums = values[:, :, 0]
    return sums, np.where(np.isfinite(sums), errors, 0)
