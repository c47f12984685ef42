"""Cuts one pass over an array into tiles, for the ops that memory bandwidth limits.

A kernel that works in place gets large tiles. Array code makes temporaries, and so does an operand
that has to be converted, so those get tiles that stay in the cache and in the allocator's hands.
"""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypedDict, TypeVar

from tensorwire_server.backends.context import Context
from tensorwire_server.backends.operand import Array, Shape

Tile: TypeAlias = tuple[slice, ...]
T = TypeVar("T")

# Sizes are in elements. A few float64 temporaries of this size fit in a core's own cache.
COPIED_TILE = 1 << 15
# Enough to fill a GPU, with temporaries well inside the scratch limit.
GPU_COPIED_TILE = 1 << 22
# A few milliseconds, after which a call can be cancelled.
DIRECT_TILE = 1 << 22
# Less than this is done before a second thread has woken.
MIN_RUN = 1 << 18
# A thread takes a run of neighbouring tiles. Runs are few and long, because two threads that write
# to one fresh huge page both wait for it to be cleared.
RUNS = 8


class TileScratch(TypedDict):
    thread_scratch: int
    gpu_scratch: int


def tile_scratch(size: int, width: int, bytes_per_element: int) -> TileScratch:
    """A plan's fields for the temporaries of a tile, in a pass over ``size`` elements."""
    return {
        "thread_scratch": min(size, max(width, COPIED_TILE)) * bytes_per_element,
        "gpu_scratch": min(size, max(width, GPU_COPIED_TILE)) * bytes_per_element,
    }


def stream(
    ctx: Context, shape: Shape, width: int, work: Callable[[Tile], object], *, converts: bool
) -> None:
    """Calls ``work`` on tiles that cover ``shape``, each index standing for ``width`` elements.

    A tile has a slice per axis, and is contiguous in a row-major array of that shape.
    """

    def run(tiles: Iterator[Tile]) -> None:
        for tile in tiles:
            work(tile)

    _runs(ctx, shape, width, converts, max(RUNS, 2 * ctx.threads), run)


def stream_sum(
    ctx: Context, shape: Shape, width: int, work: Callable[[Tile], Array], *, converts: bool
) -> Array:
    """`stream`, with the results summed in a fixed order. It holds up to `RUNS` partial sums."""
    total: Array = sum(_runs(ctx, shape, width, converts, RUNS, lambda run: sum(map(work, run))))  # type: ignore[assignment]
    return total


def _runs(
    ctx: Context,
    shape: Shape,
    width: int,
    converts: bool,
    runs: int,
    work: Callable[[Iterator[Tile]], T],
) -> list[T]:
    width = max(width, 1)
    total = math.prod(shape) * width
    if total == 0:
        return []
    if ctx.backend.device_memory is not None:
        # One launch reads all of a GPU's memory in some tens of milliseconds.
        run, size = total, GPU_COPIED_TILE if converts else total
    else:
        run = max(-(-total // runs), MIN_RUN)
        size = COPIED_TILE if converts or ctx.backend.name == "numpy" else min(run, DIRECT_TILE)

    # Tiles cut this axis, hold one index of those before it, and the whole of those after it.
    axis = next(
        (axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) * width <= size),
        len(shape) - 1,
    )
    step = max(size // (math.prod(shape[axis + 1 :]) * width), 1)
    cuts = -(-shape[axis] // step)
    count = math.prod(shape[:axis]) * cuts

    def tiles(numbers: slice) -> Iterator[Tile]:
        for number in range(numbers.start, numbers.stop):
            ctx.check()
            rest, cut = divmod(number, cuts)
            tile = [slice(cut * step, (cut + 1) * step)]
            for extent in reversed(shape[:axis]):
                rest, index = divmod(rest, extent)
                tile.insert(0, slice(index, index + 1))
            yield (*tile, *[slice(None)] * (len(shape) - axis - 1))

    return ctx.parallel(count, -(-count // -(-total // run)), lambda numbers: work(tiles(numbers)))
