"""Looks for extreme magnitudes, and downloads one flag."""

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import ranges
from tensorwire_server.ops.distance.rows_on_cuda import STRIDING_BLOCKS, THREADS

FLAG_OUTSIDE = Kernel(Source(__file__, "ranges.cu", THREADS=THREADS), "flag_outside", FLOATS)


@overrides(ranges.any_outside)
def any_outside(ctx: Context, limits: list[tuple[Array, float, float]]) -> bool:
    flag = ctx.xp.zeros(1, np.int32)
    for array, least, most in limits:
        grid = min(blocks(array.size, THREADS), STRIDING_BLOCKS)
        FLAG_OUTSIDE[array.dtype](ctx, grid, THREADS, array, array.size, least, most, flag)
    return bool(flag[0])
