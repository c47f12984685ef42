"""What is refused is named, and nothing of it is stored."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from tensorwire import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from tests.collection.model import contents

TWO = np.ones((2, 2))
NANOSECONDS = np.array([1000, 1001], "datetime64[ns]")


def upsert(ids=("a", "z"), vectors=TWO, **fields):
    return lambda docs: docs.upsert(ids, vectors, fields={"new": [1] * len(ids)} | fields)


def nested(depth):
    return {"n": 1} if depth == 1 else {"$not": nested(depth - 1)}


def wrapped(depth, inner=1, copies=1):
    return [wrapped(depth - 1, inner, copies)] * copies if depth else inner


ENDLESS = {}
ENDLESS["again"] = ENDLESS
WRITES = {
    r"vectors must have shape \(N, 2\), the dim of 'docs', got \(2, 3\)": upsert(
        vectors=np.ones((2, 3))
    ),
    r"vectors must have shape \(N, 2\).*got \(2,\)": upsert(vectors=[1, 2]),
    "vectors must have a row for each of the 3 ids, got 2": upsert(["a", "b", "c"]),
    "vectors is required": upsert(vectors=None),
    "ids must be a list of values, got 'ab'": upsert("ab"),
    "ids must be a list, since a set has no order": upsert({"a", "b"}),
    "ids must be of type string, got the int 1": upsert([1, 2]),
    "ids must be of one type, string, got 2 at row 1": upsert(["a", 2]),
    "ids must not be null, got a null at row 1": upsert(["a", None]),
    "an id may take 512 bytes, got 'éé.* at row 1": upsert(["a", "é" * 257]),
    "ids must be valid Unicode, got .* at row 1": upsert(["a", "\ud800"]),
    "field 'n' must have a value for each of the 2 ids, got 3": upsert(n=[1, 2, 3]),
    "field 's' must be a list of values, got 'xy'": upsert(s="xy"),
    "field 'n' is of type int, which cannot hold the string '2' for id 'z'": upsert(n=[None, "2"]),
    "field 'n' is of type int, which cannot hold the bool True": upsert(n=[True, False]),
    "field 'tags' is of type string_list, which cannot hold the string": upsert(tags=["t", "u"]),
    "field 'x' is of type float, which cannot hold the int 9007199254740993 for id 'z'": upsert(
        x=[1, 2**53 + 1]
    ),
    "field 'y' is of type float, which cannot hold the int 9007199254740993 for id 'z'": upsert(
        y=[0.5, 2**53 + 1]
    ),
    "field 'y' is of type float, which cannot hold the bool True for id 'z'": upsert(y=[0.5, True]),
    "field 'y' must be of one type, timestamp, got 5 for id 'z'": upsert(y=[datetime.date.min, 5]),
    "'y' is of type string, .* the int 3 for id 'z'; .*declare .* as json": upsert(y=["iv", 3]),
    "field 's' is of type string, .* the int 3 for id 'a'; .*declare": upsert(s=[3, "iv"]),
    "field 'y' is of type int, which cannot hold the int 9223372036854775808 for id 'z'": upsert(
        y=[1, 2**63]
    ),
    "field 'y' is of type int, which cannot hold .* for id 'a'": upsert(y=np.uint64([2**63, 1])),
    "field 'y' must be a time in whole microseconds.*1001.* for id 'z'": upsert(y=NANOSECONDS),
    "field 'y' must be a time in whole microseconds.* for id 'z'": upsert(y=pd.Series(NANOSECONDS)),
    "field 'n' is of type int, which cannot hold the json {} for id 'z'": upsert(n=[1, {}]),
    r"'y' must be a boolean, .* or a dictionary, got \{1} for id 'z'": upsert(y=[1, {1}]),
    "field 'y' must be a decimal that prints the same .* for id 'z'": upsert(
        y=[Decimal("0.1"), Decimal("0.1000000000000000000001")]
    ),
    "field 'y' must be valid Unicode, got .* for id 'z'": upsert(y=["a", "\ud800"]),
    r"'y' must be valid Unicode, got \[.* for id 'z'": upsert(y=[[], ["\ud800"]]),
    "'y' must be valid Unicode, got {.* for id 'z'": upsert(y=[{}, {"\udc00": 1}]),
    "field 'y' must be JSON that is nested at most 64 deep, .* for id 'z'": upsert(
        y=[wrapped(64), wrapped(65)]
    ),
    "'y' must be JSON that is nested at most 64 deep, .* for id 'a'": upsert(y=[ENDLESS, 1]),
    "'y' must be at most 1,048,576 bytes as JSON, .* for id 'z'": upsert(
        y=[{}, wrapped(60, ["x" * 1000], copies=2)]
    ),
    "a value of field 'y' may take 1,048,576 bytes, got 1,048,584 for id 'z'": upsert(
        y=[{}, {"k": "é" * 2**19}]
    ),
    "'y' must be JSON, whose keys are strings, got {1: 2} for id 'z'": upsert(y=[{}, {1: 2}]),
    "'y' must be JSON, which has no NaN or infinity, .* for id 'z'": upsert(y=[{}, [np.nan]]),
    "'y' is of type json, which cannot hold the float inf for id 'z'": upsert(y=[{}, np.inf]),
    "'y' must be JSON, which has no bytes, .* for id 'z'": upsert(y=[{}, {"k": b"x"}]),
    "'y' must be a number of at most 4,300 digits, .* for id 'z'": upsert(y=[{}, 10**5000]),
    "'y' must be valid JSON, got the text '{' for id 'z'": upsert(y=pa.array([b"{}", b"{"])),
    r"'y' must be valid Unicode, got b'\\xff' for id 'z'": upsert(y=pa.array([b"{}", b"\xff"])),
    "named 'y.k', which is also a path into the json field 'y'": upsert(
        **{"y.k": [1, 2], "y": [{}, {}]}
    ),
    "fields must have a dictionary for each of the 2 ids, got 1": lambda docs: docs.upsert(
        ["a", "z"], TWO, fields=[{"n": 1}]
    ),
    "fields must be a list of dictionaries, got 7 at row 1": lambda docs: docs.upsert(
        ["a", "z"], TWO, fields=[{"n": 1}, 7]
    ),
    "each row must change the same fields, but rows 0 and 1 differ in 's'": lambda docs: (
        docs.update(["a", "b"], [{"n": 1}, {"n": 1, "s": "x"}])
    ),
    "field 'y' must be a boolean, .*got b'x' for id 'a'": upsert(y=[b"x", b"y"]),
    "ids must be one column, got a DataFrame": upsert(pd.DataFrame({"id": ["a", "z"]})),
    "ids must be a boolean, .*got MultiIndex": upsert(pd.MultiIndex.from_tuples(["ab", "cd"])),
    "ids must be a boolean, .*timedelta64": upsert(np.array([1, 2], "m8[ns]")),
    r"a field's name must be valid Unicode, got '\\ud800'": upsert(**{"\ud800": [1, 2]}),
    "upsert_rows: field 'y' must be one column, but several": lambda docs: docs.upsert(
        ["a", "z"], TWO, fields=pd.DataFrame(TWO, columns=["y", "y"])
    ),
    "update_rows: field 'y' must be one column, but several": lambda docs: docs.update(
        ["a"], pa.table([[1], [2]], names=["y", "y"])
    ),
    "a value of field 's' may take 1,048,576 bytes, got 1,048,577 for id 'z'": upsert(
        s=["", "x" * (2**20 + 1)]
    ),
    "a value of field 'tags' may take 1,048,576 bytes.* for id 'a'": upsert(
        tags=[["x"] * 2**18, []]
    ),
    "a field's name must be 1 to 128 bytes": upsert(**{"n" * 129: [1, 2]}),
    "a field's name must be 1 to 128 bytes .*got ''": upsert(**{"": [1, 2]}),
    r"a field's name must be text that does not start with \$": upsert(**{"$id": [1, 2]}),
    "a collection may have 256 fields, and would have 257": upsert(
        **{f"f{n}": [1, 2] for n in range(252)}
    ),
    "field 'n' is of type int.* for id 'b'": lambda docs: docs.update(
        ["a", "b"], {"n": [None, "x"]}
    ),
    "ids or a where with a condition is required": lambda docs: docs.delete(),
    "or a where with a condition": lambda docs: docs.delete(where={}),
    "a where with a condition": lambda docs: docs.delete(where={"$and": [{}]}),
    "where with a condition": lambda docs: docs.delete(where={"$or": [{"n": 1}, {}]}),
    "with a condition": lambda docs: docs.delete(where={"$not": {"$or": []}}),
    "has no field 'm'": lambda docs: docs.delete(where={"$not": {"m": 1}}),
    "update_rows: ids or a where": lambda docs: docs.update(fields={"n": 1}),
    "update_rows: .*condition": lambda docs: docs.update(fields={"n": 1}, where={}),
    "upsert_rows: .*condition": lambda docs: docs.upsert([], [], replace_where={"$and": []}),
    "'n' is of type int, which cannot hold the int_list .* for the rows that match": lambda docs: (
        docs.update(fields={"n": [1]}, where={"n": 1})
    ),
}


@pytest.mark.parametrize("message", WRITES, ids=lambda message: message[:60])
def test_a_bad_write_is_refused_by_name_and_stores_nothing(docs, message):
    before = docs.info(), contents(docs)
    with pytest.raises(InvalidArgumentError, match=message):
        WRITES[message](docs)
    assert (docs.info(), contents(docs)) == before


NO_FIELD = {
    "frame": pd.DataFrame({"a": [1, 2]}),
    "table": pa.table({"a": ["p", "q"]}),
    "intervals": pd.cut(pd.Series([1, 2]), 2),
    "mixed categories": pd.Series(["a", 1], dtype="category"),
    "sparse series": pd.Series([1, 0], dtype="Sparse[int]"),
    "sparse matrix": scipy.sparse.eye(2),
    "complex series": pd.Series([1j, 2]),
    "complex array": np.array([1j, 2]),
    "levels": pd.MultiIndex.from_tuples([(1, 2), (3, 4)]),
    "nanoseconds": np.array([1, 2], "m8[ns]"),
    "months": np.array([1, 2], "m8[M]"),
    "list of durations": [1, np.timedelta64(1, "ns")],
    "series of durations": pd.Series(np.array([1, 2], "m8[ns]")),
}
if np.dtype(np.longdouble).itemsize > 8:
    NO_FIELD["float128"] = np.ones(2, np.longdouble)


@pytest.mark.parametrize("kind", NO_FIELD)
def test_a_column_that_no_field_can_hold_is_named(docs, kind):
    with pytest.raises(InvalidArgumentError, match="field 'y' must be"):
        docs.update(["a", "b"], {"y": NO_FIELD[kind]})
    with pytest.raises(InvalidArgumentError, match="ids must be"):
        docs.get(NO_FIELD[kind])
    with pytest.raises(InvalidArgumentError, match=r"\$in of 'n' must be"):
        docs.count(where={"n": {"$in": NO_FIELD[kind]}})


def test_the_largest_filter_leaves_room_for_the_rest_of_the_request(docs):
    names = [f"{n:0128}" for n in range(252)]
    docs.update(["a"], {name: [1] for name in names})
    ids = ["a", *(f"{n:0500}" for n in range(2084))]  # Just few enough to share its message.
    where = {"s": {"$nin": ["x" * 999_985] * 3}}
    assert docs.get(ids, where=where, fields=names).ids.tolist() == ["a"]
    assert docs.search([0, 0], 9, where=where).ids.tolist() == ["a", "c"]
    assert docs.count(where=where) == 2


def test_what_is_at_a_limit_is_kept(docs):
    fields = {f"f{n}": [n] for n in range(251)} | {"n" * 128: ["x" * 2**20]}
    docs.upsert(["é" * 256], [[1, 1]], fields=fields)
    assert contents(docs, ["é" * 256])[2].items() >= fields.items()
    assert docs.count(where=nested(32)) == 1
    assert docs.count(where={"n": {"$in": np.arange(2**16)}}) == 2


def test_an_update_of_a_missing_row_changes_none(docs):
    with pytest.raises(NotFoundError, match="'docs' has no row with the id 'z'"):
        docs.update(["a", "z"], {"n": [7, 8]})
    assert docs.count(where={"n": 7}) == 0


def test_a_lossy_cast_of_vectors_leaves_no_id_behind(client):
    codes = client.create_collection("codes", 1, dtype="uint8", metric="bit_hamming")
    with pytest.raises(InvalidArgumentError, match="vectors must fit uint8, got 256"):
        codes.upsert([1, 2], [[1], [256]], fields={"a": [1, 2]})
    codes.upsert(["x", "y"], [[1], [255]])
    assert codes.info().fields == {}
    assert codes.search(np.uint8([3]), 2).distances.tolist() == [1, 6]
    client.delete_collection("codes")


FILTERS = {
    "'docs' has no field 'm'; its fields are: 'n', 'x', 's', 'tags'": {"m": 1},
    r"must test 'n' with one of \$eq .*got '\$like'": {"n": {"$like": 1}},
    r"must name a field, \$id, \$and, \$or or \$not, got '\$nor'": {"$nor": []},
    r"must have a list after \$or": {"$or": {"n": 1}},
    "must be made of dictionaries, got 'n = 1'": "n = 1",
    "must have an operator for 'n'": {"n": {}},
    r"\$gt of 'n' must be of type int, got the string '1'": {"n": {"$gt": "1"}},
    r"\$eq of 'n' must be of type int, got the bool True": {"n": True},
    r"\$eq of '\$id' must be of type string, got the int 1": {"$id": 1},
    r"\$in of 's' must be a list of values, got 'pq'": {"s": {"$in": "pq"}},
    r"\$eq of 's' cannot compare lists": {"s": ["p", "q"]},
    r"\$eq of 'tags' cannot compare lists; use \$contains": {"tags": "t"},
    r"\$in of 'tags' must be of type string, got the int 1": {"tags": {"$in": ["t", 1]}},
    "has no field 's.k'": {"s.k": {"$exists": False}},
    r"\$contains of 'n' needs strings": {"n": {"$contains": "1"}},
    r"\$exists of 'n' must be of type bool": {"n": {"$exists": 1}},
    r"must not be null; test for nulls with \$exists": {"n": None},
    "must be a number, got nan": {"x": {"$in": [1.0, np.nan]}},
    "at most 32 levels deep": nested(33),
    "at most 1,024 conditions": {"$or": [{"n": n} for n in range(1024)]},
    "at most 65,536 values": {"n": {"$in": np.arange(2**16 + 1)}},
    "at most 3,000,000 bytes, got 4,3.* pass ids=": {"$id": {"$in": ["x" * 64] * 2**16}},
}


@pytest.mark.parametrize("message", FILTERS, ids=lambda message: message[:60])
def test_a_bad_filter_is_never_ignored(docs, message):
    where = FILTERS[message]
    for call in (
        docs.count,
        docs.get,
        docs.delete,
        lambda where: docs.search([0, 0], 1, where=where),
    ):
        with pytest.raises(InvalidArgumentError, match=message):
            call(where=where)
    assert docs.count() == 3


READS = {
    r"queries must have shape \(Q, 2\) or \(2,\), got \(3,\)": lambda docs: docs.search(
        [1, 2, 3], 1
    ),
    "k must be at least 1, got 0": lambda docs: docs.search([1, 2], 0),
    "has no field 'm'": lambda docs: docs.search([1, 2], 1, fields=["m"]),
    "fields must be a list of names, got 'n'": lambda docs: docs.get(fields="n"),
    "get_rows: fields must be valid Unicode": lambda docs: docs.get(fields=["\ud800"]),
    "search_rows: fields must be valid Unicode": lambda docs: docs.search(
        [1, 2], 1, fields=["n", "\ud800"]
    ),
    "limit must be at least 0": lambda docs: docs.get(limit=-1),
    "after must be of type string": lambda docs: docs.get(after=3),
    "radius must be a number": lambda docs: docs.radius_search([1, 2], np.nan),
}


@pytest.mark.parametrize("message", READS, ids=lambda message: message[:60])
def test_a_bad_read_is_refused(docs, message):
    with pytest.raises(InvalidArgumentError, match=message):
        READS[message](docs)


def test_a_reply_past_the_limit_is_refused_before_it_is_made(docs):
    docs.update(["a"], {"s": ["x" * 2**20]})
    with pytest.raises(ResourceExhaustedError, match="one reply may take 1,073,741,824 bytes"):
        docs.search(np.zeros((100_000, 2)), 1, fields=["s"])


@pytest.mark.parametrize(
    ("message", "name", "options"),
    [
        ("a collection's name must be", "a@log", {}),
        ("a collection's name must be", "../a", {}),
        ("dim must be from 1 to 1,048,576, got 0", "a", {"dim": 0}),
        ("metric must be one of", "a", {"metric": "l3"}),
        ("p ", "a", {"metric": "cosine", "p": 1}),
        ("uint64 for metric 'bit_hamming'", "a", {"metric": "bit_hamming", "dtype": "f4"}),
        ("dtype must be a type of real numbers", "a", {"dtype": "complex64"}),
    ],
)
def test_bad_settings_make_no_collection(client, message, name, options):
    with pytest.raises(InvalidArgumentError, match=message):
        client.create_collection(name, **{"dim": 2} | options)
    assert client.list_collections() == []


def test_a_name_that_is_taken_needs_exist_ok_and_the_same_settings(client, docs):
    with pytest.raises(FailedPreconditionError, match="'docs' exists already"):
        client.create_collection("docs", 2)
    for other in ({"dim": 3}, {"metric": "cosine"}, {"p": 1}, {"dtype": "float32"}):
        with pytest.raises(FailedPreconditionError, match=f"exists with {next(iter(other))}"):
            client.create_collection("docs", **{"dim": 2} | other, exist_ok=True)
    with pytest.raises(FailedPreconditionError, match="needs a server with --data-dir"):
        client.create_collection("other", 2, persistent=True)
    assert client.create_collection("docs", 2, p=2, exist_ok=True).count() == 3


@pytest.mark.parametrize("name", ["docs@log", "docs@vectors"])
def test_no_call_on_tensors_reaches_those_of_a_collection(client, docs, name):
    pipeline = client.pipeline()
    pipeline.delete(name)
    for call in (
        *(lambda: client.get(name), lambda: client.delete(name), lambda: client.put("t", name)),
        *(lambda: client.append(name, [1]), lambda: client.knn([0, 0], name, 1), pipeline.run),
        lambda: docs.search(name, 1),
    ):
        with pytest.raises(InvalidArgumentError, match="a tensor's name must be"):
            call()
    assert docs.count() == 3
