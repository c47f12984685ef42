"""The sort in tiles, against NumPy's sort of the whole."""

import numpy as np
import pytest

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.ops import sorting
from tests.support.in_process import gate_asking

TILE = 64
KEYS = {
    "distinct": lambda rng, n: rng.integers(-(2**63), 2**63, n),
    "few": lambda rng, n: rng.integers(-1, 3, n).astype(np.int8),
    "equal": lambda rng, n: np.full(n, 2**64 - 1, np.uint64),
    "ascending": lambda rng, n: np.arange(n, dtype=np.int32) // 50,
    "descending": lambda rng, n: -np.arange(n, dtype=np.int32) // 50,
}


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("count", [0, 1, TILE, TILE + 1, 333, 7 * TILE])
def test_it_is_stable_and_sorts_little_between_two_checks(rng, monkeypatch, kind, count):
    keys, sort_rows, sorted_since_check = KEYS[kind](rng, count), sorting.sort_rows, [0]

    def counting(xp, some, bits):
        sorted_since_check[-1] += len(some)
        return sort_rows(xp, some, bits)

    monkeypatch.setattr(sorting, "TILE", TILE)
    monkeypatch.setattr(sorting, "sort_rows", counting)
    ctx = Context(Backend("numpy", 1), 1, gate=gate_asking(lambda: sorted_since_check.append(0)))
    in_order, places = sorting.stable_sort(ctx, keys)
    np.testing.assert_array_equal(places, keys.argsort(kind="stable"))
    np.testing.assert_array_equal(in_order, keys[places], strict=True)
    assert max(sorted_since_check) <= 2 * TILE


@pytest.mark.parametrize("span", [0, 1, 10, 11, 20, 21, 30, 31, 63])
@pytest.mark.parametrize("least", [-(2**63), -1])
def test_the_radix_sort_is_stable_for_any_range_of_keys(rng, span, least):
    keys = least + rng.choice([*rng.integers(2**span, size=50), 0, 2**span - 1], 500)
    in_order, places = sorting.stable_sort(Context(Backend("numba", 1), 1), keys)
    np.testing.assert_array_equal(places, keys.argsort(kind="stable"))
    np.testing.assert_array_equal(in_order, keys[places], strict=True)
