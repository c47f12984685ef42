"""`cross` and `cross_grad`."""

from collections.abc import Callable

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import DType, Spec
from tensorwire_server.ops import rules
from tensorwire_server.ops.geometry import on_numpy
from tensorwire_server.ops.plan import Outputs, Plan
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.streaming import Tile, around, stream, tile_scratch

# Three converted operands, and either two gradients on their way out or the products of one.
TEMPORARIES = 5


@op
def cross(x: Operand, y: Operand, axis: int | None = None) -> Plan:
    axis = _vector_axis(x, y, axis)
    wraps = all(operand.dtype in (np.int32, np.int64) for operand in (x, y))
    dtype = np.promote_types(x.dtype, y.dtype) if wraps else rules.float_type(x, y)
    return _plan(on_numpy.cross, [x, y], {"result": Spec(x.shape, dtype)}, axis, dtype)


@op
def cross_grad(
    x: Operand, y: Operand, grad: Operand, axis: int | None = None, wrt: str | None = None
) -> Plan:
    axis = _vector_axis(x, y, axis)
    rules.check_shape("grad", grad, x.shape)
    dtype = rules.float_type(x, y)
    outputs = rules.wanted_gradients(wrt, x, y, dtype)
    if wrt is None:
        return _plan(on_numpy.both_gradients, [x, y, grad], outputs, axis, dtype)
    return _plan(on_numpy.cross, [y, grad] if wrt == "x" else [grad, x], outputs, axis, dtype)


def _vector_axis(x: Spec, y: Spec, axis: int | None) -> int:
    if x.shape != y.shape:
        raise InvalidArgumentError(f"x and y must have the same shape, got {x.shape} and {y.shape}")
    if axis is None:
        if 3 not in x.shape:
            raise InvalidArgumentError(f"x must have an axis of length 3, got shape {x.shape}")
        return x.shape.index(3)
    if x.shape[rules.checked_axis("axis", axis, x)] != 3:
        raise InvalidArgumentError(f"axis must have length 3, got axis {axis} of shape {x.shape}")
    return axis % x.ndim


def _plan(
    kernel: Callable[..., None],
    operands: list[Operand],
    outputs: dict[str, Spec],
    axis: int,
    dtype: DType,
) -> Plan:
    """Calls ``kernel`` with tiles of the operands and then of the outputs, which share a shape."""
    outer, _, inner = shape = around(operands[0].shape, axis)

    def run(ctx: Context) -> Outputs:
        results = {name: ctx.empty(spec) for name, spec in outputs.items()}
        if outer * inner == 0:
            return results
        sources = [operand.load(ctx).reshape(shape) for operand in operands]
        targets = [result.reshape(shape) for result in results.values()]

        def work(tile: Tile) -> None:
            part = (tile[0], slice(None), tile[1])
            inputs = (source[part].astype(dtype, copy=False) for source in sources)
            kernel(ctx, *inputs, *(target[part] for target in targets))

        converts = any(operand.dtype != dtype for operand in operands)
        stream(ctx, (outer, inner), 3, work, converts=converts)
        return results

    per_element = TEMPORARIES * dtype.itemsize
    return Plan(outputs, run, **tile_scratch(operands[0].size, 3, per_element, per_element))
