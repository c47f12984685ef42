"""Shape rules and memory bounds of cdist and cdist_grad."""

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops import rules
from tensorwire_server.ops.broadcasting import at_rank
from tensorwire_server.ops.distance import (
    bits_on_cuda,
    bits_on_numpy,
    grad_in_long_double,
    on_cuda,
    on_numpy,
    ranges,
)
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.plan import Outputs, Plan
from tensorwire_server.ops.registry import op


@op
def cdist(x: Operand, y: Operand, metric: str = "minkowski", p: float | None = None) -> Plan:
    measure = Metric.parse(metric, p)
    result = Spec(_pairs_shape(x, y), rules.float_type(x, y))
    measure.check_rows(x=x, y=y)
    if not (result.size and x.shape[-1]):
        value = int(measure.name == "cosine")
        return Plan({"result": result}, lambda ctx: {"result": _full(ctx, result, value)})
    x_shape, y_shape, shape = _fewest_batch_axes(x.shape, y.shape, result.shape)

    def run(ctx: Context) -> Outputs:
        out = ctx.empty(result)
        rows = x.load(ctx).reshape(x_shape), y.load(ctx).reshape(y_shape)
        if measure.of_bits:
            bits_on_numpy.distances(ctx, *rows, out.reshape(shape))
        else:
            check_exact(ctx, result.dtype, x=x, y=y)
            on_numpy.distances(ctx, measure, *rows, out.reshape(shape))
        return {"result": out}

    if measure.of_bits:
        row_bytes = x.shape[-1] * x.dtype.itemsize
        return Plan(
            {"result": result},
            run,
            thread_scratch=bits_on_numpy.distance_scratch(shape, row_bytes),
            gpu_scratch=bits_on_cuda.distance_scratch(shape, row_bytes),
        )
    return Plan(
        {"result": result},
        run,
        thread_scratch=on_numpy.distance_scratch(measure, shape, x.shape[-1], result.dtype),
        gpu_scratch=on_cuda.distance_scratch(
            measure, Spec(x_shape, x.dtype), Spec(y_shape, y.dtype), Spec(shape, result.dtype)
        ),
    )


@op
def cdist_grad(
    x: Operand,
    y: Operand,
    grad: Operand,
    metric: str = "minkowski",
    p: float | None = None,
    wrt: str | None = None,
) -> Plan:
    measure = Metric.parse(metric, p)
    if measure.of_bits:
        raise InvalidArgumentError("metric 'bit_hamming' has no gradient")
    pairs = Spec(_pairs_shape(x, y), rules.float_type(x, y))
    rules.check_shape("grad", grad, pairs.shape)
    outputs = rules.wanted_gradients(wrt, x, y, pairs.dtype)
    if not (pairs.size and x.shape[-1] and measure.p):
        return Plan(outputs, lambda ctx: {name: _full(ctx, outputs[name], 0) for name in outputs})
    x_shape, y_shape, shape = _fewest_batch_axes(x.shape, y.shape, pairs.shape)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, pairs.dtype, x=x, y=y, grad=grad)
        out = {name: ctx.empty(spec) for name, spec in outputs.items()}
        dx = out["dx"].reshape(x_shape) if "dx" in out else None
        dy = out["dy"].reshape(y_shape) if "dy" in out else None
        xs, ys = x.load(ctx).reshape(x_shape), y.load(ctx).reshape(y_shape)
        weights = grad.load(ctx).reshape(shape)
        in_range = on_numpy.gradients(ctx, measure, xs, ys, weights, dx, dy)
        # No wider type helps with an input that is not finite.
        if not in_range and all(ranges.is_finite(ctx, array) for array in (xs, ys, weights)):
            widened = _in_float64 if pairs.dtype == rules.FLOAT32 else _in_long_double
            for result, wide in zip((dx, dy), widened(ctx, measure, xs, ys, weights), strict=True):
                if result is not None:
                    result[...] = wide
        return out

    return Plan(
        outputs,
        run,
        scratch=on_numpy.totals_scratch(measure, shape, x_shape, y_shape),
        thread_scratch=on_numpy.gradient_scratch(measure, shape, x.shape[-1], pairs.dtype),
        gpu_scratch=on_cuda.gradient_scratch(Spec(shape, pairs.dtype), x.shape[-1]),
    )


# Few calls need a wider type, so these two claim their memory only when they run.


def _in_float64(ctx: Context, metric: Metric, x: Array, y: Array, grad: Array) -> list[Array]:
    def tile_bytes(dtype: DType) -> int:
        if ctx.backend.device_memory is not None:
            return on_cuda.gradient_scratch(Spec(grad.shape, dtype), x.shape[-1])
        return ctx.threads * on_numpy.gradient_scratch(metric, grad.shape, x.shape[-1], dtype)

    larger_tiles = max(tile_bytes(rules.FLOAT64) - tile_bytes(rules.FLOAT32), 0)
    ctx.reserve_scratch(rules.FLOAT64.itemsize * (x.size + y.size) + larger_tiles)
    dx, dy = (ctx.empty(Spec(rows.shape, rules.FLOAT64)) for rows in (x, y))
    on_numpy.gradients(ctx, metric, x, y, grad, dx, dy)
    return [dx, dy]


def _in_long_double(ctx: Context, metric: Metric, x: Array, y: Array, grad: Array) -> list[Array]:
    downloads = 0 if ctx.backend.device_memory is None else x.nbytes + y.nbytes + grad.nbytes
    ctx.reserve(grad_in_long_double.scratch(x, y) + downloads)
    wide = grad_in_long_double.gradients(ctx, metric, *map(ctx.backend.to_host, (x, y, grad)))
    return [ctx.backend.to_device(gradient) for gradient in wide]


def _pairs_shape(x: Spec, y: Spec) -> Shape:
    for name, operand in (("x", x), ("y", y)):
        if operand.ndim < 2:
            raise InvalidArgumentError(
                f"{name} must have at least 2 axes (rows, features), got shape {operand.shape}"
            )
    if x.shape[-1] != y.shape[-1]:
        raise InvalidArgumentError(
            f"x and y must have the same number of features, got shapes {x.shape} and {y.shape}"
        )
    return (*rules.broadcast_batch(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2])


def _fewest_batch_axes(x: Shape, y: Shape, pairs: Shape) -> tuple[Shape, Shape, Shape]:
    """The three shapes at one rank. Matrices of x that all meet one matrix of y become one."""
    x, y = at_rank(x, len(pairs)), at_rank(y, len(pairs))
    while len(y) > 2 and y[-3] == 1:
        x, y, pairs = ((*s[:-3], s[-3] * s[-2], s[-1]) for s in (x, y, pairs))
    return x, y, pairs


def _full(ctx: Context, spec: Spec, value: int) -> Array:
    out = ctx.empty(spec)
    out.fill(value)
    return out
