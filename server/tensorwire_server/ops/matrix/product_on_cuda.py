"""One tile of a matrix product, given to cuBLAS as it lies. CuPy would copy a transposed one."""

from typing import cast

import numpy as np

from tensorwire_server.backends.cuda.backend import CudaBackend, leading_dimension
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.matrix import product


@overrides(product.tile_product)
def tile_product(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    x, y = x.astype(dtype, copy=False), y.astype(dtype, copy=False)
    if out is None:
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        out = ctx.xp.empty((*batch, x.shape[-2], y.shape[-1]), dtype)
    as_they_lie = all(leading_dimension(a) or leading_dimension(a, transposed=True) for a in (x, y))
    if not (
        as_they_lie and x.ndim == y.ndim <= 3 and out.dtype == dtype and leading_dimension(out)
    ):
        return product.through_blas(ctx, x, y, out)
    cast(CudaBackend, ctx.backend).multiply(x, y, out)
    return out
