"""`cross` and `cross_grad`."""

import math
from collections.abc import Callable

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops import broadcasting, rules
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.geometry import integers, on_numpy
from tensorwire_server.ops.plan import Outputs, Plan
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.streaming import COPIED_TILE, Tile, around, stream, tile_scratch

# The copies of a tile: three converted operands, two gradients on their way out, and the products.
TEMPORARIES = 7
# The two operands that each output is the cross product of.
FACTORS = {"result": ("x", "y"), "dx": ("y", "grad"), "dy": ("grad", "x")}


@op
def cross(x: Operand, y: Operand, axis: int | None = None) -> Plan:
    shape, axis = _result_layout(x, y, axis)
    operands = {"x": x, "y": y}
    if all(operand.dtype in (np.int32, np.int64) for operand in (x, y)):
        dtype = result_type = np.promote_types(x.dtype, y.dtype)
    else:
        result_type = rules.float_type(x, y)
        # As floats, the products of other integers would be rounded before they cancel.
        dtype = result_type if "f" in (x.dtype.kind, y.dtype.kind) else rules.INT64
    outputs = {"result": Spec(shape, result_type)}
    if x.shape != y.shape:
        return _broadcasting_plan(operands, outputs, shape, axis, dtype)
    return _plan(_cross(dtype), operands, outputs, axis, dtype)


@op
def cross_grad(
    x: Operand, y: Operand, grad: Operand, axis: int | None = None, wrt: str | None = None
) -> Plan:
    shape, axis = _result_layout(x, y, axis)
    rules.check_shape("grad", grad, shape)
    dtype = rules.float_type(x, y)
    outputs = rules.wanted_gradients(wrt, x, y, dtype)
    operands = {"x": x, "y": y, "grad": grad}
    if x.shape != y.shape:
        return _broadcasting_plan(operands, outputs, shape, axis, dtype)
    if wrt is None:
        return _plan(on_numpy.both_gradients, operands, outputs, axis, dtype)
    factors = {name: operands[name] for name in FACTORS[f"d{wrt}"]}
    return _plan(_cross(dtype), factors, outputs, axis, dtype)


def _cross(dtype: DType) -> Callable[..., None]:
    return on_numpy.cross if dtype.kind == "f" else integers.cross


def _result_layout(x: Spec, y: Spec, axis: int | None) -> tuple[Shape, int]:
    """The broadcast shape, and the axis of it that the vectors lie along."""
    shape = rules.broadcast_batch(x.shape, y.shape, "shapes")
    lengths = zip(*(broadcasting.at_rank(own.shape, len(shape)) for own in (x, y)), strict=True)
    possible = [number for number, pair in enumerate(lengths) if pair == (3, 3)]
    shapes = f"shape {shape}" if x.shape == y.shape else f"shapes {x.shape} and {y.shape}"
    if axis is None:
        if not possible:
            raise InvalidArgumentError(f"x and y must share an axis of length 3, got {shapes}")
        if len(possible) > 1:
            raise InvalidArgumentError(
                f"axis is required where several axes have length 3, got {shapes}; "
                "pass axis=-1 if each row is a vector"
            )
        return shape, possible[0]
    if rules.checked_axis("axis", axis, Spec(shape, x.dtype)) not in possible:
        raise InvalidArgumentError(f"axis must have length 3, got axis {axis} of {shapes}")
    return shape, axis % len(shape)


def _tile_bytes(dtype: DType) -> int:
    """The scratch for each element of a tile."""
    return TEMPORARIES * dtype.itemsize + (dtype.kind == "i") * integers.BYTES_PER_ELEMENT


def _plan(
    kernel: Callable[..., None],
    operands: dict[str, Operand],
    outputs: dict[str, Spec],
    axis: int,
    dtype: DType,
) -> Plan:
    """Calls ``kernel`` with tiles of the operands and then of the outputs, which share a shape."""
    result = next(iter(outputs.values()))
    outer, _, inner = shape = around(result.shape, axis)
    # The check of integers makes temporaries, as a conversion does.
    converts = dtype.kind == "i" or any(operand.dtype != dtype for operand in operands.values())

    def run_whole(ctx: Context) -> Outputs:
        """With nothing to convert or to cut into tiles, a small call is little but its kernel."""
        arrays, results = [], {}
        for operand in operands.values():
            arrays.append(operand.load(ctx).reshape(shape))
        for name, spec in outputs.items():
            results[name] = out = ctx.empty(spec)
            arrays.append(out.reshape(shape))
        kernel(ctx, *arrays)
        return results

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, **operands)
        results = {name: ctx.empty(spec) for name, spec in outputs.items()}
        if outer * inner == 0:
            return results
        sources = [operand.load(ctx).reshape(shape) for operand in operands.values()]
        targets = [out.reshape(shape) for out in results.values()]

        def work(tile: Tile) -> None:
            part = (tile[0], slice(None), tile[1])
            inputs = (source[part].astype(dtype, copy=False) for source in sources)
            kernel(ctx, *inputs, *(target[part] for target in targets))

        stream(ctx, (outer, inner), 3, work, converts=converts)
        return results

    per_element = _tile_bytes(dtype)
    on_gpu = per_element if converts else 0  # There a kernel reads its operands where they are.
    whole = not converts and 0 < result.size <= COPIED_TILE
    scratch = tile_scratch(result.size, 3, per_element, on_gpu)
    return Plan(outputs, run_whole if whole else run, **scratch)


def _broadcasting_plan(
    operands: dict[str, Operand],
    outputs: dict[str, Spec],
    shape: Shape,
    axis: int,
    dtype: DType,
) -> Plan:
    """Each output is the cross product of its `FACTORS`, summed over the axes that it lacks."""
    rows_shape = (1, *shape[:axis], *shape[axis + 1 :], 3)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, **operands)
        if 0 in shape:
            return {name: ctx.xp.zeros(spec.shape, spec.dtype) for name, spec in outputs.items()}

        def as_rows(array: Array) -> Array:
            ranked = array.reshape(broadcasting.at_rank(array.shape, len(rows_shape)))
            rows: Array = ctx.xp.moveaxis(ranked, axis + 1, -1)
            return rows

        results = {name: ctx.empty(spec) for name, spec in outputs.items()}
        sources = {
            name: [as_rows(operands[own].load(ctx)) for own in FACTORS[name]] for name in outputs
        }

        def product(pair: list[Array], tile: Tile) -> Array:
            a, b = (broadcasting.rows_of(ctx, own, rows_shape, tile, dtype) for own in pair)
            out = ctx.empty(Spec(a.shape, dtype))
            _cross(dtype)(ctx, *(rows.reshape(-1, 3, 1) for rows in (a, b, out)))
            return out

        targets = {name: as_rows(result) for name, result in results.items()}
        broadcasting.gather(
            ctx,
            rows_shape,
            targets,
            lambda tile: {name: product(pair, tile) for name, pair in sources.items()},
        )
        return results

    sums = broadcasting.sums_scratch(shape, outputs)
    per_element = _tile_bytes(dtype)
    held = 8 * broadcasting.HELD_TILES * bool(sums)
    tiles = tile_scratch(math.prod(shape), 3, per_element + held, per_element + 8)
    return Plan(outputs, run, scratch=sums, **tiles)
