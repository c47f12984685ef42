"""A `Quantized` keeps its axis, and no op applies its scales along another."""

import copy
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorwire import InvalidArgumentError, Quantized

# Its rows and its columns differ widely in size.
SQUARE = np.float32([[1, -2, 3], [40, 50, -60], [0.7, 800, 9]])


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_it_is_still_a_pair_and_every_copy_has_the_axis(client, axis):
    codes, max_abs = made = client.quantize(SQUARE, channel_axis=axis)
    steps = client.pipeline()
    recorded = steps.quantize(SQUARE, channel_axis=axis)
    piped, restored = steps.run(recorded, steps.dequantize(recorded))
    copies = [pickle.loads(pickle.dumps(made)), copy.deepcopy(made), made._replace(codes=codes)]
    for each in (made, piped, *copies, Quantized(codes, max_abs, channel_axis=axis)):
        assert (type(each), len(each), each.channel_axis) == (Quantized, 2, axis)
        assert_array_equal(client.dequantize(each), restored)
    assert_allclose(restored, SQUARE, atol=0.02)
    assert re.fullmatch(rf"Quantized\(codes=.*, channel_axis={axis}\)", repr(made), re.DOTALL)


def test_dequantize_takes_no_other_axis_and_guesses_none(client):
    made = client.quantize(SQUARE, channel_axis=0)
    assert_array_equal(client.dequantize(Quantized(*made), channel_axis=0), client.dequantize(made))
    for arguments, options, message in [
        (made, {}, "channel_axis is required"),
        ([made], {"channel_axis": 1}, "channel_axis must be that of the Quantized, 0, got 1"),
        ([made, made.max_abs], {}, "max_abs must be left out beside a Quantized"),
        ([made.codes], {}, "max_abs is required"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"dequantize: {message}"):
            client.dequantize(*arguments, **options)


@pytest.mark.parametrize("quantize", [None, "int16"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["x", "y"])
def test_square_weights_are_right_or_refused(ops, name, transposed, quantize):
    def product(weights):
        operands = {"x": np.eye(3), "y": np.eye(3), name: weights}
        return ops.matmul(**operands, **{f"transpose_{name}": transposed}, quantize=quantize)

    usable = int((name == "y") != transposed)
    for axis in (usable, usable - 2):
        weights = ops.quantize(SQUARE, channel_axis=axis)
        assert_allclose(product(weights), SQUARE.T if transposed else SQUARE, atol=0.02)
    with pytest.raises(InvalidArgumentError, match=f"channel_axis of {name} is required"):
        product(Quantized(*weights))
    with pytest.raises(InvalidArgumentError, match=f"is axis {usable}, got {1 - usable};"):
        product(ops.quantize(SQUARE, channel_axis=1 - usable))


def test_a_pipeline_passes_the_axis_on(client):
    steps = client.pipeline()
    product = steps.matmul(np.eye(3), steps.quantize(SQUARE, channel_axis=0))
    with pytest.raises(InvalidArgumentError, match=r"step 1 \(matmul\): the channel_axis of y"):
        steps.run(product)


@pytest.mark.parametrize(
    ("shape", "max_abs", "axis", "flatten", "message"),
    [
        ((4, 3, 4), (4,), None, 0, "is required"),
        ((4, 3, 4), (4,), 0, 0, "is axis 2, got 0"),
        ((2, 3, 3), (2, 3), None, 0, "is required"),
        ((2, 2, 4), (4,), None, 2, "is required"),
        ((2, 2, 4), (4,), 1, 2, "is axis 2, got 1"),
        ((3,), (3,), 0, 0, "is axis none, got 0"),
        ((3, 4), (4,), 2, 0, "must be an axis of shape (3, 4), got 2"),
        ((3, 4), (), 1, 0, "shape (4,), got ()"),
    ],
)
def test_refusals(ops, shape, max_abs, axis, flatten, message):
    weights = Quantized(np.ones(shape, np.int8), np.ones(max_abs), channel_axis=axis)
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        ops.matmul(np.ones(4 if flatten else 3), weights, flatten_y=flatten)


@pytest.mark.parametrize(("shape", "flatten"), [((4, 4, 4), 0), ((2, 2, 4), 2)])
def test_the_axis_counts_in_the_codes_as_they_are_given(ops, rng, shape, flatten):
    x, weight = rng.standard_normal(4), rng.standard_normal(shape)
    result = ops.matmul(x, ops.quantize(weight, channel_axis=2), flatten_y=flatten)
    assert_allclose(result, ops.matmul(x, weight, flatten_y=flatten), atol=1e-3)
