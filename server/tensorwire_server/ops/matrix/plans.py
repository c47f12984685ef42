"""`transpose` and `matmul`."""

import math
from collections.abc import Sequence

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Shape, Spec
from tensorwire_server.ops import rules
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.matrix import product, quantized, weight_only
from tensorwire_server.ops.matrix import transpose as transposing
from tensorwire_server.ops.matrix.factors import Factor, code_type
from tensorwire_server.ops.plan import Outputs, Plan, TileScratch
from tensorwire_server.ops.quantization import passes
from tensorwire_server.ops.registry import op


@op
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Plan:
    order = _permutation(x, axes)
    result = Spec(tuple(x.shape[axis] for axis in order), x.dtype)

    def run(ctx: Context) -> Outputs:
        out = ctx.empty(result)
        if result.size:
            transposing.transpose(ctx, x.load(ctx), order, out)
        return {"result": out}

    needs = min(x.size, transposing.BOX) * transposing.BYTES_PER_ELEMENT
    return Plan({"result": result}, run, scratch=needs, thread_scratch=needs)


@op
def matmul(
    x: Operand,
    y: Operand,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    flatten_x: int = 0,
    flatten_y: int = 0,
    quantize: str | None = None,
    x_max_abs: Operand | None = None,
    y_max_abs: Operand | None = None,
    x_channel_axis: int | None = None,
    y_channel_axis: int | None = None,
) -> Plan:
    x_shape, y_shape = _matrices("x", x, flatten_x), _matrices("y", y, flatten_y)
    rows, depth = x_shape[:-3:-1] if transpose_x else x_shape[-2:]
    y_depth, columns = y_shape[:-3:-1] if transpose_y else y_shape[-2:]
    if depth != y_depth:
        raise InvalidArgumentError(
            f"x must have as many columns as y has rows, got {rows} × {depth} and "
            f"{y_depth} × {columns} matrices from shapes {x.shape} and {y.shape}"
        )
    batch = rules.broadcast_batch(x_shape[:-2], y_shape[:-2])
    kept_rows = () if x.ndim == 1 and not transpose_x else (rows,)
    kept_columns = () if y.ndim == 1 and not transpose_y else (columns,)
    x_axes, y_axes = _own_axes("x", x, flatten_x), _own_axes("y", y, flatten_y)
    factors = (
        Factor("x", x, x_max_abs, x_shape, not transpose_x, x_axes[transpose_x], x_channel_axis),
        Factor("y", y, y_max_abs, y_shape, transpose_y, y_axes[not transpose_y], y_channel_axis),
    )
    codes = code_type(*factors, quantize)
    floats = {each.name: each.operand for each in factors if each.max_abs is None}
    # Beside given codes, floats that are quantised have a scale for each row or column.
    given = len(floats) < 2
    dtype = rules.float_type(*floats.values()) if codes is None else rules.FLOAT32
    result = Spec((*batch, *kept_rows, *kept_columns), dtype)

    def run(ctx: Context) -> Outputs:
        if result.size == 0 or depth == 0:
            return {"result": ctx.xp.full(result.shape, alpha * 0, dtype)}
        out = ctx.empty(result)
        matrices = out.reshape(*batch, rows, columns)
        if codes is None:
            check_exact(ctx, dtype, **floats)
        if codes is None and not given:
            left = _swapped(x.load(ctx).reshape(x_shape), transpose_x)
            right = _swapped(y.load(ctx).reshape(y_shape), transpose_y)
            arrays = product.merged(left, right, matrices)
            product.multiply(ctx, *arrays, product.in_floats(dtype, alpha))
            return {"result": out}
        x_coded, y_coded = (factor.load(ctx, codes, each_vector=given) for factor in factors)
        coded = quantized.merged(x_coded, y_coded, alpha, matrices)
        if codes is None:
            weight_only.multiply(ctx, *coded, x_is_weights=x_max_abs is not None)
        else:
            quantized.multiply_codes(ctx, *coded)
        return {"result": out}

    def needs(divisor: int) -> TileScratch:
        converts = codes is not None or not x.dtype == y.dtype == dtype
        tiles = product.scratch((*batch, rows, columns), depth, converts, divisor)
        if codes is None and not given:
            return tiles
        encoded = 0 if codes is None else max((each.size for each in floats.values()), default=0)
        encoding = passes.scratch(encoded, encoded // max(depth, 1) if given else 1)
        kernels = min(quantized.KERNEL_BYTES, 64 * (x.size + y.size + result.size))
        # A GPU may copy the few rows of a thin product whole.
        itemsize = dtype.itemsize if codes is None else codes.itemsize
        copied = min(max(rows, columns), quantized.THIN) * depth * itemsize
        return {
            "thread_scratch": max(tiles["thread_scratch"], encoding["thread_scratch"], kernels),
            "gpu_scratch": max(tiles["gpu_scratch"] + copied, encoding["gpu_scratch"]),
        }

    whole = 0
    if codes is not None:
        quantized.check_depth(depth, codes, given)
    if codes is not None or given:
        whole = sum(factor.scratch(codes, each_vector=given) for factor in factors)
    return Plan({"result": result}, run, whole, tile_scratch=needs)


def _permutation(x: Spec, axes: Sequence[int] | None) -> Shape:
    if axes is None:
        if x.ndim < 2:
            raise InvalidArgumentError(
                f"x must have at least 2 axes unless axes is given, got shape {x.shape}"
            )
        return (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    if len(axes) != x.ndim:
        raise InvalidArgumentError(
            f"axes must have an entry for each axis of shape {x.shape}, got {len(axes)}"
        )
    order = tuple(rules.checked_axis("each of axes", axis, x) for axis in axes)
    if len(set(order)) != x.ndim:
        raise InvalidArgumentError(f"axes must name each axis once, got {tuple(axes)}")
    return order


def _matrices(name: str, operand: Spec, flatten: int) -> Shape:
    """The operand's shape as a batch of matrices, before any transpose."""
    shape = operand.shape
    if not shape:
        raise InvalidArgumentError(f"{name} must have at least 1 axis, got shape ()")
    if flatten not in (0, 1):
        if not 1 < flatten < len(shape):
            raise InvalidArgumentError(
                f"flatten_{name} must be 0, 1, or less than the rank of shape {shape}, "
                f"got {flatten}"
            )
        return math.prod(shape[:flatten]), math.prod(shape[flatten:])
    if len(shape) == 1:
        return (1, *shape) if name == "x" else (*shape, 1)
    return shape


def _own_axes(name: str, operand: Spec, flatten: int) -> tuple[range, range]:
    """The operand's axes that become the rows of `_matrices`, and those that become the columns."""
    if operand.ndim == 1:
        return (range(0), range(1)) if name == "x" else (range(1), range(0))
    first, split = (0, flatten) if flatten > 1 else (operand.ndim - 2, operand.ndim - 1)
    return range(first, split), range(split, operand.ndim)


def _swapped(matrices: Array, swap: bool) -> Array:
    return matrices.swapaxes(-1, -2) if swap else matrices
