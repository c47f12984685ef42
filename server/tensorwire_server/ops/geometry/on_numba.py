"""Cross products in one pass. Plain loops keep up with memory here."""

from typing import Any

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

    def fill(scale: Any) -> bool:
        if len(out) > 1:
            return _interleaved(x.reshape(-1), y.reshape(-1), out.reshape(-1), out.shape[2], scale)
        return _planes(tuple(x[0]), tuple(y[0]), tuple(out[0]), scale)

    # A second pass keeps the first free of branches, so that it compiles to vector instructions.
    if not fill(None):
        fill(on_numpy.overflow_scale(out.dtype))


@inline
def _is_finite(value: Any) -> Any:
    return value - value == 0


@inline
def _component(a: Any, b: Any, c: Any, d: Any, scale: Any) -> Any:
    """``a b - c d``. With a ``scale``, the products may overflow."""
    plain = a * b - c * d
    if scale is not None:
        scaled = (a * scale) * (b * scale) - (c * scale) * (d * scale)
        if _is_finite(scaled) and not _is_finite(plain):
            return scaled / scale / scale
    return plain


@inline
def _product(x: Any, y: Any, scale: Any) -> Any:
    """The three components, and whether they are all finite."""
    a = _component(x[1], y[2], x[2], y[1], scale)
    b = _component(x[2], y[0], x[0], y[2], scale)
    c = _component(x[0], y[1], x[1], y[0], scale)
    return a, b, c, _is_finite(a) & _is_finite(b) & _is_finite(c)


@inline
def _one(x: Array, y: Array, out: Array, first: int, stride: int, scale: Any) -> Any:
    # Unsigned indices need no test for counting from the end.
    a, b, c = np.uint64(first), np.uint64(first + stride), np.uint64(first + 2 * stride)
    out[a], out[b], out[c], finite = _product((x[a], x[b], x[c]), (y[a], y[b], y[c]), scale)
    return finite


@jit
def _interleaved(x: Array, y: Array, out: Array, inner: int, scale: Any) -> bool:
    """The components of a vector are ``inner`` apart in flat arrays. Says if all are finite."""
    finite = True
    if inner == 1:
        for vector in range(len(out) // 3):
            finite &= _one(x, y, out, 3 * vector, 1, scale)
        return finite
    for start in range(0, len(out), 3 * inner):
        for column in range(inner):
            finite &= _one(x, y, out, start + column, inner, scale)
    return finite


@jit
def _planes(x: tuple[Array, ...], y: tuple[Array, ...], out: tuple[Array, ...], scale: Any) -> bool:
    """Each component has an array of its own. Says if all are finite."""
    all_finite = True
    for i in range(len(out[0])):
        out[0][i], out[1][i], out[2][i], finite = _product(
            (x[0][i], x[1][i], x[2][i]), (y[0][i], y[1][i], y[2][i]), scale
        )
        all_finite &= finite
    return all_finite
