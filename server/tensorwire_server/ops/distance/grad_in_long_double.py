"""cdist's gradients for float64 at the ends of its range, straight from the definitions.

It runs on the host, and is slow. A long double has a 15-bit exponent on x86-64, and on Linux on
Arm. Elsewhere it is a float64, and this gains nothing.
"""

import math

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.tiling import PairTiling, rows_of

# The coordinates of the pairs held at once.
_PIECE = 1 << 14
_ITEM_BYTES = np.dtype(np.longdouble).itemsize


def scratch(x: Array, y: Array) -> int:
    """The bytes that `gradients` takes, its results and their float64 copies included."""
    return (_ITEM_BYTES + 8) * (x.size + y.size) + 12 * _ITEM_BYTES * max(_PIECE, x.shape[-1])


def gradients(ctx: Context, metric: Metric, x: Array, y: Array, grad: Array) -> list[Array]:
    """dx and dy, for finite host arrays of one rank."""
    totals = [np.zeros(rows.shape, np.longdouble) for rows in (x, y)]
    for tile in PairTiling(grad.shape, x.shape[-1], _PIECE // x.shape[-1]):
        ctx.check()
        a = rows_of(x, tile, 0).astype(np.longdouble)[..., :, None, :]
        b = rows_of(y, tile, 1).astype(np.longdouble)[..., None, :, :]
        weights = grad[tile][..., None]
        for side, slopes in enumerate(_slopes(metric, a, b)):
            total = rows_of(totals[side], tile, side)
            terms = np.where(weights == 0, 0, weights * slopes).sum(-2 - side)
            copies = tuple(axis for axis, size in enumerate(total.shape) if size == 1)
            total += terms.sum(copies, keepdims=True)
    return [total.astype(np.float64) for total in totals]


def _slopes(metric: Metric, a: Array, b: Array) -> tuple[Array, Array]:
    """The derivatives of each pair's distance by its two rows."""
    if metric.name == "neg_dot":
        return -b, -a
    if metric.name == "cosine":
        (u, u_length), (v, v_length) = _unit(a), _unit(b)
        cosine = (u * v).sum(-1, keepdims=True)
        return (cosine * u - v) / u_length, (cosine * v - u) / v_length
    slopes = 2 * (a - b) if metric.name == "sqeuclidean" else _norm_slopes(a - b, metric.p)
    return slopes, -slopes


def _unit(rows: Array) -> tuple[Array, Array]:
    """The rows at length 1, and their lengths. A zero row gets infinity, and so no gradient."""
    lengths = np.sqrt((rows * rows).sum(-1, keepdims=True))
    lengths[lengths == 0] = np.inf
    return rows / lengths, lengths


def _norm_slopes(difference: Array, p: float) -> Array:
    share = np.abs(difference)
    share /= share.max(-1, keepdims=True)
    if p == math.inf:
        size = share == 1
    else:
        wide_p = np.longdouble(p)
        size = (share / (share**wide_p).sum(-1, keepdims=True) ** (1 / wide_p)) ** (wide_p - 1)
    return np.where(difference == 0, 0, np.sign(difference) * size)
