"""The memory budget, its queue and the cap on calls. The shared server has 256 MiB."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensorwire
from tensorwire.v1 import compute_pb2, compute_pb2_grpc
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.engine.admission import Admission, Reservation
from tests.support.servers import eventually
from tests.support.service import (
    MIB,
    SERVING,
    Upload,
    Watched,
    health,
    operand,
    refusal,
    verdict,
)


def queued(server, mib):
    before = server.metric("queued_calls")
    upload = Upload(server.compute, mib)
    server.until("queued_calls", before + 1)
    return upload


def test_what_can_never_fit_is_refused_with_the_numbers(server, client):
    rows, passes = np.ones((10_000, 1), np.float32), server.passes
    with pytest.raises(tensorwire.ResourceExhaustedError) as caught:
        client.cdist(rows, rows)
    pattern = r"cdist: needs ([\d,]+) bytes of memory, and the limit is 268,435,456 bytes"
    needed = int(re.fullmatch(pattern, str(caught.value))[1].replace(",", ""))
    assert 400_000_000 < needed < 500_000_000
    assert (caught.value.reason, server.passes) == ("MEMORY_LIMIT", passes)


def test_an_upload_that_can_never_fit_is_refused_on_its_header(server, client):
    client.put("kept", np.zeros(20 * MIB, np.uint8))
    with refusal("RESOURCE_EXHAUSTED", "MEMORY_LIMIT", "stored tensors take 20,97"):
        list(Upload(server.compute, 240).call)


def test_the_queue_is_bounded_and_first_come_first_served(server):
    running = Upload(server.compute, 130).admitted()
    # The second and third would fit now, but must not starve the first.
    large, *others = (queued(server, mib) for mib in (200, 60, 20))
    with refusal("UNAVAILABLE", "SERVER_BUSY", "3 calls are waiting"):
        list(Upload(server.compute, 20).call)
    running.call.cancel()
    large.admitted()
    assert server.metric("queued_calls") == 2
    large.call.cancel()
    for upload in others:
        upload.finish()


def test_a_call_that_leaves_the_queue_lets_the_next_in(server):
    running = Upload(server.compute, 130).admitted()
    first, second = queued(server, 200), queued(server, 8)
    first.call.cancel()
    second.finish()
    running.call.cancel()


def test_a_deadline_holds_in_the_queue(server):
    running = Upload(server.compute, 130).admitted()
    assert Upload(server.compute, 130, timeout=0.2).call.code().name == "DEADLINE_EXCEEDED"
    server.until("queued_calls", 0)
    running.call.cancel()


def test_small_calls_pass_the_queue_but_cannot_starve_it(server, client):
    def need(mib):
        upload = Upload(server.compute, mib).admitted()
        used = server.metric("memory_used_bytes")
        upload.call.cancel()
        server.settle()
        return used

    # Beside the large call there is room for one small call, and not for two.
    large_mib = int((256 * MIB - need(0.25) - (need(200) - 200 * MIB)) // MIB)
    running = Upload(server.compute, 100).admitted()
    large = queued(server, large_mib)
    assert client.max_abs([-3.0]) == 3
    passing = Upload(server.compute, 0.25).admitted()
    waiting = queued(server, 0.25)
    running.call.cancel()
    large.admitted().call.cancel()
    passing.finish()
    waiting.finish()


def test_small_calls_cannot_starve_the_queue_by_keeping_an_attachment_in_use():
    budget, admitted = Budget(1000), []
    admission, attachment = Admission([budget], 2), Claim(budget)
    attachment.resize(300)
    budget.evictable[attachment] = attachment.release

    def call(need):
        reservation = Reservation([budget], [need], Cancellation(60))
        admission.admit(reservation)
        admitted.append(need)
        return reservation

    with ThreadPoolExecutor(2) as pool:
        with attachment.retain():
            large = pool.submit(call, 800)
            eventually(lambda: len(admission.queue) == 1)
            pool.submit(call, 10)
            eventually(lambda: len(admission.queue) == 2 or admitted)
            assert admitted == []
        assert large.result().claims[0].nbytes == 800
    assert sorted(admitted, reverse=True) == [800, 10]


def test_a_waiting_call_is_refused_once_the_store_leaves_it_no_room(server, client):
    with ThreadPoolExecutor(1) as pool:
        running = Upload(server.compute, 230).admitted()
        put = pool.submit(client.put, "kept", np.zeros(40 * MIB, np.uint8))
        server.until("queued_calls", 1)
        late = queued(server, 230)
        running.call.cancel()
        put.result()
    with refusal("RESOURCE_EXHAUSTED", "MEMORY_LIMIT"):
        list(late.call)


def test_open_calls_are_capped_but_health_is_not(server):
    uploads = [Upload(server.compute, 1).admitted() for _ in range(12)]
    with refusal("UNAVAILABLE", "SERVER_BUSY", "12 calls are open"):
        server.compute.GetServerInfo(compute_pb2.GetServerInfoRequest())
    assert health(server.raw) == SERVING
    for upload in uploads:
        upload.finish()


def test_refused_requests_leave_no_memory_behind(server):
    request = compute_pb2.TransposeRequest(x=operand(np.zeros(3 * MIB, np.uint8)))
    resident = []
    for _ in range(50):
        with refusal("INVALID_ARGUMENT", "INVALID_ARGUMENT"):
            server.compute.Transpose(request)
        resident.append(server.resident_bytes())
    assert max(resident) - resident[0] < 48 * MIB


@pytest.mark.parametrize(
    ("limit", "megabytes", "growth"),
    [(64, 12, 150), pytest.param(512, 120, 700, marks=pytest.mark.slow)],
)
def test_a_crowd_of_large_uploads_stays_within_the_budget(limit, megabytes, growth):
    clients = 24
    x = np.arange(megabytes * 250_000, dtype=np.float32) % 1000 - 700

    def right(_):
        with server.client(token="right") as client:
            try:
                return float(client.max_abs(x))
            except tensorwire.UnavailableError as error:
                return error.reason

    def wrong(_):
        # The stub sends without waiting to be let in.
        with server.channel() as channel:
            stub, token = compute_pb2_grpc.ComputeServiceStub(channel), "Bearer wrong"
            upload = Upload(stub, megabytes, megabytes, metadata=[("authorization", token)])
            with pytest.raises(grpc.RpcError) as caught:
                upload.finish()
            return verdict(caught.value)

    flags = f"--memory-limit={limit}MiB", "--max-queue=16"
    with (
        Watched(*flags, env={"TENSORWIRE_TOKEN": "right"}) as server,
        ThreadPoolExecutor(clients) as pool,
    ):
        start = server.resident_bytes()
        assert set(pool.map(wrong, range(clients))) == {("UNAUTHENTICATED", "UNAUTHENTICATED")}
        refused = server.peak_resident_bytes() - start
        answers = list(pool.map(right, range(clients)))
        grown = server.peak_resident_bytes() - start
        print(f"grew by {refused / MIB:.0f} MiB when refusing, and {grown / MIB:.0f} MiB serving")
        assert refused <= clients * 2 * MIB  # What gRPC may buffer before the handler starts.
        assert {700.0} <= set(answers) <= {700.0, "SERVER_BUSY"}
        assert grown <= growth * MIB
        server.settle()


def test_health_checks_that_send_no_request_starve_no_other_and_are_ended(server):
    path, done = "/grpc.health.v1.Health/Check", threading.Event()

    def nothing():
        done.wait(60)
        yield from ()

    silent = [server.raw.stream_unary(path).future(nothing()) for _ in range(100)]
    try:
        assert health(server.raw) == SERVING
        assert {call.code().name for call in silent} == {"CANCELLED"}
    finally:
        done.set()
