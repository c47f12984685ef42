"""Servers that are missing, busy, restarted or one of several."""

import contextlib
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

import tensorwire
from tensorwire import Client, UnavailableError
from tensorwire.v1 import compute_pb2, compute_pb2_grpc, store_pb2_grpc
from tests.support.servers import Server, eventually


class Scripted(compute_pb2_grpc.ComputeServiceServicer, store_pb2_grpc.StoreServiceServicer):
    """A server that is busy for its first calls, and whose health the test sets."""

    def __init__(self, busy_for=0, listen="127.0.0.1:0"):
        self.calls = 0
        self.health = health.HealthServicer()
        self._busy_for = busy_for
        self._server = grpc.server(ThreadPoolExecutor(4))
        compute_pb2_grpc.add_ComputeServiceServicer_to_server(self, self._server)
        store_pb2_grpc.add_StoreServiceServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self._server)
        self.port = self._server.add_insecure_port(listen)
        self.address = f"127.0.0.1:{self.port}"

    def GetServerInfo(self, request, context):  # noqa: N802
        self.calls += 1
        if self.calls <= self._busy_for:
            context.set_trailing_metadata([("tensorwire-reason", "SERVER_BUSY")])
            context.abort(grpc.StatusCode.UNAVAILABLE, "busy")
        return compute_pb2.GetServerInfoResponse(device=self.address)

    def Pipeline(self, request, context):  # noqa: N802
        self.GetServerInfo(request, context)
        return compute_pb2.PipelineResponse()

    Put = Delete = GetServerInfo

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_a_server_that_is_not_there_is_named(listening):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        if listening:
            reserved.listen()
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        # Waiting any longer would give DeadlineExceededError.
        with Client(address, timeout=15) as client, pytest.raises(UnavailableError, match=address):
            client.info()


def test_reads_are_retried():
    with Scripted(busy_for=3) as server, Client(server.address) as client:
        assert client.info().device == server.address
        assert server.calls == 4


def test_retries_end_with_the_deadline():
    with Scripted(busy_for=10**6) as server, Client(server.address) as client:
        with pytest.raises((UnavailableError, tensorwire.DeadlineExceededError)):
            client.info(timeout=0.5)
        assert server.calls <= 6


@pytest.mark.parametrize("write", [lambda c: c.put("a", [1]), lambda c: c.delete("a")])
def test_writes_are_never_retried(write):
    with Scripted(busy_for=1) as server, Client(server.address) as client:
        with pytest.raises(UnavailableError, match="busy") as refusal:
            write(client)
        assert (refusal.value.reason, server.calls) == ("SERVER_BUSY", 1)


def test_a_pipeline_is_a_write_only_if_it_has_one():
    with Scripted(busy_for=1) as a, Scripted() as b, Client([a.address, b.address]) as client:
        writes, reads = client.pipeline(), client.pipeline()
        writes.put("a", writes.get("b"))
        reads.get("b")
        with pytest.raises(UnavailableError, match="busy"):
            writes.run()
        writes.run()
        writes.run()
        assert (a.calls, b.calls) == (3, 0)
        reads.run()
        reads.run()
        assert (a.calls, b.calls) == (4, 1)


def test_an_op_that_the_server_lacks():
    with Scripted() as server, Client(server.address) as client:
        with pytest.raises(tensorwire.FailedPreconditionError, match=r"max_abs: .*not implemented"):
            client.max_abs([1.0])
        assert server.calls == 0


def test_the_client_reconnects_after_a_restart():
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(Server())
        reader, writer = (stack.enter_context(first.client()) for _ in range(2))
        assert reader.info() == writer.info()
        first.kill()
        with pytest.raises(UnavailableError):
            writer.put("a", [1])
        stack.enter_context(Server(listen=first.address))
        assert writer.put("a", [2]).shape == (1,)
        assert reader.get("a").tolist() == [2]


def test_calls_take_turns_among_healthy_replicas_and_writes_go_to_the_first():
    with Scripted() as a, Scripted() as b, Client([a.address, b.address]) as client:

        def answers():
            return Counter(client.info().device for _ in range(10))

        assert answers() == {a.address: 5, b.address: 5}
        client.delete("x")
        client.delete("x")
        assert (a.calls, b.calls) == (7, 5)
        a.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
        eventually(lambda: answers() == {b.address: 10})
        a.health.set("", health_pb2.HealthCheckResponse.SERVING)
        eventually(lambda: answers() == {a.address: 5, b.address: 5})


def test_a_dns_name_is_checked_for_health():
    with Scripted() as server, Client(f"dns:///{server.address}") as client:
        assert client.info().device == server.address
        server.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)

        def refused():
            with contextlib.suppress(UnavailableError, tensorwire.DeadlineExceededError):
                return not client.info(timeout=0.3)
            return True

        eventually(refused)
        calls = server.calls
        assert refused()
        assert server.calls == calls


def test_no_op_fails_when_one_of_two_replicas_is_killed_under_load(rng):
    inputs = [rng.standard_normal((rows, 64)) for rows in (2, 40, 5000, 9000)]
    half_way = threading.Event()

    def load(x):
        for step in range(40):
            np.testing.assert_array_equal(client.transpose(x), x.T)
            if step == 10:
                half_way.set()

    with Server() as a, Server() as b, Client([a.address, b.address]) as client:
        with ThreadPoolExecutor(len(inputs)) as pool:
            loads = [pool.submit(load, x) for x in inputs]
            assert half_way.wait(60)
            assert not all(each.done() for each in loads)
            a.kill()
        assert [each.result() for each in loads] == [None] * len(inputs)
