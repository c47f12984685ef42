"""Floats times quantised weights. The codes are converted as they are read, and never whole."""

import math

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.matrix import product, quantized
from tensorwire_server.ops.matrix.factors import Coded


def multiply(ctx: Context, x: Coded, y: Coded, out: Array, x_is_weights: bool) -> None:
    """Sums in the type of ``out``, and then scales. The arrays are as `quantized.merged` gives."""
    if quantized.is_one_matrix(out) and multiply_thin(
        ctx, *quantized.as_matrices(x, y, out, transposed=x_is_weights)
    ):
        return
    finish = quantized.scaling(x, y)
    in_floats = product.Arithmetic(product.tile_product, out.dtype, math.inf, out.dtype, finish)
    product.multiply(ctx, x.codes, y.codes, out, in_floats)


@kernel(numba=".thin_on_numba", cuda=".quantized_on_cuda")
def multiply_thin(ctx: Context, floats: Coded, weights: Coded, out: Array) -> bool:
    """Fills ``out`` if a kernel for so few rows of floats exists, and tells if it did."""
    return False
