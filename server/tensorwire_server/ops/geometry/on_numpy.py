"""Cross products as array code. All arrays are ``(outer, 3, inner)`` tiles of one type.

A tile is either row-major, or a range of the last axis with ``outer`` of 1.
"""

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array


@kernel(numba=".on_numba", cuda=".on_cuda")
def cross(ctx: Context, x: Array, y: Array, out: Array) -> None:
    """``out = x × y``. Each product is rounded on its own, so that ``x × x`` is exactly 0."""
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        ctx.xp.subtract(x[:, j] * y[:, k], x[:, k] * y[:, j], out=out[:, i])


@kernel(cuda=".on_cuda")
def both_gradients(ctx: Context, x: Array, y: Array, grad: Array, dx: Array, dy: Array) -> None:
    cross(ctx, y, grad, dx)
    cross(ctx, grad, x, dy)
