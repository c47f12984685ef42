"""The work on one tile of samples, as compiled loops."""

import numpy as np

from tensorwire_server.backends.context import Context
from tensorwire_server.backends.jit import jit
from tensorwire_server.backends.operand import Array
from tensorwire_server.ops.bit_code.rows import dot, path_length, prefetch_row, weighted_sum
from tensorwire_server.ops.bit_code.steps import Steps


def simple_steps(ctx: Context, labels: Array, classes: int, steps: Steps) -> None:
    _simple_steps(labels, classes, steps.nodes, steps.bits)


def end_paths(ctx: Context, steps: Steps) -> None:
    _end_paths(steps.nodes, steps.bits)


def add_entries(ctx: Context, steps: Steps, vec: Array, tmat: Array) -> None:
    _add_entries(steps.nodes.ravel(), vec, tmat.ravel())


def sum_set_steps(ctx: Context, steps: Steps, tmat: Array, sums: Array, *, scale: float) -> None:
    _sum_set_steps(steps.bits, tmat, float(scale), sums)


def add_dots(ctx: Context, steps: Steps, weight: Array, x: Array, tmat: Array) -> None:
    _add_dots(steps.nodes, weight, x, tmat)


def add_rows(ctx: Context, steps: Steps, weight: Array, tmat: Array, x: Array) -> None:
    _add_rows(steps.nodes, weight, tmat, x)


@jit
def _simple_steps(labels: Array, classes: int, nodes: Array, bits: Array) -> None:
    one = np.uint64(1)
    for i in range(len(labels)):
        below = np.uint64(labels[i]) + np.uint64(classes)
        for j in range(nodes.shape[1]):
            above = below >> one
            nodes[i, j] = np.int64(above) - 1
            bits[i, j] = below & min(above, one)
            below = above


@jit
def _end_paths(nodes: Array, bits: Array) -> None:
    for i in range(len(nodes)):
        ended = 0  # All ones from the first negative node on.
        for j in range(nodes.shape[1]):
            ended |= nodes[i, j] >> 63
            nodes[i, j] |= ended
            bits[i, j] &= ~ended


@jit
def _add_entries(nodes: Array, vec: Array, tmat: Array) -> None:
    for step in range(len(nodes)):
        if nodes[step] >= 0:
            tmat[step] += vec[nodes[step]]


@jit
def _sum_set_steps(bits: Array, tmat: Array, scale: float, sums: Array) -> None:
    for i in range(len(bits)):
        total = 0.0
        for j in range(bits.shape[1]):
            # Bits are random, so an index picks the term where a branch would be mispredicted.
            total += (0.0, np.float64(tmat[i, j]))[bits[i, j]]
        sums[i] = scale * total


@jit
def _add_dots(nodes: Array, weight: Array, x: Array, tmat: Array) -> None:
    for i in range(len(nodes)):
        following = min(i + 1, len(nodes) - 1)
        for j in range(path_length(nodes, i)):
            prefetch_row(weight, nodes[following, j])
            tmat[i, j] += dot(weight, nodes[i, j], x, i)


@jit
def _add_rows(nodes: Array, weight: Array, tmat: Array, x: Array) -> None:
    for i in range(len(nodes)):
        start = i * nodes.shape[1]
        weighted_sum((nodes, tmat, start, start + path_length(nodes, i)), weight, x, i, True)
