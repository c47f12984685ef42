"""The smallest or largest values along the middle axis of an ``(outer, length, inner)`` array.

Ties go to the lower index and NaN comes last, so no result depends on the segments or the tiles.
"""

from typing import Any

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, Shape, Spec
from tensorwire_server.ops.basic.segments import segments_in
from tensorwire_server.ops.rules import INT64
from tensorwire_server.ops.streaming import Scratch, Tiling

# In elements. A tile takes some milliseconds even if all of it is sorted.
TILE, GPU_TILE = 1 << 17, 1 << 24
# A tile holds this many columns, if there are so many, so that it reads whole cache lines.
COLUMNS = 16
# A GPU needs thousands of segments in a tile to be busy.
GPU_SEGMENT = 4096
# A segment is at least this many times k, so each round keeps only a small part of its values.
SHRINKAGE = 8
# A tile's copy, its keys, and the masks and indices of choosing among them.
BYTES_PER_ELEMENT = 56


def scratch(layout: Shape, k: int) -> Scratch:
    outer, count, inner = layout

    def between_rounds(length: int) -> int:
        """The values and indices that the first round keeps, and as many for all the others."""
        return 0 if count <= length else 2 * outer * _kept(count, length, k) * inner * 16

    def tile(size: int, length: int) -> int:
        return min(outer * count * inner, max(size, length)) * BYTES_PER_ELEMENT

    on_cpu, on_gpu = (_segment_length(layout, k, on_gpu) for on_gpu in (False, True))
    return {
        "scratch": between_rounds(on_cpu),
        "thread_scratch": tile(TILE, on_cpu),
        "gpu_scratch": tile(GPU_TILE, on_gpu) + between_rounds(on_gpu),
    }


def top(ctx: Context, x: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """The values and their indices, as ``(outer, k, inner)``, where no axis is empty."""
    (outer, count, inner), xp = x.shape, ctx.xp
    on_gpu = ctx.backend.device_memory is not None
    length = _segment_length(x.shape, k, on_gpu)
    kept = (outer, _kept(count, length, k), inner)
    values, indices = ctx.empty(Spec(kept, x.dtype)), ctx.empty(Spec(kept, INT64))
    tiling = Tiling((outer, -(-count // length), inner), (GPU_TILE if on_gpu else TILE) // length)

    def work(numbers: slice) -> None:
        tile = tiling[numbers.start]
        for segments, segment_values in segments_in(x, length, tile):
            rows = xp.ascontiguousarray(segment_values.swapaxes(2, 3))
            wanted, shape = min(k, rows.shape[3]), rows.shape[:3]
            best, places = best_of_rows(ctx, rows.reshape(-1, rows.shape[3]), wanted, largest)
            best, places = best.reshape(*shape, wanted), places.reshape(*shape, wanted)
            if segments.stop > 1:
                places += xp.arange(segments.start, segments.stop)[:, None, None] * length
            where = tile[0], slice(segments.start * k, segments.stop * k), tile[2]
            values[where] = best.swapaxes(2, 3).reshape(shape[0], -1, shape[2])
            indices[where] = places.swapaxes(2, 3).reshape(shape[0], -1, shape[2])

    ctx.parallel(len(tiling), 1, work)
    if count <= length:
        return values, indices
    # Equal values are still in the order of their indices, so the next round breaks ties rightly.
    values, places = top(ctx, values, k, largest)
    return values, xp.take_along_axis(indices, places, 1)


@kernel(numba=".selection_on_numba", cuda=".selection_on_cuda")
def best_of_rows(ctx: Context, rows: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """The ``k`` best values of each row of a contiguous matrix, in order, and their columns."""
    xp, keys = ctx.xp, sort_keys(ctx.xp, rows, largest)
    if SHRINKAGE * k > rows.shape[1] or ctx.backend.device_memory is not None:
        places = _stable_order(ctx, keys)[:, :k]
    else:
        last = np.partition(keys, k - 1, axis=1)[:, k - 1, None]
        better, tied = keys < last, keys == last
        room = k - better.sum(axis=1, keepdims=True)
        chosen = np.nonzero(better | (tied & (tied.cumsum(axis=1) <= room)))[1].reshape(-1, k)
        order = _stable_order(ctx, np.take_along_axis(keys, chosen, 1))
        places = np.take_along_axis(chosen, order, 1)
    return xp.take_along_axis(rows, places, 1), places


def sort_keys(xp: Any, values: Array, largest: bool) -> Array:
    """Integers that are least for the best values, greatest for NaN, and equal for both zeros."""
    if values.dtype.kind != "f":
        return ~values if largest else values
    bits = values.view(f"i{values.itemsize}")
    all_but_sign = bits.dtype.type(np.iinfo(bits.dtype).max)
    magnitudes = bits & all_but_sign
    keys = xp.where(bits >= 0 if largest else bits < 0, -magnitudes, magnitudes)
    ordered: Array = xp.where(xp.isnan(values), all_but_sign, keys)
    return ordered


def _stable_order(ctx: Context, keys: Array) -> Array:
    order: Array = ctx.xp.argsort(keys, axis=1, kind="stable")
    return order


def _segment_length(layout: Shape, k: int, on_gpu: bool) -> int:
    _, count, inner = layout
    usual = GPU_SEGMENT if on_gpu else TILE // min(max(inner, 1), COLUMNS)
    return max(min(count, max(usual, SHRINKAGE * k)), 1)


def _kept(count: int, length: int, k: int) -> int:
    return count // length * k + min(count % length, k)
