"""The one form that every kind of code takes before a kernel sees it, and the tiling of work."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, DType, Spec
from tensorwire_server.ops.streaming import GPU_COPIED_TILE

# Work is counted in elements. A step costs its row's features, and this much for itself.
STEP_COST = 16
# A few hundred microseconds of a kernel, and a few MiB where array code gathers the rows.
CPU_TILE = 1 << 20
# Less than this is done about as soon as a second thread has woken.
SHARED_FROM = 4 * CPU_TILE
# Some milliseconds of a GPU, where nothing is copied.
GPU_TILE = 1 << 30
# The most copies of a tile's elements that any back end holds at once.
TILE_COPIES = 4


class Steps(NamedTuple):
    """A row per sample: its nodes (int64), padded with -1, and its bits (uint8), padded with 0.

    Every node is below ``bound``. A code without any step has the shape (0, 0).
    """

    nodes: Array
    bits: Array
    bound: int

    def of(self, samples: slice) -> "Steps":
        return Steps(self.nodes[samples], self.bits[samples], self.bound)


def tile_size(ctx: Context, cost: int, *, copies: bool) -> int:
    """How many items of ``cost`` elements make a tile. ``copies`` means temporaries."""
    on_cpu = ctx.backend.device_memory is None
    elements = CPU_TILE if on_cpu else GPU_COPIED_TILE if copies else GPU_TILE
    return max(1, elements // ctx.tile_divisor // max(cost, 1))


def spread(
    ctx: Context, count: int, cost: int, work: Callable[[slice], None], *, copies: bool = False
) -> None:
    """Runs ``work`` on tiles of ``count`` items, which each cost ``cost`` elements."""
    size = tile_size(ctx, cost, copies=copies)
    if ctx.backend.device_memory is None and count * cost >= SHARED_FROM:
        ctx.parallel(count, size, work)
    else:
        for tile in ctx.tiles(count, size):
            work(tile)


def copy_as(ctx: Context, array: Array, dtype: DType) -> Array:
    """A fresh copy. Most of its cost is in new pages, which the threads share out."""
    result = ctx.empty(Spec(array.shape, dtype))
    source, target = array.ravel(), result.ravel()

    def copy(tile: slice) -> None:
        target[tile] = source[tile]

    spread(ctx, array.size, 1, copy)
    return result


def by_samples(
    ctx: Context,
    kernel: Callable[..., None],
    steps: Steps,
    dtype: DType,
    by_node: Sequence[Array | None],
    by_sample: Sequence[Array | None],
) -> None:
    """Calls ``kernel(ctx, steps, *by_node, *by_sample)`` on tiles of samples, all in ``dtype``.

    An output goes in ``by_sample``, and has that type already.
    """
    tables = [table for table in by_node if table is not None]
    foreign_table = any(table.dtype != dtype for table in tables)

    def convert(arrays: Sequence[Array | None], rows: slice | Array) -> list[Array | None]:
        return [a if a is None else a[rows].astype(dtype, copy=False) for a in arrays]

    def work(tile: slice) -> None:
        part = steps.of(tile)
        rows: slice | Array = slice(None)
        # A long table is never converted whole: each step gets a copy of its own row.
        if foreign_table and len(tables[0]) > part.nodes.size:
            rows = part.nodes.ravel()
            places = ctx.xp.arange(rows.size).reshape(part.nodes.shape)
            part = Steps(ctx.xp.where(part.nodes < 0, -1, places), part.bits, rows.size)
        kernel(ctx, part, *convert(by_node, rows), *convert(by_sample, tile))

    samples, width = steps.nodes.shape
    features = sum(table.shape[1] for table in tables if table.ndim == 2)
    copies = foreign_table or any(a is not None and a.dtype != dtype for a in by_sample)
    spread(ctx, samples, width * (features + STEP_COST), work, copies=copies)
