"""Keeps cdist's gradients from overflowing or underflowing on the way to a result that does not.

The kernels compute in the result's type. That is safe while the coordinates are of ordinary size,
and then only a huge ``grad`` can overflow, which the result shows. Any other call is done again in
a wider type.
"""

from collections.abc import Iterable

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType

# Ordinary magnitudes are 0, or within this factor of 1, by item size. In float32 a difference is
# then 0 or between 2⁻⁶³ and 2⁴¹, so that its ratio to a distance is a normal number.
_ORDINARY = {4: 2.0**40, 8: 2.0**400}
# The elements looked at together, whose temporaries stay in cache.
_PIECE = 1 << 15


def in_range(ctx: Context, dtype: DType, rows: Iterable[Array], sums: Iterable[Array]) -> bool:
    """Whether the coordinates are ordinary, and the sums finite, for a gradient of ``dtype``."""
    reach, largest = _ORDINARY[dtype.itemsize], float(np.finfo(dtype).max)
    # Narrower types, and integers, hold only ordinary numbers.
    limits = [(array, 1 / reach, reach) for array in rows if array.dtype == dtype]
    return not any_outside(ctx, limits + [(array, 0.0, largest) for array in sums])


def is_finite(ctx: Context, array: Array) -> bool:
    flat = array.reshape(-1)
    return all(ctx.xp.isfinite(flat[at]).all() for at in ctx.tiles(flat.size, 32 * _PIECE))


@kernel(numba=".ranges_on_numba", cuda=".ranges_on_cuda")
def any_outside(ctx: Context, limits: list[tuple[Array, float, float]]) -> bool:
    """Whether an array has a NaN, or a magnitude other than 0 that is outside its two limits."""
    for array, least, most in limits:
        for at in ctx.tiles(array.size, _PIECE):
            size = np.abs(array.reshape(-1)[at])
            if not size.max() <= most or ((size < least) & (size > 0)).any():
                return True
    return False
