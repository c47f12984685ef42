"""Cross products in one pass. Plain loops keep up with memory here."""

import numpy as np

from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.geometry import on_numpy


@overrides(on_numpy.cross)
def cross(ctx: Context, x: Array, y: Array, out: Array) -> None:
    if out.dtype.kind == "i":  # The compiler may assume that signed integers never wrap.
        x, y, out = (array.view(f"u{out.itemsize}") for array in (x, y, out))
    if len(out) > 1:
        _slabs(x.reshape(-1), y.reshape(-1), out.reshape(-1), out.shape[2])
    else:
        _planes(tuple(x[0]), tuple(y[0]), tuple(out[0]))


@inline
def _product(x: tuple[float, ...], y: tuple[float, ...]) -> tuple[float, float, float]:
    return x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0]


@inline
def _one(x: Array, y: Array, out: Array, first: int, stride: int) -> None:
    # Unsigned indices need no test for counting from the end.
    a, b, c = np.uint64(first), np.uint64(first + stride), np.uint64(first + 2 * stride)
    out[a], out[b], out[c] = _product((x[a], x[b], x[c]), (y[a], y[b], y[c]))


@jit
def _slabs(x: Array, y: Array, out: Array, inner: int) -> None:
    """The components of a vector are ``inner`` apart in flat arrays."""
    if inner == 1:
        for vector in range(len(out) // 3):
            _one(x, y, out, 3 * vector, 1)
        return
    for slab in range(0, len(out), 3 * inner):
        for column in range(inner):
            _one(x, y, out, slab + column, inner)


@jit
def _planes(x: tuple[Array, ...], y: tuple[Array, ...], out: tuple[Array, ...]) -> None:
    """Each component has an array of its own."""
    for i in range(len(out[0])):
        out[0][i], out[1][i], out[2][i] = _product(
            (x[0][i], x[1][i], x[2][i]), (y[0][i], y[1][i], y[2][i])
        )
