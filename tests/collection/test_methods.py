"""Columns as people have them, what comes back, and calls too large for one message."""

import asyncio
import dataclasses
import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tensorwire
from tensorwire import CollectionInfo, NotFoundError
from tests.collection.model import contents, listed
from tests.store.harness import nearest, serving, whole_numbers

NOON = datetime.datetime(2026, 3, 1, 12)
PARIS = datetime.timezone(datetime.timedelta(hours=1))
BIG = 2**63 - 1

COLUMNS = [
    ("int", [BIG, None], [BIG, None]),
    ("int", np.ma.array([BIG, 5], mask=[0, 1]), [BIG, None]),
    ("int", np.array([1, 2], ">u2"), [1, 2]),
    ("int", np.arange(4)[::2], [0, 2]),
    ("int", range(2), [0, 1]),
    ("int", pd.Series([BIG, None], dtype="Int64"), [BIG, None]),
    ("int", [np.int8(1), pd.NA], [1, None]),
    ("int", pa.chunked_array([[1], [None]], pa.int16()), [1, None]),
    ("float", [1, 2.5], [1.0, 2.5]),
    ("float", np.float16([0.5, np.inf]), [0.5, np.inf]),
    ("float", [np.float32(0.5), np.int64(2)], [0.5, 2.0]),
    ("float", pd.Series([0.5, np.nan]), [0.5, None]),
    ("bool", np.array([True, False]), [True, False]),
    ("bool", [np.True_, None], [True, None]),
    ("string", np.array(["é", ""]), ["é", ""]),
    ("string", pd.Series(["a", np.nan], index=[7, 3]), ["a", None]),
    ("string", pd.Series(["a", np.nan], dtype=object), ["a", None]),
    ("string", pd.Series(["a", None], dtype="category"), ["a", None]),
    ("string", pd.Index(["a", "b"]), ["a", "b"]),
    ("string", pa.array(["x", "a", None], pa.large_string())[1:], ["a", None]),
    ("string", pa.array(["a", None]).dictionary_encode(), ["a", None]),
    ("timestamp", [NOON.replace(hour=13, tzinfo=PARIS), None], [NOON, None]),
    ("timestamp", [NOON.date(), np.datetime64(NOON, "h")], [NOON.replace(hour=0), NOON]),
    ("timestamp", np.array([NOON, "NaT"], "datetime64[ns]"), [NOON, None]),
    ("timestamp", pd.Series([NOON.replace(hour=13, tzinfo=PARIS), pd.NaT]), [NOON, None]),
    ("timestamp", [pd.Timestamp(NOON, tz="UTC"), pd.NaT], [NOON, None]),
    ("timestamp", pa.array([NOON.date(), None]), [NOON.replace(hour=0), None]),
    ("string_list", [("a", "b"), None], [["a", "b"], None]),
    ("string_list", [[], []], [[], []]),
    ("string_list", np.array([["a"], ["b"]]), [["a"], ["b"]]),
    ("string_list", pd.Series([np.array(["a"], object), np.nan]), [["a"], None]),
    ("string_list", pa.array([["x"], ["a"], None], pa.large_list(pa.string()))[1:], [["a"], None]),
    ("null", [None, None], [None, None]),
    ("null", pa.nulls(2, pa.int64()), [None, None]),
]


@pytest.mark.parametrize(("word", "given", "expected"), COLUMNS)
def test_a_column_comes_back_with_its_values(docs, word, given, expected):
    docs.update(["a", "b"], {"y": given})
    assert docs.info().fields["y"] == word
    got = docs.get(["a", "b"], fields=["y"]).fields["y"]
    assert got.tolist() == expected
    dtypes = {"int": "int64", "float": "float64", "bool": "bool", "timestamp": "datetime64[us]"}
    assert (got.dtype, np.ma.isMaskedArray(got)) == (dtypes.get(word, object), word in dtypes)


def test_what_comes_back_can_be_upserted(client, docs):
    docs.update(["b"], {"day": [NOON], "flag": [True]})
    rows, copy = docs.get(vectors=True), client.create_collection("copy", 2)
    copy.upsert(rows.ids, rows.vectors, fields=rows.fields)
    assert (contents(copy), copy.info().fields) == (contents(docs), docs.info().fields)
    client.delete_collection("copy")


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_a_whole_table_serves_as_fields(docs, table):
    frame = table({"id": ["a", "d"], "embedding": [[1.0, 2.0], [3.0, 4.0]]})
    docs.upsert(frame["id"], frame["embedding"], fields=table({"x": [7, 8]}))
    nulls = {name: [None, None] for name in ("n", "s", "tags")}
    assert contents(docs, ["a", "d"]) == (["a", "d"], [[1, 2], [3, 4]], {"x": [7.0, 8.0], **nulls})


def test_a_collection_has_a_name_apart_from_tensors(client, docs):
    assert client.list_tensors() == []
    client.put("docs", [[6.0, 8.0]])
    fields = {"n": "int", "x": "float", "s": "string", "tags": "string_list"}
    info = CollectionInfo("docs", 2, "minkowski", None, np.dtype("f8"), False, 3, "string", fields)
    info = dataclasses.replace(info, commit=docs.info().commit)
    assert client.list_collections() == [info] == [client.collection("docs").info()]
    docs.upsert(["d"], "docs")  # A stored tensor is an operand here too.
    assert docs.search("docs", 2).ids.tolist() == [["c", "d"]]
    client.delete_collection("docs")
    client.delete_collection("docs")
    for call in (lambda: client.collection("docs"), lambda: docs.upsert(["a"], [[1, 2]])):
        with pytest.raises(NotFoundError, match="no collection is named 'docs'"):
            call()
    assert client.get("docs").tolist() == [[6, 8]]
    client.delete("docs")


def test_hits_are_shaped_like_distances(docs):
    distances, ids, fields = docs.search([0, 0], 10, where={"n": {"$gte": 1}}, fields=["x", "s"])
    assert (distances.tolist(), ids.tolist()) == ([0, 5], ["a", "b"])
    assert listed(fields) == {"x": [0.5, None], "s": ["p", None]}
    none = docs.search(np.zeros((4, 2)), 3, where={"n": 9}, fields=["x"])
    assert none.ids.shape == none.fields["x"].shape == none.distances.shape == (4, 0)
    near = docs.radius_search([[0, 0], [9, 9], [6, 8]], 10, max_neighbors=2)
    assert (near.ids.tolist(), near.offsets.tolist()) == (list("abcbcb"), [0, 2, 4, 6])


def test_an_empty_collection_takes_any_field(client):
    empty = client.create_collection("empty", 2)
    assert empty.search([1, 2], 3, where={"a": 1}, fields=["b"]).fields["b"].shape == (0,)
    assert empty.search(None, 3).query_ids.shape == empty.get([1], after=0).ids.shape == (0,)
    assert empty.delete(where={"a": 1}) == empty.delete(["a"]) == 0
    empty.upsert([], np.empty((0, 2)), fields={"a": []})
    assert (empty.info().id_type, empty.info().fields) == (None, {})
    client.delete_collection("empty")


@pytest.mark.parametrize("metric", ["minkowski", "sqeuclidean", "cosine", "neg_dot"])
def test_distances_are_those_of_knn_on_the_matching_rows(client, rng, metric):
    vectors, queries = rng.standard_normal((3000, 16)), rng.standard_normal((5, 16))
    options = {"metric": metric, "p": 3 if metric == "minkowski" else None}
    collection = client.create_collection("c", 16, dtype="float16", **options)
    collection.upsert(np.arange(3000), vectors, fields={"rest": np.arange(3000) % 7})
    hits = collection.search(queries, 9, where={"rest": 0})
    expected = client.knn(queries, vectors[::7].astype(np.float16), 9, **options)
    np.testing.assert_array_equal(hits.distances, expected.distances, strict=True)
    np.testing.assert_array_equal(hits.ids, 7 * expected.indices, strict=True)
    client.delete_collection("c")


def test_a_collection_of_packed_bits_counts_those_that_differ(client):
    codes = client.create_collection("codes", 2, dtype="uint8", metric="bit_hamming")
    codes.upsert(["a", "b", "c"], [[15, 1], [255, 0], [254, 0]], fields={"n": [1, 2, 1]})
    hits = codes.search(np.uint8([255, 0]), 3, where={"n": 1})
    assert (hits.ids.tolist(), hits.distances.tolist()) == (["c", "a"], [1, 5])
    client.delete_collection("codes")


def test_calls_too_large_for_a_message_are_streamed(rng):
    count = 150_000  # More than a filter scans at once.
    ids, vectors = [f"row {n:06}" for n in range(count)], whole_numbers(rng, count, 4)
    with serving("--max-message-size=2MiB") as client:
        big = client.create_collection("big", 4, metric="sqeuclidean")
        big.upsert(ids, vectors, fields={"n": np.arange(count), "tags": [["t"]] * count})
        big.update(ids, {"text": ids})
        assert big.delete(ids[1::2], where={"text": {"$gte": "row"}}) == count // 2
        rows = big.get(ids, vectors=True)
        assert rows.ids.tolist() == rows.fields["text"].tolist() == ids[::2]
        np.testing.assert_array_equal(rows.vectors, vectors[::2])
        hits = big.search(vectors[:3], 50_000, where={"tags": {"$contains": "t"}}, fields=["n"])
        np.testing.assert_array_equal(
            hits.fields["n"], 2 * nearest(vectors[:3], vectors[::2], 50_000)[1]
        )


def test_pages_miss_no_row_while_others_come_and_go(client, rng):
    collection = client.create_collection("c", 1)
    ids = set(rng.choice(10**6, 2000, replace=False).tolist())
    collection.upsert(list(ids), np.zeros((len(ids), 1)))
    last = None
    while len(page := collection.get(limit=150, after=last).ids):
        assert page.tolist() == sorted(n for n in ids if last is None or n > last)[:150]
        last, new, gone = page[-1], rng.choice(10**6, 20), rng.choice(list(ids), 20)
        collection.upsert(new, np.zeros((20, 1)))
        collection.delete(gone)
        ids = (ids | set(new.tolist())) - set(gone.tolist())
    assert last >= max(ids)
    client.delete_collection("c")


def test_the_async_client_has_the_same_calls():
    async def calls(address):
        async with tensorwire.AsyncClient(address) as client:
            docs = await client.create_collection("docs", 1)
            await asyncio.gather(
                *(docs.upsert([n], [[n]], fields={"odd": [n % 2]}) for n in range(9))
            )
            await docs.update([4], {"odd": [1]})
            assert await docs.delete([5]) == 1
            hits = await (await client.collection("docs")).search([5], 2, where={"odd": 1})
            assert hits.ids.tolist() in ([4, 3], [4, 7])
            assert hits.distances.tolist() == [1, 2]
            assert [each.count for each in await client.list_collections()] == [8]
            await docs.declare_fields({"meta": "json"})
            assert await docs.update(fields={"meta": "x"}, where={"odd": 0}) == 4
            await docs.drop_field("odd")
            await docs.compact()
            await client.rename_collection("docs", "new")
            rows = await (await client.collection("new")).get([0, 1])
            assert rows.records() == [{"id": 0, "meta": "x"}, {"id": 1}]

    with serving() as client:
        asyncio.run(calls(client.server.address))
