"""Metadata as loaders and data frames produce it, and the calls that change fields."""

import datetime
import uuid
from decimal import Decimal
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tensorwire import FailedPreconditionError, InvalidArgumentError, NotFoundError

NOON = datetime.datetime(2026, 3, 1, 12)
KEY = uuid.UUID(int=7)


@pytest.fixture
def fresh(client):
    yield client.create_collection("fresh", 1, fields={"meta": "json"})
    client.delete_collection("fresh")


def put(collection, first=0, **fields):
    (count,) = set(map(len, fields.values()))
    collection.upsert(range(first, first + count), np.zeros((count, 1)), fields=fields)


def values(collection, name):
    """As text, which tells 1 from 1.0 and True."""
    return repr([row.get(name) for row in collection.get().records()])


def ids(collection, where):
    return collection.get(where=where).ids.tolist()


def test_a_json_field_gives_back_each_value_as_it_was_given(fresh):
    for given in [
        [20, 19.99, 20.0],
        [20.0, -0.0],
        [1, True, "1"],
        [2**64 + 1, -(10**400)],
        ["plain", '{"a": 1}', "null", "NaN", ""],
        [True, False],
        [["a"], []],
        [[1, 2**63 - 1], None],
        [[1, 2.0, None], {"b": {"é\0": [{}]}, "a": None}, "x"],
    ]:
        fresh.delete(where={"$id": {"$exists": True}})
        put(fresh, meta=given)
        assert values(fresh, "meta") == repr(given)


def test_within_json_other_values_become_numbers_and_text(fresh):
    given = KEY, PurePosixPath("a/b"), NOON, Decimal("0.1"), np.float32([4.7]), np.int8(1), pd.NA
    put(fresh, meta=[{"k": given}, np.nan])
    expected = [str(KEY), "a/b", "2026-03-01T12:00:00", 0.1, [4.7], 1, None]
    assert values(fresh, "meta") == repr([{"k": expected}, None])


def test_an_undeclared_field_widens_only_if_no_value_changes(fresh):
    put(fresh, price=[20], big=[2**53 + 1], readers=[[]], notes=[[]], text=[np.nan])
    assert ids(fresh, {"readers": {"$nin": [4]}}) == [0]
    put(fresh, 1, price=[3.0], big=np.array([np.nan]))
    assert values(fresh, "price") == "[20, 3]"
    put(fresh, 2, price=[19.99], readers=[[4, 9]], notes=[[{"a": 1}]], text=["t"])
    assert values(fresh, "price") == "[20.0, 3.0, 19.99]"
    assert values(fresh, "readers") == "[[], None, [4, 9]]"
    assert values(fresh, "notes") == "[[], None, [{'a': 1}]]"
    before = fresh.info()
    types = "json", "float", "int", "int_list", "json", "string"
    assert tuple(before.fields.values()) == types
    with pytest.raises(InvalidArgumentError, match=r"'big' .*9007199254740993 for id 0"):
        put(fresh, 3, big=[0.5])
    assert fresh.info() == before


def test_a_declared_type_never_changes(fresh):
    fresh.declare_fields({"n": "int", "tags": "string_list", "x": "float"})
    assert fresh.count(where={"n": {"$exists": True}}) == 0
    put(fresh, n=[2.0, np.nan], x=[1, np.nan])
    assert (values(fresh, "n"), values(fresh, "x")) == ("[2, None]", "[1.0, nan]")
    for bad in ({"n": [0.5]}, {"tags": [[1]]}, {"meta": [NOON]}):
        with pytest.raises(InvalidArgumentError, match=r"which cannot hold .* for id 0"):
            put(fresh, **bad)


def test_declaring_turns_integers_into_floats_and_json_text_into_json(fresh):
    put(fresh, text=["no JSON, but replaced"])
    put(fresh, n=[1, None], text=['{"a": [1]}', "null"], word=["1", "one"], **{"word.a": [1, 2]})
    fresh.declare_fields({"n": "float", "text": "json"})
    assert fresh.get(fields=["n", "text"]).records() == [
        {"id": 0, "n": 1.0, "text": {"a": [1]}},
        {"id": 1},
    ]
    assert (
        ids(fresh, {"text.a": {"$contains": 1}}) == ids(fresh, {"text": {"$exists": True}}) == [0]
    )
    for fields, message in [
        ({"meta.acl": "int"}, "also a path into the json field 'meta'"),
        ({"word": "json"}, "also a path into the json field 'word'|for id 1"),
        ({"n": "int"}, "'n'"),
        ({"n": "double"}, "must be one of bool, int, float"),
        ({"$id": "int"}, r"do not start with \$"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            fresh.declare_fields(fields)
    fresh.drop_field("word.a")
    with pytest.raises(InvalidArgumentError, match=r"'word' .*'one' for id 1"):
        fresh.declare_fields({"word": "json"})


def test_a_dropped_field_frees_its_name_its_type_and_its_place(fresh):
    put(fresh, **{f"f{n}": [n] for n in range(255)})
    assert ids(fresh, {"f7": {"$exists": True}}) == [0]
    fresh.drop_field("f7")
    with pytest.raises(InvalidArgumentError, match="has no field 'f7'"):
        fresh.count(where={"f7": {"$exists": True}})
    put(fresh, 1, f7=["text"])
    assert ids(fresh, {"f7": {"$exists": True}}) == [1]


@pytest.mark.parametrize(
    "frame",
    [
        list,
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        pl.DataFrame,
        pa.Table.from_pylist,
    ],
)
def test_rows_and_frames_come_back_as_records(fresh, frame):
    rows = [
        {"n": 2**53, "ok": True, "s": "a", "readers": [4], "doc": {"k": [1.5]}, "day": NOON},
        {"s": "b", "readers": []},
    ]
    fresh.upsert([KEY, PurePosixPath("a/b")], [[0], [1]], fields=frame(rows))
    assert repr(fresh.get([KEY, "a/b"]).records()) == repr(
        [{"id": str(KEY)} | rows[0], {"id": "a/b"} | rows[1]]
    )


def test_results_are_records_tables_and_frames(client, fresh):
    put(fresh, meta=["x", None], n=[None, 2**53 + 1], id=["p", "q"], **{"field.id": [1, 2]})
    named = [
        {"meta": "x", "field.id": "p", "field.field.id": 1},
        {"n": 2**53 + 1, "field.id": "q", "field.field.id": 2},
    ]
    hits = [{"id": n, "distance": 3.0} | row for n, row in enumerate(named)]
    for search, limit in ((fresh.search, 5), (fresh.radius_search, 3)):
        assert search([3], limit, fields=None).records() == hits
        assert search([[3]], limit, fields=None).records() == [hits]
        both = search([[3], [-3]], limit, fields=["n"])
        expected = {"query": [0, 0, 1, 1], "id": [0, 1] * 2, "distance": [3.0] * 4}
        assert both.to_arrow().to_pydict() == expected | {"n": [None, 2**53 + 1] * 2}
        assert both.to_pandas()["n"].tolist() == [pd.NA, 2**53 + 1] * 2
    assert fresh.radius_search([[9], [3]], 3).records()[0] == []
    assert fresh.search(None, 1).to_pandas()["query_id"].tolist() == [0, 1]
    rows = fresh.get(vectors=True)
    assert rows.records() == [{"id": n, "vector": [0.0]} | row for n, row in enumerate(named)]
    assert rows.to_pandas()["meta"][0] == "x"
    table = rows.to_arrow()
    assert table["meta"].to_pylist() == [b'"x"', None]
    assert fresh.get([9], vectors=True).to_arrow().schema == table.schema
    fresh.upsert(table["id"], table["vector"], fields=table.select(["meta"]))
    assert values(fresh, "meta") == "['x', None]"


def test_a_repr_is_short(fresh):
    put(fresh, meta=["x" * 9999] * 5)
    assert repr(fresh.get()) == "<Rows: 5, ids=[0, 1, 2, ...], fields=['meta']>"
    assert repr(fresh.search([[0]], 2)) == "<Hits: 1 x 2, ids=[0, 1], fields=[]>"


def test_replace_where_deletes_the_rows_that_match_and_were_not_sent(fresh):
    put(fresh, source=["a", "a", "b", "a"])
    fresh.upsert([1, 7], [[0], [0]], fields={"source": ["a", "a"]}, replace_where={"source": "a"})
    assert fresh.get().ids.tolist() == [1, 2, 7]
    before = fresh.info().commit
    fresh.upsert([], [], fields=[], replace_where={"source": "a"})
    assert fresh.get().ids.tolist() == [2]
    assert fresh.info().commit > before


def test_an_update_by_a_filter_gives_each_row_the_same_values(fresh):
    put(fresh, n=[1, 2, 3])
    assert fresh.update(fields={"tags": ["t"], "meta": {"k": 1}}, where={"n": {"$gt": 1}}) == 2
    assert fresh.update([0, 1, 9], {"n": None}, where={"meta.k": 1}) == 1
    assert fresh.update([0, 0], {"n": [4, 5]}) == 1
    changed = {"meta": {"k": 1}, "tags": ["t"]}
    assert fresh.get().records() == [
        {"id": 0, "n": 5},
        {"id": 1} | changed,
        {"id": 2, "n": 3} | changed,
    ]


def test_a_rename_takes_a_name_that_is_in_use_only_with_replace(client, docs, fresh):
    put(fresh, n=[1])
    with pytest.raises(FailedPreconditionError, match="'docs'"):
        client.rename_collection("fresh", "docs")
    with pytest.raises(InvalidArgumentError, match="a collection's name must be"):
        client.rename_collection("fresh", "docs@log")
    for _ in range(5):
        docs.update(["a"], {"n": [7]})
    before = docs.info().commit
    client.rename_collection("fresh", "docs", replace=True)
    assert docs.get().records() == [{"id": 0, "n": 1}]
    assert docs.info().commit > before
    with pytest.raises(NotFoundError):
        fresh.count()


def test_filters_take_what_people_type(fresh):
    put(
        fresh,
        n=[1, 2, 2**53 + 1],
        readers=[[4, 9], [], None],
        day=[NOON, NOON.replace(hour=13), None],
        key=[KEY, "k", None],
        meta=[{"a.b": 1, "a": {"b": "x"}}, {"a": {"b": 1}}, {"a": None, "at": NOON}],
    )
    for where, expected in [
        ({"readers": {"$in": [9, 5]}}, [0]),
        ({"readers": {"$nin": {9}}}, [1]),
        ({"readers": {"$contains": 4}}, [0]),
        ({"n": {"$gt": 1.5, "$lt": np.inf}}, [1, 2]),
        ({"n": {"$gt": 2.0**53}}, [2]),
        ({"n": {"$in": [Decimal(2), 0.5, 2**70]}}, [1]),
        ({"day": {"$gte": "2026-03-01", "$lt": "2026-03-01T14:00+01:00"}}, [0]),
        ({"day": "2026-03-01T13:00:00Z"}, [1]),
        ({"key": KEY}, [0]),
        ({"meta.a.b": 1}, [1]),
        ({r"meta.a\.b": 1}, [0]),
        ({"meta.a.b": {"$ne": 2}}, [1]),
        ({"meta.a.b": {"$nin": [2, "y"]}}, [0, 1]),
        ({"meta.a": {"$exists": False}}, [2]),
        ({"meta.at": {"$gt": NOON.date()}}, [2]),
    ]:
        assert ids(fresh, where) == expected, where
    for text in ("March", "2026-03-01T12:00:00.0000001"):
        with pytest.raises(InvalidArgumentError, match="must be a time or ISO 8601 text"):
            fresh.count(where={"day": text})


def test_a_field_of_nulls_and_then_empty_lists_takes_the_type_of_its_first_items(docs):
    for value in (None, [], [4, 9]):
        docs.update(["a"], {"readers": [value]})
    assert docs.info().fields["readers"] == "int_list"


def test_declaring_json_does_not_take_the_text_nan_for_a_null(docs):
    docs.update(["a", "c"], {"s": ["1", "NaN"]})
    with pytest.raises(InvalidArgumentError, match=r"cannot become json.*'NaN' for id 'c'"):
        docs.declare_fields({"s": "json"})
