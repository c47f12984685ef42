"""Vectors keep their values, or are refused. Through Python, and through a bare stub."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensorwire
from tensorwire import InvalidArgumentError
from tensorwire.v1 import collection_pb2 as pb
from tensorwire.v1 import collection_pb2_grpc, tensor_pb2
from tests.collection.model import contents
from tests.release.test_folder import unpacked
from tests.store.harness import serving
from tests.support.rigged_fixtures import server, shared_server  # noqa: F401
from tests.support.servers import eventually
from tests.support.service import operand

NOT_FINITE = [np.nan, np.inf, -np.inf]
DEFAULTS = [
    ("minkowski", 16, "float64"),
    ("cosine", 1, "float64"),
    ("minkowski", 17, "float32"),
    ("bit_hamming", 4, "uint8"),
    ("bit_hamming", 128, "uint8"),
]


@pytest.fixture
def create(client):
    yield lambda dim, **options: client.create_collection("c", dim, **options)
    client.delete_collection("c")
    client.delete("stored")


@pytest.fixture
def stub(server):  # noqa: F811
    stub = collection_pb2_grpc.CollectionServiceStub(server.raw)
    yield stub
    stub.DeleteCollection(pb.DeleteCollectionRequest(collection="c"))


def upsert(stub, vectors):
    ids = {"type": "FIELD_TYPE_INT", "ints": range(len(vectors))}
    stub.UpsertRows(
        pb.UpsertRowsRequest(collection="c", rows={"ids": ids}, vectors=operand(vectors))
    )


def refusal(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


@pytest.mark.parametrize(("metric", "dim", "dtype"), DEFAULTS)
def test_the_default_dtype_follows_the_metric_and_the_dim(create, stub, metric, dim, dtype):
    assert create(dim, metric=metric).info().dtype == dtype
    request = pb.CreateCollectionRequest(collection="c", dim=dim, metric=f"METRIC_{metric.upper()}")
    stub.CreateCollection(request)
    info = stub.DescribeCollection(pb.DescribeCollectionRequest(collection="c")).info
    assert tensor_pb2.DataType.Name(info.dtype) == f"DATA_TYPE_{dtype.upper()}"


def test_map_coordinates_keep_their_distance(create):
    places = create(2)
    places.upsert([1, 2], [[5e6, 4e6], [5e6 + 0.1, 4e6]])
    assert places.search([5e6, 4e6], 2).distances.tolist() == [0, 5e6 + 0.1 - 5e6]


def test_exist_ok_without_a_dtype_takes_the_one_that_is_there(create, stub):
    create(2, dtype="float32")
    assert create(2, exist_ok=True).info().dtype == "float32"
    stub.CreateCollection(pb.CreateCollectionRequest(collection="c", dim=2, dtype="DATA_TYPE_INT8"))
    stub.CreateCollection(pb.CreateCollectionRequest(collection="c", dim=2, exist_ok=True))
    info = stub.DescribeCollection(pb.DescribeCollectionRequest(collection="c")).info
    assert info.dtype == tensor_pb2.DATA_TYPE_INT8


@pytest.mark.parametrize("bad", NOT_FINITE)
@pytest.mark.parametrize("rows", [3, 3000])  # In one message, and in a stream of several blocks.
def test_a_vector_or_query_that_is_not_finite_is_refused_by_row(client, create, bad, rows):
    collection, vectors = create(256), np.ones((rows, 256), np.float32)
    collection.upsert([0], vectors[:1])
    vectors[-1, 5] = bad
    client.put("stored", vectors)
    rule = f"must be finite, got {bad} in row {rows - 1}$"
    for given in (vectors, "stored"):
        with pytest.raises(InvalidArgumentError, match=f"vectors {rule}"):
            collection.upsert(np.arange(rows), given)
        for search in (collection.search, collection.radius_search):
            with pytest.raises(InvalidArgumentError, match=f"queries {rule}"):
                search(given, 1)
    with pytest.raises(InvalidArgumentError, match=f"got {bad} in row 0"):
        collection.search(vectors[-1], 1)
    assert collection.count() == 1


def test_a_stub_meets_the_same_refusals(stub):
    stub.CreateCollection(pb.CreateCollectionRequest(collection="c", dim=1))
    holed = np.array([[1], [np.nan]])
    assert "vectors must be finite, got nan in row 1" in refusal(upsert, stub, holed)
    assert f"the integer {2**53 + 1}" in refusal(upsert, stub, np.array([[2**53 + 1]]))
    for call, request in (
        (stub.SearchRows, pb.SearchRowsRequest(collection="c", queries=operand(holed), k=1)),
        (stub.RadiusSearchRows, pb.RadiusSearchRowsRequest(collection="c", queries=operand(holed))),
    ):
        assert "queries must be finite, got nan in row 1" in refusal(call, request)


def test_a_refused_query_does_not_fail_those_that_share_its_pass(create, rng):
    collection, vectors = create(64), rng.random((4000, 64))
    collection.upsert(np.arange(4000), vectors)

    def nearest(row):
        try:
            return collection.search(vectors[row] * (np.nan if row % 3 else 1), 1).ids.item()
        except InvalidArgumentError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(nearest, range(48))) == [None if n % 3 else n for n in range(48)]


def test_stored_rows_of_nan_still_load_and_compact(tmp_path):
    """Release 0.2.0 took them."""
    with tensorwire.embedded(data_dir=unpacked("0.2.0", tmp_path), backend="numpy") as client:
        collection = client.collection("docs")
        collection.update(["not-finite"], {"n": [1]})
        collection.delete(["", "d", "é"])
        collection.compact()
        assert len(np.load(tmp_path / "docs@vectors.npy")) == 2
        vector = collection.get(["not-finite"], vectors=True).vectors[0]
        np.testing.assert_array_equal(vector, [np.nan, np.inf, 0, 0])
        assert collection.search([1, 1, 1, 1], 2).ids.tolist() == ["a", "not-finite"]


@pytest.mark.parametrize(
    ("dtype", "kept", "rounded"),
    [("float16", 2050, 2049), ("float32", -(2**40), -(2**24) - 1), ("float64", 2**62, 2**63 - 1)],
)
def test_an_integer_that_a_stored_type_would_round_is_refused(client, create, dtype, kept, rounded):
    collection = create(1, dtype=dtype)
    client.put("stored", np.zeros((1, 1), dtype), persistent=False)
    for write in (
        lambda rows: collection.upsert([1], rows),
        lambda rows: client.append("stored", rows),
        lambda rows: client.set_rows("stored", [0], rows),
    ):
        write([[kept]])
        with pytest.raises(InvalidArgumentError, match=f"fit {dtype}, got the integer {rounded},"):
            write([[rounded]])
    assert contents(collection)[1] == [[kept]]
    assert client.get("stored").tolist() == [[kept], [kept]]


def test_packed_bits_may_be_int8(client, create, stub):
    codes, signed = create(2, metric="bit_hamming"), np.int8([[-1, -128], [1, 0]])
    client.put("stored", signed)
    codes.upsert([1, 2], signed)
    codes.upsert([3, 4], "stored")
    assert contents(codes)[1] == [[255, 128], [1, 0]] * 2
    assert client.get("stored").tolist() == signed.tolist()
    for query in (signed[0], signed[0].view(np.uint8)):
        assert codes.search(query, 4).distances.tolist() == [0, 0, 8, 8]
    assert codes.radius_search("stored", 0).ids.tolist() == [1, 3, 2, 4]

    stub.CreateCollection(
        pb.CreateCollectionRequest(collection="c", dim=2, metric="METRIC_BIT_HAMMING")
    )
    upsert(stub, signed)
    request = pb.SearchRowsRequest(
        collection="c", queries=operand(signed[0]), k=2, reply_as_values=True
    )
    assert stub.SearchRows(request).distances.values == [0, 8]


def test_a_collection_of_int8_bits_takes_uint8(create):
    codes = create(1, metric="bit_hamming", dtype="int8")
    codes.upsert([1, 2], np.uint8([[255], [1]]))
    assert contents(codes)[1] == [[-1], [1]]
    assert codes.search(np.uint8([254]), 2).distances.tolist() == [1, 8]


def test_vectors_in_files_are_checked_and_read_as_bits(tmp_path, rng):
    signed = rng.integers(-128, 128, (4000, 8192), np.int8)
    holed = np.ones((1000, 8192), np.float32)
    holed[900, 1] = np.nan
    with serving("--data-dir", tmp_path, "--memory-limit=32MiB", "--backend=numpy") as client:
        codes = client.create_collection("codes", 8192, metric="bit_hamming")
        client.put("signed", signed)
        codes.upsert(np.arange(4000), "signed")
        codes.upsert([4000], signed[:1])
        eventually(lambda: "its rows stay in its file" in client.server.log)
        got = codes.get([3999, 4000], vectors=True).vectors
        np.testing.assert_array_equal(got, signed[[3999, 0]].view(np.uint8))
        floats = client.create_collection("floats", 8192)
        client.put("holed", holed)
        with pytest.raises(InvalidArgumentError, match="got nan in row 900"):
            floats.upsert(np.arange(1000), "holed")


def test_only_bits_are_read_with_the_other_sign(create):
    with pytest.raises(InvalidArgumentError, match="must fit uint8, got -1"):
        create(1, dtype="uint8").upsert([1], np.int8([[-1]]))
