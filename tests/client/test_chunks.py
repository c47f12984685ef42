"""The chunk codec, against protobuf's own."""

import numpy as np
import pytest

from tensorwire.v1 import compute_pb2, store_pb2
from tensorwire.wire import chunks
from tensorwire.wire.schema import METHODS

SIZES = [1, 123, 124, 127, 128, 16383, 16384, chunks.CHUNK_BYTES, chunks.CHUNK_BYTES + 1]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("stream_id", [1, 127, 128, 2**32 - 1])
def test_messages_are_protobufs_own(rng, size, stream_id):
    array = rng.integers(0, 256, size, np.uint8)
    received = b""
    for message, count in chunks.encode(stream_id, array):
        parsed = store_pb2.PutRequest.FromString(message)
        assert parsed.SerializeToString() == message
        assert chunks.peek(message) == (parsed.chunk.stream_id, parsed.chunk.data)
        assert (parsed.chunk.stream_id, len(parsed.chunk.data)) == (stream_id, count)
        received += parsed.chunk.data
    assert received == array.tobytes()


def test_peek_never_disagrees_with_protobuf(rng):
    valid = compute_pb2.RunRequest(chunk={"stream_id": 300, "data": b"abcdef"}).SerializeToString()
    accepted = 0
    for _ in range(3000):
        message = bytearray(valid[: rng.integers(len(valid) - 2, len(valid) + 1)])
        message[rng.integers(len(message))] = rng.integers(256)
        message = bytes(message) + rng.bytes(rng.integers(2))
        if peeked := chunks.peek(message):
            chunk = compute_pb2.RunRequest.FromString(message).chunk
            assert peeked == (chunk.stream_id, chunk.data)
            accepted += 1
    assert 0 < accepted < 3000


def test_every_streamed_message_keeps_its_chunk_in_field_1():
    kinds = [kind for method in METHODS.values() for kind in (method.request, method.response)]
    fields = [kind.DESCRIPTOR.fields_by_name.get("chunk") for kind in kinds]
    assert {field.number for field in fields if field} == {1}
