"""`find_duplicates`, `dbscan` and `radius_count`, against plain loops and scikit-learn."""

import math
import tracemalloc

import numpy as np
import pytest

from tensorwire import InvalidArgumentError
from tensorwire_server.core.budget import Budget
from tensorwire_server.ops.pairs import clusters, rows
from tensorwire_server.ops.search.join import Join
from tensorwire_server.ops.search.sizes import Sizes
from tensorwire_server.ops.search.sketch.join import SketchJoin
from tensorwire_server.store.attachments import Attachments
from tests.conftest import in_process
from tests.ops.search.reference import METRICS, assert_same, distances, metric_id
from tests.ops.search.test_corpus import InFile
from tests.support.in_process import InProcess, Planned, least

# Sums of squares of small whole numbers are exact, so many pairs lie right at these radii.
EXACT = [({}, 2), ({"metric": "sqeuclidean"}, 5), ({"p": 1}, 3), ({"p": math.inf}, 1)]
EXACT += [({"p": 0}, 1), ({"metric": "neg_dot"}, -14), ({}, -1), ({}, math.inf)]
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def plain_duplicates(between, radius):
    kept, found = [], []
    for row, line in enumerate(between):
        near = [(line[other], other) for other in kept if line[other] <= radius]
        if near:
            found.append((row, min(near)[1], min(near)[0]))
        else:
            kept.append(row)
    return np.reshape(found, (-1, 3)).T


def plain_clusters(between, radius, min_samples):
    near = (between <= radius) | np.eye(len(between), dtype=bool)
    core, labels = near.sum(axis=1) >= min_samples, np.full(len(between), -1)
    for first in np.flatnonzero(core):
        label, reached = labels.max() + 1, [first]
        while reached:
            if labels[row := reached.pop()] < 0:
                labels[row] = label
                reached += list(np.flatnonzero(near[row] & (labels < 0) & core[row]))
    return labels, core


def check_all(ops, x, radius, metric, min_samples=4, between=None):
    between = distances(x, x, **metric) if between is None else between
    found, expected = ops.find_duplicates(x, radius, **metric), plain_duplicates(between, radius)
    assert np.array_equal(found[:2], expected[:2])
    np.testing.assert_allclose(found.distances, expected[2], rtol=2e-7, atol=1e-15)
    labelled = ops.dbscan(x, radius, min_samples=min_samples, **metric)
    assert np.array_equal(labelled, plain_clusters(between, radius, min_samples))
    counts = (between <= radius).sum(axis=1) - (between.diagonal() <= radius)
    assert np.array_equal(ops.radius_count(None, x, radius, **metric), counts)


class Smallest(InProcess):
    """With the least workspace, and so the smallest blocks. It may have its rows in a file."""

    def __init__(self, backend, budget=None):
        super().__init__(backend)
        self.budget = budget

    def _plan(self, op, fields):
        if self.budget is not None:
            name = "x" if "x" in fields else "corpus"
            fields |= {name: InFile(fields[name], 0, Attachments(Budget(self.budget)))}
        return super()._plan(op, fields)

    def _workspace(self, plan):
        return least(plan, self.backend)


def test_ties_at_the_radius(ops, rng):
    x = rng.integers(-3, 4, (40, 3)).astype(np.float32)
    for metric, radius in EXACT:
        check_all(ops, x, radius, metric)


@pytest.mark.parametrize("metric", METRICS, ids=metric_id)
def test_every_metric_against_plain_loops(cpu_ops, rng, metric):
    x = rng.standard_normal((300, 5)).round(1 if metric.get("p") == 0 else 9)
    check_all(cpu_ops, x, np.quantile(distances(x, x, **metric), 0.015) + 1e-9, metric)


def test_packed_bits(ops, rng):
    x = rng.integers(256, size=(50, 2), dtype=np.uint8)
    between = np.unpackbits(x[:, None] ^ x, axis=2).sum(axis=2)
    check_all(ops, x, 4, {"metric": "bit_hamming"}, between=between)


def test_a_duplicate_removes_no_other_row(ops):
    found = ops.find_duplicates([[0], [2], [4], [3], [2]], 2)
    assert [each.tolist() for each in found] == [[1, 3, 4], [0, 2, 0], [2, 1, 2]]


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (2, 0)])
def test_no_rows_one_row_and_no_features(ops, shape):
    check_all(ops, np.zeros(shape, np.float32), 0, {}, min_samples=2)


@pytest.mark.parametrize("budget", [None, 0, 1 << 30], ids=["memory", "file", "copied file"])
@pytest.mark.parametrize(("features", "radius"), [(2, 4), (20, 23)])
def test_many_pairs_in_small_blocks(cpu_ops, rng, monkeypatch, budget, features, radius):
    """Runs are halved, and the pairs that wait for their counts have to be found again."""
    monkeypatch.setattr(Sizes, "part_rows", lambda self, row_bytes: 130)
    monkeypatch.setattr(clusters, "MAX_WAITING", 1)
    x = rng.integers(0, 14, (300, features)).astype(np.float32)
    check_all(Smallest(cpu_ops.backend, budget), x, radius, {}, min_samples=40)


@pytest.mark.parametrize("target", ["emulated", GPU])
def test_a_gpu_lists_only_so_many_matches(rng, monkeypatch, target):
    monkeypatch.setattr(
        Sizes, "divided", lambda *_: Sizes(listed_pairs=32, all_blocks_bytes=60_000)
    )
    monkeypatch.setattr("tensorwire_server.ops.pairs.plans.sizes_of", Sizes.divided)
    ops = in_process(target)
    check_all(ops, rng.integers(0, 4, (60, 2)).astype(np.float32), 2, {})
    assert ops.reserved <= 60_000


def test_counts_are_the_lengths_of_a_search(ops, rng):
    corpus, queries = rng.integers(0, 5, (2, 30, 2)).astype(np.float32)
    filters = (
        {"mask": rng.random(30) < 0.8},
        {"include": [3, 9, 4], "exclude": [9]},
        {"include": []},
    )
    for asking, radius, options in [
        *((asking, 2, each) for asking in (queries, None) for each in filters),
        (None, rng.integers(0, 4, 30), {}),
        (queries[0], 1, {}),
        (queries[:0], 1, {}),
    ]:
        lengths = np.diff(ops.radius_search(asking, corpus, radius, **options).offsets)
        assert_same([ops.radius_count(asking, corpus, radius, **options)], [lengths])


def test_duplicates_under_a_mask(cpu_ops, rng):
    x, mask = rng.integers(0, 9, (300, 2)).astype(np.float32), rng.random(300) < 0.5
    x[mask.argmin()] = np.nan
    found = Planned("find_duplicates", {"x": x, "radius": 1.0, "mask": mask}).run(cpu_ops.backend)
    expected, numbers = cpu_ops.find_duplicates(x[mask], 1), np.flatnonzero(mask)
    assert_same(found.values(), [*numbers[list(expected[:2])], expected.distances])


@pytest.mark.parametrize("radius", [-1, 0, 0.25, 1])
@pytest.mark.parametrize("metric", [{}, {"metric": "cosine"}, {"metric": "neg_dot"}], ids=metric_id)
def test_common_rows_are_compared_once(cpu_ops, rng, monkeypatch, metric, radius):
    """Zeros are among them, which by cosine are not near each other."""
    x, mask = rng.integers(-2, 3, (150, 3)).astype(np.float32), rng.random(150) < 0.7
    x[rng.random(150) < 0.3], x[rng.random(150) < 0.2] = 0, [1, 0, 0]

    radii = np.maximum(radius, rng.choice([-1, 0.25], 150))

    def answers():
        calls = (None, radius), (None, radii), (x[:50], radius)
        return (
            *cpu_ops.dbscan(x, radius, **metric),
            *cpu_ops.dbscan(x, radius, min_samples=1, **metric),
            *cpu_ops.find_duplicates(x, radius, **metric),
            *(cpu_ops.radius_count(q, x, r, mask=mask, **metric) for q, r in calls),
            cpu_ops.radius_count(x, x, 1, include=[]),
        )

    expected = answers()
    monkeypatch.setattr(rows, "MIN_QUERIES", 1)
    monkeypatch.setattr(rows, "MIN_REPEATS", 0)
    assert_same(answers(), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
@pytest.mark.parametrize("shuffled", [False, True])
def test_many_groups_of_equal_rows_make_few_pairs(cpu_ops, rng, monkeypatch, shuffled, dtype):
    groups, handed, sifting = np.arange(8000) // 20, [], Join._sifting

    def noting(self, keeps, take):
        return sifting(self, keeps, lambda pairs: (handed.append(len(pairs.rows)), take(pairs)))

    monkeypatch.setattr(Join, "_sifting", noting)
    groups = rng.permutation(groups) if shuffled else groups
    x = np.c_[groups // 20, groups % 20].astype(dtype)
    assert (cpu_ops.radius_count(None, x, 0.5) == 19).all()
    labels, core = cpu_ops.dbscan(x, 0.5, min_samples=20)
    assert core.all()
    assert np.array_equal(
        labels, np.unique(groups, return_index=True)[1].argsort().argsort()[groups]
    )
    assert sum(handed) < len(x)


def test_by_cosine_rows_of_zeros_are_not_compared(cpu_ops, monkeypatch):
    for kind in (Join, SketchJoin):
        monkeypatch.setattr(kind, "pairs", None)
    x = np.zeros((20_000, 24), np.float32)
    assert not len(cpu_ops.find_duplicates(x, 0.5, metric="cosine").rows)
    assert not cpu_ops.radius_count(None, x, 0.5, metric="cosine").any()
    assert (cpu_ops.dbscan(x, 0.5, min_samples=2, metric="cosine").labels == -1).all()


SHARED = [("euclidean", None), ("manhattan", None), ("chebyshev", None), ("minkowski", 3)]
SHARED += [("sqeuclidean", None), ("cosine", None)]


@pytest.mark.parametrize(("metric", "p"), SHARED)
@pytest.mark.parametrize("data", ["blobs", "digits"])
def test_dbscan_gives_what_scikit_learn_does(cpu_ops, data, metric, p):
    from sklearn import cluster, datasets

    if data == "digits":
        x = datasets.load_digits().data[: 1797 if metric in ("euclidean", "cosine") else 300]
    else:
        x = datasets.make_blobs(500, 4, centers=9, random_state=0)[0]
    # Just past a typical fifth neighbour, so that no pair lies within rounding of it.
    fifth = cpu_ops.knn(x[:51], x, 5, metric=metric, p=p).distances[:, -1]
    radius = float(np.median(fifth)) * 1.00001
    theirs = cluster.DBSCAN(radius, min_samples=6, metric=metric, p=p).fit(x)
    labels, core = cpu_ops.dbscan(x, radius, min_samples=6, metric=metric, p=p)
    assert np.array_equal(labels, theirs.labels_)
    assert np.array_equal(np.flatnonzero(core), theirs.core_sample_indices_)
    assert labels.max() > 1
    assert 0 < np.count_nonzero(labels < 0) < np.count_nonzero(~core)


def within_a_small_budget(call, megabytes):
    """The call gets the workspace that fits, and takes no more, with all that it borrows."""
    ops = InProcess(in_process("numba").backend)
    ops._workspace = lambda plan: next(
        each for each in plan.workspaces(ops.backend) if each.nbytes < megabytes << 20
    )
    tracemalloc.start()
    try:
        result = call(ops)
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()
    return result


@pytest.mark.slow
@pytest.mark.parametrize("features", [3, 32])
def test_a_million_equal_rows(features):
    x = np.ones((1_000_000, features), np.float32)
    found = within_a_small_budget(lambda ops: ops.find_duplicates(x, 0), 160)
    assert np.array_equal(found.rows, np.arange(1, len(x)))
    assert not found.originals.any()
    assert not found.distances.any()


@pytest.mark.parametrize(("count", "noise"), [(50_000, 0), (1100, 0.01)])
def test_all_rows_near_each_other(rng, count, noise):
    x = 1 + noise * rng.random((count, 24), np.float32)
    labels, core = within_a_small_budget(lambda ops: ops.dbscan(x, 1), 32)
    assert core.all()
    assert not labels.any()
    assert (within_a_small_budget(lambda ops: ops.radius_count(None, x, 1), 32) == count - 1).all()


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_chain(rng, shuffled):
    places = rng.permutation(20_000) if shuffled else np.arange(20_000)
    x, ends = np.c_[places, places * 0].astype(np.float32), np.isin(places, [0, 19_999])
    labels, core = within_a_small_budget(lambda ops: ops.dbscan(x, 1, min_samples=3), 32)
    assert not labels.any()
    assert np.array_equal(core, ~ends)
    counts = within_a_small_budget(lambda ops: ops.radius_count(None, x, 1), 32)
    assert np.array_equal(counts, 2 - ends)
    kept = {}
    for row, place in enumerate(places.tolist()):
        if place - 1 not in kept and place + 1 not in kept:
            kept[place] = row
    found = within_a_small_budget(lambda ops: ops.find_duplicates(x, 1), 32)
    assert np.array_equal(found.rows, np.delete(np.arange(len(x)), [*kept.values()]))
    nearby = [[kept.get(place + side, len(x)) for side in (-1, 1)] for place in places[found.rows]]
    assert np.array_equal(found.originals, np.min(nearby, axis=1))


GOOD = np.zeros((4, 2), np.float32)
HOLED, ENDLESS = np.r_[GOOD, [[0, np.nan]]], np.r_[GOOD[:2], np.float32([[-np.inf, 0]])]
REFUSALS = {
    "dbscan: x must be finite, got nan in row 4": lambda ops: ops.dbscan(HOLED, 1),
    "x must be finite, got -inf in row 2": lambda ops: ops.find_duplicates(ENDLESS, 1),
    "corpus must be finite, got nan in row 4": lambda ops: ops.radius_count(GOOD, HOLED, 1),
    "queries must be finite, got -inf in row 2": lambda ops: ops.radius_count(ENDLESS, GOOD, 1),
    "dbscan: radius must be a number, got nan": lambda ops: ops.dbscan(GOOD, np.nan),
    "duplicates: radius must be a number": lambda ops: ops.find_duplicates(GOOD, np.nan),
    "count: radius must be a number": lambda ops: ops.radius_count(None, GOOD, [1, 1, np.nan, 1]),
    "min_samples must be at least 1, got 0": lambda ops: ops.dbscan(GOOD, 1, min_samples=0),
    r"x must have shape \(N, M\), got \(2,\)": lambda ops: ops.find_duplicates(GOOD[0], 1),
    "x must be int8, uint8": lambda ops: ops.dbscan(GOOD, 1, metric="bit_hamming"),
    "x must be exact in float64": lambda ops: ops.find_duplicates([[2**53 + 1], [2**53]], 0),
}


def test_refusals(ops):
    for message, call in REFUSALS.items():
        with pytest.raises(InvalidArgumentError, match=message):
            call(ops)


def test_a_stored_row_is_checked_again_once_it_is_written(client):
    client.put("pairs", GOOD)
    try:
        assert client.find_duplicates("pairs", 0).rows.tolist() == [1, 2, 3]
        client.set_rows("pairs", [3], HOLED[4:].astype(np.float32))
        for _ in range(2):
            with pytest.raises(InvalidArgumentError, match="got nan in row 3"):
                client.dbscan("pairs", 0)
    finally:
        client.delete("pairs")


def test_as_steps_of_a_pipeline(client):
    p, x = client.pipeline(), np.float32([[0], [9], [1], [8], [20]])
    copies = p.take(x, p.find_duplicates(x, 1).rows)
    counts, labels = p.run(p.radius_count(copies, x, 7), p.dbscan(x, 1, min_samples=2).labels)
    assert (counts.tolist(), labels.tolist()) == ([3, 3], [0, 1, 0, 1, -1])
