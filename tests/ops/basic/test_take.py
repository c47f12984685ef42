"""`take` and `reshape`, which only move values."""

import re

import numpy as np
import pytest

import tensorwire
from tensorwire import InvalidArgumentError
from tensorwire.arguments import WIRE_TYPES
from tensorwire_server.core.operand import CONVERTED_TILE
from tensorwire_server.core.parts import Location, Part
from tensorwire_server.ops.basic import gather
from tests.support.in_process import Planned


def any_bits(rng, shape, dtype):
    dtype = np.dtype(dtype)
    top = 2 if dtype.kind == "b" else 256
    return rng.integers(0, top, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes()


def test_take_moves_the_bits_of_every_type_along_every_axis(ops, rng):
    for dtype in WIRE_TYPES:
        x = any_bits(rng, (5, 7, 3), dtype)
        for axis, shape in [(0, (4, 2)), (1, ()), (-1, (9,)), (1, (2, 0))]:
            indices = rng.integers(0, x.shape[axis], shape)
            assert_same_bits(ops.take(x, indices, axis=axis), np.take(x, indices, axis))


def test_take_of_rows_on_both_sides_of_every_vector_width(ops, rng):
    for width in (0, 1, 2, 3, 15, 16, 17, 62, 63, 64, 65, 66, 68, 72, 128, 1030):
        x, indices = any_bits(rng, (11, width), np.uint8), rng.integers(0, 11, 20, np.uint8)
        assert_same_bits(ops.take(x, indices), x[indices])


def test_take_in_many_tiles(cpu_ops, rng):
    x = any_bits(rng, (3, 500, 40), np.float32)
    indices = rng.integers(0, 500, 9000, np.int32)
    assert_same_bits(cpu_ops.take(x, indices, axis=1), x[:, indices])


def test_slices_longer_than_a_tile(cpu_ops, rng):
    x = any_bits(rng, (2, 3, gather.LONG_SLICE + 1), np.uint8)
    assert_same_bits(cpu_ops.take(x, [2, 0, 2], axis=1), np.take(x, [2, 0, 2], 1))


def test_indices_are_checked_and_converted_in_tiles(cpu_ops):
    indices = np.ones(CONVERTED_TILE + 1, np.int8)
    indices[-1] = 2
    assert_same_bits(cpu_ops.take(np.int8([0, 1, 2]), indices), indices)
    with pytest.raises(InvalidArgumentError, match=r"indices must be in \[0, 2\), got 2"):
        cpu_ops.take([0, 1], indices)


def test_an_empty_list_takes_nothing(ops):
    assert ops.take(np.ones((0, 3), np.int8), []).shape == (0, 3)


class OnlyRows(Part):
    """Rows that are too many to read whole."""

    location = Location.FILE

    def __init__(self, array):
        super().__init__(array)
        self.array, self.rows_read = array, 0

    def read(self, rows=None):
        self.rows_read += len(rows)
        return self.array[rows]


@pytest.mark.parametrize("ops", ["numba", "emulated"], indirect=True)
def test_take_reads_only_its_rows_from_a_file(ops, rng, monkeypatch):
    monkeypatch.setattr(gather, "READ_BYTES", 1000)
    table, indices = any_bits(rng, (50, 2, 3), np.float32), rng.integers(0, 50, (6, 5))
    x = OnlyRows(table)
    result = ops.backend.to_host(
        Planned("take", {"x": x, "indices": indices}).run(ops.backend)["result"]
    )
    assert_same_bits(result, table[indices])
    assert x.rows_read == indices.size


def test_reshape(ops, rng):
    x = any_bits(rng, (4, 6), np.float16)
    for shape in [24, -1, (2, -1, 3), [1, 24, 1]]:
        assert_same_bits(ops.reshape(x.T, shape), x.T.reshape(shape))
    assert_same_bits(ops.reshape(x[:1, :1], ()), x[0, 0])
    assert ops.reshape(x[:0], (-1, 3)).shape == (0, 3)


X = np.ones((4, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops: ops.take(X, [0, 4]), "take: indices must be in [0, 4), got 4"),
        (lambda ops: ops.take(X, [-1], axis=1), "take: indices must be in [0, 3), got -1"),
        (lambda ops: ops.take(X[:, :0], [9]), "indices must be in [0, 4), got 9"),
        (lambda ops: ops.take(X, np.uint64([2**63])), f"got {2**63}"),
        (lambda ops: ops.take(X, [True]), "indices must hold integers, got bool"),
        (lambda ops: ops.take(X, [0], axis=2), "axis must be an axis of shape (4, 3), got 2"),
        (lambda ops: ops.take(X, np.zeros((1,) * 32, int)), "at most 32 axes, got 33"),
        (lambda ops: ops.reshape(X, (5, -1)), "hold the 12 elements of shape (4, 3), got (5, -1)"),
        (lambda ops: ops.reshape(X, ()), "hold the 12 elements of shape (4, 3), got ()"),
        (lambda ops: ops.reshape(X, (-1, -1)), "no negative extent but one -1"),
        (lambda ops: ops.reshape(X, (-3, -4)), "no negative extent but one -1"),
        (lambda ops: ops.reshape(X[:0], (0, -1)), "both a 0 and a -1"),
        (lambda ops: ops.reshape(X[:0], (0, 2**40, 2**40)), "too large to address"),
    ],
)
def test_refusals(ops, call, message):
    with pytest.raises(InvalidArgumentError, match=re.escape(message)):
        call(ops)


def test_take_from_a_stored_tensor_that_does_not_fit_in_memory(tmp_path, rng):
    table, indices = rng.standard_normal((80_000, 128), np.float32), rng.integers(0, 80_000, (9, 8))
    np.save(tmp_path / "table.npy", table)
    with tensorwire.local(data_dir=tmp_path, memory_limit="24MiB", backend="numpy") as client:
        assert_same_bits(client.take("table", indices), table[indices])
