"""No search waits for what is derived: the engine builds it in the background."""

import collections
import sys
import threading

import numpy as np
import pytest

pytest.importorskip("tensorwire_server.backends.cpu.jit")

import tensorwire
from tensorwire.call import Call, Stored
from tensorwire_server.backends.cpu.deferred import DeferredNumba
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Budget
from tensorwire_server.engine import builder
from tensorwire_server.engine.engine import Engine
from tensorwire_server.ops.search.cpu import panels, searches
from tensorwire_server.ops.search.cpu.screens.codes_on_numba import CompactCorpus
from tensorwire_server.ops.search.cpu.tree import on_numba as tree
from tensorwire_server.store.store import Store
from tests.ops.search.reference import assert_same
from tests.support.in_process import BUILDER, InProcess, wait_for_every_builder

NUMBA, NUMPY = Backend("numba", 2), Backend("numpy", 1)


@pytest.fixture
def engine():
    engine = Engine(NUMBA, Store([Budget(1 << 30)]))
    yield engine
    engine.close()
    assert BUILDER not in {thread.name for thread in threading.enumerate()}


@pytest.fixture
def filled(monkeypatch):
    """The rows that each thread has encoded. They pause while ``may_go_on`` is clear."""
    rows, fill = collections.Counter(), CompactCorpus.fill
    rows.started, rows.may_go_on = threading.Event(), threading.Event()
    rows.may_go_on.set()

    def counted(copy, ctx, part, some):
        rows.started.set()
        while not rows.may_go_on.wait(0.01):
            ctx.check()
        rows[threading.current_thread().name] += len(part.read(some))
        fill(copy, ctx, part, some)

    monkeypatch.setattr(CompactCorpus, "fill", counted)
    return rows


def write(engine, op, **fields):
    engine.run(Call.of(op, {"name": "corpus", **fields}))


def check(engine, queries, corpus):
    found = engine.run(Call.of("knn", {"queries": queries, "corpus": Stored("corpus"), "k": 3}))
    assert_same(found[0].values(), InProcess(NUMPY).knn(queries, corpus, 3))


def test_searches_go_on_while_the_copy_is_built(engine, filled, rng):
    corpus = rng.standard_normal((40_000, 64), np.float32)
    write(engine, "put", tensor=corpus)
    filled.may_go_on.clear()
    for count in (1, 1, 20):
        check(engine, corpus[:count] + 1, corpus)
        assert filled.started.wait(300)
    filled.may_go_on.set()
    engine.builder.wait()
    check(engine, corpus[:2], corpus)
    assert filled == {BUILDER: 40_000}


def test_rows_that_the_copy_lacks_are_found(engine, filled, rng):
    corpus = rng.standard_normal((21_003, 64), np.float32)
    write(engine, "put", tensor=corpus[:20_001])
    check(engine, corpus[0], corpus[:20_001])
    engine.builder.wait()
    filled.may_go_on.clear()
    write(engine, "append", values=corpus[20_001:])
    check(engine, corpus[[5, 20_000, 20_001, 21_002]], corpus)
    call = {"queries": corpus[[20_000, 20_001, 21_002]], "corpus": Stored("corpus"), "radius": 1.0}
    assert engine.run(Call.of("radius_search", call))[0]["indices"].tolist() == [
        20_000,
        20_001,
        21_002,
    ]
    filled.may_go_on.set()
    engine.builder.wait()
    assert filled == {BUILDER: 21_003}


@pytest.mark.parametrize(("changed", "thread"), [(10, "MainThread"), (9000, BUILDER)])
def test_a_search_derives_only_a_few_changed_rows_itself(engine, filled, rng, changed, thread):
    corpus = rng.standard_normal((20_000, 64), np.float32)
    write(engine, "put", tensor=corpus)
    check(engine, corpus[0], corpus)
    engine.builder.wait()
    filled.clear()
    rows = rng.permutation(20_000)[:changed]
    corpus[rows] = rng.standard_normal((changed, 64))
    write(engine, "set_rows", indices=rows, values=corpus[rows])
    for _ in range(2):
        check(engine, corpus[rows[:2]], corpus)
        engine.builder.wait()
    assert filled == {thread: changed}


def test_the_builder_leaves_a_copy_to_a_search_that_makes_it(engine, filled, rng):
    corpus = rng.standard_normal((40_000, 64), np.float32)
    write(engine, "put", tensor=corpus)
    check(engine, corpus[:60], corpus)
    engine.builder.wait()
    assert filled["MainThread"] > 0
    assert filled.total() == 40_000


def test_closing_ends_a_build(engine, filled, rng):
    corpus = rng.standard_normal((20_000, 64), np.float32)
    write(engine, "put", tensor=corpus)
    filled.may_go_on.clear()
    check(engine, corpus[0], corpus)
    assert filled.started.wait(300)
    engine.close()
    assert not filled


def test_a_tensor_that_is_deleted_meanwhile_gives_all_its_memory_back(engine, filled, rng):
    corpus = rng.standard_normal((40_000, 64), np.float32)
    write(engine, "put", tensor=corpus)
    filled.may_go_on.clear()
    check(engine, corpus[0], corpus)
    assert filled.started.wait(300)
    write(engine, "delete")
    filled.may_go_on.set()
    engine.builder.wait()
    assert filled[BUILDER] < 40_000
    assert engine.store.budgets[0].used == 0


def test_nothing_is_built_beyond_the_budget(filled, rng):
    corpus = rng.standard_normal((200_000, 64), np.float32)
    engine = Engine(NUMBA, Store([Budget(corpus.nbytes + (12 << 20))]))
    call = Call.of("put", {"name": "corpus", "tensor": corpus})
    call.owns_arrays = True  # There is no room for a copy.
    engine.run(call)
    check(engine, corpus[0], corpus)
    engine.builder.wait()
    engine.close()
    assert not filled


def test_the_first_search_starts_the_tree(engine, monkeypatch, rng):
    builders, build = [], tree.build
    monkeypatch.setattr(
        tree, "build", lambda *a: builders.append(threading.current_thread().name) or build(*a)
    )
    corpus = rng.standard_normal((100_000, 3), np.float32)
    write(engine, "put", tensor=corpus)
    for _ in range(2):
        check(engine, corpus[0], corpus)
        engine.builder.wait()
    assert builders == [BUILDER]


def test_a_collection_is_prepared_when_it_is_written_and_when_it_is_loaded(filled, rng, tmp_path):
    vectors = rng.standard_normal((17_010, 64), np.float32)
    with tensorwire.embedded(data_dir=tmp_path, backend="numba") as client:
        collection = client.create_collection("docs", 64, metric="cosine")
        for rows in (range(17_000), range(17_000, 17_010)):
            collection.upsert(rows, vectors[rows])
            wait_for_every_builder()
            assert filled == {BUILDER: rows.stop}
    with tensorwire.embedded(data_dir=tmp_path, backend="numba") as client:
        wait_for_every_builder()
        assert client.collection("docs").search(vectors[-1], 1).ids == [17_009]
    assert filled == {BUILDER: 2 * 17_010}


def test_closing_starts_nothing_that_was_still_to_come(monkeypatch, rng):
    prepared = []
    monkeypatch.setattr(builder, "WRITE_DELAY_SECONDS", 1000)
    monkeypatch.setattr(searches, "prepare", lambda *a, **k: prepared.append(1))
    with tensorwire.embedded(backend="numba") as client:
        client.create_collection("docs", 64).upsert(range(17_000), rng.random((17_000, 64)))
        assert BUILDER in {thread.name for thread in threading.enumerate()}
    assert not prepared


def test_a_search_that_numpy_answers_starts_the_copy_too(filled, rng):
    corpus, engine = (
        rng.standard_normal((17_000, 64), np.float32),
        Engine(DeferredNumba(1, lambda: True)),
    )
    write(engine, "put", tensor=corpus)
    check(engine, corpus[0], corpus)
    engine.builder.wait()
    engine.close()
    assert filled == {BUILDER: 17_000}


def test_a_filter_of_a_collection_is_put_in_order_once(monkeypatch, rng):
    orders, order = [], panels._order
    monkeypatch.setattr(panels, "_order", lambda *a: orders.append(a[0].count) or order(*a))
    vectors = rng.standard_normal((2000, 20), np.float32)
    with tensorwire.embedded(backend="numba") as client:
        collection = client.create_collection("docs", 20)
        collection.upsert(range(2000), vectors, fields={"group": np.arange(2000) % 100})
        for row in (7, 107, 207):
            assert collection.search(vectors[row], 1, where={"group": 7}).ids == [row]
        collection.delete([7])
        assert collection.search(vectors[7], 1, where={"group": 7}).ids != [7]
    assert orders == [20, 19]


def test_a_small_search_takes_few_python_calls_and_three_launches(rng):
    engine = Engine(Backend("numba", 1))
    corpus = rng.standard_normal((20_000, 384), np.float32)
    write(engine, "put", tensor=corpus)
    for _ in range(2):
        check(engine, corpus[0], corpus)
        engine.builder.wait()
    call, codes = Call.of("knn", {"queries": corpus[0], "corpus": Stored("corpus"), "k": 3}), []
    engine.run(call)
    sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
    try:
        engine.run(call)
    finally:
        sys.setprofile(None)
        engine.close()
    # Numba shows a launch to a profiler as a call of its kernel.
    modules = [module for name, module in sys.modules.items() if name.endswith("on_numba")]
    kernels = {
        k.py_func.__name__ for m in modules for k in vars(m).values() if hasattr(k, "py_func")
    }
    own = [code.co_name for code in codes if "ops/search" in code.co_filename]
    assert [name for name in own if name in kernels] == ["_start", "_scan", "sort_lists"]
    assert len(own) <= 30
    assert len(codes) <= 140
