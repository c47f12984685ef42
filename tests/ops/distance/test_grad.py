"""cdist_grad on every back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire.errors import InvalidArgumentError
from tests.ops.distance import reference
from tests.ops.distance.test_distance import (
    METRICS,
    NORMS,
    TOLERANCE,
    both_floats,
    each,
    each_broadcast,
)

SOME = [{"p": 1}, {"p": 2}, {"metric": "cosine"}]


def operands(rng, x_shape, y_shape, dtype=np.float32):
    pairs = (*np.broadcast_shapes(x_shape[:-2], y_shape[:-2]), x_shape[-2], y_shape[-2])
    return [rng.standard_normal(shape, dtype) for shape in (x_shape, y_shape, pairs)]


def check(ops, x, y, grad, measure, wrts=(None,)):
    expected = reference.cdist_grad(x, y, grad, **measure)
    for wrt in wrts:
        for name, got, wanted in zip(
            "xy", ops.cdist_grad(x, y, grad, wrt=wrt, **measure), expected, strict=True
        ):
            if wrt not in (None, name):
                assert got is None
                continue
            assert got.shape == wanted.shape
            tolerance = TOLERANCE[got.dtype] * abs(wanted[np.isfinite(wanted)]).max(initial=0)
            assert_allclose(got, wanted.astype(float), rtol=0, atol=float(tolerance), err_msg=name)


@each(METRICS)
@both_floats
def test_random_rows(ops, rng, measure, dtype):
    for rows, columns, features in [(1, 1, 2), (9, 19, 3), (14, 6, 37)]:
        data = operands(rng, (rows, features), (columns, features), dtype)
        check(ops, *data, measure, (None, "x", "y"))


@each(METRICS)
def test_agrees_with_finite_differences(ops, rng, measure):
    x, y, grad = operands(rng, (2, 3, 4), (5, 4), np.float64)
    dx, dy = ops.cdist_grad(x, y, grad, **measure)
    for _ in range(3):
        u, v, step = rng.normal(size=x.shape), rng.normal(size=y.shape), 1e-7
        ahead, behind = (ops.cdist(x + h * u, y + h * v, **measure) for h in (step, -step))
        slope = (grad * (ahead - behind)).sum() / (2 * step)
        assert (dx * u).sum() + (dy * v).sum() == pytest.approx(slope, rel=1e-5, abs=1e-6)


@each(SOME)
@each_broadcast
def test_broadcast_axes_are_summed(ops, rng, measure, x_batch, y_batch):
    check(ops, *operands(rng, (*x_batch, 5, 4), (*y_batch, 6, 4)), measure, (None, "y"))


@each(SOME)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        *(((rows, m), (3, m)) for rows, m in [(3, 7), (4, 8), (5, 9), (128, 16), (129, 17)]),
        *(((2, 2), (256, 2)), ((2, 2), (257, 2)), ((520, 2), (530, 2))),
        pytest.param((9000, 2, 2), (2, 9000, 9, 2), marks=pytest.mark.slow),
        pytest.param((2, 1, 400, 2), (2, 350, 2), marks=pytest.mark.slow),
    ],
)
def test_both_sides_of_every_edge(cpu_ops, rng, measure, x_shape, y_shape):
    check(cpu_ops, *operands(rng, x_shape, y_shape), measure, (None, "y"))


@pytest.mark.slow
def test_a_long_sum_of_equal_terms_does_not_drift(cpu_ops):
    count = 9_000_000
    x, y = np.ones((1, 1), np.float32), np.zeros((count, 1), np.int8)
    dx = cpu_ops.cdist_grad(x, y, np.full((1, count), 0.1, np.float32), p=1, wrt="x").dx
    assert dx[0, 0] == pytest.approx(count * 0.1, rel=2e-5)


@each(METRICS)
@both_floats
def test_ties_equal_rows_and_zero_vectors(ops, rng, measure, dtype):
    x, y = rng.integers(-2, 3, (2, 9, 5)).astype(dtype)
    y[0], x[1], y[2] = x[0], 0, 0
    check(ops, x, y, rng.standard_normal((9, 9), dtype), measure)


@each(NORMS)
def test_a_pair_at_distance_zero_adds_nothing_whatever_its_weight(ops, rng, measure):
    x, _, grad = operands(rng, (6, 3), (6, 3))
    np.fill_diagonal(grad, [np.inf, np.nan])
    check(ops, x, x, grad, measure)


@each([*NORMS, {"metric": "cosine"}])
@pytest.mark.parametrize(("scale", "weight"), [(1e-30, 1), (1e30, 1), (1e-25, 1e25), (1e25, 1e-25)])
def test_huge_and_tiny_rows(ops, rng, measure, scale, weight):
    x, y, grad = operands(rng, (5, 4), (6, 4))
    # A cosine's gradient is inversely proportional to the scale, and must be representable.
    weight = 1 if "metric" in measure else weight
    check(ops, x * np.float32(scale), y * np.float32(scale), grad * np.float32(weight), measure)


def check_every_entry(ops, x, y, grad, measure):
    """Each entry to within its own size, where `check` goes by the largest."""
    got, info = ops.cdist_grad(x, y, grad, **measure), np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        expected = [wide.astype(x.dtype) for wide in reference.cdist_grad(x, y, grad, **measure)]
    for pair in zip(got, expected, strict=True):
        assert_allclose(*pair, rtol=20 * TOLERANCE[x.dtype], atol=info.tiny)


@pytest.mark.parametrize(
    ("dtype", "row", "p", "weight", "expected"),
    [
        (np.float32, [1000, 1e-36], 0.5, 1, [1, 10**19.5]),
        (np.float32, [1e10, 1e-36], 1.5, 1, [1, 1e-23]),
        (np.float32, [1, 1e-10], 6, 1e30, [1e30, 1e-20]),
        (np.float32, [3e38, 3e38], 2, 1, [0.5**0.5] * 2),
        (np.float32, [1, 1], 1 / 130, 2.0**-100, [2.0**29] * 2),
        (np.float64, [1e100, 1e-300], 0.5, 1, [1, 1e200]),
        (np.float64, [1e100, 1e-300], 1.5, 1, [1, 1e-200]),
        (np.float64, [1, 1e-100], 6, 1e300, [1e300, 1e-200]),
        (np.float64, [1.7e308, 1.7e308], 2, 1, [0.5**0.5] * 2),
    ],
)
def test_slopes_whose_steps_leave_the_range(ops, dtype, row, p, weight, expected):
    x = np.array([row], dtype)
    dx, dy = ops.cdist_grad(x, 0 * x, np.array([[weight]], dtype), p=p)
    assert_allclose([dx[0], -dy[0]], [expected] * 2, rtol=TOLERANCE[x.dtype])


@each(METRICS[1:])
@both_floats
def test_any_magnitudes(ops, rng, measure, dtype):
    """A pair to each matrix, so that no sum hides a term."""
    info = np.finfo(dtype)

    def draw(*shape):
        exponents = rng.uniform(info.minexp, info.maxexp - 0.01, shape)
        return (rng.choice([-1, 1], shape) * 2.0**exponents).astype(dtype)

    x, y, grad = draw(60, 1, 3), draw(60, 1, 3), draw(60, 1, 1)
    y[:20] = 0
    x[20:24, 0, 0], y[20:24, 0, 0] = info.max, -info.max
    if measure == {"metric": "cosine"}:  # Its error is a share of grad over the row's length.
        x, y = ((draw(60, 1, 1) / 2 * rng.uniform(-2, 2, x.shape)).astype(dtype) for _ in "xy")
        if getattr(getattr(ops, "backend", None), "name", None) == "cuda":
            for rows in (x, y):  # A GPU may take subnormal numbers for zero.
                rows[abs(rows) < info.tiny] = info.tiny
    if measure == {"p": np.inf}:  # Differences that round to one number are tied.
        y[...] = 0
    check_every_entry(ops, x, y, grad, measure)


@each([{"p": 1}, {"p": 2}, {"metric": "sqeuclidean"}, {"metric": "neg_dot"}])
@both_floats
def test_a_sum_may_overflow_on_the_way(ops, measure, dtype):
    x, y = np.array([[[0.5]], [[0.5]]], dtype), np.full((5, 1), 0.25, dtype)
    grad = np.finfo(dtype).max * np.array([[[1, 1, 1, -1, -1]], [[-1, -1, 0, 1, 1]]], dtype)
    check_every_entry(ops, x, y, grad * dtype(0.75), measure)


@each([{"p": 1.7}, {"p": 2}, {"metric": "sqeuclidean"}])
def test_far_from_the_origin(ops, rng, measure):
    x, y, grad = operands(rng, (12, 20), (13, 20))
    check(ops, x + np.float32(4.2e6), y + np.float32(4.2e6), grad, measure)


@each(METRICS[1:])
def test_nan_reaches_the_gradients_that_depend_on_it(ops, rng, measure):
    x, y, grad = operands(rng, (5, 4), (6, 4))
    x[1, 2] = np.nan
    dx, dy = ops.cdist_grad(x, y, grad, **measure)
    by_coordinate = measure in ({"p": 1}, {"metric": "sqeuclidean"}, {"metric": "neg_dot"})
    columns = np.arange(4) == 2 if by_coordinate else np.ones(4, bool)
    in_dx = (np.arange(5) == 1)[:, None] & columns & (measure != {"metric": "neg_dot"})
    assert_array_equal(np.isnan(dx), in_dx)
    assert_array_equal(np.isnan(dy), np.broadcast_to(columns, dy.shape))


def test_types_follow_x_and_y_alone(ops, rng):
    x, y = rng.integers(0, 256, (2, 5, 6))
    grad = rng.normal(size=(5, 5)).T
    check(ops, x.astype("u1"), y.astype(">f2"), grad, {"p": 2})
    assert ops.cdist_grad(x.astype("u1"), y.astype("f2"), grad).dx.dtype == np.float32
    assert ops.cdist_grad(x, y.astype("f2"), grad.astype("f2")).dy.dtype == np.float64


@each(SOME)
def test_empty_input(ops, rng, measure):
    for x, y in [((0, 3), (4, 3)), ((2, 4, 3), (0, 3)), ((0, 2, 3), (4, 3)), ((2, 0), (3, 0))]:
        check(ops, *operands(rng, x, y), measure)


def test_refusals(ops):
    x, y = np.ones((2, 3)), np.ones((4, 3))
    with pytest.raises(InvalidArgumentError, match=r"grad must have shape \(2, 4\), got \(4, 2\)"):
        ops.cdist_grad(x, y, np.ones((4, 2)))
    with pytest.raises(InvalidArgumentError, match="wrt must be one of x, y, got 'z'"):
        ops.cdist_grad(x, y, np.ones((2, 4)), wrt="z")
