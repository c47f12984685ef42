"""Cuts one pass over an array into tiles, for the ops that memory bandwidth limits.

A kernel that works in place gets large tiles. Array code makes temporaries, and so does an operand
that has to be converted, so those get tiles that stay in the cache and in the allocator's hands.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.plan import TileScratch

Tile: TypeAlias = tuple[slice, ...]
T = TypeVar("T")

# Sizes are in elements. A few float64 temporaries of this size fit in a core's own cache.
COPIED_TILE = 1 << 15
# Enough to fill a GPU, with temporaries well inside the scratch limit.
GPU_COPIED_TILE = 1 << 22
# A few milliseconds, after which a call can be cancelled.
DIRECT_TILE = 1 << 22
# Less than this is done before a second thread has woken.
MIN_SHARE = 1 << 18
# A thread takes a share: some neighbouring tiles. Shares are few and long, because two threads that
# write to one fresh huge page both wait for it to be cleared.
SHARES = 8


class Tiling:
    """A shape that is not empty, cut into tiles of up to ``size`` indices, and at least one.

    A tile has a slice per axis, and is contiguous in a row-major array of that shape.
    """

    def __init__(self, shape: Shape, size: int) -> None:
        # Tiles cut one axis. They hold one index of those before it, and all of those after it.
        axis, inner = len(shape) - 1, 1
        while axis > 0 and inner * shape[axis] <= size:
            axis, inner = axis - 1, inner * shape[axis]
        self._step = max(size // inner, 1)
        self._cuts = -(-shape[axis] // self._step)
        self._before = shape[:axis]
        self._after = (slice(None),) * (len(shape) - axis - 1)

    def __len__(self) -> int:
        return math.prod(self._before) * self._cuts

    def __getitem__(self, number: int) -> Tile:
        rest, nth = divmod(number, self._cuts)
        tile = (slice(nth * self._step, (nth + 1) * self._step), *self._after)
        for extent in reversed(self._before):
            rest, index = divmod(rest, extent)
            tile = (slice(index, index + 1), *tile)
        return tile


def tile_scratch(size: int, width: int, cpu_bytes: int, gpu_bytes: int) -> TileScratch:
    """A plan's fields for a pass over ``size`` elements, given a tile's bytes per element."""
    return {
        "thread_scratch": min(size, max(width, COPIED_TILE)) * cpu_bytes,
        "gpu_scratch": min(size, max(width, GPU_COPIED_TILE)) * gpu_bytes,
    }


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """``shape`` with the axes before ``axis`` merged, and those after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def cut(array: Array, tile: Tile) -> Array:
    """An operand's part of a tile, with broadcast axes left at length 1."""
    pairs = zip(tile, array.shape, strict=True)
    return array[tuple(indices if extent > 1 else slice(None) for indices, extent in pairs)]


def stream(
    ctx: Context, shape: Shape, width: int, work: Callable[[Tile], object], *, converts: bool
) -> None:
    """Calls ``work`` on tiles that cover ``shape``, each index standing for ``width`` elements."""
    if 0 < math.prod(shape) * (width or 1) <= COPIED_TILE:  # One tile, on any back end.
        work((slice(0, shape[0]),) + (slice(None),) * (len(shape) - 1))
        return

    def work_through(tiles: Iterator[Tile]) -> None:
        for tile in tiles:
            work(tile)

    _in_shares(ctx, shape, width, converts, max(SHARES, 2 * ctx.threads), work_through)


def stream_sum(
    ctx: Context, shape: Shape, width: int, work: Callable[[Tile], Array], *, converts: bool
) -> Array:
    """`stream`, with the results summed in a fixed order. It holds up to `SHARES` partial sums."""

    def work_through(tiles: Iterator[Tile]) -> Array:
        return functools.reduce(operator.iadd, map(work, tiles))

    return functools.reduce(
        operator.iadd, _in_shares(ctx, shape, width, converts, SHARES, work_through)
    )


def _in_shares(
    ctx: Context,
    shape: Shape,
    width: int,
    converts: bool,
    shares: int,
    work: Callable[[Iterator[Tile]], T],
) -> list[T]:
    width = max(width, 1)
    total = math.prod(shape) * width
    if total == 0:
        return []
    if ctx.backend.device_memory is not None:
        # One launch reads all of a GPU's memory in some tens of milliseconds.
        share, size = total, GPU_COPIED_TILE if converts else total
    else:
        share = max(-(-total // shares), MIN_SHARE)
        size = COPIED_TILE if converts or ctx.backend.name == "numpy" else min(share, DIRECT_TILE)

    tiling = Tiling(shape, size // width)

    def tiles(numbers: slice) -> Iterator[Tile]:
        for number in range(numbers.start, numbers.stop):
            ctx.check()
            yield tiling[number]

    per_share = -(-len(tiling) // -(-total // share))
    return ctx.parallel(len(tiling), per_share, lambda numbers: work(tiles(numbers)))
