"""`tensorwire.embedded` is a client like any other: its settings, arrays, folder and threads."""

import contextlib
import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pytest

import tensorwire
from tensorwire import FailedPreconditionError, InvalidArgumentError, UnavailableError
from tensorwire.call import Call
from tensorwire.collection.where import read_filter
from tensorwire_server.backends.cpu import machine
from tensorwire_server.ops import registry
from tests.store.harness import assert_same, serving
from tests.support.both_ways import assert_same_answer
from tests.support.servers import eventually

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(autouse=True)
def nothing_to_compile(monkeypatch):
    monkeypatch.setenv("TENSORWIRE_BACKEND", "numpy")


@pytest.fixture
def client():
    with tensorwire.embedded(threads=2) as client:
        yield client


def endless(client, **options):
    """It needs little memory, and has 10 billion powers to take."""
    rows = np.random.default_rng(0).integers(-99, 99, (36_000, 100), np.int8)
    return client.knn(rows[:3000], rows, 1, p=1.7, **options)


def engine_threads():
    return {each for each in threading.enumerate() if each.name.startswith("tensorwire")}


def test_it_takes_the_settings_and_variables_of_local(monkeypatch):
    monkeypatch.setenv("TENSORWIRE_TLS_CERT", "for another server")
    monkeypatch.setenv("TENSORWIRE_THREADS", "1")
    with tensorwire.embedded(memory_limit="64MiB", read_only=True, log_level="info") as client:
        assert isinstance(client, tensorwire.Client)
        info = client.info()
        assert (info.backend, info.device, info.memory_limit) == ("numpy", "CPU, 1 thread", 2**26)
        with pytest.raises(FailedPreconditionError, match="read-only"):
            client.put("t", TABLE)


def test_its_budget_is_half_the_memory(client):
    assert client.info().memory_limit == machine.memory_bytes() // 2


@pytest.mark.parametrize("settings", [{"memory_limit": "plenty"}, {"follow": True}])
def test_a_bad_setting_gets_the_error_of_local(settings):
    with pytest.raises(tensorwire.TensorwireError) as served:
        tensorwire.local(**settings)
    with pytest.raises(served.type) as embedded:
        tensorwire.embedded(**settings)
    assert str(served.value).endswith(str(embedded.value).removeprefix("embedded:"))


@pytest.mark.parametrize(
    "name", ["colour", "listen", "metrics_listen", "token_file", "tls_key", "allow_anonymous"]
)
def test_a_setting_that_it_lacks_is_named(name):
    with pytest.raises(InvalidArgumentError, match=f"^embedded: .*{name}"):
        tensorwire.embedded(**{name: "x"})


def arrays_in(value):
    if isinstance(value, dict):
        return [array for each in value.values() for array in arrays_in(each)]
    return [value] if isinstance(value, np.ndarray) else []


def test_no_op_writes_to_its_arguments_or_gives_memory_that_is_not_new(client):
    for op, fields in registry.examples():
        given = arrays_in(fields)
        before = [array.tobytes() for array in given]
        first, second = (client._transport.run(Call.of(op, fields), None)[0] for _ in range(2))
        assert [array.tobytes() for array in given] == before, op
        for result in first.values():
            assert not any(np.shares_memory(result, each) for each in given + arrays_in(second)), op


@pytest.mark.parametrize("persistent", [False, True])
def test_the_store_keeps_no_array_of_its_caller_and_gives_out_none_of_its_own(tmp_path, persistent):
    with tensorwire.embedded(data_dir=tmp_path) as client:
        mine, p = TABLE.copy(), client.pipeline()
        client.put("put", mine, persistent=persistent)
        client.append("appended", mine, persistent=persistent)
        p.put("viewed", p.reshape(mine, (4, 3)), persistent=persistent)
        p.put("made", made := p.transpose(mine.T), persistent=persistent)
        given = [mine, p.run(made)]
        docs = client.create_collection("docs", 3, dtype="float32", persistent=persistent)
        docs.upsert(ids := np.arange(4), mine, fields={"n": ids})
        given += [ids, client.get("put"), client.reshape("put", -1), client.cast("put", "f4")]
        p = client.pipeline()
        given.append(p.run(p.get("appended")))
        for rows in (docs.get(vectors=True), docs.get(np.arange(200) % 4, vectors=True)):
            given += [rows.ids, rows.vectors, rows.fields["n"]]
        for array in given:
            array[...] = -1
        for name in ("put", "appended", "viewed", "made"):
            assert_same(client.get(name), TABLE)
        ids, vectors, fields = docs.get(vectors=True)
        assert ids.tolist() == fields["n"].tolist() == [0, 1, 2, 3]
        assert_same(vectors, TABLE)


def test_no_call_holds_on_to_its_argument_however_it_ends(client):
    mine = TABLE.copy()
    still_there = weakref.ref(mine)
    gc.disable()
    try:
        client.knn(mine, client.put("t", mine), 1)
        with contextlib.suppress(InvalidArgumentError):
            client.take(mine, [9])
        del mine
        assert still_there() is None
    finally:
        gc.enable()


def test_a_step_of_a_pipeline_has_no_timeout_of_its_own(client):
    with pytest.raises(InvalidArgumentError, match=r"step 0 \(max_abs\): a step has no timeout"):
        client.pipeline().max_abs(TABLE, timeout=1)


def test_what_a_message_would_change_on_the_way_gives_the_same_bits(both, rng):
    assert both.reduce(np.uint8([2, 0, 255]).view(bool), "sum") == 2
    for rows in (8, 50, 400, 1000):
        x = rng.standard_normal((rows, 300), np.float32)
        both.matmul(x, x, transpose_y=True)
    with pytest.raises(InvalidArgumentError, match="must be 1 to 128"):
        both.stat("")
    docs = both.create_collection("sliced", 1)
    try:
        nulls = pa.array([False, True, False])
        tags = pa.ListArray.from_arrays([0, 1, 2, 3], pa.array(["a", "hidden", "c"]), mask=nulls)
        docs.upsert(pa.array(["x", "", "é"])[1:], [[0], [1]], fields={"tags": tags[1:]})
        assert docs.count(where={"tags": {"$contains": "hidden"}}) == 0
        hits = docs.search([0], 2, fields=None)
        assert (hits.ids.tolist(), hits.fields["tags"].tolist()) == (["", "é"], [None, ["c"]])
    finally:
        both.delete_collection("sliced")


def test_filters_that_python_finds_equal_have_masks_of_their_own(client):
    assert len({read_filter("", {"n": value}).key for value in (1, 1.0, True, "1")}) == 4
    docs = client.create_collection("docs", 1)
    docs.upsert([1, 2], [[0], [1]], fields={"n": [1, 2]})
    assert docs.count(where={"n": 1}) == docs.count(where={"n": 1.0}) == 1
    with pytest.raises(InvalidArgumentError, match="must be of type int"):
        docs.count(where={"n": True})
    many = list(range(2, 2000))
    assert [docs.count(where={"n": {"$in": [first, *many]}}) for first in (0, 1)] == [1, 2]


def test_a_repeated_search_under_a_filter_makes_no_arrow_array(client, monkeypatch):
    docs = client.create_collection("docs", 1)
    for batch in (["a", "b"], ["c"]):
        docs.upsert(batch, np.ones((len(batch), 1)), fields={"n": np.arange(len(batch))})
    expected = docs.search([0], 9, where={"n": {"$in": [0, 7]}}).ids.tolist()
    for name in ("array", "concat_arrays", "chunked_array"):
        monkeypatch.delattr(pa, name)
    assert docs.search([0], 9, where={"n": {"$in": [0, 7]}}).ids.tolist() == expected == ["a", "c"]


def test_a_data_folder_goes_to_a_server_and_back(tmp_path):
    def state(client):
        hits = client.collection("docs").search([0, 0, 0], 9, fields=None)
        return {"stored": client.stat("t").version, "t": client.get("t"), **vars(hits)}

    with tensorwire.embedded(data_dir=tmp_path) as client:
        client.put("t", TABLE)
        client.create_collection("docs", 3).upsert(list("abcd"), TABLE, fields={"n": range(4)})
        left = state(client)
    with serving("--data-dir", tmp_path) as client:
        assert_same_answer(state(client), left)
        with pytest.raises(UnavailableError, match="another server writes to the data folder"):
            tensorwire.embedded(data_dir=tmp_path)
        client.append("t", TABLE)
        assert client.collection("docs").delete(["a"]) == 1
        left = state(client)
    with tensorwire.embedded(data_dir=tmp_path) as client:
        assert_same_answer(state(client), left)
    assert (left["t"].shape, left["ids"].tolist()) == ((8, 3), ["b", "c", "d"])


def test_two_may_be_open_at_once_but_not_on_one_folder(tmp_path):
    with tensorwire.embedded(data_dir=tmp_path) as one, tensorwire.embedded() as other:
        one.put("t", TABLE)
        other.put("t", -TABLE)
        with pytest.raises(UnavailableError, match="another server writes"):
            tensorwire.embedded(data_dir=tmp_path)
        other.close()
        assert_same(one.get("t"), TABLE)


def test_threads_share_it(client):
    client.put("sums", np.zeros((1, 1), np.int64))

    def work(number):
        client.add_to_rows("sums", [0], number)
        return client.knn(TABLE[number % 4], TABLE, 1).indices.item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(200))) == [number % 4 for number in range(200)]
    assert client.get("sums") == sum(range(200))


def test_a_timeout_ends_a_call(client):
    for call in (lambda: endless(client, timeout=0.05), lambda: client.put("t", 1, timeout=0)):
        with pytest.raises(tensorwire.DeadlineExceededError, match="the deadline passed"):
            call()
    assert (client.info(timeout=np.inf).memory_used, client.list_tensors()) == (0, [])


def test_a_read_waits_for_a_busy_engine_and_a_write_is_told(client, monkeypatch):
    engine, refusals = client._transport._engine, []

    def busy_at_first(call, cancellation, run=engine.run):
        if call.name not in refusals:
            refusals.append(call.name)
            raise UnavailableError("busy", tensorwire.Reason.SERVER_BUSY)
        return run(call, cancellation)

    monkeypatch.setattr(engine, "run", busy_at_first)
    assert client.max_abs([2.0]) == 2
    with pytest.raises(UnavailableError, match=r"^put: busy"):
        client.put("t", TABLE)
    assert refusals == ["max_abs", "put"]


def test_progress_is_reported_and_may_stop_a_write(client):
    steps = []
    client.put("t", TABLE, progress=lambda *step: steps.append(step))
    client.get("t", indices=[0], progress=lambda *step: steps.append(step))
    assert steps == [(48, 48), (12, 12)]
    with pytest.raises(ZeroDivisionError):
        client.append("t", TABLE, progress=lambda done, total: 1 / 0)
    assert_same(client.get("t"), TABLE)


def test_close_cancels_its_calls_and_gives_back_its_threads_memory_files_and_lock(tmp_path):
    gc.collect()
    threads, process = engine_threads(), psutil.Process()
    client = tensorwire.embedded(data_dir=tmp_path, threads=2, memory_limit="256MiB")
    follower = tensorwire.embedded(data_dir=tmp_path, read_only=True, follow=True)
    client.put("t", np.ones((1 << 20, 1)))
    (budget,) = client._transport._engine.store.budgets
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(endless, client) for _ in range(2)]
        eventually(lambda: "tensorwire-scheduler" in [t.name for t in engine_threads() - threads])
        client.close()
        follower.close()
        assert (budget.used, engine_threads() - threads) == (0, set())
    for call in (*(each.result for each in calls), client.info):
        with pytest.raises(FailedPreconditionError, match="the client is closed"):
            call()
    assert not [each for each in process.open_files() if each.path.startswith(str(tmp_path))]
    client.close()
    tensorwire.embedded(data_dir=tmp_path).close()


def test_one_that_nothing_refers_to_lets_go_of_its_folder(tmp_path):
    docs = tensorwire.embedded(data_dir=tmp_path).create_collection("docs", 1)
    docs.upsert([1], [[0]])
    del docs
    with tensorwire.embedded(data_dir=tmp_path) as client:
        assert client.collection("docs").count() == 1


def test_it_refuses_to_be_pickled_and_a_copy_is_itself(client):
    for holder in (client, client.create_collection("docs", 1)):
        with pytest.raises(TypeError, match=r"cannot pickle an embedded client.*local\(\)"):
            pickle.dumps(holder)
    assert copy.copy(client) is copy.deepcopy(client) is client
