"""Signals, a broken device, and a restart."""

import signal
import sys

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorwire
from tensorwire.v1 import compute_pb2
from tests.support.servers import Server, eventually
from tests.support.service import (
    NOT_SERVING,
    PATIENCE,
    SERVING,
    Rigged,
    Upload,
    Watched,
    endless,
    health,
    plaintext,
    refusal,
)

# Far beyond PATIENCE, so a server that waits it out fails the test.
LONG_GRACE = "--grace-period=3600"
SMALL = compute_pb2.MaxAbsRequest(x={"tensor": {"values": [-2.0]}}, reply_as_values=True)


def watch(server):
    statuses = health_pb2_grpc.HealthStub(server.raw).Watch(health_pb2.HealthCheckRequest())
    assert next(statuses).status == SERVING
    return statuses


def test_sigterm_finishes_the_calls_in_flight_and_says_not_serving_meanwhile(tmp_path):
    with Rigged(tmp_path, LONG_GRACE, "--health-listen=127.0.0.1:0") as server:
        statuses = watch(server)
        with server.set("hold"), plaintext(server.address_of("health")) as probe:
            computing = server.compute.MaxAbs.future(SMALL)
            eventually(lambda: server.passes)
            uploading = Upload(server.compute, 3, first=1).admitted()
            server.process.send_signal(signal.SIGTERM)
            assert next(statuses).status == NOT_SERVING
            assert health(probe) == NOT_SERVING
            with server.channel() as fresh:
                assert health(fresh, "tensorwire.v1.ComputeService") == NOT_SERVING
            late = Upload(server.compute, 2).admitted()
        assert computing.result().result.values == [2]
        uploading.finish()
        # A stream of late calls cannot keep the server up: the port closes behind the first ones.
        with server.channel() as fresh:
            eventually(lambda: is_closed(fresh))
        late.finish()
        assert server.process.wait(PATIENCE) == 0
    assert "Traceback" not in server.log


def is_closed(channel):
    check = health_pb2_grpc.HealthStub(channel).Check.future(health_pb2.HealthCheckRequest())
    return check.code().name != "OK"


def test_calls_that_outlast_the_grace_period_are_cut_off(tmp_path):
    with Rigged(tmp_path, "--grace-period=0.1") as server:
        computing = server.compute.Knn.future(endless())
        eventually(lambda: server.passes)
        uploading = Upload(server.compute, 2).admitted()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
        assert [call.code().name for call in (computing, uploading.call)] == ["UNAVAILABLE"] * 2
    assert "Traceback" not in server.log


class BusyInArrow(Server):
    """One of its threads reads a log for ever, as a replica's does while it catches up."""

    PROGRAM = """
import threading, time
from tensorwire_server.collection.ledger import entries
from tensorwire_server.core.parts import HostPart
from tensorwire_server.main import main

class Endless(HostPart):
    def read(self, rows):
        while True:
            time.sleep(0.001)

log = Endless(entries.encode([entries.commit(entries.Commit(1, None, None))]))
threading.Thread(target=list, args=[entries.decode(log, 0)], daemon=True).start()
main()
"""

    def command(self, listen, backend, flags):
        return [sys.executable, "-c", self.PROGRAM, "--listen", listen, "--backend", backend]


def test_work_in_the_background_does_not_turn_an_exit_into_a_crash():
    with BusyInArrow() as server:
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0


def test_a_broken_device_ends_the_server_with_an_error(tmp_path):
    with Rigged(tmp_path, LONG_GRACE) as server, server.set("broken"):
        statuses = watch(server)
        with refusal("UNAVAILABLE", "UNAVAILABLE", "max_abs: the device has failed"):
            server.compute.MaxAbs(SMALL)
        assert next(statuses).status == NOT_SERVING
        assert server.process.wait(PATIENCE) == 1
    assert "an illegal access" in server.log


def test_any_other_fault_fails_one_call_and_keeps_its_details_in_the_log(server, client):
    with server.set("faulty"), pytest.raises(tensorwire.InternalError) as caught:
        client.max_abs([1.0])
    assert "private detail" not in str(caught.value)
    eventually(lambda: "a private detail\\nerror: a forged line" in server.log)
    assert client.max_abs([1.0]) == 1


def test_a_client_carries_on_after_a_restart(tmp_path):
    address = f"unix:{tmp_path / 'socket'}"
    with tensorwire.Client(address) as client:
        with Watched(listen=address):
            client.put("lost", [1.0])
        # The killed server has left its socket behind.
        with Server(listen=address):
            assert client.list_tensors() == []
