"""The product of quantised operands, whose sums are exact and so alike on every back end."""

import math

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.matrix.codes_on_numpy import code_product
from tensorwire_server.ops.matrix.product import Arithmetic
from tensorwire_server.ops.quantization import passes
from tensorwire_server.ops.quantization.on_numpy import as_float32
from tensorwire_server.ops.rules import FLOAT32, FLOAT64, INT64


def check_depth(depth: int, codes: DType) -> None:
    """Refuses sums that could overflow int64."""
    limit = np.iinfo(INT64).max // np.iinfo(codes).max ** 2
    if depth > limit:
        raise InvalidArgumentError(
            f"x must have at most {limit} columns to be quantised to {codes}, got {depth}"
        )


def encoded(
    ctx: Context, x: Array, y: Array, codes: DType, alpha: float
) -> tuple[Array, Array, Arithmetic]:
    """The codes of ``x`` and ``y``, and how to multiply them."""
    top = int(np.iinfo(codes).max)
    (x, x_max), (y, y_max) = _encode(ctx, "x", x, codes), _encode(ctx, "y", y, codes)
    factor = alpha * (x_max / top) * (y_max / top)

    def finish(ctx: Context, sums: Array, out: Array) -> None:
        scaled = sums.astype(FLOAT64, copy=False)
        scaled *= factor
        out[...] = as_float32(ctx, scaled)

    # A float type with p significant bits holds every integer up to 2^p. In whatever order BLAS
    # adds `depth` products, no partial sum passes depth * top^2, so below that none is rounded.
    dtype = FLOAT32 if codes == np.int8 else FLOAT64
    max_depth = 2 ** (np.finfo(dtype).nmant + 1) // top**2
    return x, y, Arithmetic(code_product, dtype, max_depth, INT64, finish)


def _encode(ctx: Context, name: str, x: Array, codes: DType) -> tuple[Array, float]:
    layout = (1, 1, x.size)
    limits = passes.largest(ctx, x, layout, skip_nan=False)
    largest = float(ctx.backend.to_host(limits)[0])
    if not math.isfinite(largest):
        raise InvalidArgumentError(
            f"{name} must be finite in float32 to be quantised, got a magnitude of {largest}"
        )
    return passes.encode(ctx, x, layout, limits, codes), largest
