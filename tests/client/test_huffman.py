"""The Huffman tree is pinned, so it is compared with its definition, merge by merge."""

import heapq

import numpy as np
import pytest

from tensorwire import InvalidArgumentError
from tensorwire.huffman import huffman_paths


def by_definition(counts):
    classes = len(counts)
    heap = [(count, label, [label]) for label, count in enumerate(counts)]
    heapq.heapify(heap)
    paths = [[] for _ in counts]
    for merge in range(classes - 1):
        first, second = heapq.heappop(heap), heapq.heappop(heap)
        for bit, (_, _, labels) in enumerate([first, second]):
            for label in labels:
                paths[label].append((classes - 2 - merge, bit))
        heapq.heappush(heap, (first[0] + second[0], classes + merge, first[2] + second[2]))
    width = max(map(len, paths))
    steps = np.array([path + [(-1, 0)] * (width - len(path)) for path in paths])
    return steps[..., 0], steps[..., 1]


def test_a_tree_worked_by_hand():
    table, code = huffman_paths([2, 1, 1, 4])
    assert table.tolist() == [[1, 0, -1], [2, 1, 0], [2, 1, 0], [0, -1, -1]]
    assert code.tolist() == [[0, 1, 0], [0, 1, 1], [1, 1, 1], [0, 0, 0]]
    assert table.dtype == code.dtype == np.int64


COUNTS = {
    "equal": lambda rng, n: np.ones(n, np.uint8),
    "zero": lambda rng, n: np.zeros(n),
    "tied": lambda rng, n: rng.integers(0, 4, n),
    "narrow": lambda rng, n: rng.integers(100, 128, n).astype(np.int8),
    "zipf": lambda rng, n: rng.permutation(10**6 // np.arange(1, n + 1)),
    "fractions": lambda rng, n: rng.random(n).astype(">f4"),
    "wide range": lambda rng, n: 2.0 ** rng.integers(-60, 60, n),
    "beyond float64": lambda rng, n: 2**62 // n + rng.integers(0, 3, n),
}


@pytest.mark.parametrize("kind", COUNTS)
def test_follows_the_definition(rng, kind):
    for classes in (2, 3, 4, 5, 8, 33, 100, 2049):
        counts = COUNTS[kind](rng, classes)
        np.testing.assert_array_equal(huffman_paths(counts), by_definition(counts.tolist()))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([], r"at least 2 classes, got shape \(0,\)"),
        ([7], r"at least 2 classes, got shape \(1,\)"),
        ([[1, 2], [3, 4]], r"got shape \(2, 2\)"),
        ([1, -2, 3], "not negative, got -2 for class 1"),
        ([1, 2, np.nan], "got nan for class 2"),
        ([np.inf, 2], "got inf for class 0"),
        ([2**63 - 1] * 3, r"sum to at most 9.22e\+18, got 2.77e\+19"),
        ([1e308, 1e308], "sum to at most .* got inf"),
        (["a", "b"], "counts must hold"),
    ],
)
def test_refuses_bad_counts(counts, message):
    with pytest.raises(InvalidArgumentError, match=f"huffman_paths: .*{message}"):
        huffman_paths(counts)
