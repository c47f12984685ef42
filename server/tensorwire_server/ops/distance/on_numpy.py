"""cdist and its gradients. On a CPU, threads share out the tiles, and the back end fills each.

Both kernels take non-empty row-major arrays of one rank, whose batch axes broadcast: x is
(..., P, M) and y is (..., R, M), of any wire type. The outputs are unfilled, and their type is
the one to compute in.
"""

import math

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType, Shape
from tensorwire_server.ops.distance import ranges
from tensorwire_server.ops.distance.grad_on_numpy import fill_gradients
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.tile_on_numpy import (
    centred_tiles,
    fill_tile,
    make_symmetric,
    tile_scratch,
)
from tensorwire_server.ops.distance.tiling import PairTiling, block_of, extents, rows_of, stacked
from tensorwire_server.ops.streaming import Tile

# A tile's multiply-adds: enough to hide Python's part, and few enough to take milliseconds.
_LEAST_WORK, _MOST_WORK = 1 << 22, 1 << 26
# Between those limits, a call is cut into this many tiles, so that threads end together.
_TILES = 16
# With this many tiles each, threads still end nearly together.
_TILES_PER_THREAD = 4
# What a pair costs beyond its coordinates, in multiply-adds.
_PAIR_WORK = 16
# A gradient's tile holds a weight and a distance for each pair, which should stay in cache.
_GRADIENT_PAIRS = 1 << 18
# Each thread makes this many tiles' partial gradients before they are added up, in order.
_HELD_TILES = 4
# A gradient that adds up more than _SHORT_SUM tiles is summed in float64, if it has at most
# _SMALL_GRADIENT elements. A larger one has such long sums only in a call that takes minutes.
_SHORT_SUM, _SMALL_GRADIENT = 32, 1 << 21


def _tiling(
    metric: Metric, shape: Shape, features: int, most_pairs: float = math.inf
) -> PairTiling:
    pair_work = features * metric.cost + _PAIR_WORK
    work = min(max(math.prod(shape) * pair_work // _TILES, _LEAST_WORK), _MOST_WORK)
    return PairTiling(shape, features, int(min(work // pair_work, most_pairs)))


def distance_scratch(metric: Metric, shape: Shape, features: int, dtype: DType) -> int:
    """The bytes that each thread of `distances` takes."""
    tiling = _tiling(metric, shape, features)
    return tiling.elements * dtype.itemsize + tile_scratch(tiling.pairs, tiling.elements, features)


@kernel(cuda=".on_cuda")
def distances(ctx: Context, metric: Metric, x: Array, y: Array, out: Array) -> None:
    """Fills ``out``, which is (..., P, R)."""
    tiling = _tiling(metric, out.shape, x.shape[-1])
    centred = centred_tiles(ctx, metric, x, y, out)
    if centred and tiling.count >= _TILES_PER_THREAD * 2 * ctx.threads:
        # Each tile centres and packs its rows of y again, so twice the height halves that. No bit
        # depends on these tiles, and the scratch planned for array code covers them.
        tiling = PairTiling(out.shape, x.shape[-1], 2 * tiling.pairs, tiling.sizes[1] * x.shape[-1])

    def fill(task: slice) -> None:
        tile = tiling[task.start]
        blocks = block_of(x, tile, 0, out.dtype), block_of(y, tile, 1, out.dtype)
        if centred:
            centred(*blocks, stacked(out[tile]))
        else:
            fill_tile(ctx, metric, *blocks, stacked(out[tile]), tiling.sizes)

    ctx.parallel(tiling.count, 1, fill)
    make_symmetric(ctx, x, y, out)


def gradient_scratch(metric: Metric, shape: Shape, features: int, dtype: DType) -> int:
    """The bytes that each thread of `gradients` takes."""
    tiling = _tiling(metric, shape, features, _GRADIENT_PAIRS)
    held = (
        (min(_HELD_TILES, tiling.count) + 2) * tiling.elements + 3 * tiling.pairs
    ) * dtype.itemsize
    return held + tile_scratch(tiling.pairs, tiling.elements, features)


def totals_scratch(metric: Metric, shape: Shape, x: Shape, y: Shape) -> int:
    """The bytes that `gradients` takes once, for operands of shapes x and y."""
    tiling = _tiling(metric, shape, x[-1], _GRADIENT_PAIRS)
    sides = enumerate((x, y))
    return sum(8 * math.prod(own) for side, own in sides if _sums_in_float64(tiling, side, own))


def _sums_in_float64(tiling: PairTiling, side: int, shape: Shape) -> bool:
    return tiling.visits(shape, side) > _SHORT_SUM and math.prod(shape) <= _SMALL_GRADIENT


@kernel(cuda=".on_cuda")
def gradients(
    ctx: Context,
    metric: Metric,
    x: Array,
    y: Array,
    grad: Array,
    dx: Array | None,
    dy: Array | None,
) -> bool:
    """Fills those of ``dx`` and ``dy`` that are given. ``grad`` is (..., P, R), and p is not 0.

    Says whether every step stayed in range, by the test of `ranges.in_range`.
    """
    tiling = _tiling(metric, grad.shape, x.shape[-1], _GRADIENT_PAIRS)
    sums = {side: _Sum(tiling, side, out) for side, out in enumerate((dx, dy)) if out is not None}
    dtype = next(iter(sums.values())).out.dtype
    in_range = True

    def parts_of(tile: Tile) -> dict[int, Array]:
        nonlocal in_range
        blocks = block_of(x, tile, 0, dtype), block_of(y, tile, 1, dtype)
        weights = stacked(grad[tile].astype(dtype, order="C"))
        parts = {side: total.target(tile, blocks[side]) for side, total in sums.items()}
        fill_gradients(ctx, metric, *blocks, weights, parts.get(0), parts.get(1))
        finished = [parts[side] for side, total in sums.items() if total.in_place]
        if not ranges.in_range(ctx, dtype, blocks, finished):  # While they are in the cache.
            in_range = False
        return {side: total.over_copies(tile, parts[side]) for side, total in sums.items()}

    def add(tiles: list[Tile]) -> None:
        results = ctx.parallel(len(tiles), 1, lambda task: parts_of(tiles[task.start]))
        for tile, parts in zip(tiles, results, strict=True):
            for side, part in parts.items():
                sums[side].add(tile, part)

    for numbers in ctx.tiles(tiling.count, _HELD_TILES * ctx.threads):
        add([tiling[number] for number in range(numbers.start, numbers.stop)])
    for total in sums.values():
        total.finish()
    summed = [total.out for total in sums.values() if not total.in_place]
    return in_range and ranges.in_range(ctx, dtype, [], summed)


class _Sum:
    """The gradient of x (``side`` 0) or y (1), as a sum over tiles, in the tiles' order."""

    def __init__(self, tiling: PairTiling, side: int, out: Array) -> None:
        self.side = side
        self.out = self.total = out
        visits = tiling.visits(out.shape, side)
        self.broadcast = tuple(
            axis for axis, size in enumerate(tiling.sizes[:-2]) if size > out.shape[axis]
        )
        # Where no row gets a second term, the tiles write straight into the result.
        self.in_place = visits == 1 and not self.broadcast
        if _sums_in_float64(tiling, side, out.shape):
            self.total = np.zeros(out.shape, np.float64)
        elif not self.in_place:
            out.fill(0)

    def target(self, tile: Tile, block: Array) -> Array:
        """Where a tile writes its part."""
        return (
            stacked(rows_of(self.out, tile, self.side)) if self.in_place else np.empty_like(block)
        )

    def over_copies(self, tile: Tile, part: Array) -> Array:
        """A tile's part, summed over the matrices that are copies of one."""
        part = part.reshape(extents(tile[:-2]) + part.shape[1:])
        if self.broadcast:
            part = part.sum(self.broadcast, np.float64, keepdims=True).astype(part.dtype)
        return part

    def add(self, tile: Tile, part: Array) -> None:
        if not self.in_place:
            rows = rows_of(self.total, tile, self.side)
            rows += part

    def finish(self) -> None:
        if self.total is not self.out:
            self.out[...] = self.total
