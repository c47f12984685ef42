"""Busy workers, and calls that are cancelled, expire, stall or lose their client."""

import subprocess
import sys
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import tensorwire
from tensorwire.v1 import compute_pb2, store_pb2
from tests.support.servers import eventually
from tests.support.service import (
    MIB,
    PATIENCE,
    ROOT,
    SERVING,
    Upload,
    Watched,
    array_of,
    endless,
    health,
    operand,
    refusal,
)

# The allocator keeps up to 32 MiB of freed memory, so what must come back is well above that.
LARGE_MIB, KEPT_MIB = 96, 48


def computing(server, count=1, **options):
    passes = server.passes
    calls = [server.compute.Knn.future(endless(), **options) for _ in range(count)]
    eventually(lambda: server.passes == passes + count)
    return calls


def stops_soon(server):
    """A call stays open until its threads have stopped. To finish would take far longer."""
    spent = server.cpu_seconds()
    server.settle()
    assert server.cpu_seconds() - spent < 3


def download(server):
    """Reads the start of a large result, and no more."""
    column = {"tensor": {"shape": [LARGE_MIB * 128, 1], "values": [1.0] * (LARGE_MIB * 128)}}
    row = {"tensor": {"shape": [1, 1024], "values": [2.0] * 1024}}
    call = server.compute.Run(iter([compute_pb2.RunRequest(matmul={"x": column, "y": row})]))
    assert next(call).matmul.result.stream_id
    return call


def upload(server):
    return Upload(server.compute, LARGE_MIB + 1, first=LARGE_MIB).admitted().call


def memory_returns(server, resident):
    server.settle()
    eventually(lambda: server.resident_bytes() < resident + KEPT_MIB * MIB)


def test_health_and_smaller_calls_are_answered_beside_endless_ones(server, client, rng):
    calls = computing(server, 3)
    corpus = rng.standard_normal((100_000, 32), np.float32)
    assert health(server.raw) == SERVING
    assert client.cross([1, 0, 0], [0, 1, 0]).tolist() == [0, 0, 1]
    client.put("corpus", corpus)
    assert client.knn(corpus[7], "corpus", 1).indices.tolist() == [7]
    assert not any(call.done() for call in calls)
    for call in calls:
        call.cancel()


def test_calls_that_never_come_to_a_check_keep_no_other_from_starting(server, client):
    first = server.passes + 1
    with ExitStack() as held:
        for number in range(first, first + 6):
            held.enter_context(server.set(f"hold-{number}"))
        small = compute_pb2.MaxAbsRequest(x=operand(np.float32([-2])))
        calls = [server.compute.MaxAbs.future(small) for _ in range(6)]
        eventually(lambda: server.passes == first + 5)
        assert client.max_abs([1.0]) == 1
        assert not any(call.done() for call in calls)
    assert [array_of(call.result().result) for call in calls] == [2] * 6


def test_cancelling_stops_the_work(server):
    cancelled = server.metric("calls_total", op="knn", status="CANCELLED")
    (call,) = computing(server)
    assert server.metric("memory_used_bytes") > 0
    call.cancel()
    stops_soon(server)
    assert server.metric("calls_total", op="knn", status="CANCELLED") == cancelled + 1


def test_a_deadline_stops_the_work(server, client, rng):
    corpus = rng.standard_normal((50_000, 20), np.float32)
    passes, timeouts = server.passes, (0.3 * 2**doubling for doubling in range(8))
    while server.passes == passes:  # On a loaded machine it may expire before it starts.
        with pytest.raises(tensorwire.DeadlineExceededError):
            client.knn(None, corpus, 1, p=1.7, timeout=next(timeouts))
        stops_soon(server)


@pytest.mark.parametrize("transfer", [upload, download])
def test_a_cancelled_transfer_frees_its_memory(server, transfer):
    resident = server.resident_bytes()
    call = transfer(server)
    eventually(lambda: server.resident_bytes() > resident + (LARGE_MIB - 32) * MIB)
    call.cancel()
    memory_returns(server, resident)


def test_a_client_that_is_killed_frees_its_memory_and_its_worker(server):
    script = f"""
import sys
from tests.support import service as h
stub = h.compute_pb2_grpc.ComputeServiceStub(h.plaintext(sys.argv[1]))
calls = stub.Knn.future(h.endless()), h.Upload(stub, {LARGE_MIB + 1}, {LARGE_MIB})
sys.stdin.read()
"""
    resident, passes, logged = server.resident_bytes(), server.passes, len(server.log)
    command = [sys.executable, "-c", script, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT) as child:
        try:
            eventually(lambda: server.passes > passes, PATIENCE)
            eventually(lambda: server.resident_bytes() > resident + (LARGE_MIB - 32) * MIB)
        finally:
            child.kill()
    memory_returns(server, resident)
    assert "Traceback" not in server.log[logged:]


@pytest.fixture(scope="module")
def impatient():
    with Watched("--stall-timeout=1", "--memory-limit=256MiB") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("transfer", "text"), [(upload, "sent nothing"), (download, "read noth")])
def test_a_stalled_transfer_is_timed_out(impatient, transfer, text):
    resident = impatient.resident_bytes()
    call = transfer(impatient)
    memory_returns(impatient, resident)
    assert impatient.peak_resident_bytes() > resident + (LARGE_MIB - 32) * MIB
    with refusal("DEADLINE_EXCEEDED", "STREAM_STALLED", text):
        list(call)


class Trickle:
    """An upload that holds most of the memory, and sends a few bytes at a time until `hurry`."""

    MIBS = 160

    def __init__(self, server):
        self.drops = 0
        self.hurry = threading.Event()
        self.call = server.compute.Run(self._messages())
        self.call.add_done_callback(lambda call: self.hurry.set())
        self.call.initial_metadata()

    def _messages(self):
        size, data = self.MIBS * MIB, np.ones(MIB // 4, np.float32).tobytes()
        yield compute_pb2.RunRequest(max_abs={"x": operand(shape=[size // 4], stream_id=1)})
        while not self.hurry.wait(0.02):
            self.drops += 1
            yield compute_pb2.RunRequest(chunk={"stream_id": 1, "data": data[:4]})
        for sent in range(4 * self.drops, size, MIB):
            yield compute_pb2.RunRequest(chunk={"stream_id": 1, "data": data[: size - sent]})


def test_a_trickling_upload_is_ended_when_another_call_waits_for_its_memory(impatient):
    slow = Trickle(impatient)
    Upload(impatient.compute, LARGE_MIB + 4, first=-1, timeout=PATIENCE).finish()
    with refusal("DEADLINE_EXCEEDED", "STREAM_STALLED", "kept other calls waiting for memory"):
        list(slow.call)
    impatient.settle()


def test_a_trickling_upload_that_holds_up_nobody_succeeds(impatient):
    slow = Trickle(impatient)
    with impatient.client(timeout=PATIENCE) as client:
        # This many take over twice the stall timeout. Calls that fit beside it do not count.
        eventually(lambda: client.max_abs([1.0]) and (slow.drops > 110 or slow.call.done()))
    slow.hurry.set()
    (reply,) = slow.call
    assert array_of(reply.max_abs.result) == 1
    impatient.settle()


def test_a_stalled_download_stops_holding_up_writes(impatient):
    with impatient.client(timeout=PATIENCE) as client:
        client.put("table", np.zeros((LARGE_MIB, MIB), np.uint8))
        call = impatient.store.Get(iter([store_pb2.GetRequest(header={"name": "table"})]))
        next(call)
        client.set_rows("table", [0], np.ones((1, MIB), np.uint8))
        assert client.get("table", indices=[0]).all()
        call.cancel()
        client.delete("table")
    impatient.settle()
