"""A write that is cancelled after its last byte, but before its stream ends, stores nothing."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from tensorwire.v1 import compute_pb2, store_pb2, store_pb2_grpc
from tensorwire.wire.schema import METHODS
from tensorwire_server.rpc.exchange import Exchange
from tests.support.service import PATIENCE, operand, plaintext

ROUNDS = 32
ROW = np.ones((1, 4), np.float32)
FIRST = operand(np.int64([0]))
# By RPC: its header, given the operand with the values.
HEADERS = {
    "Put": lambda values: {"tensor": values},
    "Append": lambda values: {"values": values},
    "SetRows": lambda values: {"indices": FIRST, "values": values},
    "AddToRows": lambda values: {"indices": FIRST, "values": values},
}


def write(server, rpc, streamed):
    """A function that starts the call on a stream of requests, and those requests."""
    values = operand(shape=ROW.shape, stream_id=1) if streamed else operand(ROW)
    if rpc == "Run":
        start, request = server.compute.Run, compute_pb2.RunRequest
        header = request(pipeline={"steps": [{"put": {"name": "table", "tensor": values}}]})
    else:
        start, request = getattr(server.store, rpc).future, getattr(store_pb2, f"{rpc}Request")
        header = request(header={"name": "table", **HEADERS[rpc](values)})
    return start, [header, *[request(chunk={"stream_id": 1, "data": ROW.tobytes()})] * streamed]


def cancel_after_sending(start, requests, delay):
    sent, cancelled = threading.Event(), threading.Event()

    def stream():
        yield from requests
        sent.set()
        cancelled.wait(PATIENCE)

    call = start(stream())
    assert sent.wait(PATIENCE)
    time.sleep(delay)
    assert call.cancel()
    cancelled.set()


@pytest.mark.parametrize("streamed", [False, True], ids=["header only", "chunks"])
@pytest.mark.parametrize("rpc", [*HEADERS, "Run"])
def test_a_write_cancelled_before_its_stream_ends_stores_nothing(server, client, rpc, streamed):
    version = client.put("table", np.zeros((2, 4), np.float32)).version
    start, requests = write(server, rpc, streamed)
    for round_ in range(ROUNDS):
        # The cancellation finds the server before, amid and after its reading of the messages.
        cancel_after_sending(start, requests, delay=0.0005 * (round_ % 8))
        server.store.Stat(store_pb2.StatRequest(name="table"))  # Or calls pile up past the limit.
    server.until("open_calls", 0)
    assert client.stat("table").version == version
    ended = start(iter(requests))  # The same messages do write, once their stream ends.
    list(ended) if rpc == "Run" else ended.result()
    assert client.stat("table").version != version


def test_a_cancelled_stream_never_counts_as_received():
    """In a whole server, a write's own work usually outlasts the news of a cancellation.

    That must not be what saves it, so here nothing follows the receiving.
    """
    requests = [store_pb2.PutRequest(header={"name": "table", "tensor": operand(ROW)})]
    received = []

    def handle(requests, context):
        exchange = Exchange(METHODS["put"], requests, context, SimpleNamespace(stall_timeout=0))
        exchange._receive(exchange._open(), execution=None, engine=None)
        received.append(exchange)
        return b""

    def call_from(address):
        with plaintext(address) as channel:
            put = store_pb2_grpc.StoreServiceStub(channel).Put
            for round_ in range(4 * ROUNDS):
                cancel_after_sending(put.future, requests, delay=0.0005 * (round_ % 8))
            put(iter(requests), PATIENCE)

    handlers = {"Put": grpc.stream_unary_rpc_method_handler(handle)}
    service = grpc.method_handlers_generic_handler("tensorwire.v1.StoreService", handlers)
    with ThreadPoolExecutor(8) as threads:
        server = grpc.server(threads, [service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            call_from(f"127.0.0.1:{port}")
        finally:
            server.stop(None)
    assert len(received) == 1
