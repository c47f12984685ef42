"""The work on one tile of samples, as compiled loops."""

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.bit_code import on_numpy
from tensorwire_server.ops.bit_code.rows import dot, path_length, prefetch_row, weighted_sum
from tensorwire_server.ops.bit_code.steps import Steps


@overrides(on_numpy.simple_steps)
def simple_steps(ctx: Context, labels: Array, classes: int, steps: Steps) -> None:
    _simple_steps(labels, classes, steps.nodes, steps.bits)


@overrides(on_numpy.end_paths)
def end_paths(ctx: Context, steps: Steps) -> None:
    _end_paths(steps.nodes, steps.bits)


@overrides(on_numpy.add_entries)
def add_entries(ctx: Context, steps: Steps, vec: Array, tmat: Array) -> None:
    if len(vec):
        _add_entries(steps.nodes.ravel(), vec, tmat.ravel())


@overrides(on_numpy.sum_set_steps)
def sum_set_steps(ctx: Context, steps: Steps, tmat: Array, sums: Array, *, scale: float) -> None:
    _sum_set_steps(steps.bits, tmat, float(scale), sums)


@overrides(on_numpy.add_dots)
def add_dots(ctx: Context, steps: Steps, weight: Array, x: Array, tmat: Array) -> None:
    _add_dots(steps.nodes, weight, x, tmat)


@overrides(on_numpy.add_rows)
def add_rows(ctx: Context, steps: Steps, weight: Array, tmat: Array, x: Array) -> None:
    _add_rows(steps.nodes, weight, tmat, x)


@jit
def _simple_steps(labels: Array, classes: int, nodes: Array, bits: Array) -> None:
    width, lanes = nodes.shape[1], simd.lanes(nodes)
    for i in range(len(labels)):
        below = simd.splat(np.uint64(labels[i]) + np.uint64(classes)) >> simd.iota(np.uint64)
        for at in range(i * width, (i + 1) * width, lanes):
            node = simd.bitcast(below >> 1, nodes) - 1
            bit = simd.convert(simd.select(node < 0, 0, below & 1), bits)
            # A whole vector may spill into the paths that are written next.
            if at + lanes <= nodes.size:
                simd.store(nodes, at, node)
                simd.store(bits, at, bit)
            else:
                simd.store_first(nodes, at, nodes.size - at, node)
                simd.store_first(bits, at, nodes.size - at, bit)
            below = below >> lanes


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
        # No branch: where a path ends is hard to predict. Adding -0 changes no bit.
        entry = vec[max(nodes[step], 0)]
        tmat[step] += entry if nodes[step] >= 0 else np.float32(-0.0)


@jit
def _sum_set_steps(bits: Array, tmat: Array, scale: float, sums: Array) -> None:
    samples, width = bits.shape
    lanes = simd.lanes(np.float64)
    for i in range(samples):
        total, end = simd.zeros(np.float64), (i + 1) * width
        for at in range(i * width, end, lanes):
            # Bits are read on into the next path, where the terms are zeros: a masked load of
            # bytes is slow.
            terms = simd.convert(simd.load_first(tmat, at, end - at, lanes), np.float64)
            if at + lanes <= bits.size:
                chosen = simd.load(bits, at, lanes)
            else:
                chosen = simd.load_first(bits, at, end - at, lanes)
            total = total + simd.select(chosen != 0, terms, 0.0)
        sums[i] = scale * simd.sum_lanes(total)


@jit
def _add_dots(nodes: Array, weight: Array, x: Array, tmat: Array) -> None:
    for i in range(len(nodes)):
        following = min(i + 1, len(nodes) - 1)
        for j in range(path_length(nodes, i)):
            prefetch_row(weight, nodes[following, j])
            tmat[i, j] += dot(weight, nodes[i, j], x, i)


@jit
def _add_rows(nodes: Array, weight: Array, tmat: Array, x: Array) -> None:
    width = nodes.shape[1]
    for i in range(len(nodes)):
        start, length = i * width, path_length(nodes, i)
        if length > 0:  # Adding an empty sum would turn -0 into 0.
            weighted_sum((nodes, tmat, start, start + length), weight, x, i, True, width)
