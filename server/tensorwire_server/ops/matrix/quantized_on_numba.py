"""Picks a kernel for a product of codes: one for a few rows, one for bytes, or the tiles."""

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.matrix import bytes_on_numba, quantized, thin_on_numba
from tensorwire_server.ops.matrix.factors import Coded


@overrides(quantized.multiply_codes)
def multiply_codes(ctx: Context, x: Coded, y: Coded, out: Array) -> None:
    if thin := quantized.as_thin(x, y, out):
        thin_on_numba.multiply(ctx, *thin)
    elif bytes_on_numba.pays(x.codes, y.codes):
        for index in np.ndindex(out.shape[:-2]):
            left, right = (
                Coded(*(array[tuple(np.mod(index, array.shape[:-2]))] for array in operand))
                for operand in (x, y)
            )
            bytes_on_numba.multiply(ctx, left, right, out[index])
    else:
        quantized.multiply_codes.default(ctx, x, y, out)
