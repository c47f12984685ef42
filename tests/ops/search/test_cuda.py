"""The edges of the CUDA searches. Limits are lowered, so that small shapes cross them."""

import collections
import math
from dataclasses import replace

import numpy as np
import pytest

from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import registry
from tensorwire_server.ops.search import plans
from tensorwire_server.ops.search.cuda import points, screens, searches, select
from tensorwire_server.ops.search.sizes import Sizes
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
from tests.support.in_process import most
from tests.support.stored import StoredCorpus

CHEAPEST = screens.cheapest


@pytest.fixture(autouse=True)
def screens_at_any_size(monkeypatch):
    monkeypatch.setattr(searches, "FIRST_PAIRS", 1)
    monkeypatch.setattr(select, "SCORING_BLOCKS", 4)
    for limit in ("COMPACT_VALUES", "COMPACT_FEATURES", "PRODUCT_QUERIES", "POINT_QUERIES"):
        monkeypatch.setattr(screens, limit, 1)
    monkeypatch.setattr(points, "MOST_K", 0)


@pytest.fixture(params=["emulated-reversed", pytest.param("gpu", marks=pytest.mark.gpu)])
def one_cuda(request):
    return in_process(request.param)


@pytest.fixture
def same_as_unscreened(one_cuda, monkeypatch):
    """Runs both ops through each screen alone, and holds them to the bits that no screen gives."""

    def run(screen, op, *arguments, **options):
        monkeypatch.setattr(screens, "cheapest", screen)
        ops = StoredCorpus(one_cuda.backend) if screen is CHEAPEST else one_cuda
        return getattr(ops, op)(*arguments, **options)

    def unscreened(ctx, search, loaded):
        return screens.Screen(ctx, search)

    def check(queries, corpus, metric, **filters):
        nearest = run(unscreened, "knn", queries, corpus, 3, **metric, **filters)
        # A radius that some row lies at exactly.
        radius = np.nan_to_num(float(nearest.distances[0, -1]), posinf=math.inf)
        matches = run(unscreened, "radius_search", queries, corpus, radius, **metric, **filters)
        with monkeypatch.context() as patch:
            patch.setattr(points, "MOST_K", 3)
            assert_same(run(unscreened, "knn", queries, corpus, 3, **metric, **filters), nearest)
        for screen in [screens.finest, CHEAPEST][: 1 + (metric in PRODUCT_METRICS)]:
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
            corpus = rng.standard_normal((187, 5)) * 10.0**exponent
            corpus[::17] = rng.standard_normal((11, 5)) * 10.0 ** rng.choice(exponents)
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


@pytest.mark.parametrize(
    ("queries", "rows", "features"), [(16, 256, 64), (17, 161, 65), (65, 130, 5), (129, 129, 4)]
)
def test_tile_edges(cuda_ops, rng, queries, rows, features):
    """The first stage is one tile, so the second fills another, or just spills over."""
    x, y = (rng.standard_normal((count, features), np.float32) for count in (queries, rows))
    stored = StoredCorpus(cuda_ops.backend)
    for ops, metric in ((stored, EUCLIDEAN), (cuda_ops, COSINE), (cuda_ops, {"p": 1})):
        found = ops.radius_search(x, y, 0.6 if metric is COSINE else features**0.5, **metric)
        expected = in_process("numpy").radius_search(
            x, y, 0.6 if metric is COSINE else features**0.5, **metric
        )
        np.testing.assert_array_equal(found.indices, expected.indices)
    assert_nearest(stored.knn(x[:17], y, 1), x[:17], y, 1)


@pytest.mark.parametrize("k", [1, 128, 1023, 1024, 1025, 2500])
def test_any_k_among_ties_in_sorted_rows(one_cuda, k):
    """Up to k = 1,024 a block selects, and from there on the whole card sorts."""
    corpus = np.repeat(np.arange(1300, 0, -1, dtype=np.float32), 2)[:, None]
    found = one_cuda.knn(np.float32([[0]]), corpus, k)
    np.testing.assert_array_equal(found.indices[0], np.argsort(corpus[:, 0], kind="stable")[:k])


def test_a_queue_that_fills_again_and_again(one_cuda, monkeypatch):
    """Equal rows all pass any screen, and one block takes them all."""
    monkeypatch.setattr(select, "SCORING_BLOCKS", 1)
    corpus = np.ones((2500, 2), np.float32)
    assert one_cuda.knn(corpus[:1], corpus, 3).indices.tolist() == [[0, 1, 2]]
    found = one_cuda.radius_search(corpus[:1], corpus, 0.0)
    np.testing.assert_array_equal(found.indices, np.arange(2500))


@pytest.mark.parametrize("metric", [EUCLIDEAN, NEG_DOT, {"p": 1}], ids=metric_id)
@pytest.mark.parametrize("room", ["sent", "for all", "for the codes", "for nothing"])
def test_blocks_strips_and_rows_on_the_host(one_cuda, rng, monkeypatch, metric, room):
    corpus = HARD_DATA["drifting"](rng, (280, 60)).astype(np.float16)
    queries, mask, groups = corpus[-3:], np.arange(280) % 50 > 9, np.arange(280) % 4
    radius = float(one_cuda.knn(queries, corpus, 30, **metric).distances[1, -1])
    by_group = {"groups": groups, "query_groups": groups[:3]}
    calls = [
        ("knn", queries, corpus, 4, {"mask": mask}),
        ("knn", queries, corpus, 4, {"candidates": np.arange(270).reshape(90, 3).T, "mask": mask}),
        ("radius_search", queries, corpus, radius, by_group),
        ("radius_search", queries, corpus, radius, {"max_neighbors": 20, "mask": mask}),
        ("knn", None, corpus[:5], 2, {}),
    ]

    def answers(limit):
        for op, x, y, size, options in calls:
            ops = StoredCorpus(one_cuda.backend, limit) if limit else one_cuda
            yield getattr(ops, op)(x, y, size, **options, **metric)

    expected = list(answers(None))
    assert_nearest(expected[0], queries, corpus, 4, metric, mask)
    small = replace(Sizes(), block_queries=2, tile_pairs=1, part_bytes=90_000, listed_pairs=2)
    monkeypatch.setattr(plans, "Sizes", lambda: small)
    monkeypatch.setattr(searches, "LARGEST_BLOCK", 2)
    monkeypatch.setattr(screens, "CODING_QUERIES", 1)
    monkeypatch.setattr(select, "BLOCK_K", 10)
    limit = {"sent": None, "for all": 1 << 20, "for the codes": corpus.nbytes - 1, "for nothing": 1}
    for found, whole in zip(answers(limit[room]), expected, strict=True):
        assert_same(found, whole)


@pytest.mark.parametrize("features", [1, 4, 5, 8])
@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_a_thread_to_each_point_gives_the_same_bits(one_cuda, rng, monkeypatch, features, p):
    clouds = rng.standard_normal((3, 140, features), np.float32)
    clouds[:, 40:50], clouds[0, 7], clouds[0, 9, 0] = clouds[:, :10], np.nan, np.inf
    cloud, queries, groups = clouds[0], clouds[:, 3:11], np.arange(140) % 3
    filters = {"mask": rng.random(140) < 0.8, "groups": groups, "query_groups": groups[:8]}

    def answers():
        yield one_cuda.knn(queries, clouds, 5, p=p, lengths=[140, 2, 129])
        yield one_cuda.knn(None, clouds[:, :4], 16, p=p)
        yield StoredCorpus(one_cuda.backend, 1).knn(queries[0], cloud, 16, p=p, **filters)
        yield one_cuda.radius_search(queries[1], cloud, features / 3, p=p, max_neighbors=4)

    expected = list(answers())
    monkeypatch.setattr(points, "MOST_K", 16)
    monkeypatch.setattr(select, "SCORE", None)
    monkeypatch.setattr(plans, "Sizes", lambda: Sizes(part_bytes=100 * (8 * features + 48)))
    for found, same in zip(answers(), expected, strict=True):
        assert_same(found, same)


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
    """A stored corpus on the emulator, and a count of launches by name, of marks and of waits."""
    backend, seen = in_process("emulated-reversed").backend, collections.Counter()
    launch, to_host = backend.launch, backend.to_host

    def launching(variant, grid, block, arguments):
        seen[variant.kernel.name] += 1
        named = dict(zip((each.name for each in variant.parameters), arguments, strict=True))
        if variant.kernel is select.SCORE and named["marks"] is not None:
            marks = np.unpackbits(
                named["marks"].memory[: grid[1] * 4 * named["tiles"]].view(np.uint8)
            )
            seen["marks"] += int(marks.sum())
        launch(variant, grid, block, arguments)

    monkeypatch.setattr(backend, "launch", launching)
    monkeypatch.setattr(backend, "to_host", lambda array: seen.update(["waits"]) or to_host(array))
    return StoredCorpus(backend), seen


@pytest.mark.parametrize("metric", [*PRODUCT_METRICS, {"p": 1}], ids=metric_id)
@pytest.mark.parametrize("shift", [0, 1000])
def test_screens_prune(watched, rng, metric, shift):
    ops, seen = watched
    rows = rng.standard_normal((2562, 32), np.float32) + np.float32(shift)
    ops.knn(rows[:2], rows[2:], 3, **metric)
    assert 0 < seen["marks"] < 300
    assert bool(seen["screen_codes"]) == (metric in PRODUCT_METRICS)


def test_screens_prune_sorted_rows(watched):
    """Taken in their order, every row would beat all those before it."""
    ops, seen = watched
    ops.knn(np.float32([[0]]), np.arange(1 << 15, 0, -1, dtype=np.float32)[:, None], 1, p=1)
    assert 0 < seen["marks"] < 1 << 12


@pytest.mark.parametrize(("kind", "gives_way"), [("clustered", True), ("gaussian", False)])
def test_codes_that_are_too_coarse_give_way(watched, rng, monkeypatch, kind, gives_way):
    ops, seen = watched
    monkeypatch.setattr(searches, "JUDGED_PAIRS", 1)
    rows = HARD_DATA[kind](rng, (3002, 32)).astype(np.float32)
    nearest = ops.knn(rows[:2], rows[2:], 1)
    assert_nearest(nearest, rows[:2], rows[2:], 1)
    assert bool(seen.pop("screen_directly", 0)) == gives_way
    assert seen["waits"] == len(["the trial", "distances", "indices"])
    matches = ops.radius_search(rows[:2], rows[2:], nearest.distances[:, 0])
    assert matches.indices.tolist() == nearest.indices[:, 0].tolist()
    assert bool(seen["screen_directly"]) == gives_way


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
    assert most(plan, in_process("emulated").backend).nbytes <= 256 << 20
