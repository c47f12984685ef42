"""Searches large enough for tiles, blocks and threads: their bits, memory and shared passes."""

import numpy as np
import pytest

# The GPU tests are collected without the packages that this needs.
pytest.importorskip("tensorwire_server.backends.cpu.jit")

from tensorwire.call import Call, Stored
from tensorwire.errors import ResourceExhaustedError
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.core.operand import Operand
from tensorwire_server.engine.engine import Engine
from tensorwire_server.engine.sharing import SharedPasses
from tensorwire_server.ops import registry
from tensorwire_server.ops.search import sorting
from tensorwire_server.ops.search.cpu import searches
from tensorwire_server.ops.search.cpu.panels import visiting_order
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.sizes import Sizes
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
from tests.support.in_process import InProcess, Planned, Traced, gate_cancelled_after, most, running
from tests.support.stored import StoredCorpus, TracedStoredCorpus, stored

pytestmark = pytest.mark.usefixtures("no_tree")


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 255, 256, 257, 1025, 5000])
def test_the_visiting_order_has_each_eligible_row_once(rng, rows):
    keep = rng.random(rows) < 0.05
    assert sorted(visiting_order(Filter(rows)).rows()) == list(range(rows))
    assert sorted(visiting_order(Filter(rows, keep)).rows()) == list(np.flatnonzero(keep))


@pytest.mark.parametrize("metric", METRICS, ids=metric_id)
def test_an_answer_ignores_its_companions_and_is_a_prefix(cpu_ops, rng, metric):
    ops = StoredCorpus(cpu_ops.backend)
    for kind in rng.choice(list(HARD_DATA), 3, replace=False):
        corpus = HARD_DATA[kind](rng, (1500, rng.integers(1, 40))).astype(np.float32)
        queries = corpus[:21] + normal(rng, 21, 1) / 100
        whole = ops.forget().knn(queries, corpus, 80, **metric)
        for count in (1, 2, 7):
            some, k = rng.permutation(21)[:count], int(rng.integers(1, 80))
            part = ops.knn(queries[some], corpus, k, **metric)
            assert_same(part, [array[some, :k] for array in whole])


@pytest.mark.parametrize("count", [1, 3, 4, 5, 511, 512, Sizes().block_queries * 2 + 1])
def test_any_number_of_queries_on_any_number_of_threads(cpu_ops, rng, count):
    queries, corpus = normal(rng, count, 3), normal(rng, 300_000 // max(count, 4) + 1, 3)
    result = StoredCorpus(cpu_ops.backend).knn(queries, corpus, 3)
    assert_nearest(result, queries, corpus, 3)
    assert_same(InProcess(Backend(cpu_ops.backend.name, 1)).knn(queries, corpus, 3), result)


def test_self_search_across_blocks(cpu_ops, rng):
    corpus = normal(rng, 700, 2).round(1)
    result = cpu_ops.knn(None, corpus, 2)
    assert_nearest(result, corpus, corpus, 2, allowed=~np.eye(700, dtype=bool))
    found, indices, offsets = cpu_ops.radius_search(None, corpus, 0)
    twins = (corpus[:, None] == corpus).all(-1) & ~np.eye(700, dtype=bool)
    assert not found.any()
    assert_same((indices, np.diff(offsets)), (twins.nonzero()[1], twins.sum(1)))


@pytest.mark.parametrize("features", [1, 15, 16, 17, 127, 1001])
@pytest.mark.parametrize("metric", [EUCLIDEAN, COSINE, NEG_DOT], ids=metric_id)
def test_odd_widths(cpu_ops, rng, metric, features):
    queries, corpus = normal(rng, 6, features), normal(rng, 300_000 // (features + 80), features)
    result = StoredCorpus(cpu_ops.backend).knn(queries, corpus, 5, **metric)
    assert_nearest(result, queries, corpus, 5, metric)


def test_rows_too_wide_for_any_screen(cpu_ops, rng):
    corpus = normal(rng, 4, 2**16 + 1)
    assert_nearest(StoredCorpus(cpu_ops.backend).knn(corpus, corpus, 2), corpus, corpus, 2)


@pytest.mark.parametrize("k", [searches.GUESS_FROM_K - 1, searches.GUESS_FROM_K, 500])
@pytest.mark.parametrize("kind", ["gaussian", "tied", "drifting", "not-finite"])
def test_large_k(cpu_ops, rng, kind, k):
    corpus = HARD_DATA[kind](rng, (9000, 4)).astype(np.float32)
    result = StoredCorpus(cpu_ops.backend).knn(corpus[::1000], corpus, k)
    assert_nearest(result, corpus[::1000], corpus, k)


def test_a_guess_that_falls_short_is_made_good(cpu_ops, rng):
    """The sample begins with the first rows. NaN rows could fill the places that are left."""
    corpus = normal(rng, 4000, 3) + 10
    corpus[:40] -= 10
    corpus[2000:2500] = np.nan
    queries = corpus[[50, 0, 60, 1]]
    assert_nearest(cpu_ops.knn(queries, corpus, 100), queries, corpus, 100)


def test_a_list_longer_than_a_step_of_sorting(cpu_ops, rng):
    corpus = normal(rng, 5 * sorting.SORT_STEP + 9, 1).round(2)
    order = np.argsort(abs(corpus[:, 0]), kind="stable")
    expected = abs(corpus[order, 0]), order
    assert_same(cpu_ops.knn([0], corpus, len(corpus)), expected)
    assert_same(cpu_ops.radius_search([0], corpus, 100)[:2], expected)


@pytest.mark.parametrize("kind", [Traced, TracedStoredCorpus])
@pytest.mark.parametrize(
    ("count", "rows", "features", "k", "dtype", "options"),
    [
        (1, 100_000, 64, 10, "i1", {}),
        (20, 8000, 200, 10, "f2", COSINE),
        (20, 3000, 200, 10, "f8", {"p": 1}),
        (1500, 1000, 4, 2, "f4", {}),
        (40, 6000, 4, 1000, "f4", NEG_DOT),
        (2, 100_000, 1, 50_000, "f4", {"exclude": [1]}),
        (8, 40, 30_000, 3, "u1", {}),
    ],
)
def test_scratch(cpu_ops, rng, kind, count, rows, features, k, dtype, options):
    corpus = rng.integers(0, 100, (rows, features), np.uint8).astype(dtype)
    queries = normal(rng, count, features)
    assert kind(cpu_ops.backend).knn(queries, corpus, k, **options).indices.shape == (count, k)


def test_scratch_when_every_pair_ties(cpu_ops):
    ops, corpus = TracedStoredCorpus(cpu_ops.backend), np.ones((3000, 2), np.float32)
    assert (ops.knn(corpus[:100], corpus, 3).indices == [0, 1, 2]).all()
    assert ops.radius_search(corpus[:100], corpus, 0).offsets[-1] == 300_000


def test_a_narrow_corpus_is_never_widened_whole(cpu_ops, rng):
    corpus = rng.integers(-128, 128, (130_000, 64), np.int8)
    ops = Traced(cpu_ops.backend)
    ops.knn(corpus[:4], corpus, 3)
    assert ops.scratch < corpus.nbytes


@pytest.mark.parametrize("threads", [1, 2, 128])
@pytest.mark.parametrize(("features", "k"), [(2, 1), (384, 10), (384, 1000), (4096, 100)])
def test_a_huge_search_plans_for_bounded_scratch(threads, features, k):
    queries, corpus = (Operand((rows, features), np.dtype("f4")) for rows in (10**4, 10**6))
    plan = registry.plan("knn", {"queries": queries, "corpus": corpus, "k": k})
    assert most(plan, Backend("numba", threads)).nbytes <= 256 << 20


@pytest.mark.slow
def test_ten_thousand_queries_in_a_million_rows(rng):
    corpus = normal(rng, 10**6, 8)
    ops = TracedStoredCorpus(Backend("numba", 2))
    assert (ops.knn(corpus[::100], corpus, 10).indices[:, 0] == np.arange(0, 10**6, 100)).all()
    assert ops.scratch <= 256 << 20


def test_matches_stop_at_the_memory_budget(cpu_ops):
    planned = Planned("radius_search", {"corpus": np.zeros((100_000, 1), "f4"), "radius": 1.0})
    claims = []

    def reserve(nbytes):
        claims.append(nbytes)
        if sum(claims) > 8 << 20:
            raise ResourceExhaustedError("full")

    ctx = planned.context(cpu_ops.backend)
    ctx.reserve = reserve
    with pytest.raises(ResourceExhaustedError), running(ctx):
        planned.plan.run(ctx)
    assert sum(claims) < 16 << 20


def test_a_cancelled_search_stops(cpu_ops):
    """It would take hours to finish."""
    planned = Planned("knn", {"corpus": np.zeros((10**6, 1), np.float32), "k": 1})
    with pytest.raises(CallCancelledError):
        planned.run(cpu_ops.backend, gate=gate_cancelled_after(20))


def test_a_shared_pass_gives_each_call_its_own_answer(cpu_ops, rng):
    corpus, mask = normal(rng, 900, 8), rng.random(900) < 0.5
    common = {"corpus": stored(corpus), "mask": stored(mask), "metric": "cosine"}
    calls = [
        (normal(rng, 8), 3),
        (rng.standard_normal((4, 8)), 16),
        (rng.integers(-9, 9, (1, 8), np.int8), 1),
    ]
    plans = [Planned("knn", {"queries": queries, "k": k, **common}) for queries, k in calls]
    shares = [planned.plan.sharing for planned in plans]
    assert len({share.key for share in shares}) == 1
    with running(plans[0].context(cpu_ops.backend)) as ctx:
        members = [(each.plan.sharing.member, each.context(cpu_ops.backend)) for each in plans]
        answers = shares[0].run(ctx, members)
    for (queries, k), answer in zip(calls, answers, strict=True):
        assert_same(answer.values(), cpu_ops.knn(queries, corpus, k, mask=mask, metric="cosine"))


def test_only_calls_that_differ_in_queries_and_k_share_a_pass(monkeypatch):
    rows, keys, run = np.zeros((500, 2)), [], SharedPasses.run
    monkeypatch.setattr(SharedPasses, "run", lambda *a: keys.append(a[1]) or run(*a))
    engine = Engine(Backend("numpy", 1))
    tensors = {"corpus": rows, "other": rows, "a": rows[:, 0] == 0, "b": rows[:, 0] == 0}
    for name, tensor in (tensors | {"list": np.arange(500)}).items():
        engine.run(Call.of("put", {"name": name, "tensor": tensor}))

    def key(**fields):
        keys.clear()
        engine.run(
            Call.of("knn", {"corpus": Stored("corpus"), "queries": rows[0], "k": 1} | fields)
        )
        return keys[0] if keys else None

    assert key() == key(queries=rows[:3] + 1, k=5) is not None
    others = [{}, {"p": 1}, COSINE, {"corpus": Stored("other")}, {"k": 100}]
    others += [{"mask": Stored("a")}, {"mask": Stored("b")}, {"exclude": Stored("list")}]
    others += [{"mask": tensors["a"]}]
    assert len({key(**fields) for fields in others} - {None}) == len(others)
    assert key(corpus=rows) is key(queries=rows) is key(k=500) is key(queries=None) is None
    engine.close()
