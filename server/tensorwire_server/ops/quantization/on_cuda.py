"""Launches the quantiser's kernels."""

from threading import Lock

import numpy as np

from tensorwire_server.backends.cuda.kernel import WARP, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.quantization import on_numpy
from tensorwire_server.ops.quantization.on_numpy import INFINITY, LEAST_NORMAL, MAGNITUDE, top_code

THREADS = 256
# The float32 numbers in one load.
PACK = 4
# The loads that a thread has in flight while it makes or reads codes.
ROUNDS = 4
# The loads that a thread makes before it publishes a maximum, which keeps atomics rare.
LOADS = 32
# From here on, threads that share a run of one channel still read whole memory sectors.
LONG_INNER = 16

SOURCE = Source(
    __file__,
    "quantize.cu",
    THREADS=THREADS,
    ROUNDS=ROUNDS,
    LOADS=LOADS,
    MAGNITUDE=MAGNITUDE,
    INFINITY_BITS=INFINITY,
    LEAST_NORMAL=LEAST_NORMAL,
)
TO_FLOAT32 = Kernel(SOURCE, "to_float32", (np.uint16, np.uint64))
TO_FLOAT64 = Kernel(SOURCE, "to_float64")
RUN_MAXIMA = Kernel(SOURCE, "run_maxima")
COLUMN_MAXIMA = Kernel(SOURCE, "column_maxima")
ENCODE = Kernel(SOURCE, "encode", (np.int16, np.int8))
DECODE = Kernel(SOURCE, "decode", (np.int16, np.int8))


@overrides(on_numpy.as_float32)
def as_float32(ctx: Context, x: Array) -> Array:
    if x.dtype not in (np.float16, np.float64):  # No NaN or subnormal number is converted.
        return x.astype(np.float32, copy=False)
    bits = x.view(f"u{x.itemsize}")
    out: Array = ctx.xp.empty(x.shape, np.uint32)
    TO_FLOAT32[bits.dtype](ctx, blocks(x.size, THREADS * PACK), THREADS, bits, x.size, out)
    return out.view(np.float32)


@overrides(on_numpy.as_float64)
def as_float64(ctx: Context, x: Array) -> Array:
    out: Array = ctx.xp.empty(x.shape, np.float64)
    TO_FLOAT64(ctx, blocks(x.size, THREADS), THREADS, x, x.size, out)
    return out


@overrides(on_numpy.raise_maxima)
def raise_maxima(ctx: Context, x: Array, ceiling: int, found: Array, merging: Lock) -> None:
    (outer, channels, inner), bits = x.shape, x.view(np.int32)
    if inner >= LONG_INNER:
        lanes = min(1 << (inner // PACK).bit_length() - 1, WARP)
        runs, pieces = outer * channels, blocks(inner, lanes * LOADS * PACK)
        grid = blocks(runs * pieces * lanes, THREADS)
        RUN_MAXIMA(ctx, grid, THREADS, bits, runs, channels, inner, pieces, lanes, ceiling, found)
    else:
        # A multiple of the pack keeps every load aligned.
        stride = min(blocks(outer, LOADS * PACK) * PACK, outer) * channels * inner
        grid = blocks(stride, THREADS * PACK)
        COLUMN_MAXIMA(ctx, grid, THREADS, bits, x.size, channels, inner, stride, ceiling, found)


@overrides(on_numpy.encode)
def encode(ctx: Context, x: Array, limits: Array, codes: Array) -> None:
    _apply(ctx, ENCODE, codes, x, limits, codes)


@overrides(on_numpy.decode)
def decode(ctx: Context, codes: Array, limits: Array, out: Array) -> None:
    _apply(ctx, DECODE, codes, codes, limits, out)


def _apply(ctx: Context, kernel: Kernel, codes: Array, x: Array, limits: Array, out: Array) -> None:
    grid = blocks(x.size, ROUNDS * THREADS * PACK)
    kernel[codes.dtype](ctx, grid, THREADS, x, x.size, limits, *x.shape[1:], top_code(codes), out)
