"""A tree gives the bits of the plain scan, prunes on hard data, and is used where it pays."""

import math

import numpy as np
import pytest

# The GPU tests are collected without the packages that this needs.
pytest.importorskip("tensorwire_server.backends.cpu.jit")

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.search.cpu.tree import (
    build_on_numba,
    costs,
    on_numba,
    queries,
    walk_on_numba,
)
from tensorwire_server.ops.search.cpu.tree.kept import KeepTree
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.store.attachments import Attachments
from tests.ops.search.reference import HARD_DATA, assert_nearest, assert_same, metric_id
from tests.ops.search.test_corpus import InFile, WithCorpus
from tests.support.in_process import InProcess, Traced, gate_cancelled_after
from tests.support.stored import StoredCorpus

NUMBA = Backend("numba", 2)
SHARP = [{}, {"metric": "sqeuclidean"}, {"p": 1}, {"p": math.inf}]
NORMS = [*SHARP, *({"p": p} for p in (1.3, 1.8, 3, 40))]


def scanned(op, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "suits", lambda search: False)
        return getattr(InProcess(NUMBA), op)(*arguments, **options)


@pytest.fixture
def trees(monkeypatch):
    """The number of rows in each tree that is built."""
    sizes = []

    def build(ctx, matrix, eligible):
        sizes.append(eligible.count)
        return build_on_numba.build(ctx, matrix, eligible)

    monkeypatch.setattr(on_numba, "build", build)
    return sizes


@pytest.fixture
def check(monkeypatch, trees):
    """Runs a call through a tree of its own and through a kept one, and holds both to the scan."""
    monkeypatch.setattr(costs, "of_scan", lambda search, rows: 1e30)
    monkeypatch.setattr(queries, "MIN_SORTED", 64)

    def check(op, *arguments, **options):
        expected = scanned(op, *arguments, **options)
        for ops in (InProcess(NUMBA), StoredCorpus(NUMBA)):
            trees.clear()
            assert_same(getattr(ops, op)(*arguments, **options), expected)
            assert trees
        return expected

    return check


def check_both_ops(check, rng, points, corpus, **options):
    nearest = check("knn", points, corpus, int(rng.choice([1, 4, 8, 9, 30])), **options)
    # Each query's radius is one that some row lies at exactly.
    radii = np.nan_to_num(nearest.distances[:, -1].astype(float), nan=math.inf, posinf=math.inf)
    check("radius_search", points, corpus, radii, **options)


@pytest.mark.parametrize("kind", HARD_DATA)
def test_hard_data(check, rng, kind):
    for metric in NORMS:
        for dtype in (np.float32, np.float64):
            rows = HARD_DATA[kind](rng, (rng.integers(200, 600), rng.choice([1, 2, 3, 7, 16])))
            points = rng.permutation(rows)[:6].astype(rng.choice([dtype, np.float64]))
            points[:2] += rng.standard_normal(points[:2].shape)
            mask = rng.random(len(rows)) < rng.choice([0.3, 1])
            check_both_ops(check, rng, points, rows.astype(dtype), mask=mask, **metric)


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(np.float32, (-44, -38, -20, 0, 19, 37)), (np.float64, (-322, -300, -160, 0, 153, 307))],
)
def test_every_scale(check, rng, dtype, exponents):
    for metric in NORMS:
        for exponent in exponents:
            corpus = rng.standard_normal((120, 3)) * 10.0**exponent
            corpus[::17] = rng.standard_normal((8, 3)) * 10.0 ** rng.choice(exponents)
            points = rng.standard_normal((4, 3)) * 10.0**exponent
            points[0] = rng.standard_normal(3) * 10.0 ** rng.choice(exponents)
            check_both_ops(check, rng, points.astype(dtype), corpus.astype(dtype), **metric)


def lattice(rng, side, features, dtype):
    """Whole numbers, so that sums are exact and lie at the very edge of the boxes."""
    grid = np.indices([side] * features).reshape(features, -1).T
    return rng.permutation(grid).astype(dtype)


def check_lattices(check, rng, dtype, metric):
    for side, features in ((24, 2), (8, 3)):
        corpus = lattice(rng, side, features, dtype)
        # Diagonal gaps are where one norm is furthest from another.
        points = np.vstack([corpus[:40], np.outer(-np.arange(1, 25), np.ones(features))])
        for k in (1, 5, 19):
            radii = check("knn", points, corpus, k, **metric).distances[:, -1]
            check("radius_search", points, corpus, radii, **metric)


@pytest.mark.parametrize("metric", NORMS, ids=metric_id)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_and_boxes_that_lie_at_the_limit(check, rng, dtype, metric):
    check_lattices(check, rng, dtype, metric)


@pytest.mark.parametrize(
    ("dtype", "metric", "factor"),
    [
        (np.float32, {}, 1 - 2.0**-24),
        (np.float64, {}, 1 - 2.0**-40),
        (np.float64, {"p": 1}, 1 - 2.0**-39),
        (np.float64, {"p": math.inf}, 1 - 2.0**-39),
        (np.float64, {"p": 3}, 1 - 2.0**-39),
        (np.float64, {"p": 1.3}, 1 - 2.0**-39),
    ],
)
def test_those_rows_expose_a_bound_that_is_slightly_too_tight(
    check, rng, monkeypatch, dtype, metric, factor
):
    right = walk_on_numba.Norm.of
    tight = staticmethod(lambda search: right(search)._replace(gain=right(search).gain * factor))
    monkeypatch.setattr(walk_on_numba.Norm, "of", tight)
    with pytest.raises(AssertionError, match="not equal"):
        check_lattices(check, rng, dtype, metric)


@pytest.mark.parametrize("metric", NORMS, ids=metric_id)
def test_rows_that_tie_only_once_rounded(check, rng, metric):
    """From far away, many true distances round to a few, and the lowest indices win."""
    for dtype, far in ((np.float32, 1e7), (np.float64, 3e15)):
        points = rng.standard_normal((4, 3)) + np.array([far, 0, -far])
        check_both_ops(check, rng, points, rng.standard_normal((900, 3)).astype(dtype), **metric)


@pytest.mark.parametrize("metric", NORMS, ids=metric_id)
def test_more_neighbours_than_finite_rows(check, rng, metric):
    values = [0, 1, np.nan, np.inf, -np.inf]
    corpus, points = rng.choice(values, (700, 2)), rng.choice(values, (25, 2))
    for k in (3, 200, 600):
        check("knn", points, corpus, k, **metric)
    for radius in (-1, -0.0, 1, math.inf):
        check("radius_search", points, corpus, radius, **metric)


@pytest.mark.parametrize("dtype", ["f2", "i1", "u1", "?", "i2", "u4", "i8", "u8"])
def test_other_types_and_self_search(check, rng, dtype):
    corpus = rng.integers(0, 5, (300, 4)).astype(dtype)
    if dtype[1:] == "8":
        corpus = 4 * corpus + (1 << 54)  # Up here, only these have a float64.
    for metric in SHARP:
        check_both_ops(check, rng, None, corpus, **metric)
    for kernel in (walk_on_numba.walk, walk_on_numba.locate, build_on_numba._fill_subtree):
        assert len(kernel.signatures) == 1


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 256, 257, 4096, 4097, 16_384, 16_385, 70_000])
def test_any_number_of_rows(check, rng, rows):
    points, corpus = rng.standard_normal((70, 2)), rng.standard_normal((rows, 2), np.float32)
    result = check("knn", points, corpus, 3)
    assert_nearest(type(result)(*(part[:3] for part in result)), points[:3], corpus, 3)


def test_work_can_stop_anywhere_and_go_on(check, rng, monkeypatch):
    monkeypatch.setattr(queries, "WALK_STEPS", 3)
    monkeypatch.setattr(queries, "MAX_SORTED", 70)
    monkeypatch.setattr(build_on_numba, "STEP_ROWS", 256)
    corpus = rng.standard_normal((40_000, 2)).round(1)
    check_both_ops(check, rng, corpus[:150], corpus, exclude=np.arange(0, 40_000, 3))


def test_more_matches_than_one_call_of_the_kernel_holds(check, rng):
    corpus = rng.standard_normal((12_000, 2))
    assert len(check("radius_search", corpus[:3], corpus, [9, 0.1, 9]).indices) > 24_000


def test_chosen_rows(check, rng):
    corpus = rng.standard_normal((900, 3), np.float32).round(1)
    groups = (corpus[:, 0] > 0) + 2 * (corpus[:, 1] > 2) - 1
    for points, own in ((None, {}), (corpus[:80], {"query_groups": groups[:80]})):
        for chosen in (
            {"include": rng.permutation(900)[:40]},
            {"exclude": [0, 5]},
            {"mask": corpus[:, 2] > 1},
            {"groups": groups, **own},
            {"groups": groups, "include": np.arange(9), **own},
        ):
            check("knn", points, corpus, 7, **chosen)
            check("radius_search", points, corpus, 0.4, **chosen)
            check("radius_search", points, corpus, 0.4, max_neighbors=3, **chosen)


@pytest.mark.parametrize("clouds", [1, 5])
def test_batches(check, rng, clouds):
    corpus = rng.standard_normal((clouds, 300, 3), np.float32).round(1)
    for metric in SHARP:
        for points in (None, rng.standard_normal((clouds, 90, 3))):
            check("knn", points, corpus, 4, **metric)
            check("knn", points, corpus, 4, lengths=[2, 0, 300, 17, 1][:clouds], **metric)


def test_a_kept_tree_follows_appends_and_updates(trees, rng, monkeypatch):
    rows, ops = rng.standard_normal((30_000, 2), np.float32).round(2), StoredCorpus(NUMBA)
    ops.knn(None, rows[:20_000], 1)
    trees.clear()
    of_build = costs.of_build
    monkeypatch.setattr(costs, "of_build", lambda *size: 1e30)
    for count in (20_002, 20_040, 20_000, 21_000):  # A call may have begun before an append.
        points = rows[count - 8 : count].copy()
        changed = rng.integers(count, size=8)
        rows[changed] = points
        ops.attachments.mark_stale(changed)
        for options in ({}, {"exclude": [changed[0], count - 1]}):
            for op, size in (("knn", 12), ("radius_search", 0.03)):
                arguments = points, rows[:count], size
                assert_same(
                    getattr(ops, op)(*arguments, **options), scanned(op, *arguments, **options)
                )
    assert not trees
    monkeypatch.setattr(costs, "of_build", of_build)
    for _ in range(30):
        ops.knn(points, rows, 1)
    assert trees.count(30_000) == 1
    rows[::2] += 1
    ops.attachments.mark_stale(np.arange(0, 30_000, 2))
    assert_same(ops.knn(rows[:900], rows, 2), scanned("knn", rows[:900], rows, 2))


@pytest.mark.parametrize(
    ("count", "features", "options", "expected"),
    [
        (2000, 3, {}, [20_000]),
        (2000, 3, {"p": 3}, [20_000]),
        (2000, 3, {"include": np.arange(4000)}, [4000]),
        (2, 3, {}, []),
        (200, 16, {}, []),
        (200, 3, {"p": 0.5}, []),
        (2000, 3, {"metric": "cosine"}, []),
        (100, 3, {"k": 10_000}, []),
    ],
)
def test_when_a_tree_is_built_for_one_call(trees, rng, count, features, options, expected):
    corpus = rng.standard_normal((20_000, features), np.float32)
    InProcess(NUMBA).knn(corpus[:count], corpus, **{"k": 4} | options)
    assert trees == expected


def test_each_piece_of_a_file_gets_a_tree_for_many_queries(trees, rng):
    corpus = rng.standard_normal((200_000, 3), np.float32).round(2)
    ops = WithCorpus(NUMBA, InFile(corpus, 0, Attachments(Budget(1 << 30))), shrinks=3)
    ops.knn(corpus[:2], corpus, 3)
    assert not trees
    assert_same(ops.knn(corpus[:600], corpus, 3), scanned("knn", corpus[:600], corpus, 3))
    assert set(trees) == {174_762, 25_238}


def test_lone_queries_earn_a_stored_corpus_its_tree(trees, rng):
    corpus, ops = rng.standard_normal((50_000, 3), np.float32), StoredCorpus(NUMBA)
    ops.knn(corpus[0], corpus, 1)
    assert not trees
    for row in range(100):
        assert ops.knn(corpus[row], corpus, 1, p=1 + row % 2).indices == [row]
    assert trees == [50_000]


def _on_a_line(rng, shape):
    return np.outer(np.linspace(1, -1, shape[0]), np.ones(shape[1]))


def _with_holes(rng, shape):
    rows = rng.standard_normal(shape)
    rows[np.arange(shape[0]), rng.integers(shape[1], size=shape[0])] = np.nan
    rows[:3] = 1
    return rows


SHAPES = {
    **HARD_DATA,
    "line": _on_a_line,
    "plane": lambda rng, shape: rng.standard_normal(shape) * [1, 0, 1],
    "nearly-all-nan": _with_holes,
}


@pytest.mark.parametrize("kind", SHAPES)
def test_no_data_makes_a_query_visit_much_of_the_tree(rng, monkeypatch, kind):
    """With so few steps in a call of the kernel, the number of calls measures the work."""
    calls = []
    monkeypatch.setattr(queries, "WALK_STEPS", 512)
    monkeypatch.setattr(queries, "walk", lambda *a: calls.append(walk_on_numba.walk(*a)))
    monkeypatch.setattr(costs, "of_scan", lambda search, rows: 1e30)
    for dtype in (np.float32, np.float64):
        corpus, ops = (
            SHAPES[kind](rng, (60_000, 3)).astype(dtype),
            StoredCorpus(Backend("numba", 1)),
        )
        strays = [[np.nan, 0, 0], [0, np.inf, 0], [0, 50, 0], [1e9, 0, 0]]
        for points in (rng.permutation(corpus)[:32], np.repeat(strays, 8, axis=0)):
            for metric in SHARP:
                calls.clear()
                ops.knn(points, corpus, 8, **metric)
                assert 0 < len(calls) * 512 / 32 < len(corpus) / 50, (dtype, metric, points[0])


def test_a_cancelled_build_leaves_the_corpus_searchable(rng, monkeypatch):
    corpus, ops = rng.standard_normal((20_000, 2)), StoredCorpus(NUMBA)
    with monkeypatch.context() as patch:
        patch.setattr(on_numba, "build", lambda *a: gate_cancelled_after(0).pass_through())
        with pytest.raises(CallCancelledError):
            ops.knn(None, corpus, 1)
    assert_same(ops.knn(corpus[:500], corpus, 2), scanned("knn", corpus[:500], corpus, 2))


def test_memory_is_claimed(trees, rng):
    corpus, ops = rng.standard_normal((100_000, 3), np.float32), StoredCorpus(NUMBA)
    Traced(NUMBA).knn(None, corpus, 2)
    Traced(NUMBA).radius_search(corpus[:9000], corpus, 0.1)
    ops.knn(corpus[:9000], corpus, 1)
    tree = build_on_numba.build(Context(NUMBA, 1), corpus, Filter(len(corpus)))
    claimed = KeepTree().nbytes(Spec(corpus.shape, corpus.dtype), len(corpus))
    assert sum(array.nbytes for array in tree) <= ops.budget.used == claimed < 40 * len(corpus)


@pytest.mark.parametrize(("limit", "expected"), [(1 << 30, [20_000]), (1 << 18, [])])
def test_the_scan_serves_when_memory_is_short(trees, rng, limit, expected):
    budget, corpus = Budget(limit), rng.standard_normal((20_000, 2))

    class Budgeted(InProcess):
        def _run(self, op, planned):
            self.reserved = 0
            return planned.run(NUMBA, claims=[Claim(budget)])

    assert Budgeted(NUMBA).knn(corpus[:999], corpus, 1).indices[:, 0].tolist() == list(range(999))
    assert (trees, budget.used) == (expected, 0)
