"""What a caller without the Python client sees."""

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import tensorwire
from tensorwire.v1 import compute_pb2, store_pb2
from tests.support.service import MIB, SERVING, Watched, array_of, health, operand, refusal


def values(numbers, shape, **more):
    return {"tensor": {"values": numbers, "shape": shape, **more}}


def test_values_go_in_and_come_back_on_request(server):
    request = compute_pb2.CdistRequest(x=values([0, 0, 6, 8], [2, 2]), y=values([3, 4], [1, 2]))
    plain = server.compute.Cdist(request).result
    assert (array_of(plain).dtype, array_of(plain).tolist()) == (np.float64, [[5], [5]])
    request.reply_as_values = True
    (streamed,) = server.compute.Run(iter([compute_pb2.RunRequest(cdist=request)]))
    for result in (server.compute.Cdist(request).result, streamed.cdist.result):
        assert (result.values, result.shape, result.data) == ([5, 5], [2, 1], b"")


def test_values_take_the_type_that_is_named(server, client):
    header = {"name": "typed", "tensor": values([1, -2], [2], dtype="DATA_TYPE_INT8")}
    server.store.Put(iter([store_pb2.PutRequest(header=header)]))
    assert client.get("typed").tobytes() == b"\x01\xfe"
    get = store_pb2.GetRequest(header={"name": "typed", "reply_as_values": True})
    assert [reply.tensor.values for reply in server.store.Get(iter([get]))] == [[1, -2]]


def test_values_never_carry_an_integer_that_they_round(server):
    def transposed(x):
        request = compute_pb2.TransposeRequest(x=x, axes=[0], reply_as_values=True)
        return server.compute.Transpose(request).result

    largest = values([1 - 2**53], [1], dtype="DATA_TYPE_INT64")
    assert transposed(largest).values == [1 - 2**53]
    with pytest.raises(grpc.RpcError, match=r"x must have integers of 2\^53 or more in data"):
        transposed(values([2**53 + 1], [1], dtype="DATA_TYPE_INT64"))
    result = transposed(operand(np.array([2**53 + 1])))
    assert (result.values, array_of(result).tolist()) == ([], [2**53 + 1])


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (operand(shape=[3], data=bytes(11)), r"x must have 12 bytes .* \(3,\), got 11"),
        (operand(shape=[3], values=[1, 2]), "x must have 3 values .* got 2"),
        (operand(shape=[1], values=[1], data=bytes(4)), "data or values, got both"),
        (operand(shape=[-1, -1], data=bytes(4)), "no negative extent"),
        (operand(shape=[1] * 33, data=bytes(4)), "at most 32 axes, got 33"),
        (operand(dtype=99, data=bytes(4)), "known dtype, got 99"),
        (operand(shape=[1], stream_id=1), "belongs in a streamed call"),
        ({}, "got neither"),
    ],
)
def test_a_malformed_tensor_is_named(server, x, text):
    with refusal("INVALID_ARGUMENT", "MALFORMED_REQUEST", f"^max_abs: .*{text}"):
        server.compute.MaxAbs(compute_pb2.MaxAbsRequest(x=x))


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (None, "x is required"),
        # In 64 bits, this shape has 0 bytes.
        (operand(shape=[2**32, 2**32]), "too large to address"),
        (values([0.5], [1], dtype="DATA_TYPE_INT32"), "must fit int32, got 0.5"),
    ],
)
def test_an_impossible_tensor_is_named(server, x, text):
    with refusal("INVALID_ARGUMENT", "INVALID_ARGUMENT", text):
        server.compute.MaxAbs(compute_pb2.MaxAbsRequest(x=x))


def test_wrong_shapes_types_and_names_get_typed_errors(client):
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"cross: .*\(4, 3\) and \(5, 3\)"):
        client.cross(np.ones((4, 3)), np.ones((5, 3)))
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"dequantize: codes .*float64"):
        client.dequantize(np.ones(3), 1.0)
    with pytest.raises(tensorwire.NotFoundError, match=r"max_abs: .*'absent'"):
        client.max_abs("absent")
    with pytest.raises(tensorwire.InvalidArgumentError, match="name"):
        client.max_abs("../" + "é" * 20_000)
    assert client.max_abs([2.0, -3.0]) == 3


@pytest.mark.parametrize(("rows", "as_values"), [(1024, False), (725, True)])
def test_a_result_too_large_for_a_message_is_refused_before_computing(server, rows, as_values):
    def request(count):
        x = operand(np.ones((count, 1), np.float32))
        return compute_pb2.CdistRequest(x=x, y=x, p=1, reply_as_values=as_values)

    passes = server.passes
    with refusal("RESOURCE_EXHAUSTED", "RESULT_TOO_LARGE", "may have 4,194,304; call Run"):
        server.compute.Cdist(request(rows))
    # The largest that is let through fits the limit of a client with default settings.
    assert server.compute.Cdist(request(rows - 1)).result.shape == [rows - 1] * 2
    server.settle()
    assert server.passes == passes + 1


def test_a_result_that_turns_out_too_large_is_refused_too(server):
    rows = operand(np.ones((600, 1), np.float32))
    with refusal("RESOURCE_EXHAUSTED", "RESULT_TOO_LARGE"):
        server.compute.RadiusSearch(compute_pb2.RadiusSearchRequest(queries=rows, corpus=rows))


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_message_past_the_limit_is_refused(server, compression):
    request = compute_pb2.MaxAbsRequest(x=operand(np.zeros(5 * MIB, np.uint8)))
    logged = len(server.log)
    with refusal("RESOURCE_EXHAUSTED", None):
        server.compute.MaxAbs(request, compression=compression)
    server.settle()
    assert "Traceback" not in server.log[logged:]


def test_a_lower_message_limit_sends_the_client_to_streams():
    x = np.arange(6000.0).reshape(2, -1)
    with Watched("--max-message-size=10kB") as server, server.client() as client:
        with refusal("RESOURCE_EXHAUSTED", "REQUEST_TOO_LARGE", "may have 10,000"):
            server.compute.Transpose(compute_pb2.TransposeRequest(x=operand(x)))
        assert np.array_equal(client.transpose(x), x.T)


def test_reflection_describes_the_services(server):
    stub = reflection_pb2_grpc.ServerReflectionStub(server.raw)
    questions = {"list_services": ""}, {"file_containing_symbol": "tensorwire.v1.ComputeService"}
    asked = (reflection_pb2.ServerReflectionRequest(**question) for question in questions)
    listed, described = stub.ServerReflectionInfo(asked)
    services = {"tensorwire.v1.ComputeService", "tensorwire.v1.StoreService"}
    assert services < {service.name for service in listed.list_services_response.service}
    files = described.file_descriptor_response.file_descriptor_proto
    (service,) = descriptor_pb2.FileDescriptorProto.FromString(files[0]).service
    assert {"Run", "Knn"} < {method.name for method in service.method}
    assert {health(server.raw, name) for name in ("", *services)} == {SERVING}


def test_an_array_that_is_two_arguments_is_sent_once(server, client, rng):
    z = rng.standard_normal((20, 1 << 14), np.float32)
    before = server.metric("received_bytes_total")
    once = client.cdist(z, z[:])
    server.settle()
    assert z.nbytes < server.metric("received_bytes_total") - before < z.nbytes + 4096
    assert np.array_equal(once, client.cdist(z, z.copy()))
