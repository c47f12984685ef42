"""The loss and the gradients of single samples, in one pass over each path."""

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.bit_code.rows import dot, path_length, prefetch_row, weighted_sum
from tensorwire_server.ops.bit_code.steps import Steps
from tensorwire_server.ops.hsigmoid import on_numpy
from tensorwire_server.ops.hsigmoid.logistic import decay, sigmoid, softplus
from tensorwire_server.ops.hsigmoid.on_numpy import conventions


@overrides(on_numpy.follow_paths)
def follow_paths(
    ctx: Context,
    steps: Steps,
    weight: Array,
    bias: Array | None,
    x: Array,
    loss: Array,
    grad: Array | None = None,
    slopes: Array | None = None,
    dx: Array | None = None,
    *,
    paddle_compat: bool = False,
) -> None:
    vectors = (_or_empty(vector, 1, x.dtype) for vector in (bias, grad))
    matrices = (_or_empty(matrix, 2, x.dtype) for matrix in (slopes, dx))
    clip, padding = conventions(paddle_compat)
    _follow_paths(steps.nodes, steps.bits, weight, x, clip, padding, loss, *vectors, *matrices)


def _or_empty(array: Array | None, rank: int, dtype: DType) -> Array:
    """An array without rows stands for None, for which Numba would compile another kernel."""
    return np.empty((0,) * rank, dtype) if array is None else array


@jit
def _follow_paths(
    nodes: Array,
    bits: Array,
    weight: Array,
    x: Array,
    clip: float,
    padding: float,
    loss: Array,
    bias: Array,
    grad: Array,
    slopes: Array,
    dx: Array,
) -> None:
    samples, width = nodes.shape
    lanes = simd.lanes(np.float64)
    # Of the sample at hand, with room for a whole last vector.
    logits, signs = np.zeros(width + lanes), np.zeros(width + lanes)
    factors = np.zeros(width + lanes, x.dtype)
    for i in range(samples):
        length, following = path_length(nodes, i), min(i + 1, samples - 1)
        for j in range(length):
            node = nodes[i, j]
            prefetch_row(weight, nodes[following, j])
            logits[j] = np.float64(dot(weight, node, x, i)) + (bias[node] if len(bias) else 0.0)
            signs[j] = 1.0 - 2.0 * bits[i, j]

        total, upstream = simd.zeros(logits), grad[i] if len(grad) else 1.0
        for j in range(0, length, lanes):
            sign = simd.load(signs, j)
            z = sign * simd.maximum(-clip, simd.minimum(clip, simd.load(logits, j)))
            decayed = decay(z)
            total = total + simd.select(simd.iota(np.int64) < length - j, softplus(z, decayed), 0.0)
            simd.store(factors, j, simd.convert(sign * sigmoid(z, decayed) * upstream, x))
        loss[i] = simd.sum_lanes(total) + (width - length) * padding

        if len(slopes):
            start = i * width
            for j in range(length):
                slopes[i, j] = factors[j]
            weighted_sum((nodes, slopes, start, start + length), weight, dx, i, False)
