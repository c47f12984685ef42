"""Batched matrix products in tiles, which bound the scratch and give every thread a share."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType, Shape
from tensorwire_server.ops.plan import TileScratch
from tensorwire_server.ops.streaming import Tile, Tiling, cut

# A tile's cost is its multiply-adds, and this many for each element that it reads or writes.
COST_PER_ELEMENT = 32
# Between less than it takes to wake a thread, and the longest that other calls should wait for a
# core. That is in float32, and float64 takes twice as long.
MIN_COST, MAX_COST = 1 << 23, 5 << 28
# The most that a tile's temporaries take. A GPU needs larger tiles to be busy.
TILE_BYTES, GPU_TILE_BYTES = 20 << 20, 192 << 20
# With nothing to convert a tile needs little, so that scratch does not limit the threads.
IN_PLACE_BYTES = 2 << 20
# Cutting the depth adds a pass over the sums, so it waits until it is this many times the rest.
DEPTH_BIAS = 8


@dataclass(frozen=True)
class Arithmetic:
    """How products are summed."""

    # ``product(ctx, x, y, dtype, out)`` multiplies one tile.
    product: Callable[[Context, Array, Array, DType, Array | None], Array]
    # The type that tiles are multiplied in, and the greatest depth that it may sum.
    dtype: DType
    max_depth: float
    # The type that the sums of several depths are added in.
    total: DType
    # ``finish(ctx, sums, out, tile)`` writes a tile of the result. The two may be one array.
    finish: Callable[[Context, Array, Array, Tile], None]


@kernel(numba=".product_on_numba", cuda=".product_on_cuda")
def tile_product(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    """``x @ y`` in the float type ``dtype``, written to ``out`` if that is given."""
    return through_blas(ctx, x.astype(dtype, copy=False), y.astype(dtype, copy=False), out)


def through_blas(ctx: Context, x: Array, y: Array, out: Array | None) -> Array:
    # NumPy's own loop for outer products is several times slower than a broadcast.
    matmul = blas.matmul if ctx.xp is np else ctx.xp.matmul
    result: Array = (ctx.xp.multiply if x.shape[-1] == 1 else matmul)(x, y, out=out)
    return result if out is None else out


def in_floats(dtype: DType, alpha: float) -> Arithmetic:
    def finish(ctx: Context, sums: Array, out: Array, tile: Tile) -> None:
        if alpha != 1 or sums is not out:
            ctx.xp.multiply(sums, dtype.type(alpha), out=out)

    return Arithmetic(tile_product, dtype, math.inf, dtype, finish)


def scratch(shape: Shape, depth: int, converts: bool, divisor: int) -> TileScratch:
    """For a result of ``shape``, as matrices."""
    *batch, rows, columns = shape
    untiled = math.prod(batch) * _bytes(rows, columns, depth, 8)
    on_cpu = TILE_BYTES if converts else IN_PLACE_BYTES
    return {
        "thread_scratch": min(untiled, on_cpu // divisor),
        "gpu_scratch": min(untiled, GPU_TILE_BYTES // divisor),
    }


def multiply(ctx: Context, x: Array, y: Array, out: Array, arithmetic: Arithmetic) -> None:
    """``out = x @ y``, for `merged` arrays. The operands may be transposed, and of any type."""
    (*batch, rows, columns), depth = out.shape, x.shape[-1]
    in_place = x.dtype == y.dtype == out.dtype == arithmetic.total
    count, height, width, step = _tile_shape(ctx, out, depth, arithmetic, in_place)
    batches, down, across = Tiling(tuple(batch), count), -(-rows // height), -(-columns // width)

    def tile_of(number: int) -> Tile:
        rest, j = divmod(number, across)
        b, i = divmod(rest, down)
        return *batches[b], slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)

    def sums(tile: Tile, depths: slice, into: Array | None = None) -> Array:
        def part(start: int, into: Array | None) -> Array:
            ctx.check()
            k = slice(start, min(start + step, depths.stop))
            left, right = cut(x, (*tile[:-1], k)), cut(y, (*tile[:-2], k, tile[-1]))
            return arithmetic.product(ctx, left, right, arithmetic.dtype, into)

        total = part(depths.start, into)
        for start in range(depths.start + step, depths.stop, step):
            total = total.astype(arithmetic.total, copy=False)
            total += part(start, None).astype(arithmetic.total, copy=False)
        return total

    def whole_depth(numbers: slice) -> None:
        target = out[tile := tile_of(numbers.start)]
        into = target if out.dtype == arithmetic.total else None
        arithmetic.finish(ctx, sums(tile, slice(0, depth), into), target, tile)

    tiles = len(batches) * down * across
    if tiles >= ctx.threads or step >= depth:
        ctx.parallel(tiles, 1, whole_depth)
    else:  # A small result of a long sum: threads share the depth.
        share = step * -(-depth // (step * ctx.threads))
        for tile in map(tile_of, range(tiles)):
            parts = ctx.parallel(depth, share, functools.partial(sums, tile))
            total = np.zeros(parts[0].shape, arithmetic.total)
            while parts:
                total += parts.pop().astype(arithmetic.total, copy=False)
            arithmetic.finish(ctx, total, out[tile], tile)


def merged(x: Array, y: Array, out: Array) -> tuple[Array, Array, Array]:
    """Views of one rank with as few batch axes as possible, and at least one. None is empty."""
    if y.size == math.prod(y.shape[-2:]) and x.flags.c_contiguous:  # The batch is only more rows.
        x, y, out = (array.reshape(1, -1, array.shape[-1]) for array in (x, y, out))
        return x, y, out
    x_batch, y_batch = ((1,) * (out.ndim - array.ndim) + array.shape[:-2] for array in (x, y))
    extents = [(1, 1)]
    for a, b in zip(x_batch, y_batch, strict=True):
        last_a, last_b = extents[-1]
        if a * b == 1 or last_a * last_b == 1 or (a == 1, b == 1) == (last_a == 1, last_b == 1):
            extents[-1] = a * last_a, b * last_b
        else:
            extents.append((a, b))
    return (
        x.reshape(*(a for a, _ in extents), *x.shape[-2:]),
        y.reshape(*(b for _, b in extents), *y.shape[-2:]),
        out.reshape(*map(max, extents), *out.shape[-2:]),
    )


def _bytes(rows: int, columns: int, depth: int, itemsize: int) -> int:
    """Both operands converted, and a product, its widened copy, and their running total."""
    return (rows + columns) * depth * itemsize + rows * columns * 3 * 8


def _cost(rows: int, columns: int, depth: int) -> int:
    return rows * columns * depth + COST_PER_ELEMENT * ((rows + columns) * depth + rows * columns)


def _tile_shape(
    ctx: Context, out: Array, depth: int, arithmetic: Arithmetic, in_place: bool
) -> tuple[int, int, int, int]:
    """The matrices, rows, columns and depth of a tile."""
    *batch, rows, columns = out.shape
    on_gpu = ctx.backend.device_memory is not None
    share = math.prod(batch) * _cost(rows, columns, depth) / ctx.threads
    longest = MAX_COST * 4 // arithmetic.dtype.itemsize
    max_cost = math.inf if on_gpu else min(max(share, MIN_COST), longest)
    max_bytes = GPU_TILE_BYTES if on_gpu else IN_PLACE_BYTES if in_place else TILE_BYTES
    max_bytes //= ctx.tile_divisor

    def room(rows: int, columns: int, step: int) -> float:
        """How many matrices of this size fit in a tile."""
        if not in_place:
            nbytes = _bytes(rows, columns, step, arithmetic.dtype.itemsize)
        elif on_gpu:  # CuPy copies what is strided, and has a product and a sum of its own.
            nbytes = ((rows + columns) * step + 2 * rows * columns) * out.itemsize
        else:  # A product to add, if the depth is cut, and a total where threads share that.
            nbytes = 2 * rows * columns * out.itemsize if step < depth else 1
        return min(max_cost / _cost(rows, columns, step), max_bytes / nbytes)

    step = -(-depth // max(math.ceil(depth / arithmetic.max_depth), 1))
    while room(rows, columns, step) < 1:
        if step > DEPTH_BIAS * max(rows, columns):
            step = -(-step // 2)
        elif rows >= columns:
            rows = -(-rows // 2)
        else:
            columns = -(-columns // 2)
    return int(room(rows, columns, step)), rows, columns, step
