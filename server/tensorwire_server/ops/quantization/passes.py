"""The quantiser's passes over whole tensors, which `matmul` also uses.

A ``layout`` is a tensor's shape as ``(outer, channels, inner)``. ``limits`` is the ``max_abs`` of
each channel, as a float32 vector.
"""

import math
import threading

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops.plan import TileScratch
from tensorwire_server.ops.quantization import on_numpy
from tensorwire_server.ops.rules import FLOAT32
from tensorwire_server.ops.streaming import DIRECT_TILE, Tile, stream, tile_scratch

CODE_TYPES = ("int16", "int8")
# A tile in float32, and the array code's steps from there, also for as many limits.
BYTES_PER_ELEMENT = 32
# On a GPU, a tile in float32 and in float64.
GPU_BYTES_PER_ELEMENT = 12
# The temporaries of `encode_finite`.
BYTES_PER_CHECKED_LIMIT = 32
# The top code divided by a smaller limit could overflow float32, so such a channel is scaled up.
TINY_LIMIT = 2.0**-112


def code_type(name: str, word: str) -> DType:
    if word not in CODE_TYPES:
        raise InvalidArgumentError(f"{name} must be int16 or int8, got {word!r}")
    return np.dtype(word)


def scratch(size: int, channels: int) -> TileScratch:
    """What any of the passes needs: a tile's temporaries, and a value for each of its channels."""
    needs = tile_scratch(size, 1, BYTES_PER_ELEMENT, GPU_BYTES_PER_ELEMENT)
    needs["thread_scratch"] += min(channels, DIRECT_TILE) * FLOAT32.itemsize
    return needs


def given_limits(ctx: Context, max_abs: Operand) -> Array:
    """A copy of the caller's ``max_abs``."""
    limits = max_abs.load(ctx).reshape(-1)
    return limits.copy() if limits.dtype == FLOAT32 else on_numpy.as_float32(ctx, limits)


def largest(ctx: Context, x: Array, layout: Shape, *, skip_nan: bool = True) -> Array:
    """The largest magnitude in each channel."""
    # Magnitudes are compared as integers, whose order is the same, with NaN last.
    found: Array = ctx.xp.zeros(layout[1], np.int32)
    ceiling = on_numpy.INFINITY if skip_nan else on_numpy.MAGNITUDE
    merging = threading.Lock()

    def work(tile: Tile) -> None:
        values = on_numpy.as_float32(ctx, x.reshape(layout)[tile])
        on_numpy.raise_maxima(ctx, values, ceiling, found[tile[1]], merging)

    stream(ctx, layout, 1, work, converts=x.dtype != FLOAT32)
    return found.view(FLOAT32)


def finite_largest(ctx: Context, name: str, x: Array, layout: Shape) -> Array:
    """`largest`, for values that may be neither NaN nor infinite."""
    limits = largest(ctx, x, layout, skip_nan=False)
    check_finite(name, limits)
    return limits


def check_finite(name: str, limits: Array) -> None:
    for extreme in (limits.max(), limits.min()) if limits.size else ():
        if not math.isfinite(magnitude := abs(float(extreme))):
            raise InvalidArgumentError(
                f"{name} must be finite in float32 to be quantised, got a magnitude of {magnitude}"
            )


def encode_finite(ctx: Context, x: Array, layout: Shape, limits: Array, dtype: DType) -> Array:
    """`encode` for finite values, with codes of 0 where a limit is 0 or subnormal."""
    if x.size == 0 or float(limits.min()) >= TINY_LIMIT:
        return encode(ctx, x, layout, limits, dtype)
    # In float64, since a GPU may flush a subnormal float32 or not, depending on the instruction.
    xp, wide = ctx.xp, on_numpy.as_float64(ctx, limits)
    wide = xp.where(xp.abs(wide) < float(np.finfo(FLOAT32).smallest_normal), np.inf, wide)
    if not (tiny := xp.abs(wide) < TINY_LIMIT).any():
        return encode(ctx, x, layout, on_numpy.as_float32(ctx, wide), dtype)
    factors = xp.where(tiny, 1 / TINY_LIMIT, 1.0)
    return encode(ctx, x, layout, on_numpy.as_float32(ctx, wide * factors), dtype, factors)


def encode(
    ctx: Context, x: Array, layout: Shape, limits: Array, dtype: DType, factors: Array | None = None
) -> Array:
    """Paddle-Lite's codes, of each channel times its float64 factor if those are given."""
    codes = ctx.empty(Spec(x.shape, dtype))

    def work(tile: Tile) -> None:
        values = on_numpy.as_float32(ctx, x.reshape(layout)[tile])
        if factors is not None:
            values = on_numpy.as_float64(ctx, values)
            values *= factors[tile[1], None]
            values = on_numpy.as_float32(ctx, values)
        on_numpy.encode(ctx, values, limits[tile[1]], codes.reshape(layout)[tile])

    stream(ctx, layout, 1, work, converts=x.dtype != FLOAT32 or factors is not None)
    return codes


def decode(ctx: Context, codes: Array, layout: Shape, limits: Array) -> Array:
    values = ctx.empty(Spec(codes.shape, FLOAT32))

    def work(tile: Tile) -> None:
        part = codes.reshape(layout)[tile]
        on_numpy.decode(ctx, part, limits[tile[1]], values.reshape(layout)[tile])

    stream(ctx, layout, 1, work, converts=False)
    return values
