"""Requests whose parsed form is far larger than their bytes."""

import grpc
import numpy as np
import pytest

from tensorwire import InvalidArgumentError
from tensorwire.v1 import collection_pb2, compute_pb2, tensor_pb2
from tensorwire.wire.schema import REASON_TRAILER
from tensorwire_server.rpc.parsing import parse, parsed_bytes
from tests.support.servers import Server

MIB = 1 << 20
STREAM_ROWS, RUN = "CollectionService/StreamRows", "ComputeService/Run"


def nested(kind, path, body):
    """The bytes of a ``kind`` that has ``body`` at ``path``, with no message built."""
    name, _, rest = path.partition(".")
    field = kind.fields_by_name[name]
    body = nested(field.message_type, rest, body) if rest else body
    return varint(field.number << 3 | 2) + varint(len(body)) + body


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


@pytest.fixture(scope="module")
def server():
    with Server("--memory-limit=256MiB") as server, server.client(timeout=60) as client:
        client.create_collection("c", 1).upsert([1], [[0]])
        yield server


def reason_for(server, method, messages):
    peak = server.peak_resident_bytes()
    with server.channel() as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.stream_stream(f"/tensorwire.v1.{method}")(iter(messages), timeout=60))
    # The message itself is copied a few times.
    assert server.peak_resident_bytes() - peak < 8 * MIB + 3 * sum(map(len, messages))
    return dict(caught.value.trailing_metadata())[REASON_TRAILER]


@pytest.mark.parametrize(
    ("method", "path", "entry", "reason"),
    [
        (STREAM_ROWS, "upsert_rows.rows", b"\x12\0", "MALFORMED_REQUEST"),
        (STREAM_ROWS, "upsert_rows.rows.ids", b"\x3a\0", "REQUEST_TOO_LARGE"),
        (STREAM_ROWS, "upsert_rows.rows.ids", b"\xba\0\0", "MALFORMED_REQUEST"),
        (STREAM_ROWS, "upsert_rows.rows.ids", b"\x3a\0\x20\0", "MALFORMED_REQUEST"),
        (STREAM_ROWS, "count_rows.where", b"\x12\0", "MALFORMED_REQUEST"),
        (STREAM_ROWS, "get_rows", b"\x22\0", "REQUEST_TOO_LARGE"),
        (STREAM_ROWS, "get_rows", b"\x70\0", "UNKNOWN_FIELD"),
        (RUN, "pipeline", b"\x12\0", "MALFORMED_REQUEST"),
        (RUN, "transpose.x.tensor.shape", b"\1", "REQUEST_TOO_LARGE"),
    ],
    ids=[
        "columns",
        "strings",
        "long tags",
        "mixed",
        "filters",
        "names",
        "unknown",
        "steps",
        "shape",
    ],
)
def test_a_request_that_would_swell_is_refused_unbuilt(server, method, path, entry, reason):
    kind = compute_pb2.RunRequest if method == RUN else collection_pb2.StreamRowsRequest
    message = nested(kind.DESCRIPTOR, path, entry * (3 * MIB // len(entry)))
    assert reason_for(server, method, [message]) == reason


@pytest.mark.parametrize(
    ("path", "entry", "reason"),
    [("", b"\x12\0", "MALFORMED_REQUEST"), ("ids", b"\x3a\0", "MEMORY_LIMIT")],
    ids=["columns", "strings"],
)
def test_packed_rows_are_sized_and_reserved_for(server, path, entry, reason):
    data = entry * (8 * MIB)
    data = nested(collection_pb2.Rows.DESCRIPTOR, path, data) if path else data
    packed = {"dtype": tensor_pb2.DATA_TYPE_UINT8, "shape": [len(data)], "stream_id": 1}
    parts = [{"delete_rows": {"collection": "c", "ids": {"packed": packed}}}]
    for at in range(0, len(data), MIB):
        parts.append({"chunk": {"stream_id": 1, "data": data[at : at + MIB]}})
    messages = [collection_pb2.StreamRowsRequest(**part).SerializeToString() for part in parts]
    assert reason_for(server, STREAM_ROWS, messages) == reason


def test_a_long_list_of_names_is_refused_and_many_short_strings_are_taken(server):
    with server.client(timeout=60) as client:
        rows = client.collection("c")
        with server.channel() as channel, pytest.raises(grpc.RpcError, match="at most 4,096"):
            channel.unary_unary("/tensorwire.v1.CollectionService/GetRows")(b"\x22\1a" * 5000)
        for count in (2_400, 5_000):  # Inline, and packed.
            rows.upsert(range(count), np.zeros((count, 1)), fields={"tags": [[""] * 200] * count})
            assert rows.count() == count


def test_the_walk_counts_what_protobuf_parses(rng):
    lengths = rng.choice([0, 1, 127, 128, 129, 16_383, 16_384], 300)
    column = collection_pb2.Column(strings=["a" * n for n in lengths], ints=range(9))
    data = collection_pb2.Rows(fields=[column]).SerializeToString()
    empty = parsed_bytes(collection_pb2.Rows, b"\x12\0") - 2
    assert parsed_bytes(collection_pb2.Rows, data) == len(data) + empty + 48 * 300
    for end in rng.integers(1, len(data), 20):
        with pytest.raises(InvalidArgumentError, match="must be a valid Rows"):
            parse(collection_pb2.Rows, data[:end])
