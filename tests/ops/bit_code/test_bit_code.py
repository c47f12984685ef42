"""bit_code_paths and the eight operations along a code."""

import numpy as np
import pytest

from tensorwire import ClassCode, CustomCode, InvalidArgumentError, Paths, SimpleCode
from tensorwire_server.core.backend import Backend
from tensorwire_server.ops.bit_code import plans, steps
from tensorwire_server.ops.bit_code.by_node import SUM_TILE
from tests.ops.bit_code import reference
from tests.ops.bit_code.reference import KINDS, assert_close, random_code
from tests.support.in_process import InProcess, Planned, Traced, call_engine

F32, F64 = np.float32, np.float64


def operands(rng, code, nodes, features, dtype=F32):
    """tmat, vec, weight and x."""
    samples = len(reference.walks(code))
    shapes = (samples, reference.width(code)), (nodes,), (nodes, features), (samples, features)
    return [(4 * rng.standard_normal(shape)).astype(dtype) for shape in shapes]


def run_all(ops, code, tmat, vec, weight, x):
    results = {"sum": ops.bit_code_sum(code, tmat, scale=-0.5), "sub": ops.bit_code_sub(code, tmat)}
    for name in ("add", "add_grad"):
        results[name] = getattr(ops, f"bit_code_{name}")(code, tmat, vec)
    for name in ("mul", "mul_grad_weight", "mul_grad_error"):
        results[name] = getattr(ops, f"bit_code_{name}")(code, tmat, weight, x)
    results["rows"], results["values"] = ops.bit_code_mul_grad_weight_sparse(code, tmat, x)
    return results


def check_all(ops, code, tmat, vec, weight, x, dtype=F32):
    before = [array.copy() for array in (tmat, vec, weight, x)]
    results = run_all(ops, code, tmat, vec, weight, x)
    with np.errstate(invalid="ignore"):
        expected = reference.along(code, tmat, vec, weight, x, -0.5)
        rows, expected["values"] = reference.sparse_sums(code, tmat, x)
    assert results.pop("rows").tolist() == rows
    for name, result in results.items():
        assert_close(result, expected[name], dtype)
    np.testing.assert_equal([tmat, vec, weight, x], before)


@pytest.mark.parametrize("classes", [2, 3, 4, 5, 1000, 2**32 + 1, 2**62, 2**63 - 1])
def test_paths(ops, classes):
    labels = np.array([0, 1, classes // 2, classes - 2, classes - 1], np.uint64)
    code = SimpleCode(labels, classes)
    padded = [
        path + [(-1, 0)] * (reference.width(code) - len(path)) for path in reference.walks(code)
    ]
    np.testing.assert_array_equal(np.dstack(ops.bit_code_paths(labels[:, None], classes)), padded)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_every_op(ops, rng, kind, dtype):
    code = random_code(rng, kind, 70, 21)
    check_all(ops, code, *operands(rng, code, 21, 43, dtype), dtype)


@pytest.mark.parametrize("features", [0, 1, 7, 8, 31, 32, 65, 129])
def test_features_around_every_vector_width(ops, rng, features):
    code = random_code(rng, "custom", 5, 4)
    check_all(ops, code, *operands(rng, code, 4, features))


@pytest.mark.parametrize(("samples", "width"), [(0, 3), (3, 0), (1, 1), (6, 32), (6, 33), (6, 70)])
def test_empty_and_long_paths(ops, rng, samples, width):
    code = random_code(rng, "custom", samples, 9, width)
    check_all(ops, code, *operands(rng, code, 9, 3))


def test_paths_that_are_all_padding_need_no_nodes(ops, rng):
    code = CustomCode(np.full((2, 2), -1), np.ones((2, 2), bool))
    check_all(ops, code, *operands(rng, code, 0, 3))


def test_empty_results_come_at_once(ops):
    nothing = np.empty((2**40, 0), F32)
    results = run_all(
        ops, SimpleCode([], 5), np.empty((0, 3), F32), [1.0] * 4, nothing, nothing[:0]
    )
    assert results["mul_grad_weight"].shape == nothing.shape
    assert ops.bit_code_paths([], 5).path_code.shape == (0, 3)
    code = CustomCode(nothing, nothing)
    assert ops.bit_code_mul(code, nothing, nothing, nothing).shape == nothing.shape
    assert ops.bit_code_add_grad(code, nothing, [3]).tolist() == [3]


@pytest.mark.parametrize("first", [1, SUM_TILE - 1, SUM_TILE, SUM_TILE + 1, SUM_TILE**2 + 1])
def test_runs_of_one_node_across_tiles(ops, rng, first):
    """Small integers sum exactly, so no term can be lost or counted twice."""
    nodes = rng.permutation(np.repeat([0, 2, 3, 5], [first, SUM_TILE, 1, 2 * SUM_TILE + 3]))[
        :, None
    ]
    tmat, x = (rng.integers(-3, 4, (len(nodes), n)).astype(F32) for n in (1, 5))
    expected = np.ones((6, 5))
    np.add.at(expected, nodes[:, 0], tmat * x)
    code = CustomCode(nodes, nodes)
    result = ops.bit_code_mul_grad_weight(code, tmat, np.ones((6, 5), F32), x)
    np.testing.assert_array_equal(result, expected)
    rows, values = ops.bit_code_mul_grad_weight_sparse(code, tmat, x)
    np.testing.assert_array_equal(values, expected[rows] - 1)


def test_many_tiles_of_samples(ops, rng, monkeypatch):
    for tile in ("CPU_TILE", "GPU_TILE", "GPU_COPIED_TILE"):
        monkeypatch.setattr(steps, tile, 700)
    for kind in KINDS:
        code = random_code(rng, kind, 60, 11)
        check_all(ops, code, *operands(rng, code, 11, 9))


def test_nodes_of_63_bits(ops, rng):
    code = SimpleCode(rng.integers(0, 2**63 - 1, 4), 2**63 - 1)
    tmat, _, _, x = operands(rng, code, 0, 2)
    rows, values = ops.bit_code_mul_grad_weight_sparse(code, tmat, x)
    expected_rows, expected = reference.sparse_sums(code, tmat, x)
    assert rows.tolist() == expected_rows
    assert_close(values, expected, F32)


@pytest.mark.parametrize("nodes", [3, 200], ids=["short table", "long table"])
@pytest.mark.parametrize(
    ("given", "dtype"), [("f2", F32), ("i1", F32), (">f4", F32), ("i4", F64), (">f8", F64)]
)
def test_other_types_and_strides(ops, rng, given, dtype, nodes):
    code = random_code(rng, "simple", 6, nodes)
    code = SimpleCode(code.labels.astype(">u2"), code.num_classes)
    arrays = [np.repeat(a, 2, axis=0)[::2] for a in operands(rng, code, nodes, 5, given)]
    check_all(ops, code, *arrays, dtype)


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i4", "u8"])
def test_tables_of_any_integer_type(ops, rng, dtype):
    table = np.array([[2, 0], [1, 0], [0, 0 if "u" in dtype else -1]], dtype)
    code = ClassCode([2, 0, 1, 2], Paths(table, np.array([[1, 0], [0, 9], [1, 1]], dtype)))
    check_all(ops, code, *operands(rng, code, 3, 2))


@pytest.mark.parametrize("shape", [(4, 1), (1, 4)])
def test_vec_keeps_an_extra_axis(ops, rng, shape):
    code = random_code(rng, "simple", 6, 4)
    tmat, vec, weight, x = operands(rng, code, 4, 2)
    check_all(ops, code, tmat, vec.reshape(shape), weight, x)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(4))
def test_nan_reaches_only_what_it_touches(ops, rng, operand, value):
    code = CustomCode([[1, -1, 0], [2, 0, -1], [-1, 2, 2]], [[1, 1, 1], [0, 1, 1], [1, 1, 1]])
    for at in (0, -1):
        arrays = operands(rng, code, 3, 2)
        arrays[operand][at] = value
        check_all(ops, code, *arrays)


def test_a_long_sum_of_equal_terms_stays_accurate(cpu_ops):
    count = 200_000
    code, tenths = SimpleCode(np.zeros(count, int), 2), np.full((count, 1), 0.1, F32)
    exact = count * F64(F32(0.1))
    assert cpu_ops.bit_code_add_grad(code, tenths, F32([0])) == pytest.approx(exact, rel=1e-5)
    sparse = cpu_ops.bit_code_mul_grad_weight_sparse(code, tenths, np.ones((count, 1), F32))
    assert sparse.values[0] == pytest.approx(exact, rel=1e-5)


def test_same_bits_with_any_threads_and_within_the_planned_scratch(cpu_ops, rng):
    code = random_code(rng, "by_class", 3000, 500)
    tmat, vec, weight, x = operands(rng, code, 500, 160)
    arrays = tmat, vec, weight.astype(np.float16), x
    alone = run_all(InProcess(Backend(cpu_ops.backend.name, threads=1)), code, *arrays)
    np.testing.assert_equal(run_all(Traced(cpu_ops.backend), code, *arrays), alone)


def planned(op, code, **shapes):
    """The plan alone: the zeros are never touched."""
    fields = {name: np.zeros(shape, F32) for name, shape in shapes.items()}
    return Planned(op, fields | {"code": code}).plan


def test_a_sparse_result_is_not_planned_as_a_row_for_every_step():
    op, shapes = "bit_code_mul_grad_weight_sparse", {"tmat": (100_000, 20), "x": (100_000, 256)}
    tables = dict.fromkeys(Paths._fields, np.zeros((100_000, 20), np.int8))
    assert planned(op, {"custom": tables}, **shapes).output_bytes <= 128 << 20
    few_classes = {name: table[:10] for name, table in tables.items()}
    code = {"by_class": {"labels": np.zeros(100_000, np.int8), "paths": few_classes}}
    assert planned(op, code, **shapes).outputs["rows"].shape == (200,)


def test_a_sparse_result_claims_the_rows_beyond_its_plan(cpu_ops, monkeypatch):
    row_bytes = 8 + 5 * 4
    monkeypatch.setattr(plans, "PLANNED_SPARSE_BYTES", 3 * row_bytes)
    for nodes, claimed in [(2, 0), (7, 4)]:
        table = np.arange(9)[:, None] % nodes
        rows, _ = cpu_ops.bit_code_mul_grad_weight_sparse(
            CustomCode(table, table), np.ones((9, 1), F32), np.ones((9, 5), F32)
        )
        assert (len(rows), cpu_ops.reserved) == (nodes, claimed * row_bytes)


TABLE = np.array([[1, 0], [0, -1]])
GOOD = {"code": SimpleCode([0, 2], 3), "tmat": np.ones((2, 2))}
GOOD |= {"weight": np.ones((2, 3)), "x": np.ones((2, 3))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"code": SimpleCode([0, 3], 3)}, r"labels must be in \[0, 3\), got 3"),
        ({"code": SimpleCode([-1, 0], 3)}, r"labels must be in \[0, 3\), got -1"),
        ({"code": SimpleCode([0.0, 1.0], 3)}, "labels must hold integers, got float64"),
        ({"code": SimpleCode([[0, 1]], 3)}, r"labels must have shape .* got \(1, 2\)"),
        ({"code": SimpleCode(1, 3)}, r"labels must have shape .* got \(\)"),
        ({"code": SimpleCode([0, 0], 1)}, "num_classes must be in .* got 1"),
        ({"code": SimpleCode([0, 1], 4)}, "weight must cover the 3 nodes of 4 classes, got 2"),
        ({"code": CustomCode(TABLE * 2, TABLE)}, r"path_table must hold nodes in \[0, 2\), got 2"),
        ({"code": CustomCode(TABLE.astype("u8"), TABLE)}, f"path_table .* got {2**64 - 1}"),
        ({"code": CustomCode(TABLE, TABLE[:1])}, r"path_table and .* got \(2, 2\) and \(1, 2\)"),
        ({"code": CustomCode(TABLE / 1, TABLE)}, "path_table must hold integers, got float64"),
        ({"code": CustomCode(TABLE, TABLE / 1)}, "path_code must hold integers, got float64"),
        ({"code": ClassCode([0, 2], Paths(TABLE, TABLE))}, r"labels must be in \[0, 2\), got 2"),
        ({"code": ClassCode([0, 1], Paths(TABLE * 9, TABLE))}, "path_table must .* got 9"),
        ({"tmat": np.ones((2, 3))}, r"tmat must have shape \(2, 2\), got \(2, 3\)"),
        ({"x": np.ones((3, 3))}, "x must have a row for each of the code's 2 samples, got 3"),
        ({"x": np.ones(3)}, r"x must have shape \(samples, features\), got \(3,\)"),
        ({"weight": np.ones((2, 4))}, r"weight must have shape \(nodes, 3\) .* got \(2, 4\)"),
    ],
)
def test_refusals(ops, change, message):
    for op in ("bit_code_mul", "bit_code_mul_grad_weight", "bit_code_mul_grad_error"):
        with pytest.raises(InvalidArgumentError, match=f"{op}: {message}"):
            getattr(ops, op)(**GOOD | change)


@pytest.mark.parametrize(
    ("code", "vec", "message"),
    [
        (GOOD["code"], np.ones((2, 2)), r"vec must have shape .* got \(2, 2\)"),
        (GOOD["code"], [1], "vec must cover the 2 nodes of 3 classes, got 1"),
        (CustomCode(TABLE, TABLE), [1], r"path_table must hold nodes in \[0, 1\), got 1"),
    ],
)
def test_refuses_a_vec_that_does_not_fit(ops, code, vec, message):
    for op in (ops.bit_code_add, ops.bit_code_add_grad):
        with pytest.raises(InvalidArgumentError, match=message):
            op(code, GOOD["tmat"], vec)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({}, "code must be one of simple, custom, by_class, got none"),
        ({"simple": {}}, "code.simple.labels is required"),
        ({"simple": {"labels": TABLE[0]}}, "num_classes must be in .* got 0"),
        ({"custom": {"path_code": TABLE}}, "code.custom.path_table is required"),
        ({"custom": {"path_table": TABLE}}, "code.custom.path_code is required"),
        ({"by_class": {"paths": {}}}, "code.by_class.labels is required"),
        ({"by_class": {"labels": TABLE[0]}}, "code.by_class.paths is required"),
        ({"by_class": {"labels": TABLE[0], "paths": {}}}, "by_class.paths.path_table is required"),
    ],
)
def test_names_what_another_client_left_out(code, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call_engine(Backend("numpy", 1), "bit_code_sub", {"code": code, "tmat": GOOD["tmat"]})
