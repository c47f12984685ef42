"""Uploads that end early, as the caller and as a scripted server see them."""

import queue
import threading

import grpc
import numpy as np
import pytest

import tensorwire
from tensorwire.wire.schema import ADMITTED_HEADER
from tests.client.stand_ins import answering, both_clients

# Far more than can be sent before any test here ends, in no memory at all.
ENDLESS = np.broadcast_to(np.uint8(0), (1 << 40,))


def admit(requests, context):
    next(requests)
    context.send_initial_metadata([(ADMITTED_HEADER, "1")])


def ended(context):
    event = threading.Event()
    if not context.add_callback(event.set):
        event.set()
    return event


@both_clients
def test_a_failing_upload_is_cancelled_before_its_last_byte(connect):
    arrived, admitted = queue.SimpleQueue(), threading.Event()

    def put(requests, context):
        received = 0
        admit(requests, context)
        admitted.set()
        try:
            for message in requests:
                received += len(message)
            ended(context).wait()  # A client that merely ended its stream would wait for ever.
        finally:
            arrived.put(received)
        return iter(())

    def fail(done, total):
        if done == total:
            admitted.wait(60)
            raise ZeroDivisionError

    with answering(put=put) as port, connect(f"127.0.0.1:{port}") as client:
        with pytest.raises(ZeroDivisionError):
            client.put("a", ENDLESS[: 3 << 20], progress=fail)
        assert arrived.get(timeout=60) < 3 << 20


@both_clients
@pytest.mark.parametrize("reading", [False, True], ids=["stalled", "flowing"])
def test_a_deadline_during_an_upload_is_a_deadline(connect, reading):
    def put(requests, context):
        admit(requests, context)
        for _ in requests if reading else ():
            pass
        ended(context).wait()
        return iter(())

    with answering(put=put) as port, connect(f"127.0.0.1:{port}") as client:
        for _ in range(8):  # The deadline races with the chunks.
            with pytest.raises(tensorwire.DeadlineExceededError):
                client.put("a", ENDLESS, timeout=0.05)


@both_clients
def test_a_refusal_in_the_middle_of_an_upload_keeps_its_error(connect):
    def put(requests, context):
        admit(requests, context)
        next(requests)
        context.set_trailing_metadata([("tensorwire-reason", "DISK_FULL")])
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the disk is full")

    with answering(put=put) as port, connect(f"127.0.0.1:{port}") as client:
        for _ in range(20):
            with pytest.raises(tensorwire.ResourceExhaustedError, match="the disk is full"):
                client.put("a", ENDLESS, timeout=60)
