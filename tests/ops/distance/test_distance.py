"""cdist on every back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire.errors import InvalidArgumentError
from tests.ops.distance import reference

NORMS = [{"p": p} for p in (0, 0.5, 1, 1.7, 2, 3, np.inf)]
METRICS = [*NORMS, *({"metric": name} for name in ("sqeuclidean", "cosine", "neg_dot"))]
TOLERANCE = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-12}


def each(measures):
    return pytest.mark.parametrize("measure", measures, ids=lambda m: str(*m.values()))


both_floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])
each_broadcast = pytest.mark.parametrize(
    ("x_batch", "y_batch"),
    [
        ((3,), (3,)),
        ((3,), ()),
        ((), (3,)),
        ((2, 1), (3,)),
        ((1, 3), (2, 1)),
        ((2, 3, 2), (2, 1, 1)),
    ],
)
wide_floats_if_slow = pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)]
)


def check(ops, x, y, measure, dtype=None, copies=None):
    """Holds a call to the documented accuracy. With ``copies``, on x and y repeated so often."""
    expected = reference.cdist(x, y, **measure)
    if copies:
        x, y = np.tile(x, (copies[0], 1)), np.tile(y, (copies[1], 1))
        expected = np.tile(expected, copies)
    got = ops.cdist(x, y, **measure)
    assert (got.shape, got.dtype) == (expected.shape, dtype or x.dtype)
    tolerance, scale = TOLERANCE[got.dtype], abs(expected)
    if measure.get("metric") == "cosine":
        scale = 1
        assert not ((got < 0) | (got > 2)).any()
    elif measure.get("metric") == "neg_dot":
        lengths = [reference.cdist(rows, np.zeros((1, rows.shape[-1]))) for rows in (x, y)]
        scale = lengths[0] * lengths[1].swapaxes(-1, -2)
    elif 0 < measure.get("p", 2) < 1:
        tolerance /= measure["p"]
    with np.errstate(all="ignore"):
        rounded = expected.astype(got.dtype)
        finite = np.isfinite(rounded)
        assert_array_equal(got[~finite], rounded[~finite])
        excess = abs(got - expected) - tolerance * scale
    assert (excess[finite] <= 0).all(), excess[finite].max()


@each(METRICS)
@both_floats
def test_random_rows(ops, rng, measure, dtype):
    for rows, columns, features in [(1, 1, 1), (9, 35, 3), (21, 18, 67), (1, 7, 133), (6, 1, 16)]:
        x, y = (rng.standard_normal((n, features), dtype) for n in (rows, columns))
        x[0, 0] = y[0, 0]
        check(ops, x, y, measure)


@each([{"p": 1}, {"p": 2}, {"metric": "cosine"}])
def test_both_sides_of_every_edge(cpu_ops, rng, measure):
    shapes = [
        *((rows, columns, 5) for rows in (3, 4, 5, 7, 8) for columns in (7, 8, 15, 16, 17, 33)),
        *((n, 17, m) for n in (1, 8) for m in (1, 2, 4, 15, 16, 17, 63, 64, 65, 1023, 1025)),
        *[(5, 400, 129), (290, 530, 1), (1, 70_000, 1), (1, 2, 140_000)],
    ]
    for rows, columns, features in shapes:
        x, y = (rng.standard_normal((n, features), np.float32) for n in (rows, columns))
        check(cpu_ops, x, y, measure)


@each([{"p": 1}, {"p": 2}, {"metric": "cosine"}])
@each_broadcast
def test_batch_axes_broadcast(ops, rng, measure, x_batch, y_batch):
    check(ops, rng.normal(size=(*x_batch, 9, 4)), rng.normal(size=(*y_batch, 10, 4)), measure)


@pytest.mark.parametrize("y_batch", [(2, 9000), (1, 9000), (2, 1)])
def test_many_small_batches(cpu_ops, rng, y_batch):
    x, y = rng.normal(size=(2, 9000, 3, 2)), rng.normal(size=(*y_batch, 5, 2))
    check(cpu_ops, x, y, {"p": np.inf})


@each(METRICS)
@wide_floats_if_slow
def test_long_constant_and_spiked_rows(ops, measure, dtype):
    # Each small term is just under half a unit in the last place of the spike's, at one p or other.
    eps = float(np.finfo(dtype).eps)
    x = np.repeat(np.array([[0.1], [0.49 * eps], [(0.49 * eps) ** 0.5], [0.7]], dtype), 4096, 1)
    x[1:3, 0] = 1
    y = np.stack([x[1], x[2], 0 * x[0]])
    check(ops, x, y, measure)
    # Enough copies for a full register tile, and for the product form.
    check(ops, x, y, measure, copies=(2, 6))


@each([{"p": 1.7}, {"p": 2}, {"metric": "sqeuclidean"}])
@both_floats
@pytest.mark.parametrize("features", [2, 17])
def test_far_from_the_origin_and_nearly_equal(ops, rng, measure, dtype, features):
    x = (rng.uniform(-100, 100, (16, features)) + rng.uniform(5e5, 4.2e6, features)).astype(dtype)
    x[:3] *= -1
    y = np.concatenate([x, np.nextafter(x, 0)])
    check(ops, x, y, measure)
    assert not np.diagonal(ops.cdist(x, x, **measure)).any()


@each([*NORMS, {"p": 0.99}, {"p": 8}, {"p": 300}, {"metric": "cosine"}])
@both_floats
def test_huge_and_tiny_rows_stay_in_range(ops, rng, measure, dtype):
    info = np.finfo(dtype)
    scales = [info.tiny * 2**26, info.tiny**0.55, info.tiny**0.5, 1, info.max**0.5, info.max / 256]
    rows = rng.uniform(1, 2, (6, 4, 5)) * rng.choice([-1, 1], (6, 4, 5))
    x = (rows * np.array(scales)[:, None, None]).astype(dtype).reshape(-1, 5)
    check(ops, x[::2], x, measure)
    for row in range(0, 24, 4):
        check(ops, x[row : row + 1], x[row : row + 2], measure)


@each(NORMS)
@both_floats
def test_the_ends_of_the_range(cpu_ops, measure, dtype):
    info = np.finfo(dtype)
    x = np.array(
        [[info.max * 0.99, 0], [0, info.smallest_subnormal * 3], [info.tiny / 8, 0]], dtype
    )
    check(cpu_ops, x, np.concatenate([-x[:1], 0 * x]), measure)


@pytest.mark.parametrize("p", [0.05, 0.3, 1.0001, 2.5, 4, 5, 6, 7, 8, 9, 40, 1e4, 1e9, 1e300])
@wide_floats_if_slow
def test_any_p(ops, rng, p, dtype):
    x = (rng.standard_normal((17, 6)) * 10.0 ** rng.integers(-20, 5, (17, 1))).astype(dtype)
    check(ops, x[:5], x, {"p": p})


@each(METRICS)
@pytest.mark.parametrize("value", [-np.nan, np.inf])
def test_non_finite_values_reach_their_own_pairs_only(ops, rng, measure, value):
    x, y = rng.standard_normal((2, 19, 70), np.float32)
    x[1, 0] = x[2, 69] = y[3, 0] = y[18, 33] = value
    check(ops, x[:8], y, measure)
    check(ops, x[1:2], y[:5], measure)


@each(METRICS)
@wide_floats_if_slow
def test_rows_against_themselves_are_symmetric(ops, rng, measure, dtype):
    x = (rng.standard_normal((2, 37, 19)) + rng.standard_normal(19)).astype(dtype)
    x[0, 5], x[1, 7, 3] = x[0, 30], np.nan
    got = ops.cdist(x, x.copy(), **measure)
    assert_array_equal(got, got.swapaxes(1, 2))
    if measure != {"metric": "neg_dot"}:
        assert not np.diagonal(got[0]).any()
        assert got[0, 5, 30] == 0


@each([{"p": 1}, {"p": 2}, {"metric": "cosine"}, {"metric": "neg_dot"}])
def test_symmetry_holds_across_tiles(cpu_ops, rng, measure):
    """The last tiles have one row, for which another kernel would be faster."""
    x = rng.standard_normal((385, 100))
    got = cpu_ops.cdist(x, x.copy(), **measure)
    assert_array_equal(got, got.T)
    y = x.copy()
    y[-1] = x[0]  # Nearly the same rows must not be taken for the same.
    assert_allclose(cpu_ops.cdist(x, y, **measure)[-1, :-1], got[-1, :-1], atol=1e-11)
    assert_allclose(cpu_ops.cdist(x, y, **measure)[:, -1], got[:, 0], atol=1e-11)


def test_stored_rows_against_themselves_are_symmetric(client, rng):
    x = rng.standard_normal((300, 40), np.float32)
    stored = client.put("symmetric", x)
    for pair in [(stored, stored), (x, stored)]:
        got = client.cdist(*pair, metric="cosine")
        assert_array_equal(got, got.T)
        assert not np.diagonal(got).any()


@both_floats
@pytest.mark.parametrize("features", [2, 67])
def test_small_cosine_distances_are_as_accurate_as_a_search(ops, rng, dtype, features):
    row = rng.standard_normal(features)
    x = (row + rng.standard_normal((20, features)) * np.logspace(-8, -2, 20)[:, None]).astype(dtype)
    for scale in map(dtype, (1, np.finfo(dtype).max / 1e3, np.finfo(dtype).tiny * 1e9)):
        for some in (x * scale, x[:1] * scale):
            expected = reference.cdist(some, x, metric="cosine").astype(float)
            got = ops.cdist(some, x, metric="cosine")
            assert_allclose(got, expected, rtol=np.finfo(dtype).eps, atol=2e-15)


def test_cosine_distances_that_float32_sums_get_wrong(ops):
    x, y = np.float32([[[1, 1], [1, 0]], [[1, 1], [1, 1e-4]]])
    assert_allclose(np.diagonal(ops.cdist(x, y, metric="cosine")), [0, 5e-9], rtol=1e-6)


@both_floats
def test_an_inner_product_may_overflow_on_the_way(ops, dtype):
    huge = 2.0 ** (np.finfo(dtype).maxexp - 1)
    x, y = np.array([[[huge, huge, huge]], [[4, -4, 1]]], dtype)
    for copies in (1, 20):
        got = ops.cdist(x.repeat(copies, 0), np.tile([*y, *-2 * y], (copies, 1)), metric="neg_dot")
        assert_array_equal(got, np.tile([-huge, np.inf], (copies, copies)))


def test_cosine_against_a_zero_vector_is_one(ops):
    rows = np.array([[0, 0], [3, 4], [-3, -4]], np.float32)
    assert_allclose(
        ops.cdist(rows, rows, metric="cosine"), [[1, 1, 1], [1, 0, 2], [1, 2, 0]], atol=1e-6
    )


@each([{"p": 1}, {"p": 2}, {"metric": "neg_dot"}])
@pytest.mark.parametrize(
    ("x_type", "y_type", "result"),
    [
        *(("u1", "u1", "f4"), ("i1", "f2", "f4"), ("?", "i2", "f4"), (">f4", "f4", "f4")),
        *(("i4", "f4", "f8"), ("u8", "u8", "f8"), ("f4", ">f8", "f8")),
    ],
)
def test_types_and_layouts(ops, rng, measure, x_type, y_type, result):
    x, y = rng.integers(0, 256, (2, 18, 10))
    check(ops, x.astype(x_type)[::-2, ::2], y.astype(y_type).T[:, :5], measure, result)


@each(METRICS)
def test_empty_input(ops, measure):
    for x, y in [((0, 3), (4, 3)), ((2, 4, 3), (0, 3)), ((0, 2, 3), (4, 3)), ((2, 0), (3, 0))]:
        check(ops, np.ones(x), np.ones(y), measure)
    assert ops.cdist(np.ones((1 << 40, 0)), np.ones((0, 0)), **measure).shape == (1 << 40, 0)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ((3,), (2, 3), {}, r"x must have at least 2 axes \(rows, features\), got shape \(3,\)"),
        ((2, 3), (), {}, "y must have at least 2 axes"),
        ((2, 3), (2, 4), {}, r"same number of features, got shapes \(2, 3\) and \(2, 4\)"),
        ((2, 1, 3), (3, 1, 3), {}, r"must broadcast, got \(2,\) and \(3,\)"),
        ((1, 1), (1, 1), {"p": -1}, "p must be from 0 to infinity, got -1"),
        ((1, 1), (1, 1), {"p": np.nan}, "p must be from 0 to infinity, got nan"),
        ((1, 1), (1, 1), {"p": 2, "metric": "cosine"}, "p goes only with metric 'minkowski'"),
        ((1, 1), (1, 1), {"metric": "hamming"}, "metric must be one of .* got 'hamming'"),
        ((1, 1), (1, 1), {"compute_mode": 3}, "compute_mode must be None, 0, 1 or 2, got 3"),
    ],
)
def test_refusals(ops, x, y, options, message):
    with pytest.raises(InvalidArgumentError, match=f"^cdist: .*{message}"):
        ops.cdist(np.ones(x), np.ones(y), **options)
