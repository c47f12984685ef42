"""The quantiser's passes over whole tensors, which `matmul` also uses.

A ``layout`` is a tensor's shape as ``(outer, channels, inner)``. ``limits`` is the ``max_abs`` of
each channel, as a float32 vector.
"""

import threading

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops.quantization import on_numpy
from tensorwire_server.ops.rules import FLOAT32
from tensorwire_server.ops.streaming import (
    DIRECT_TILE,
    Tile,
    TileScratch,
    stream,
    tile_scratch,
)

CODE_TYPES = ("int16", "int8")
# A tile in float32, and the array code's steps from there, also for as many limits.
BYTES_PER_ELEMENT = 32
# The temporaries of `check_finite` and `zero_as_infinity`.
BYTES_PER_CHECKED_LIMIT = 12


def code_type(name: str, word: str) -> DType:
    if word not in CODE_TYPES:
        raise InvalidArgumentError(f"{name} must be int16 or int8, got {word!r}")
    return np.dtype(word)


def scratch(size: int, channels: int) -> TileScratch:
    """What any of the passes needs: a tile's temporaries, and a value for each of its channels."""
    needs = tile_scratch(size, 1, BYTES_PER_ELEMENT, gpu_bytes=FLOAT32.itemsize)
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
    check_finite(ctx, name, limits)
    return limits


def check_finite(ctx: Context, name: str, limits: Array) -> None:
    if not (finite := ctx.xp.isfinite(limits)).all():
        raise InvalidArgumentError(
            f"{name} must be finite in float32 to be quantised, "
            f"got a magnitude of {abs(float(limits[finite.argmin()]))}"
        )


def zero_as_infinity(ctx: Context, limits: Array) -> Array:
    """Limits that give finite values a code of 0 where ``limits`` is 0 or subnormal."""
    # As bits, since a GPU may flush a subnormal number or not, depending on the instruction.
    bits = limits.view(np.int32)
    zero = (bits & on_numpy.MAGNITUDE) < on_numpy.LEAST_NORMAL
    divisors: Array = ctx.xp.where(zero, np.int32(on_numpy.INFINITY), bits).view(FLOAT32)
    return divisors


def encode(ctx: Context, x: Array, layout: Shape, limits: Array, dtype: DType) -> Array:
    codes = ctx.empty(Spec(x.shape, dtype))

    def work(tile: Tile) -> None:
        values = on_numpy.as_float32(ctx, x.reshape(layout)[tile])
        on_numpy.encode(ctx, values, limits[tile[1]], codes.reshape(layout)[tile])

    stream(ctx, layout, 1, work, converts=x.dtype != FLOAT32)
    return codes


def decode(ctx: Context, codes: Array, layout: Shape, limits: Array) -> Array:
    values = ctx.empty(Spec(codes.shape, FLOAT32))

    def work(tile: Tile) -> None:
        part = codes.reshape(layout)[tile]
        on_numpy.decode(ctx, part, limits[tile[1]], values.reshape(layout)[tile])

    stream(ctx, layout, 1, work, converts=False)
    return values
