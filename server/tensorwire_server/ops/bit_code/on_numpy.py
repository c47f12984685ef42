"""The work on one tile of samples. Each kernel fills or updates its last argument."""

from typing import Any

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code.steps import Steps


@kernel(numba=".on_numba", cuda=".on_cuda")
def simple_steps(ctx: Context, labels: Array, classes: int, steps: Steps) -> None:
    """In heap order from 1, a leaf is ``label + classes`` and each halving is a step up."""
    leaves = labels.view(np.uint64)[:, None] + np.uint64(classes)
    below = leaves >> np.arange(steps.nodes.shape[1], dtype=np.uint64)
    steps.nodes[...] = (below >> np.uint64(1)).view(np.int64) - 1
    steps.bits[...] = (below & np.uint64(1)).astype(bool) & (steps.nodes >= 0)


@kernel(numba=".on_numba", cuda=".on_cuda")
def end_paths(ctx: Context, steps: Steps) -> None:
    """Makes padding of each row from its first negative node on."""
    padding = np.logical_or.accumulate(steps.nodes < 0, axis=1)
    steps.nodes[padding], steps.bits[padding] = -1, 0


@kernel(numba=".on_numba", cuda=".on_cuda")
def add_entries(ctx: Context, steps: Steps, vec: Array, tmat: Array) -> None:
    """``tmat[i, j] += vec[node]``"""
    np.add(tmat, _at_nodes(vec, steps), out=tmat, where=steps.nodes >= 0)


@kernel(numba=".on_numba", cuda=".on_cuda")
def sum_set_steps(ctx: Context, steps: Steps, tmat: Array, sums: Array, *, scale: float) -> None:
    """``sums[i] = scale * Σ tmat[i, j]`` over the steps whose bit is 1."""
    sums[...] = scale * np.where(steps.bits, tmat, 0).sum(axis=1, dtype=np.float64)


def subtract_bits(ctx: Context, steps: Steps, tmat: Array) -> None:
    """``tmat[i, j] -= bit``. One array operation is as fast as a kernel, on every back end."""
    tmat -= steps.bits


@kernel(numba=".on_numba", cuda=".on_cuda")
def add_dots(ctx: Context, steps: Steps, weight: Array, x: Array, tmat: Array) -> None:
    """``tmat[i, j] += <weight[node], x[i]>``"""
    dots = blas.matmul(_at_nodes(weight, steps), x[:, :, None])
    np.add(tmat, dots[:, :, 0], out=tmat, where=steps.nodes >= 0)


@kernel(numba=".on_numba", cuda=".on_cuda")
def add_rows(ctx: Context, steps: Steps, weight: Array, tmat: Array, x: Array) -> None:
    """``x[i] += Σ tmat[i, j] * weight[node]``"""
    factors = np.where(steps.nodes >= 0, tmat, 0)
    x += blas.matmul(factors[:, None, :], _at_nodes(weight, steps))[:, 0]


def _at_nodes(table: Array, steps: Steps) -> Any:
    """The row of each step. Padding gets zeros, so that no other node's NaN can reach it."""
    if not len(table):
        return np.zeros(steps.nodes.shape + table.shape[1:], table.dtype)
    rows = table.take(steps.nodes, axis=0)
    rows[steps.nodes < 0] = 0
    return rows


@kernel(cuda=".on_cuda")
def largest_node(ctx: Context, nodes: Array) -> int:
    """Of the nodes of at least one step."""
    return int(nodes.max())
