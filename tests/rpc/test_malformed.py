"""No request, however bent, gives INTERNAL or UNKNOWN, hangs, or leaks."""

import copy
import zlib

import grpc
import numpy as np
import pytest

from tensorwire.wire.replies import Reply
from tensorwire.wire.schema import COLLECTION_SERVICE, METHODS
from tests.rpc import malformed
from tests.rpc.malformed import CARRIED, STORED, as_stream, is_streamed, pick, valid_requests
from tests.support.service import PATIENCE, Watched, empty, verdict

NAMES = [name for name in METHODS if not METHODS[name].carries_others]
REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED"}


def send(server, method, messages):
    """The reply's messages, or the refusal's status."""
    try:
        if len(messages) == 1 and not method.streams_reply:
            return [server.raw.unary_unary(method.path)(messages[0], PATIENCE)]
        return list(server.raw.stream_stream(method.path)(iter(messages), PATIENCE))
    except grpc.RpcError as error:
        code, reason = verdict(error)
        shown = [message[:400] for message in messages]
        assert code in REFUSALS and reason, f"{error.details()}\n{shown}\n{server.log[-2000:]}"  # noqa: PT017, PT018
        return code


def prepare(name, client, seed=0):
    for stored, array in STORED.items():
        client.put(stored, array)
    if METHODS[name].service == COLLECTION_SERVICE:
        client.delete_collection("table")
        table = client.create_collection("table", 3)
        table.upsert([1, 2], STORED["table"][:2], fields=malformed.FIELDS)
    return np.random.default_rng([zlib.crc32(name.encode()), seed])


def send_bent(server, client, name, rounds, seed=0):
    rng, outcomes = prepare(name, client, seed), set()
    for _ in range(rounds):
        request = copy.deepcopy(pick(rng, valid_requests()[name]))
        for _ in range(pick(rng, (0, 1, 1, 1, 1, 2, 2, 3))):
            malformed.bend(rng, request)
        method, messages = METHODS[name], [request.SerializeToString()]
        if is_streamed(name) or (name in CARRIED and rng.random() < 0.1):
            method, messages = as_stream(rng, name, request)
        if rng.random() < 0.05:
            at = rng.integers(min(len(messages[0]), 40) + 1)
            messages[0] = messages[0][:at] + rng.bytes(1) + messages[0][at + 1 :]
        outcomes.add(isinstance(send(server, method, messages), list))
    assert outcomes == {True, False}, "some must be served and some refused"


@pytest.mark.parametrize("name", NAMES)
def test_bent_requests(server, client, name):
    send_bent(server, client, name, rounds=50)


@pytest.mark.slow
def test_many_more_bent_requests():
    with Watched("--memory-limit=256MiB") as server, server.client() as client:
        for name in NAMES:
            send_bent(server, client, name, rounds=300, seed=1)
        empty(client)
        server.settle()


def tensors_of(method, messages):
    reply = Reply(method.response)
    for message in messages:
        reply.add(message)
    return {name: (array.shape, array.tobytes()) for name, array in reply.tensors.items()}


# A request without a tensor has no chunks to break.
WITH_CHUNKS = CARRIED.keys() - {"keyword_search_rows", "find_duplicate_rows"}


@pytest.mark.parametrize("name", [n for n in NAMES if n in WITH_CHUNKS or is_streamed(n)])
def test_broken_streams_are_refused_and_change_nothing(server, client, name):
    rng = prepare(name, client)
    with_chunks = [each for each in valid_requests()[name] if malformed.tensors_in(each)]
    request, before = pick(rng, with_chunks), client.list_tensors()
    method, messages = as_stream(rng, name, request)
    for fault, sequence in malformed.broken_sequences(rng, method, messages).items():
        assert send(server, method, sequence) == "INVALID_ARGUMENT", fault
    assert client.list_tensors() == before

    streamed = send(server, method, messages)
    assert isinstance(streamed, list)
    if name in CARRIED:
        unary = send(server, METHODS[name], [request.SerializeToString()])
        assert tensors_of(method, streamed) == tensors_of(METHODS[name], unary)


@pytest.mark.parametrize("name", NAMES)
def test_an_unknown_field_is_refused_at_every_depth(server, client, name):
    rng = prepare(name, client)
    valid = valid_requests()[name][0]
    for place in range(len(malformed.parts(valid))):
        request = copy.deepcopy(valid)
        malformed.parts(request)[place].MergeFromString(malformed.UNKNOWN_FIELD)
        call = METHODS[name], [request.SerializeToString()]
        if is_streamed(name):
            call = as_stream(rng, name, request)
        assert send(server, *call) == "INVALID_ARGUMENT"
