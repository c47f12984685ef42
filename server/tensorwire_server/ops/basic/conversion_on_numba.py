"""Converts between float types in one pass, which also looks for overflow."""

from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.basic import conversion
from tensorwire_server.ops.streaming import Tile, stream

LANES = 16


@overrides(conversion.convert)
def convert(ctx: Context, x: Array, out: Array) -> bool:
    pair = x.dtype.name, out.dtype.name
    # Numba has no float16, so those go as their bits.
    if pair == ("float64", "float32"):
        function, source, target = _to_single, x, out
    elif pair == ("float32", "float16") and simd.HAS_HALVES:
        function, source, target = _to_half, x, out.view(np.uint16)
    elif pair == ("float16", "float32"):
        function, source, target = _from_half, x.view(np.uint16), out
    else:
        return conversion.convert.default(ctx, x, out)
    fits = []

    def work(tile: Tile) -> None:
        fits.append(function(source[tile], target[tile]))

    stream(ctx, x.shape, 1, work, converts=False)
    return all(fits)


@inline
def _overflows(values: Any, least_overflowing: float) -> Any:
    return (abs(values) >= least_overflowing) & (abs(values) < np.inf)


@jit
def _to_single(x: Array, out: Array) -> bool:
    lost = False
    for at in range(0, len(x), LANES):
        values = simd.load_first(x, at, len(x) - at, LANES)
        # From halfway between the largest number and the next power of two, rounding goes up.
        lost |= simd.any_lane(_overflows(values, 2.0**128 - 2.0**103))
        simd.store_first(out, at, len(x) - at, simd.convert(values, out))
    return not lost


@jit
def _to_half(x: Array, out: Array) -> bool:
    lost = False
    for at in range(0, len(x), LANES):
        values = simd.load_first(x, at, len(x) - at, LANES)
        lost |= simd.any_lane(_overflows(values, 2.0**16 - 2.0**4))
        if at + LANES <= len(x):
            simd.store(out, at, simd.to_half(values))
        else:
            simd.store_first(out, at, len(x) - at, simd.to_half(values))
    return not lost


@jit
def _from_half(x: Array, out: Array) -> bool:
    whole = len(x) - len(x) % LANES
    for at in range(0, whole, LANES):
        simd.store(out, at, simd.from_half(simd.load(x, at, LANES)))
    rest = simd.load_first(x, whole, len(x) - whole, LANES)
    simd.store_first(out, whole, len(x) - whole, simd.from_half(rest))
    return True
