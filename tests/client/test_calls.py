"""Both clients, on calls of every size."""

import asyncio
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire
from tensorwire import AsyncClient, Client
from tests.client.stand_ins import Blocking
from tests.support.servers import Server, eventually


@pytest.fixture(scope="module")
def server():
    with Server("--memory-limit", "256MiB", "--max-message-size", "512KiB") as server:
        yield server


@pytest.fixture(params=[Client, Blocking], ids=["sync", "async"])
def either(request, server):
    with request.param(server.address) as client:
        yield client


@pytest.mark.parametrize(
    ("blocking", "awaited"),
    [(Client, AsyncClient), (tensorwire.Collection, tensorwire.AsyncCollection)],
)
def test_both_clients_have_the_same_methods(blocking, awaited):
    def methods(kind):
        public = (name for name in dir(kind) if not name.startswith("_") and name != "pipeline")
        return {name: inspect.signature(getattr(kind, name)) for name in public}

    assert methods(blocking) == methods(awaited)
    assert all(inspect.iscoroutinefunction(getattr(awaited, name)) for name in methods(blocking))


def test_a_pipeline_has_the_client_s_methods_less_those_of_the_transport_and_collections():
    def arguments(kind):
        public = (name for name in dir(kind) if name[0] != "_" and name != "pipeline")
        signatures = {name: inspect.signature(getattr(kind, name)).parameters for name in public}
        return {
            name: [p for p in parameters.values() if p.name not in ("timeout", "progress")]
            for name, parameters in signatures.items()
            if name not in ("run", "pipeline", "info", "list_tensors", "close")
            and "collection" not in name
        }

    assert (
        arguments(tensorwire.Pipeline) == arguments(tensorwire.AsyncPipeline) == arguments(Client)
    )


@pytest.mark.parametrize(
    ("rows", "features"),
    [(3, 4), (1500, 2), (4, 25_000), (6, 400_000), (1100, 300)],
    ids=["small", "large result", "above the server's limit", "large request", "large both ways"],
)
def test_no_size_meets_a_message_limit(either, rng, rows, features):
    x, y = rng.integers(-3, 4, (2, rows, features)).astype(np.float32)
    np.testing.assert_array_equal(either.matmul(x, y, transpose_y=True), x @ y.T)


def test_store_round_trip_with_progress(either, rng):
    array = rng.standard_normal((3000, 200))
    up, down = [], []
    stored = either.put("rows", array, progress=lambda *step: up.append(step))
    assert (stored.name, stored.shape, stored.dtype) == ("rows", array.shape, array.dtype)
    assert either.list_tensors() == [stored]
    np.testing.assert_array_equal(either.get(stored, progress=lambda *s: down.append(s)), array)
    for steps in (up, down):
        assert len(steps) > 3
        assert steps == sorted(steps)
        assert steps[-1] == (array.nbytes, array.nbytes)
    either.delete("rows")
    assert either.list_tensors() == []


def test_a_list_of_rows_longer_than_a_message(either, rng):
    indices = rng.integers(0, 10, 700_000)
    either.put("digits", np.arange(10, dtype=np.int8))
    np.testing.assert_array_equal(either.get("digits", indices=indices), indices)
    either.delete("digits")


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
@pytest.mark.parametrize(("size", "share"), [(3, 1), (1 << 20, 0), (1 << 20, 0.5), (1 << 20, 1)])
def test_an_error_in_a_progress_callback_reaches_the_caller_and_stores_nothing(
    either, size, share, error
):
    def fail(done, total):
        if done >= share * total:
            raise error

    for write in (either.put, either.append):
        with pytest.raises(error):
            write("broken", np.zeros(size), progress=fail)
    eventually(lambda: either.info().memory_used == 0)
    assert either.list_tensors() == []


def test_a_refused_upload_keeps_its_error(either):
    too_large = np.broadcast_to(np.float32(1), (1 << 20, 1 << 10))
    for _ in range(20):  # The refusal races with the chunks.
        with pytest.raises(tensorwire.ResourceExhaustedError, match=r"limit is 268,435,456") as e:
            either.put("large", too_large)
        assert e.value.reason == tensorwire.Reason.MEMORY_LIMIT
        with pytest.raises(tensorwire.InvalidArgumentError, match="cos_sim: the shapes of x and y"):
            either.cos_sim(too_large, too_large[:2])


def test_deadline(either):
    with pytest.raises(tensorwire.DeadlineExceededError, match="cos_sim"):
        either.cos_sim([1.0], [1.0], timeout=0)
    assert either.cos_sim([1.0], [1.0], timeout=float("inf")).similarity == 1


def test_a_closed_client_says_so(either):
    either.close()
    with pytest.raises(tensorwire.FailedPreconditionError, match="the client is closed"):
        either.info()


@pytest.mark.parametrize("size", [1, 1 << 18], ids=["one message", "a stream"])
def test_a_call_that_is_about_to_start_at_the_close_is_not_sent(server, size):
    client = Client(server.address)
    with pytest.raises(tensorwire.FailedPreconditionError, match="put: the client is closed"):
        client.put("too-late", np.ones(size), progress=lambda done, total: client.close())
    with Client(server.address) as other, pytest.raises(tensorwire.NotFoundError):
        other.stat("too-late")


def test_threads_and_tasks_each_get_their_own_answer(server):
    inputs = [np.full((2, 150_000 if n % 4 == 0 else 3), n, np.float32) for n in range(32)]

    async def gather():
        async with AsyncClient(server.address) as client:
            return await asyncio.gather(*map(client.transpose, inputs))

    with server.client() as client, ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(client.transpose, inputs))
    for x, *results in zip(inputs, threaded, asyncio.run(gather()), strict=True):
        np.testing.assert_array_equal(results, [x.T, x.T])


def test_errors_cross_process_boundaries_whole():
    error = tensorwire.UnavailableError("busy", tensorwire.Reason.SERVER_BUSY)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.reason) == (type(error), "busy", "SERVER_BUSY")


def test_proxy_variables_do_not_apply_to_loopback(server, monkeypatch):
    monkeypatch.setenv("grpc_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_grpc_proxy", "")
    with server.client() as client:
        assert client.info().backend == "numpy"
