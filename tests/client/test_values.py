"""Lists, frames and columns keep their integers, and a missing value never becomes a number."""

from collections import deque

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tensorwire import InvalidArgumentError
from tensorwire.arguments import as_array

HASH, ODD = 2**63 + 1, 2**53 + 1
FRAMES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]


def read(value):
    array = as_array("put", "tensor", value)
    return array.dtype.name, array.tolist()


def refused(message):
    return pytest.raises(InvalidArgumentError, match=f"^put: tensor .*{message}")


@pytest.mark.parametrize(
    ("given", "dtype", "values"),
    [
        ([[HASH], [5]], "uint64", [[HASH], [5]]),
        (deque([HASH, True]), "uint64", [HASH, 1]),
        ((np.uint64(ODD), -1), "int64", [ODD, -1]),
        ([np.array(HASH), np.array(5)], "uint64", [HASH, 5]),
        ([np.uint64([HASH]), np.int8([5])], "uint64", [[HASH], [5]]),
        ([2**60, 0.5, 1e19, np.inf], "float64", [2**60, 0.5, 1e19, np.inf]),
        ([2**63, -1], "float64", [2**63, -1]),
        (pd.Series([[HASH, 1], [5, 6]]), "uint64", [[HASH, 1], [5, 6]]),
        (pd.Series([np.uint64([ODD]), [-1]]), "int64", [[ODD], [-1]]),
        (pd.Series([HASH], dtype="UInt64"), "uint64", [HASH]),
        (pd.Series([ODD], dtype="category"), "int64", [ODD]),
        (pl.Series([[HASH], [5]], dtype=pl.List(pl.UInt64)), "uint64", [[HASH], [5]]),
        (pl.Series(np.int8([[[1, 2]], [[3, 4]]])), "int8", [[[1, 2]], [[3, 4]]]),
        (pl.Series([{"a": 1, "b": 0.5}]), "float64", [[1, 0.5]]),
        ([pl.Series([1, 2]), pd.Series([3, 4], dtype="Int8")], "int64", [[1, 2], [3, 4]]),
    ],
)
def test_integers_are_kept(given, dtype, values):
    assert read(given) == (dtype, values)


@pytest.mark.parametrize(
    ("given", "integer"),
    [
        ([[ODD], [0.5]], ODD),
        ([-ODD, np.nan], -ODD),
        ([np.int64(ODD), np.float32(1)], ODD),
        ([2**64 - 1, -1], 2**64 - 1),
        ([np.int64([2**63 - 1]), np.ones(1)], 2**63 - 1),
        (pd.Series([[ODD, 0.5]]), ODD),
        (pd.Series([[ODD], [0.5]]), ODD),
    ],
)
def test_an_integer_that_no_common_type_holds_is_refused(given, integer):
    with refused(f"would round the integer {integer};"):
        read(given)


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_of_mixed_columns_keeps_its_integers_or_is_refused(frame):
    def row(*values):
        return read(frame({f"c{n}": np.array([value]) for n, value in enumerate(values)}))

    assert row(HASH, 5) == ("uint64", [[HASH, 5]])
    assert row(np.uint64(ODD), -5) == ("int64", [[ODD, -5]])
    assert row(2**60, 0.5, True) == ("float64", [[2**60, 0.5, 1]])
    assert row(np.int8(1), np.float32(0.5)) == ("float32", [[1, 0.5]])
    for values in ((ODD, 0.5), (HASH, -1)):
        with refused(f"would round the integer {values[0]};"):
            row(*values)
    with refused("got objects, such as 'text'"):
        row(1, "text")


def test_a_list_of_hashes_makes_the_round_trip(client):
    assert client.reshape([[HASH], [5]], -1).tolist() == [HASH, 5]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pl.Series([1.0, None]), "row 1 is null"),
        (pl.Series([True, None]), "row 1 is null"),
        (pl.DataFrame({"a": [1, 2], "b": [3, None]}), "in column 'b', row 1 is null"),
        (pl.Series([[1.0], [None]]), "row 1 holds a null"),
        (pl.Series([[1.0], None], dtype=pl.Array(pl.Float32, 1)), "row 1 is null"),
        (pl.Series([[[1, 2]], [[3, None]]], dtype=pl.Array(pl.Int8, (1, 2))), "row 1 holds a null"),
        (pl.Series([{"a": 1}, {"a": None}]), "in column 'a', row 1 is null"),
        (pa.chunked_array([[1], [None]]), "row 1 is null"),
        (pa.table({"a": [1.0, None]}), "in column 'a', row 1 is null"),
        (pd.array([1, None]), "row 1 is null"),
        (pd.Series([1, None], dtype="category"), "row 1 is null"),
        (pd.Series([1, None], dtype="float[pyarrow]"), "row 1 is null"),
        (pd.DataFrame({"a": [0.5, None]}, dtype="Float64"), "in column 'a', row 1 is null"),
        ([[1, 2], pl.Series([None, 1])], "in item 1, row 0 is null"),
        ([[1, 2], np.ma.masked_equal([1, 2], 2)], "row 1 has masked entries"),
        ([1, np.ma.masked], "row 1 has masked entries"),
        ([[1, 2], [3, np.ma.masked]], "in item 1, row 1 has masked entries"),
        ([[np.ma.masked_equal([1, 2], 2)]], "in item 0, row 0 has masked entries"),
    ],
)
def test_a_missing_value_is_refused_by_row(given, message):
    with refused(message):
        read(given)


@pytest.mark.parametrize("frame", FRAMES)
def test_nan_is_a_float_like_any_other(frame):
    array = as_array("put", "tensor", frame({"a": np.array([np.nan]), "b": [1]}))
    np.testing.assert_array_equal(array, [[np.nan, 1]])


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_a_nullable_frame_with_nothing_missing_is_read(backend):
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [ODD, 3]})
    frame = frame.convert_dtypes(dtype_backend=backend)
    assert read(frame[["a", "b"]]) == ("float64", [[1, 0.5], [2, 1.5]])
    assert read(frame[["a", "c"]]) == ("int64", [[1, ODD], [2, 3]])


def test_a_frame_of_one_type_is_not_copied():
    frame = pd.DataFrame(np.ones((3, 2)))
    assert np.shares_memory(as_array("put", "tensor", frame), frame.to_numpy())


@pytest.mark.parametrize("frame", FRAMES)
def test_the_same_columns_in_another_order_are_refused(client, frame):
    corpus = pd.DataFrame({"x": [0, 9], "y": [9, 0]})
    for names in ("xy", "ab", "ya"):
        queries = frame(dict(zip(names, ([9], [0]), strict=True)))
        assert client.knn(queries, corpus, 1).indices.tolist() == [[1]]
    swapped = frame({"y": [0], "x": [9]})
    for call in (
        lambda: client.knn(swapped, corpus, 1),
        lambda: client.cdist(corpus, swapped),
        lambda: client.knn(corpus.iloc[0], swapped, 1),
        lambda: client.pipeline().cos_sim(swapped, corpus),
    ):
        with pytest.raises(InvalidArgumentError, match=r"same order, but column 0 is '.' in one"):
            call()


def test_a_list_of_labelled_rows_has_an_order_too(client):
    row, turned = pd.Series({"a": 0.0, "b": 1.0}), pd.Series({"b": 1.0, "a": 0.0})
    assert client.cdist([row, row], pd.DataFrame([row])).tolist() == [[0], [0]]
    with refused("rows 0 and 1 must have the same order, but column 0 is 'a' in one"):
        read([row, turned])
    with pytest.raises(InvalidArgumentError, match="same order, but column 0 is 'b' in one"):
        client.cdist([turned], pd.DataFrame([row]))


def test_a_column_of_structs_has_an_order_too(client):
    structs = pa.StructArray.from_arrays([pa.array([5.0]), pa.array([1.0])], ["b", "a"])
    with pytest.raises(InvalidArgumentError, match="same order, but column 0 is 'a' in one"):
        client.cdist(pd.DataFrame({"a": [1.0], "b": [5.0]}), structs)


def test_a_null_among_the_values_of_a_dictionary_is_refused(client):
    column = pa.DictionaryArray.from_arrays([0, 1], [1.0, None])
    with pytest.raises(InvalidArgumentError, match="row 1 is null"):
        client.cdist(pa.table({"a": column}), [[1.0]])


def test_a_shuffled_index_is_not_taken_for_column_names(client):
    corpus = pd.DataFrame([[0, 0], [5, 5]])
    mask = pd.Series([False, True], index=[1, 0])
    assert client.knn([0, 0], corpus, 1, mask=mask).indices.tolist() == [1]
