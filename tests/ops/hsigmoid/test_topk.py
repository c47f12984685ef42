"""The likeliest classes, against scoring every class."""

import itertools

import numpy as np
import pytest

from tensorwire import InvalidArgumentError, Paths
from tensorwire.huffman import huffman_paths
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.ops.hsigmoid import topk, tree
from tests.ops.bit_code import reference
from tests.support.in_process import InProcess, Planned, Traced, gate_cancelled_after

F32, F64 = np.float32, np.float64


def check(ops, x, shape, weight, bias, k, dtype=F32):
    with np.errstate(invalid="ignore", over="ignore"):
        log_probs, labels = reference.likeliest(x, shape, weight, bias, k, dtype)
    result = ops.hsigmoid_topk(x, shape, weight, bias, k)
    np.testing.assert_array_equal(result.labels, labels)
    assert result.log_probs.dtype == dtype
    np.testing.assert_allclose(result.log_probs, log_probs, rtol=2e-7 if dtype == F32 else 1e-12)
    return result


def model(rng, samples, classes, features, spread=1.0, dtype=F32):
    x, weight = (
        rng.standard_normal((samples, features)),
        rng.standard_normal((classes - 1, features)),
    )
    bias = rng.standard_normal(classes - 1)
    return x.astype(dtype), (spread * weight).astype(dtype), (spread * bias).astype(dtype)


def make_tree(rng, kind, classes):
    if kind == "simple":
        return classes
    counts = rng.integers(1, 99, classes) ** 3 if kind == "huffman" else 2.0 ** np.arange(classes)
    return huffman_paths(counts)


def test_a_greedy_walk_would_be_wrong(ops):
    right = np.array([0.55, 0.01, 0.6])
    result = ops.hsigmoid_topk([[0.0]], 4, np.zeros((3, 1)), np.log(right / (1 - right)), k=9)
    assert result.labels.tolist() == [[0, 3, 2, 1]]
    np.testing.assert_allclose(np.exp(result.log_probs), [[0.4455, 0.33, 0.22, 0.0045]])


@pytest.mark.parametrize("kind", ["simple", "huffman", "chain"])
@pytest.mark.parametrize("spread", [0.01, 3.0], ids=["flat", "peaked"])
def test_equals_brute_force(ops, rng, kind, spread):
    for classes, features, k, dtype in [
        (2, 1, 1, F32),
        (3, 0, 5, F64),
        (300, 37, 1, F32),
        (300, 5, 7, F64),
        (70, 16, 2**63 - 1, F32),
    ]:
        x, weight, bias = model(rng, 5, classes, features, spread, dtype)
        check(ops, x, make_tree(rng, kind, classes), weight, bias, k, dtype)


@pytest.mark.parametrize("kind", ["simple", "huffman"])
@pytest.mark.parametrize("k", [1, 5, 60])
def test_ties_go_to_the_lower_label(ops, rng, kind, k):
    shape, (x, weight, _) = make_tree(rng, kind, 100), model(rng, 5, 100, 2, 0.0)
    check(ops, x, shape, weight, None, k)
    check(ops, x.astype(F64), shape, weight, None, k, F64)
    # Equal steps in another order, certain steps that cost nothing, and impossible ones.
    for logits in ([-1, 1], [-900, 0, 900], [-np.inf, 0, np.inf], [-3e38, 3e38]):
        check(ops, x, shape, weight, rng.choice(F32(logits), 99), k)


def test_nan_comes_last(ops, rng):
    x, weight, bias = model(rng, 2, 20, 3)
    x[1, 0] = weight[1, 0] = np.nan
    for k in (3, 15):
        result = check(ops, x, 20, weight, bias, k)
        assert not np.isnan(result.log_probs[0, 0])
        assert result.labels[1].tolist() == list(range(k))


@pytest.mark.parametrize(
    ("types", "dtype"),
    [("f2 f2 f2", F32), ("f8 >f4 f4", F64), ("i1 i1 f4", F32), ("f4 i4 f2", F64)],
)
def test_mixed_types(ops, rng, types, dtype):
    x, weight, bias = (
        a.astype(t) for a, t in zip(model(rng, 3, 30, 6), types.split(), strict=True)
    )
    check(ops, x, 30, weight, bias, 4, dtype)


def test_any_numbering_and_branches_without_a_class(ops, rng):
    x, weight, bias = model(rng, 4, 60, 3)
    kept = rng.permutation(40)[:25]
    table, bits = (array[kept] for array in huffman_paths(rng.random(40)))
    shape = Paths(np.where(table < 0, -5, rng.permutation(59)[table]).astype(np.int8), bits != 0)
    for k in (1, 6, 25):
        check(ops, x, shape, weight, bias, k)
    check(ops, x, Paths(np.array([[7, 3]]), np.array([[1, 0]])), weight, bias, 2)


def test_the_paths_of_a_simple_code_are_the_same_tree(ops, rng):
    x, weight, bias = model(rng, 3, 45, 4)
    by_paths = ops.hsigmoid_topk(x, ops.bit_code_paths(np.arange(45), 45), weight, bias, 45)
    np.testing.assert_equal(by_paths, ops.hsigmoid_topk(x, 45, weight, bias, 45))
    np.testing.assert_allclose(np.exp(by_paths.log_probs).sum(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize("kind", ["simple", "huffman"])
def test_same_bits_with_any_threads(cpu_ops, rng, kind):
    """The threads decide which searches share a tile, and so which of them join up."""
    shape, (x, weight, bias) = make_tree(rng, kind, 300), model(rng, 13, 300, 21, 0.1, F64)
    alone = InProcess(Backend(cpu_ops.backend.name, threads=1))
    np.testing.assert_equal(*(o.hsigmoid_topk(x, shape, weight, bias, 9) for o in (alone, cpu_ops)))


def test_no_samples(ops):
    assert ops.hsigmoid_topk(np.ones((0, 2)), 4, np.ones((3, 2)), k=9).labels.shape == (0, 4)


def test_searches_resume_over_rounds_and_tiles(ops, rng, monkeypatch):
    if isinstance(ops, InProcess) and (backend := ops.backend.name) != "numpy":
        monkeypatch.setattr(f"tensorwire_server.ops.hsigmoid.topk_on_{backend}.ROUND", 1)
    monkeypatch.setattr("tensorwire_server.ops.hsigmoid.topk_on_numpy.FRONTIER", 16)
    monkeypatch.setattr(topk, "GPU_STATE_BYTES", 12_000)
    monkeypatch.setattr(tree, "_TILE_STEPS", 100)
    x, weight, bias = model(rng, 5, 200, 3, 0.1)
    check(ops, x, make_tree(rng, "huffman", 200), weight, bias, 3)


@pytest.mark.parametrize("kind", ["simple", "huffman", "chain"])
def test_long_searches_that_join_up_give_the_same_bits(rng, monkeypatch, kind):
    ops = InProcess(Backend("numba", threads=1))
    shape, (x, weight, bias) = make_tree(rng, kind, 200), model(rng, 11, 200, 19, 0.1)
    x[0], x[1], x[2] = 0, np.nan, 100 * x[2]
    cases = list(itertools.product([1, 9, 200], [bias, None]))
    monkeypatch.setattr("tensorwire_server.ops.hsigmoid.topk_on_numba.ROUND", 1 << 14)
    joined = [check(ops, x, shape, weight, bias, k) for k, bias in cases]
    monkeypatch.setattr("tensorwire_server.ops.hsigmoid.topk_on_numba.LONE_SHARE", 2)
    np.testing.assert_equal([check(ops, x, shape, weight, bias, k) for k, bias in cases], joined)


@pytest.mark.parametrize("k", [1, 1500])
def test_a_search_that_prunes_nothing_stays_in_its_scratch(cpu_ops, rng, k):
    x, weight, bias = model(rng, 24, 2000, 8, 1e-3)
    check(Traced(cpu_ops.backend), x, 2000, weight, bias, k)


def test_a_long_path_without_branches_stays_in_its_scratch():
    depth = 100_000
    paths = Paths(np.arange(depth)[None], np.zeros((1, depth), bool))
    ops, x, weight = Traced(Backend("numba", 1)), np.ones((16, 1)), np.zeros((depth, 1))
    np.testing.assert_allclose(ops.hsigmoid_topk(x, paths, weight).log_probs, -depth * np.log(2))


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_tree_without_parameters_needs_no_search(ops, dtype):
    x = np.empty((2, 0), dtype)
    for classes in (2, 5, 8, 11):
        check(ops, x, classes, np.empty((classes - 1, 0), dtype), None, 7, dtype)
    result = ops.hsigmoid_topk(x, 2**50 - 1, np.empty((2**50, 0), dtype), k=2)
    assert result.labels.tolist() == [[0, 1]] * 2
    np.testing.assert_allclose(result.log_probs, np.log([[2.0**-49, 2.0**-50]] * 2))


def plan_for_a_vast_tree(bias):
    """With no features, a weight of any number of rows is empty."""
    fields = {"x": np.ones((1, 0), F32), "weight": np.ones((2**22 - 1, 0), F32), "bias": bias}
    return Planned("hsigmoid_topk", fields | {"num_classes": 2**22})


@pytest.mark.parametrize("peaked", [True, False])
def test_pruning_and_cancelling(cpu_ops, monkeypatch, peaked):
    """Scoring every class would look for cancellation thousands of times."""
    monkeypatch.setattr("tensorwire_server.ops.hsigmoid.topk_on_numba.ROUND", 1 << 14)
    gate = gate_cancelled_after(101)
    plan = plan_for_a_vast_tree(np.full(2**22 - 1, 5.0 * peaked, F32))
    if peaked:
        assert plan.run(cpu_ops.backend, gate=gate)["labels"].tolist() == [[2**22 - 1]]
    else:
        with pytest.raises(CallCancelledError):
            plan.run(cpu_ops.backend, gate=gate)


def test_a_stored_tree_follows_writes_to_either_table(client, rng):
    x, weight, bias = model(rng, 4, 12, 3)
    table, bits = huffman_paths(rng.random(12))

    def check_stored():
        expected = client.hsigmoid_topk(
            x, Paths(client.get("t"), client.get("b")), weight, bias, 12
        )
        np.testing.assert_equal(
            client.hsigmoid_topk(x, Paths("t", "b"), weight, bias, 12), expected
        )

    try:
        for write, rows in [(client.put, slice(9)), (client.append, slice(9, None))]:
            write("t", table[rows])
            write("b", bits[rows])
            check_stored()
        client.set_rows("b", np.arange(12), 1 - bits)
        check_stored()
        client.put("b", bits)
        check_stored()
        client.set_rows("t", np.arange(12), np.where(table < 0, -1, 10 - table))
        check_stored()
    finally:
        client.delete("t")
        client.delete("b")


def test_a_stored_tree_is_read_once():
    class Kept(dict):
        def get(self, ctx, recipe, tensor):
            return self.setdefault(recipe, recipe.allocate(ctx, tensor, tensor.shape[0]))

    paths = huffman_paths([1, 2, 4])._asdict()
    planned = Planned(
        "hsigmoid_topk", {"x": np.ones((1, 1)), "weight": np.ones((2, 1)), "paths": paths}
    )
    for part in planned.values[2:]:
        part.attachments = Kept()
    for _ in range(2):
        result = planned.run(Backend("numpy", 1))
        assert result["labels"].tolist() == [[2]]
        paths["path_table"][...] = -1  # Behind the store's back, so a second reading would fail.


@pytest.mark.parametrize(
    ("table", "bits", "message"),
    [
        ([[0, -1], [-1, 0]], [[0, 0], [1, 1]], "class 1 has an empty path"),
        ([[0, 1], [0, -1]], [[0, 0], [1, 0]], "class 0 ends at node 1 and class 1 at node 0"),
        ([[0], [0]], [[1], [7]], "both class 0 and class 1 are at bit 1 of node 0"),
        ([[1, 0], [0, -1]], [[0, 1], [1, 0]], "both node 1 and class 1 are at bit 1 of node 0"),
        ([[1, 0], [2, 0]], [[0, 0], [0, 0]], "both node 1 and node 2 are at bit 0 of node 0"),
        ([[1, 0], [1, 0]], [[0, 0], [1, 1]], "node 1 is both at bit 0 of node 0 and at bit 1 of"),
        ([[0, 1, 0]], [[0, 0, 1]], "node 0 is both the root and at bit 0 of node 1"),
        (
            [[1, 2, 1, 0]],
            [[0, 0, 1, 0]],
            "node 1 is both at bit 0 of node 0 and at bit 0 of node 2",
        ),
    ],
)
def test_refuses_paths_that_are_no_tree(ops, table, bits, message):
    with pytest.raises(InvalidArgumentError, match=f"paths must form a tree: {message}"):
        ops.hsigmoid_topk(np.ones((1, 2)), Paths(table, bits), np.ones((3, 2)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k must be at least 1, got 0"),
        ({"k": -2}, "k must be at least 1, got -2"),
        ({"tree": 1}, "num_classes must be in .* got 1"),
        ({"tree": 5}, "weight must cover the 4 nodes of 5 classes, got 3"),
        ({"tree": Paths([[3]], [[0]])}, r"path_table must hold nodes in \[0, 3\), got 3"),
        ({"tree": Paths([[]], [[]])}, r"paths must have a path .* got shape \(1, 0\)"),
        ({"tree": None}, "num_classes must have a value, got None"),
        ({"x": np.ones((1, 3))}, r"weight must have shape \(nodes, 3\) to match x, got \(3, 2\)"),
        ({"bias": [1.0]}, "bias must have an entry for each of weight's 3 rows, got 1"),
    ],
)
def test_refusals(ops, change, message):
    with pytest.raises(InvalidArgumentError, match=f"hsigmoid_topk: {message}"):
        ops.hsigmoid_topk(**{"x": np.ones((1, 2)), "tree": 4, "weight": np.ones((3, 2))} | change)
