"""Euclidean distances from products about a centre, which Numba takes for large matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.tile_on_numpy import centred_tiles
from tests.conftest import in_process
from tests.support.in_process import InProcess, Traced, running

each_metric = pytest.mark.parametrize("metric", ["minkowski", "sqeuclidean"])


def is_centred(x, y, metric="minkowski"):
    ctx, out = Context(in_process("numba").backend, 1), np.empty((len(x), len(y)), np.float32)
    with running(ctx):
        return centred_tiles(ctx, Metric(metric), x, y, out) is not None


def checked(x, y, metric):
    assert is_centred(x, y, metric)
    got = Traced(in_process("numba").backend).cdist(x, y, metric=metric)
    with np.errstate(all="ignore"):
        squares = np.array([np.square(row - y).sum(1) for row in x.astype(np.float64)])
        exact = (np.sqrt(squares) if metric == "minkowski" else squares).astype(np.float32)
    assert_allclose(got, exact, rtol=1e-6, atol=1e-42)
    return got


@each_metric
@pytest.mark.parametrize(("rows", "features", "offset"), [(257, 49, 0), (515, 130, 4e6)])
def test_near_and_equal_rows_far_from_the_origin(rng, metric, rows, features, offset):
    x = 100 * rng.standard_normal((rows, features))
    # Pairs at every degree of cancellation, on both sides of what is trusted.
    x[-60:] = x[:60] + np.geomspace(1e-4, 200, 60)[:, None] * x[-60:] / 100
    x[100] = x[7]
    x = (x + offset).astype(np.float32)
    got = checked(x, x.copy(), metric)
    assert_array_equal(got, got.T)
    assert not np.diagonal(got).any()
    assert got[7, 100] == 0


def test_taller_tiles_change_no_bit_and_keep_to_their_scratch(rng):
    x = rng.standard_normal((1030, 130), np.float32)
    assert is_centred(x, x)
    tall = Traced(Backend("numba", threads=1)).cdist(x, x)
    assert_array_equal(tall, InProcess(Backend("numba", threads=8)).cdist(x, x))
    assert_array_equal(tall, tall.T)


@each_metric
def test_rows_at_the_ends_of_the_range(rng, metric):
    x, y = rng.standard_normal((2, 300, 64), np.float32)
    for rows in (x, y):
        rows[2:7] *= np.float32([[1e-30], [1e-19], [1.6e18], [1e25], [0]])
        rows[8, 3], rows[9, 63] = np.nan, np.inf
    checked(x, y, metric)


def test_rows_whose_products_all_underflow(rng):
    checked(*rng.standard_normal((2, 256, 48), np.float32) * np.float32(1e-22), "minkowski")


def test_small_integers_are_exact(rng):
    x = rng.integers(256, size=(260, 50), dtype=np.uint8)
    exact = np.square(x[:, None].astype(int) - x).sum(-1)
    assert_array_equal(checked(x, x, "sqeuclidean"), exact)


def test_tight_clusters_are_measured_directly(rng):
    x = rng.standard_normal((3, 64))[rng.integers(3, size=300)] + rng.normal(0, 1e-3, (300, 64))
    assert not is_centred(x.astype(np.float32), x.astype(np.float32))
