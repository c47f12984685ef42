"""The two search kernels, for both CPU back ends. A GPU overrides them whole.

Each gets at least one query and one eligible row, and returns arrays of its back end. Rows come
nearest first by their rounded distance, then by lower index, with NaN last.
"""

import numpy as np

from tensorwire_server.backends.context import Context
from tensorwire_server.backends.dispatch import kernel
from tensorwire_server.backends.operand import Array
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.select_on_numpy import Matches, shortlist
from tensorwire_server.ops.search.sweep import Sweep


@kernel
def nearest(ctx: Context, search: Search, k: int) -> tuple[Array, Array]:
    """The distances and indices, both (Q, k). Every query has at least ``k >= 1`` rows to take."""
    shape = (search.queries.shape[0], k)
    distances, indices = np.empty(shape, search.dtype), np.empty(shape, np.int64)
    sweep = Sweep(ctx, search)

    def answer(ctx: Context, block: slice) -> None:
        best = shortlist(ctx, block.stop - block.start, k)
        sweep.run(ctx, block, best, k)
        distances[block], indices[block] = best.ranked(ctx)

    sweep.blocks(ctx, k, answer)
    return distances, indices


@kernel
def within(ctx: Context, search: Search, radius: float) -> tuple[Array, Array, Array]:
    """The distances and indices of the rows at a rounded distance of at most ``radius``, which is
    not rounded, and the Q + 1 offsets. Their memory is claimed through ``ctx.reserve``."""
    offsets = np.zeros(search.queries.shape[0] + 1, np.int64)
    sweep = Sweep(ctx, search)

    def answer(ctx: Context, block: slice) -> tuple[Array, Array]:
        matches = Matches(ctx, block.stop - block.start, radius)
        sweep.run(ctx, block, matches, 0)
        distances, indices, offsets[1:][block] = matches.ranked(ctx)
        return distances, indices

    distances, indices = zip(*sweep.blocks(ctx, 1, answer), strict=True)
    np.cumsum(offsets, out=offsets)
    return np.concatenate(distances, dtype=search.dtype), np.concatenate(indices), offsets
