"""A cached plan serves the calls that it fits, and never one that it does not."""

from contextlib import closing

import numpy as np
import pytest

import tensorwire
from tensorwire.call import Call, Stored
from tensorwire_server.assembly import assemble
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.caller import ANYONE
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.operand import Operand
from tensorwire_server.engine import planner, program
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.registry import internal
from tensorwire_server.settings import EngineSettings
from tests.store.harness import nearest, whole_numbers

MIB = 1 << 20


@pytest.fixture
def engine():
    with closing(assemble(EngineSettings(backend="numpy", threads=2, memory_limit=64 * MIB))) as it:
        yield it


@pytest.fixture
def planned(monkeypatch):
    """The ops that have been planned."""
    ops, plan_step = [], planner.plan_step
    monkeypatch.setattr(
        planner, "plan_step", lambda step, *rest: ops.append(step.op) or plan_step(step, *rest)
    )
    return ops


def call(engine, op, **fields):
    return engine.run(Call.of(op, fields))[0]


def assert_search(engine, queries, corpus, k=5, **more):
    found = call(
        engine, "knn", queries=queries, corpus=Stored("c"), k=k, metric="sqeuclidean", **more
    )
    distances, indices = nearest(queries, corpus, k)
    np.testing.assert_array_equal(found["distances"], distances.astype(corpus.dtype), strict=True)
    np.testing.assert_array_equal(found["indices"], indices)


def test_calls_that_differ_only_in_values_share_a_plan(engine, planned, rng):
    for x, y in rng.standard_normal((3, 2, 5, 3)):
        np.testing.assert_allclose(call(engine, "cross", x=x, y=y)["result"], np.cross(x, y))
    assert planned == ["cross"]


def test_arguments_that_are_equal_but_not_the_same_give_the_same_bits(engine):
    x = np.ones((1, 1))
    results = [call(engine, "matmul", x=x, y=x, alpha=zero)["result"] for zero in (-0.0, 0.0)]
    assert results[0].tobytes() == results[1].tobytes() == bytes(8)


def test_a_search_sees_every_append_and_is_seldom_planned_again(engine, planned, rng):
    corpus, queries = whole_numbers(rng, 3000, 4), whole_numbers(rng, 2, 4)
    call(engine, "put", name="c", tensor=corpus[:2])
    for rows in range(2, 3000, 50):
        assert_search(engine, queries, corpus[:rows])
        call(engine, "append", name="c", values=corpus[rows : rows + 50])
    assert 2 <= planned.count("knn") <= 10


def test_a_mask_that_an_append_has_outgrown_is_refused(engine, rng):
    corpus, mask = whole_numbers(rng, 100, 4), np.ones(100, bool)
    call(engine, "put", name="c", tensor=corpus)
    assert_search(engine, corpus[:1], corpus, mask=mask)
    call(engine, "append", name="c", values=corpus[:1])
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"mask must have shape \(101,\)"):
        assert_search(engine, corpus[:1], corpus, mask=mask)


def test_any_other_op_is_planned_again_after_an_append(engine):
    for rows in range(1, 4):
        call(engine, "append", name="c", values=np.ones((1, 2)))
        assert call(engine, "transpose", x=Stored("c"))["result"].shape == (2, rows)


def test_a_tensor_that_is_replaced_by_another_type_or_length_has_its_own_plan(engine, rng):
    corpus = whole_numbers(rng, 50, 4)
    for other in (corpus, corpus.astype(np.float64), corpus[:3], corpus):
        call(engine, "put", name="c", tensor=other)
        assert_search(engine, corpus[:2], other)
    call(engine, "put", name="c", tensor=corpus[:, :3])
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"must have shape \(Q, 3\)"):
        assert_search(engine, corpus[:2], corpus)


def test_a_changed_filter_or_collection_shares_the_plan_but_not_the_rows(client):
    docs = client.create_collection("planned", 1)
    try:
        docs.upsert(range(10), np.arange(10)[:, None], fields={"n": range(10)})
        for least in (0, 4, 8, 4, 10):
            hits = docs.search([0], 3, where={"n": {"$gte": least}})
            assert hits.ids.tolist() == list(range(least, 10))[:3]
        client.delete_collection("planned")
        docs = client.create_collection("planned", 1, metric="neg_dot")
        docs.upsert(range(10), np.arange(10)[:, None], fields={"n": range(10)})
        assert docs.search([1], 3, where={"n": {"$gte": 4}}).ids.tolist() == [9, 8, 7]
    finally:
        client.delete_collection("planned")


@internal
def report_workspace(x: Operand) -> Plan:
    """Each thread would like 2 MiB, and the op has to have 1 MiB more."""
    return Plan(
        {},
        lambda ctx: {"sizes": (ctx.threads, ctx.tile_divisor)},
        scratch=MIB,
        tile_scratch=lambda divisor: {"thread_scratch": 2 * MIB // divisor, "gpu_scratch": 0},
    )


def test_the_same_plan_gets_less_workspace_as_the_budget_fills(engine, planned):
    granted = []
    for stored in (0, 60, 62.25, 62.95):
        engine.store.budgets[0].stored = int(stored * MIB)
        granted.append(call(engine, "report_workspace", x=np.zeros(1))["sizes"])
    assert granted == [(2, 1), (2, 2), (1, 4), (1, 64)]
    engine.store.budgets[0].stored = 63 * MIB
    with pytest.raises(tensorwire.ResourceExhaustedError, match="stored tensors take 66,060,288"):
        call(engine, "report_workspace", x=np.zeros(1))
    assert planned.count("report_workspace") == 1


def test_the_cache_is_bounded(engine, planned, monkeypatch):
    monkeypatch.setattr(program, "MAX_CACHED_SIZE", 20)
    for length in (*range(1, 31), 30, 1):
        call(engine, "max_abs", x=np.ones(length))
    assert len(planned) == 31


def test_a_call_that_was_let_in_is_not_refused_for_wanting_more_workspace_later(engine):
    budget = engine.store.budgets[0]
    call(engine, "put", name="c", tensor=np.zeros(1))
    budget.stored += 63 * MIB - 40_000
    execution = engine.begin(
        Call.of("report_workspace", {"x": Stored("c")}), Cancellation(), ANYONE
    )
    with closing(execution), Claim(budget) as others:
        execution.prepare()
        execution.reserve()
        budget.stored -= 63 * MIB - 40_000
        call(engine, "put", name="c", tensor=np.ones(1))
        others.resize(budget.limit - budget.used)
        assert execution.run() == [{"sizes": (1, 64)}]
