"""One tile of a matrix product, through BLAS or cuBLAS. Batch axes broadcast."""

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType


@kernel(numba=".product_on_numba")
def product(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    """``x @ y`` in the float type ``dtype``, written to ``out`` if that is given."""
    return through_blas(ctx, x.astype(dtype, copy=False), y.astype(dtype, copy=False), out)


def through_blas(ctx: Context, x: Array, y: Array, out: Array | None) -> Array:
    # NumPy's own loop for outer products is several times slower than a broadcast.
    result: Array = (ctx.xp.multiply if x.shape[-1] == 1 else ctx.xp.matmul)(x, y, out=out)
    return result if out is None else out
