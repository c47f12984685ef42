"""Pings on a connection that has no call, as HTTP/2 frames (RFC 9113). They take real time."""

import contextlib
import socket
import struct
import time

import pytest

from tests.support.servers import Server

SETTINGS, PING, GOAWAY = 4, 6, 7
ACK = 1


class Idle(contextlib.AbstractContextManager):
    def __init__(self, address):
        host, port = address.split(":")
        self._socket = socket.create_connection((host, int(port)), timeout=60)
        self._stream = self._socket.makefile("rb")
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS, 0)
        self.expect(SETTINGS, 0)
        self.send(SETTINGS, ACK)

    def send(self, kind, flags, payload=b""):
        self._socket.sendall(struct.pack(">xHBBI", len(payload), kind, flags, 0) + payload)

    def expect(self, *wanted):
        while True:
            size, kind, flags, _ = struct.unpack(">xHBBI", self._stream.read(9))
            payload = self._stream.read(size)
            assert kind != GOAWAY, payload
            if (kind, flags) == wanted:
                return

    def __exit__(self, *exception):
        self._stream.close()
        self._socket.close()


@pytest.mark.slow
def test_the_server_pings_an_idle_connection_and_accepts_its_pings():
    with Server() as server, Idle(server.address) as silent, Idle(server.address) as pinging:
        for pause in (0, 11, 11, 11):  # gRPC ends a connection at the third ping that it resents.
            time.sleep(pause)
            pinging.send(PING, 0, bytes(8))
            pinging.expect(PING, ACK)
        pinging.send(SETTINGS, 0)
        pinging.expect(SETTINGS, ACK)
        silent.expect(PING, 0)
