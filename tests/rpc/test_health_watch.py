"""Watchers of the health service, as every client of a ``dns:`` name or of replicas is one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tensorwire_server.rpc import health
from tests.support.servers import Server

REQUEST, STATUS = health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse


def watch(channel, service=""):
    return health_pb2_grpc.HealthStub(channel).Watch(REQUEST(service=service), timeout=20)


@pytest.fixture
def probe():
    """The service alone, with a function that opens a channel to it."""
    probe, server = health.Health(["named"]), grpc.server(ThreadPoolExecutor(1))
    probe.add_to(server)
    address, channels = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", []

    def connect():
        channels.append(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
        return channels[-1]

    server.start()
    yield probe, connect
    for channel in channels:
        channel.close()
    server.stop(0)


def test_watchers_that_come_and_go_at_once_do_not_stop_the_server():
    def come_and_go(_):
        with server.channel() as channel:
            for _ in range(40):
                call = watch(channel)
                assert next(call).status == STATUS.SERVING
                call.cancel()

    with Server() as server, server.client(timeout=20) as client:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(come_and_go, range(8)))
        assert client.max_abs([-2.0]) == 2


def test_a_watcher_hears_each_change_of_its_own_name_once(probe):
    probe, connect = probe
    named, alive, unknown = (watch(connect(), n) for n in ("named", health.LIVENESS, "other"))
    assert next(named).status == next(alive).status == STATUS.NOT_SERVING
    assert next(unknown).status == STATUS.SERVICE_UNKNOWN
    probe.set(serving=True)
    assert next(named).status == next(alive).status == STATUS.SERVING
    probe.set(serving=True)
    probe.set(serving=True, is_stale=True)
    assert next(named).status == STATUS.NOT_SERVING
    probe.shut_down()
    assert next(alive).status == STATUS.NOT_SERVING


def test_a_watcher_that_takes_nothing_holds_up_no_other_and_is_ended(probe, monkeypatch):
    probe, connect = probe
    monkeypatch.setattr(health, "_CLIENT_SECONDS", 1)
    # Whether a full window blocks a message depends on gRPC's release, so this stands in for it.
    sending, cancelled = threading.Event(), threading.Event()
    context = SimpleNamespace(add_callback=lambda _: True, cancel=cancelled.set)

    def send(_):
        sending.set()
        assert cancelled.wait(20)

    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(probe._watch, pool, iter([REQUEST()]), context, send)
        assert sending.wait(20)
        other = watch(connect())
        for serving in (False, True, False):
            probe.set(serving)
            assert next(other).status == (STATUS.SERVING if serving else STATUS.NOT_SERVING)
        stuck.result()
