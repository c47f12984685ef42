"""The two search kernels, for both CPU back ends. A GPU overrides them whole.

Each gets at least one query and one eligible row, and returns arrays of its back end. Rows come
nearest first by their rounded distance, then by lower index, with NaN last.
"""

import math

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.select_on_numpy import Matches, shortlist
from tensorwire_server.ops.search.cpu.sweep import Scan, Sweep
from tensorwire_server.ops.search.request import Search

# From this k on, the scores that a guessed limit saves outweigh reading this share of the corpus
# twice. That takes a corpus so many times k in size, or most of it is scored anyway.
GUESS_FROM_K = 64
GUESS_SHARE = 1 / 32
GUESS_FROM_SIZE = 16


@kernel(cuda="..cuda.searches")
def nearest(ctx: Context, search: Search, k: int) -> tuple[Array, Array]:
    """The distances and indices, both (Q, k). Every query has at least ``k >= 1`` rows to take."""
    shape = (search.queries.shape[0], k)
    distances, indices = np.empty(shape, search.dtype), np.empty(shape, np.int64)
    sweep = Sweep(ctx, search)

    def answer(ctx: Context, block: slice) -> None:
        guessing = GUESS_FROM_K <= k <= sweep.eligible // GUESS_FROM_SIZE
        find = _best_by_guessing if guessing else _best
        distances[block], indices[block] = find(ctx, sweep, block, k)

    sweep.blocks(ctx, k, answer)
    return distances, indices


def _best(ctx: Context, sweep: Sweep, block: slice | Array, k: int) -> tuple[Array, Array]:
    scan = Scan(ctx, sweep, block)
    best = shortlist(ctx, np.full(scan.count, np.nan), k)
    scan.run_tightening(best, k)
    return best.ranked(ctx)


def _best_by_guessing(ctx: Context, sweep: Sweep, block: slice, k: int) -> tuple[Array, Array]:
    """Limits that tighten from nothing admit about k log(N / k) rows. A guess admits under 2 k.

    The guess is a distance from a sample, at a rank four deviations above what the best k would
    have there. If k rows turn up within it, they are the answer. If not, the query starts again.
    """
    scan = Scan(ctx, sweep, block)
    rank = math.ceil(k * GUESS_SHARE + 4 * math.sqrt(k * GUESS_SHARE)) + 2
    sample = shortlist(ctx, np.full(scan.count, np.nan), rank)
    scan.run_tightening(sample, rank, GUESS_SHARE)
    best = shortlist(ctx, sample.limits, k)
    scan.run(best)
    distances, indices = best.ranked(ctx)
    (short,) = np.nonzero(np.isnan(distances[:, -1]) & ~np.isnan(best.limits))
    del scan, sample, best
    if len(short):
        distances[short], indices[short] = _best(ctx, sweep, block.start + short, k)
    return distances, indices


@kernel(cuda="..cuda.searches")
def within(ctx: Context, search: Search, radius: float) -> tuple[Array, Array, Array]:
    """The distances and indices of the rows at a rounded distance of at most ``radius``, which is
    not rounded, and the Q + 1 offsets. Their memory is claimed through ``ctx.reserve``."""
    offsets = np.zeros(search.queries.shape[0] + 1, np.int64)
    sweep = Sweep(ctx, search)

    def answer(ctx: Context, block: slice) -> tuple[Array, Array]:
        matches = Matches(ctx, block.stop - block.start, radius)
        Scan(ctx, sweep, block).run(matches)
        distances, indices, offsets[1:][block] = matches.ranked(ctx)
        return distances, indices

    distances, indices = zip(*sweep.blocks(ctx, 1, answer), strict=True)
    np.cumsum(offsets, out=offsets)
    return np.concatenate(distances, dtype=search.dtype), np.concatenate(indices), offsets
