"""Pipelines, embedded and on a server: what they give, what they write, and what they refuse."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire
from tensorwire import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from tensorwire.v1 import compute_pb2
from tests.store.harness import assert_same, names
from tests.support.servers import eventually
from tests.support.service import MIB, array_of, empty, operand, refusal

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture
def served(server):
    with server.client(timeout=60) as client:
        yield client


@pytest.fixture(params=["embedded", "server"])
def client(request):
    if request.param == "server":
        yield request.getfixturevalue("served")
        return
    with tensorwire.embedded(backend="numpy", memory_limit="256MiB") as client:
        yield client
        empty(client)
        assert client.info().memory_used == 0


def test_run_gives_nothing_one_thing_or_a_tuple(client):
    p = client.pipeline()
    found = p.knn(TABLE[:1], TABLE, 2)
    grads = p.cdist_grad(TABLE, TABLE, np.ones((4, 4), np.float32), wrt="x")
    stored, deleted = p.put("t", found.indices), p.delete("other")
    assert p.run() is None
    assert_same(p.run(found.indices), np.int64([[0, 1]]))
    whole, halves, described, nothing = p.run(found, grads, stored, deleted)
    assert (type(whole), whole.indices.tolist()) == (tensorwire.Neighbors, [[0, 1]])
    assert (type(halves), halves.dx.shape, halves.dy) == (tensorwire.Grads, (4, 3), None)
    assert (described, nothing) == (client.stat("t"), None)
    assert client.pipeline().run() is None


def test_values_have_arithmetic_that_a_python_number_does_not_widen(client):
    p = client.pipeline()
    x = p.cast(TABLE + 1, np.float32)
    got = p.run(-x, 1 - x, x - 1, 2 * x + x * TABLE, TABLE + x, 3 / x, x / 4)
    x = TABLE + 1
    for one, expected in zip(
        got, (-x, 1 - x, x - 1, 2 * x + x * TABLE, TABLE + x, 3 / x, x / 4), strict=True
    ):
        assert_same(one, expected)


def test_a_value_goes_inside_a_code(client, rng):
    x, weight = rng.standard_normal((2, 4, 3), np.float32)
    p = client.pipeline()
    loss = p.hsigmoid_loss(x, tensorwire.SimpleCode(p.cast([0, 1, 2, 4], "int64"), 5), weight)
    assert_same(
        p.run(loss), client.hsigmoid_loss(x, tensorwire.SimpleCode([0, 1, 2, 4], 5), weight)
    )


def test_the_async_client_awaits_run(server):
    async def scene():
        async with tensorwire.AsyncClient(server.address) as client:
            p = client.pipeline()
            large = np.ones((3, MIB // 4), np.float32)
            return await p.run(p.transpose(large), p.put("t", p.reduce(large, "sum")))

    transposed, stored = asyncio.run(scene())
    assert (transposed.shape, transposed.all(), stored.shape) == ((MIB // 4, 3), True, ())


def test_an_array_is_sent_once_and_only_what_is_wanted_comes_back(served, server):
    x, p = np.ones(MIB, np.float32), served.pipeline()
    total = p.reduce(p.combine(x, x, "add") * x, "sum")
    before = [server.metric(name) for name in ("received_bytes_total", "sent_bytes_total")]
    assert p.run(total) == 2 * MIB
    server.settle()
    assert x.nbytes < server.metric("received_bytes_total") - before[0] < x.nbytes + 4096
    assert server.metric("sent_bytes_total") - before[1] < 4096


def test_metrics_count_steps_by_op(served, server):
    def counts():
        server.until("open_calls", 0)
        return [server.metric("pipeline_steps_total", op=op) for op in ("transpose", "put")]

    p, before = served.pipeline(), counts()
    p.put("t", p.transpose(p.transpose(TABLE)))
    p.run()
    served.transpose(TABLE)
    assert np.subtract(counts(), before).tolist() == [2, 1]


def test_reads_see_the_store_as_it_was_before_the_writes(client):
    old = client.put("a", TABLE)
    client.put("b", -TABLE)
    p = client.pipeline()
    p.put("a", "b")
    p.put("b", "a")
    p.add_to_rows("a", [0], 1, if_version=old.version)
    seen, described, view = p.run(p.get("a"), p.stat("a"), p.reshape("a", -1))
    assert_same(seen, TABLE)
    assert_same(view, TABLE.ravel())
    assert described == old
    assert_same(client.get("a"), np.vstack([1 - TABLE[:1], -TABLE[1:]]))
    assert_same(client.get("b"), TABLE)


def test_a_value_that_is_stored_twice_or_wanted_shares_no_memory(client):
    p = client.pipeline()
    value = p.transpose(TABLE)
    p.put("a", value)
    p.put("b", p.reshape(value, (3, 4)))
    p.put("c", value)
    p.set_rows("c", [0], 7)
    assert_same(p.run(value), TABLE.T)
    client.set_rows("a", [1], 9)
    assert_same(client.get("b"), TABLE.T)
    assert_same(client.get("c"), np.vstack([np.full((1, 4), 7, np.float32), TABLE.T[1:]]))


@pytest.mark.parametrize("seed", range(8))
def test_writes_to_one_name_add_up_in_step_order(client, seed):
    rng = np.random.default_rng(seed)
    model = {"a": TABLE.copy(), "b": TABLE.copy()}
    p = client.pipeline()
    for name in model:
        client.put(name, TABLE)
    for _ in range(12):
        name, values = rng.choice(["a", "b"]), rng.integers(-9, 9, (2, 3)).astype(np.float32)
        kind = rng.choice(["put", "append", "delete", *["set", "add"] * 3 * (name in model)])
        if kind == "put":
            p.put(name, values)
            model[name] = values.copy()
        elif kind == "append":
            p.append(name, values)
            model[name] = np.vstack([model.get(name, values[:0]), values])
        elif kind == "delete":
            p.delete(name)
            model.pop(name, None)
        else:
            rows = rng.integers(len(model[name]), size=2)
            (p.set_rows if kind == "set" else p.add_to_rows)(name, rows, values)
            for row, value in zip(rows, values, strict=True):
                model[name][row] = value + (kind == "add") * model[name][row]
    p.run()
    assert names(client) == sorted(model)
    for name, expected in model.items():
        assert_same(client.get(name), expected)


def test_steps_take_results_whose_length_the_values_decide(client):
    client.put("log", np.zeros((0, 3), np.float32))
    p = client.pipeline()
    near = p.radius_search(TABLE[0], TABLE, 6.0)
    rows = p.take(TABLE, near.indices)
    p.append("log", p.reshape(p.reshape(rows, 6), (2, 3)))  # Which no empty result would fit.
    p.add_to_rows("log", [1], 1)
    kept = p.knn(TABLE[0], TABLE, 4, exclude=[0, 1]).indices + np.int64([10, 20])
    least, kept = p.run(p.reduce(near.distances, "min"), kept)
    assert (least, kept.tolist()) == (0, [12, 23])
    assert client.get("log").tolist() == [[0, 1, 2], [4, 5, 6]]


def test_steps_take_sparse_gradients_at_their_true_length(client):
    code, x = tensorwire.SimpleCode([0, 0], 5), TABLE[:2]
    p = client.pipeline()
    for rows in (
        p.hsigmoid_loss_grad(x, code, TABLE, sparse=True).rows,
        p.bit_code_mul_grad_weight_sparse(code, x, x).rows,
    ):
        assert p.run(rows + np.int64([10, 20])).tolist() == [10, 21]


@pytest.mark.parametrize(
    ("last", "error", "text"),
    [
        (lambda p: p.take("t", [9]), InvalidArgumentError, r"step 3 \(take\): indices must be in"),
        (lambda p: p.matmul("t", "t"), InvalidArgumentError, r"step 3 \(matmul\)"),
        (lambda p: p.get("new"), NotFoundError, r"step 3 \(get\): no tensor is stored as 'new'"),
        (lambda p: p.delete("t", if_version="old"), FailedPreconditionError, r"step 3 \(delete\)"),
        (lambda p: p.set_rows("t", [8], 0), InvalidArgumentError, r"step 3 \(set_rows\): indices"),
    ],
)
def test_a_pipeline_that_fails_changes_nothing(client, last, error, text):
    before = [client.put("t", TABLE)]
    p = client.pipeline()
    p.put("new", TABLE)
    p.append("t", TABLE)
    p.add_to_rows("t", [0], 1)
    last(p)
    with pytest.raises(error, match=f"^pipeline: {text}"):
        p.run()
    assert client.list_tensors() == before
    assert_same(client.get("t"), TABLE)


def test_a_pipeline_that_is_cancelled_changes_nothing(served, server):
    before = [served.put("t", TABLE)]
    p = served.pipeline()
    p.add_to_rows("t", [0], p.reduce(TABLE, "sum"))
    with server.set("hold"):
        with pytest.raises(DeadlineExceededError):
            p.run(timeout=0.3)
        served.info()
    server.until("open_calls", 0)
    assert served.list_tensors() == before


def test_a_result_too_large_for_one_message_commits_once(served, server):
    served.put("count", [0])
    served.put("wide", np.zeros((600, 1), np.float32))
    p = served.pipeline()
    p.add_to_rows("count", [0], 1)
    known = p.matmul("wide", np.zeros((1, 2000), np.float32))
    assert p.run(known).shape == (600, 2000)
    assert served.get("count") == 1

    near = {"radius_search": {"corpus": {"stored": "wide"}, "radius": 1}}
    add = {"name": "count", "indices": operand(np.int64([0])), "values": operand(np.int64([1]))}
    request = compute_pb2.PipelineRequest(
        steps=[{"add_to_rows": add}, {"op": near}], wanted=[{"step": 1}]
    )
    with refusal("RESOURCE_EXHAUSTED", "RESULT_TOO_LARGE"):
        server.compute.Pipeline(request)
    assert served.get("count") == 1


def test_a_shape_error_comes_before_the_upload(server):
    x = {"tensor": {"dtype": "DATA_TYPE_FLOAT32", "shape": [MIB, 4], "stream_id": 1}}
    first = {"output": {"step": 0, "name": "result"}}
    steps = [{"op": {"transpose": {"x": x}}}, {"op": {"matmul": {"x": first, "y": first}}}]
    call = server.compute.Run(iter([compute_pb2.RunRequest(pipeline={"steps": steps})]))
    with refusal("INVALID_ARGUMENT", "INVALID_ARGUMENT", r"^pipeline: step 1 \(matmul\)"):
        list(call)
    assert "tensorwire-admitted" not in dict(call.initial_metadata())


def transposing(**source):
    return {"op": {"transpose": {"x": source}}}


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        ({"steps": [{}]}, r"step 0 \(unknown\): a step must be an op"),
        ({"steps": [{"op": {"pipeline": {}}}]}, r"step 0 \(pipeline\): a step must be an op"),
        ({"steps": [transposing(output={"step": 0})]}, r"step 0 \(transpose\): x .* got step 0"),
        ({"steps": [transposing(input=1)]}, r"step 0 \(transpose\): x .* got input 1"),
        ({"steps": [transposing(input=0)], "wanted": [{"step": 1}]}, "wanted .* got step 1"),
        (
            {"steps": [transposing(input=0), transposing(output={"name": "typo"})]},
            r"step 0 \(transpose\): 'typo' must be one of the tensors it gives: result",
        ),
        ({"steps": [transposing(input=0)] * 257}, "steps may have at most 256 entries, got 257"),
    ],
)
def test_a_bad_request_names_the_step(server, request_, text):
    with pytest.raises(Exception, match=text) as caught:
        server.compute.Pipeline(
            compute_pb2.PipelineRequest(inputs=[operand(TABLE).tensor], **request_)
        )
    assert caught.value.code().name == "INVALID_ARGUMENT"


def test_a_pipeline_can_be_typed_by_hand(server):
    request = compute_pb2.PipelineRequest(
        steps=[transposing(tensor=operand(TABLE).tensor)], wanted=[{"name": "result"}]
    )
    (result,) = server.compute.Pipeline(request).results
    assert_same(array_of(result.tensor), TABLE.T)


def test_the_client_refuses_what_no_server_could_run(client):
    p, other = client.pipeline(), client.pipeline()
    foreign, stored = other.transpose(TABLE), p.put("t", TABLE)
    for text, call in {
        r"step 1 \(transpose\): x is .* of another pipeline": lambda: p.transpose(foreign),
        "an argument of run is .* of another pipeline": lambda: p.run(foreign),
        r"step 1 \(transpose\): x must be a tensor": lambda: p.transpose(stored),
        r"step 1 \(topk\): k must be": lambda: p.topk(TABLE, "many"),
        r"step 1 \(combine\): y .* got the int 10{30}$": lambda: p.combine(TABLE, 10**30, "add"),
        "run takes what the pipeline's steps gave": lambda: p.run("t"),
        "transpose: x .* until its pipeline runs": lambda: client.transpose(foreign),
        r"step 256 \(stat\).* at most 256 steps": lambda: [p.stat("t") for _ in range(256)],
    }.items():
        with pytest.raises(InvalidArgumentError, match=text):
            call()


def test_a_long_chain_needs_only_its_widest_point(served, server):
    """The budget is 256 MiB, and the values add up to 800."""
    value = (p := served.pipeline()).cast(np.zeros(2 * MIB, np.float32), np.float32)
    for _ in range(100):
        value = value + 1
    resident = server.resident_bytes()
    with ThreadPoolExecutor(1) as pool:
        with server.set("hold"):
            passes, call = server.passes, pool.submit(p.run, p.reduce(value, "max"))
            eventually(lambda: server.passes > passes)
            assert server.metric("memory_used_bytes") < 32 * MIB
        most = resident
        while not call.done():
            most = max(most, server.resident_bytes())
            served.info()
    assert call.result() == 100
    assert most - resident < 64 * MIB


def test_so_does_a_chain_after_a_length_that_the_values_decide(client):
    """The budget is 256 MiB, and the values add up to 400."""
    client.put("line", np.arange(MIB // 4, dtype=np.float64)[:, None])
    p = client.pipeline()
    value = p.radius_search([0], "line", np.inf).distances
    for _ in range(200):
        value = value + 1
    assert p.run(p.reduce(value, "min"), p.put("last", value))[0] == 200
    assert_same(client.get("last"), np.arange(MIB // 4) + 200.0)


def test_a_step_that_turns_out_too_large_is_refused_for_good(client):
    p = client.pipeline()
    value = p.radius_search([0], np.zeros((8192, 1)), 1).distances
    p.put("matches", value)
    p.put("pairs", p.reshape(value, (-1, 1)) + value)
    with pytest.raises(tensorwire.ResourceExhaustedError, match=r"step 3 \(combine\): needs 5"):
        p.run()
    assert not names(client)


def test_a_step_of_training_claims_little_more_than_its_rows(client, rng):
    """The budget is 256 MiB, and the step adds 16 million values to 4 MiB of rows."""
    client.put("t", np.zeros((8192, 128), np.float32))
    context, p = rng.integers(8192, size=(8192, 16)), client.pipeline()
    p.add_to_rows("t", context, np.ones((8192, 1, 128), np.float32))
    p.run()
    assert (client.get("t") == np.bincount(context.ravel(), minlength=8192)[:, None]).all()


def test_eight_clients_train_one_table_with_no_deadlock_and_no_lost_update(served, server):
    for name in "ab":
        served.put(name, np.zeros((2, 2), np.int64))

    def train(number):
        first, second = "ab" if number % 2 else "ba"
        with server.client(timeout=60) as own:
            for _ in range(10):
                p = own.pipeline()
                p.set_rows(first, [0], p.take(second, [0]) + 1)
                p.set_rows(second, [0], p.take(first, [0]) + 1)
                p.add_to_rows(first, [1], 1)
                assert not p.run(p.reduce(p.take("a", [0]) - p.take("b", [0]), "max"))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(train, range(8)))
    for name in "ab":
        assert served.get(name).tolist() == [[80, 80], [40, 40]]


@pytest.mark.parametrize("shape", [(2, 3), (5000, 7)])
def test_a_buffer_that_is_refilled_between_two_steps_is_refused(client, shape):
    p, buffer = client.pipeline(), np.ones(shape)
    first, _ = p.max_abs(buffer), p.transpose(buffer)
    buffer[:] = 2
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"step 2 .* x has changed since"):
        p.max_abs(buffer)
    assert p.run(first) == 2  # It is read when the pipeline runs, so that one can be run again.
