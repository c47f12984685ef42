"""The edges of the CUDA distance kernels. Limits are lowered, so that small shapes cross them."""

import collections
import math

import numpy as np
import pytest

from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import registry
from tensorwire_server.ops.distance import grad_on_cuda, on_cuda
from tests.conftest import in_process
from tests.ops.distance import reference
from tests.support.device_traced import DeviceTraced
from tests.support.in_process import most

PRODUCT_METRICS = [{"p": 2}, {"metric": "sqeuclidean"}, {"metric": "cosine"}, {"metric": "neg_dot"}]
METRICS = [*PRODUCT_METRICS, *({"p": p} for p in (1, 1.7, math.inf))]


def name(metric):
    return str(*metric.values())


def check(ops, x, y, metric):
    found, expected = ops.cdist(x, y, **metric), reference.cdist(x, y, **metric)
    scale = abs(expected)
    if metric.get("metric") == "cosine":
        scale = np.ones_like(expected)
    elif metric.get("metric") == "neg_dot":
        lengths = [np.linalg.norm(np.asarray(rows, np.longdouble), axis=-1) for rows in (x, y)]
        scale = lengths[0][..., :, None] * lengths[1][..., None, :]
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    finite = np.isfinite(expected)
    tolerance = 1e-5 if found.dtype == np.float32 else 1e-12
    assert (abs(found[finite] - expected[finite]) <= tolerance * scale[finite]).all()


def check_gradients(ops, rng, x, y, metric):
    shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2])
    grad = rng.standard_normal(shape)
    expected = reference.cdist_grad(x, y, grad, **metric)
    for found, true in zip(ops.cdist_grad(x, y, grad, **metric), expected, strict=True):
        tolerance = 1e-5 if found.dtype == np.float32 else 1e-12
        assert abs(found - true).max() <= tolerance * abs(true).max()


@pytest.fixture
def by_products(monkeypatch):
    for limit in ("PRODUCT_ROWS", "PRODUCT_FEATURES", "PRODUCT_WORK"):
        monkeypatch.setattr(on_cuda, limit, 1)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(on_cuda, "PIECE_WORK", 50_000)
    monkeypatch.setattr(on_cuda, "GRADIENT_PAIRS", 1500)
    monkeypatch.setattr(grad_on_cuda, "PIECE_BYTES", 1024)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("height", "width", "features"),
    [(7, 31, 15), (8, 32, 16), (9, 33, 17), (63, 127, 3), (64, 128, 4), (65, 129, 5)]
    + [(2, 3, features) for features in (31, 32, 33, 36, 63, 64, 65, 68, 127, 128, 129)],
)
def test_tile_edges(cuda_ops, rng, dtype, height, width, features):
    x, y = (rng.standard_normal((rows, features)).astype(dtype) for rows in (height, width))
    for metric in ({"p": 2}, {"metric": "cosine"}):
        check(cuda_ops, x, y, metric)
        check_gradients(cuda_ops, rng, x, y, metric)


@pytest.mark.parametrize("metric", METRICS, ids=name)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((70, 5), (70, 5)), ((3, 1, 9, 6), (7, 11, 6)), ((5, 3), (3, 300, 3))]
)
@pytest.mark.usefixtures("small_pieces")
def test_pieces(cuda_ops, rng, metric, x_shape, y_shape):
    x, y = rng.integers(-99, 99, x_shape, np.int8), rng.standard_normal(y_shape, np.float32)
    check(cuda_ops, x, y, metric)
    check_gradients(cuda_ops, rng, x, y, metric)


@pytest.mark.parametrize("metric", PRODUCT_METRICS, ids=name)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("by_products")
def test_products_on_hard_data(cuda_ops, rng, metric, dtype):
    rows = rng.standard_normal((130, 9))
    spoiled = rows.copy()
    spoiled[3, 1], spoiled[40], spoiled[70, 2] = np.nan, 0, 1e12
    clusters = rows[rng.integers(3, size=130)] + 1e-4 * rows
    for data in (rows * 30 + 4.2e6, clusters, spoiled):
        check(cuda_ops, data[:66].astype(dtype), data.astype(dtype), metric)
    if metric in ({"p": 2}, {"metric": "cosine"}):
        for scale in (np.finfo(dtype).max / 1e3, np.finfo(dtype).tiny * 1e6):
            check(cuda_ops, *[(rows[:9] * scale).astype(dtype)] * 2, metric)


@pytest.mark.parametrize("metric", PRODUCT_METRICS, ids=name)
@pytest.mark.usefixtures("by_products", "small_pieces")
def test_products_in_pieces_and_batches(cuda_ops, rng, metric):
    for x_shape, y_shape in [((40, 129), (35, 129)), ((2, 1, 5, 7), (3, 6, 7))]:
        x, y = rng.standard_normal(x_shape, np.float32), rng.standard_normal(y_shape, np.float32)
        check(cuda_ops, x, y.astype(np.float16), metric)


@pytest.mark.parametrize("metric", PRODUCT_METRICS, ids=name)
@pytest.mark.usefixtures("by_products")
def test_products_of_long_rows_are_summed_in_blocks(cuda_ops, metric):
    x = np.full((3, 4096), 0.1, np.float32)
    x[1, 0], x[2] = 410, 0
    check(cuda_ops, x, np.concatenate([x, -x, 0 * x]), metric)


@pytest.mark.parametrize("metric", PRODUCT_METRICS, ids=name)
@pytest.mark.usefixtures("by_products", "small_pieces")
def test_products_of_rows_with_themselves_are_symmetric(cuda_ops, rng, metric):
    x = rng.standard_normal((2, 45, 9)).astype(np.float16)
    x[1, 3, 4] = np.nan
    y = x.astype(np.float32)
    found = cuda_ops.cdist(x, y, **metric)
    np.testing.assert_array_equal(found, found.swapaxes(1, 2))
    assert metric == {"metric": "neg_dot"} or not np.diagonal(found[0]).any()
    check(cuda_ops, x, y, metric)
    y[-1, -1, -1] += 1
    check(cuda_ops, x, y, metric)


@pytest.mark.usefixtures("by_products")
def test_only_doubtful_entries_are_redone(rng, monkeypatch):
    """Centring spares data far from the origin, and direct sums spare tight clusters."""
    ops, doubts = in_process("emulated"), collections.Counter()
    launch = ops.backend.launch

    def counting(variant, grid, block, arguments):
        launch(variant, grid, block, arguments)
        if variant.kernel in (on_cuda.FROM_PRODUCTS, on_cuda.DIRECT):
            doubts[variant.kernel] = int(arguments[-1].sum())

    monkeypatch.setattr(ops.backend, "launch", counting)
    rows = rng.standard_normal((128, 128), np.float32)
    ops.cdist(rows[:64] + 4e4, rows + 4e4)
    assert doubts[on_cuda.FROM_PRODUCTS] == 64
    clusters = rows[np.arange(128) % 4] + 1e-3 * rows
    ops.cdist(clusters[:64], clusters)
    assert doubts[on_cuda.FROM_PRODUCTS] > 1000
    assert doubts[on_cuda.DIRECT] == 64


@pytest.mark.parametrize(
    ("distance", "weight"), [(3e38, 1e-30), (3e38, 3e38), (2e-38, 1e-30), (2e-38, 3e38)]
)
def test_a_euclidean_slope_is_its_weight_at_any_distance(cuda_ops, distance, weight):
    dx, _ = cuda_ops.cdist_grad(*np.float32([distance, 0, weight]).reshape(3, 1, 1), wrt="x")
    np.testing.assert_allclose(dx, [[weight]], rtol=1e-6)


def test_long_sums_of_slopes(cuda_ops, monkeypatch):
    monkeypatch.setattr(grad_on_cuda, "ENOUGH_BLOCKS", 1)
    x, y = np.float32([[0.1]]), np.zeros((20_000, 1), np.float32)
    dx, _ = cuda_ops.cdist_grad(x, y, np.ones((1, len(y))), metric="sqeuclidean", wrt="x")
    np.testing.assert_allclose(dx, [[4000]], rtol=1e-5)


@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((300, 8), (400, 8)), ((3, 1, 4, 3000), (2, 5, 3000))]
)
def test_scratch(request, rng, products, x_shape, y_shape):
    if products:
        request.getfixturevalue("by_products")
    ops = DeviceTraced(in_process("emulated-reversed").backend)
    x, y = rng.integers(0, 9, x_shape, np.uint8), rng.standard_normal(y_shape, np.float32)
    for metric in ({"p": 2}, {"metric": "cosine"}):
        ops.cdist_grad(x, y, ops.cdist(x, y, **metric).astype(np.float64), **metric)
        assert ops.scratch > ops.SLACK


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "shape", [(20_480, 128), (40_960, 3), (20_000, 4096), (64, 64, 16_384), (10**6, 4, 3)]
)
def test_scratch_is_bounded(dtype, shape):
    x, grad = (Operand(s, np.dtype(dtype)) for s in (shape, (*shape[:-1], shape[-2])))
    for metric in METRICS:
        for op, more in (("cdist", {}), ("cdist_grad", {"grad": grad})):
            plan = registry.plan(op, {"x": x, "y": x, **metric, **more})
            assert most(plan, in_process("emulated").backend).nbytes <= 256 << 20
