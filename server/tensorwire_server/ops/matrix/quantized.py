"""The product of quantised operands, whose sums are exact and so alike on every back end."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops.matrix import product
from tensorwire_server.ops.matrix.transpose import transpose
from tensorwire_server.ops.quantization import passes
from tensorwire_server.ops.quantization.on_numpy import as_float32, as_float64
from tensorwire_server.ops.rules import FLOAT32, FLOAT64, INT64
from tensorwire_server.ops.streaming import Tile, cut

# A product with at most this many rows or columns spends its time reading the other operand.
THIN = 4
# What a CPU kernel may hold however small the tiles are: a packed panel, and rows of `x`.
KERNEL_BYTES = 2 << 20
# What making one step in float64 takes, from a max_abs of any type.
BYTES_PER_STEP = 48


class Coded(NamedTuple):
    """Matrices of codes, and in float64 the step: what a code of 1 stands for.

    Both have the same rank, and ``steps`` broadcasts to the result.
    """

    codes: Array
    steps: Array


@dataclass(frozen=True)
class Factor:
    """One operand of a quantised product, as a batch of vectors along the summed axis."""

    name: str
    operand: Operand
    # Set if the operand holds codes already.
    max_abs: Operand | None
    # As matrices, and whether their vectors are their rows. Otherwise they are their columns.
    shape: Shape
    by_rows: bool

    @property
    def vectors(self) -> Shape:
        """The shape of one value for each vector."""
        return (*self.shape[:-2], self.shape[-2 if self.by_rows else -1])

    def check(self) -> None:
        if self.max_abs is None:
            return
        if self.operand.dtype.name not in passes.CODE_TYPES:
            raise InvalidArgumentError(
                f"the codes of {self.name} must be int16 or int8, got {self.operand.dtype}"
            )
        allowed = dict.fromkeys([(), self.vectors[-1:], self.vectors])
        if self.max_abs.shape not in allowed:
            raise InvalidArgumentError(
                f"the max_abs of {self.name} must have one value, or one for each "
                f"{'row' if self.name == 'x' else 'column'} of the result: shape "
                f"{' or '.join(map(str, allowed))}, got {self.max_abs.shape}"
            )

    def scratch(self, codes: DType, each_vector: bool) -> int:
        if self.max_abs is not None:
            return BYTES_PER_STEP * (math.prod(self.vectors) if self.max_abs.ndim else 1)
        transposed = self.operand.nbytes * self._is_transposed_first(each_vector)
        steps = math.prod(self.vectors) if each_vector else 1
        return self.operand.size * codes.itemsize + transposed + BYTES_PER_STEP * steps

    def load(self, ctx: Context, codes: DType, each_vector: bool) -> Coded:
        """The vectors as rows. Floats are quantised: as a whole, or ``each_vector`` apart."""
        values, by_rows = self.operand.load(ctx).reshape(self.shape), self.by_rows
        if self.max_abs is not None:
            limits = passes.given_limits(ctx, self.max_abs)
        else:
            if self._is_transposed_first(each_vector):
                values, by_rows = _transposed(ctx, values), True
            count = math.prod(self.vectors) if each_vector else 1
            depth = values.size // count
            layout = (1, count, depth) if by_rows or count == 1 else (depth, count, 1)
            limits = passes.finite_largest(ctx, self.name, values, layout)
            values = passes.encode(ctx, values, layout, limits, codes)
        steps = as_float64(ctx, limits) / np.iinfo(codes).max
        if steps.size == 1:
            steps = steps.reshape((1,) * len(self.shape))
        else:
            steps = steps.reshape(self.vectors if steps.size > self.vectors[-1] else -1)
            steps = ctx.xp.ascontiguousarray(ctx.xp.broadcast_to(steps, self.vectors))[..., None]
        return Coded(values if by_rows else values.swapaxes(-1, -2), steps)

    def _is_transposed_first(self, each_vector: bool) -> bool:
        """The quantiser's channels are one axis, and a batch of columns is two that lie apart."""
        return each_vector and not self.by_rows and math.prod(self.shape[:-2]) > 1


def code_type(x: Factor, y: Factor, quantize: str | None) -> DType | None:
    """The type of the codes that are multiplied, or None for a product of floats."""
    x.check()
    y.check()
    given = {factor.operand.dtype for factor in (x, y) if factor.max_abs is not None}
    if given and quantize is not None:
        raise InvalidArgumentError(
            f"quantize must be left out beside a quantised operand, got {quantize!r}"
        )
    if len(given) > 1:
        raise InvalidArgumentError(
            f"the codes of x and y must have one type, got {x.operand.dtype} and {y.operand.dtype}"
        )
    if given:
        return given.pop()
    return None if quantize is None else passes.code_type("quantize", quantize)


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


def multiply(ctx: Context, x: Coded, y: Coded, alpha: float, out: Array) -> None:
    """``out = alpha * x @ y``, where both operands are as `Factor.load` gives them."""
    left, right, out = product.merged(x.codes, y.codes.swapaxes(-1, -2), out)
    ones = (1,) * out.ndim
    x_steps = x.steps.reshape((*left.shape[:-1], 1) if x.steps.size > 1 else ones)
    y_steps = y.steps.reshape((*right.shape[:-2], 1, -1) if y.steps.size > 1 else ones)
    multiply_codes(ctx, Coded(left, alpha * x_steps), Coded(right, y_steps), out)


@kernel(numba=".quantized_on_numba", cuda=".quantized_on_cuda")
def multiply_codes(ctx: Context, x: Coded, y: Coded, out: Array) -> None:
    """Fills ``out`` with the scaled sums. The arrays are as `product.merged` gives them."""

    def finish(ctx: Context, sums: Array, target: Array, tile: Tile) -> None:
        scale(ctx, sums, cut(x.steps, tile), cut(y.steps, tile), target)

    arithmetic = product.Arithmetic(code_product, *exact_floats(x.codes.dtype), INT64, finish)
    product.multiply(ctx, x.codes, y.codes, out, arithmetic)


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
    """The definition of a result: ``sum * (x_step * y_step)`` in float64, rounded to float32."""
    scaled = sums.astype(FLOAT64, copy=False)
    scaled *= x_steps * y_steps
    out[...] = as_float32(ctx, scaled)


def as_thin(x: Coded, y: Coded, out: Array) -> tuple[Coded, Coded, Array] | None:
    """The product as at most `THIN` rows times one matrix, transposed if need be. Or else None."""
    if out.size != math.prod(out.shape[-2:]) or min(out.shape[-2:]) > THIN:
        return None
    x, y = (Coded(*(array.reshape(array.shape[-2:]) for array in pair)) for pair in (x, y))
    out = out.reshape(out.shape[-2:])
    if len(out) <= len(out.T):
        return x, y, out
    return Coded(y.codes.T, y.steps.T), Coded(x.codes.T, x.steps.T), out.T


def _transposed(ctx: Context, matrices: Array) -> Array:
    *batch, rows, columns = matrices.shape
    out = ctx.empty(Spec((*batch, columns, rows), matrices.dtype))
    transpose(ctx, matrices.reshape(-1, rows, columns), (0, 2, 1), out)
    return out
