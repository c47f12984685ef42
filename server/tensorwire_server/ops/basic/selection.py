"""The smallest or largest values along the middle axis of an ``(outer, length, inner)`` array.

Ties go to the lower index and NaN comes last, so no result depends on the segments or the tiles.
"""

import math

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, Shape, Spec
from tensorwire_server.ops import sorting
from tensorwire_server.ops.basic.segments import segments_in
from tensorwire_server.ops.plan import TileScratch
from tensorwire_server.ops.rules import INT64
from tensorwire_server.ops.sorting import sort_keys, sort_rows
from tensorwire_server.ops.streaming import Tiling

# In elements. A tile takes some milliseconds even if all of it is sorted.
TILE, GPU_TILE = 1 << 17, 1 << 24
# A tile holds this many columns, if there are so many, so that it reads whole cache lines.
COLUMNS = 16
# A GPU needs thousands of segments in a tile to be busy.
GPU_SEGMENT = 4096
# A segment is at least this many times k, so each round keeps only a small part of its values.
SHRINKAGE = 8
# A tile's copy, its keys, and the masks and indices of choosing among them.
BYTES_PER_ELEMENT = 64


def scratch(layout: Shape, k: int) -> int:
    """What is kept between rounds: the first one's values and indices, and as many for the rest."""
    outer, count, inner = layout
    lengths = (_segment_length(layout, k, on_gpu) for on_gpu in (False, True))
    kept = max(_kept(count, length, k) if length < count else 0 for length in lengths)
    rounds = 2 * outer * kept * inner * 16
    sorts = outer * inner > 0 and _is_sorted_whole(count, k)
    return max(rounds, (8 * count + sorting.scratch(count)) * sorts)


def tile_scratch(layout: Shape, k: int, divisor: int) -> TileScratch:
    size, count = math.prod(layout), layout[1]
    on_cpu = min(size, max(TILE // divisor, _segment_length(layout, k, False))) * BYTES_PER_ELEMENT
    if _is_sorted_whole(count, k):
        on_cpu = max(min(size, TILE) * BYTES_PER_ELEMENT, sorting.thread_scratch(min(count, size)))
    on_gpu = min(size, max(GPU_TILE // divisor, _segment_length(layout, k, True)))
    return {"thread_scratch": on_cpu, "gpu_scratch": on_gpu * BYTES_PER_ELEMENT}


def top(ctx: Context, x: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """The values and their indices, as ``(outer, k, inner)``, where no axis is empty."""
    (outer, count, inner), xp = x.shape, ctx.xp
    on_gpu = ctx.backend.device_memory is not None
    if not on_gpu and _is_sorted_whole(count, k):
        return _by_sorting(ctx, x, k, largest)
    length = _segment_length(x.shape, k, on_gpu)
    kept = (outer, _kept(count, length, k), inner)
    values, indices = ctx.empty(Spec(kept, x.dtype)), ctx.empty(Spec(kept, INT64))
    size = (GPU_TILE if on_gpu else TILE) // ctx.tile_divisor
    tiling = Tiling((outer, -(-count // length), inner), size // length)

    def work(numbers: slice) -> None:
        tile = tiling[numbers.start]
        for segments, segment_values in segments_in(x, length, tile):
            # Long rows may all map to the same few cache sets. Those of a copy do not.
            compact = segment_values if on_gpu else np.ascontiguousarray(segment_values)
            rows = xp.ascontiguousarray(compact.swapaxes(2, 3))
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
        places = sort_rows(xp, keys)[1][:, :k]
    else:
        last = np.partition(keys, k - 1, axis=1)[:, k - 1, None]
        better, tied = keys < last, keys == last
        room = k - better.sum(axis=1, keepdims=True)
        chosen = np.nonzero(better | (tied & (tied.cumsum(axis=1) <= room)))[1].reshape(-1, k)
        _, order = sort_rows(np, np.take_along_axis(keys, chosen, 1))
        places = np.take_along_axis(chosen, order, 1)
    return xp.take_along_axis(rows, places, 1), places


def _by_sorting(ctx: Context, x: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """`top` for a large k, where even one segment would be too long for a tile."""
    outer, count, inner = x.shape
    values, indices = np.empty((outer, k, inner), x.dtype), np.empty((outer, k, inner), INT64)
    keys = np.empty(count, sort_keys(np, x[:0], largest).dtype)
    for i, j in np.ndindex(outer, inner):
        row = x[i, :, j]
        for tile in ctx.tiles(count, TILE):
            keys[tile] = sort_keys(np, row[tile], largest)
        _, places = sorting.stable_sort(ctx, keys)
        for tile in ctx.tiles(k, TILE):
            values[i, tile, j], indices[i, tile, j] = row[places[tile]], places[tile]
    return values, indices


def _is_sorted_whole(count: int, k: int) -> bool:
    return min(count, SHRINKAGE * k) > TILE


def _segment_length(layout: Shape, k: int, on_gpu: bool) -> int:
    _, count, inner = layout
    usual = GPU_SEGMENT if on_gpu else TILE // min(max(inner, 1), COLUMNS)
    return max(min(count, max(usual, SHRINKAGE * k)), 1)


def _kept(count: int, length: int, k: int) -> int:
    return count // length * k + min(count % length, k)
