"""Sums over the steps that share a node, in an order that the code alone decides.

The steps are sorted by node, and cut into tiles of `SUM_TILE` whatever the runs of equal nodes.
A tile adds each of its runs to that node's row, except the first, which may have begun in the
tile before and is carried. The carries are sorted too, so they are summed the same way. Thus no
two tiles write to one row, the root's long run is shared out like any other work, and rounding
grows with the logarithm of a run's length.
"""

import functools
from typing import NamedTuple

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType, Spec
from tensorwire_server.ops import sorting
from tensorwire_server.ops.bit_code.steps import STEP_COST, Steps, copy_as, spread, tile_size

# A float32 sum of this many terms is good to 128 * 2**-24 < 1e-5 of their magnitudes.
SUM_TILE = 128


class Terms(NamedTuple):
    """``out[targets[t]] += factors[t] * x[sources[t]]`` for each ``t``. Targets never decrease."""

    targets: Array
    sources: Array
    factors: Array


def by_node_scratch(steps: int, features: int, dtype: DType) -> int:
    """The sort, two factors for each step, and the carries of every level."""
    carries = steps // (SUM_TILE - 1) * features
    return sorting.scratch(steps) + (2 * steps + carries) * dtype.itemsize


@kernel(cuda=".by_node_on_cuda")
def sort_by_node(ctx: Context, steps: Steps, tmat: Array, dtype: DType) -> Terms:
    """The terms ``tmat[i, j] * x[i]`` of each node, in the order of the samples."""
    nodes, places = sorting.stable_sort(ctx, steps.nodes.ravel(), steps.bound.bit_length() + 1)
    padding = int(ctx.xp.searchsorted(nodes, ctx.xp.zeros(1, np.int64))[0])
    terms = Terms(nodes[padding:], places[padding:], ctx.xp.empty(len(nodes) - padding, dtype))

    def look_up(tile: slice) -> None:
        sources = terms.sources[tile]
        terms.factors[tile] = tmat.take(sources)
        sources //= steps.nodes.shape[1]

    spread(ctx, len(terms.targets), STEP_COST, look_up, copies=True)
    return terms


def compact(ctx: Context, terms: Terms) -> tuple[Array, Terms]:
    """The distinct targets, and the same terms aimed at their places among those."""
    xp, targets = ctx.xp, terms.targets
    distinct, ranks, count = xp.empty_like(targets), xp.empty_like(targets), 0
    for tile in ctx.tiles(len(targets), tile_size(ctx, STEP_COST, copies=True)):
        first, start = xp.ones(tile.stop - tile.start, np.bool_), max(tile.start, 1)
        first[start - tile.start :] = (
            targets[start : tile.stop] != targets[start - 1 : tile.stop - 1]
        )
        ranks[tile] = xp.cumsum(first, dtype=np.int64) + (count - 1)
        found = targets[tile][first]
        distinct[count : count + len(found)] = found
        count += len(found)
    return copy_as(ctx, distinct[:count], targets.dtype), terms._replace(targets=ranks)


def add_terms(ctx: Context, terms: Terms, x: Array, out: Array, *, keep: bool = True) -> None:
    """Adds ``terms`` to ``out``. Without ``keep`` it is all zeros, which saves reading it."""
    features = out.shape[1]
    while len(terms.targets) and features:
        carried = carry_terms(ctx, terms)
        carries = ctx.empty(Spec((len(carried.targets), features), out.dtype))
        work = functools.partial(add_runs, ctx, terms, x, out, carries, keep)
        spread(ctx, len(carries) + 1, SUM_TILE * (features + STEP_COST), work)
        terms, x, keep = carried, carries, True


@kernel(cuda=".by_node_on_cuda")
def carry_terms(ctx: Context, terms: Terms) -> Terms:
    """Those that add the carry of each tile but the first to the target of its first run."""
    targets = terms.targets[SUM_TILE::SUM_TILE].copy()
    return Terms(targets, np.arange(len(targets)), np.ones(len(targets), terms.factors.dtype))


def sum_terms(ctx: Context, terms: Terms, x: Array, rows: int) -> Array:
    """The sums of ``terms`` as a new matrix."""
    out: Array = ctx.xp.zeros((rows, x.shape[1]), x.dtype)
    add_terms(ctx, terms, x, out, keep=False)
    return out


@kernel(numba=".by_node_on_numba", cuda=".by_node_on_cuda")
def add_runs(
    ctx: Context, terms: Terms, x: Array, out: Array, carries: Array, keep: bool, tiles: slice
) -> None:
    """Sums the runs of ``tiles``. The first run of tile ``t > 0`` goes to ``carries[t - 1]``."""
    offset = tiles.start * SUM_TILE
    targets, sources, factors = (array[offset : tiles.stop * SUM_TILE] for array in terms)
    changes = np.diff(targets, prepend=-1) != 0
    changes[::SUM_TILE] = True
    starts = np.flatnonzero(changes)
    products = x.take(sources, axis=0)
    products *= factors[:, None]
    sums = np.add.reduceat(products, starts)
    carried = (starts % SUM_TILE == 0) & (offset + starts > 0)
    carries[(offset + starts[carried]) // SUM_TILE - 1] = sums[carried]
    out[targets[starts[~carried]]] += sums[~carried]


@kernel(numba=".by_node_on_numba")
def add_factors(ctx: Context, steps: Steps, tmat: Array, vec: Array) -> None:
    """``vec[node] += tmat[i, j]``"""
    ones = ctx.xp.ones((len(steps.nodes), 1), vec.dtype)
    add_terms(ctx, sort_by_node(ctx, steps, tmat, vec.dtype), ones, vec.reshape(-1, 1))
