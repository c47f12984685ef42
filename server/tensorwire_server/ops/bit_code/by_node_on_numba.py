"""Sums over the steps that share a node, as compiled loops."""

import numpy as np

from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code import by_node
from tensorwire_server.ops.bit_code.by_node import SUM_TILE, Terms
from tensorwire_server.ops.bit_code.rows import prefetch_row, weighted_sum
from tensorwire_server.ops.bit_code.steps import CPU_TILE, Steps

# Rows are asked for this many terms before their turn, which is about the latency of memory.
AHEAD = 8


@overrides(by_node.add_runs)
def add_runs(
    ctx: Context, terms: Terms, x: Array, out: Array, carries: Array, keep: bool, tiles: slice
) -> None:
    _add_runs(*terms, x, out, carries, keep, tiles.start, tiles.stop)


@overrides(by_node.add_factors)
def add_factors(ctx: Context, steps: Steps, tmat: Array, vec: Array) -> None:
    """With one number for each step, a single pass into float64 totals costs less than the sort."""
    nodes, factors, totals = steps.nodes.ravel(), tmat.ravel(), vec.astype(np.float64, copy=False)
    for tile in ctx.tiles(len(nodes), CPU_TILE):
        _add_factors(nodes[tile], factors[tile].astype(vec.dtype, copy=False), totals)
    vec[...] = totals


@jit
def _add_runs(
    targets: Array,
    sources: Array,
    factors: Array,
    x: Array,
    out: Array,
    carries: Array,
    keep: bool,
    first_tile: int,
    last_tile: int,
) -> None:
    for tile in range(first_tile, last_tile):
        start, end = tile * SUM_TILE, min((tile + 1) * SUM_TILE, len(targets))
        carried = tile > 0
        while start < end:
            stop = start + 1
            while stop < end and targets[stop] == targets[start]:
                stop += 1
            for term in range(start + AHEAD, min(stop + AHEAD, len(targets))):
                prefetch_row(x, sources[term])
            if stop + AHEAD < len(targets):
                prefetch_row(out, targets[stop + AHEAD])
            run = (sources, factors, start, stop)
            if carried:
                weighted_sum(run, x, carries, tile - 1, False)
            else:
                weighted_sum(run, x, out, targets[start], keep)
            start, carried = stop, False


@jit
def _add_factors(nodes: Array, factors: Array, totals: Array) -> None:
    for step in range(len(nodes)):
        if nodes[step] >= 0:
            totals[nodes[step]] += factors[step]
