"""`cos_sim` and `cos_sim_grad`."""

import math

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops import rules
from tensorwire_server.ops.cosine import broadcast, on_numpy
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.plan import Outputs, Plan
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.streaming import SHARES, Tile, stream, stream_sum

# The floor of a float32 norm is raised to this, so that the product of two inverse norms is finite.
# Every float32 norm but 0 is far above it, so no result changes.
LEAST_FLOAT32_FLOOR = 2.0**-300


@op
def cos_sim(x: Operand, y: Operand, min_squared_norm: float = 0.0) -> Plan:
    shape, dtype = _pairs_shape(x, y), rules.float_type(x, y)
    width, floor = shape[-1], _norm_floor(min_squared_norm, dtype)
    if _must_broadcast(x, y):
        return broadcast.similarity_plan(x, y, shape, floor)
    shared = y.shape != x.shape
    per_row = Spec(x.shape[:-1], dtype)
    outputs = {"similarity": per_row, "x_norm": per_row, "y_norm": Spec(y.shape[:-1], dtype)}

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, x=x, y=y)
        results = {name: ctx.empty(spec) for name, spec in outputs.items()}
        similarity, x_norm, y_norm = (result.reshape(-1) for result in results.values())
        xs, ys = _rows(ctx, x), _rows(ctx, y, dtype if shared else None)
        if shared and not len(xs):  # With no row to pair it with, y still has a norm.
            xs, similarity, x_norm = ys, ctx.xp.empty(1, dtype), ctx.xp.empty(1, dtype)

        def work(tile: Tile) -> None:
            y_tile = () if shared else tile
            pair = xs[tile].astype(dtype, copy=False), ys[y_tile].astype(dtype, copy=False)
            on_numpy.cosines(ctx, *pair, floor, similarity[tile], x_norm[tile], y_norm[y_tile])

        stream(ctx, (len(xs),), width, work, converts=not xs.dtype == ys.dtype == dtype)
        return results

    copies = _copied_bytes(dtype, x, y)
    return Plan(
        outputs,
        run,
        scratch=rules.converted_bytes(dtype, y) if shared else 0,
        **on_numpy.scratch(max(x.size, y.size, per_row.size), width, gpu_bytes=copies),
    )


@op
def cos_sim_grad(
    x: Operand,
    y: Operand,
    grad: Operand,
    min_squared_norm: float = 0.0,
    wrt: str | None = None,
) -> Plan:
    shape, dtype = _pairs_shape(x, y), rules.float_type(x, y)
    width, floor = shape[-1], _norm_floor(min_squared_norm, dtype)
    rules.check_shape("grad", grad, shape[:-1])
    outputs = rules.wanted_gradients(wrt, x, y, dtype)
    if _must_broadcast(x, y):
        return broadcast.gradient_plan(x, y, grad, outputs, floor)
    shared = y.shape != x.shape
    sums_dy = shared and "dy" in outputs

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, x=x, y=y, grad=grad)
        if x.size == 0:
            return {name: ctx.xp.zeros(spec.shape, dtype) for name, spec in outputs.items()}
        results = {name: ctx.empty(spec) for name, spec in outputs.items()}
        xs, ys = _rows(ctx, x), _rows(ctx, y, dtype if shared else None)
        grads = grad.load(ctx).reshape(-1)

        def part(name: str, tile: Tile) -> Array | None:
            return results[name].reshape(-1, width)[tile] if name in results else None

        def inputs(tile: Tile) -> tuple[Array, Array, Array]:
            return (
                xs[tile].astype(dtype, copy=False),
                ys if shared else ys[tile].astype(dtype, copy=False),
                grads[tile].astype(dtype, copy=False),
            )

        def by_row(tile: Tile) -> None:
            on_numpy.gradients(ctx, *inputs(tile), floor, part("dx", tile), part("dy", tile))

        def summed(tile: Tile) -> Array:
            return on_numpy.summed_gradient(ctx, *inputs(tile), floor, part("dx", tile))

        converts = not xs.dtype == ys.dtype == grads.dtype == dtype
        if sums_dy:
            results["dy"][...] = stream_sum(ctx, (len(xs),), width, summed, converts=converts)
        else:
            stream(ctx, (len(xs),), width, by_row, converts=converts)
        return results

    copies = _copied_bytes(dtype, x, y, grad) + sums_dy * dtype.itemsize
    partial_sums = min(SHARES, grad.size) + 2 if sums_dy else 0
    return Plan(
        outputs,
        run,
        scratch=(partial_sums + shared) * width * rules.FLOAT64.itemsize,
        **on_numpy.scratch(x.size, width, gpu_bytes=copies),
    )


def _copied_bytes(dtype: DType, *operands: Spec) -> int:
    """For each element of a tile, the bytes of the operands that have to be converted."""
    return sum(dtype.itemsize for operand in operands if operand.dtype != dtype)


def _must_broadcast(x: Spec, y: Spec) -> bool:
    """The kernels take a row of ``y`` for each row of ``x``, or one row for all, as they are."""
    return x.ndim == 0 or y.shape not in (x.shape, x.shape[-1:], (1, x.shape[-1]))


def _pairs_shape(x: Spec, y: Spec) -> Shape:
    """The shape of the paired rows. A single row of ``y`` adds no axis, even to a 1-D ``x``."""
    if x.ndim == y.ndim == 0:
        raise InvalidArgumentError("x must have at least 1 axis, got shape ()")
    return rules.broadcast_batch(x.shape, y.shape, "shapes") if _must_broadcast(x, y) else x.shape


def _norm_floor(min_squared_norm: float, dtype: DType) -> float:
    if not 0 <= min_squared_norm < math.inf:
        raise InvalidArgumentError(
            f"min_squared_norm must be finite and at least 0, got {min_squared_norm}"
        )
    if min_squared_norm == 0:
        return 0.0
    return max(math.sqrt(min_squared_norm), LEAST_FLOAT32_FLOOR if dtype == rules.FLOAT32 else 0)


def _rows(ctx: Context, operand: Operand, dtype: DType | None = None) -> Array:
    return operand.load(ctx, dtype).reshape(math.prod(operand.shape[:-1]), operand.shape[-1])
