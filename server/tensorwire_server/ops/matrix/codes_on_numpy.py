"""One tile of a product of integer codes."""

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.matrix.product_on_numpy import product


@kernel(numba=".codes_on_numba")
def code_product(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    """``x @ y`` exactly, in a float type at least as wide as ``dtype``, which holds every sum.

    ``out`` is None, since the sums are not the result yet.
    """
    return through_floats(ctx, x, y, dtype, out)


def through_floats(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    sums = product(ctx, x, y, dtype, out)
    sums += 0.0  # Zero times a negative code is -0, which some routines keep and integers lack.
    return sums
