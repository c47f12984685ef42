"""A ``dns:`` name whose replicas change, served by a name server of the test's own on loopback."""

import contextlib
import os
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tensorwire import Client, routes
from tensorwire.v1.compute_pb2 import GetServerInfoResponse
from tensorwire.v1.store_pb2 import DeleteResponse
from tests.client.stand_ins import answering, both_clients
from tests.support.servers import eventually

HOSTS = ["127.0.0.1", "127.0.0.2"]


class Lookup(socketserver.BaseRequestHandler):
    """Gives the server's ``hosts`` as the IPv4 addresses of any name (RFC 1035)."""

    def handle(self):
        query, endpoint = self.request
        question = query[12 : query.index(0, 12) + 5]
        hosts = self.server.hosts if question[-4:-2] == b"\0\1" else []
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(hosts), 0, 0)
        record = struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4)
        answers = b"".join(record + socket.inet_aton(host) for host in hosts)
        endpoint.sendto(header + question + answers, self.client_address)
        self.server.lookups += 1


@pytest.fixture
def name(monkeypatch):
    """A name with one replica at first, and a second one running. Deletes wait for ``name.go``."""
    monkeypatch.setattr(routes, "RENEWAL_SECONDS", 0.05)
    for variable in [each for each in os.environ if each.lower().endswith("_proxy")]:
        monkeypatch.delenv(variable)

    def delete(requests, context):
        names.deleting.set()
        names.go.wait(60)
        yield DeleteResponse()

    with contextlib.ExitStack() as stack:
        port = 0
        for host in HOSTS:
            info = [GetServerInfoResponse(device=host)]
            handlers = {"get_server_info": lambda *_, info=info: iter(info), "delete": delete}
            port = stack.enter_context(answering(f"{host}:{port}", **handlers))
        names = stack.enter_context(socketserver.UDPServer(("127.0.0.1", 0), Lookup))
        names.hosts, names.lookups, names.port = HOSTS[:1], 0, port
        names.deleting, names.go = threading.Event(), threading.Event()
        names.target = f"dns://127.0.0.1:{names.server_address[1]}/replicas.test.:{port}"
        threading.Thread(target=names.serve_forever, args=(0.02,)).start()
        stack.callback(names.shutdown)
        yield names


def answerers(client):
    return sorted({client.info().device for _ in range(4)})


def connections(port):
    own = psutil.Process().net_connections("tcp")
    return sum(each.raddr[1:] == (port,) for each in own if each.raddr)


@both_clients
def test_replicas_come_and_go_and_no_connection_is_left_behind(connect, name):
    with connect(name.target) as client:
        assert answerers(client) == HOSTS[:1]
        for hosts in (HOSTS, HOSTS[1:], HOSTS[:1]):
            name.hosts = hosts
            eventually(lambda: answerers(client) == name.hosts)
        eventually(lambda: connections(name.port) <= 2)
    eventually(lambda: connections(name.port) == 0)


@both_clients
def test_calls_go_on_while_the_name_has_no_address(connect, name):
    with connect(name.target) as client:
        assert answerers(client) == HOSTS[:1]
        name.hosts, before = [], name.lookups
        eventually(lambda: answerers(client) == HOSTS[:1] and name.lookups >= before + 4)
        name.hosts = HOSTS[1:]
        eventually(lambda: answerers(client) == HOSTS[1:])


def test_a_write_in_flight_outlasts_the_renewal(name):
    with Client(name.target) as client, ThreadPoolExecutor(1) as pool:
        write = pool.submit(client.delete, "a")
        assert name.deleting.wait(60)
        name.hosts = HOSTS[1:]
        eventually(lambda: answerers(client) == HOSTS[1:])
        name.go.set()
        assert write.result() is None
