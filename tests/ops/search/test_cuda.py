"""The edges of the CUDA searches. Limits are lowered, so that small shapes cross them."""

import collections
import math

import numpy as np
import pytest

from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import registry
from tensorwire_server.ops.search.cuda import screens as screens_on_cuda
from tensorwire_server.ops.search.cuda import searches as on_cuda
from tests.conftest import in_process
from tests.ops.search.reference import (
    COSINE,
    EUCLIDEAN,
    HARD_DATA,
    METRICS,
    NEG_DOT,
    PRODUCT_METRICS,
    assert_nearest,
    assert_same,
    metric_id,
)
from tests.support.device_traced import DeviceTraced
from tests.support.stored import StoredCorpus

ALL_SCREENS = screens_on_cuda.screens
SCREENS = {
    "_by_codes": PRODUCT_METRICS,
    "_by_products": PRODUCT_METRICS,
    "_directly": [metric for metric in METRICS if metric not in (COSINE, NEG_DOT)],
}


@pytest.fixture(autouse=True)
def screens_at_any_size(monkeypatch):
    monkeypatch.setattr(on_cuda, "FIRST_PAIRS", 1)
    for limit in ("COMPACT_VALUES", "COMPACT_FEATURES", "PRODUCT_QUERIES", "PRODUCT_FEATURES"):
        monkeypatch.setattr(screens_on_cuda, limit, 1)


@pytest.fixture(params=["emulated-reversed", pytest.param("gpu", marks=pytest.mark.gpu)])
def same_as_unscreened(request, monkeypatch):
    """Runs both ops through each screen alone, and holds them to the bits that no screen gives."""
    backend = in_process(request.param).backend

    def run(screen, op, *arguments, **options):
        def only(ctx, search):
            if screen is None:
                return [lambda queries: screens_on_cuda._unscreened(ctx, queries)]
            return [make for make in ALL_SCREENS(ctx, search) if make.func.__name__ == screen]

        monkeypatch.setattr(screens_on_cuda, "screens", only)
        ops = StoredCorpus(backend) if screen == "_by_codes" else in_process(request.param)
        return getattr(ops, op)(*arguments, **options)

    def check(queries, corpus, metric, **filters):
        nearest = run(None, "knn", queries, corpus, 3, **metric, **filters)
        # A radius that some row lies at exactly.
        radius = np.nan_to_num(float(nearest.distances[0, -1]), posinf=math.inf)
        matches = run(None, "radius_search", queries, corpus, radius, **metric, **filters)
        for screen in (name for name, metrics in SCREENS.items() if metric in metrics):
            assert_same(run(screen, "knn", queries, corpus, 3, **metric, **filters), nearest)
            found = run(screen, "radius_search", queries, corpus, radius, **metric, **filters)
            assert_same(found, matches)

    return check


@pytest.mark.parametrize("kind", HARD_DATA)
def test_screens_change_nothing_on_hard_data(same_as_unscreened, rng, kind):
    for metric in METRICS:
        dtype = rng.choice([np.float32, np.float64])
        rows = HARD_DATA[kind](rng, (170, rng.choice([1, 3, 16, 17])))
        queries = rng.permutation(rows)[:2].astype(rng.choice([dtype, np.float64]))
        mask = rng.random(len(rows)) < rng.choice([0.5, 1])
        same_as_unscreened(queries, rows.astype(dtype), metric, mask=mask)


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(np.float32, (-44, -36, -20, 19, 37)), (np.float64, (-322, -160, 153, 307))],
)
def test_screens_change_nothing_at_any_scale(same_as_unscreened, rng, dtype, exponents):
    for metric in [*PRODUCT_METRICS, {"p": 3}]:
        for exponent in exponents:
            corpus = rng.standard_normal((90, 5)) * 10.0**exponent
            corpus[::17] = rng.standard_normal((6, 5)) * 10.0 ** rng.choice(exponents)
            scales = 10.0 ** np.array([[exponent], [rng.choice(exponents)]])
            queries = rng.standard_normal((2, 5)) * scales
            same_as_unscreened(queries.astype(dtype), corpus.astype(dtype), metric)


@pytest.mark.parametrize("metric", [*PRODUCT_METRICS, {"p": 1}], ids=metric_id)
def test_screens_keep_rows_that_tie_only_once_rounded(same_as_unscreened, rng, metric):
    corpus = rng.standard_normal((300, 4)).astype(np.float32) + np.float32([3e6, 0, 0, 0])
    same_as_unscreened(rng.standard_normal((2, 4)) + np.array([1e8, 0, 0, 0]), corpus, metric)


@pytest.mark.parametrize("metric", PRODUCT_METRICS, ids=metric_id)
def test_screens_allow_for_what_a_query_loses_to_its_codes(same_as_unscreened, rng, metric):
    """The rows' codes are exact, and they differ only where the query's codes are 0."""
    corpus = rng.integers(-1, 2, (300, 8)).astype(np.float32)
    queries = rng.uniform(-1, 1, (2, 8)).astype(np.float32)
    queries[:, 0] = 300
    same_as_unscreened(queries, corpus, metric)


@pytest.mark.parametrize(("queries", "rows", "features"), [(64, 162, 128), (65, 163, 129)])
def test_tile_edges(cuda_ops, rng, queries, rows, features):
    """The first tile has 34 rows, so the second fills a block, or just spills over."""
    x, y = (rng.standard_normal((count, features), np.float32) for count in (queries, rows))
    stored = StoredCorpus(cuda_ops.backend)
    for ops, metric in ((stored, EUCLIDEAN), (cuda_ops, COSINE), (cuda_ops, {"p": 1})):
        assert_nearest(ops.knn(x, y, 1, **metric), x, y, 1, metric)


@pytest.mark.parametrize("k", [1, 127, 128, 129, 640, 641, 2500])
def test_any_k_when_every_row_beats_those_before_it(cuda_ops, rng, k):
    """Shortlists fill again and again. From k = 641 they no longer fit in shared memory."""
    corpus = np.repeat(np.arange(1300, 0, -1, dtype=np.float32), 2)[:, None]
    queries = np.float32([[0]])
    found = cuda_ops.knn(queries, corpus, k)
    np.testing.assert_array_equal(found.indices[0], np.argsort(corpus[:, 0], kind="stable")[:k])


@pytest.mark.parametrize("metric", [EUCLIDEAN, NEG_DOT, {"p": 1}], ids=metric_id)
@pytest.mark.parametrize("stored", [False, True])
def test_groups_strips_and_overflowing_lists(cuda_ops, rng, monkeypatch, metric, stored):
    corpus = HARD_DATA["drifting"](rng, (300, 5)).astype(np.float16)
    queries, mask = corpus[-7:], np.arange(300) % 50 > 9
    calls = [("knn", queries, corpus, 4), ("radius_search", queries, corpus, 25.0)]
    calls += [("knn", None, corpus[:20], 2), ("radius_search", None, corpus[:20], 3.0)]

    def answers():
        for op, x, y, size in calls:
            ops = StoredCorpus(cuda_ops.backend) if stored else cuda_ops
            yield getattr(ops, op)(x, y, size, mask=mask[: len(y)], **metric)

    expected = list(answers())
    assert_nearest(expected[0], queries, corpus, 4, metric, mask)
    monkeypatch.setattr(on_cuda, "GROUP_QUERIES", 4)
    monkeypatch.setattr(on_cuda, "LIST_PAIRS", 200)
    monkeypatch.setattr(on_cuda, "TRAVELLING_BYTES", 1500)
    monkeypatch.setattr(screens_on_cuda, "STRIP_BYTES", 2000)
    for found, whole in zip(answers(), expected, strict=True):
        assert_same(found, whole)


def test_codes_follow_the_corpus(cuda_ops, rng):
    ops, corpus = StoredCorpus(cuda_ops.backend), rng.standard_normal((300, 20), np.float32)
    queries = rng.standard_normal((2, 20), np.float32)
    ops.knn(queries, corpus[:200], 2)
    corpus[250] = queries[0]
    assert ops.knn(queries, corpus, 1).indices[0] == 250
    corpus[150] = queries[1]
    ops.attachments.mark_stale(np.array([150]))
    assert ops.knn(queries, corpus, 1).indices.tolist() == [[250], [150]]


@pytest.fixture
def watched(monkeypatch):
    """A stored corpus on the emulator, and a count of launches, scores and waits by name."""
    backend, seen = in_process("emulated-reversed").backend, collections.Counter()
    launch, to_host = backend.launch, backend.to_host

    def launching(variant, grid, block, arguments):
        seen[variant.kernel.name] += 1
        if variant.kernel is on_cuda.SCORE:
            seen["scores"] += int(arguments[-3].sum())
        launch(variant, grid, block, arguments)

    monkeypatch.setattr(backend, "launch", launching)
    monkeypatch.setattr(backend, "to_host", lambda array: seen.update(["waits"]) or to_host(array))
    return StoredCorpus(backend), seen


@pytest.mark.parametrize("metric", [*PRODUCT_METRICS, {"p": 1}], ids=metric_id)
@pytest.mark.parametrize("shift", [0, 1000])
def test_screens_prune_and_few_queries_never_wait(watched, rng, metric, shift):
    ops, seen = watched
    rows = rng.standard_normal((5002, 32), np.float32) + np.float32(shift)
    ops.knn(rows[:2], rows[2:], 3, **metric)
    assert seen["scores"] < 500
    assert bool(seen["screen_codes"]) == (metric in PRODUCT_METRICS)
    assert seen["waits"] == len(["distances", "indices"])


def test_a_loose_screen_gives_way(watched, rng, monkeypatch):
    ops, seen = watched
    monkeypatch.setattr(on_cuda, "LIST_PAIRS", 2000)
    rows = HARD_DATA["clustered"](rng, (5002, 32)).astype(np.float32)
    assert_nearest(ops.knn(rows[:2], rows[2:], 1), rows[:2], rows[2:], 1)
    assert seen.keys() >= {"screen_codes", "screen_products", "screen_directly"}
    assert seen["scores"] < 800


@pytest.mark.parametrize("metric", [COSINE, {"p": 1}], ids=metric_id)
@pytest.mark.parametrize(("queries", "rows", "features"), [(30, 3000, 4), (2, 200, 600)])
def test_scratch(rng, metric, queries, rows, features):
    ops = DeviceTraced(in_process("emulated-reversed").backend)
    x, y = rng.random((queries, features)), rng.integers(0, 99, (rows, features), np.int8)
    ops.knn(x, y, 2, **metric)
    assert ops.scratch > ops.SLACK
    ops.radius_search(x, y, 0.01, **metric)


@pytest.mark.parametrize(("queries", "features", "k"), [(10_000, 384, 10), (4096, 4096, 1000)])
def test_scratch_is_bounded(queries, features, k):
    x, y = (Operand((rows, features), np.dtype("f4")) for rows in (queries, 10**7))
    plan = registry.plan("knn", {"queries": x, "corpus": y, "k": k})
    assert plan.scratch_on(in_process("emulated").backend) <= 256 << 20
