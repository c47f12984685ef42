"""`cos_sim` and `cos_sim_grad`, against decimal arithmetic, whose range no float exhausts."""

from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire import InvalidArgumentError
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import registry
from tests.conftest import in_process
from tests.support.device_traced import DeviceTraced
from tests.support.in_process import InProcess, Traced

FLOATS = [np.float32, np.float64]
TOLERANCE = {np.float32: 2e-6, np.float64: 1e-13}


def exact(x, y, grad, min_squared_norm):
    """The similarity, both norms, dx and dy of matrices with a row for each row."""
    x, y, grad = (np.frompyfunc(Decimal, 1, 1)(a.astype(float)) for a in (x, y, grad))
    return formulas(x, y, grad, Decimal(min_squared_norm))


def plain(x, y, grad, min_squared_norm=1e-8):
    """The same in float64, for ordinary magnitudes."""
    return formulas(*(np.asarray(a, float) for a in (x, y, grad)), min_squared_norm)


def formulas(x, y, grad, floor):
    x_norm, y_norm = (np.sqrt(np.maximum((v * v).sum(-1, keepdims=True), floor)) for v in (x, y))
    x_unit, y_unit = x / x_norm, y / y_norm
    cosine = (x_unit * y_unit).sum(-1, keepdims=True)
    dx = grad[..., None] * (y_unit - cosine * x_unit) / x_norm
    dy = grad[..., None] * (x_unit - cosine * y_unit) / y_norm
    return [a.astype(float) for a in (cosine[..., 0], x_norm[..., 0], y_norm[..., 0], dx, dy)]


def check(ops, x, y, grad, dtype, min_squared_norm=1e-8, reference=plain):
    cosine, x_norm, y_norm, dx, dy = reference(x, y, grad, min_squared_norm)
    result = ops.cos_sim(x, y, min_squared_norm=min_squared_norm)
    grads = ops.cos_sim_grad(x, y, grad, min_squared_norm=min_squared_norm)
    assert [a.shape for a in result] == [x.shape[:-1], x.shape[:-1], y.shape[:-1]]
    assert [a.shape for a in grads] == [x.shape, y.shape]
    assert {a.dtype for a in (*result, *grads)} == {np.dtype(dtype)}
    tolerance = TOLERANCE[dtype]
    assert_allclose(result.similarity, cosine, rtol=0, atol=tolerance)
    assert_allclose(result.x_norm, x_norm, rtol=tolerance)
    assert_allclose(result.y_norm, y_norm, rtol=tolerance)
    # No entry of a row's gradient exceeds |grad| / norm, so that is the unit of its error.
    x_unit, y_unit = (
        np.abs(np.asarray(grad, float) / norm)[..., None] for norm in (x_norm, y_norm)
    )
    if y.shape != x.shape:
        dy, y_unit = dy.reshape(-1, x.shape[-1]).sum(0), np.linalg.norm(y_unit.ravel(), 1)
    assert np.all(np.abs(grads.dx - dx) <= tolerance * x_unit)
    assert np.all(np.abs(grads.dy - dy) <= tolerance * y_unit)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shared", [False, True])
def test_every_width(ops, rng, dtype, shared):
    widths = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 64, 65, 129, 384, 513, 1025, 2049, 4096, 4101]
    for width in widths:
        rows = 131 if width < 20 else 9 if width < 600 else 3
        x, y = rng.standard_normal((2, rows, width)).astype(dtype)
        check(ops, x, y[0] if shared else y, rng.standard_normal(rows).astype(dtype), dtype)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [((5,), (5,)), ((5,), (1, 5)), ((1, 5), (5,)), ((2, 3, 5), (2, 3, 5)), ((2, 3, 5), (1, 5))],
)
def test_shapes(ops, rng, x_shape, y_shape):
    x, y, grad = (np.asarray(rng.standard_normal(s)) for s in (x_shape, y_shape, x_shape[:-1]))
    check(ops, x, y, grad, np.float64)


def summed_to(shape, array):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, n in enumerate(shape) if n == 1), keepdims=True)


def check_broadcast(ops, rng, x_shape, y_shape):
    shape = np.broadcast_shapes(x_shape, y_shape)
    x, y, grad = (np.asarray(rng.standard_normal(s)) for s in (x_shape, y_shape, shape[:-1]))
    y = y.astype(np.float32)
    cosine, _, _, dx, dy = plain(*np.broadcast_arrays(x, y), grad)
    rows = (np.broadcast_to(a, a.shape[:-1] + shape[-1:]).astype(float) for a in (x, y))
    norms = [np.linalg.norm(a, axis=-1) for a in rows]
    got = (
        *ops.cos_sim(x, y),
        *ops.cos_sim_grad(x, y, grad),
        ops.cos_sim_grad(x, y, grad, wrt="y")[1],
    )
    expected = cosine, *norms, summed_to(x_shape, dx), *[summed_to(y_shape, dy)] * 2
    for ours, true in zip(got, expected, strict=True):
        assert ours.shape == true.shape
        assert_allclose(ours, true, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        *[((5,), (4, 5)), ((1, 5), (4, 5)), ((2, 3, 5), (3, 5)), ((2, 1, 5), (1, 3, 5))],
        *[((4, 5), (1, 1, 5)), ((4, 5), (4, 1)), ((), (5,)), ((4, 5), ())],
        *[((0, 1, 5), (3, 5)), ((2, 1, 0), (3, 1))],
    ],
)
def test_shapes_broadcast(ops, rng, x_shape, y_shape):
    check_broadcast(ops, rng, x_shape, y_shape)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((30, 1, 7), (5000, 7)), ((3, 1, 40_000), (2, 40_000))]
)
def test_broadcasting_over_many_tiles(cpu_ops, rng, x_shape, y_shape):
    check_broadcast(Traced(cpu_ops.backend), rng, x_shape, y_shape)


@pytest.mark.parametrize("shape", [(70_001, 5), (1500, 200), (3, 300_000)])
@pytest.mark.parametrize("stored_as", [np.float32, np.float16])
def test_many_tiles(cpu_ops, rng, shape, stored_as):
    x, y = rng.standard_normal((2, *shape), np.float32).astype(stored_as)
    for other in (y, y[:1]):
        check(cpu_ops, x, other, x[:, 0].astype(np.float32), np.float32)


def test_a_group_of_gpu_threads_sums_many_rows(cuda_ops, rng, monkeypatch):
    monkeypatch.setattr("tensorwire_server.ops.cosine.on_cuda.SUMMING_BLOCKS", 2)
    for shape in [(1300, 3), (37, 300), (5, 4200)]:
        x = rng.standard_normal(shape, np.float32)
        check(cuda_ops, x, x[0] + 1, x[:, 1], np.float32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_data_that_defeats_a_running_sum(ops, rng, dtype):
    noise = rng.standard_normal((2, 4096))
    spiked = np.full(4096, 1e-4)
    spiked[0] = 1
    x = np.array([np.full(4096, 0.1), spiked, 4.2e6 + noise[0], noise[0]], dtype)
    y = np.array([np.full(4096, 0.3), spiked, 4.2e6 + noise[1], noise[0] + 1e-6 * noise[1]], dtype)
    check(ops, x, y, np.ones(4), dtype)


def test_the_similarity_never_passes_one(ops, rng):
    for dtype in FLOATS:
        x = rng.standard_normal((200, 7)).astype(dtype)
        assert ops.cos_sim(x, 3 * x).similarity.max() == 1
        assert ops.cos_sim(x, -3 * x).similarity.min() == -1


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (np.float32, [-34, -25, -12, 0, 12, 25, 30]),
        (np.float64, [-290, -170, -76, 0, 76, 170, 290]),
    ],
)
@pytest.mark.parametrize("min_squared_norm", [0, 1e-8, 1e20])
@pytest.mark.parametrize("width", [3, 21])
def test_huge_and_tiny_rows(ops, rng, dtype, exponents, min_squared_norm, width):
    scales = 10.0 ** np.array(np.meshgrid(exponents, exponents)).reshape(2, -1, 1)
    x, y = (rng.standard_normal((2, scales.shape[1], width)) * scales).astype(dtype)
    for other in (y, y[0], y[-1]):
        check(ops, x, other, np.ones(len(x)), dtype, min_squared_norm, exact)


@pytest.mark.parametrize("dtype", FLOATS)
def test_huge_and_tiny_grad(ops, rng, dtype):
    """Any grad, with any rows that leave the gradient in range."""
    info = np.finfo(dtype)
    x_size, y_size, size = rng.uniform(info.minexp + 2, info.maxexp - 2, (3, 400))
    size[:20], x_size[:20], y_size[:20] = info.maxexp - 0.001, *rng.uniform(3, 30, (2, 20))
    fits = np.maximum(abs(size - x_size), abs(size - y_size)) < info.maxexp - 3
    fits &= np.minimum(size - x_size, size - y_size) > info.minexp + info.nmant
    x, y = (2.0 ** s[fits, None] * row for s, row in [(x_size, [0.9, 0.5]), (y_size, [0.5, 0.9])])
    check(ops, *(a.astype(dtype) for a in (x, y, 2.0 ** size[fits])), dtype, 0, exact)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_ends_of_the_range(ops, dtype):
    largest = np.finfo(dtype).max
    result = ops.cos_sim(np.full((1, 4), largest), np.array([[largest, 0, 0, 0]], dtype))
    assert_allclose(np.ravel(result), [0.5, np.inf, largest], rtol=TOLERANCE[dtype])
    # The product of the second coordinates underflows, though the cosine does not.
    small, ratio = (1e-8, 1e-29) if dtype == np.float32 else (1e-70, 1e-200)
    x, y = np.array([[small, small * ratio], [0, small]], dtype)
    assert_allclose(ops.cos_sim(x, y, min_squared_norm=0).similarity, ratio, rtol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [1e-30, 1e-6, 1e30])
def test_length_plays_no_part_by_default(ops, dtype, length):
    x = np.array([[length, 0], [0, length], [0, 0]], dtype)
    assert_allclose(ops.cos_sim(x, x[0]).similarity, [1, 0, 0], rtol=TOLERANCE[dtype])
    dx, _ = ops.cos_sim_grad(x, x[0], np.full(3, length))
    assert_allclose(dx, [[0, 0], [1, 0], [0, 0]], atol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", FLOATS)
def test_subnormal_rows(cpu_ops, dtype):
    least = np.finfo(dtype).smallest_subnormal
    x, y = np.array([[3, 4], [5, 0]], dtype) * least
    assert_allclose(cpu_ops.cos_sim(x, y, min_squared_norm=0), [0.6, 5 * least, 5 * least], 1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zero_vectors(ops, dtype):
    x, y = np.array([[[0, 0], [3, 4], [0, 0]], [[3, 4], [0, 0], [0, 0]]], dtype)
    assert_array_equal(ops.cos_sim(x, y, min_squared_norm=0), [[0, 0, 0], [0, 5, 0], [5, 0, 0]])
    assert not np.any(ops.cos_sim_grad(x, y, np.ones(3), min_squared_norm=0))
    check(ops, x, y, np.ones(3), dtype)
    dx, dy = ops.cos_sim_grad(x[2], y[2], 1e30, min_squared_norm=5e-324)
    assert_array_equal([dx, dy], np.zeros((2, 2)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [3, 19])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_value_spoils_only_its_own_row(ops, rng, dtype, width, value):
    x, y = rng.standard_normal((2, 4, width)).astype(dtype)
    y[2] = 0
    clean = ops.cos_sim(x, y, min_squared_norm=0)
    x[1:3, -1] = value
    spoiled = np.array([False, True, True, False])
    result = ops.cos_sim(x, y, min_squared_norm=0)
    assert_allclose(result.similarity, np.where(spoiled, np.nan, clean.similarity), 1e-6)
    assert_allclose(result.x_norm, np.where(spoiled, value, clean.x_norm), 1e-6)
    assert_allclose(result.y_norm, clean.y_norm, 1e-6)
    for gradient in ops.cos_sim_grad(x, y, np.ones(4), min_squared_norm=0):
        assert_array_equal(np.isnan(gradient), np.repeat(spoiled[:, None], width, 1))


@pytest.mark.parametrize(
    ("x_type", "y_type", "dtype"),
    [
        (np.float16, np.float16, np.float32),
        (np.int8, np.bool_, np.float32),
        (np.uint16, ">f4", np.float32),
        (np.float32, np.float64, np.float64),
        (np.int32, np.uint64, np.float64),
    ],
)
def test_types_and_strides(ops, rng, x_type, y_type, dtype):
    x, y = rng.integers(1, 127, (2, 40, 6))
    x, y = x.astype(x_type).T, y.astype(y_type)[::-1].T
    for other in (y, y[0]):
        check(ops, x, other, np.arange(1, 7), dtype)


def test_empty(ops):
    y = np.array([3.0, 4.0])
    result = ops.cos_sim(np.empty((2**40, 0, 2)), y)
    assert (result.similarity.shape, result.x_norm.shape, result.y_norm) == ((2**40, 0),) * 2 + (5,)
    dx, dy = ops.cos_sim_grad(np.empty((0, 2)), y, np.empty(0))
    assert (dx.shape, dy.tolist()) == ((0, 2), [0, 0])
    assert [a.shape for a in ops.cos_sim(np.empty((0, 2)), np.empty((0, 2)))] == [(0,)] * 3
    no_features = np.empty((2, 0))
    assert_allclose(ops.cos_sim(no_features, no_features), np.zeros((3, 2)))
    assert ops.cos_sim_grad(no_features, no_features[0], [1, 1]).dx.shape == (2, 0)


@pytest.mark.parametrize("y_shape", [(3, 4), (1, 4)])
def test_finite_differences(ops, rng, y_shape):
    x, y, grad = (rng.standard_normal(shape) for shape in [(3, 4), y_shape, 3])
    dx, dy = ops.cos_sim_grad(x, y, grad)
    for _ in range(4):
        u, v = (1e-6 * rng.standard_normal(a.shape) for a in (x, y))
        change = ops.cos_sim(x + u, y + v).similarity - ops.cos_sim(x - u, y - v).similarity
        assert_allclose(grad @ change / 2, np.vdot(dx, u) + np.vdot(dy, v), rtol=0, atol=1e-14)


@pytest.mark.parametrize("y_shape", [(3, 4), (4,)])
def test_wrt(ops, rng, y_shape):
    x, y, grad = (rng.standard_normal(shape) for shape in [(3, 4), y_shape, 3])
    both, of_x, of_y = (ops.cos_sim_grad(x, y, grad, wrt=wrt) for wrt in (None, "x", "y"))
    assert of_x.dy is of_y.dx is None
    assert_array_equal(of_x.dx, both.dx)
    assert_array_equal(of_y.dy, both.dy)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_the_same_bits_with_any_thread_count(rng, backend):
    x, grad = rng.standard_normal((40_003, 61)), rng.standard_normal(40_003)
    results = []
    for threads in (1, 2, 7):
        ops = InProcess(Backend(backend, threads))
        arrays = (
            *ops.cos_sim(x, x[0]),
            *ops.cos_sim_grad(x, x[0], grad),
            *ops.cos_sim_grad(x[0], x, grad),
        )
        results.append([array.tobytes() for array in arrays])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("shape", [(600_000, 1), (8000, 128), (20, 100_000)])
def test_scratch(backend, shape):
    ops = Traced(Backend(backend, 2))
    x, grad = np.ones(shape, np.int32), np.ones(shape[0], np.int8)
    for y in (x, x[0]):
        ops.cos_sim(x, y)
        ops.cos_sim_grad(x, y, grad)
        assert ops.scratch < 24 << 20


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("y_shape", [(2, 300, 64), (64,), (300, 64)])
def test_gpu_scratch(dtype, y_shape):
    ops = DeviceTraced(in_process("emulated").backend)
    x, y = np.ones((2, 300, 64), dtype), np.ones(y_shape, dtype)
    ops.cos_sim_grad(x, y, ops.cos_sim(x, y).similarity)


def test_a_gpu_needs_no_scratch_for_rows_that_it_reads_in_place():
    x = Operand((10**6, 384), np.dtype(np.float32))
    assert registry.plan("cos_sim", {"x": x, "y": x}).gpu_scratch == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": 1.0, "y": 1.0}, r"x must have at least 1 axis, got shape \(\)"),
        (
            {"y": np.ones((2, 3))},
            r"the shapes of x and y must broadcast, got \(4, 3\) and \(2, 3\)",
        ),
        ({"y": np.ones(4)}, r"the shapes of x and y must broadcast, got \(4, 3\) and \(4,\)"),
        ({"grad": np.ones((4, 1))}, r"grad must have shape \(4,\), got \(4, 1\)"),
        ({"min_squared_norm": -1.0}, "min_squared_norm must be finite and at least 0, got -1.0"),
        ({"min_squared_norm": np.nan}, "min_squared_norm must .* got nan"),
        ({"min_squared_norm": np.inf}, "min_squared_norm must .* got inf"),
    ],
)
def test_refusals(ops, arguments, message):
    valid = {"x": np.ones((4, 3)), "y": np.ones((4, 3)), "grad": np.ones(4)}
    with pytest.raises(InvalidArgumentError, match=f"cos_sim_grad: {message}"):
        ops.cos_sim_grad(**valid | arguments)
