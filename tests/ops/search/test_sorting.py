"""The order of an answer, for lists of any length, in steps between which a call can stop."""

import numpy as np
import pytest

from tensorwire_server.core.context import Context
from tensorwire_server.ops.search.sorting import SORT_STEP, Lists, sort
from tests.support.in_process import gate_asking

DISTANCES = {
    "even": lambda rng, n: rng.standard_normal(n),
    "skewed": lambda rng, n: np.exp(40 * rng.standard_normal(n)),
    "tied": lambda rng, n: rng.choice([-0.0, 0.0, 1.0], n),
    "constant": lambda rng, n: np.ones(n),
    "extreme": lambda rng, n: rng.choice([np.nan, np.inf, -np.inf, 1.7e308, -1.7e308, 1], n),
    "subnormal": lambda rng, n: rng.choice([np.nan, -np.inf, 0, 5e-324], n),
    "not-finite": lambda rng, n: rng.choice([np.nan, np.inf, -np.inf, 2, 3, 5], n),
    "falling": lambda rng, n: -np.arange(n, dtype=float),
}


def lists_of(distances, rows, sizes):
    entries = np.empty(len(rows), complex)
    entries.real, entries.imag = distances, rows
    return Lists(entries, np.r_[0, np.cumsum(sizes)])


@pytest.mark.parametrize("kind", DISTANCES)
def test_lists_of_every_length(cpu_ops, rng, kind):
    sizes = [0, 1, 2, 3, 100, 0, SORT_STEP, SORT_STEP + 1, 7, 2 * SORT_STEP + 5]
    distances, rows = DISTANCES[kind](rng, sum(sizes)), rng.permutation(sum(sizes))
    lists = lists_of(distances, rows, sizes)
    sort(Context(cpu_ops.backend, 2), lists)
    order = np.lexsort((rows, distances, np.arange(len(sizes)).repeat(sizes)))
    np.testing.assert_array_equal(lists.entries.imag, rows[order])
    assert lists.entries.real.tobytes() == distances[order].tobytes()


@pytest.mark.parametrize("sizes", [[8 * SORT_STEP], [64] * (SORT_STEP // 8)])
def test_little_is_sorted_between_two_checks(cpu_ops, rng, sizes):
    lists = lists_of(rng.random(8 * SORT_STEP), np.arange(8 * SORT_STEP), sizes)
    seen, moved = lists.entries.copy(), []

    def look():
        moved.append(np.count_nonzero(seen != lists.entries))
        seen[:] = lists.entries

    sort(Context(cpu_ops.backend, 1, gate=gate_asking(look)), lists)
    look()
    assert max(moved[:-1]) <= 2 * SORT_STEP < sum(moved[:-1])
