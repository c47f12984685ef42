"""Cross products as array code. All arrays are ``(outer, 3, inner)`` tiles of one type.

A tile is either row-major, or a range of the last axis with ``outer`` of 1.
"""

from typing import Any

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType


@kernel(numba=".on_numba", cuda=".on_cuda")
def cross(ctx: Context, x: Array, y: Array, out: Array) -> None:
    """``out = x × y``. Each product is rounded on its own, so that ``x × x`` is exactly 0."""
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        component = np.subtract(x[:, j] * y[:, k], x[:, k] * y[:, j], out=out[:, i])
        if not (finite := np.isfinite(component)).all():
            scale = overflow_scale(out.dtype)
            scaled = (x[:, j] * scale) * (y[:, k] * scale) - (x[:, k] * scale) * (y[:, j] * scale)
            np.copyto(component, scaled / scale / scale, where=~finite & np.isfinite(scaled))


def overflow_scale(dtype: DType) -> Any:
    """A power of two that keeps any product finite, if both factors are multiplied by it.

    Products may overflow where their difference does not. Such a component is done again, scaled.
    """
    return dtype.type(2.0 ** -(np.finfo(dtype).maxexp // 2))


@kernel(cuda=".on_cuda")
def both_gradients(ctx: Context, x: Array, y: Array, grad: Array, dx: Array, dy: Array) -> None:
    cross(ctx, y, grad, dx)
    cross(ctx, grad, x, dy)
