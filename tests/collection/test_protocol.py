"""The service as a client in another language sees it: generated stubs, and no Arrow."""

import grpc
import numpy as np
import pytest

from tensorwire.v1 import collection_pb2 as pb
from tensorwire.v1 import collection_pb2_grpc
from tests.support.rigged_fixtures import server, shared_server  # noqa: F401
from tests.support.servers import eventually
from tests.support.service import operand

IDS = {"type": "FIELD_TYPE_INT", "ints": [10, 20]}
ONE = {"type": "FIELD_TYPE_INT", "ints": [1]}


def equal(value):
    return {"operator": "FILTER_OPERATOR_EQ", "field": "n", "values": ONE | {"ints": [value]}}


def negated(where, times):
    return (
        negated({"operator": "FILTER_OPERATOR_NOT", "filters": [where]}, times - 1)
        if times
        else where
    )


def upsert(stub, *fields, **rows):
    rows = rows or {"ids": IDS, "fields": fields}
    stub.UpsertRows(
        pb.UpsertRowsRequest(collection="c", rows=rows, vectors=operand(np.array([[1.0], [2.0]])))
    )


@pytest.fixture
def stub(server):  # noqa: F811
    stub = collection_pb2_grpc.CollectionServiceStub(server.raw)
    stub.CreateCollection(pb.CreateCollectionRequest(collection="c", dim=1))
    upsert(stub, {"name": "n", "type": "FIELD_TYPE_INT", "ints": [1, 2]})
    yield stub
    assert stub.CountRows(pb.CountRowsRequest(collection="c")).count == 2
    stub.DeleteCollection(pb.DeleteCollectionRequest(collection="c"))


def test_typed_columns_go_both_ways(stub):
    tags = {"name": "tags", "type": "FIELD_TYPE_STRING_LIST", "nulls": [True, False]}
    upsert(stub, tags | {"ints": [1, 2], "strings": ["ignored", "a", "b"]})
    request = pb.SearchRowsRequest(
        collection="c", queries=operand(np.array([5.0])), k=2, fields=["tags"], reply_as_values=True
    )
    assert stub.SearchRows(request) == pb.SearchRowsResponse(
        distances={"dtype": "DATA_TYPE_FLOAT64", "shape": [2], "values": [3, 4]},
        rows={
            "ids": IDS | {"ints": [20, 10]},
            "fields": [tags | {"nulls": [False, True], "ints": [2, 0], "strings": ["a", "b"]}],
        },
    )
    contains = {"type": "FIELD_TYPE_STRING", "strings": ["ignored"]}
    where = {"operator": "FILTER_OPERATOR_CONTAINS", "field": "tags", "values": contains}
    assert stub.CountRows(pb.CountRowsRequest(collection="c", where=where)).count == 0


def test_json_keeps_its_text_and_lists_of_integers_their_items(stub):
    texts = ['{ "k": [1.10, "\\ud83d\\ude00"] }', f'"{"[" * 99}"']
    fields = [
        {"name": "j", "type": "FIELD_TYPE_JSON", "strings": texts},
        {"name": "l", "type": "FIELD_TYPE_INT_LIST", "ints": [0, 2], "items": [4, 9]},
    ]
    upsert(stub, *fields)
    got = stub.GetRows(pb.GetRowsRequest(collection="c", fields=["j", "l"]))
    assert got.rows == pb.Rows(ids=IDS, fields=fields)


def field(**column):
    return lambda stub: upsert(stub, {"name": "f", "type": "FIELD_TYPE_INT"} | column)


def json_field(text):
    return field(type="FIELD_TYPE_JSON", strings=["{}", text])


def declare(*fields):
    return lambda stub: stub.DeclareFields(pb.DeclareFieldsRequest(collection="c", fields=fields))


def update(**request):
    return lambda stub: stub.UpdateRows(pb.UpdateRowsRequest(collection="c", **request))


def count(where):
    return lambda stub: stub.CountRows(pb.CountRowsRequest(collection="c", where=where))


def packed(data, dtype=np.uint8):
    return lambda stub: upsert(stub, packed=operand(np.frombuffer(data, dtype)).tensor)


MALFORMED = {
    "field 'f' must have a known FieldType, got 0": field(type=0),
    "field 'f' is of type int, and must have no floats": field(floats=[1, 2]),
    "no nulls or one for each of its 2 ints, got 1": field(ints=[1, 2], nulls=[True]),
    "field 'f' must have a value for each of the 2 ids, got 1": field(ints=[1]),
    "add up to its 1 strings": field(type="FIELD_TYPE_STRING_LIST", ints=[2, -1], strings=["a"]),
    "add up to its 1 items": field(type="FIELD_TYPE_INT_LIST", ints=[1, 1], items=[1]),
    "'f' must be valid JSON, got the text '1, 2' for id 20": json_field("1, 2"),
    "'f' must be valid JSON, got the text '' for id 20": json_field(""),
    "no NaN or infinity, got the text '[NaN]' for id 20": json_field("[NaN]"),
    "no NaN or infinity, got the text '1e999' for id 20": json_field("1e999"),
    "'f' must be valid Unicode, got the text": json_field('{"\\uD800": 1}'),
    "at most 64 deep, got the text '[[[": json_field("[" * 500_000),
    'at most 64 deep, got the text \'{"a"': json_field(f'{{"a": {"[" * 64}{"]" * 64}, "a": 1}}'),
    "may take 1,048,576 bytes, got 1,048,577 for id 20": json_field("1" * (2**20 + 1)),
    "must have a known FieldType but NULL, got 1": declare({"name": "f", "type": 1}),
    "field 'f' must come once": declare(*[{"name": "f", "type": "FIELD_TYPE_INT"}] * 2),
    "rows must have no ids beside where": update(rows={"ids": IDS}, where=equal(1)),
    "'n' must have one value, got 2": update(
        rows={"fields": [IDS | {"name": "n"}]}, where=equal(1)
    ),
    "$eq of 'n' must be valid JSON": count(
        equal(1) | {"values": {"type": "FIELD_TYPE_JSON", "strings": ["x"]}}
    ),
    "do not start with $": field(name="$slot", ints=[0, 0]),
    "must come once": lambda stub: upsert(stub, IDS | {"name": "f"}, IDS | {"name": "f"}),
    "rows must have a column of ids": lambda stub: upsert(stub, fields=[]),
    "ids must be of type int, got the float": lambda stub: upsert(
        stub, ids={"type": "FIELD_TYPE_FLOAT", "floats": [1, 2]}
    ),
    "must be a valid Rows": packed(b"\xff\xff"),
    "packed as a list of uint8": packed(b"\0\0", np.uint16),
    "knows no field 9 of Rows": packed(b"\x48\x01"),
    "rows is required": lambda stub: stub.UpdateRows(pb.UpdateRowsRequest(collection="c")),
    "a collection's name must be": lambda stub: stub.CountRows(pb.CountRowsRequest()),
    "must have a known FilterOperator, got 0": count({"field": "n", "values": ONE}),
    "$eq must have values": count({"operator": "FILTER_OPERATOR_EQ", "field": "n"}),
    "$eq of 'n' must be one value, got 2": count(equal(1) | {"values": IDS}),
    "$not just one": count({"operator": "FILTER_OPERATOR_NOT"}),
    "at most 32 levels deep": count(negated(equal(1), 32)),
    "at most 1,024 conditions": count(
        {"operator": "FILTER_OPERATOR_OR", "filters": [equal(1)] * 1024}
    ),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_request_is_refused_by_name(stub, message):
    with pytest.raises(grpc.RpcError) as caught:
        MALFORMED[message](stub)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in caught.value.details()


def test_searches_with_the_same_filter_share_a_pass(server, stub):  # noqa: F811
    calls, before = [], server.passes
    with server.set("hold"):
        for value in (1, 1, 1, 1, 2):
            used = server.metric("memory_used_bytes")
            request = pb.SearchRowsRequest(
                collection="c", queries=operand(np.array([0.0])), k=2, where=equal(value)
            )
            calls.append(stub.SearchRows.future(request))
            eventually(lambda used=used: server.metric("memory_used_bytes") > used)
            list(stub.ListCollections(pb.ListCollectionsRequest()))  # It is in line by now.
    assert [list(call.result().rows.ids.ints) for call in calls] == [[10]] * 4 + [[20]]
    assert server.passes - before == 3
