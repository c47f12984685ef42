"""`transpose`, which must move every bit pattern of every type."""

import itertools

import numpy as np
import pytest

from tensorwire import InvalidArgumentError
from tensorwire.arguments import WIRE_TYPES
from tensorwire_server.core.backend import Backend
from tests.support.in_process import Traced


def noise(rng, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 2 if dtype == "bool" else 256, size, np.uint8).view(dtype).reshape(shape)


def check(ops, x, axes=None):
    expected = x.swapaxes(-1, -2) if axes is None else x.transpose(axes)
    result = ops.transpose(x, axes=axes)
    assert (result.shape, result.dtype) == (expected.shape, x.dtype.newbyteorder("="))
    assert result.tobytes() == expected.astype(result.dtype).tobytes(), (x.shape, axes)
    assert not np.shares_memory(result, x)


@pytest.mark.parametrize("dtype", WIRE_TYPES)
def test_every_type(ops, rng, dtype):
    check(ops, noise(rng, (131, 259), dtype))


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (64, 64),
        (65, 64),
        (128, 128),
        (129, 128),
        (9001, 2),
        (9001, 3),
        (3, 9001),
        (4, 5003),
        (5003, 5),
    ],
)
def test_matrices(ops, rng, dtype, shape):
    check(ops, noise(rng, shape, dtype))


def test_the_default_swaps_the_last_two_axes(ops, rng):
    for shape in [(1201, 4, 4), (2, 3, 70, 50), (3, 1, 2)]:
        check(ops, noise(rng, shape, "int16"))


def test_every_permutation_of_four_axes(ops, rng):
    x = noise(rng, (7, 3, 37, 22), "float32")
    for axes in itertools.permutations(range(4)):
        check(ops, x, axes)


def test_random_shapes_and_permutations(cpu_ops, rng):
    for _ in range(150):
        rank = rng.integers(1, 8)
        shape = np.ceil(60_000 ** rng.dirichlet(np.ones(rank))).astype(int) - rng.integers(
            0, 2, rank
        )
        x = noise(rng, np.maximum(shape, 1), rng.choice(["u1", "u2", "u4", "u8"]))
        check(cpu_ops, x, rng.permutation(rank).tolist())


def test_many_tiles(cpu_ops, rng):
    check(cpu_ops, noise(rng, (1025, 777), "float32"))


def test_many_short_axes(ops, rng):
    check(ops, noise(rng, (2,) * 15 + (1,) * 17, "uint16"), rng.permutation(32).tolist())


def test_low_ranks_negative_axes_and_strides(ops, rng):
    check(ops, np.arange(5), (0,))
    check(ops, np.arange(60, dtype=">i4").reshape(3, 4, 5)[::-1, :, ::2], (-1, 0, -2))


def test_empty(ops):
    assert ops.transpose(np.empty((2**40, 0, 3), np.int8), axes=(2, 0, 1)).shape == (3, 2**40, 0)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
@pytest.mark.parametrize("shape", [(1000, 1000), (250_000, 2, 2)])
def test_scratch(backend, shape):
    ops = Traced(Backend(backend, 2))
    ops.transpose(np.ones(shape))
    assert ops.scratch < 2 << 20


@pytest.mark.parametrize(
    ("shape", "axes", "message"),
    [
        ((3,), None, r"x must have at least 2 axes unless axes is given, got shape \(3,\)"),
        ((2, 3), (0,), r"axes must have an entry for each axis of shape \(2, 3\), got 1"),
        ((2, 3), (0, 2), r"each of axes must be an axis of shape \(2, 3\), got 2"),
        ((2, 3), (1, -1), r"axes must name each axis once, got \(1, -1\)"),
    ],
)
def test_refusals(ops, shape, axes, message):
    with pytest.raises(InvalidArgumentError, match=f"transpose: {message}"):
        ops.transpose(np.ones(shape), axes=axes)
