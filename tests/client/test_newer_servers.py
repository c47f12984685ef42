"""What a later server may send, which this client has to outlive."""

import grpc
import numpy as np
import pytest

import tensorwire
from tensorwire.v1.compute_pb2 import RunResponse
from tensorwire.v1.store_pb2 import GetResponse, ListTensorsResponse, StatResponse
from tensorwire.v1.tensor_pb2 import DATA_TYPE_UINT8, Tensor
from tensorwire.wire.schema import ADMITTED_HEADER
from tests.client.stand_ins import answering, both_clients


def unknown_field(payload):
    """Field 1000, as a message."""
    return b"\xc2\x3e" + bytes([len(payload)]) + payload


@both_clients
@pytest.mark.parametrize("streamed", [False, True], ids=["known output inline", "both streamed"])
def test_an_extra_output_its_chunks_and_new_messages_are_passed_over(connect, streamed):
    def run(requests, context):
        context.send_initial_metadata([(ADMITTED_HEADER, "1")])
        list(requests)
        elements = {"stream_id": 2} if streamed else {"data": b"\x07\x08"}
        result = Tensor(dtype=DATA_TYPE_UINT8, shape=[2], **elements)
        header = RunResponse(transpose={"result": result})
        extra = Tensor(dtype=99, shape=[3], stream_id=1)
        header.transpose.MergeFromString(unknown_field(extra.SerializeToString()))
        yield unknown_field(b"a notice")
        yield header
        yield RunResponse(chunk={"stream_id": 1, "data": b"ab"})
        if streamed:
            yield RunResponse(chunk={"stream_id": 2, "data": b"\x07\x08"})
        last = RunResponse(chunk={"stream_id": 1, "data": b"c"})
        yield last.SerializeToString() + unknown_field(b"a checksum")
        yield unknown_field(b"statistics")

    with answering(run=run) as port, connect(f"127.0.0.1:{port}") as client:
        assert client.transpose(np.zeros((2, 1 << 20), np.uint8)).tolist() == [7, 8]


@both_clients
def test_a_tensor_of_an_unknown_type_is_listed_and_only_its_download_is_refused(connect):
    stored = {"name": "new", "dtype": 99, "shape": [1]}
    handlers = {
        "list_tensors": lambda *_: iter([ListTensorsResponse(tensors=[stored])]),
        "stat": lambda *_: iter([StatResponse(stored=stored)]),
        "get": lambda *_: iter([GetResponse(tensor={"dtype": 99, "shape": [1], "data": b"1"})]),
    }
    with answering(**handlers) as port, connect(f"127.0.0.1:{port}") as client:
        (listed,) = client.list_tensors()
        assert (listed.name, listed.shape, listed.dtype) == ("new", (1,), np.void)
        assert client.stat("new") == listed
        with pytest.raises(tensorwire.FailedPreconditionError, match=r"type 99.* upgrade"):
            client.get("new")


@both_clients
@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("PERMISSION_DENIED", tensorwire.PermissionDeniedError),
        ("UNIMPLEMENTED", tensorwire.FailedPreconditionError),
        ("ALREADY_EXISTS", tensorwire.FailedPreconditionError),
        ("ABORTED", tensorwire.FailedPreconditionError),
        ("DATA_LOSS", tensorwire.FailedPreconditionError),
        ("OUT_OF_RANGE", tensorwire.InvalidArgumentError),
        ("UNKNOWN", tensorwire.InternalError),
    ],
)
def test_a_new_status_keeps_its_text_and_its_reason(connect, code, error):
    def refuse(requests, context):
        context.set_trailing_metadata([("tensorwire-reason", "NEW_WORD")])
        context.abort(grpc.StatusCode[code], "the cause")

    with answering(delete=refuse) as port, connect(f"127.0.0.1:{port}") as client:
        with pytest.raises(error, match=r"^the cause$") as refusal:
            client.delete("a")
        assert refusal.value.reason == "NEW_WORD"
