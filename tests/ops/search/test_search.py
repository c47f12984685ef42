"""The meaning of `knn` and `radius_search`, on every back end."""

import math

import numpy as np
import pytest

from tensorwire.errors import InvalidArgumentError
from tests.ops.search import reference
from tests.ops.search.reference import (
    COSINE,
    EUCLIDEAN,
    HARD_DATA,
    METRICS,
    NEG_DOT,
    assert_nearest,
    assert_same,
    metric_id,
)
from tests.support.stored import StoredCorpus

F32, F64 = np.float32, np.float64
LINE = np.arange(6, dtype=F32)[:, None]


def normal(rng, *shape, dtype=F32):
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("metric", METRICS, ids=metric_id)
def test_nearest_rows(ops, rng, metric, dtype):
    queries, corpus = normal(rng, 5, 19, dtype=dtype), normal(rng, 150, 19, dtype=dtype)
    corpus[::3, :7] = queries[0, :7]
    result = ops.knn(queries, corpus, 7, **metric)
    assert (result.distances.dtype, result.indices.dtype) == (dtype, np.int64)
    assert_nearest(result, queries, corpus, 7, metric)


@pytest.mark.parametrize("kind", HARD_DATA)
def test_hard_data(ops, rng, kind):
    rows = HARD_DATA[kind](rng, (104, 6)).astype(F32)
    for metric in (EUCLIDEAN, COSINE, NEG_DOT, {"p": 1}):
        assert_nearest(ops.knn(rows[:6], rows[4:], 9, **metric), rows[:6], rows[4:], 9, metric)


@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE, NEG_DOT], ids=metric_id)
def test_a_stored_corpus_gives_the_same_bits(ops, rng, metric):
    queries, corpus = normal(rng, 6, 33), normal(rng, 700, 33)
    if hasattr(ops, "put"):
        stored = ops.knn(queries, ops.put("search-corpus", corpus), 5, **metric)
        ops.delete("search-corpus")
    else:
        stored = StoredCorpus(ops.backend).knn(queries, corpus, 5, **metric)
    assert_same(stored, ops.knn(queries, corpus, 5, **metric))
    assert_nearest(stored, queries, corpus, 5, metric)


@pytest.mark.parametrize("k", [1, 2, 69, 70, 71, 2**63 - 1])
def test_any_k(ops, rng, k):
    queries, corpus = normal(rng, 2, 3), normal(rng, 70, 3)
    assert_nearest(ops.knn(queries, corpus, k), queries, corpus, k)


def test_ties_go_by_index_and_nan_comes_last(ops):
    corpus = np.array([[np.nan], [np.inf], [1], [-1], [np.nan], [1], [0], [-np.inf]], F32)
    found, indices = ops.knn(np.zeros(1, F32), corpus, 8)
    assert indices.tolist() == [6, 2, 3, 5, 1, 7, 0, 4]
    np.testing.assert_array_equal(found, [0, 1, 1, 1, np.inf, np.inf, np.nan, np.nan])


@pytest.mark.parametrize("metric", METRICS, ids=metric_id)
def test_a_nan_query_gets_the_first_rows_and_harms_no_other(ops, rng, metric):
    queries, corpus = normal(rng, 3, 5), normal(rng, 40, 5)
    queries[1, 2], corpus[0] = np.nan, 0
    result = ops.knn(queries, corpus, 3, **metric)
    assert result.indices[1].tolist() == [0, 1, 2]
    assert np.isnan(result.distances).tolist() == [[False] * 3, [True] * 3, [False] * 3]


def test_the_order_is_that_of_the_rounded_distance(ops):
    corpus = np.array([[1, 2e-5], [1, 1e-5], [1, 0]], F32)
    assert ops.knn(np.zeros(2), corpus, 2).indices.tolist() == [0, 1]
    assert ops.knn(np.zeros(2), corpus.astype(F64), 2).indices.tolist() == [2, 1]


def test_float64_queries_are_not_rounded(ops):
    corpus = np.array([[2**24], [2**24 + 2]], F32)
    found, indices = ops.knn(np.array([2**24 + 1.25]), corpus, 2)
    assert (found.dtype, found.tolist(), indices.tolist()) == (F32, [0.75, 1.25], [1, 0])


def test_cosine_is_one_against_a_zero_vector_and_zero_against_itself(ops, rng):
    corpus = normal(rng, 4, 50)
    corpus[1], corpus[2] = 0, -corpus[3]
    found, indices = ops.knn(corpus[[1, 3]], corpus[1:], 3, metric="cosine")
    assert (found.tolist(), indices.tolist()) == ([[1, 1, 1], [0, 1, 2]], [[0, 1, 2], [2, 0, 1]])


@pytest.mark.parametrize(
    "dtype",
    ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", ">f4", ">f8"],
)
def test_every_type(ops, rng, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        rows = rng.integers(limits.min, limits.max, (40, 21), dtype, endpoint=True)
        if dtype.itemsize == 8:  # Only so many bits are exact in float64.
            rows -= rows % dtype.type(2**11)
    else:
        rows = rng.integers(-3, 4, (40, 21)).astype(dtype)
    result = ops.knn(rows[:3], rows[::-1], 4)
    assert result.distances.dtype == (F64 if dtype.itemsize >= 4 and dtype != ">f4" else F32)
    assert_nearest(result, rows[:3], rows[::-1], 4)


@pytest.mark.parametrize(
    ("dtype", "size"), [(F32, 1e30), (F32, 1e-30), (F64, 1e290), (F64, 1e-290)]
)
@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE, {"p": 0.5}, {"p": 300}], ids=metric_id)
def test_huge_and_tiny_values(ops, rng, metric, dtype, size):
    rows = (rng.standard_normal((13, 4)) * size).astype(dtype)
    expected = np.array([reference.exact_distance(rows[0], row, **metric) for row in rows[1:]])
    found, indices = ops.knn(rows[0], rows[1:], 5, **metric)
    assert indices.tolist() == np.argsort(expected)[:5].tolist()
    np.testing.assert_allclose(found, expected[indices], rtol=1e-7 if dtype == F32 else 1e-12)


@pytest.mark.parametrize("metric", [EUCLIDEAN, NEG_DOT, {"p": 1}], ids=metric_id)
def test_long_sums_stay_accurate(ops, metric):
    corpus = np.full((3, 4096), 0.1, F32)
    corpus[1, 0], corpus[2] = 1e4, 0.3
    queries = np.full((1, 4096), 0.7, F32)
    assert_nearest(ops.knn(queries, corpus, 3, **metric), queries, corpus, 3, metric)


def test_one_vector_gives_flat_results(ops):
    found, indices = ops.knn([2.25], LINE, 2)
    assert (found.tolist(), indices.tolist()) == ([0.25, 0.75], [2, 3])
    assert ops.radius_search([2.25], LINE, 0.5).offsets.tolist() == [0, 1]


def test_mask_and_exclude(ops, rng):
    queries, corpus = normal(rng, 3, 4), normal(rng, 90, 4)
    mask, exclude = rng.random(90) < 0.5, [0, 89, 7, 7, 40]
    listed = ~np.isin(np.arange(90), exclude)
    for filters, allowed in (
        ({"mask": mask}, mask.copy()),
        ({"exclude": exclude}, listed),
        ({"exclude": []}, None),
        ({"mask": mask, "exclude": np.array(exclude, np.uint8)}, mask & listed),
    ):
        for k in (5, 90):
            result = ops.knn(queries, corpus, k, **filters)
            assert_nearest(result, queries, corpus, k, allowed=allowed)


@pytest.mark.parametrize("k", [3, 40])
def test_self_search_leaves_out_the_own_row_and_not_its_duplicates(ops, rng, k):
    corpus = normal(rng, 20, 3)[rng.integers(20, size=35)]
    others, mask = ~np.eye(35, dtype=bool), rng.random(35) < 0.6
    assert_nearest(ops.knn(None, corpus, k), corpus, corpus, k, allowed=others)
    assert_nearest(ops.knn(None, corpus, k, mask=mask), corpus, corpus, k, allowed=others & mask)


@pytest.mark.parametrize(
    ("queries", "corpus", "filters", "shape"),
    [
        (np.zeros((0, 1)), LINE, {}, (0, 4)),
        (np.zeros((2, 1)), LINE[:0], {}, (2, 0)),
        (np.zeros(1), LINE[:0], {"mask": []}, (0,)),
        (np.zeros((2, 1)), LINE, {"mask": [False] * 6}, (2, 0)),
        (np.zeros((2, 1)), LINE, {"exclude": range(6)}, (2, 0)),
        (None, LINE[:0], {}, (0, 0)),
        (None, LINE[:1], {}, (1, 0)),
        (np.zeros((0, 0)), np.zeros((2**40, 0), F32), {}, (0, 4)),
    ],
)
def test_empty_results(ops, queries, corpus, filters, shape):
    found, indices = ops.knn(queries, corpus, 4, **filters)
    assert (found.shape, found.dtype, indices.shape, indices.dtype) == (shape, F32, shape, np.int64)
    found, indices, offsets = ops.radius_search(queries, corpus, np.inf, **filters)
    assert (found.shape, found.dtype, indices.shape) == ((0,), F32, (0,))
    assert offsets.tolist() == [0] * (math.prod(shape[:-1]) + 1)


@pytest.mark.parametrize("metric", METRICS, ids=metric_id)
def test_rows_without_features_all_tie(ops, metric):
    found, indices = ops.knn(np.zeros((2, 0)), np.zeros((9, 0), F32), 2, exclude=[1], **metric)
    assert (found.tolist(), indices.tolist()) == ([[metric == COSINE] * 2] * 2, [[0, 2]] * 2)


@pytest.mark.parametrize("metric", METRICS, ids=metric_id)
def test_radius_search_is_the_front_of_knn(ops, rng, metric):
    corpus = HARD_DATA["not-finite"](rng, (60, 5)).round(1).astype(F32)
    filters = {"mask": rng.random(60) < 0.8, "exclude": [3], **metric}
    queries = normal(rng, 4, 5).round(1)
    everything = ops.knn(queries, corpus, 60, **filters)
    for radius in (float(everything.distances[0, 12]), np.inf, -np.inf):
        inside = everything.distances <= radius
        offsets = np.r_[0, inside.sum(1).cumsum()]
        expected = everything.distances[inside], everything.indices[inside], offsets
        assert_same(ops.radius_search(queries, corpus, radius, **filters), expected)


def test_the_radius_is_not_rounded(ops):
    corpus = np.array([[0.1]], F32)  # A little more than 0.1.
    assert ops.radius_search([0.0], corpus, 0.1).indices.tolist() == []
    assert ops.radius_search([0.0], corpus, float(corpus[0, 0])).indices.tolist() == [0]


def test_radius_search_of_a_corpus_against_itself(ops):
    found, indices, offsets = ops.radius_search(None, LINE[[0, 0, 1, 5]], 1)
    assert found.tolist() == [0, 1, 0, 1, 1, 1]
    assert (indices.tolist(), offsets.tolist()) == ([1, 2, 0, 2, 0, 1], [0, 2, 4, 6, 6])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"corpus": np.zeros(6)}, r"corpus must have shape \(N, M\),.* got \(6,\)"),
        ({"queries": np.zeros((2, 3))}, r"queries must have shape \(Q, 1\) or \(1,\).*\(2, 3\)"),
        ({"queries": np.zeros((1, 1, 1))}, r"queries must have shape .* got \(1, 1, 1\)"),
        ({"queries": 1.0}, r"queries must have shape .* got \(\)"),
        ({"mask": [True] * 5}, r"mask must have shape \(6,\), got \(5,\)"),
        ({"mask": [1] * 6}, "mask must hold booleans, got int64"),
        ({"exclude": [0.5]}, "exclude must hold whole numbers, got 0.5"),
        ({"exclude": [True] * 6}, "exclude must hold integers, got bool"),
        ({"exclude": [[1]]}, r"exclude must be a list of row numbers, got shape \(1, 1\)"),
        ({"exclude": [6]}, r"exclude must be in \[0, 6\), got 6"),
        ({"exclude": [-1]}, r"exclude must be in \[0, 6\), got -1"),
        ({"p": -1}, "p must be from 0 to infinity, got -1"),
        ({"p": 2, "metric": "cosine"}, "p goes only with metric 'minkowski'"),
    ],
)
def test_refusals(ops, arguments, message):
    arguments = {"queries": LINE, "corpus": LINE, **arguments}
    with pytest.raises(InvalidArgumentError, match=f"^knn: {message}"):
        ops.knn(k=1, **arguments)
    with pytest.raises(InvalidArgumentError, match=f"^radius_search: {message}"):
        ops.radius_search(radius=1, **arguments)


def test_refused_scalars(ops):
    for k in (0, -1):
        with pytest.raises(InvalidArgumentError, match=f"knn: k must be at least 1, got {k}"):
            ops.knn(LINE, LINE, k)
    with pytest.raises(InvalidArgumentError, match="radius must be a number, got nan"):
        ops.radius_search(LINE, LINE, math.nan)
