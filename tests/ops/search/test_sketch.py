"""A sketch never changes an answer, and is as short as the radius allows."""

import os
import subprocess
import sys

import numpy as np
import pytest

# The GPU tests are collected without the packages that this needs.
pytest.importorskip("tensorwire_server.backends.cpu.jit")

from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.ops.search import axes, join, joins
from tensorwire_server.ops.search.sketch import graph, on_numpy, trial
from tensorwire_server.ops.search.sketch import join as sketch_join
from tests.conftest import in_process
from tests.ops.search.reference import (
    COSINE,
    EUCLIDEAN,
    METRICS,
    PRODUCT_METRICS,
    assert_same,
    metric_id,
)
from tests.ops.search.test_corpus import InFile, WithCorpus
from tests.ops.search.test_head import DATA, decaying
from tests.support.in_process import Planned, Traced, gate_cancelled_after

NUMBA = in_process("numba")


@pytest.fixture
def heads(monkeypatch):
    """The length of the head of each sketch that is made."""
    made, sketch = [], trial.Sketch

    def noted(search, balls, queries, rows):
        made.append(rows.head.codes.shape[1])
        return sketch(search, balls, queries, rows)

    monkeypatch.setattr(trial, "Sketch", noted)
    return made


@pytest.fixture
def same_with_a_sketch(monkeypatch, heads, no_tree):
    """Makes a call with a scan, and with a sketch in small blocks whether or not that pays."""

    def check(ops, call, length, whole=True):
        expected, before = call(NUMBA), len(heads)

        def traits(ctx, features):
            own = on_numpy.traits(ctx, features)
            return own._replace(scan=1e12, **{"check": 0, "coding": 0} if whole else {"check": 1e9})

        with monkeypatch.context() as patch:
            patch.setattr(trial, "traits", traits)
            patch.setattr(trial, "_lengths", lambda features: [min(length, features)])
            small = {"MIN_QUERIES": 1, "MIN_STORED_QUERIES": 1, "WILD_ONE_IN": 0, "TRIAL_ROWS": 200}
            few_axes = {"MIN_FITTED_FEATURES": 9, "MAX_ALL_AXES": 30, "LEADING_AXES": 24}
            for name, value in (small | few_axes).items():
                patch.setattr(trial, name, value)
            patch.setattr(axes, "MIN_ROWS_PER_FEATURE", 1)
            patch.setattr(graph, "MIN_ROWS_PER_K", 2)
            patch.setattr(graph, "BLOCK", 300)
            patch.setattr(sketch_join, "BLOCK", 100)
            patch.setattr(sketch_join, "TILE_ROWS", 131)
            assert_same(call(ops), expected)
        assert len(heads) == before + 1

    return check


def near_radii(x, metric, rank=3):
    """Each is the very distance of a row."""
    return np.nan_to_num(NUMBA.knn(None, x, rank, **metric).distances[:, -1], posinf=np.inf)


@pytest.mark.parametrize("kind", DATA)
def test_hard_data(cpu_ops, same_with_a_sketch, kind):
    rng = np.random.default_rng([*DATA].index(kind))
    shapes = rng.permutation([(3, 8), (37, 16), (21, 21), (12, 8)]).tolist()
    metrics = rng.permutation(PRODUCT_METRICS)[: 4 if cpu_ops is NUMBA else 2]
    for metric, (features, length) in zip(metrics, shapes, strict=False):
        x = DATA[kind](rng, (131, features)).astype(rng.choice([np.float32, np.float64]))
        radii = near_radii(x, metric)
        for call in (
            lambda ops: ops.knn(None, x, 4, **metric),  # noqa: B023
            lambda ops: ops.radius_search(None, x, np.sort(radii)[65], **metric),  # noqa: B023
            lambda ops: ops.radius_search(x[::2], x, radii[::2], **metric),  # noqa: B023
        ):
            same_with_a_sketch(cpu_ops, call, length, whole=rng.random() < 0.5)


@pytest.mark.parametrize("features", [1, 2])
def test_where_the_bound_is_tight(cpu_ops, rng, same_with_a_sketch, features):
    """With so few features, the roundings of two points often lie along their difference."""
    x = rng.random((500, features))
    radii = near_radii(x, EUCLIDEAN, 40)
    same_with_a_sketch(cpu_ops, lambda ops: ops.radius_search(None, x, radii), 8)
    same_with_a_sketch(cpu_ops, lambda ops: ops.knn(None, x, 40), 8)


def test_axes_that_are_not_quite_orthonormal(cpu_ops, rng, same_with_a_sketch, monkeypatch):
    fitted = axes.fitted
    monkeypatch.setattr(axes, "fitted", lambda *given: fitted(*given) * np.float32(1.1))
    x = decaying(rng, (200, 20), 1)
    same_with_a_sketch(cpu_ops, lambda ops: ops.radius_search(None, x, 2), 8)


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1e160, 1e300])
def test_any_scale(rng, same_with_a_sketch, scale):
    """With enough distances to meet one that a power rounds otherwise than a square root."""
    x = decaying(rng, (400, 12), 3) * scale
    for metric in PRODUCT_METRICS:
        same_with_a_sketch(NUMBA, lambda ops, m=metric: ops.knn(None, x, 40, **m), 8)
    assert_same(in_process("numpy").knn(None, x, 40), NUMBA.knn(None, x, 40))


def test_sums_that_wrap_around(rng, same_with_a_sketch):
    """One row in a hundred is so long that its u overflows 16 bits many times."""
    x = rng.standard_normal((400, 200))
    x[::100] = 50 * np.sign(x[0]) + x[::100]
    for radius in (19, 700, np.inf):
        same_with_a_sketch(NUMBA, lambda ops, r=radius: ops.radius_search(None, x, r), 200, False)


def test_filters_groups_and_types(cpu_ops, rng, same_with_a_sketch):
    x = (decaying(rng, (333, 20), 4) * 30).astype(np.int8)
    mask, groups = rng.random(333) < 0.7, rng.integers(3, size=333)
    lonely = np.arange(333) < 2
    for options in ({"mask": mask}, {"exclude": [0, 7], "groups": groups}, {"groups": lonely * 1}):
        for call in (
            lambda ops, o=options: ops.knn(None, x, 5, **o),
            lambda ops, o=options: ops.radius_search(None, x, 50, **o),
            lambda ops, o=options: ops.radius_search(None, x, 40, max_neighbors=3, **o),
        ):
            same_with_a_sketch(cpu_ops, call, 8)


def test_the_all_pairs_ops_and_a_file(cpu_ops, rng, same_with_a_sketch):
    x = decaying(rng, (450, 30), 3).astype(np.float32)
    same_with_a_sketch(cpu_ops, lambda ops: ops.find_duplicates(x, 0.1, **COSINE), 8)
    same_with_a_sketch(cpu_ops, lambda ops: ops.dbscan(x, 0.7), 16)
    for ops in (cpu_ops, WithCorpus(cpu_ops.backend, InFile(x))):
        same_with_a_sketch(ops, lambda ops: [ops.radius_count(None, x, 1, exclude=[4])], 8)
        same_with_a_sketch(ops, lambda ops: ops.radius_search(x[:70] + 0.1, x, 1), 8)


@pytest.mark.parametrize("metric", METRICS, ids=metric_id)
def test_a_triangle_without_a_sketch(cpu_ops, rng, monkeypatch, no_tree, metric):
    x = DATA["not-finite"](rng, (150, 6)).round(1)
    call = None, x, np.sort(near_radii(x, metric))[90]
    expected = cpu_ops.radius_search(*call, exclude=[3, 149], **metric)
    for module in (join, joins):
        monkeypatch.setattr(module, "MIN_TRIANGLE_QUERIES", 40)
    assert_same(cpu_ops.radius_search(*call, exclude=[3, 149], **metric), expected)


@pytest.mark.parametrize("most", [128, 127], ids=["all axes", "leading axes"])
def test_the_head_follows_the_radius(rng, heads, monkeypatch, most):
    """Without the axes, the last radius would take over half of the features."""

    def traits(ctx, features):
        """With one CPU's times. On a quicker one, so few rows are not worth a sketch."""
        return on_numpy.traits(ctx, features)._replace(feature=0.008, scan=2.5)

    monkeypatch.setattr(trial, "traits", traits)
    monkeypatch.setattr(trial, "MAX_ALL_AXES", most)
    monkeypatch.setattr(trial, "LEADING_AXES", 64)
    x = decaying(rng, (4500, 128), 30).astype(np.float32)
    for radius in (0.3, 2.5, 3.3):
        NUMBA.radius_count(None, x, radius)
    assert 8 == heads[0] < heads[1] < heads[2] <= 56


def test_clusters_finer_than_the_grid_get_no_sketch(rng, heads, monkeypatch):
    monkeypatch.setattr(trial, "MIN_TIME", -1e9)
    x = DATA["clustered"](rng, (1000, 128)).astype(np.float32)
    assert not NUMBA.radius_count(None, x, 1e-4).any()
    assert not heads
    NUMBA.radius_count(None, DATA["gaussian"](rng, (3000, 128)), 1e-4)
    assert heads


def test_a_sketch_keeps_to_its_memory_and_can_be_cancelled(cpu_ops, rng, heads, monkeypatch):
    monkeypatch.setattr(trial, "MIN_TIME", -1e9)
    x, ops = decaying(rng, (1200, 64), 5).astype(np.float32), Traced(cpu_ops.backend)
    ops.radius_count(None, x, 1)
    ops.knn(None, x, 2)
    assert len(heads) == 4
    for op, fields in (("dbscan", {"x": x, "radius": 9.0}), ("knn", {"corpus": x, "k": 2})):
        with pytest.raises(CallCancelledError):
            Planned(op, fields).run(ops.backend, gate=gate_cancelled_after(40))


@pytest.mark.slow
def test_with_32_bit_lanes_on_a_generic_cpu():
    """VNNI has the same layout, and differs by one instruction."""
    chosen = "wrap_around or numba and (orthonormal or all_pairs)"
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1"}
    subprocess.run(command, env=os.environ | generic, check=True)
