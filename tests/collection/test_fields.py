"""The numbers of fields and filters are those that the caller meant."""

from pathlib import PurePosixPath
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tensorwire import InvalidArgumentError
from tests.collection.model import listed

IDS, ODD = ["a", "b", "c"], 2**53 + 1


def stored(docs, values):
    docs.update(IDS, {"y": values})
    return docs.get(IDS).fields["y"].tolist()


@pytest.mark.parametrize(
    "values",
    [
        np.ma.array(np.float32([4.7, 0.1, 1]), mask=[0, 0, 1]),
        np.ma.array(np.float16([4.7, 0.1, 1]), mask=[0, 0, 1]),
        [np.float32(4.7), 0.1, None],
        [np.float16(4.7), np.float32(0.1), None],
        pd.Series([4.7, 0.1, None], dtype="float32"),
        pd.Series([4.7, 0.1, None], dtype="Float32"),
        pd.Series([4.7, 0.1, None], dtype="float32").astype("category"),
        pl.Series([4.7, 0.1, None], dtype=pl.Float32),
        pa.chunked_array([[4.7], [0.1, None]], pa.float32()),
    ],
)
def test_a_narrow_float_is_stored_as_its_shortest_decimal(docs, values):
    assert stored(docs, values) == [4.7, 0.1, None]
    assert docs.get(where={"y": 4.7}).ids.tolist() == ["a"]


def test_any_float32_is_stored_as_it_prints_and_matches_itself(client, rng):
    values = rng.integers(2**32, size=3000, dtype=np.uint32).view(np.float32)
    values = np.append(values[~np.isnan(values)], np.float32([-0.0, np.inf, 1e-45, 2**24]))
    collection, count = client.create_collection("c", 1), len(values)
    collection.upsert(np.arange(count), np.zeros((count, 1)), fields={"y": values})
    got = collection.get().fields["y"]
    assert got.tolist() == [float(str(value)) for value in values]
    assert got.astype(np.float32).tobytes() == values.tobytes()
    assert collection.count(where={"y": {"$in": values}}) == count
    client.delete_collection("c")


@pytest.mark.parametrize("decimal", [4.7, 0.1])  # As float32, one is less and one is more.
def test_a_float32_in_a_filter_equals_its_decimal_and_its_exact_value(docs, decimal):
    """Release 0.2.0 stored the exact one."""
    value = np.float32(decimal)
    stored(docs, [decimal, float(value), 9])
    for test, expected in [
        (value, "ab"),
        ({"$ne": value}, "c"),
        ({"$in": [value, 7]}, "ab"),
        ({"$in": np.float32([decimal, 9])}, "abc"),
        ({"$nin": {value}}, "c"),
        ({"$gte": value}, "abc"),
        ({"$gt": value}, "c"),
        ({"$lte": value}, "ab"),
        ({"$lt": value}, ""),
        ({"$not": {"$gte": value, "$lte": value}}, "c"),
        (decimal, "a"),
    ]:
        assert "".join(docs.get(where={"y": test}).ids) == expected, test
    with pytest.raises(InvalidArgumentError, match="must be a number, got nan"):
        docs.count(where={"y": {"$gt": np.float32("nan")}})


def test_a_polars_frame_keeps_its_nulls_and_its_integers(docs):
    fields = {"n": [ODD, None, 1], "x": [None, 0.5, 2], "tags": [["t"], None, []], "s": [*"pqp"]}
    frame = pl.DataFrame(fields, strict=False).with_columns(pl.col("s").cast(pl.Categorical))
    docs.upsert(pl.Series(IDS), pl.DataFrame({"u": [1, 2, 3], "v": [0.5] * 3}), fields=frame)
    assert listed(docs.get(IDS).fields) == fields
    assert stored(docs, frame["n"]) == fields["n"]


def test_uuids_and_paths_of_polars_are_strings(docs):
    key = UUID(int=7)
    frame = pl.DataFrame({"id": [key], "path": [PurePosixPath("/a")]})
    docs.upsert(frame["id"], [[0, 0]], fields=frame.drop("id"))
    assert docs.get(frame["id"]).records() == [{"id": str(key), "path": "/a"}]


@pytest.mark.parametrize("integer", [ODD, np.int64(ODD), np.uint64(ODD), np.uint64(2**63 + 1)])
def test_an_integer_is_not_rounded_to_suit_the_floats_of_a_field_or_a_filter(docs, integer):
    for call in (
        lambda: stored(docs, [0.5, integer, 1]),
        lambda: stored(docs, pd.Series([0.5, integer, 1], dtype=object)),
        lambda: docs.update(["a"], {"x": [integer]}),
    ):
        with pytest.raises(InvalidArgumentError, match=str(integer)):
            call()
    docs.update(["b"], {"x": [float(integer)]})
    assert docs.get(where={"x": {"$in": [0.5, integer]}}).ids.tolist() == ["a"]
    assert docs.count(where={"x": {"$lt": integer}}) == 3


def test_large_integers_of_mixed_types_stay_apart(docs):
    assert stored(docs, [np.uint64(ODD), ODD - 1, np.int8(-1)]) == [ODD, ODD - 1, -1]
    assert docs.get(where={"y": {"$in": [np.uint64(ODD), -1]}}).ids.tolist() == ["a", "c"]
