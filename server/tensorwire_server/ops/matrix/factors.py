"""The operands of a product with codes: their rules, and how each becomes codes and steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops.matrix.transpose import transpose
from tensorwire_server.ops.quantization import passes
from tensorwire_server.ops.quantization.on_numpy import as_float64
from tensorwire_server.ops.rules import checked_axis

# What making one step in float64 takes, from a max_abs of any type.
BYTES_PER_STEP = 48


class Coded(NamedTuple):
    """Matrices of codes, and in float64 the step: what a code of 1 stands for.

    Both have the same rank, and ``steps`` broadcasts to the result. Floats beside quantised
    weights take the place of codes, with a step of 1.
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
    # The operand's own axes that tell its vectors apart, and the one that `max_abs` runs along.
    vector_axes: range
    channel_axis: int | None

    @property
    def vectors(self) -> Shape:
        """The shape of one value for each vector."""
        return (*self.shape[:-2], self.shape[-2 if self.by_rows else -1])

    def check(self) -> None:
        if self.max_abs is None:
            if self.channel_axis is not None:
                raise InvalidArgumentError(f"{self.name}_channel_axis needs {self.name}_max_abs")
            return
        if self.operand.dtype.name not in passes.CODE_TYPES:
            raise InvalidArgumentError(
                f"the codes of {self.name} must be int16 or int8, got {self.operand.dtype}"
            )
        allowed = [self.vectors[-1:], self.vectors]
        if self.channel_axis is None:
            allowed.insert(0, ())
        else:
            self._check_axis(self.channel_axis)
        if self.max_abs.shape not in allowed:
            raise InvalidArgumentError(
                f"the max_abs of {self.name} must have one value, or one for each {self._line} "
                f"of the result: shape {' or '.join(map(str, dict.fromkeys(allowed)))}, "
                f"got {self.max_abs.shape}"
            )
        if self.channel_axis is None and self._fits_another_axis(self.max_abs.shape):
            raise InvalidArgumentError(
                f"the channel_axis of {self.name} is required, since a max_abs of shape "
                f"{self.max_abs.shape} fits several axes of shape {self.operand.shape}"
            )

    @property
    def _line(self) -> str:
        return "row" if self.name == "x" else "column"

    def _check_axis(self, axis: int) -> None:
        """A scale can be applied after the sum only if it is the same for all of its terms."""
        name = f"the channel_axis of {self.name}"
        if checked_axis(name, axis, self.operand) not in self.vector_axes:
            usable = " or ".join(map(str, self.vector_axes)) or "none"
            raise InvalidArgumentError(
                f"{name} must give the {self._line}s of the result, which for shape "
                f"{self.operand.shape} is axis {usable}, got {axis}; quantise along that"
            )

    def _fits_another_axis(self, max_abs: Shape) -> bool:
        if not max_abs or max_abs[-1] < 2:
            return False
        others = [self.shape[-1 if self.by_rows else -2]]
        if len(max_abs) == 1:
            others += [
                n for axis, n in enumerate(self.operand.shape) if axis not in self.vector_axes
            ]
        return max_abs[-1] in others

    def scratch(self, codes: DType | None, each_vector: bool) -> int:
        if self.max_abs is not None:
            return BYTES_PER_STEP * (math.prod(self.vectors) if self.max_abs.ndim else 1)
        if codes is None:
            return BYTES_PER_STEP
        transposed = self.operand.nbytes * self._is_transposed_first(each_vector)
        steps = math.prod(self.vectors) if each_vector else 1
        return self.operand.size * codes.itemsize + transposed + BYTES_PER_STEP * steps

    def load(self, ctx: Context, codes: DType | None, each_vector: bool) -> Coded:
        """The vectors as rows. With ``codes``, floats are quantised, whole or ``each_vector``."""
        values, by_rows = self.operand.load(ctx).reshape(self.shape), self.by_rows
        if self.max_abs is not None:
            limits = passes.given_limits(ctx, self.max_abs)
        elif codes is None:
            one = ctx.xp.ones((1,) * len(self.shape), np.float64)
            return Coded(values if by_rows else values.swapaxes(-1, -2), one)
        else:
            if self._is_transposed_first(each_vector):
                values, by_rows = _transposed(ctx, values), True
            count = math.prod(self.vectors) if each_vector else 1
            depth = values.size // count
            layout = (1, count, depth) if by_rows or count == 1 else (depth, count, 1)
            limits = passes.finite_largest(ctx, self.name, values, layout)
            values = passes.encode_finite(ctx, values, layout, limits, codes)
        steps = as_float64(ctx, limits) / np.iinfo(values.dtype).max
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
    """The type of both operands' codes, or None if either stays in floats."""
    x.check()
    y.check()
    given = [factor.operand.dtype for factor in (x, y) if factor.max_abs is not None]
    if len(set(given)) > 1:
        raise InvalidArgumentError(
            f"the codes of x and y must have one type, got {x.operand.dtype} and {y.operand.dtype}"
        )
    if quantize is None:
        return given[0] if len(given) == 2 else None
    codes = passes.code_type("quantize", quantize)
    if given and codes != given[0]:
        raise InvalidArgumentError(
            f"quantize must be the type of the codes beside it, {given[0]}, got {quantize!r}"
        )
    return codes


def _transposed(ctx: Context, matrices: Array) -> Array:
    *batch, rows, columns = matrices.shape
    out = ctx.empty(Spec((*batch, columns, rows), matrices.dtype))
    transpose(ctx, matrices.reshape(-1, rows, columns), (0, 2, 1), out)
    return out
