"""`cross` and `cross_grad`. No step is fused, so every result has known bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire import InvalidArgumentError
from tensorwire_server.core.backend import Backend
from tests.support.in_process import Traced


def reference(x, y, axis, dtype):
    """By rolling the components. Products are exact, then rounded to ``dtype``."""
    integers = np.dtype(dtype).kind == "i"
    x, y = (a.astype(dtype).astype(object if integers else float) for a in (x, y))
    left, right = (np.roll(x, -s, axis) * np.roll(y, s, axis) for s in (1, -1))
    if integers:
        return (left - right).astype(dtype)
    return left.astype(dtype) - right.astype(dtype)


def check(ops, x, y, grad, axis, dtype):
    assert_array_equal(ops.cross(x, y, axis=axis), reference(x, y, axis, dtype), strict=True)
    dx, dy = ops.cross_grad(x, y, grad, axis=axis)
    assert_array_equal(dx, reference(y, grad, axis, dtype), strict=True)
    assert_array_equal(dy, reference(grad, x, axis, dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_layout(ops, rng, dtype):
    rows = [(n, 1) for n in (1, 2, 511, 512, 513, 1024, 1025)]
    planes = [(1, 2), (200, 7), (19, 63), (3, 64), (5, 65), (1, 1031)]
    for outer, inner in rows + planes:
        check(ops, *rng.standard_normal((3, outer, 3, inner)).astype(dtype), 1, dtype)


@pytest.mark.parametrize("shape", [(100_001, 3, 1), (1, 3, 100_001), (3, 3, 40_001)])
@pytest.mark.parametrize("y_type", [np.float32, np.float16])
def test_many_tiles(cpu_ops, rng, shape, y_type):
    x, y, grad = rng.standard_normal((3, *shape), np.float32)
    check(cpu_ops, x, y.astype(y_type), grad, 1, np.float32)


def test_a_gpu_converts_by_tile(cuda_ops, rng, monkeypatch):
    monkeypatch.setattr("tensorwire_server.ops.streaming.GPU_COPIED_TILE", 300)
    x, y, grad = rng.standard_normal((3, 2, 3, 250), np.float32)
    check(cuda_ops, x, y.astype(np.float16), grad, 1, np.float32)


@pytest.mark.parametrize("axis", [0, 1, 3, -1, -4])
def test_any_axis(ops, rng, axis):
    check(ops, *rng.standard_normal((3, 3, 3, 2, 3)), axis, np.float64)


@pytest.mark.parametrize(("x_shape", "y_shape"), [((3, 3), (3, 3)), ((3, 3, 3), (3, 3))])
def test_the_axis_is_required_where_several_have_length_3(ops, x_shape, y_shape):
    x, y = np.ones(x_shape), np.ones(y_shape)
    with pytest.raises(InvalidArgumentError, match=r"cross: axis is required .* pass axis=-1"):
        ops.cross(x, y)
    with pytest.raises(InvalidArgumentError, match="cross_grad: axis is required"):
        ops.cross_grad(x, y, x)


def summed_to(shape, array):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, n in enumerate(shape) if n == 1), keepdims=True)


def check_broadcast(ops, rng, x_shape, y_shape, axis, /, **options):
    """On small whole numbers, whose sums are exact in any order."""
    shape = np.broadcast_shapes(x_shape, y_shape)
    x, y, grad = (rng.integers(-4, 5, s).astype(np.float32) for s in (x_shape, y_shape, shape))
    a, b = np.broadcast_arrays(x, y)
    assert_array_equal(ops.cross(x, y, **options), np.cross(a, b, axis=axis), strict=True)
    assert_array_equal(
        ops.cross(x.astype("i4"), y.astype("i8"), **options), np.cross(a, b, axis=axis)
    )
    dx, dy = ops.cross_grad(x, y.astype(np.int8), grad, **options)
    assert_array_equal(dx, summed_to(x_shape, np.cross(b, grad, axis=axis)), strict=True)
    assert_array_equal(dy, summed_to(y_shape, np.cross(grad, a, axis=axis)), strict=True)
    assert_array_equal(ops.cross_grad(x, y, grad, wrt="y", **options).dy, dy)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axis"),
    [
        *[((5, 3), (3,), 1), ((3,), (1, 3), 1), ((4, 1, 3), (5, 3), 2), ((3, 5), (2, 3, 1), 1)],
        *[((3, 3), (3,), 1), ((3, 3), (3, 1), 0), ((0, 3), (1, 3), 1), ((3, 1), (2, 3, 0), 1)],
    ],
)
def test_shapes_broadcast(ops, rng, x_shape, y_shape, axis):
    """The default axis is the only one of length 3 in both."""
    check_broadcast(ops, rng, x_shape, y_shape, axis)


def test_the_axis_counts_in_the_broadcast_shape(ops, rng):
    check_broadcast(ops, rng, (2, 3, 3), (3, 3), 2, axis=2)
    check_broadcast(ops, rng, (3, 3, 3), (3, 3), 1, axis=1)


@pytest.mark.parametrize(("x_shape", "y_shape"), [((40, 1, 3), (5000, 3)), ((3, 30_000), (3, 1))])
def test_broadcasting_over_many_tiles(cpu_ops, rng, x_shape, y_shape):
    check_broadcast(Traced(cpu_ops.backend), rng, x_shape, y_shape, x_shape.index(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_products_may_overflow_where_their_difference_does_not(ops, dtype, axis):
    top = 2.0 ** (np.finfo(dtype).maxexp - 1)
    x = np.array([[top, top, 0], [top, top, top], [top, top, 0], [np.inf, 1, 1]] * 20, dtype)
    y = np.array([[4, 5, 0], [top, top, top], [4, 8, 0], [1, 1e-37, 1]] * 20, dtype)
    expected = np.array([[0, 0, top], [0, 0, 0], [0, 0, np.inf], [1, -np.inf, np.inf]] * 20)
    x, y, expected = (np.moveaxis(array, 1, axis) for array in (x, y, expected))
    assert_array_equal(ops.cross(x, y), expected)
    assert_array_equal(ops.cross_grad(y, x, y).dx, expected)


@pytest.mark.parametrize("shape", [(100, 3), (3, 100)])
@pytest.mark.parametrize(
    ("x_type", "y_type"), [(np.int32, np.int32), (np.int64, np.int64), (np.int32, np.int64)]
)
def test_integers_stay_integers(ops, rng, shape, x_type, y_type):
    x, y = (rng.integers(-(2**15), 2**15, shape, t) for t in (x_type, y_type))
    assert_array_equal(ops.cross(x, y), reference(x, y, shape.index(3), y_type), strict=True)
    dx, _ = ops.cross_grad(x, y, x)
    assert_array_equal(dx, reference(y, x, shape.index(3), np.float64), strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("y_rows", [1, 2])
def test_integers_are_exact_or_refused(ops, rng, dtype, y_rows):
    """At the ends of the range, and for nearly parallel vectors, whose products alone overflow."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    cases = [(low, 1, 0, 0), (low, -1, 0, 0), (high, 1, -1, 1), (high, 1, 0, 0), (low, low, 0, 0)]
    cases += [(low, low, low, low), (high, high, high - 1, high), (low, high, high, high)]
    for a, d in rng.integers(high // 4, high - 9, (20, 2)).tolist():
        cases.append((a, d, a + int(rng.integers(-4, 5)), d))
    refused = 0
    for a, b, c, d in cases:
        x, y = np.array([[0, 0, 0], [a, c, 0]], dtype), np.array([[d, b, 0]] * y_rows, dtype)
        if low <= (exact := a * b - c * d) <= high:
            assert ops.cross(x, y).tolist() == [[0, 0, 0], [0, 0, exact]]
        else:
            refused += 1
            with pytest.raises(InvalidArgumentError, match=f"must fit {x.dtype}, got {exact};"):
                ops.cross(x, y)
    assert 5 < refused < len(cases) - 5


@pytest.mark.parametrize(
    ("x_type", "y_type", "dtype"),
    [
        (np.int8, np.int8, np.float32),
        (np.float16, np.bool_, np.float32),
        (">f4", np.int16, np.float32),
        (np.uint32, np.uint32, np.float64),
        (np.int32, np.int16, np.float64),
    ],
)
def test_other_types_give_floats(ops, rng, x_type, y_type, dtype):
    x, y, grad = rng.integers(0, 127, (3, 3, 20))
    check(ops, x.astype(x_type).T, y.astype(y_type).T[::-1], grad.T / 7, 1, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(200, 3), (3, 200)])
def test_a_vector_with_itself_gives_exactly_zero(ops, rng, dtype, shape):
    x = (4.2e6 + rng.standard_normal(shape)).astype(dtype)
    assert not ops.cross(x, x).any()


def test_nan_reaches_only_the_other_two_components(ops):
    x = np.array([[np.nan, 1, 2], [3, 4, 5]])
    assert_array_equal(ops.cross(x, np.ones((2, 3))), [[-1, np.nan, np.nan], [-1, 2, -1]])


def test_finite_differences_and_wrt(ops, rng):
    x, y, grad, step = rng.standard_normal((4, 5, 3))
    of_x, of_y = (ops.cross_grad(x, y, grad, wrt=wrt) for wrt in "xy")
    assert of_x.dy is of_y.dx is None
    base = ops.cross(x, y)  # It is linear in each input, so any step will do.
    assert_allclose(np.vdot(grad, ops.cross(x + step, y) - base), np.vdot(of_x.dx, step))
    assert_allclose(np.vdot(grad, ops.cross(x, y + step) - base), np.vdot(of_y.dy, step))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (2**40, 3, 0)])
def test_empty(ops, shape):
    x = np.empty(shape, np.float32)
    assert [a.shape for a in (ops.cross(x, x), *ops.cross_grad(x, x, x))] == [shape] * 3


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("shape", [(400_000, 3), (3, 400_000)])
def test_scratch(backend, shape):
    ops, x = Traced(Backend(backend, 2)), np.ones(shape, np.uint32)
    ops.cross_grad(x, x, x)
    assert ops.scratch < 4 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"y": np.ones((5, 3))},
            r"the shapes of x and y must broadcast, got \(4, 3\) and \(5, 3\)",
        ),
        (
            {"y": np.ones((4, 1))},
            r"x and y must share an axis of length 3, got shapes \(4, 3\) and",
        ),
        ({"y": np.ones((4, 1)), "axis": 1}, "axis must have length 3, got axis 1 of shapes"),
        ({"x": np.ones(2), "y": np.ones(2)}, r"x and y must share an axis .* shape \(2,\)"),
        ({"axis": 0}, r"axis must have length 3, got axis 0 of shape \(4, 3\)"),
        ({"axis": 2}, r"axis must be an axis of shape \(4, 3\), got 2"),
        ({"axis": -3}, "axis must be an axis .* got -3"),
        ({"grad": np.ones(3)}, r"grad must have shape \(4, 3\), got \(3,\)"),
    ],
)
def test_refusals(ops, arguments, message):
    valid = dict.fromkeys(["x", "y", "grad"], np.ones((4, 3)))
    with pytest.raises(InvalidArgumentError, match=f"cross_grad: {message}"):
        ops.cross_grad(**valid | arguments)
