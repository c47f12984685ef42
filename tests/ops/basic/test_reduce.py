"""`reduce`, against sums in exact arithmetic."""

import math
import re

import numpy as np
import pytest

from tensorwire import InvalidArgumentError
from tensorwire.arguments import WIRE_TYPES
from tensorwire_server.core.backend import Backend
from tests.support.in_process import InProcess

# Both sides of a vector, of a group of rows, of a block of columns and of a segment.
SHAPES = [
    *((3, length, 1) for length in (1, 2, 15, 16, 17, 100, 4096, 4097)),
    *((2, length, 19) for length in (1, 8, 9, 256, 257)),
    (1, 9, 1030),
    (2, 3000, 3),
]


def exact_sums(x, axis):
    return np.apply_along_axis(math.fsum, axis, x.astype(np.float64))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_along_an_axis(ops, rng, dtype):
    for shape in SHAPES:
        x = rng.standard_normal(shape).astype(dtype)
        sums = exact_sums(x, 1)
        for how, expected in [("sum", sums), ("mean", sums / shape[1])]:
            result = ops.reduce(x, how, axis=1)
            assert result.dtype == dtype
            np.testing.assert_array_max_ulp(result, expected.astype(dtype), 1)
        np.testing.assert_array_equal(ops.reduce(x + 9, "min", axis=1), (x + 9).min(1), strict=True)
        np.testing.assert_array_equal(ops.reduce(x - 9, "max", axis=1), (x - 9).max(1), strict=True)


def test_result_types_and_shapes(ops, rng):
    for dtype in map(np.dtype, WIRE_TYPES):
        x = rng.integers(0, 100, (3, 300, 17)).astype(dtype)
        floats = np.float64 if dtype.itemsize >= 4 and dtype != np.float32 else np.float32
        types = {"sum": floats if dtype.kind == "f" else np.int64, "mean": floats}
        for how, axis, keepdims in [
            ("sum", None, False), ("sum", 1, True), ("mean", -1, False), ("mean", None, True),
            ("min", 1, False), ("max", 0, True),
        ]:  # fmt: skip
            expected = getattr(x.astype(np.float64), how)(axis=axis, keepdims=keepdims)
            result = ops.reduce(x, how, axis=axis, keepdims=keepdims)
            np.testing.assert_array_equal(
                result, expected.astype(types.get(how, dtype)), strict=True
            )


@pytest.mark.parametrize(("dtype", "large"), [(np.float32, 2.0**26), (np.float64, 2.0**60)])
@pytest.mark.parametrize("inner", [1, 20])
def test_cancellation_loses_nothing(ops, rng, dtype, large, inner):
    column = np.concatenate([np.full(1500, large), np.ones(1500), np.full(1500, -large)])
    x = rng.permuted(np.tile(column[:, None], inner), axis=0).astype(dtype)
    assert ops.reduce(x, "sum", axis=0).tolist() == [1500] * inner


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_partial_sum_overflows(ops, dtype):
    top = np.finfo(dtype).max
    assert ops.reduce(np.full(4, top), "mean") == top
    x = np.array([[top, top, -top, -top, top], [top, top, 0, 0, 0], [1e-30, 0, 0, 0, 0]], dtype)
    assert ops.reduce(x, "sum", axis=1).tolist() == [top, np.inf, x[2, 0]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_and_infinity_reach_their_own_results(ops, dtype):
    x = np.ones((5, 4200), dtype)
    x[0, 3], x[1, -1], x[2, 70], x[3, :2] = np.nan, np.nan, np.inf, (np.inf, -np.inf)
    for values, axis in [(x, 1), (x.T, 0)]:
        for how in ("sum", "mean", "min", "max"):
            with np.errstate(invalid="ignore"):
                expected = getattr(x.astype(np.float64), how)(axis=1)
            np.testing.assert_array_equal(ops.reduce(values, how, axis=axis), expected)


def test_integer_sums_are_exact_to_the_edge(ops):
    top = 2**63 - 1
    assert ops.reduce(np.array([top, top, -top, -5, 5]), "sum").item() == top
    assert ops.reduce(np.array([-top, -1]), "sum").item() == -top - 1
    assert ops.reduce(np.full(5000, 255, np.uint8), "sum") == 5000 * 255
    for x in (np.array([top, 1]), np.array([-top, -2]), np.full(8192, 2**51), np.uint64([2**63])):
        with pytest.raises(
            InvalidArgumentError, match="a sum of integers must fit int64, got about"
        ):
            ops.reduce(x, "sum")


def test_nothing(ops):
    x = np.ones((0, 3), np.float32)
    assert ops.reduce(x, "sum", axis=0).tolist() == [0, 0, 0]
    assert np.isnan(ops.reduce(x, "mean"))
    assert ops.reduce(x, "max", axis=1).shape == (0,)
    assert ops.reduce(2.5, "min") == 2.5
    message = "reduce: x must have a value along axis 0 to have a min, got shape (0, 3)"
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        ops.reduce(x, "min", axis=0)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_bits_do_not_depend_on_the_threads(rng, backend):
    x = rng.standard_normal((700, 1500)) * 10.0 ** rng.integers(-20, 20, (700, 1500))
    x = np.concatenate([x, -x[::-1]])  # What is left of a sum is its rounding.
    one, many = (InProcess(Backend(backend, threads)) for threads in (1, 7))
    for values in (x, x.astype(np.float32)):
        for axis in (None, 0, 1):
            results = [ops.reduce(values, "sum", axis=axis).tobytes() for ops in (one, many)]
            assert results[0] == results[1]
