"""bit_hamming, in cdist and both searches."""

import numpy as np
import pytest

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.ops.distance import bits_on_numpy
from tests.ops.search.reference import assert_same
from tests.ops.search.test_chosen_rows import random_filters
from tests.support.in_process import Traced

BITS = {"metric": "bit_hamming"}
# Rows that end inside a word, on one, and on both sides of a chunk and of a register.
ROWS = [("u1", 1), ("u1", 17), ("u1", 48), ("u2", 7), ("u4", 33), ("u8", 1), ("u8", 8)]


def random_bits(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).max, size=shape, dtype=dtype, endpoint=True)


def differing(x, y):
    """From the bits one by one, in the type of the result."""
    a, b = (np.unpackbits(rows.view(np.uint8), axis=-1).astype(float) for rows in (x, y))
    counts = a @ (1 - b).swapaxes(-1, -2) + (1 - a) @ b.swapaxes(-1, -2)
    return counts.astype("f8" if x.itemsize >= 4 else "f4")


def ranked(queries, corpus, k, allowed=True):
    true = differing(queries, corpus)
    true[~np.broadcast_to(allowed, true.shape)] = np.inf
    order = np.argsort(true, kind="stable")[..., : min(k, np.isfinite(true).sum(-1).max())]
    found = np.take_along_axis(true, order, -1)
    return found, np.where(np.isinf(found), corpus.shape[-2], order)


def matches(queries, corpus, radii, most=None, allowed=True):
    found, indices = ranked(queries, corpus, most or len(corpus), allowed)
    inside = (found <= np.reshape(radii, (-1, 1))) & (indices < len(corpus))
    return found[inside], indices[inside], np.r_[0, inside.sum(1).cumsum()]


def check_random_searches(ops, rng, corpus, name=None, times=4, self_share=0.3):
    """``name`` is what ``corpus`` is stored as."""
    held, half = corpus if name is None else name, 4 * corpus[0].nbytes
    for _ in range(times):
        own = rng.random() < self_share
        rows = corpus if own else random_bits(rng, corpus.dtype, 5, corpus.shape[1])
        queries, shape = None if own else rows, (len(rows), len(corpus), own)
        filters, allowed, most = random_filters(rng, *shape, candidates=True)
        k = int(rng.choice([1, 4, 70]))
        found = ops.knn(queries, held, k, **filters, **BITS)
        assert_same(found, ranked(rows, corpus, min(k, most), allowed))
        filters, allowed, _ = random_filters(rng, *shape, candidates=False)
        radii = rng.choice([-np.inf, -0.5, 0, half - 2, half - 0.5, half, np.inf], len(rows))
        most = rng.choice([None, 5])
        found = ops.radius_search(queries, held, radii, max_neighbors=most, **filters, **BITS)
        assert_same(found, matches(rows, corpus, radii, most, allowed))


def test_known_distances(ops):
    assert ops.cdist(np.uint8([[255, 0]]), np.uint8([[15, 1]]), **BITS).tolist() == [[5]]
    # As float64, the first three would be equal.
    rows = np.array([[2**64 - 1], [2**64 - 2], [2**64 - 8], [0]], np.uint64)
    assert ops.cdist(rows[1:2], rows, **BITS).tolist() == [[1, 0, 2, 63]]
    found, indices = ops.knn(rows[1], rows, 4, **BITS)
    assert (found.tolist(), indices.tolist()) == ([0, 1, 2, 63], [1, 0, 2, 3])
    assert ops.radius_search(rows[1], rows, 1, **BITS).indices.tolist() == [1, 0]


@pytest.mark.parametrize(("dtype", "features"), [*ROWS, ("u2", 0)])
def test_cdist(ops, rng, dtype, features):
    for x, y in (((5,), (37,)), ((3,), (2,)), ((2, 1, 3), (3, 17)), ((0,), (4,))):
        x, y = (random_bits(rng, dtype, *shape, features) for shape in (x, y))
        np.testing.assert_array_equal(ops.cdist(x, y, **BITS), differing(x, y), strict=True)


@pytest.mark.parametrize(("dtype", "features"), ROWS)
def test_any_mix_of_filters(ops, rng, dtype, features):
    check_random_searches(ops, rng, random_bits(rng, dtype, 19, features), times=2)


@pytest.mark.parametrize(("dtype", "features"), [("u1", 5), ("u8", 5)])
def test_tiles_and_stages_on_cuda(cuda_ops, rng, dtype, features):
    x, y = random_bits(rng, dtype, 66, features), random_bits(rng, dtype, 1300, features)
    np.testing.assert_array_equal(cuda_ops.cdist(x, y[:130], **BITS), differing(x, y[:130]))
    assert_same(cuda_ops.knn(x[:9], y, 3, **BITS), ranked(x[:9], y, 3))


@pytest.mark.parametrize(("dtype", "features"), ROWS)
def test_tiles_and_stages_within_their_memory(cpu_ops, rng, dtype, features):
    corpus, ops = random_bits(rng, dtype, 3001, features), Traced(cpu_ops.backend)
    check_random_searches(ops, rng, corpus, times=2, self_share=0)
    x = corpus[:40]
    np.testing.assert_array_equal(ops.cdist(x, corpus, **BITS), differing(x, corpus))
    assert_same(ops.knn(x, corpus, 70, **BITS), ranked(x, corpus, 70))
    assert_same(ops.radius_search(x, corpus, np.inf, **BITS), matches(x, corpus, np.inf))


def test_cdist_of_several_tiles(cpu_ops, rng):
    x, y = random_bits(rng, "u1", 300, 3), random_bits(rng, "u1", 7500, 3)
    np.testing.assert_array_equal(cpu_ops.cdist(x, y, **BITS), differing(x, y))


@pytest.mark.parametrize("features", [0, bits_on_numpy.PACKED_BYTES + 1])
def test_rows_that_are_not_packed(ops, rng, features):
    rows = random_bits(rng, "u1", 17, features)
    np.testing.assert_array_equal(ops.cdist(rows[:1], rows, **BITS), differing(rows[:1], rows))
    assert_same(ops.knn(rows[:1], rows, 3, **BITS), ranked(rows[:1], rows, 3))


@pytest.mark.parametrize(("dtype", "features"), [("u1", 3), ("u8", 2)])
def test_a_batch_with_lengths(ops, rng, dtype, features):
    queries, corpora = (random_bits(rng, dtype, 3, rows, features) for rows in (2, 170))
    lengths = np.array([170, 0, 2])
    found = ops.knn(queries, corpora, 4, lengths=lengths, **BITS)
    assert_same(found, ranked(queries, corpora, 4, np.arange(170) < lengths[:, None, None]))


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8"])
def test_counting_without_numpy_2(rng, dtype):
    words = np.append(random_bits(rng, dtype, 500), np.array([0, np.iinfo(dtype).max], dtype))
    assert bits_on_numpy.count_by_halves(words).tolist() == [n.bit_count() for n in words.tolist()]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("i8", "u8", "(x|queries) must be int8, uint8, uint16, uint32 or uint64 .* got int64"),
        ("u1", "f4", "(y|corpus) must be int8, uint8, .* 'bit_hamming', got float32"),
        ("?", "?", "must be int8, uint8, .* got bool"),
        ("u1", "u2", "must have the same type for metric 'bit_hamming', got uint8 and uint16"),
    ],
)
def test_other_types_are_refused(client, first, second, message):
    x, y = np.ones((2, 2), first), np.ones((2, 2), second)
    for op, more in ((client.cdist, ()), (client.knn, (1,)), (client.radius_search, (1,))):
        with pytest.raises(InvalidArgumentError, match=message):
            op(x, y, *more, **BITS)


def test_there_is_no_gradient_and_no_p(client):
    rows = np.ones((2, 2), np.uint8)
    with pytest.raises(InvalidArgumentError, match="cdist_grad: metric 'bit_hamming' has no grad"):
        client.cdist_grad(rows, rows, np.ones((2, 2)), **BITS)
    with pytest.raises(InvalidArgumentError, match="p goes only with"):
        client.cdist(rows, rows, p=1, **BITS)
