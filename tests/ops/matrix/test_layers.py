"""`matmul` of codes beside a `Quantized` operand, against integer products and their scaling."""

import itertools
import re

import numpy as np
import pytest

from tensorwire import InvalidArgumentError, Quantized
from tensorwire_server.core.backend import Backend
from tests.ops.quantization import reference as quantiser
from tests.support.in_process import Traced

CODES = ["int16", "int8"]
FLAGS = list(itertools.product([False, True], repeat=2))


def given(rng, shape, codes, max_abs_shape):
    """Any codes at all, the least one too."""
    top = quantiser.TOP[codes]
    max_abs = np.array(rng.uniform(0.5, 2, max_abs_shape), np.float32)
    return Quantized(rng.integers(-top - 1, top + 1, shape).astype(codes), max_abs)


def by_rows(x, codes):
    """Floats, with a max_abs for each row."""
    if isinstance(x, Quantized):
        return x
    rows = x.reshape(-1, x.shape[-1])
    limits = np.array([quantiser.max_abs(row) for row in rows], np.float32)
    encoded = [quantiser.quantize(row, codes, top) for row, top in zip(rows, limits, strict=True)]
    encoded = [row * (top > 0) for row, top in zip(encoded, limits, strict=True)]
    return Quantized(np.reshape(encoded, x.shape), limits.reshape(x.shape[:-1]))


def swapped(operand):
    if isinstance(operand, Quantized):
        return operand._replace(codes=swapped(operand.codes))
    return np.ascontiguousarray(operand.swapaxes(-1, -2))


def check(ops, x, y, codes, flags=FLAGS, alpha=0.3):
    left, right, top = by_rows(x, codes), by_rows(swapped(y), codes), quantiser.TOP[codes]
    sums = left.codes.astype(np.int64) @ right.codes.astype(np.int64).swapaxes(-1, -2)
    x_steps, y_steps = (np.atleast_1d(q.max_abs).astype(np.float64) / top for q in (left, right))
    expected = (sums * ((alpha * x_steps)[..., None] * y_steps[..., None, :])).astype(np.float32)
    for transpose_x, transpose_y in flags:
        result = ops.matmul(
            swapped(x) if transpose_x else x,
            swapped(y) if transpose_y else y,
            transpose_x=transpose_x,
            transpose_y=transpose_y,
            alpha=alpha,
            quantize=codes,
        )
        np.testing.assert_array_equal(result.view(np.int32), expected.view(np.int32), strict=True)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 21), (4, 35), (5, 7), (19, 2)])
def test_either_operand_in_either_layout(ops, rng, codes, rows, columns):
    floats = rng.standard_normal((rows, 67)), rng.standard_normal((67, columns), np.float32)
    for x_shape, y_shape in [((), (columns,)), ((rows,), ())]:
        x, y = given(rng, (rows, 67), codes, x_shape), given(rng, (67, columns), codes, y_shape)
        for pair in [(floats[0], y), (x, floats[1]), (x, y)]:
            check(ops, *pair, codes)


@pytest.mark.parametrize("codes", CODES)
def test_batches_broadcast(ops, rng, codes):
    x, y = rng.standard_normal((2, 1, 5, 9)), rng.standard_normal((3, 9, 6))
    check(ops, x, given(rng, y.shape[1:], codes, (6,)), codes)
    check(ops, x, given(rng, y.shape, codes, (6,)), codes)
    check(ops, x, given(rng, y.shape, codes, (3, 6)), codes)
    check(ops, given(rng, x.shape, codes, (5,)), y, codes)
    check(ops, given(rng, x.shape, codes, (2, 1, 5)), y[0], codes)


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((2, 1030), (1030, 8200)),
        ((1, 40_000), (40_000, 5)),
        ((7, 1027), (1027, 130)),
        ((520, 1100), (1100, 33)),
        ((2, 1, 37, 256), (3, 256, 64)),
    ],
)
def test_across_tiles_and_panels(cpu_ops, rng, codes, x_shape, y_shape):
    x, y = given(rng, x_shape, codes, x_shape[:-1]), given(rng, y_shape, codes, y_shape[-1:])
    check(cpu_ops, x, y, codes, [FLAGS[0], FLAGS[-1]])


@pytest.mark.parametrize("codes", CODES)
@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (32, 32)])
def test_sums_stay_exact_at_the_least_codes(ops, codes, rows, columns):
    """The halves of each sum are far past 2^24 and 2^31, and cancel but for a little."""
    least, half = -quantiser.TOP[codes] - 1, 4200
    column = np.concatenate(
        [np.full(half, least + 128 * (least < -128)), np.full(half, -1 - least)]
    )
    x, y = np.full((rows, 2 * half), least, codes), np.tile(column[:, None], columns).astype(codes)
    x[:, 0] = 1
    check(ops, Quantized(x, np.float32(1)), Quantized(y, np.float32(1)), codes, FLAGS[:2])


@pytest.mark.parametrize("rows", [2, 6])
def test_zero_and_subnormal_scales(ops, rng, rows):
    x, y = rng.standard_normal((rows, 8)), given(rng, (8, 5), "int8", (5,))
    x[0], x[1], y.max_abs[:3] = 0, 1e30, (0, 1e-42, -1e-39)
    check(ops, x, y, "int8")


def test_a_row_does_not_depend_on_its_batch(ops, rng):
    x, y = rng.standard_normal((40, 300)), given(rng, (300, 50), "int8", (50,))
    x[1] *= 1e6
    assert (
        ops.matmul(x, y, quantize="int8")[0].tobytes()
        == ops.matmul(x[0], y, quantize="int8").tobytes()
    )


def test_stored_weights(client, rng):
    x, weight = rng.standard_normal((3, 64)), rng.standard_normal((10, 64))
    sent = client.quantize(weight, dtype="int8", channel_axis=0)
    stored = Quantized(client.put("layer", sent.codes), client.put("scales", sent.max_abs).name)
    result = client.matmul(x, stored, transpose_y=True)
    client.delete("layer")
    client.delete("scales")
    np.testing.assert_array_equal(result, client.matmul(x, sent, transpose_y=True))
    np.testing.assert_allclose(result, x @ weight.T, atol=0.3)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("rows", [1, 9, 33])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_weights_are_not_converted_whole(backend, rows, quantize):
    ops, y = Traced(Backend(backend, 1)), Quantized(np.ones((4096, 8192), np.int8), 127)
    assert np.all(ops.matmul(np.full((rows, 4096), 127), y, quantize=quantize) == 127 * 4096)
    assert ops.scratch < y.codes.nbytes


BYTES = np.ones((3, 4), np.int8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize": "int16"}, "must be the type of the codes beside it, int8, got 'int16'"),
        ({"x": Quantized(np.int16([1, 2, 3]), 1)}, "must have one type, got int16 and int8"),
        ({"y": Quantized(BYTES * 1.0, 1)}, "the codes of y must be int16 or int8, got float"),
        (
            {"y": Quantized(BYTES, [1, 2, 3])},
            "each column of the result: shape () or (4,), got (3,)",
        ),
        ({"y": Quantized(BYTES, None)}, "matmul: the max_abs of y is required"),
        (
            {"x": [[1, 2, 3], [1, np.inf, 2]], "quantize": "int8"},
            "x must be finite in float32 to be quantised",
        ),
    ],
)
def test_refusals(ops, arguments, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        ops.matmul(**{"x": np.ones((2, 3)), "y": Quantized(BYTES, 1)} | arguments)


def test_two_quantized_operands_need_no_quantize(ops, rng):
    x, y = given(rng, (3, 67), "int8", (3,)), given(rng, (67, 5), "int8", (5,))
    assert ops.matmul(x, y).tobytes() == ops.matmul(x, y, quantize="int8").tobytes()


def test_a_row_of_tiny_floats_is_quantised_like_any_other(ops, rng):
    x, y = np.float32([1, 0, -0.5]), given(rng, (3, 5), "int16", (5,))
    plain, tiny = ops.matmul([x, x * 2.0**-115], y, quantize="int16")
    np.testing.assert_allclose(tiny, plain * 2.0**-115, rtol=1e-6)
