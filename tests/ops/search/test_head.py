"""The head of principal axes never changes an answer, and is there just where it pays."""

import numpy as np
import pytest

# The GPU tests are collected without the packages that this needs.
pytest.importorskip("tensorwire_server.backends.cpu.jit")

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart
from tensorwire_server.ops.search import axes
from tensorwire_server.ops.search.bounds import Frame
from tensorwire_server.ops.search.cpu import searches
from tensorwire_server.ops.search.cpu.screens import codes_on_numba, on_numpy
from tensorwire_server.store.attachments import Attachments
from tests.ops.search.reference import (
    COSINE,
    EUCLIDEAN,
    HARD_DATA,
    NEG_DOT,
    assert_same,
    metric_id,
)
from tests.ops.search.test_corpus import InFile, WithCorpus
from tests.support.in_process import InProcess
from tests.support.stored import StoredCorpus

NUMBA, NUMPY = Backend("numba", 2), Backend("numpy", 1)
each_metric = pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE, NEG_DOT], ids=metric_id)


def decaying(rng, shape, length=20):
    """Rows whose spread falls off along some orthogonal axes, as that of embeddings does."""
    spreads = np.exp(-np.arange(shape[1]) / length)
    return rng.standard_normal(shape) * spreads @ np.linalg.qr(rng.random((shape[1],) * 2))[0]


def _with_outliers(rng, shape):
    rows = decaying(rng, shape)
    rows[::13] = rng.standard_normal(rows[::13].shape) * 10 ** rng.uniform(-9, 14)
    rows[5::50] *= 1e20
    return rows


DATA = {
    **HARD_DATA,
    "decaying": decaying,
    "decaying-far": lambda rng, shape: decaying(rng, shape) + 3e5 * rng.random(shape[1]),
    "low-rank": lambda rng, shape: rng.standard_normal((shape[0], 3)) @ rng.random((3, shape[1])),
    "outliers": _with_outliers,
    "repeated": lambda rng, shape: decaying(rng, shape)[rng.integers(20, size=shape[0])],
}


@pytest.fixture
def heads(monkeypatch):
    """The head of each compact copy that is made, or 0 for one that is not rotated."""
    made, unfilled = [], codes_on_numba.CompactCorpus.unfilled

    def noting(part, capacity, frame, found):
        made.append(found.head if found else 0)
        return unfilled(part, capacity, frame, found)

    monkeypatch.setattr(codes_on_numba.CompactCorpus, "unfilled", noting)
    return made


@pytest.fixture
def forced(monkeypatch, heads):
    """Any rows get a head."""
    monkeypatch.setattr(on_numpy, "MIN_SCREENED_STEPS", 0)
    monkeypatch.setattr(axes, "may_have_head", lambda corpus, frame: True)
    monkeypatch.setattr(axes, "_best_head", lambda rotated: 64)
    monkeypatch.setattr(axes, "TRIAL_ROWS", 8)
    monkeypatch.setattr(axes, "FITTED_ROWS_PER_FEATURE", 2)
    yield
    assert set(heads) == {64}


def exactly(op, *arguments, **options):
    """By NumPy's exact routine, for every pair."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_numpy, "MIN_SCREENED_STEPS", np.inf)
        return getattr(InProcess(NUMPY), op)(*arguments, **options)


def check(ops, queries, corpus, k, **options):
    """With one query and with many, and with a radius at which each query has a row exactly."""
    nearest = exactly("knn", queries, corpus, k, **options)
    assert_same(ops.knn(queries, corpus, k, **options), nearest)
    assert_same(ops.knn(queries[0], corpus, k, **options), [each[0] for each in nearest])
    call = queries, corpus, np.nan_to_num(nearest.distances[:, -1])
    assert_same(ops.radius_search(*call, **options), exactly("radius_search", *call, **options))


@pytest.mark.parametrize("kind", DATA)
@each_metric
def test_hard_data(forced, rng, metric, kind):
    for dtype in (np.float32, np.float64):
        corpus = DATA[kind](rng, (500, rng.choice([65, 100, 128, 131]))).astype(dtype)
        # Rows, rows that have moved a little, and points from elsewhere.
        queries = rng.permutation(corpus)[:11]
        queries[4:8] *= 1 + 1e-3 * rng.standard_normal(queries[4:8].shape)
        queries[8:] = rng.standard_normal(queries[8:].shape)
        check(StoredCorpus(NUMBA), queries, corpus, int(rng.choice([1, 7])), **metric)


@each_metric
def test_rows_whose_tails_point_along_the_querys(forced, rng, metric):
    """Cauchy's inequality is then an equation at every stop, and leaves the bound no room."""
    corpus = decaying(rng, (4500, 128), length=40).astype(np.float32)
    queries = rng.standard_normal((3, 128)).astype(np.float32)
    corpus[:300] = queries.repeat(100, axis=0) * rng.uniform(0.999, 1.001, (300, 1))
    check(StoredCorpus(NUMBA), queries, rng.permutation(corpus), 20, **metric)


def test_the_bound_needs_the_whole_length_of_the_rests(forced, monkeypatch, rng):
    corpus, fill = rng.standard_normal((300, 128)), codes_on_numba.CompactCorpus.fill

    def shorter_rests(copy, *arguments):
        fill(copy, *arguments)
        copy.rows[2][:, : codes_on_numba.TAIL] *= 0.99

    assert len(StoredCorpus(NUMBA).radius_search(corpus, corpus, 0).indices) == 300
    monkeypatch.setattr(codes_on_numba.CompactCorpus, "fill", shorter_rests)
    assert len(StoredCorpus(NUMBA).radius_search(corpus, corpus, 0).indices) < 30


@each_metric
def test_the_bound_allows_for_axes_that_are_not_quite_orthogonal(forced, monkeypatch, rng, metric):
    """Rounding skews them far less than this, and the codes' own residuals would hide it."""
    fitted = axes.fitted
    monkeypatch.setattr(axes, "fitted", lambda *a, **k: fitted(*a, **k) * np.float32(skew))
    skew = 0.9 if metric is NEG_DOT else 1.1
    corpus = decaying(rng, (500, 96))
    check(StoredCorpus(NUMBA), corpus[:9], corpus, 7, **metric)
    monkeypatch.setattr(axes, "rotation_error", lambda matrix: 0.0)
    with pytest.raises(AssertionError):
        check(StoredCorpus(NUMBA), corpus[:9], corpus, 7, **metric)


def test_a_rotation_errs_by_less_than_its_bound(rng):
    """Points along an axis, and of equal values, make the roundings of a sum add up."""
    corpus = decaying(rng, (4000, 200)).astype(np.float32)
    part, frame = HostPart(corpus), Frame(np.zeros(200), 1.0, False)
    found = axes.Axes.sampled(Context(NUMBA, 1), part, frame)
    points = np.vstack(
        [corpus[:99], found.matrix.T, np.sign(found.matrix.T), np.full((1, 200), 0.1, "f4")]
    )
    left, _, right = np.linalg.svd(found.matrix.astype(np.float64))
    misses = (
        codes_on_numba._rotated(points, found.blocks) - points.astype(np.float64) @ left @ right
    )
    shares = np.linalg.norm(misses, axis=1) / np.linalg.norm(points, axis=1)
    assert 0 < shares.max() < found.error < 1e-3


@each_metric
def test_it_follows_appends_from_elsewhere_and_row_updates(heads, rng, metric):
    rows, ops = decaying(rng, (9000, 128)).astype(np.float32), StoredCorpus(NUMBA)
    rows[2500:] = rng.standard_normal((6500, 128)) * 0.3
    for count in (1000, 2300, 2500, 2600, 9000):
        changed = np.array([3, count - 20])
        rows[changed] = rng.standard_normal((2, 128))
        ops.attachments.mark_stale(changed)
        check(ops, rows[[3, 4, count - 20, count - 1]] * 1.01, rows[:count], 5, **metric)
    # Too few rows, then enough, and at last most of them lie off the axes.
    assert heads == [0, 64, 0]


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("gaussian", 0),
        ("far", 0),
        ("tied", 0),
        ("decaying", 64),
        ("decaying-far", 64),
        ("low-rank", 64),
        ("outliers", 64),
    ],
)
def test_a_sample_decides(heads, rng, kind, head):
    corpus, ops = DATA[kind](rng, (3200, 192)).astype(np.float32), StoredCorpus(NUMBA)
    ops.knn(corpus[0], corpus, 1)
    assert heads == [head]
    (entry,) = ops.attachments._entries.values()
    copy = entry.attachment
    arrays = *copy.rows, copy.frame.centre, copy.encoding[0], copy.encoding[3]
    assert sum(array.nbytes for array in arrays) <= ops.budget.used < 0.36 * corpus.nbytes


def test_without_memory_to_find_the_axes_there_is_no_head(rng):
    part = HostPart(decaying(rng, (3200, 192)))
    frame = Frame.sampled(part, False)
    for limit, found in ((1 << 20, False), (1 << 30, True)):
        ctx = Context(NUMBA, 1, claims=[Claim(budget := Budget(limit))])
        assert (bool(axes.Axes.sampled(ctx, part, frame)), budget.used) == (found, 0)


@each_metric
def test_rows_in_a_file(heads, rng, metric):
    corpus = decaying(rng, (6000, 128)).astype(np.float32)
    file = InFile(corpus, 0, Attachments(Budget(1 << 30)))
    check(ops := WithCorpus(NUMBA, file), corpus[:5], corpus, 4, **metric)
    before = file.rows_read
    ops.knn(corpus[9], corpus, 4, **metric)
    assert heads == [64]
    assert file.rows_read - before < 6000 * 0.05


@pytest.mark.parametrize(("count", "made"), [(50, []), (60, [0]), (200, [64])])
def test_enough_queries_pay_for_a_copy_of_a_sent_corpus(heads, monkeypatch, rng, count, made):
    corpus = decaying(rng, (1800, 96)).astype(np.float32)
    found = InProcess(NUMBA).knn(corpus[:count], corpus, 3)
    assert heads == made
    monkeypatch.setattr(searches, "in_one_pass", lambda ctx, search: None)
    assert_same(found, InProcess(NUMBA).knn(corpus[:count], corpus, 3))
