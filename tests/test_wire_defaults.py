"""What a caller in another language gets from the fields that it leaves unset."""

import grpc
import numpy as np
import pytest

from tensorwire.v1 import compute_pb2 as pb
from tensorwire.v1 import compute_pb2_grpc, tensor_pb2
from tests.support import service

NAN = float("nan")


@pytest.fixture(scope="module")
def stub(local_client):
    with grpc.insecure_channel(local_client.address) as channel:
        yield compute_pb2_grpc.ComputeServiceStub(channel)


def operand(values, *shape, dtype="FLOAT64"):
    tensor = tensor_pb2.Tensor(dtype=f"DATA_TYPE_{dtype}", shape=shape, values=values)
    return tensor_pb2.Operand(tensor=tensor)


def refusal(method, request):
    with pytest.raises(grpc.RpcError) as caught:
        method(request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


def test_quantize_is_strict(stub):
    x, zeros = operand([NAN, 1], 2), operand([0, 0], 2)
    assert "x must be finite" in refusal(stub.Quantize, pb.QuantizeRequest(x=x))
    assert stub.Quantize(pb.QuantizeRequest(x=zeros, reply_as_values=True)).codes.values == [0, 0]
    request = pb.QuantizeRequest(x=x, paddle_compat=True, reply_as_values=True)
    assert stub.Quantize(request).codes.values == [32767, 32767]
    request.strict = True
    assert "exclude each other" in refusal(stub.Quantize, request)


def test_cos_sim_has_no_floor(stub):
    x, y = operand([1e-6, 0], 2), operand([0, 1e-6], 2)
    reply = stub.CosSim(pb.CosSimRequest(x=x, y=x, reply_as_values=True))
    assert list(reply.similarity.values) == pytest.approx([1])
    request = pb.CosSimGradRequest(x=x, y=y, grad=operand([1]), reply_as_values=True)
    assert list(stub.CosSimGrad(request).dx.values) == pytest.approx([0, 1e6])


def test_cross_neither_guesses_an_axis_nor_wraps(stub):
    x = operand(range(9), 3, 3)
    assert "axis is required" in refusal(stub.Cross, pb.CrossRequest(x=x, y=x))
    assert "axis is required" in refusal(stub.CrossGrad, pb.CrossGradRequest(x=x, y=x, grad=x))
    x, y = (operand(values, 3, dtype="INT32") for values in ([2**16, 0, 0], [0, 2**16, 0]))
    assert "must fit int32, got 4294967296" in refusal(stub.Cross, pb.CrossRequest(x=x, y=y))


def test_hashes_that_float64_would_merge_are_refused(stub):
    x, y = (service.operand(np.uint64([[2**63 + last]])) for last in (0, 1))
    assert "y must be exact in float64" in refusal(stub.Cdist, pb.CdistRequest(x=x, y=y, p=0))
    assert "corpus must be exact" in refusal(stub.Knn, pb.KnnRequest(queries=x, corpus=y, k=1, p=0))


def test_matmul_keeps_floats_and_guesses_no_axis(stub):
    weights = {"y": operand([0, 0, 127, 127], 2, 2, dtype="INT8"), "y_max_abs": operand([1, 2], 2)}
    request = pb.MatmulRequest(x=operand([1000, 1], 2), **weights, reply_as_values=True)
    assert "channel_axis of y is required" in refusal(stub.Matmul, request)
    request.y_channel_axis = 0
    assert "must give the columns of the result" in refusal(stub.Matmul, request)
    request.y_channel_axis = 1
    assert list(stub.Matmul(request).result.values) == pytest.approx([1, 2])
    request.quantize = tensor_pb2.DATA_TYPE_INT8
    assert stub.Matmul(request).result.values == [0, 0]
    request.x_channel_axis = 0
    assert "x_channel_axis needs x_max_abs" in refusal(stub.Matmul, request)
