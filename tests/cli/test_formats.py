"""Files of vectors as their own libraries write them: the right rows, or a clear refusal."""

import gzip
import struct
import sys
import uuid
from datetime import date
from decimal import Decimal
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.feather import write_feather

from tensorwire.cli.formats import arrow, spool
from tensorwire.cli.inputs import Inputs

X = np.float32([[0.5, 1.5], [-2, 2**-20], [3, 4], [0.25, 1.5], [7, 8]])
IDS = ["a", "b, c", "007", "# d", "é"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that these few rows take the path of a file that is larger than memory."""
    monkeypatch.setattr(arrow, "BATCH_ROWS", 2)
    monkeypatch.setattr(spool, "BLOCK_VALUES", 4)


def frame(rows=X):
    return pd.DataFrame({"id": IDS, "embedding": list(rows), "tags": [["x"]] * len(IDS)})


def stream(name):
    table = pa.table(frame())
    with pa.ipc.new_stream(name, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def vecs(rows):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in rows)


def hdf5(name, **options):
    with h5py.File(name, "w") as file:
        file.create_dataset("train", data=X, **options)


RECORDS = {
    "x.parquet": lambda name: frame().to_parquet(name),
    "indexed.PARQUET": lambda name: frame().set_index("id").to_parquet(name),
    "x.feather": lambda name: frame().to_feather(name, chunksize=2),
    "stream.arrow": stream,
    "x.jsonl": lambda name: frame().to_json(name, orient="records", lines=True),
}
WRITERS = RECORDS | {
    "x.npy": lambda name: np.save(name, X),
    "x.csv": lambda name: np.savetxt(name, X, delimiter=","),
    "x.fvecs": lambda name: Path(name).write_bytes(vecs(X)),
    "x.fbin": lambda name: Path(name).write_bytes(struct.pack("<2I", *X.shape) + X.tobytes()),
    "x.hdf5": hdf5,
    "big-endian.h5": lambda name: hdf5(name, dtype=">f4"),
    "packed.h5": lambda name: hdf5(name, compression="gzip", chunks=(2, 1)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_plain_and_compressed(name):
    WRITERS[name](name)
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    for argument in (name, f"{name}.gz"):
        array = Inputs().contents(argument).vectors
        assert array.dtype.name == ("float64" if name.endswith(("csv", "jsonl")) else "float32")
        assert isinstance(array.base, np.memmap), "it is mapped, not loaded"
        np.testing.assert_allclose(array, X, rtol=0, atol=1e-10)  # pandas rounds JSON there.


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "x.csv"])
def test_a_cut_file_is_refused_by_name(cli, name):
    WRITERS[name](name)
    whole = Path(name).read_bytes()
    for length in (0, 3, 21, len(whole) // 2 + 1, len(whole) - 10):
        Path(name).write_bytes(whole[:length])
        assert cli.error(f"transpose {name}").startswith(f"{name}: ")


def test_a_cut_or_false_gz_is_refused(cli):
    for data in (gzip.compress(b"1,2\n" * 999)[:-9], b"1,2\n"):
        Path("x.csv.gz").write_bytes(data)
        assert cli.error("transpose x.csv.gz").startswith("x.csv.gz: it cannot be read as .csv.gz")


@pytest.mark.parametrize("name", RECORDS)
def test_ids_stand_beside_row_numbers(cli, served, name):
    RECORDS[name](name)
    np.save("q.npy", X[1:3])
    found = cli.ok(f"knn q.npy {name} --id id -k 1").splitlines()
    assert [line.rpartition(",")[0] for line in found] == [
        "query,rank,index,id",
        '0,1,1,"b, c"',
        "1,1,2,007",
    ]


def test_ids_of_queries_in_each_output(cli, served):
    Path("t.csv").write_text("x,town,y\n0,=Alder,0\n3,Flat # 3,4\n30,Far,40\n")
    search = "radius-search t.csv --id Town -r 5"
    assert cli.ok(search) == (
        "query,query_id,rank,index,id,distance\n"
        "0,'=Alder,1,1,Flat # 3,5.0\n"
        "1,Flat # 3,1,0,'=Alder,5.0\n"
    )
    cli.ok(f"{search} -o found.jsonl")
    assert pd.read_json("found.jsonl", lines=True)["id"].tolist() == ["Flat # 3", "=Alder"]
    cli.ok(f"{search} -o found.npz")
    with np.load("found.npz") as found:
        assert found["ids"].tolist() == ["Flat # 3", "=Alder"]
        assert found["query_ids"].tolist() == ["=Alder", "Flat # 3", "Far"]
    assert "has no ids and query_ids" in cli.call(f"{search} -o found.safetensors")[2]


def test_integer_ids_keep_every_digit_and_are_no_coordinate(cli, served):
    Path("t.csv").write_text(f"id,x\n{2**62 + 1},0.0\n-7,2.0\n")
    assert cli.ok("knn t.csv --id id -k 1").splitlines()[1] == f"0,{2**62 + 1},1,1,-7,2.0"
    assert cli.error("knn t.csv --columns x --id key") == "--id: no input has a column named 'key'"


def test_a_folder_of_parts_is_read_in_their_order_and_widest_type():
    Path("parts/_temporary").mkdir(parents=True)
    for part in range(11):
        row = pa.array(
            [[part + 0.1 * (part > 0)]], pa.list_(pa.float64() if part else pa.float32())
        )
        pq.write_table(pa.table({"v": row}), f"parts/part-{part}.parquet")
    for other in ("_SUCCESS", "README.md", "_temporary/part-0.parquet"):
        Path("parts", other).touch()
    assert Inputs().contents("parts").vectors.ravel().tolist() == [
        0,
        *(n + 0.1 for n in range(1, 11)),
    ]


def test_partition_folders_give_a_column():
    frame().assign(year=[2024, 2025, 2024, 2025, 2025]).to_parquet("parts", partition_cols=["year"])
    contents = Inputs().contents("parts", id="id", fields=None)
    assert contents.vectors.tolist() == X[[0, 2, 1, 3, 4]].tolist()
    assert contents.fields["year"].to_pylist() == [2024, 2024, 2025, 2025, 2025]


@pytest.mark.parametrize("name", ["x.parquet", "x.jsonl"])
def test_several_list_columns_need_a_choice(cli, name):
    both = frame().assign(other=list(np.ones((5, 3))))
    both.to_parquet("x.parquet")
    both.to_json("x.jsonl", orient="records", lines=True)
    assert "'embedding', 'other' all hold lists of numbers; pick one with --vector" in cli.error(
        f"transpose {name}"
    )
    assert "no lists named 'id'" in cli.error(f"transpose {name} --vector id")
    assert Inputs(vector="other").contents(name).vectors.tolist() == [[1, 1, 1]] * 5


def test_parquet_with_a_column_for_each_coordinate(cli):
    pd.DataFrame({"id": IDS, "x": X[:, 0], "y": X[:, 1], "z": [1, 2, 3, None, 5]}).to_parquet(
        "x.parquet"
    )
    assert Inputs(columns="y,x").contents("x.parquet").vectors.tolist() == X[:, ::-1].tolist()
    assert "with --columns, name some of 'x', 'y', 'z'" in cli.error("transpose x.parquet")
    assert "row 3, column 'z': a number is missing" in cli.error(
        "transpose x.parquet --columns x,z"
    )


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (None, " has no vector; pass --skip-missing to leave it out"),
        ([1.0], ": the vector has length 1, but the first has 2"),
        ([1.0, None], ": a number is missing"),
    ],
)
def test_a_bad_row_is_named_with_its_id(cli, last, message):
    bad = frame([*X[:4].tolist(), last])
    bad.to_parquet("x.parquet")
    bad.to_json("x.jsonl", orient="records", lines=True)
    assert cli.error("knn x.parquet --id id") == f"x.parquet: row 4 (id 'é'){message}"
    assert cli.error("knn x.jsonl --id id") == f"x.jsonl: line 5 (id 'é'){message}"


WIDE = np.arange(200).reshape(5, 40) / 8 - 3


@pytest.mark.parametrize("options", [{}, {"index": False}, {"sep": ";"}, {"sep": "\t"}])
@pytest.mark.parametrize("cell", [np.ndarray.tolist, np.asarray, list, tuple])
def test_a_list_column_that_pandas_saved_as_csv(cell, options):
    frame(map(cell, WIDE)).to_csv("x.csv", **options)
    contents = Inputs(vector="embedding").contents("x.csv", id="id")
    assert (contents.vectors.tolist(), contents.ids.to_pylist()) == (WIDE.tolist(), IDS)
    assert Inputs().contents("x.csv").vectors.tolist() == WIDE.tolist()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (np.arange(2000.0), "line 3: NumPy cut the vector short"),
        ([1.0], "line 3: the vector has length 1, but the first has 2"),
        (None, "line 3 has no vector"),
        ([1.0, None], "line 3: 'None' is not a number"),
        ("[1,,2]", "line 3: '[1,,2]' is no list of numbers"),
    ],
)
def test_a_bad_list_cell_is_named(cli, cell, message):
    pd.DataFrame({"v": [[1, 2], cell]}).to_csv("x.csv")
    assert message in cli.error("transpose x.csv --vector v")


def test_plain_queries_beside_a_list_column(cli, served):
    Path("x.csv").write_text(',id,embedding\n0,a,"[0.5, 1.5]"\n')
    Path("q.csv").write_text("0.5,3.5\n")
    assert cli.ok("knn q.csv x.csv --vector embedding --id id -k 1").endswith("0,1,0,a,2.0\n")


@pytest.mark.parametrize(
    ("kind", "dtype"), [("bvecs", "u1"), ("ivecs", "i4"), ("u8bin", "u1"), ("i8bin", "i1")]
)
def test_benchmark_sets_of_integers_reach_the_server(cli, served, kind, dtype):
    rows = np.array([[1, 2, 200], [4, 255, 6]]).astype(dtype)
    data = vecs(rows) if "vecs" in kind else struct.pack("<2I", 2, 3) + rows.tobytes()
    Path(f"x.{kind}").write_bytes(data)
    cli.ok(f"put x x.{kind}")
    assert (served.get("x").dtype, served.get("x").tolist()) == (rows.dtype, rows.tolist())


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.fbin", struct.pack("<2If", 2**32 - 1, 2**32 - 1, 0), "states 4,294,967,295 rows"),
        ("x.fbin", struct.pack("<2I2f", 1, 1, 0, 0), "take 12 bytes, but it has 16"),
        ("x.fvecs", struct.pack("<if", -1, 0), "are not whole rows of length 4,294,967,295"),
        ("x.fvecs", vecs([X[0], X[1, :1], X.ravel()[:3]]), "row 1 has length 1, but row 0 has 2"),
    ],
)
def test_a_header_that_does_not_fit_the_file(cli, name, data, message):
    Path(name).write_bytes(data)
    assert message in cli.error(f"transpose {name}")


def test_hdf5_data_sets_by_name(cli):
    X.tofile("raw")
    with h5py.File("sets.hdf5", "w") as file:
        file["train"], file["deep/test"], file["words"] = X, -X, ["a", "b"]
        file.create_dataset("hollow", (10**9, 10**3), "f4")
        file.create_dataset("partly", (10**9, 10**3), "f4", chunks=(1, 10**3))[0] = 1
        file.create_dataset("outside", X.shape, "f4", external=[("raw", 0, X.nbytes)])
        file["link"] = h5py.ExternalLink("other.h5", "train")
    assert Inputs().contents("sets.hdf5:train").vectors.tolist() == X.tolist()
    assert Inputs().contents("sets.hdf5:/deep/test").vectors.tolist() == (-X).tolist()
    for member, message in {
        "": "holds 'deep/test', 'hollow', 'outside', 'partly', 'train', 'words'; pick one",
        ":hollow": "not all of that was written",
        ":partly": "not all of that was written",
        ":outside": "its values are in other files",
        ":link": "it holds no tensor named 'link'",
        ":words": "it must hold booleans, integers or floats",
    }.items():
        assert message in cli.error(f"transpose sets.hdf5{member}")


def test_a_missing_library_gives_the_command_that_installs_it(cli, monkeypatch):
    hdf5("x.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert cli.error("transpose x.h5").endswith("needs h5py: pip install 'tensorwire[formats]'")


@pytest.mark.parametrize("add", [np.save, lambda file, rows: rows.tofile(file)])
def test_rows_after_the_array_of_a_npy_file_are_not_lost(cli, add):
    with Path("x.npy").open("wb") as file:
        np.save(file, X)
        add(file, X)
    assert "x.npy: more follows its array of shape (5, 2)" in cli.error("transpose x.npy")


def test_a_matrix_as_json_lines_reads_back(cli, served):
    np.save("x.npy", X)
    cli.ok("transpose x.npy -o t.jsonl")
    assert Inputs().contents("t.jsonl").vectors.astype("f4").tolist() == X.T.tolist()


def test_one_large_row_group_is_read_a_batch_at_a_time(monkeypatch, rng):
    values = rng.random(1 << 23, np.float32)
    table = pa.table({"v": pa.FixedSizeListArray.from_arrays(values, 256)})
    pq.write_table(table, "x.parquet", use_dictionary=False)
    held, before = [], pa.total_allocated_bytes()
    join = spool.spool

    def watched(blocks):
        return join(held.append(pa.total_allocated_bytes()) or block for block in blocks)

    monkeypatch.setattr(arrow, "BATCH_ROWS", 512)
    monkeypatch.setattr(spool, "spool", watched)
    assert np.array_equal(Inputs().contents("x.parquet").vectors.ravel(), values)
    assert max(held) - before < values.nbytes / 4


def test_each_stream_of_an_arrow_file_is_read(cli):
    stream("one.arrows")
    Path("two.arrows").write_bytes(Path("one.arrows").read_bytes() * 2)
    assert Inputs().contents("two.arrows").vectors.tolist() == X.tolist() * 2
    other = pa.table({"v": [[1.0, 2.0]]})
    with Path("two.arrows").open("ab") as file, pa.ipc.new_stream(file, other.schema) as writer:
        writer.write_table(other)
    assert "several streams, whose columns differ" in cli.error("transpose two.arrows")


def test_a_part_may_have_any_name_and_other_files_are_noted(cli):
    Path("parts").mkdir()
    for row, name in enumerate(["0.parquet", "1.parq", "2", "3.snappy", "4.PQ"]):
        frame()[row : row + 1].to_parquet(f"parts/{name}")
    Path("parts/5.csv").write_text("1,2\n")
    with pytest.warns(UserWarning, match=r"not Parquet: '5\.csv'$"):
        assert Inputs().contents("parts").vectors.tolist() == X.tolist()
    Path("parts/5.csv").rename("parts/5.parq")
    assert "it cannot be read as .parquet" in cli.error("transpose parts")


def test_partition_values_keep_their_text():
    codes = ["007", "7", None, "a/b c", "007"]
    pq.write_to_dataset(pa.table(frame().assign(_code=codes)), "parts", partition_cols=["_code"])
    contents = Inputs().contents("parts", id="id", fields=("_code",))
    found = zip(contents.ids.to_pylist(), contents.fields["_code"].to_pylist(), strict=True)
    assert dict(found) == dict(zip(IDS, codes, strict=True))


@pytest.mark.parametrize("folder", ["lake", "lake/t", "lake/t/data"])
@pytest.mark.parametrize(
    ("name", "log"), [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json")]
)
def test_a_table_with_a_log_is_refused_by_name(cli, name, log, folder):
    for path in (Path("lake/t", log), Path("lake/t/data/0.parquet")):
        path.parent.mkdir(parents=True)
        frame().to_parquet(path)
    assert f"a table of {name}" in cli.error(f"transpose {folder}")


def test_a_damaged_page_is_refused(cli):
    plain = {"compression": None, "use_dictionary": False, "write_statistics": False}
    frame().to_parquet("x.parquet", write_page_checksum=True, **plain)
    data = Path("x.parquet").read_bytes()
    Path("x.parquet").write_bytes(data.replace(X[4].tobytes(), X[0].tobytes()))
    assert "checksum" in cli.error("transpose x.parquet")


@pytest.mark.parametrize(
    ("name", "write"), [("x.parquet", pq.write_table), ("x.arrow", write_feather)]
)
def test_a_column_of_tensors_is_vectors(cli, name, write):
    table = pa.table({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(X), "box": [[1, 2]] * 5})
    write(table, name)
    assert "'t', 'box' all hold lists of numbers" in cli.error(f"transpose {name}")
    write(table.select(["t"]), name)
    assert Inputs().contents(name).vectors.tolist() == X.tolist()


def test_json_lists_that_start_with_a_null_are_not_passed_over(cli):
    Path("x.jsonl").write_text('{"v": null, "box": [1]}\n{"v": [2], "box": [1]}\n')
    assert "pick one with --vector" in cli.error("transpose x.jsonl")


def test_uuids_are_ids():
    ids = [uuid.UUID(int=n << 100) for n in range(5)]
    kind = pa.uuid() if hasattr(pa, "uuid") else pa.binary(16)
    column = pa.array([each.bytes for each in ids], pa.binary(16)).cast(kind)
    pq.write_table(pa.table({"id": column, "v": X.tolist()}), "x.parquet")
    assert Inputs().contents("x.parquet", id="id").ids.to_pylist() == list(map(str, ids))


@pytest.mark.parametrize("extension", ["parquet", "csv"])
@pytest.mark.parametrize("name", [None, "key"])
@pytest.mark.parametrize("ids", [IDS, [9, 2, 5, 4, 0], range(10, 20, 2)])
def test_the_index_that_pandas_stored_is_ids(ids, name, extension):
    table = pd.DataFrame({"v": X.tolist()}, index=pd.Index(ids, name=name))
    getattr(table, f"to_{extension}")(f"x.{extension}")
    contents = Inputs().contents(f"x.{extension}", id=name or "index", fields=None)
    assert (contents.ids.to_pylist(), contents.fields) == (list(ids), {})


def test_a_stored_range_that_no_longer_fits_gives_no_ids(cli):
    pq.write_table(pa.table(frame())[2:], "x.parquet")
    assert "row 0 has no id" in cli.error("knn x.parquet --id index")


SPELLINGS = {"x.jsonl": '{{"v": [{}, {}]}}\n', "lists.csv": '"[{}, {}]"\n', "x.csv": "{},{}\n"}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(("large", "small"), [(2**53 + 1, -5), (2**64 - 1, 5)])
def test_integers_that_float64_would_round_stay_integers(cli, name, large, small):
    def write(rows):
        header = "v\n" * (name == "lists.csv")
        Path(name).write_text(header + "".join(SPELLINGS[name].format(*row) for row in rows))

    rows = [[small, 2]] * 4 + [[3, large]] + [[2**62, 7]] * 4
    write(rows)
    assert Inputs().contents(name).vectors.tolist() == rows
    for place in (0, 4, 8):  # In an earlier batch, in the same one, and in a later one.
        write([[0.5, row[1]] if number == place else row for number, row in enumerate(rows)])
        assert "float64 would round" in cli.error(f"transpose {name}")


def test_a_parquet_integer_beside_floats_is_not_rounded(cli):
    pq.write_table(pa.table({"x": [0.5], "y": [2**53 + 1]}), "x.parquet")
    assert str(2**53 + 1) in cli.error("transpose x.parquet --columns x,y")


def saved(table, name):
    if name.endswith("jsonl"):
        table.to_json(name, orient="records", lines=True)
    else:
        getattr(table, f"to_{name.partition('.')[2]}")(name, index=False)


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl", "x.parquet"])
def test_a_search_that_skips_null_vectors_counts_the_rows_of_the_file(cli, served, name):
    saved(pd.DataFrame({"id": [*"abcd"], "v": [None, [0, 0], None, [3, 4]]}), name)
    assert cli.call(f"knn {name} --id id -k 1 --skip-missing") == (
        0,
        "query,query_id,rank,index,id,distance\n1,b,1,3,d,5.0\n3,d,1,1,b,5.0\n",
        f"tensorwire: note: {name}: 2 of its rows had no vector\n",
    )
    status, _, error = cli.call(f"knn {name} --skip-missing --exclude 1")
    assert (status, "would count them wrongly" in error) == (1, True)


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl", "x.parquet"])
@pytest.mark.parametrize("search", ["knn -k 2", "radius-search -r 5"])
def test_a_search_carries_the_fields_of_the_corpus(cli, served, name, search):
    fields = {"rank": [7, 8, 9], "title": ["=a", "far", None], "new": [True, False, False]}
    saved(pd.DataFrame({"v": [[3, 4], [90, 0], [0, 0]], **fields}), name)
    np.save("q.npy", np.zeros((1, 2)))
    assert cli.ok(f"{search} q.npy {name} --fields title,rank") == (
        "query,rank,index,distance,field.rank,title\n0,1,2,0.0,9,\n0,2,0,5.0,7,'=a\n"
    )
    cli.ok(f"{search} q.npy {name} --fields * -o found.parquet")
    assert pq.read_table("found.parquet").to_pydict() == {
        **{"query": [0, 0], "rank": [1, 2], "index": [2, 0], "distance": [0.0, 5.0]},
        **{"field.rank": [9, 7], "title": [None, "=a"], "new": [False, True]},
    }
    assert "an archive holds no fields" in cli.call(f"{search} {name} --fields new -o x.npz")[2]
    assert cli.error(f"{search} {name} q.npy --fields new") == "q.npy: it has no field 'new'"
    assert "holds no ids or fields" in cli.error(f"{search} {name} --fields new -o @found")


def test_fields_of_types_that_no_collection_has_reach_the_result(cli, served):
    columns = {"day": [date(2024, 3, 5)], "price": [Decimal("-1.50")], "stars": np.float32([4.7])}
    table = pa.table({"v": [[0.0]], **columns, "meta": [{"a": 1}]})
    pq.write_table(table, "x.parquet")
    search = "knn x.parquet x.parquet -k 1 --fields *"
    assert cli.ok(search).splitlines()[1] == '0,1,0,0.0,2024-03-05,-1.50,4.7,"{""a"": 1}"'
    cli.ok(f"{search} -o found.parquet")
    assert pq.read_table("found.parquet", columns=table.column_names[1:]) == table.drop(["v"])


def test_a_matrix_with_no_columns_as_parquet(cli, served):
    np.save("x.npy", np.zeros((0, 2)))
    cli.ok("transpose x.npy -o t.parquet")
    assert pq.read_table("t.parquet").to_pydict() == {"result": [[], []]}
