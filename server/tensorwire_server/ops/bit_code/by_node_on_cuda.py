"""Launches the sums over the steps that share a node."""

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.bit_code import by_node
from tensorwire_server.ops.bit_code.by_node import SUM_TILE, Terms
from tensorwire_server.ops.bit_code.on_cuda import SOURCE, SPAN, launch
from tensorwire_server.ops.bit_code.steps import Steps

ADD_RUNS = Kernel(SOURCE, "add_runs", FLOATS)
SORTING_KEYS = Kernel(SOURCE, "sorting_keys")
UNPACK_TERMS = Kernel(SOURCE, "unpack_terms", FLOATS)
CARRY_TERMS = Kernel(SOURCE, "carry_terms", FLOATS)


def _blank(ctx: Context, count: int, dtype: DType) -> tuple[Array, Array]:
    """The sources and the factors of ``count`` terms."""
    return ctx.xp.empty(count, np.int64), ctx.xp.empty(count, dtype)


@overrides(by_node.sort_by_node)
def sort_by_node(ctx: Context, steps: Steps, tmat: Array, dtype: DType) -> Terms:
    size = steps.nodes.size
    shift = size.bit_length()
    if not size or steps.bound.bit_length() + shift >= 64 or tmat.dtype != dtype:
        return by_node.sort_by_node.default(ctx, steps, tmat, dtype)
    keys, padding = ctx.xp.empty(size, np.int64), ctx.xp.zeros(1, np.uint64)
    launch(ctx, SORTING_KEYS, size, steps.nodes, size, shift, keys, padding)
    keys.sort()
    keys = keys[int(ctx.backend.to_host(padding)[0]) :]
    terms = Terms(keys, *_blank(ctx, len(keys), dtype))
    arguments = (keys, len(keys), shift, steps.nodes.shape[1], tmat, *terms[1:])
    launch(ctx, UNPACK_TERMS[dtype], len(keys), *arguments)
    return terms


@overrides(by_node.carry_terms)
def carry_terms(ctx: Context, terms: Terms) -> Terms:
    count, dtype = (len(terms.targets) - 1) // SUM_TILE, terms.factors.dtype
    carried = Terms(ctx.xp.empty(count, np.int64), *_blank(ctx, count, dtype))
    launch(ctx, CARRY_TERMS[dtype], count, terms.targets, count, *carried)
    return carried


@overrides(by_node.add_runs)
def add_runs(
    ctx: Context, terms: Terms, x: Array, out: Array, carries: Array, keep: bool, tiles: slice
) -> None:
    features = x.shape[1]
    threads = (tiles.stop - tiles.start) * blocks(features, SPAN)
    arguments = (*terms, len(terms.targets), x, features, out, carries, keep)
    launch(ctx, ADD_RUNS[x.dtype], threads, *arguments, tiles.start, tiles.stop)
