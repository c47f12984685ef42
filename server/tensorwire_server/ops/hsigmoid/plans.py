"""The hierarchical sigmoid's ops. A step with logit ``u`` takes bit 1 with chance sigmoid(u)."""

import functools
import math

from tensorwire.arguments import Fields
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Shape, Spec
from tensorwire_server.ops.bit_code import by_node
from tensorwire_server.ops.bit_code.codes import parse_code, vector_length
from tensorwire_server.ops.bit_code.rules import feature_count, plan_along
from tensorwire_server.ops.bit_code.steps import by_samples
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.hsigmoid import on_numpy, topk_on_numpy
from tensorwire_server.ops.hsigmoid.topk import Model, TopkSize
from tensorwire_server.ops.hsigmoid.tree import CompleteTree, parse_tree
from tensorwire_server.ops.plan import Outputs, Plan, TileScratch
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.rules import FLOAT64, INT64, check_shape, converted_bytes, float_type


@op
def hsigmoid_loss(
    x: Operand,
    code: Fields,
    weight: Operand,
    bias: Operand | None = None,
    paddle_compat: bool = False,
) -> Plan:
    paths, dtype = parse_code(code), float_type(x, weight, bias)
    features = feature_count(x, weight, paths)
    _check_bias(bias, weight)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, x=x, weight=weight, bias=bias)
        steps, loss = paths.steps(ctx, weight.shape[0]), ctx.xp.zeros(paths.samples, dtype)
        kernel = functools.partial(on_numpy.follow_paths, paddle_compat=paddle_compat)
        by_samples(ctx, kernel, steps, dtype, _load(ctx, weight, bias), [x.load(ctx), loss])
        return {"result": loss}

    return plan_along(paths, dtype, {"result": Spec((paths.samples,), dtype)}, run, features)


@op
def hsigmoid_loss_grad(
    x: Operand,
    code: Fields,
    weight: Operand,
    bias: Operand | None = None,
    grad: Operand | None = None,
    sparse: bool = False,
) -> Plan:
    paths, dtype = parse_code(code), float_type(x, weight, bias)
    features = feature_count(x, weight, paths)
    samples, nodes = paths.samples, weight.shape[0]
    _check_bias(bias, weight)
    if grad is not None:
        check_shape("grad", grad, (samples,))

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, x=x, weight=weight, bias=bias, grad=grad)
        xp, steps, inputs = ctx.xp, paths.steps(ctx, nodes), x.load(ctx, dtype)
        # The kernel fills every row, unless there is no step for it to take.
        blank = xp.empty if paths.size else xp.zeros
        result = {"loss": blank(samples, dtype), "dx": blank(x.shape, dtype)}
        slopes = xp.empty(steps.nodes.shape, dtype)
        upstream = None if grad is None else grad.load(ctx)
        per_sample = [inputs, result["loss"], upstream, slopes, result["dx"]]
        by_samples(ctx, on_numpy.follow_paths, steps, dtype, _load(ctx, weight, bias), per_sample)

        terms, rows = by_node.sort_by_node(ctx, steps, slopes, dtype), nodes
        if sparse:
            result["rows"], terms = by_node.compact(ctx, terms)
            rows = len(result["rows"])
        result["dweight"] = by_node.sum_terms(ctx, terms, inputs, rows)
        if bias is not None:
            dbias = by_node.sum_terms(ctx, terms, xp.ones((samples, 1), dtype), rows)
            result["dbias"] = dbias.reshape(_bias_shape(bias, rows))
        return result

    most_rows = paths.most_touched(nodes) if sparse else nodes
    outputs = {
        "loss": Spec((samples,), dtype),
        "dx": Spec(x.shape, dtype),
        "dweight": Spec((most_rows, features), dtype),
    }
    if bias is not None:
        outputs["dbias"] = Spec(_bias_shape(bias, most_rows), dtype)
    if sparse:
        outputs["rows"] = Spec((most_rows,), INT64)
    scratch = (paths.size + samples) * dtype.itemsize + converted_bytes(dtype, x)
    bounded = ("rows", "dweight", "dbias") if sparse else ()
    return plan_along(paths, dtype, outputs, run, features, scratch, sorts=True, bounded=bounded)


@op
def hsigmoid_topk(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    num_classes: int | None = None,
    paths: Fields | None = None,
    k: int = 1,
) -> Plan:
    features, dtype = feature_count(x, weight), float_type(x, weight, bias)
    _check_bias(bias, weight)
    source = parse_tree(num_classes, paths, weight.shape[0])
    if k < 1:
        raise InvalidArgumentError(f"k must be at least 1, got {k}")
    size = TopkSize(x.shape[0], features, source.classes, source.depth, min(k, source.classes))
    shape = (size.samples, size.k)
    outputs = {"log_probs": Spec(shape, dtype), "labels": Spec(shape, INT64)}

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, x=x, weight=weight, bias=bias)
        tree, result = source.load(ctx), {name: ctx.empty(spec) for name, spec in outputs.items()}
        if not size.samples:
            return result
        if isinstance(source, CompleteTree) and not features and bias is None:
            _shallowest(ctx, size, *result.values())
        else:
            biases = None if bias is None else bias.load(ctx).ravel()
            model = Model(tree, weight.load(ctx), biases)
            topk_on_numpy.likeliest(ctx, size, model, x.load(ctx), *result.values())
        return result

    # A GPU reads weights of any float type as they are, and widens the rest.
    widened = converted_bytes(FLOAT64, bias, None if weight.dtype.kind == "f" else weight)

    def needs(divisor: int) -> TileScratch:
        return {
            "thread_scratch": size.cpu_scratch(divisor),
            "gpu_scratch": size.gpu_scratch + widened,
        }

    return Plan(outputs, run, source.scratch, tile_scratch=needs)


def _shallowest(ctx: Context, size: TopkSize, log_probs: Array, labels: Array) -> None:
    """The answer for a complete tree without parameters, where each step has a chance of a half.

    A walk would visit every node, and an empty weight can stand for any number of them.
    """
    labels[...] = lowest = ctx.xp.arange(size.k)
    short = lowest < (1 << size.depth) - size.classes
    log_probs[...] = ctx.xp.where(short, size.depth - 1, size.depth) * -math.log(2)


def _check_bias(bias: Operand | None, weight: Operand) -> None:
    if bias is not None and vector_length("bias", bias) != weight.shape[0]:
        raise InvalidArgumentError(
            f"bias must have an entry for each of weight's {weight.shape[0]} rows, got {bias.size}"
        )


def _bias_shape(bias: Operand, rows: int) -> Shape:
    """The shape of ``bias`` with ``rows`` entries."""
    if bias.ndim == 1:
        return (rows,)
    return (rows, 1) if bias.shape[1] == 1 else (1, rows)


def _load(ctx: Context, weight: Operand, bias: Operand | None) -> list[Array | None]:
    return [weight.load(ctx), None if bias is None else bias.load(ctx).ravel()]
