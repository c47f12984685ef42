"""The check of a search's answer: it must pass every right one, and no wrong one."""

import numpy as np
import pytest

from bench import indexes, neighbors, runner
from bench.workload import Data, relative

# From the origin, row 0 is at 1, rows 1, 2 and 3 tie at 2, and row 4 is at 5.
CORPUS = np.float32([[1, 0], [0, 2], [2, 0], [-2, 0], [3, 4]])


def passes(check, result, **more):
    d = Data(**{"corpus": CORPUS, "queries": np.zeros((1, 2), np.float32)} | more)
    sample = check["sample"]([np.array(part) for part in result], d)
    return runner.worst_error(relative, sample, check["reference"](d)) <= check["tolerance"]


@pytest.mark.parametrize(
    ("indices", "right"),
    [
        *(([0, 1, 2], True), ([0, 3, 1], True)),
        *(([0, 1, 1], False), ([1, 0, 2], False), ([0, 1, 4], False), ([1, 2, 3], False)),
        *(([0, 1, -2], False), ([0, 1, 5], False), ([0, 1], False)),
    ],
)
def test_only_tied_rows_may_change_places(indices, right):
    assert passes(neighbors.check("euclidean", k=3), ([[1, 2, 2]], [indices])) is right


def test_right_rows_need_right_distances():
    assert not passes(neighbors.check("euclidean", k=3), ([[1, 2, 2.001]], [[0, 1, 2]]))


def test_a_tied_row_must_be_eligible():
    check, mask = neighbors.check("euclidean", k=2), np.array([0, 1, 0, 1, 1], bool)
    assert passes(check, ([[2, 2]], [[3, 1]]), mask=mask)
    assert not passes(check, ([[2, 2]], [[2, 1]]), mask=mask)


def test_the_last_query_is_checked_too():
    check, queries = neighbors.check("euclidean", k=1), np.zeros((10, 2), np.float32)
    assert passes(check, ([[1]] * 10, [[0]] * 10), queries=queries)
    assert not passes(check, ([[1]] * 10, [[0]] * 9 + [[1]]), queries=queries)


def test_a_radius_needs_every_row_within_it():
    check = neighbors.check("euclidean", radius=2)
    assert passes(check, ([1, 2, 2, 2], [0, 3, 2, 1], [0, 4]))
    assert not passes(check, ([1, 2, 2], [0, 1, 2], [0, 3]))
    assert not passes(check, ([1, 2, 2, 2], [0, 1, 2, 4], [0, 4]))


@pytest.mark.parametrize(
    ("metric", "distance"),
    [("euclidean", 20**0.5), ("cityblock", 6), ("chebyshev", 4), ("cosine", 0.4), ("neg_dot", -3)],
)
def test_each_metric(metric, distance):
    assert neighbors.distances(CORPUS[0], CORPUS[4:], metric) == pytest.approx([distance])


def test_recall_counts_each_querys_own_neighbours():
    assert indexes.recall(np.array([[1, 2], [3, 9]]), np.array([[2, 1], [3, 1]])) == 0.75


def test_the_least_effort_that_reaches_the_recall_is_found():
    for least in indexes.EFFORTS:
        found = indexes.least_effort(lambda effort, least=least: 0.99 if effort >= least else 0.98)
        assert found == (least, 0.99)
    assert indexes.least_effort(lambda effort: 0.98) == (1000, 0.98)
