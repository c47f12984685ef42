"""The hierarchical sigmoid's loss and gradients."""

import numpy as np
import pytest

from tensorwire import ClassCode, CustomCode, InvalidArgumentError, Paths, SimpleCode
from tensorwire.codes import code_fields
from tensorwire_server.core.backend import Backend
from tensorwire_server.ops.bit_code import steps
from tests.ops.bit_code import reference
from tests.ops.bit_code.reference import KINDS, assert_close, random_code
from tests.support.in_process import InProcess, Traced, checked_fields, most

F32, F64 = np.float32, np.float64


def model(rng, samples, nodes, features, dtype=F32):
    """x, weight and bias."""
    shapes = (samples, features), (nodes, features), (nodes,)
    x, weight, bias = (rng.standard_normal(shape) for shape in shapes)
    return x.astype(dtype), (weight / max(features, 1) ** 0.5).astype(dtype), bias.astype(dtype)


def check(ops, code, x, weight, bias, grad=None, dtype=F32):
    with np.errstate(invalid="ignore"):
        loss, dx, dweight, dbias = reference.hsigmoid(x, code, weight, bias, grad)
    assert_close(ops.hsigmoid_loss(x, code, weight, bias), loss, dtype)
    touched = sorted({node for _, _, node, _ in reference.steps(code)})
    for sparse, rows in [(False, slice(None)), (True, touched)]:
        result = ops.hsigmoid_loss_grad(x, code, weight, bias, grad=grad, sparse=sparse)
        assert_close(result.loss, loss, dtype)
        assert_close(result.dx, dx, dtype)
        assert_close(result.dweight, dweight[rows], dtype)
        assert result.rows.tolist() == touched if sparse else result.rows is None
        if bias is None:
            assert result.dbias is None
        else:
            assert_close(result.dbias, dbias[rows], dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_loss_and_gradients(ops, rng, kind, dtype):
    code, (x, weight, bias) = random_code(rng, kind, 50, 90), model(rng, 50, 90, 43, dtype)
    check(ops, code, x, weight, bias, rng.standard_normal(50), dtype)
    check(ops, code, x, weight, None, None, dtype)


@pytest.mark.parametrize(
    ("samples", "width", "features"),
    [(0, 3, 2), (3, 0, 2), (3, 4, 0), (1, 1, 1), (9, 8, 32), (9, 33, 129), (9, 70, 3)],
)
def test_empty_and_edge_sizes(ops, rng, samples, width, features):
    check(ops, random_code(rng, "custom", samples, 6, width), *model(rng, samples, 6, features))


def test_many_tiles_of_samples(ops, rng, monkeypatch):
    for tile in ("CPU_TILE", "GPU_TILE"):
        monkeypatch.setattr(steps, tile, 700)
    check(ops, random_code(rng, "simple", 60, 11), *model(rng, 60, 11, 9), rng.random(60))


@pytest.mark.parametrize("nodes", [3, 200], ids=["short table", "long table"])
@pytest.mark.parametrize(
    ("types", "dtype"),
    [("f2 f2 f2", F32), ("f8 f4 f4", F64), ("i1 >f4 f2", F32), ("i4 f2 u1", F64)],
)
def test_mixed_types(ops, rng, types, dtype, nodes):
    arrays = (
        abs(3 * a).astype(t) for a, t in zip(model(rng, 5, nodes, 4), types.split(), strict=True)
    )
    check(ops, random_code(rng, "simple", 5, nodes), *arrays, np.arange(5), dtype)


@pytest.mark.parametrize(("shape", "sparse_shape"), [((7, 1), (3, 1)), ((1, 7), (1, 3))])
def test_dbias_keeps_an_extra_axis(ops, rng, shape, sparse_shape):
    (x, weight, bias), code = model(rng, 1, 7, 2), SimpleCode([5], 8)
    flat = ops.hsigmoid_loss_grad(x, code, weight, bias).dbias
    dense = ops.hsigmoid_loss_grad(x, code, weight, bias.reshape(shape))
    sparse = ops.hsigmoid_loss_grad(x, code, weight, bias.reshape(shape), sparse=True)
    np.testing.assert_array_equal(dense.dbias, flat.reshape(shape))
    np.testing.assert_array_equal(sparse.dbias, flat[sparse.rows].reshape(sparse_shape))


@pytest.mark.parametrize(("dtype", "reach", "rtol"), [(F32, 80, 1e-6), (F64, 700, 1e-15)])
def test_confident_steps_keep_their_digits(ops, dtype, reach, rtol):
    u = np.r_[np.linspace(-reach, reach, 101), np.linspace(-2, 2, 101), 1e30, -1e30].astype(dtype)
    small = np.exp(-np.abs(u).astype(F64))
    for bit, z in [(0, u), (1, -u)]:
        code = SimpleCode(np.full(len(u), bit), 2)
        result = ops.hsigmoid_loss_grad(u[:, None], code, np.ones((1, 1), dtype))
        np.testing.assert_allclose(result.loss, np.logaddexp(0, z.astype(F64)), rtol=rtol)
        slopes = (1 - 2 * bit) * np.where(z > 0, 1, small) / (1 + small)
        np.testing.assert_allclose(result.dx[:, 0], slopes, rtol=rtol)


def test_infinite_logits(ops):
    x = F32([[np.inf], [np.inf], [-np.inf], [-np.inf]])
    result = ops.hsigmoid_loss_grad(x, SimpleCode([0, 1, 0, 1], 2), F32([[1]]))
    assert result.loss.tolist() == [np.inf, 0, 0, np.inf]
    assert result.dx[:, 0].tolist() == [1, 0, 0, -1]


@pytest.mark.parametrize("operand", range(4))
def test_nan_reaches_only_what_it_touches(ops, rng, operand):
    code = CustomCode([[1, -1, 0], [2, 0, -1], [-1, 2, 2]], [[1, 1, 1], [0, 1, 1], [1, 1, 1]])
    for at in (0, -1):
        arrays = [*model(rng, 3, 3, 2), np.ones(3)]
        arrays[operand][at] = np.nan
        check(ops, code, *arrays)


@pytest.mark.parametrize("kind", KINDS)
def test_paddle_compat_clips_and_counts_padding(ops, rng, kind):
    code, (x, weight, bias) = random_code(rng, kind, 20, 10), model(rng, 20, 10, 3)
    x = 50 * x
    x[0] = np.nan
    with np.errstate(invalid="ignore"):
        expected = reference.hsigmoid(x, code, weight, bias, clip=40, padding=np.log(2))[0]
    assert_close(ops.hsigmoid_loss(x, code, weight, bias, paddle_compat=True), expected, F32)


@pytest.mark.parametrize("kind", ["simple", "by_class"])
def test_class_probabilities_sum_to_one(ops, rng, kind):
    labels, (x, weight, bias) = np.arange(37), model(rng, 1, 36, 5, F64)
    tree = random_code(rng, kind, 0, 36)
    code = SimpleCode(labels, 37) if kind == "simple" else ClassCode(labels, tree.paths)
    loss = ops.hsigmoid_loss(x.repeat(37, axis=0), code, 3 * weight, bias)
    assert np.exp(-loss).sum() == pytest.approx(1, abs=1e-14)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match_finite_differences(ops, rng, kind):
    code, point, grad = random_code(rng, kind, 8, 6), model(rng, 8, 6, 3, F64), rng.random(8)
    result = ops.hsigmoid_loss_grad(point[0], code, *point[1:], grad=grad)
    for moved, gradient in enumerate([result.dx, result.dweight, result.dbias]):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        losses = []
        for sign in (1, -1):
            x, weight, bias = (a + sign * step if n == moved else a for n, a in enumerate(point))
            losses.append(grad @ ops.hsigmoid_loss(x, code, weight, bias))
        assert (losses[0] - losses[1]) / 2 == pytest.approx(np.sum(gradient * step), abs=1e-13)


@pytest.mark.parametrize("sparse", [False, True])
def test_same_bits_with_any_threads_and_within_the_planned_scratch(cpu_ops, rng, sparse):
    code, (x, weight, bias) = random_code(rng, "simple", 6000, 999), model(rng, 6000, 999, 64)
    callers = InProcess(Backend(cpu_ops.backend.name, threads=1)), Traced(cpu_ops.backend)
    one, two = (ops.hsigmoid_loss_grad(x, code, weight, bias, sparse=sparse) for ops in callers)
    np.testing.assert_equal(vars(one), vars(two))


@pytest.mark.parametrize("kind", ["simple", "by_class"])
@pytest.mark.parametrize("dtype", [F32, F64], ids=["as stored", "converted"])
def test_ten_million_classes_cost_only_their_samples(cpu_ops, rng, kind, dtype):
    """The zeros are never touched, so they take no memory, but a copy of any would be traced."""
    classes = 10_000_000
    weight, bias = np.zeros((classes - 1, 4), F32), np.zeros(classes - 1, F32)
    labels, x = rng.integers(0, classes, 64), rng.standard_normal((64, 4)).astype(dtype)
    table = np.zeros((classes, 3), np.int32)
    code = (
        SimpleCode(labels, classes) if kind == "simple" else ClassCode(labels, Paths(table, table))
    )
    ops = Traced(cpu_ops.backend)
    result = ops.hsigmoid_loss_grad(x, code, weight, bias, sparse=True)
    assert ops.scratch < 1 << 20
    assert result.rows[0] == 0
    assert result.loss.min() == pytest.approx(np.log(2) * (23 if kind == "simple" else 3))


def test_the_plan_for_ten_times_the_benchmark_stays_under_256_mib():
    many_cores = InProcess(Backend("numba", threads=64))
    fields = {
        "x": np.zeros((81_920, 128), F32),
        "code": code_fields("", SimpleCode(np.zeros(81_920, int), 1_000_000)),
        "weight": np.zeros((999_999, 128), F32),
    }
    plan = many_cores._plan("hsigmoid_loss_grad", checked_fields("hsigmoid_loss_grad", fields)).plan
    assert most(plan, many_cores.backend).nbytes <= 256 << 20
    assert plan.scratch + plan.gpu_scratch <= 256 << 20


GOOD = {"x": np.ones((2, 3)), "code": SimpleCode([0, 2], 3), "weight": np.ones((2, 3))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"code": SimpleCode([0, 3], 3)}, r"labels must be in \[0, 3\), got 3"),
        ({"code": CustomCode([[0], [2]], [[0], [0]])}, r"path_table must .* \[0, 2\), got 2"),
        ({"code": SimpleCode([0, 1], 9)}, "weight must cover the 8 nodes of 9 classes, got 2"),
        ({"x": np.ones((1, 3))}, "x must have a row for each of the code's 2 samples, got 1"),
        ({"bias": np.ones(3)}, "bias must have an entry for each of weight's 2 rows, got 3"),
        ({"bias": 1.0}, r"bias must have shape .* got \(\)"),
    ],
)
def test_refusals(ops, change, message):
    for op in ("hsigmoid_loss", "hsigmoid_loss_grad"):
        with pytest.raises(InvalidArgumentError, match=f"{op}: {message}"):
            getattr(ops, op)(**GOOD | change)


def test_refuses_a_grad_of_another_shape(ops):
    with pytest.raises(InvalidArgumentError, match=r"grad must have shape \(2,\), got \(3,\)"):
        ops.hsigmoid_loss_grad(**GOOD, grad=np.ones(3))
