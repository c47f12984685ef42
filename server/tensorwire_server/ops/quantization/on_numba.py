"""The quantiser in vectors, at memory speed for channels along any axis.

A tile is a sequence of rows. Where ``inner`` is 1, a row runs across the channels and each lane has
its own factor. Otherwise a row lies within one channel.
"""

from threading import Lock
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.quantization import on_numpy
from tensorwire_server.ops.quantization.on_numpy import INFINITY, LEAST_NORMAL, MAGNITUDE, top_code

LANES = simd.REGISTER_BYTES // 4
# In elements: far enough ahead to cover the latency of memory.
PREFETCH_DISTANCE = 1024
# A core reads a third faster from several places at once, if each lasts for a page or more.
STREAMS, LONG_ROW = 4, 4096
# Floats near 1.5 * 2^23 are 1 apart, so adding it rounds half to even, and leaves the integer in
# the low bits, in two's complement.
ROUNDER = 1.5 * 2**23


@overrides(on_numpy.raise_maxima)
def raise_maxima(ctx: Context, x: Array, ceiling: int, found: Array, merging: Lock) -> None:
    maxima = _maxima(x.view(np.int32), ceiling)
    with merging:
        np.maximum(found, maxima, out=found)


@overrides(on_numpy.encode)
def encode(ctx: Context, x: Array, limits: Array, codes: Array) -> None:
    _encode(x, limits, top_code(codes), codes)


@overrides(on_numpy.decode)
def decode(ctx: Context, codes: Array, limits: Array, out: Array) -> None:
    _decode(codes, limits, top_code(codes), out)


@inline
def _row_length(x: Array) -> int:
    length: int = x.shape[1] if x.shape[2] == 1 else x.shape[2]
    return length


@inline
def _magnitudes(bits: Any, ceiling: int) -> Any:
    magnitudes = bits & MAGNITUDE
    return simd.select(magnitudes > ceiling, 0, magnitudes)


@jit
def _maxima(x: Array, ceiling: int) -> Array:
    channels, length = x.shape[1], _row_length(x)
    maxima = np.zeros(channels + LANES, np.int32)
    whole, channel = length - length % LANES, 0
    stride = length // (STREAMS * LANES) * LANES if length >= LONG_ROW else 0
    for at in range(0, x.size, length):
        simd.prefetch(x, at + length + PREFETCH_DISTANCE)
        rest = _magnitudes(simd.load_first(x, at + whole, length - whole), ceiling)
        if x.shape[2] == 1:
            for j in range(0, whole, LANES):
                simd.prefetch(x, at + j + PREFETCH_DISTANCE)
                found = _magnitudes(simd.load(x, at + j), ceiling)
                simd.store(maxima, j, simd.maximum(found, simd.load(maxima, j)))
            simd.store(maxima, whole, simd.maximum(rest, simd.load(maxima, whole)))
        else:
            for j in range(0, stride, LANES):
                for stream in range(STREAMS):
                    found = _magnitudes(simd.load(x, at + stream * stride + j), ceiling)
                    rest = simd.maximum(rest, found)
            for j in range(STREAMS * stride, whole, LANES):
                simd.prefetch(x, at + j + PREFETCH_DISTANCE)
                rest = simd.maximum(rest, _magnitudes(simd.load(x, at + j), ceiling))
            maxima[channel] = max(maxima[channel], simd.max_lanes(rest))
            channel = channel + 1 if channel + 1 < channels else 0
    return maxima[:channels]


@inline
def _cleaned(values: Any) -> Any:
    """NaN as the infinity of its sign, and subnormal numbers and -0 as +0."""
    bits = simd.bitcast(values, np.int32)
    magnitudes = bits & MAGNITUDE
    kept = simd.minimum(magnitudes, INFINITY) | (bits ^ magnitudes)
    return simd.bitcast(simd.select(magnitudes < LEAST_NORMAL, 0, kept), np.float32)


@inline
def _scales(limits: Any, top: np.float32) -> Any:
    # Times +inf a negative value gives -inf, and zero gives NaN, which gets the top code.
    scales = top / _cleaned(limits)
    return simd.select(scales == -np.inf, np.inf, scales)


@inline
def _codes(values: Any, scales: Any, top: np.float32) -> Any:
    clamped = simd.maximum(simd.minimum(_cleaned(values) * scales, top), -top)
    return simd.bitcast(clamped + ROUNDER, np.int32)


@inline
def _steps(limits: Any, top: np.float32) -> Any:
    return limits / top


@inline
def _values(codes: Any, steps: Any, top: np.float32) -> Any:
    return simd.convert(codes, np.float32) * steps


@inline
def _apply(
    factors_of: Any, step: Any, x: Array, limits: Array, top: np.float32, out: Array
) -> None:
    """``out = step(x, factors_of(limits))``, with each element's own channel."""
    channels, length = x.shape[1], _row_length(x)
    factors = np.empty(channels + LANES, np.float32)
    for c in range(0, channels, LANES):
        simd.store(factors, c, factors_of(simd.load_first(limits, c, channels - c), top))

    across, channel = x.shape[2] == 1, 0
    for at in range(0, x.size, length):
        # A partial store is slow, so a row spills into the next, which is written after it.
        whole = min(length, x.size - at - LANES + 1)
        same = simd.broadcast(factors, channel)
        j = 0
        while j < whole:
            simd.prefetch(x, at + j + PREFETCH_DISTANCE)
            factor = simd.load(factors, j) if across else same
            results = step(simd.load(x, at + j, LANES), factor, top)
            simd.store(out, at + j, simd.convert(results, out))
            j += LANES
        if j < length:
            factor = simd.load(factors, j) if across else same
            results = step(simd.load_first(x, at + j, length - j, LANES), factor, top)
            simd.store_first(out, at + j, length - j, simd.convert(results, out))
        channel = channel + 1 if channel + 1 < channels else 0


@jit
def _encode(x: Array, limits: Array, top: np.float32, codes: Array) -> None:
    _apply(_scales, _codes, x, limits, top, codes)


@jit
def _decode(codes: Array, limits: Array, top: np.float32, out: Array) -> None:
    _apply(_steps, _values, codes, limits, top, out)
