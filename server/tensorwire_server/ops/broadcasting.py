"""Pairs the rows of two arrays that broadcast, for kernels that want a row for each row.

Each tile's rows are copied out, so memory does not grow with the broadcast shape. A row lies along
the last axis of an array, which may be a view with any strides.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops.streaming import COPIED_TILE, GPU_COPIED_TILE, Tile, Tiling

# Each thread makes this many tiles' partial sums before they are added up, in order.
HELD_TILES = 8


def at_rank(shape: Shape, rank: int) -> Shape:
    """With leading axes of length 1, as broadcasting adds them."""
    return (1,) * (rank - len(shape)) + shape


def part_of(array: Array, tile: Tile) -> Array:
    """The view that a tile covers, in which broadcast axes keep length 1."""
    axes = zip(tile, array.shape, strict=False)
    return array[tuple(slice(None) if extent == 1 else part for part, extent in axes)]


def tile_shape(shape: Shape, tile: Tile) -> Shape:
    """The part of ``shape`` that a tile covers. The last axis is always whole."""
    axes = zip(tile, shape[:-1], strict=True)
    return (*(len(range(extent)[part]) for part, extent in axes), shape[-1])


def rows_of(ctx: Context, array: Array, shape: Shape, tile: Tile, dtype: DType) -> Array:
    """A tile of ``array`` broadcast to ``shape``, as a row-major matrix of ``dtype``."""
    part, wanted = part_of(array, tile), tile_shape(shape, tile)
    if part.shape == wanted:
        rows: Array = ctx.xp.ascontiguousarray(part, dtype)
    else:
        rows = ctx.xp.empty(wanted, dtype)
        rows[...] = part
    return rows.reshape(math.prod(wanted[:-1]), wanted[-1])


def sums_scratch(shape: Shape, outputs: Mapping[str, Spec]) -> int:
    """The bytes that `gather` takes once. Beside them each thread holds HELD_TILES partial sums."""
    return sum(8 * spec.size for spec in outputs.values() if spec.size < math.prod(shape))


def gather(
    ctx: Context,
    shape: Shape,
    outputs: Mapping[str, Array],
    compute: Callable[[Tile], Mapping[str, Array]],
) -> None:
    """Fills the outputs from the rows that ``compute`` gives for each tile of ``shape``.

    ``shape`` is not empty, and they have its rank. One that is broadcast gets the sum, taken in
    float64 and in a fixed order.
    """
    totals = {
        name: ctx.xp.zeros(out.shape, np.float64)
        for name, out in outputs.items()
        if out.shape != shape
    }
    size = COPIED_TILE if ctx.backend.device_memory is None else GPU_COPIED_TILE
    tiling = Tiling(shape[:-1], size // shape[-1])

    def partial_sums(tile: Tile) -> dict[str, Array]:
        sums = {}
        for name, rows in compute(tile).items():
            block = rows.reshape(tile_shape(shape, tile))
            if name in totals:
                copies = tuple(axis for axis, n in enumerate(totals[name].shape) if n < shape[axis])
                sums[name] = block.sum(copies, np.float64, keepdims=True)
            else:
                outputs[name][tile] = block
        return sums

    def add(tiles: list[Tile]) -> None:
        results = ctx.parallel(len(tiles), 1, lambda task: partial_sums(tiles[task.start]))
        for tile, sums in zip(tiles, results, strict=True):
            for name, partial in sums.items():
                total = part_of(totals[name], tile)
                total += partial

    at_once = HELD_TILES * ctx.threads if ctx.backend.device_memory is None else 1
    for numbers in ctx.tiles(len(tiling), at_once):
        add([tiling[number] for number in range(numbers.start, numbers.stop)])
    for name, total in totals.items():
        outputs[name][...] = total
