"""`matmul`. Small integers make float products exact, so any slip of an index shows."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire import InvalidArgumentError
from tensorwire_server.core.backend import Backend
from tests.ops.quantization import reference as quantiser
from tests.support.in_process import InProcess, Traced

CODES = ["int16", "int8"]
FLAGS = list(itertools.product([False, True], repeat=2))


def integers(rng, shape, dtype=np.float32):
    return rng.integers(-4, 5, shape).astype(dtype)


def exact(x, y):
    """NumPy multiplies integers with a plain loop of its own."""
    return x.astype(np.int64) @ y.astype(np.int64)


def stored(matrices, transposed):
    return np.ascontiguousarray(matrices.swapaxes(-1, -2)) if transposed else matrices


def check(ops, x, y, flags=(False, False), dtype=np.float32):
    result = ops.matmul(
        *map(stored, (x, y), flags), transpose_x=flags[0], transpose_y=flags[1], alpha=-0.5
    )
    assert_array_equal(result, np.asarray(-0.5 * exact(x, y), dtype), strict=True)


def check_quantized(ops, x, y, codes, flags=(False, False), alpha=0.3):
    x_max, y_max, top = quantiser.max_abs(x), quantiser.max_abs(y), quantiser.TOP[codes]
    sums = exact(quantiser.quantize(x, codes, x_max), quantiser.quantize(y, codes, y_max))
    expected = sums * (alpha * (float(x_max) / top) * (float(y_max) / top))
    result = ops.matmul(
        *map(stored, (x, y), flags),
        transpose_x=flags[0],
        transpose_y=flags[1],
        alpha=alpha,
        quantize=codes,
    )
    assert_array_equal(result, np.asarray(expected, np.float32), strict=True)
    assert_array_equal(np.signbit(result), np.signbit(expected))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("flags", FLAGS)
def test_small_matrices(ops, rng, dtype, flags):
    sides = [(1, 1, 1), (3, 3, 1), (1, 5, 2), (4, 4, 4), (5, 1, 9), (7, 8, 17), (32, 32, 32)]
    for rows, depth, columns in [*sides, (33, 9, 8), (2, 33, 3), (50, 8, 8)]:
        x, y = integers(rng, (3, rows, depth), dtype), integers(rng, (3, depth, columns), dtype)
        for pair in [(x, y), (x[0], y), (x, y[0])]:
            check(ops, *pair, flags, dtype)


@pytest.mark.parametrize(
    ("x_batch", "y_batch"),
    [((), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((4, 1, 2), (1, 3, 2)), ((1, 1), (2, 1, 3, 1))],
)
def test_batches_broadcast(ops, rng, x_batch, y_batch):
    x, y = integers(rng, (*x_batch, 2, 5)), integers(rng, (*y_batch, 5, 3))
    for flags in FLAGS:
        check(ops, x, y, flags)
        check_quantized(ops, x, y, "int8", flags)


def test_vectors(ops, rng):
    u, v, batch = integers(rng, 4), integers(rng, 4), integers(rng, (2, 4, 4))
    for x, y in [(u, v), (u, batch), (batch, v)]:
        check(ops, x, y)
    # A transposed vector keeps the axis that it was given.
    assert_array_equal(ops.matmul(u, v, transpose_x=True, transpose_y=True), np.outer(u, v))
    assert_array_equal(ops.matmul(u, v[:1], transpose_x=True), u * v[0], strict=True)
    assert_array_equal(ops.matmul(u[:1], v, transpose_y=True), u[0] * v, strict=True)


def test_flattening_comes_before_the_flags(ops, rng):
    x, y = integers(rng, (2, 3, 4, 5)), integers(rng, (5, 4, 7))
    expected = exact(x.reshape(6, 20), y.reshape(20, 7))
    assert_array_equal(ops.matmul(x, y, flatten_x=2, flatten_y=2), expected)
    swapped = ops.matmul(y, x, flatten_x=2, flatten_y=2, transpose_x=True, transpose_y=True)
    assert_array_equal(swapped, expected.T)
    assert_array_equal(ops.matmul(x, y[:, 0], flatten_x=3), exact(x.reshape(24, 5), y[:, 0]))
    assert_array_equal(ops.matmul(x, y[:, 0], flatten_x=1, flatten_y=1), exact(x, y[:, 0]))


@pytest.mark.parametrize(
    ("x_type", "y_type", "dtype"),
    [
        (np.int8, np.int8, np.float32),
        (np.float16, np.bool_, np.float32),
        (">f4", np.uint8, np.float32),
        (np.float32, np.float64, np.float64),
        (np.int64, np.int32, np.float64),
    ],
)
def test_types(ops, rng, x_type, y_type, dtype):
    x, y = rng.integers(0, 127, (2, 40, 40))
    check(ops, x.astype(x_type)[::-1], y.astype(y_type).T, dtype=dtype)


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((37, 41), (41, 43)),
        ((3, 3000), (3000, 2)),
        ((900, 3, 3), (900, 3, 3)),
        ((2500, 3), (3, 3)),
        ((5, 1, 17, 40), (3, 40, 19)),
    ],
)
@pytest.mark.parametrize("flags", [FLAGS[0], FLAGS[-1]])
def test_every_way_of_tiling(ops, rng, monkeypatch, x_shape, y_shape, flags):
    limits = dict.fromkeys(["TILE_BYTES", "GPU_TILE_BYTES", "IN_PLACE_BYTES"], 20_000)
    limits |= {"MIN_COST": 1, "MAX_COST": 80_000}
    for name, value in limits.items():
        monkeypatch.setattr(f"tensorwire_server.ops.matrix.product.{name}", value)
    x, y = integers(rng, x_shape), integers(rng, y_shape)
    check(ops, x, y, flags)
    check(ops, x.astype(np.int8), y, flags)
    check_quantized(ops, x, y, "int16", flags)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_accuracy_on_real_numbers(ops, rng, dtype, tolerance):
    x, y = (rng.standard_normal(shape).astype(dtype) for shape in [(200, 300), (300, 210)])
    expected = np.einsum("ik,kj->ij", x.astype(float), y.astype(float))
    assert_allclose(ops.matmul(x, y), expected, rtol=0, atol=300 * tolerance)


@pytest.mark.parametrize("side", [3, 40])
def test_nan_reaches_only_its_row_and_column(ops, side):
    x, y = np.zeros((2, 2, side, side), np.float32)
    x[0, 1, 2] = y[1, 0, 1] = np.nan
    expected = np.zeros_like(x)
    expected[0, 1, :] = expected[1, :, 1] = np.nan
    assert_array_equal(ops.matmul(x, y), expected)


@pytest.mark.parametrize("codes", [None, *CODES])
def test_empty(ops, codes):
    no_depth = ops.matmul(
        np.empty((2, 0), np.float32), np.empty((0, 3), np.float32), quantize=codes
    )
    assert_array_equal(no_depth, np.zeros((2, 3), np.float32), strict=True)
    result = ops.matmul(np.empty((2**40, 0, 3)), np.ones((3, 2)), quantize=codes)
    assert result.shape == (2**40, 0, 2)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize("flags", FLAGS)
def test_quantized(ops, rng, codes, flags):
    x, y = rng.standard_normal((2, 1, 5, 37)), rng.standard_normal((3, 37, 6), np.float32)
    check_quantized(ops, x, y, codes, flags)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [((33, 513), (513, 47)), ((41, 1101), (1101, 270)), ((2, 1, 66, 97), (3, 97, 88))],
)
def test_quantized_panels(cpu_ops, rng, codes, x_shape, y_shape):
    x, y = rng.uniform(-1, 1, x_shape), rng.uniform(-1, 1, y_shape)
    for flags in (FLAGS[0], FLAGS[-1]):
        check_quantized(cpu_ops, x, y, codes, flags)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize("side", [2, 32])
def test_quantized_sums_stay_exact_at_the_largest_codes(ops, codes, side):
    """Both halves of the depth are far past 2^24 and 2^31, and cancel but for one small product."""
    x = np.ones((side, 2201), np.float32)
    y = np.concatenate([np.ones((1100, side)), -np.ones((1100, side)), np.full((1, side), 0.01)])
    x[:, -1] = 0.01
    check_quantized(ops, x, y, codes)


def test_quantized_sums_past_what_float64_holds():
    """Partial sums pass 2^53, where float64 has no odd numbers, before they cancel."""
    half = 2**23 + 2**12
    x = np.ones(2 * half + 1, np.float32)
    x[0] = 1 / 32767  # Its code is 1.
    y = np.concatenate([x[: half + 1], -x[half + 1 :]])
    result = InProcess(Backend("numba", 1)).matmul(x, y, quantize="int16")
    assert result == np.float32(32767.0**-2)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize("depth", [1, 2, 40])
def test_a_quantized_sum_of_zero_has_no_sign_of_its_own(ops, codes, depth):
    x, y = np.repeat([[0.0], [1.0]], depth, axis=1), np.full((depth, 40), -1.0)
    for alpha in (1, -1):
        check_quantized(ops, x, y, codes, alpha=alpha)


@pytest.mark.parametrize("scale", [0, 1e-21, 1e-40])
def test_quantized_results_near_zero(ops, rng, scale):
    x, y = scale * rng.standard_normal((2, 4, 4))
    check_quantized(ops, x, y, "int16")


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("codes", [None, "int8"])
@pytest.mark.parametrize(("rows", "depth"), [(1500, 40), (2, 2_000_000)])
def test_scratch(backend, codes, rows, depth):
    ops, x = Traced(Backend(backend, 2)), np.ones((rows, depth), np.int32)
    ops.matmul(x, x, transpose_y=True, quantize=codes)
    assert ops.scratch < 48 << 20


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_floats_are_multiplied_in_place(backend):
    ops, x = Traced(Backend(backend, 2)), np.ones((100, 40_000), np.float32)
    assert np.all(ops.matmul(x, x, transpose_y=True) == 40_000)
    assert ops.scratch < 1 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": 1.0}, r"x must have at least 1 axis, got shape \(\)"),
        ({"transpose_y": True}, "x must have as many columns as y has rows, got 2 × 3 and 4 × 3"),
        ({"y": np.ones((4, 3, 4))}, r"the batch axes .* must broadcast, got \(5,\) and \(4,\)"),
        ({"flatten_x": 3}, r"flatten_x must be 0, 1, or less than the rank .*\(5, 2, 3\), got 3"),
        ({"flatten_y": -1}, "flatten_y must be .* got -1"),
        ({"quantize": "uint8"}, "quantize must be int16 or int8, got 'uint8'"),
        (
            {"x": np.empty((0, 2**34)), "y": np.empty((2**34, 0)), "quantize": "int16"},
            "x must have at most 8590458904 columns to be quantised to int16, got 17179869184",
        ),
        ({"x": [1, np.nan, 2], "quantize": "int8"}, "x must be finite in float32 .* of nan"),
        ({"y": [1, -1e39, 2], "quantize": "int16"}, "y must be finite in float32 .* of inf"),
    ],
)
def test_refusals(ops, arguments, message):
    with pytest.raises(InvalidArgumentError, match=f"matmul: {message}"):
        ops.matmul(**{"x": np.ones((5, 2, 3)), "y": np.ones((3, 4))} | arguments)
