"""Cosines and their gradients as array code, on one tile of rows.

``y`` has the rows of ``x``, or a single one. ``floor`` is the least norm.
"""

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.plan import TileScratch
from tensorwire_server.ops.streaming import tile_scratch

# Rows are scaled by at most this power of two, so that the factor is a normal number itself.
MAX_SHIFT = 1000
# A float64 `grad` further than this factor from 1 is brought back by the factor's square, so that
# it can be divided by two norms. The gradient then needs that and the row's scale undone, and takes
# the root of their product twice, since the product itself might be out of range.
GRAD_REACH = 2.0**360


def scratch(size: int, width: int, *, gpu_bytes: int, held: int = 0) -> TileScratch:
    """For a pass over ``size`` elements, with ``gpu_bytes`` for each element of a GPU's tile.

    A CPU thread may also keep ``held`` float64 tiles.
    """
    # In float64: converted operands. Array code adds scaled operands, the terms of a gradient, and
    # some values for each row.
    return tile_scratch(size, width, 8 * (8 + held) + 16 * 8 // max(width, 1), gpu_bytes)


class _Rows:
    """Rows in float64, each times a power of four that keeps its squares in range."""

    def __init__(self, rows: Array, floor: float) -> None:
        if rows.dtype == np.float32:  # Any product of a few float32 values fits.
            self.values, self.scale = rows.astype(np.float64), np.ones(len(rows))
        else:
            _, exponent = np.frexp(np.abs(rows).max(axis=1, initial=floor))
            self.scale = np.ldexp(1.0, -(exponent.clip(-MAX_SHIFT, MAX_SHIFT) & ~1))
            self.values = rows * self.scale[:, None]
        self.norm = np.maximum(np.sqrt(self.dot(self)), floor * self.scale)
        self.inverse_norm = np.where(self.norm == 0, 0, 1 / self.norm)

    def dot(self, other: "_Rows") -> Array:
        products: Array = np.einsum("...j,...j->...", self.values, other.values)
        return products

    def cosine(self, other: "_Rows") -> Array:
        cosine: Array = self.dot(other) * self.inverse_norm * other.inverse_norm
        return cosine.clip(-1, 1)

    def gradient(self, other: "_Rows", cosine: Array, grad: Array) -> Array:
        size = np.abs(grad, dtype=np.float64)
        shift = np.where(
            size > GRAD_REACH, GRAD_REACH, np.where(size < 1 / GRAD_REACH, 1 / GRAD_REACH, 1)
        )
        weight = grad / shift / shift * self.inverse_norm
        terms: Array = (weight * other.inverse_norm)[:, None] * other.values
        terms -= (weight * cosine * self.inverse_norm)[:, None] * self.values
        if grad.dtype == np.float64:
            root = (np.sqrt(self.scale) * shift)[:, None]
            terms *= root
            terms *= root
        return terms


@kernel(numba=".on_numba", cuda=".on_cuda")
def cosines(
    ctx: Context, x: Array, y: Array, floor: float, similarity: Array, x_norm: Array, y_norm: Array
) -> None:
    """Fills the last three arguments."""
    xs, ys = _Rows(x, floor), _Rows(y, floor)
    similarity[:] = xs.cosine(ys)
    x_norm[:] = xs.norm / xs.scale
    y_norm[:] = ys.norm / ys.scale


@kernel(numba=".on_numba", cuda=".on_cuda")
def gradients(
    ctx: Context, x: Array, y: Array, grad: Array, floor: float, dx: Array | None, dy: Array | None
) -> None:
    """Fills those of ``dx`` and ``dy`` that are given, with a row for each row of ``x``."""
    xs, ys = _Rows(x, floor), _Rows(y, floor)
    cosine = xs.cosine(ys)
    if dx is not None:
        dx[:] = xs.gradient(ys, cosine, grad)
    if dy is not None:
        dy[:] = ys.gradient(xs, cosine, grad)


@kernel(numba=".on_numba", cuda=".on_cuda")
def summed_gradient(
    ctx: Context, x: Array, y: Array, grad: Array, floor: float, dx: Array | None
) -> Array:
    """The gradient of a shared ``y``, in float64. Also fills ``dx``, if it is given."""
    dy = np.empty(x.shape)
    gradients(ctx, x, y, grad, floor, dx, dy)
    total: Array = dy.sum(axis=0)
    return total
