"""`topk`, against Python's own stable sort."""

import numpy as np
import pytest

from tensorwire import InvalidArgumentError
from tensorwire.arguments import WIRE_TYPES
from tensorwire_server.ops import sorting
from tensorwire_server.ops.basic import selection


def check(ops, x, k, axis, largest):
    def order(row):
        keys = [(1, 0) if v != v else (0, -v if largest else v) for v in row.tolist()]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__)[:k], np.int64)

    indices = np.apply_along_axis(order, axis, x)
    top = ops.topk(x, k, axis=axis, largest=largest)
    np.testing.assert_array_equal(top.indices, indices, strict=True)
    np.testing.assert_array_equal(top.values, np.take_along_axis(x, indices, axis), strict=True)


@pytest.mark.parametrize("largest", [False, True])
def test_every_type_at_its_extremes(ops, rng, largest):
    for dtype in map(np.dtype, WIRE_TYPES):
        if dtype.kind == "f":
            choices = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, np.finfo(dtype).max]
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            choices = [low, low + 1, 0, high - 1, high]
        x = rng.choice(np.array(choices, dtype), (2, 40, 3))
        for k, axis in [(4, 1), (38, 1), (2, -1), (5, 0)]:
            check(ops, x, k, axis, largest)


@pytest.mark.parametrize("k", [1, 31, 32, 33, 128, 129, 2**70])
def test_both_sides_of_what_a_warp_holds(ops, rng, k):
    check(ops, rng.integers(0, 200, (2, 300)).astype(np.float32), k, -1, False)


def test_rows_of_nan_and_rows_in_order(ops):
    ramp = np.arange(70, dtype=np.float32)
    x = np.stack([ramp, -ramp, ramp * np.nan, np.where(ramp % 30 == 29, 1, np.nan)])
    check(ops, x, 5, 1, True)


@pytest.mark.parametrize("ops", ["numpy", "numba", "emulated"], indirect=True)
@pytest.mark.parametrize("length", [64, 66, 600])
def test_ties_keep_their_order_across_segments_and_tiles(ops, rng, monkeypatch, length):
    for name, size in {"TILE": 64, "GPU_TILE": 256, "GPU_SEGMENT": 32}.items():
        monkeypatch.setattr(selection, name, size)
    for inner in (1, 3):
        check(ops, rng.integers(0, 90, (2, length, inner)).astype(np.float32), 4, 1, False)


def test_a_long_row(ops, rng):
    check(ops, rng.standard_normal(9000), 3, 0, True)


def test_nothing(ops):
    assert ops.topk(np.ones((2, 3)), 0).indices.shape == (2, 0)
    assert ops.topk(np.ones((0, 3)), 2, axis=0).values.shape == (0, 3)
    with pytest.raises(InvalidArgumentError, match="topk: k must be at least 0, got -1"):
        ops.topk([1.0], -1)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_large_k_is_sorted_in_tiles(cpu_ops, rng, monkeypatch, dtype):
    for module in (selection, sorting):
        monkeypatch.setattr(module, "TILE", 64)
    check(cpu_ops, rng.integers(0, 90, (2, 300, 2)).astype(dtype), 150, 1, True)
