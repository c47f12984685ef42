"""The ``collection`` commands, against a real server."""

import csv
import io
import json
import re
import shlex
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

FRAME = pd.DataFrame(
    {
        "id": ["a", "007", "c"],
        "embedding": [[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]],
        "count": pd.array([2**62 + 1, None, -3], "Int64"),
        "price": [0.5, 2.0, None],
        "new": [True, False, True],
        "day": pd.to_datetime(["2026-01-05", "2026-02-09T08:30", None], format="ISO8601", utc=True),
        "zip": ["01234", "99999", None],
        "text": [' # one, "two"\nthree', "=1+1", "é"],
    }
)
ROWS = [
    dict(zip(["id", "vector", *FRAME.columns[2:]], values, strict=True))
    for values in [
        ("a", [0, 0], 2**62 + 1, 0.5, True, "2026-01-05T00:00:00Z", "01234", FRAME.text[0]),
        ("007", [3, 4], None, 2, False, "2026-02-09T08:30:00Z", "99999", "=1+1"),
        ("c", [6, 8], -3, None, True, None, None, "é"),
    ]
]
TYPES = "count:int price:float new:bool day:timestamp zip:string text:string"
LEAVE_OUT = "to leave it out, name the other fields with --fields"


@pytest.fixture
def filled(run):
    FRAME.to_parquet("docs.parquet")
    run("upsert docs docs.parquet")
    np.save("q.npy", np.zeros(2))


def cells(text):
    return list(csv.reader(io.StringIO(text)))


def json_lines(name):
    return list(map(json.loads, Path(name).read_text("utf-8").splitlines()))


def saved(extension, values, name="y"):
    """Writes a row for each of ``values`` as pandas does, and gives the arguments that read it."""
    rows = len(values)
    frame = pd.DataFrame({"id": range(rows), "v": [[0, 0]] * rows, "keep": 1, name: values})
    if extension == "jsonl":
        frame.to_json("x.jsonl", orient="records", lines=True)
    else:
        getattr(frame, f"to_{extension}")(f"x.{extension}")
    return f"x.{extension} --vector v"


def test_create_list_and_drop(run, refusal):
    header = "name,rows,dim,metric,dtype,persistent,ids,fields\n"
    cubes = "cubes,0,3,minkowski p=3,float16,no,,\n"
    assert run("create cubes --dim 3 -p 3 --dtype float16") == header + cubes
    assert "cubes" in refusal("create cubes --dim 3 -p 3 --dtype float16")
    assert run("create cubes --dim 3 -p 3 --dtype float16 --exist-ok") == header + cubes
    run("drop docs")
    assert run("list") == header + cubes
    assert refusal("get docs").startswith("no collection is named 'docs'")


@pytest.mark.parametrize("source", ["x.parquet", "x.jsonl", "x.csv --vector embedding"])
def test_each_format_gives_the_same_rows_and_types(run, source):
    FRAME.set_axis([5, 9, 2]).to_parquet("x.parquet")
    Path("x.jsonl").write_text(
        "".join(json.dumps({k: v for k, v in row.items() if v is not None}) + "\n" for row in ROWS)
    )
    FRAME.to_csv("x.csv")
    assert cells(run(f"upsert docs {source}"))[1][1::5] == ["3", "string"]
    assert sorted(cells(run("list"))[1][-1].split()) == sorted(TYPES.split())
    run("get docs a 007 c gone --vectors -o rows.jsonl")
    assert json_lines("rows.jsonl") == ROWS


def test_text_takes_the_types_that_the_collection_has(run, refusal, filled, docs):
    docs.update(["a"], {"tags": [["x"]]})
    Path("t.csv").write_text('id,x,y,zip,price,tags\n7,1,1,12345,3,"[""p"", ""q""]"\n')
    run("upsert docs t.csv --columns x,y")
    assert cells(run("get docs 7 --fields zip,price,tags"))[1] == [
        "7",
        "12345",
        "3.0",
        '["p", "q"]',
    ]
    assert docs.get(["7"]).fields["zip"].tolist() == ["12345"]
    Path("t.csv").write_text("id,x,y,count\n8,1,1,5\n9,1,1,many\n")
    assert refusal("upsert docs t.csv --fields count") == (
        "t.csv: column 'count', row 1 (id '9'): 'many' is not of the type int; " + LEAVE_OUT
    )
    assert docs.count() == 4


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_only_a_date_and_a_clock_time_make_a_time(run, docs, extension):
    codes = ["2024-03-01-0001", "2024-03-01_01", "2024-03-01 12", "2024-03-01T10:30:15:123"]
    codes += ["1e999", "['a', 'b']"]
    times = ["2024-03-01", "2024-03-01 01:00+01:00", "2024-03-01T00:00:00.000000000Z"]
    for n, text in enumerate(codes + times):
        run(f"upsert docs {saved(extension, [text], f'y{n}')}")
        expected = text if text in codes else datetime(2024, 3, 1)
        assert docs.get().fields[f"y{n}"].tolist() == [expected]


@pytest.mark.parametrize(
    ("extension", "values"),
    [
        ("jsonl", [1.5, True]),
        ("jsonl", [1, "iv"]),
        ("parquet", [None, b"1"]),
        ("parquet", [None, Decimal("0.1234567890123456789")]),
        ("parquet", np.array([1000, 1001], "datetime64[ns]")),
    ],
)
def test_a_column_that_no_field_can_hold_can_be_left_out(run, refusal, docs, extension, values):
    source = saved(extension, values, "odd")
    message = refusal(f"upsert docs {source}")
    assert message.startswith(f"x.{extension}: column 'odd' must be")
    assert (message.endswith(LEAVE_OUT), docs.count()) == (True, 0)
    run(f"upsert docs {source} --fields keep")
    assert (docs.count(), docs.info().fields) == (2, {"keep": "int"})


@pytest.mark.parametrize("name", ["\ud83d", "$oid"], ids=ascii)
def test_a_key_that_no_field_can_have_can_be_left_out(run, refusal, name):
    Path("x.jsonl").write_text(json.dumps({"id": 1, "v": [1, 2], name: 1}))
    assert refusal("upsert docs x.jsonl").endswith(f"named {name!r}; {LEAVE_OUT}")
    run("upsert docs x.jsonl --fields ''")


@pytest.mark.parametrize(
    ("first", "extension", "values", "expected"),
    [
        *((1, each, [-2020, None], [-2020, None]) for each in ("csv", "jsonl", "parquet")),
        *((1, each, [1, 2.5], [1, 2.5]) for each in ("csv", "jsonl", "parquet")),
        (1, "parquet", np.float32([2**24 - 1]), [2**24 - 1]),
        (1.5, "parquet", [Decimal("19.99")], [19.99]),
        ([1], "csv", [[4, -9], np.array([4, 9]), "{4,9}", []], [[4, -9], [4, 9], [4, 9], []]),
        ({}, "csv", [{"a": None}, '"3"', 3, "iv"], [{"a": None}, "3", 3, "iv"]),
        ({}, "jsonl", ["3", 3, 2.5, "2024-03-05"], ["3", 3, 2.5, "2024-03-05"]),
        ({}, "parquet", ["3", None], ["3", None]),
        (1.5, "csv", [".5", "5.", "+2.", "-.5e1"], [0.5, 5, 2, -5]),
        (["x"], "csv", [["a", "it's", '"\\\n'], [], None], [["a", "it's", '"\\\n'], [], None]),
        (["x"], "csv", [json.dumps(["😀"])], [["😀"]]),
    ],
)
def test_a_field_takes_other_spellings_of_its_type(run, docs, first, extension, values, expected):
    docs.upsert([0], [[0, 0]], fields={"y": [first]})
    run(f"upsert docs {saved(extension, values)}")
    assert docs.get().fields["y"].tolist() == expected


@pytest.mark.parametrize(
    ("first", "extension", "values"),
    [
        *((1, each, [None, 2**53 + 1]) for each in ("csv", "jsonl", "parquet")),
        (1, "parquet", np.float32([1, 2**24 + 1])),
        (1, "jsonl", [1, True]),
        (1, "csv", ["1", "007"]),
        (1.5, "csv", ["1", f"{2**53 + 1}."]),
        (["x"], "csv", [["a"], np.array(["a", "b"])]),
        (["x"], "csv", [["a"], r"['\x']"]),
        (["x"], "jsonl", [["a"], {"a": 1}]),
        ([1], "csv", [[1], [1.5]]),
        ({}, "csv", ["{}", '{"a": 1']),
    ],
)
def test_a_field_takes_nothing_that_would_change(refusal, docs, first, extension, values):
    docs.upsert([9], [[0, 0]], fields={"y": [first]})
    assert re.search(
        f"'y'.* row 1.*{LEAVE_OUT}$", refusal(f"upsert docs {saved(extension, values)}")
    )
    assert docs.count() == 1


def test_a_search_under_a_filter_of_times(run, filled):
    later = '{"$or": [{"day": {"$gte": "2026-02-09T09:30+01:00"}}, {"$id": "c"}]}'
    assert run(f"search docs q.npy --where '{later}' --fields new,count") == (
        "query,rank,id,distance,new,count\n0,1,007,5.0,false,\n0,2,c,10.0,true,-3\n"
    )
    where = '{"day": {"$in": ["2026-01-05"]}, "zip": {"$ne": "2026-01-05"}}'
    assert run(f"get docs --where '{where}' --fields ''") == "id\na\n"
    assert run("""search docs q.npy --where '{"zip": "0"}'""") == "query,rank,id,distance\n"


def test_radius_and_self_searches(run, filled):
    assert run("search docs -r 5 -k 1").splitlines() == [
        "query,query_id,rank,id,distance",
        *("0,a,1,007,5.0", "1,007,1,a,5.0", "2,c,1,007,5.0"),
    ]
    run("search docs docs.parquet --id text -k 2 -o hits.npz")
    with np.load("hits.npz") as hits:
        assert hits["ids"].tolist() == [["a", "007"], ["007", "a"], ["c", "007"]]
        assert hits["query_ids"].tolist() == FRAME.text.tolist()


def test_text_stays_text_in_a_spreadsheet_and_on_a_terminal(run, docs, monkeypatch):
    texts = ["=1+1", "+1", "-1", "@x", "\t=1", "a\r=1", "\x1b[2J", "two\nlines 👩‍💻"]
    docs.upsert(texts, np.zeros((8, 2)), fields={"=f": texts, "id": [-1] * 8})
    expected = ["'=1+1", "'+1", "'-1", "'@x", "'\t=1", "a_x000D_=1", "_x001B_[2J", texts[-1]]
    assert cells(run(f"get docs -- {shlex.join(texts)}")) == [
        ["id", "'=f", "field.id"],
        *([text, text, "-1"] for text in expected),
    ]
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    shown = run("get docs --vectors")
    assert (shown.count("\n"), "\x1b[2J" in shown, "[0.0, 0.0]" in shown) == (9, False, True)


def test_numbered_rows_pages_and_deletes(run, refusal, docs):
    np.save("x.npy", np.arange(10).reshape(5, 2))
    assert "name the ids with --id, or number the rows" in refusal("upsert docs x.npy")
    run("upsert docs x.npy --first-id 8")
    assert run("get docs --after 8 --limit 2 --vectors") == (
        'id,vector\n9,"[2.0, 3.0]"\n10,"[4.0, 5.0]"\n'
    )
    assert refusal("delete docs 8 x") == "the ids of 'docs' are integers, got 'x'"
    assert run("delete docs 8 99") == "1\n"
    assert run("""delete docs --where '{"$id": {"$gt": 10}}'""") == "2\n"
    assert docs.get().ids.tolist() == [9, 10]


def test_a_stored_matrix_becomes_rows(run, served, docs):
    served.put("x", [[1, 2], [3, 4]])
    run("upsert docs @x --first-id 0")
    assert docs.get([1], vectors=True).vectors.tolist() == [[3, 4]]


def test_words_are_ids(run, docs):
    Path("w.vec").write_text("2 2\n1 0 0\n2 3 4\n")
    run("upsert docs w.vec")
    assert docs.get().ids.tolist() == ["1", "2"]


def test_a_batch_that_fails_says_what_is_stored(refusal, docs):
    FRAME.assign(id=["a", "b", "c" * 999]).to_parquet("x.parquet")
    assert "the first 2 rows are stored" in refusal("upsert docs x.parquet")
    assert docs.get(fields=["day"]).fields["day"][0] == datetime(2026, 1, 5)
    assert docs.count() == 2


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (FRAME.assign(id=["a", "b", None]), "", "x.parquet: row 2 has no id"),
        (FRAME[:0], "", "x.parquet: it holds no rows"),
        (FRAME, "--id new", "x.parquet: the ids must be integers or strings, got bool"),
        (FRAME, "--fields zip,zap", "x.parquet: it has no field 'zap'"),
        (FRAME.assign(embedding=[[1.0]] * 3), "", "shape (3, 1), but 'docs' has dim 2"),
        (FRAME.assign(m=[None, None, {"a": np.inf}]), "", "{'a': inf} in row 2 (id 'c')"),
        (FRAME, f"--first-id {2**63 - 2}", "its ids do not fit 64 bits"),
        (FRAME, "--id id --first-id 0", "Pass --id or --first-id, not both."),
    ],
)
def test_a_bad_file_stores_nothing(refusal, docs, frame, options, message):
    frame.to_parquet("x.parquet")
    assert message in refusal(f"upsert docs x.parquet {options}")
    assert docs.count() == 0


def test_ids_of_two_types_are_refused_with_the_option_that_loads_them(refusal, run, docs):
    Path("x.jsonl").write_text('{"id": "a", "v": [0, 0]}\n{"id": 2, "v": [0, 1]}\n')
    assert refusal("upsert docs x.jsonl").endswith("row 1; pass --field-type id=string")
    run("upsert docs x.jsonl --field-type id=string")
    assert docs.get().ids.tolist() == ["2", "a"]


def test_a_bad_filter_deletes_nothing(refusal, filled, docs):
    assert "Pass IDS or --where" in refusal("delete docs")
    for where, message in {
        "new = true": "it must be JSON",
        "null": "it must be a JSON object",
        '{"count": {"$gt": 5}, "count": {"$lt": 9}}': "it has 'count' twice",
        '{"day": "1/2/2026"}': "'day' must be a time or ISO 8601 text",
        '{"colour": "red"}': "colour",
        '{"$not": ' * 600 + "{}" + "}" * 600: "deep",
    }.items():
        assert message in refusal(f"delete docs --where '{where}'")
    assert docs.count() == 3


@pytest.mark.slow
def test_a_data_folder_keeps_a_collection_between_commands(cli):
    Path("t.csv").write_text("id,x,y\n5,3,4\n")
    assert "--data-dir" in cli.error("collection create docs --dim 2")
    cli.ok("collection create docs --dim 2 --data-dir data")
    cli.ok("collection upsert docs t.csv --data-dir data")
    assert cli.ok("collection get docs --vectors --data-dir data") == 'id,vector\n5,"[3.0, 4.0]"\n'
