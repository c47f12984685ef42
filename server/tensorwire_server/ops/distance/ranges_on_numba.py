"""Looks for extreme magnitudes, at the speed of memory."""

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import ranges

# In elements.
_PREFETCH_DISTANCE = 1024


@overrides(ranges.any_outside)
def any_outside(ctx: Context, limits: list[tuple[Array, float, float]]) -> bool:
    return any(_any_outside(array.reshape(-1), least, most) for array, least, most in limits)


@jit
def _any_outside(values: Array, least: float, most: float) -> bool:
    n = simd.lanes(values, 2)
    smallest, largest = (
        simd.splat(np.inf, simd.zeros(values, n)),
        simd.to_bits(simd.zeros(values, n)),
    )
    for at in range(0, values.size, n):
        simd.prefetch(values, at + _PREFETCH_DISTANCE)
        whole = at + n <= values.size
        size = abs(
            simd.load(values, at, n) if whole else simd.load_first(values, at, values.size - at, n)
        )
        smallest = simd.minimum(smallest, simd.select(size > 0, size, np.inf))
        largest = simd.maximum(largest, simd.to_bits(size))  # In bits, NaN is the largest of all.
    size = simd.bitcast(largest, smallest)
    return bool(simd.any_lane((smallest < least) | (size > most) | (size != size)))
