"""Floats times a `Quantized`, against the float64 product with what the codes stand for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire import Quantized
from tests.ops.matrix.test_layers import CODES, FLAGS, given, swapped

TOLERANCE = {np.float32: 1e-6, np.float64: 1e-14}


def values_of(operand, axis):
    if not isinstance(operand, Quantized):
        return operand.astype(float)
    steps = np.atleast_1d(operand.max_abs).astype(float) / np.iinfo(operand.codes.dtype).max
    return operand.codes * np.expand_dims(steps, axis)


def check(ops, x, y, dtype, flags=FLAGS):
    left, right = values_of(x, -1), values_of(y, -2)
    expected, unit = 0.3 * left @ right, 0.3 * np.abs(left) @ np.abs(right)
    for transpose_x, transpose_y in flags:
        result = ops.matmul(
            swapped(x) if transpose_x else x,
            swapped(y) if transpose_y else y,
            transpose_x=transpose_x,
            transpose_y=transpose_y,
            alpha=0.3,
        )
        assert (result.dtype, result.shape) == (dtype, expected.shape)
        assert np.all(np.abs(result - expected) <= TOLERANCE[dtype] * unit)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 1, 1),
        (1, 67, 21),
        (2, 64, 16),
        (3, 3, 35),
        (4, 130, 2),
        (5, 67, 7),
        (32, 9, 40),
        (33, 67, 9),
    ],
)
def test_weights_on_either_side_in_either_layout(ops, rng, codes, dtype, rows, depth, columns):
    x = rng.standard_normal((rows, depth)).astype(dtype)
    for max_abs_shape in [(), (columns,)]:
        weights = given(rng, (depth, columns), codes, max_abs_shape)
        check(ops, x, weights, dtype)
        check(ops, swapped(weights), swapped(x), dtype)


@pytest.mark.parametrize(
    ("stored_as", "dtype"), [("f2", np.float32), ("i1", np.float32), ("i8", np.float64)]
)
@pytest.mark.parametrize("rows", [2, 33])
def test_other_types_are_not_quantised_either(ops, rng, stored_as, dtype, rows):
    x = rng.integers(-99, 99, (rows, 19)).astype(stored_as)
    check(ops, x, given(rng, (19, 11), "int8", (11,)), dtype)


def test_batches_broadcast(ops, rng):
    x, y = rng.standard_normal((2, 1, 5, 9)), rng.standard_normal((3, 9, 6))
    check(ops, x, given(rng, y.shape[1:], "int8", (6,)), np.float64)
    check(ops, x, given(rng, y.shape, "int8", (6,)), np.float64)
    check(ops, x, given(rng, y.shape, "int8", (3, 6)), np.float64)
    check(ops, given(rng, x.shape, "int8", (5,)), y, np.float64)
    check(ops, given(rng, x.shape, "int8", (2, 1, 5)), y[0], np.float64)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(2, 1030, 8200), (1, 40_000, 5), (31, 2100, 1030), (520, 1100, 33)],
)
def test_across_tiles(cpu_ops, rng, rows, depth, columns):
    x = rng.standard_normal((rows, depth), np.float32)
    check(cpu_ops, x, given(rng, (depth, columns), "int8", (columns,)), np.float32, FLAGS[:2])


def test_across_a_gpus_tiles(cuda_ops, rng, monkeypatch):
    monkeypatch.setattr("tensorwire_server.ops.matrix.quantized_on_cuda.GPU_COPIED_TILE", 12)
    x = rng.standard_normal((2, 8200), np.float32)
    check(cuda_ops, x, given(rng, (8200, 7), "int8", (7,)), np.float32, FLAGS[:2])


def test_an_outlier_does_not_drown_the_other_inputs(ops):
    """As in a language model, whose last layer has a few very large inputs."""
    x, weights = np.float32([1000, 1, 2]), Quantized(np.int8([[0], [127], [127]]), 1)
    assert_allclose(ops.matmul(x, weights), [3], rtol=1e-6)
    assert ops.matmul(x, weights, quantize="int8").tolist() == [0]


@pytest.mark.parametrize("transposed", [False, True])
def test_nan_and_infinity_reach_only_their_own_rows(ops, transposed):
    x, codes = np.ones((3, 21), np.float32), np.ones((21, 19), np.int8)
    x[0, -1], x[1, 3] = np.inf, np.nan
    weights = Quantized(swapped(codes) if transposed else codes, 127)
    expected = np.repeat([[np.inf], [np.nan], [21]], 19, axis=1)
    assert_array_equal(ops.matmul(x, weights, transpose_y=transposed), expected)
