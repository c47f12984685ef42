"""Looks for extreme magnitudes, at the speed of memory."""

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import ranges
from tensorwire_server.ops.distance.micro import get

# Less than this many elements are done before a second thread has woken.
_TILE = 1 << 21


@overrides(ranges.any_outside)
def any_outside(ctx: Context, limits: list[tuple[Array, float, float]]) -> bool:
    def look(array: Array, least: float, most: float) -> bool:
        flat = array.reshape(-1)
        return any(ctx.parallel(flat.size, _TILE, lambda at: _any_outside(flat[at], least, most)))

    return any(look(*limited) for limited in limits)


@jit
def _any_outside(values: Array, least: float, most: float) -> bool:
    for at in range(0, values.size, simd.lanes(values)):
        size = abs(get(values, at, values.size - at))
        if simd.any_lane((size != size) | (size > most) | ((size < least) & (size > 0))):
            return True
    return False
