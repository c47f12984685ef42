"""The edges of the CUDA searches. Limits are lowered, so that small shapes cross them."""

import collections
import itertools
import math
import types
from dataclasses import replace

import numpy as np
import pytest

from tensorwire_server.core.operand import Operand
from tensorwire_server.ops import registry
from tensorwire_server.ops.pairs import plans as pairs_plans
from tensorwire_server.ops.search import axes, plans
from tensorwire_server.ops.search.cuda import (
    heads,
    joins,
    lists,
    points,
    scan,
    screens,
    searches,
    select,
)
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


def use_sizes(monkeypatch, sizes):
    for module in (plans, pairs_plans):
        monkeypatch.setattr(module, "sizes_of", lambda of_bits, divisor: sizes)


@pytest.fixture(autouse=True)
def screens_at_any_size(monkeypatch):
    monkeypatch.setattr(scan, "FIRST_PAIRS", 1)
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

    def unscreened(ctx, search, loaded, held):
        return screens.Screen(ctx, search)

    def finest(ctx, search, loaded, held):
        return screens.finest(ctx, search, loaded)

    def check(queries, corpus, metric, **filters):
        nearest = run(unscreened, "knn", queries, corpus, 3, **metric, **filters)
        # A radius that some row lies at exactly.
        radius = np.nan_to_num(float(nearest.distances[0, -1]), posinf=math.inf)
        matches = run(unscreened, "radius_search", queries, corpus, radius, **metric, **filters)
        with monkeypatch.context() as patch:
            patch.setattr(points, "MOST_K", 3)
            assert_same(run(unscreened, "knn", queries, corpus, 3, **metric, **filters), nearest)
        for screen in [finest, CHEAPEST][: 1 + (metric in PRODUCT_METRICS)]:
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
    """Up to k = 1,024 a block selects, and from there on `SelectedBest` does."""
    corpus = np.repeat(np.arange(1300, 0, -1, dtype=np.float32), 2)[:, None]
    found = one_cuda.knn(np.float32([[0]]), corpus, k)
    np.testing.assert_array_equal(found.indices[0], np.argsort(corpus[:, 0], kind="stable")[:k])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_selection_tells_apart_what_differs_in_any_digit(one_cuda, rng, monkeypatch, dtype):
    monkeypatch.setattr(select, "BLOCK_K", 1)
    close = 1 + np.arange(100) * np.finfo(dtype).eps
    values = [*close, *-close, *10.0 ** np.arange(-30, 30), *[0] * 40, np.nan, np.inf, -np.inf]
    corpus, queries = rng.permutation(values).astype(dtype)[:, None], dtype([[1], [-1]])
    for k in (2, 50, 120, 302, 303):
        found = one_cuda.knn(queries, corpus, k, **NEG_DOT)
        assert_same(found, in_process("numpy").knn(queries, corpus, k, **NEG_DOT))


def test_a_stage_that_overflows_its_room_is_done_again(one_cuda, rng, monkeypatch):
    """The first stage is the first tile, and all the other rows are nearer."""
    monkeypatch.setattr(select, "BLOCK_K", 1)
    corpus, outcomes, finish = rng.random((2, 700, 1), np.float32), [], lists.SelectedBest.finish
    corpus[:, :128] += 5
    monkeypatch.setattr(
        lists.SelectedBest, "finish", lambda best: outcomes.append(finish(best)) or outcomes[-1]
    )
    for x, y in ((corpus[0, -2:], corpus[0]), (corpus[:, -2:], corpus)):
        monkeypatch.setattr(screens, "COMPACT_FEATURES", 2)
        assert_same(one_cuda.knn(x, y, 3), in_process("numpy").knn(x, y, 3))
    assert outcomes == [False, True] * 2


@pytest.mark.parametrize("rows", [1024, 1025, 4096, 4097])
def test_matches_are_sorted_in_any_number_of_merges(one_cuda, rng, rows):
    corpus = rng.integers(0, 99, (rows, 1)).astype(np.float32)
    found = one_cuda.radius_search(np.float32([[0]]), corpus, 99)
    np.testing.assert_array_equal(found.indices, np.argsort(corpus[:, 0], kind="stable"))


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
    use_sizes(monkeypatch, small)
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
    use_sizes(monkeypatch, Sizes(part_bytes=100 * (8 * features + 48)))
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
        if variant.kernel is screens.BY_CODES:
            seen["pairs", int(named["width"])] += named["height"] * named["tiles"] * 128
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
    monkeypatch.setattr(scan, "JUDGED_PAIRS", 1)
    rows = HARD_DATA[kind](rng, (3002, 32)).astype(np.float32)
    nearest = ops.knn(rows[:2], rows[2:], 1)
    assert_nearest(nearest, rows[:2], rows[2:], 1)
    assert bool(seen.pop("screen_directly", 0)) == gives_way
    assert seen["waits"] == len(["the trial", "distances", "indices"])
    matches = ops.radius_search(rows[:2], rows[2:], nearest.distances[:, 0])
    assert matches.indices.tolist() == nearest.indices[:, 0].tolist()
    assert bool(seen["screen_directly"]) == gives_way


@pytest.mark.parametrize("metric", [EUCLIDEAN, NEG_DOT, {"p": 1}], ids=metric_id)
@pytest.mark.parametrize("room", [None, 1], ids=["sent", "stored on the host"])
def test_a_self_search_compares_each_pair_once(one_cuda, rng, monkeypatch, metric, room):
    corpus, groups = rng.integers(-9, 9, (150, 3)).astype(np.float32), np.arange(150) % 5
    ops = StoredCorpus(one_cuda.backend, room) if room else one_cuda
    radius = -90 if metric is NEG_DOT else 3
    calls = [metric, metric | {"groups": groups}, metric | {"mask": groups > 0}]
    expected = [in_process("numpy").radius_search(None, corpus, radius, **each) for each in calls]
    use_sizes(monkeypatch, Sizes(block_queries=100, tile_pairs=1, listed_pairs=2))
    for options, same in zip(calls, expected, strict=True):
        assert_same(ops.radius_search(None, corpus, radius, **options), same)
        assert len(same.indices) > 32


def test_a_triangle_screens_half_the_pairs_and_codes_the_rows_once(watched, rng, monkeypatch):
    ops, seen = in_process("emulated-reversed"), watched[1]
    use_sizes(monkeypatch, Sizes(block_queries=128, tile_pairs=64, part_bytes=1 << 16))
    monkeypatch.setattr(joins, "LARGE_BLOCK", 1)
    rows = rng.standard_normal((512, 8), np.float32)
    for search in (
        lambda: ops.radius_search(None, rows, 0.1),
        lambda: ops.find_duplicates(rows, 0.1),
    ):
        seen.clear()
        search()
        assert (seen["pairs", 64], seen["code_rows"]) == ((1 + 2 + 3 + 4) * 128 * 128, 1)


@pytest.mark.parametrize("metric", [COSINE, NEG_DOT, {"p": 1}], ids=metric_id)
def test_a_join_with_more_pairs_than_its_list_holds(one_cuda, rng, monkeypatch, metric):
    rows = rng.integers(-2, 3, (200, 3)).astype(np.float32)
    radius, mask = -7 if metric is NEG_DOT else 0.1, np.arange(200) > 130

    def answers(ops):
        yield ops.find_duplicates(rows, radius, **metric)
        yield [ops.radius_count(None, rows, radius, mask=mask, **metric)]
        yield [ops.radius_count(rows[:9], rows, np.arange(9) + radius, **metric)]

    expected = list(answers(in_process("numpy")))
    use_sizes(monkeypatch, Sizes(listed_pairs=16))
    monkeypatch.setattr(scan, "JUDGED_PAIRS", 1)
    np.testing.assert_equal([*map(list, answers(one_cuda))], [*map(list, expected)])


def decaying(rng, rows, features=130, length=12):
    """Their spread falls off along some orthogonal axes, as that of embeddings does."""
    spreads = np.exp(-np.arange(features) / length)
    axes = np.linalg.qr(rng.random((features, features)))[0]
    return (rng.standard_normal((rows, features)) * spreads @ axes).astype(np.float32)


@pytest.fixture
def heads_at_any_size(monkeypatch):
    for limit in ("HEAD_PAIRS", "UNKEPT_HEAD_PAIRS", "CODING_QUERIES"):
        monkeypatch.setattr(screens, limit, 1)
    monkeypatch.setattr(scan, "JUDGED_PAIRS", 1)
    monkeypatch.setattr(scan, "SCORE_COST", 1e-9)
    monkeypatch.setattr(heads, "SAMPLE_ROWS", 128)
    monkeypatch.setattr(axes, "is_large_enough", lambda rows, features: True)


@pytest.fixture
def forced_heads(heads_at_any_size, monkeypatch):
    """Along any axes, times the `skew` that it gives, and whether they pay or not."""
    skew = [1.0]

    def sampled(ctx, corpus, frame):
        matrix = np.linalg.qr(np.random.default_rng(0).random((corpus.shape[1],) * 2))[0]
        matrix = (matrix * skew[0]).astype(np.float32)
        return types.SimpleNamespace(matrix=matrix, error=axes.rotation_error(matrix))

    monkeypatch.setattr(axes.Axes, "sampled", sampled)
    monkeypatch.setattr(screens, "SURVIVOR_COST", 0)
    return skew


@pytest.mark.parametrize(("kind", "metric"), [*zip(HARD_DATA, itertools.cycle(PRODUCT_METRICS))])
def test_heads_change_nothing_on_hard_data(same_as_unscreened, forced_heads, rng, kind, metric):
    rows = HARD_DATA[kind](rng, (300, 67)).astype(rng.choice([np.float32, np.float64]))
    same_as_unscreened(rows[[135, 290]], rows, metric)


@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE, NEG_DOT], ids=metric_id)
def test_heads_allow_for_skewed_axes(one_cuda, forced_heads, monkeypatch, rng, metric):
    """The rows lie along the queries, so the tails' lengths leave the bound no room."""
    queries = rng.standard_normal((2, 70), np.float32)
    corpus = queries[np.arange(300) % 2] * rng.uniform(0.5, 1.5, (300, 1)).astype(np.float32)
    corpus += rng.standard_normal(corpus.shape, np.float32) * (metric is COSINE) / 50
    radii = in_process("numpy").knn(queries, corpus, 75, **metric).distances[:, -1]
    expected = in_process("numpy").radius_search(queries, corpus, radii, **metric).indices
    for forced_heads[0] in (1, 0.5 if metric is NEG_DOT else 30):
        found = one_cuda.radius_search(queries, corpus, radii, **metric)
        np.testing.assert_array_equal(found.indices, expected)
    monkeypatch.setattr(axes, "rotation_error", lambda matrix: 0.0)
    if metric is not COSINE:  # There the tails lie close together, and hide the skew.
        assert len(one_cuda.radius_search(queries, corpus, radii, **metric).indices) < len(expected)


@pytest.mark.usefixtures("heads_at_any_size")
def test_a_trial_takes_a_head_only_where_it_prunes(watched, rng):
    ops, seen = watched
    rows = decaying(rng, 2000)
    for corpus, radius, pays in [
        (rows, 1, True),
        (rows, 3.5, False),
        (rng.random(rows.shape), 1, False),
    ]:
        seen.clear()
        found = ops.forget().radius_search(corpus[-2:], corpus, radius)
        assert_same(found, in_process("numpy").radius_search(corpus[-2:], corpus, radius))
        assert bool(seen["refine_marks"]) == pays
        assert not pays or seen["marks"] < 20


@pytest.mark.usefixtures("forced_heads")
def test_heads_follow_the_corpus(one_cuda, rng):
    ops, corpus, queries = StoredCorpus(one_cuda.backend), decaying(rng, 300), decaying(rng, 2)
    assert not len(ops.radius_search(queries, corpus[:200], 0.1).indices)
    corpus[250] = queries[0]
    assert ops.radius_search(queries, corpus, 0.1).indices.tolist() == [250]
    corpus[150] = queries[1]
    ops.attachments.mark_stale(np.array([150]))
    assert ops.radius_search(queries, corpus, 0.1).indices.tolist() == [250, 150]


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
