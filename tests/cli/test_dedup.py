"""``dedup`` and ``dbscan``. In most files here, rows 1 and 3 are near rows 0 and 2."""

import datetime
import decimal
import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.cluster import DBSCAN

from tensorwire.cli import rewriting
from tensorwire.cli.formats import arrow, spool

VECTORS = [[0.0, 0.0], [0.0, 0.5], [3.0, 4.0], [3.0, 4.25], [9.0, 9.0]]
REMOVED = "removed 2 of 5 rows\n"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 2)
    monkeypatch.setattr(spool, "BLOCK_VALUES", 4)


def rich_table():
    day = datetime.datetime(2026, 1, 1)
    columns = {
        "id": ["a", "=1+1", "c", "007", "e"],
        "embedding": pa.array(VECTORS, pa.list_(pa.float32(), 2)),
        "nested": [{"tags": ["x"] * n, "inner": {"n": n}} if n else None for n in range(5)],
        "pairs": pa.array([[("k", n)] for n in range(5)], pa.map_(pa.string(), pa.int8())),
        "kind": pa.array(["p", "q", None, "q", "p"]).dictionary_encode(),
        "price": [decimal.Decimal(n) / 4 for n in range(5)],
        "time": pa.array([day] * 5, pa.timestamp("ns", "Europe/Oslo")),
        "blob": pa.array([bytes([n] * 16) for n in range(5)], pa.binary(16)),
    }
    table = pa.table(columns)
    required = pa.field("id", pa.string(), nullable=False, metadata={"unit": "name"})
    return table.cast(table.schema.set(0, required)).replace_schema_metadata({"licence": "CC0"})


def assert_rows_stay(got, whole, rows=(0, 2, 4)):
    assert got.schema.equals(whole.schema, check_metadata=True)
    assert got.to_pylist() == [whole.to_pylist()[row] for row in rows]


def test_parquet_keeps_every_column_type_and_its_metadata(cli):
    pq.write_table(rich_table(), "x.parquet")
    assert cli.ok("dedup x.parquet -r 1 -o clean.parquet --report removed.csv") == REMOVED
    assert_rows_stay(pq.read_table("clean.parquet"), pq.read_table("x.parquet"))
    report = "row,id,original,original_id,distance\n1,'=1+1,0,a,0.5\n3,007,2,c,0.25\n"
    assert Path("removed.csv").read_text() == report


@pytest.mark.parametrize("form", ["file", "stream"])
def test_arrow_keeps_its_form_and_views_of_text(cli, form):
    table = rich_table().append_column("view", pa.array(list("vwxyz"), pa.string_view()))
    with getattr(pa.ipc, f"new_{form}")("x.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    assert cli.ok("dedup x.arrow -r 1 -o clean.arrow") == REMOVED
    assert_rows_stay(getattr(pa.ipc, f"open_{form}")("clean.arrow").read_all(), table)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.RangeIndex(5), [0, 1, 2]),
        (pd.RangeIndex(10, 20, 2), [10, 14, 18]),
        (pd.RangeIndex(5, name="key"), [0, 2, 4]),
        (pd.Index(list("abcde"), name="key"), ["a", "c", "e"]),
    ],
)
def test_a_pandas_index_keeps_its_values_unless_it_only_counts(cli, index, expected):
    pd.DataFrame({"v": VECTORS}, index).to_parquet("x.parquet")
    cli.ok("dedup x.parquet -r 1 -o clean.parquet")
    frame = pd.read_parquet("clean.parquet")
    assert (list(frame), frame.index.name, list(frame.index)) == (["v"], index.name, expected)


def test_a_folder_becomes_one_file_and_rows_without_a_vector_stay(cli):
    for year, vectors in (("2025", [None, *VECTORS[:3]]), ("2026", [*VECTORS[3:], None])):
        Path(f"parts/year={year}").mkdir(parents=True)
        pq.write_table(pa.table({"v": vectors}), f"parts/year={year}/0.parquet")
    status, out, _ = cli.call("dedup parts --skip-missing -r 1 -o clean.parquet --report r.csv")
    assert (status, out) == (0, REMOVED)
    assert pq.read_table("clean.parquet").to_pydict() == {
        "v": [None, *VECTORS[::2], None],
        "year": ["2025"] * 3 + ["2026"] * 2,
    }
    assert Path("r.csv").read_text() == "row,original,distance\n2,1,0.5\n4,3,0.25\n"


# Each line that starts with ! is to be removed.
TEXTS = {
    "x.csv": 'id,text,v\r\na,=x,"[0, 0]"\r\n!b,"two\r\n!\r\n!""lines""","[0,0.5]"\r\n\r\n'
    'c,"é\r\nü","[3.0,4e0]"\r\n!d,5" nail,"[3,4.25]"\r\n\r\ne,,"[9,9]"',
    "x.txt": "\ufeff0 0\n!0 0.5\n# a note\n3   4 # another\n!3 4.25\n9 9\n",
    "x.jsonl": '{"v": [0,0], "a": {"b": [1.10]}}\n!{"v": [0,0.5], "q": "\\""}\n\n{"v": [3,4]}\n'
    '!{"v": [3,4.25]}\n{"v":[9,9]}\n',
    "x.vec": '{} 2\na 0 0\n!" 0 0.5\nc 3 4\n!d 3 4.25\ne 9 9\n',
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("encoding", "packed"), [("utf-8", ""), ("utf-16", ".gz")])
def test_text_keeps_its_own_lines(cli, name, encoding, packed):
    marked, opener = TEXTS[name], gzip.open if packed else open
    marked = marked if encoding == "utf-8" else marked.lstrip("\ufeff")
    with opener(name + packed, "wb") as file:
        file.write(marked.replace("{}", "5").replace("!", "").encode(encoding))
    assert cli.ok(f"dedup {name}{packed} -r 1 --encoding {encoding} -o c{name}{packed}") == REMOVED
    stay = [line for line in marked.replace("{}", "3").splitlines(True) if line[0] != "!"]
    with opener(f"c{name}{packed}", "rb") as file:
        assert file.read() == "".join(stay).encode(encoding)


def test_standard_input_is_read_only_once(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x,y\n1,2\n1,2\n3,4\n")))
    cli.ok("dedup - -r 0 -o clean.csv")
    assert Path("clean.csv").read_text() == "x,y\n1,2\n3,4\n"


def test_a_matrix_keeps_its_type_from_a_file_or_the_store(cli, served):
    np.save("x.npy", rows := np.float16(VECTORS))
    served.put("x", rows)
    for argument in ("x.npy", "@x"):
        assert cli.ok(f"dedup {argument} -r 1 -o clean.npy --report r.npz") == REMOVED
        np.testing.assert_array_equal(np.load("clean.npy"), rows[::2], strict=True)
        assert np.load("r.npz")["original"].tolist() == [0, 2]


def test_without_an_output_it_only_counts(cli, files):
    np.save("x.npy", VECTORS)
    assert cli.ok("dedup x.npy -r 1").startswith("would remove 2 of 5 rows")
    assert files() == ["x.npy"]


def test_against_names_the_nearest_row_of_the_other_file(cli):
    pq.write_table(rich_table(), "train.parquet")
    Path("test.csv").write_text("id,x,y\nt,3,4.5\nu,7,7\nv,7,7\n")
    line = "dedup test.csv --against train.parquet -o unseen.csv --report r.csv -r"
    assert cli.ok(f"{line} 1") == "removed 1 of 3 rows\n"
    assert Path("unseen.csv").read_text() == "id,x,y\nu,7,7\nv,7,7\n"
    assert Path("r.csv").read_text().splitlines()[1:] == ["0,t,3,007,0.25"]
    assert cli.ok(f"{line} 0") == "removed 0 of 3 rows\n"
    assert Path("r.csv").read_text() == "row,id,original,original_id,distance\n"
    cli.ok("dedup train.parquet --against test.csv -r 99 -o none.parquet")
    assert_rows_stay(pq.read_table("none.parquet"), pq.read_table("train.parquet"), ())


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("dedup x.csv -o x.csv", "x.csv: writing it would change the input x.csv"),
        ("dedup x.csv -o link.csv", "would change the input x.csv"),
        ("dedup x.csv --report ./x.csv", "would change the input x.csv"),
        ("dedup nan.npy --against x.csv -o x.csv", "would change the input x.csv"),
        ("dedup parts -o parts/clean.parquet", "would change the input parts"),
        ("dbscan x.csv -o x.csv", "would change the input x.csv"),
        ("dedup x.csv -o y.csv --report y.csv", "-o and --report must be different files"),
        ("dedup x.csv -o y.tsv", "must end in one of .csv, .csv.gz, .npy"),
        ("dedup x.csv -o @y", "dedup writes files"),
        ("dedup x.csv --report y.npy", "a .npy file holds one tensor"),
        ("dedup x.csv --id name -o y.csv", "no input has a column named 'name'"),
        ("dedup x.csv --against nan.npy -o y.csv", "nan.npy: row 1 has NaN or infinity"),
        ("dbscan nan.npy", "nan.npy: row 1 has NaN or infinity"),
        ("dedup flat.npy", "it must hold a matrix, got the shape (2,)"),
    ],
)
def test_a_refusal_leaves_every_file_as_it_was(cli, files, line, problem):
    Path("x.csv").write_text("1,2\n1,2\n")
    Path("link.csv").symlink_to("x.csv")
    Path("parts").mkdir()
    np.save("nan.npy", [[1, 2], [np.nan, 2]])
    np.save("flat.npy", [1, 2])
    before = files()
    assert problem in cli.error(f"{line} -r 1")
    assert (files(), Path("x.csv").read_text()) == (before, "1,2\n1,2\n")


def test_an_input_that_changes_meanwhile_gives_no_output(cli, files, monkeypatch):
    Path("x.csv").write_text("1,2\n1,2\n")
    copy = rewriting.copy

    def change_and_copy(*arguments):
        Path("x.csv").write_text("0,0\n5,6\n1,2\n")
        copy(*arguments)

    monkeypatch.setattr(rewriting, "copy", change_and_copy)
    assert "x.csv changed while it was in use" in cli.error("dedup x.csv -r 1 -o y.csv")
    assert files() == ["x.csv"]


def test_dbscan_gives_scikit_learns_labels_in_each_kind_of_output(cli, served, rng):
    np.save("x.npy", points := rng.standard_normal((200, 2)))
    expected = DBSCAN(0.3, min_samples=4, metric="l1").fit(points)
    line = "dbscan x.npy -r 0.3 --min-samples 4 --metric l1"
    table = pd.read_csv(io.StringIO(cli.ok(line)))
    assert list(table.row[table.core]) == list(expected.core_sample_indices_)
    cli.ok(f"{line} -o labels.npy")
    cli.ok(f"{line} -o @found")
    for labels in (table.label, np.load("labels.npy"), served.get("found.labels")):
        np.testing.assert_array_equal(labels, expected.labels_)
