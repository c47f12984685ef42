"""`take`, `topk`, `reduce`, `combine`, `reshape` and `cast`."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tensorwire.arguments import MAX_RANK
from tensorwire.casting import check_addressable
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.indices import check_integers
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import DType, Shape, Spec
from tensorwire_server.ops import rules
from tensorwire_server.ops.basic import arithmetic, conversion, gather, reduction, selection
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.plan import Outputs, Plan
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.streaming import around


@op
def take(x: Operand, indices: Operand, axis: int = 0) -> Plan:
    axis = rules.checked_axis("axis", axis, x)
    check_integers("indices", indices)
    result = _result((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)

    def run(ctx: Context) -> Outputs:
        return {"result": gather.take(ctx, x, indices, axis).reshape(result.shape)}

    return Plan(
        {"result": result},
        run,
        reads_in_parts=x if axis == 0 else None,
        scratch=gather.scratch(x, indices, axis),
    )


@op
def topk(x: Operand, k: int, axis: int = -1, largest: bool = False) -> Plan:
    axis = rules.checked_axis("axis", axis, x)
    if k < 0:
        raise InvalidArgumentError(f"k must be at least 0, got {k}")
    layout, k = around(x.shape, axis), min(k, x.shape[axis])
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    outputs = {"values": Spec(shape, x.dtype), "indices": Spec(shape, rules.INT64)}

    def run(ctx: Context) -> Outputs:
        if 0 in shape:
            return {name: ctx.empty(spec) for name, spec in outputs.items()}
        values, indices = selection.top(ctx, x.load(ctx).reshape(layout), k, largest)
        return {"values": values.reshape(shape), "indices": indices.reshape(shape)}

    tiles = functools.partial(selection.tile_scratch, layout, k)
    return Plan(outputs, run, selection.scratch(layout, k), tile_scratch=tiles)


@op
def reduce(x: Operand, how: str, axis: int | None = None, keepdims: bool = False) -> Plan:
    if axis is None:
        layout, shape = (1, x.size, 1), (1,) * (x.ndim * keepdims)
    else:
        axis = rules.checked_axis("axis", axis, x)
        layout = around(x.shape, axis)
        shape = (*x.shape[:axis], *(1,) * keepdims, *x.shape[axis + 1 :])
    if how in ("min", "max"):
        if layout[1] == 0:
            along = "" if axis is None else f" along axis {axis}"
            raise InvalidArgumentError(
                f"x must have a value{along} to have a {how}, got shape {x.shape}"
            )
        dtype = x.dtype
    else:
        dtype = rules.INT64 if how == "sum" and _whole(x) else rules.float_type(x)

    def run(ctx: Context) -> Outputs:
        if how == "mean":  # Sums are kept in float64.
            check_exact(ctx, rules.FLOAT64, x=x)
        if x.size == 0:
            return {"result": ctx.xp.full(shape, np.nan if how == "mean" else 0, dtype)}
        result = reduction.reduce(ctx, x.load(ctx).reshape(layout), how, dtype)
        return {"result": result.reshape(shape)}

    return Plan({"result": Spec(shape, dtype)}, run, **reduction.scratch(layout, x.dtype, how))


@op
def combine(x: Operand, y: Operand, how: str) -> Plan:
    shape = rules.broadcast_batch(x.shape, y.shape, "shapes")
    result = _result(shape, _combined_type(x, y, how))

    def run(ctx: Context) -> Outputs:
        return {"result": arithmetic.combine(ctx, x, y, how, result)}

    return Plan({"result": result}, run, **arithmetic.scratch(x, y, result))


@op
def reshape(x: Operand, shape: Sequence[int] = ()) -> Plan:
    result = _result(_resolved(x, tuple(shape)), x.dtype)
    return Plan({"result": result}, lambda ctx: {"result": x.load(ctx).reshape(result.shape)})


@op
def cast(x: Operand, dtype: str) -> Plan:
    result = Spec(x.shape, np.dtype(dtype))

    def run(ctx: Context) -> Outputs:
        return {"result": conversion.cast(ctx, "x", x.load(ctx), result.dtype)}

    return Plan({"result": result}, run, **conversion.scratch(x.size))


def _whole(operand: Spec) -> bool:
    return operand.dtype.kind != "f"


def _result(shape: Shape, dtype: DType) -> Spec:
    """A result whose shape the caller chose, once it is known to make an array."""
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"the result may have at most {MAX_RANK} axes, got {len(shape)}")
    check_addressable("the result", shape)
    return Spec(shape, dtype)


def _combined_type(x: Operand, y: Operand, how: str) -> DType:
    typed = [operand for operand in (x, y) if not operand.weak] or [x, y]
    whole = _whole(x) and _whole(y)
    if how in ("minimum", "maximum"):
        first, last = typed[0].dtype, typed[-1].dtype
        if whole:
            common = np.promote_types(first, last)
            # No integer type holds both uint64 and int8, and bool holds hardly any number.
            too_narrow = common.kind == "b" and x.dtype != y.dtype
            return rules.INT64 if common.kind == "f" or too_narrow else common
        if first == last and first.kind == "f":
            return first
    return rules.INT64 if whole and how != "divide" else rules.float_type(*typed)


def _resolved(x: Spec, shape: Shape) -> Shape:
    """``shape`` with the right extent in place of a -1."""
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"shape may have at most {MAX_RANK} axes, got {len(shape)}")
    if min(shape, default=0) < -1 or shape.count(-1) > 1:
        raise InvalidArgumentError(f"shape may have no negative extent but one -1, got {shape}")
    known = abs(math.prod(shape))
    if -1 in shape and known == 0:
        raise InvalidArgumentError(f"shape may not have both a 0 and a -1, got {shape}")
    resolved = tuple(x.size // known if extent == -1 else extent for extent in shape)
    if math.prod(resolved) != x.size:
        raise InvalidArgumentError(
            f"shape must hold the {x.size} elements of shape {x.shape}, got {shape}"
        )
    return resolved
