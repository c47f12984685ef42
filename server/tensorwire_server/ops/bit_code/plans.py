"""The paths of a simple code, and the eight operations along any code."""

import functools
from collections.abc import Callable

from tensorwire.arguments import Fields
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.bit_code import by_node, on_numpy
from tensorwire_server.ops.bit_code.codes import Code, Simple, parse_code, vector_length
from tensorwire_server.ops.bit_code.rules import feature_count, plan_along
from tensorwire_server.ops.bit_code.steps import by_samples, copy_as
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.plan import Outputs, Plan
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.rules import FLOAT64, INT64, check_shape, converted_bytes, float_type

# Without a weight, shapes may allow a row for every step, where a few nodes are shared by all.
# So a sparse result is planned up to this size, and claims the rest once its rows are counted.
PLANNED_SPARSE_BYTES = 128 << 20


@op
def bit_code_paths(labels: Operand, num_classes: int = 0) -> Plan:
    code = Simple(labels, num_classes)
    table = Spec((code.samples, code.width), INT64)

    def run(ctx: Context) -> Outputs:
        nodes, bits, _ = code.steps(ctx)
        return {
            "path_table": nodes.reshape(table.shape),
            "path_code": copy_as(ctx, bits, INT64).reshape(table.shape),
        }

    return plan_along(code, INT64, {"path_table": table, "path_code": table}, run)


@op
def bit_code_add(code: Fields, tmat: Operand, vec: Operand) -> Plan:
    paths, dtype = _parse(code, tmat), float_type(tmat, vec)
    nodes = _nodes_of(vec, paths)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, tmat=tmat, vec=vec)
        steps, result = paths.steps(ctx, nodes), copy_as(ctx, tmat.load(ctx), dtype)
        by_samples(ctx, on_numpy.add_entries, steps, dtype, [vec.load(ctx).ravel()], [result])
        return {"result": result}

    return plan_along(paths, dtype, {"result": Spec(tmat.shape, dtype)}, run)


@op
def bit_code_add_grad(code: Fields, tmat: Operand, vec: Operand) -> Plan:
    paths, dtype = _parse(code, tmat), float_type(tmat, vec)
    nodes = _nodes_of(vec, paths)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, tmat=tmat, vec=vec)
        steps, result = paths.steps(ctx, nodes), copy_as(ctx, vec.load(ctx), dtype)
        by_node.add_factors(ctx, steps, tmat.load(ctx), result.ravel())
        return {"result": result}

    outputs = {"result": Spec(vec.shape, dtype)}
    return plan_along(paths, dtype, outputs, run, 1, nodes * FLOAT64.itemsize, sorts=True)


@op
def bit_code_sum(code: Fields, tmat: Operand, scale: float = 1.0) -> Plan:
    paths, dtype = _parse(code, tmat), float_type(tmat)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, tmat=tmat)
        steps, result = paths.steps(ctx), ctx.xp.zeros(paths.samples, dtype)
        kernel = functools.partial(on_numpy.sum_set_steps, scale=scale)
        by_samples(ctx, kernel, steps, dtype, [], [tmat.load(ctx), result])
        return {"result": result}

    return plan_along(paths, dtype, {"result": Spec((paths.samples,), dtype)}, run)


@op
def bit_code_sub(code: Fields, tmat: Operand) -> Plan:
    paths, dtype = _parse(code, tmat), float_type(tmat)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, tmat=tmat)
        steps, result = paths.steps(ctx), copy_as(ctx, tmat.load(ctx), dtype)
        by_samples(ctx, on_numpy.subtract_bits, steps, dtype, [], [result])
        return {"result": result}

    return plan_along(paths, dtype, {"result": Spec(tmat.shape, dtype)}, run)


@op
def bit_code_mul(code: Fields, tmat: Operand, weight: Operand, x: Operand) -> Plan:
    return _update_samples(code, tmat, weight, x, on_numpy.add_dots, read=x, updated=tmat)


@op
def bit_code_mul_grad_error(code: Fields, tmat: Operand, weight: Operand, x: Operand) -> Plan:
    return _update_samples(code, tmat, weight, x, on_numpy.add_rows, read=tmat, updated=x)


@op
def bit_code_mul_grad_weight(code: Fields, tmat: Operand, weight: Operand, x: Operand) -> Plan:
    paths, dtype = _parse(code, tmat), float_type(tmat, weight, x)
    features = feature_count(x, weight, paths)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, tmat=tmat, weight=weight, x=x)
        terms = by_node.sort_by_node(ctx, paths.steps(ctx, weight.shape[0]), tmat.load(ctx), dtype)
        result = copy_as(ctx, weight.load(ctx), dtype)
        by_node.add_terms(ctx, terms, x.load(ctx, dtype), result)
        return {"result": result}

    outputs = {"result": Spec(weight.shape, dtype)}
    return plan_along(paths, dtype, outputs, run, features, converted_bytes(dtype, x), sorts=True)


@op
def bit_code_mul_grad_weight_sparse(code: Fields, tmat: Operand, x: Operand) -> Plan:
    paths, dtype = _parse(code, tmat), float_type(tmat, x)
    features = feature_count(x, None, paths)
    row_bytes = INT64.itemsize + features * dtype.itemsize
    planned = paths.most_touched(PLANNED_SPARSE_BYTES // row_bytes)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, tmat=tmat, x=x)
        terms = by_node.sort_by_node(ctx, paths.steps(ctx), tmat.load(ctx), dtype)
        rows, terms = by_node.compact(ctx, terms)
        ctx.reserve(max(len(rows) - planned, 0) * row_bytes)
        return {
            "rows": rows,
            "values": by_node.sum_terms(ctx, terms, x.load(ctx, dtype), len(rows)),
        }

    outputs = {"rows": Spec((planned,), INT64), "values": Spec((planned, features), dtype)}
    scratch = converted_bytes(dtype, x)
    return plan_along(paths, dtype, outputs, run, features, scratch, sorts=True, bounded=outputs)


def _update_samples(
    code: Fields,
    tmat: Operand,
    weight: Operand,
    x: Operand,
    kernel: Callable[..., None],
    read: Operand,
    updated: Operand,
) -> Plan:
    """An op that updates one of ``tmat`` and ``x`` from the other and the rows of ``weight``."""
    paths, dtype = _parse(code, tmat), float_type(tmat, weight, x)
    features = feature_count(x, weight, paths)

    def run(ctx: Context) -> Outputs:
        check_exact(ctx, dtype, tmat=tmat, weight=weight, x=x)
        steps, result = paths.steps(ctx, weight.shape[0]), copy_as(ctx, updated.load(ctx), dtype)
        by_samples(ctx, kernel, steps, dtype, [weight.load(ctx)], [read.load(ctx), result])
        return {"result": result}

    return plan_along(paths, dtype, {"result": Spec(updated.shape, dtype)}, run, features)


def _parse(code: Fields, tmat: Operand) -> Code:
    paths = parse_code(code)
    check_shape("tmat", tmat, (paths.samples, paths.width))
    return paths


def _nodes_of(vec: Operand, code: Code) -> int:
    nodes = vector_length("vec", vec)
    code.check_nodes("vec", nodes)
    return nodes
