"""The product of quantised operands, whose sums are exact and so alike on every back end."""

import math
from collections.abc import Callable

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.matrix import product
from tensorwire_server.ops.matrix.factors import Coded
from tensorwire_server.ops.quantization.on_numpy import as_float32
from tensorwire_server.ops.rules import FLOAT32, FLOAT64, INT64
from tensorwire_server.ops.streaming import Tile, cut

# A product with at most this many rows or columns spends its time reading the other operand.
THIN = 4
# What a CPU kernel may hold however small the tiles are: a packed panel, and rows of `x`.
KERNEL_BYTES = 2 << 20


def check_depth(depth: int, codes: DType, given: bool) -> None:
    """Refuses sums that could overflow int64. The quantiser never gives the least code."""
    limit = np.iinfo(INT64).max // (np.iinfo(codes).max + given) ** 2
    if depth > limit:
        raise InvalidArgumentError(
            f"x must have at most {limit} columns to be quantised to {codes}, got {depth}"
        )


def exact_floats(codes: DType) -> tuple[DType, int]:
    """A float type for products of codes, and how many of them it can sum without rounding.

    With p significant bits it holds every integer up to 2^p. In whatever order n products are
    added, no partial sum passes n times the square of the least code.
    """
    dtype = FLOAT32 if codes == np.int8 else FLOAT64
    return dtype, 2 ** (np.finfo(dtype).nmant + 1) // np.iinfo(codes).min ** 2


def merged(x: Coded, y: Coded, alpha: float, out: Array) -> tuple[Coded, Coded, Array]:
    """`product.merged` for operands as `Factor.load` gives them. ``alpha`` joins the steps."""
    left, right, out = product.merged(x.codes, y.codes.swapaxes(-1, -2), out)
    ones = (1,) * out.ndim
    x_steps = x.steps.reshape((*left.shape[:-1], 1) if x.steps.size > 1 else ones)
    y_steps = y.steps.reshape((*right.shape[:-2], 1, -1) if y.steps.size > 1 else ones)
    return Coded(left, alpha * x_steps), Coded(right, y_steps), out


@kernel(numba=".quantized_on_numba", cuda=".quantized_on_cuda")
def multiply_codes(ctx: Context, x: Coded, y: Coded, out: Array) -> None:
    """Fills ``out`` with the scaled sums. The arrays are as `merged` gives them."""
    exactly = product.Arithmetic(code_product, *exact_floats(x.codes.dtype), INT64, scaling(x, y))
    product.multiply(ctx, x.codes, y.codes, out, exactly)


def scaling(x: Coded, y: Coded) -> Callable[[Context, Array, Array, Tile], None]:
    """The ``finish`` of a `product.Arithmetic`."""

    def finish(ctx: Context, sums: Array, target: Array, tile: Tile) -> None:
        scale(ctx, sums, cut(x.steps, tile), cut(y.steps, tile), target)

    return finish


@kernel(numba=".pairs_on_numba")
def code_product(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    """``x @ y`` exactly, in a float type at least as wide as ``dtype``, which holds every sum.

    ``out`` is None, since the sums are not the result yet.
    """
    return through_floats(ctx, x, y, dtype, out)


def through_floats(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    sums = product.tile_product(ctx, x, y, dtype, out)
    sums += 0.0  # Zero times a negative code is -0, which some routines keep and integers lack.
    return sums


def scale(ctx: Context, sums: Array, x_steps: Array, y_steps: Array, out: Array) -> None:
    """The definition of a result: ``sum * (x_step * y_step)`` in float64, rounded once."""
    scaled = sums.astype(FLOAT64, copy=False)
    scaled *= x_steps * y_steps
    out[...] = as_float32(ctx, scaled) if out.dtype == FLOAT32 else scaled


def as_thin(x: Coded, y: Coded, out: Array) -> tuple[Coded, Coded, Array] | None:
    """The product as at most `THIN` rows times one matrix, transposed if need be. Or else None."""
    if not is_one_matrix(out) or min(out.shape[-2:]) > THIN:
        return None
    return as_matrices(x, y, out, transposed=out.shape[-2] > out.shape[-1])


def is_one_matrix(out: Array) -> bool:
    return bool(out.size == math.prod(out.shape[-2:]))


def as_matrices(x: Coded, y: Coded, out: Array, transposed: bool) -> tuple[Coded, Coded, Array]:
    """A product of one matrix each, without its batch axes, or else its transpose."""
    x, y = (Coded(*(array.reshape(array.shape[-2:]) for array in pair)) for pair in (x, y))
    out = out.reshape(out.shape[-2:])
    if transposed:
        return Coded(y.codes.T, y.steps.T), Coded(x.codes.T, x.steps.T), out.T
    return x, y, out
