"""An Arrow list column and a pandas column of lists are matrices."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tensorwire
from tensorwire import InvalidArgumentError
from tensorwire.arguments import as_array

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 4
ROWS, LIST = X.tolist(), pa.list_(pa.float32())

COLUMNS = {
    "list": lambda: pa.array(ROWS, LIST),
    "large list": lambda: pa.array(ROWS, pa.large_list(pa.float32())),
    "fixed size": lambda: pa.array(ROWS, pa.list_(pa.float32(), 3)),
    "slice": lambda: pa.array([None, [1], *ROWS, []], LIST)[2:6],
    "fixed-size slice": lambda: pa.array([None, *ROWS], pa.list_(pa.float32(), 3))[1:],
    "chunks": lambda: pa.chunked_array([ROWS[:1], [], ROWS[1:]], LIST),
    "pandas, arrays": lambda: pd.Series(list(X), index=list("dcba")),
    "pandas, Arrow": lambda: pd.Series(ROWS, dtype=pd.ArrowDtype(LIST)),
    "pandas' values": lambda: pd.Series(list(X)).to_numpy(),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_keeps_its_values_and_type(kind):
    array = as_array("put", "tensor", COLUMNS[kind]())
    assert (array.dtype, array.tolist()) == (np.float32, ROWS)


def test_lists_of_python_numbers_mix_and_keep_nan():
    array = as_array("put", "tensor", pd.Series([[1, 2], (0.5, np.nan)]))
    np.testing.assert_array_equal(array, [[1, 2], [0.5, np.nan]])


def test_one_chunk_is_not_copied():
    column = pa.FixedSizeListArray.from_arrays(X.ravel(), 3)
    assert np.shares_memory(as_array("put", "tensor", pa.chunked_array([column])), X)


def test_an_empty_column_of_fixed_size_keeps_its_width():
    array = as_array("put", "tensor", pa.chunked_array([], pa.list_(pa.int8(), 3)))
    assert (array.shape, array.dtype) == ((0, 3), np.int8)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.chunked_array([[[1, 2]], [[3, 4], [5]]]), "row 2 has length 1, but row 0 has 2"),
        (pa.array([[1, 2], None]), "row 1 is null"),
        (pa.array([[1, 2], [3, 4], [5, None]]), "row 2 holds a null"),
        (pd.Series([[1.0], [None]], dtype=pd.ArrowDtype(LIST)), "row 1 holds a null"),
        (pa.array([[[1]], [[2]]]), "lists of lists"),
        (pa.array([["a"]]), "got objects, such as 'a'"),
        (pd.Series([[1, 2], [3]]), r"row 1 has shape \(1,\), but row 0 has \(2,\)"),
        (pd.Series([None, [1, 2]]), "row 0 is None, not a list"),
        (pd.Series([[1, 2]]).reindex([0, 1]), "row 1 is nan, not a list"),
        (pd.Series([[1, 2], [3, None]]), "row 1 holds a null"),
    ],
)
def test_a_bad_row_is_named(column, message):
    with pytest.raises(InvalidArgumentError, match=f"^put: tensor .*{message}"):
        as_array("put", "tensor", column)


def test_a_search_of_columns():
    with tensorwire.local(backend="numpy") as client:
        found = client.knn(pd.Series([[0.8, 1, 1.2]]), COLUMNS["chunks"](), k=1)
    assert found.indices.tolist() == [[1]]


def test_other_arguments_do_not_import_arrow():
    code = (
        "import sys; from tensorwire.arguments import as_array; as_array('', '', [[1]]); "
        "sys.exit('pyarrow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
