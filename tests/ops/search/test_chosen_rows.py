"""Search in batches and among chosen rows, on every back end."""

import numpy as np
import pytest

from tensorwire.errors import InvalidArgumentError
from tests.ops.search import reference
from tests.ops.search.reference import COSINE, EUCLIDEAN, HARD_DATA, METRICS, assert_same, metric_id
from tests.support.in_process import Traced
from tests.support.stored import StoredCorpus

F32 = np.float32
LINE = np.arange(6, dtype=F32)[:, None]
SQUARED = {"metric": "sqeuclidean"}


def grid(rng, *shape):
    """Small whole numbers: many distances tie, and every squared one is exact."""
    return rng.integers(-4, 5, shape).astype(F32)


def ranked(queries, corpus, allowed, k):
    """By brute force, padded to the longest answer."""
    true = np.where(allowed, reference.distances(queries, corpus, **SQUARED), np.inf)
    order = np.argsort(true, axis=1, kind="stable")[:, : min(k, allowed.sum(1).max())]
    found = np.take_along_axis(true, order, axis=1).astype(F32)
    return found, np.where(np.isinf(found), len(corpus), order)


def matches(queries, corpus, allowed, radii, most=None):
    found, indices = ranked(queries, corpus, allowed, most or len(corpus))
    inside = (found <= np.reshape(radii, (-1, 1))) & (indices < len(corpus))
    return found[inside], indices[inside], np.r_[0, inside.sum(1).cumsum()]


def random_filters(rng, count, rows, self_search, candidates):
    """Some arguments, and which rows they allow each query."""
    allowed = ~np.eye(rows, dtype=bool) if self_search else np.ones((count, rows), bool)
    filters, numbers = {}, np.arange(rows)
    if rng.random() < 0.4:
        filters["mask"] = rng.random(rows) < 0.7
        allowed &= filters["mask"]
    if rng.random() < 0.4:
        filters["include"] = rng.integers(rows, size=rng.choice([3, rows]))
        allowed &= np.isin(numbers, filters["include"])
    if rng.random() < 0.4:
        filters["exclude"] = rng.integers(rows, size=rows // 5)
        allowed &= ~np.isin(numbers, filters["exclude"])
    if rng.random() < 0.5:
        own = filters["groups"] = rng.choice([-7, 0, 2**40], rows, p=[0.8, 0.15, 0.05])
        if not self_search:
            own = filters["query_groups"] = rng.choice(np.int8([-7, 0, 1]), count)
        allowed &= filters["groups"] != own[:, None]
    if candidates and rng.random() < 0.5:
        listed = rng.random((count, rows)).argsort(axis=1)[:, : rng.choice([1, 9, rows])]
        filters["candidates"] = listed
        allowed &= (listed[:, :, None] == numbers).any(axis=1)
    if self_search and not filters.keys() & {"groups", "candidates"}:
        return filters, allowed, allowed.sum(1).min()  # All get as many columns as any can fill.
    return filters, allowed, rows


def check_random_searches(ops, rng, corpus, name=None, times=12):
    """``name`` is what ``corpus`` is stored as."""
    held = corpus if name is None else name
    for _ in range(times):
        queries = None if rng.random() < 0.3 else grid(rng, 5, corpus.shape[1])
        rows = corpus if queries is None else queries
        shape = len(rows), len(corpus), queries is None
        filters, allowed, most = random_filters(rng, *shape, candidates=True)
        k = int(rng.choice([1, 4, 1000]))
        found = ops.knn(queries, held, k, **filters, **SQUARED)
        assert_same(found, ranked(rows, corpus, allowed, min(k, most)))
        filters, allowed, _ = random_filters(rng, *shape, candidates=False)
        radii = rng.integers(-1, 30, len(rows)) if rng.random() < 0.7 else np.inf
        most = rng.choice([None, 1, 5, 10**12])
        found = ops.radius_search(queries, held, radii, max_neighbors=most, **filters, **SQUARED)
        assert_same(found, matches(rows, corpus, allowed, radii, most))


def test_any_mix_of_filters(ops, rng):
    check_random_searches(ops, rng, grid(rng, 24, 3))


@pytest.mark.parametrize("k", [3, 70])
def test_filters_with_screens_and_guesses(cpu_ops, rng, k):
    queries, corpus = grid(rng, 6, 5), grid(rng, 3000, 5)
    ops = StoredCorpus(cpu_ops.backend)
    for _ in range(8):
        filters, allowed, _ = random_filters(rng, 6, 3000, False, False)
        found = ops.knn(queries, corpus, k, **filters, **SQUARED)
        assert_same(found, ranked(queries, corpus, allowed, k))
        found = ops.radius_search(queries, corpus, range(6), max_neighbors=k, **filters, **SQUARED)
        assert_same(found, matches(queries, corpus, allowed, range(6), k))


def test_padding_follows_nan_and_fails_when_used(ops):
    corpus = np.array([[np.nan], [2], [np.inf], [1]], F32)
    found, indices = ops.knn([[0], [0]], corpus, 9, groups=[0, 0, 0, 1], query_groups=[1, 0])
    assert indices.tolist() == [[1, 2, 0], [3, 4, 4]]
    np.testing.assert_array_equal(found, [[2, np.inf, np.nan], [1, np.inf, np.inf]])


def test_one_vector_takes_flat_arguments(ops):
    found = ops.knn(
        [2.25], LINE, 2, candidates=[5, 2, 0], groups=[0, 0, 7, 0, 0, 0], query_groups=7
    )
    assert found.indices.tolist() == [0, 5]
    assert ops.radius_search([2.25], LINE, [1]).indices.tolist() == [2, 3]


@pytest.mark.parametrize("dtype", ["f2", "f8", "u1", "u8"])
def test_whole_numbers_of_any_type_are_row_numbers(ops, dtype):
    rows = np.array([4, 1], dtype)
    assert ops.knn([0], LINE, 3, exclude=rows).indices.tolist() == [0, 2, 3]
    assert ops.knn([0], LINE, 3, include=rows).indices.tolist() == [1, 4]
    assert ops.knn([0], LINE, 3, candidates=rows).indices.tolist() == [1, 4]
    assert ops.knn([[[0]], [[9]]], [LINE, LINE], 1, lengths=rows).indices.tolist() == [[[0]], [[0]]]


@pytest.mark.parametrize(
    ("queries", "corpus", "filters", "shape"),
    [
        (LINE, LINE, {"include": []}, (6, 0)),
        (LINE, LINE, {"candidates": np.zeros((6, 0))}, (6, 0)),
        (None, LINE, {"groups": [3] * 6}, (6, 0)),
        (None, LINE[None], {"lengths": [0]}, (1, 6, 0)),
        (None, np.zeros((0, 5, 2)), {}, (0, 5, 2)),
        (np.zeros((2, 3, 1)), np.zeros((2, 0, 1)), {}, (2, 3, 0)),
        (np.zeros((2, 0, 1)), np.zeros((2, 3, 1)), {}, (2, 0, 2)),
        (np.zeros((2, 1, 0)), np.zeros((2, 3, 0)), {}, (2, 1, 2)),
    ],
)
def test_empty_shapes(ops, queries, corpus, filters, shape):
    found, indices = ops.knn(queries, corpus, 2, **filters)
    assert found.shape == indices.shape == shape


@pytest.mark.parametrize("self_search", [False, True])
@pytest.mark.parametrize("k", [1, 6, 50])
def test_a_batch_with_lengths(ops, rng, self_search, k):
    corpora, lengths = grid(rng, 4, 20, 3), [17, 0, 1, 5]
    queries = corpora if self_search else grid(rng, 4, 3, 3)
    found, indices = ops.knn(
        None if self_search else queries, corpora, k, lengths=lengths, **SQUARED
    )
    assert found.shape == (*queries.shape[:2], min(k, 17))
    for number, length in enumerate(lengths):
        allowed = np.tile(np.arange(20) < length, (queries.shape[1], 1))
        allowed &= ~np.eye(20, dtype=bool) if self_search else True
        expected = ranked(queries[number], corpora[number], allowed, k)
        width = expected[1].shape[1]
        assert_same((found[number, :, :width], indices[number, :, :width]), expected)
        assert (found[number, :, width:] == np.inf).all()
        assert (indices[number, :, width:] == 20).all()


def assert_like_single_searches(ops, queries, corpora, k, metric):
    found = ops.knn(queries, corpora, k, **metric)
    for number, corpus in enumerate(corpora):
        alone = ops.knn(None if queries is None else queries[number], corpus, k, **metric)
        assert_same([each[number] for each in found], alone)


@pytest.mark.parametrize("metric", METRICS, ids=metric_id)
def test_a_batch_has_the_bits_of_its_searches(cpu_ops, rng, metric):
    for make in HARD_DATA.values():
        dtype, features = rng.choice([F32, np.float64]), rng.choice([1, 2, 3, 5, 16, 17])
        corpora = make(rng, (2 * 70, features)).reshape(2, 70, -1).astype(dtype)
        queries = None if rng.random() < 0.3 else make(rng, (6, features)).reshape(2, 3, -1)
        assert_like_single_searches(cpu_ops, queries, corpora, int(rng.choice([1, 7])), metric)


@pytest.mark.parametrize(
    ("dtype", "size"), [(F32, 1e-44), (F32, 1e-22), (F32, 1e19), ("f8", 1e-162), ("f8", 1e154)]
)
def test_a_batch_at_the_ends_of_the_range(cpu_ops, rng, dtype, size):
    corpora = (rng.standard_normal((2, 90, 3)) * size).astype(dtype)
    for metric in (EUCLIDEAN, SQUARED, {"p": 1}, {"p": np.inf}):
        assert_like_single_searches(cpu_ops, None, corpora, 3, metric)


def test_a_batch_keeps_rows_that_tie_only_once_rounded(cpu_ops, rng):
    corpora = rng.standard_normal((2, 500, 3)).astype(F32) + F32([3e6, 0, 0])
    queries = rng.standard_normal((2, 4, 3)) + np.array([1e8, 0, 0])
    for metric in (EUCLIDEAN, SQUARED, {"p": 1}, {"p": np.inf}):
        assert_like_single_searches(cpu_ops, queries, corpora, 5, metric)


@pytest.mark.parametrize(
    ("shape", "metric"), [((300, 4, 2), COSINE), ((2, 1500, 3), {}), ((2, 300, 200), {})]
)
def test_batches_of_every_form_keep_to_their_scratch(cpu_ops, rng, shape, metric):
    corpora = rng.standard_normal(shape, F32)
    found = Traced(cpu_ops.backend).knn(None, corpora, 2, **metric)
    assert_same([each[-1] for each in found], cpu_ops.knn(None, corpora[-1], 2, **metric))


def test_many_candidates_keep_to_their_scratch(cpu_ops, rng):
    queries, corpus = grid(rng, 300, 2), grid(rng, 5000, 2)
    listed = (np.arange(300)[:, None] + np.arange(0, 4000, 4)).astype(np.int16)
    allowed = np.zeros((300, 5000), bool)
    np.put_along_axis(allowed, listed, True, axis=1)
    found = Traced(cpu_ops.backend).knn(queries, corpus, 3, candidates=listed, **SQUARED)
    assert_same(found, ranked(queries, corpus, allowed, 3))


BATCH = {"queries": None, "corpus": [LINE, LINE]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": [6]}, r"include must be in \[0, 6\), got 6"),
        ({"include": [np.nan]}, "include must hold whole numbers, got nan"),
        ({"include": [1e300]}, r"include must be in \[0, 6\)"),
        ({"include": [True]}, "include must hold integers, got bool"),
        ({"candidates": [1, 2]}, r"candidates must have shape \(2, C\), got \(2,\)"),
        ({"candidates": [[0], [6]]}, r"candidates must be in \[0, 6\), got 6"),
        ({"candidates": [[0, 1], [3, 3]]}, "candidates must be distinct for each query, got 3"),
        ({"groups": [0] * 6}, "groups needs query_groups"),
        ({"query_groups": [0, 0]}, "query_groups needs groups"),
        ({"groups": [0] * 5, "query_groups": [0, 0]}, r"groups must have shape \(6,\)"),
        ({"groups": [0] * 6, "query_groups": [0]}, r"query_groups must have shape \(2,\)"),
        ({"groups": [0.5] * 6, "query_groups": [0, 0]}, "groups must hold integers"),
        ({"groups": [2**64 - 1] * 6, "query_groups": [-1, 0]}, "groups and query_groups must fit"),
        ({"queries": None, "groups": [0] * 6, "query_groups": [0] * 6}, "a self-search takes only"),
        ({"lengths": [6]}, r"lengths goes only with a corpus of shape \(B, N, M\)"),
        ({**BATCH, "queries": LINE}, r"queries must have shape \(2, Q, 1\)"),
        ({**BATCH, "exclude": [1]}, "a batch of corpora, .* takes no filter but lengths"),
        ({**BATCH, "lengths": [6]}, r"lengths must have shape \(2,\), got \(1,\)"),
        ({**BATCH, "lengths": [6, 7]}, r"lengths must be in \[0, 7\), got 7"),
        ({"radius": [1, 2, 3]}, r"radius must have shape \(2,\), got \(3,\)"),
        ({"radius": [1, np.nan]}, "radius must be a number, got nan"),
        ({"radius": 1, "max_neighbors": 0}, "max_neighbors must be at least 1, got 0"),
        ({**BATCH, "radius": 1}, r"corpus must have shape \(N, M\), got \(2, 6, 1\)"),
    ],
)
def test_refusals(client, arguments, message):
    op, size = ("radius_search", {}) if "radius" in arguments else ("knn", {"k": 1})
    with pytest.raises(InvalidArgumentError, match=f"^{op}: {message}"):
        getattr(client, op)(**{"queries": LINE[:2], "corpus": LINE, **size, **arguments})


def test_a_stored_include_lets_no_appended_row_in(client):
    client.put("chosen-corpus", LINE)
    client.put("chosen-rows", [4, 5])
    client.append("chosen-corpus", [[0.0]])
    assert client.knn([0], "chosen-corpus", 9, include="chosen-rows").indices.tolist() == [4, 5]
    for name in ("chosen-corpus", "chosen-rows"):
        client.delete(name)
