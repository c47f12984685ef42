"""`max_abs`, `quantize` and `dequantize`, bit for bit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorwire import InvalidArgumentError
from tensorwire_server.core.backend import Backend
from tests.ops.quantization import reference
from tests.support.in_process import Traced, call_engine

CODES = ["int16", "int8"]
POSITIVE = [0, 1e-45, 3e-41, 1.1e-38, 1.2e-38, 1e-36, 9e-35, 4e-34, 0.5, 3, 127, 32767, 3e38]
SPECIAL = np.array([*POSITIVE, np.inf, np.nan], np.float32)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def assert_same_bits(actual, expected):
    """Any NaN equals any other."""
    assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    assert_array_equal(np.signbit(actual)[numbers], np.signbit(expected)[numbers])


def check(ops, x, dtype, axis=None):
    limits = reference.max_abs(x, axis)
    assert_same_bits(ops.max_abs(x, channel_axis=axis), limits)
    codes, found = ops.quantize(x, dtype=dtype, channel_axis=axis, strict=False)
    assert_same_bits(found, limits)
    assert_same_bits(codes, reference.quantize(x, dtype, limits, axis))
    values = ops.dequantize(codes, limits, channel_axis=axis)
    assert_same_bits(values, reference.dequantize(codes, limits, axis))


@pytest.mark.parametrize("dtype", CODES)
def test_every_length(ops, rng, dtype):
    for size in [1, 3, 4, 7, 8, 9, 15, 16, 17, 33, 127, 4095, 4096, 4097, 9000]:
        x = rng.standard_normal(size, np.float32)
        x[-1] = -9
        check(ops, x, dtype)
    check(ops, np.float32(-2.5), dtype)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(
    "shape", [(5,), (301, 3), (3, 4200), (9, 8), (2, 7, 15), (3, 2, 16), (130, 5, 2), (2, 1, 17)]
)
def test_every_channel_axis(ops, rng, dtype, shape):
    x = (rng.standard_normal(shape) * np.exp(rng.standard_normal(shape))).astype(np.float32)
    for axis in {0, len(shape) // 2, -1}:
        check(ops, x, dtype, axis)


@pytest.mark.parametrize("stored_as", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(2, 300_001), (3001, 7, 15)])
def test_many_tiles(cpu_ops, rng, stored_as, shape):
    x = rng.standard_normal(shape).astype(stored_as)
    for axis in (None, 0, 1):
        check(cpu_ops, x, "int16", axis)


def test_a_gpu_converts_by_tile(cuda_ops, rng, monkeypatch):
    monkeypatch.setattr("tensorwire_server.ops.streaming.GPU_COPIED_TILE", 101)
    for axis in (None, 0, 1):
        check(cuda_ops, rng.standard_normal((3, 150)), "int8", axis)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("axis", [0, 1])
def test_every_special_value_with_every_special_limit(ops, dtype, axis):
    x = np.stack([SPECIAL] * len(SPECIAL), axis)
    codes, limits = ops.quantize(x, dtype=dtype, max_abs=SPECIAL, channel_axis=axis, strict=False)
    assert_same_bits(codes, reference.quantize(x, dtype, SPECIAL, axis))
    assert_same_bits(limits, SPECIAL)

    ends = np.iinfo(dtype)
    codes = np.array([ends.min, -ends.max, -3, -1, 0, 1, 77, ends.max], dtype)
    codes = np.stack([codes] * len(SPECIAL), axis)
    for given in (SPECIAL, SPECIAL.astype(np.float64) * (1 + 1e-9)):
        values = ops.dequantize(codes, given, channel_axis=axis)
        assert_same_bits(values, reference.dequantize(codes, given, axis))


@pytest.mark.parametrize("dtype", CODES)
def test_random_bits(ops, rng, dtype):
    """Every exponent, signalling NaN included, in channels whose maxima differ as widely."""
    bits = rng.integers(0, 2**32, (255, 20), np.uint32)
    check(ops, bits.view(np.float32), dtype, 1)
    exponents = np.arange(255, dtype=np.uint32)[:, None] << 23
    check(ops, (bits & 0x807FFFFF | exponents).view(np.float32), dtype, 0)


@pytest.mark.parametrize("dtype", CODES)
def test_halves_round_to_even(ops, dtype):
    x = [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 125.5, 126.5]
    codes, _ = ops.quantize(x, dtype=dtype, max_abs=np.iinfo(dtype).max)
    assert codes.tolist() == [-2, -2, 0, 0, 2, 2, 126, 126]


@pytest.mark.parametrize("stored_as", [np.float16, np.float64])
def test_a_converted_nan_keeps_its_sign(ops, stored_as):
    x = np.copysign([np.nan, np.nan, 2.0**-24, 0, 1], [1, -1, -1, -1, -1]).astype(stored_as)
    assert ops.quantize(x, dtype="int8", strict=False).codes.tolist() == [127, -127, 0, 0, -127]
    check(ops, x, "int16", 0)


def test_float64_is_rounded_first(ops):
    x = np.array([1e300, -1e-300, 2.0**-150, 1.5 * 2.0**-149, -1e-40, 2.0**-126 * (1 - 1e-9)])
    expected = np.array([np.inf, 0, 0, 2.0**-148, 1e-40, 2.0**-126], np.float32)
    assert_same_bits(ops.max_abs(x, channel_axis=0), expected)
    check(ops, x, "int16", 0)


@pytest.mark.parametrize("stored_as", [np.bool_, np.int8, np.uint64, np.int32, np.float16, ">f4"])
def test_types_and_strides(ops, rng, stored_as):
    x = rng.integers(0, 60_000, (9, 20)).astype(stored_as)
    check(ops, x.T[::2], "int16", 1)


def test_a_round_trip_is_within_half_a_step(ops, rng):
    x = rng.standard_normal((8, 100), np.float32)
    codes, limits = ops.quantize(x, dtype=np.int8, channel_axis=0)
    error = np.abs(ops.dequantize(codes, limits, channel_axis=0) - x)
    assert np.all(error <= limits[:, None] / 127 * 0.5001)


def test_the_returned_limit_is_a_copy(cpu_ops):
    given = np.ones(2, np.float32)
    assert not np.shares_memory(cpu_ops.quantize(given, max_abs=given, channel_axis=0)[1], given)


@pytest.mark.parametrize(
    ("shape", "axis"), [((0,), None), ((0, 3), 0), ((0, 3), 1), ((0, 2**40), 0)]
)
def test_empty(ops, shape, axis):
    codes, limits = ops.quantize(np.empty(shape, np.float32), channel_axis=axis)
    assert (codes.shape, codes.dtype) == (shape, np.int16)
    assert_same_bits(limits, np.zeros(() if axis is None else shape[axis], np.float32))
    assert ops.dequantize(codes, limits, channel_axis=axis).shape == shape


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize(("stored_as", "axis"), [(np.float64, None), (np.float32, 0)])
def test_scratch(backend, stored_as, axis):
    ops = Traced(Backend(backend, 2))
    codes, limits = ops.quantize(np.ones(2_000_000, stored_as), channel_axis=axis)
    assert ops.scratch < 4 << 20
    ops.dequantize(codes, limits.astype(stored_as), channel_axis=axis)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("max_abs", {"channel_axis": 2}, r"channel_axis must be an axis of shape \(4, 3\), got 2"),
        ("quantize", {"dtype": "int32"}, "dtype must be int16 or int8, got 'int32'"),
        ("quantize", {"dtype": "short"}, "dtype must be int16 or int8, got 'short'"),
        ("quantize", {"max_abs": [1, 2]}, r"max_abs must have shape \(\), got \(2,\)"),
        (
            "quantize",
            {"max_abs": 1, "channel_axis": 1},
            r"max_abs must have shape \(3,\), got \(\)",
        ),
        ("dequantize", {"max_abs": 1}, "codes must be int16 or int8, got float64"),
    ],
)
def test_refusals(ops, op, arguments, message):
    with pytest.raises(InvalidArgumentError, match=f"{op}: {message}"):
        getattr(ops, op)(np.ones((4, 3)), **arguments)


def test_refuses_a_code_type_from_another_client():
    with pytest.raises(InvalidArgumentError, match="dtype must be int16 or int8, got 'int32'"):
        call_engine(Backend("numpy", 1), "quantize", {"x": np.ones(1), "dtype": "int32"})


def test_the_largest_value_is_found_anywhere_in_a_long_row(cpu_ops):
    """Long rows are read in parts, with whole vectors and a partial one left over."""
    length = 4096 + 29
    places = [*range(0, length, 512), *range(1015, 1035), *range(length - 40, length)]
    x = np.ones((len(places), length), np.float32)
    x[np.arange(len(places)), places] = -7
    assert cpu_ops.max_abs(x, channel_axis=0).tolist() == [7] * len(places)


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_strict_differs_only_in_a_max_abs_of_zero(ops, rng, dtype):
    x = rng.standard_normal((4, 40)).astype(np.float32)
    x[1], x[2] = 0, 1e-40
    loose, strict = (ops.quantize(x, dtype=dtype, channel_axis=0, strict=s) for s in (False, True))
    assert strict.max_abs.tobytes() == loose.max_abs.tobytes()
    np.testing.assert_array_equal(strict.codes[[0, 3]], loose.codes[[0, 3]])
    assert not strict.codes[1:3].any()
    assert not ops.quantize(x, dtype=dtype, max_abs=0).codes.any()


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e39])
def test_refuses_what_is_not_finite(ops, bad):
    x = np.array([[1.0, 2], [3, bad]])
    for options in ({}, {"channel_axis": 1}, {"max_abs": 5}):
        with pytest.raises(InvalidArgumentError, match="quantize: x must be finite in float32"):
            ops.quantize(x, **options)
    with pytest.raises(InvalidArgumentError, match="max_abs must be finite in float32"):
        ops.quantize(x[0], max_abs=bad)


@pytest.mark.parametrize("dtype", CODES)
def test_tiny_values_get_the_codes_of_larger_ones(ops, rng, dtype):
    """The top code divided by their max_abs would overflow."""
    x = np.float32([1, 0, -0.75, *rng.integers(-256, 256, 20) / 256])
    scaled = x * np.float32([[1], [2.0**-111], [2.0**-114], [2.0**-126], [0]])
    codes, limits = ops.quantize(scaled, dtype=dtype, channel_axis=0)
    assert_array_equal(codes, [*[reference.quantize(x, dtype, 1)] * 4, 0 * x])
    assert_array_equal(limits, scaled[:, 0])
