"""What a file's ids and fields become in a collection."""

import csv
import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from tensorwire.cli.formats import spool


@pytest.fixture(autouse=True)
def a_batch_for_each_row(monkeypatch):
    """A column's type must not depend on where a batch ends."""
    monkeypatch.setattr(spool, "BLOCK_VALUES", 1)


def table(cells, name="x.csv", delimiter=","):
    """Writes ``cells`` as the column y, and gives the command that upserts them."""
    rows = [{"id": row, "v": [0, 0], "y": cell} for row, cell in enumerate(cells)]
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        if name.endswith("jsonl"):
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            lines = [rows[0], *(row.values() for row in rows)]
            csv.writer(file, delimiter=delimiter).writerows(lines)
    return f"upsert docs {name}"


def stored(docs, name="y"):
    return docs.info().fields[name], docs.get().fields[name].tolist()


@pytest.mark.parametrize(
    ("cells", "options", "kind", "values"),
    [
        (["7", "007"], "", "string", ["7", "007"]),
        (["1.5", "01.5"], "", "string", ["1.5", "01.5"]),
        (["1", str(2**64)], "", "string", ["1", str(2**64)]),
        (["NA", "None"], "", "string", ["NA", "None"]),
        (["1.2.3", "10.0.0.1"], "", "string", ["1.2.3", "10.0.0.1"]),
        (["1", "", ".2", "-1e5", "1"], "", "float", [1, None, 0.2, -1e5, 1]),
        (["0.0", "-0.0"], "", "float", [0, 0]),
        (["TRUE", "false"], "", "bool", [True, False]),
        (["1,5", ",2"], "--decimal comma", "float", [1.5, 0.2]),
        (["1.1", "1.10"], "--field-type y=string", "string", ["1.1", "1.10"]),
        (["1.1", "1.10", "NA"], "--field-type y=float", "float", [1.1, 1.1, None]),
        (["1.0", "\\N"], "--field-type y=int", "int", [1, None]),
        (["t", "f"], "--field-type y=bool", "bool", [True, False]),
        (["3/5/2024"], "--field-type y=string", "string", ["3/5/2024"]),
        (
            ["{a,b}", "{}", r'{"a, b","say \"x\"","NULL",c d,""}'],
            "--field-type y=string_list",
            "string_list",
            [["a", "b"], [], ["a, b", 'say "x"', "NULL", "c d", ""]],
        ),
    ],
)
def test_the_type_of_a_new_field(run, docs, cells, options, kind, values):
    run(f"{table(cells)} {options}")
    assert stored(docs) == (kind, values)


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["1.1", "2", "1.10"], "row 2: '1.10' would be the same number as '1.1'"),
        (["100000", "1e5"], "row 1: '1e5' would be the same number as '100000'"),
        (["0.5", str(2**53 + 1)], f"row 1: '{2**53 + 1}' is not of the type float"),
        (["2", "1,5"], "row 1: '1,5' does not fit --decimal point"),
        (["1,250.5"], "row 0: '1,250.5' does not fit --decimal point"),
        (["3", "NA"], "row 1: 'NA' is not of the type int"),
        (["$3.50", "$4"], "row 0: '$3.50' is not of the type float"),
        (["12 kg"], "row 0: '12 kg' is not of the type float"),
        (["1/1/2024", "3/5/2024"], "row 1: '3/5/2024' may have the day or the month first; pass"),
        (["13/5/2024", "5/13/2024"], "row 1: '5/13/2024' is not of the type timestamp; pass its"),
        (["3-5-24"], "row 0: '3-5-24' is not of the type timestamp; pass its --date-format"),
        (["31/5/24"], "row 0: '31/5/24' is not of the type timestamp; pass its --date-format"),
        (["Tue Mar  5 10:00:00 2024"], "row 0: 'Tue Mar  5 10:00:00 2024' is not of the type time"),
        (["3/25/2024 2 PM"], "row 0: '3/25/2024 2 PM' is not of the type timestamp; pass its"),
        (["20240305T101500Z"], "row 0: '20240305T101500Z' is not of the type timestamp; pass its"),
        (["3/25/2024 9:00 EST"], "row 0: '3/25/2024 9:00 EST' is not of the type timestamp; pass"),
        (
            ["2024-03-05 10:00:00.1234567"],
            "row 0: '2024-03-05 10:00:00.1234567' is not of the type timestamp, which has no nano",
        ),
        (["2024-03-05", "2024-03-06", "soon"], "row 2: 'soon' is not of the type timestamp"),
    ],
)
def test_a_column_that_would_change_or_pass_for_text_is_refused(run, refusal, docs, cells, problem):
    message = refusal(table(cells))
    row, problem = problem.split(": ", 1)
    assert message.startswith(f"x.csv: column 'y', {row} (id {row[4:]}): {problem}")
    assert ("--field-type y=string" in message, docs.count()) == (True, 0)
    run(f"{table(cells)} --field-type y=string")
    assert stored(docs) == ("string", cells)


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl"])
@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["3/5/2024", "3/25/2024 2:30 PM"], ""),
        (["05/03/2024", "25/03/2024 14:30"], ""),
        (["5.3.2024", "25.3.2024 14:30:00"], ""),
        (["2024/03/05", "2024-03-25T15:30+01:00"], ""),
        (["5 Mar 2024", "25-MAR-2024 14:30"], ""),
        (["March 5, 2024", "March 25, 2024, 2:30 pm"], ""),
        (["Tue, 05 Mar 2024", "Mon, 25 Mar 2024 14:30:00 GMT"], ""),
        (["March 5th, 2024", "March 25th, 2024 14:30"], ""),
        (["2024-03-05", "2024-03-25T14:30:00 UTC"], ""),
        (["05Mar2024", "25/Mar/2024:15:30:00 +0100"], ""),
        (["2024-Mar-05", "2024-Mar-25  14:30"], ""),
        (["2024年3月5日", "2024年3月25日 14:30"], ""),
        (["5/3/24 0h00", "25/3/24 14h30"], "--date-format '%d/%m/%y %Hh%M'"),
    ],
)
def test_dates_become_times(run, docs, name, cells, options):
    run(f"{table([*cells, None], name)} {options}")
    assert stored(docs) == (
        "timestamp",
        [datetime(2024, 3, 5), datetime(2024, 3, 25, 14, 30), None],
    )


def test_a_delete_of_old_rows_follows_the_date_format(run, refusal, docs):
    upsert = table(["3/5/2024", "12/1/2023", "1/6/2025"])
    assert "--date-format" in refusal(upsert)
    run(f"{upsert} --date-format %m/%d/%Y")
    assert "--date-format" in refusal(upsert), "the field's type does not settle the order"
    run("""delete docs --where '{"y": {"$lt": "2024-04-01"}}'""")
    assert docs.get().ids.tolist() == [2]


@pytest.mark.parametrize("cells", [["1,5", "2"], ["1.5", "2"]])
def test_between_semicolons_a_field_may_have_either_decimal_mark(run, docs, cells):
    run(table(cells, delimiter=";"))
    assert stored(docs) == ("float", [1.5, 2])


def test_fields_have_the_decimal_mark_of_the_coordinates(refusal, docs):
    Path("x.csv").write_text("id;a;b;y\n1;0,5;2;1.250\n")
    assert "'1.250' does not fit --decimal comma" in refusal("upsert docs x.csv --columns a,b")


def test_a_list_field_takes_no_null_item(refusal, docs):
    message = refusal(f"{table(['{a,NULL}'])} --field-type y=string_list")
    assert "'{a,NULL}' is not of the type string_list" in message


def test_field_type_settles_the_columns_of_any_format(run, refusal, docs):
    columns = {"id": [7], "v": [[0, 0]], "price": [Decimal("1.50")], "day": ["2024-03-05"], "n": 5}
    pd.DataFrame(columns).to_parquet("x.parquet")
    kinds = {"id": "string", "price": "float", "day": "timestamp", "n": "string"}
    run("upsert docs x.parquet " + " ".join(f"--field-type {n}={t}" for n, t in kinds.items()))
    assert docs.get().ids.tolist() == ["7"]
    assert [stored(docs, name)[1] for name in kinds if name != "id"] == [
        *([1.5], [datetime(2024, 3, 5)], ["5"])
    ]
    run(f"{table([1, 'a', {'b': True}], 'x.jsonl')} --field-type y=string --field-type id=string")
    assert stored(docs)[1] == ["1", "a", '{"b": true}', None]
    assert "it has no field 'z'" in refusal("upsert docs x.jsonl --field-type z=int --fields ''")
    assert "it must be NAME=TYPE" in refusal("upsert docs x.jsonl --field-type y=text")


def test_a_stated_type_leaves_a_float32_its_shortest_decimal(run, docs):
    pd.DataFrame({"id": [7], "v": [[0, 0]], "y": 4.7}).astype({"y": "f4"}).to_parquet("x.parquet")
    run("upsert docs x.parquet --field-type y=float")
    assert stored(docs) == ("float", [4.7])


def test_a_spreadsheets_numbers_for_days_are_asked_about(run, refusal, docs):
    Path("x.csv").write_text('id,v,due_date,y\n1,"[0, 0]",46037,46037\n')
    assert "save them as dates, or pass --field-type due_date=int" in refusal("upsert docs x.csv")
    run("upsert docs x.csv --field-type due_date=int")
    assert stored(docs, "due_date") == stored(docs) == ("int", [46037])


@pytest.mark.parametrize("name", ["x.parquet", "x.feather"])
def test_files_that_were_joined_are_refused(refusal, docs, name):
    getattr(pd.DataFrame({"id": [7], "v": [[0, 0]]}), f"to_{name[2:]}")(name)
    Path(name).write_bytes(Path(name).read_bytes() * 2)
    assert "it is several files joined into one" in refusal(f"upsert docs {name}")


def test_categories_as_polars_writes_them_are_text(run, docs):
    categories = pa.DictionaryArray.from_arrays([0, None], pa.array(["a"], pa.string_view()))
    table = pa.table({"id": [1, 2], "v": [[0, 0], [0, 0]], "y": categories})
    with pa.ipc.new_file("x.arrow", table.schema) as file:
        file.write_table(table)
    run("upsert docs x.arrow")
    assert stored(docs) == ("string", ["a", None])


def test_text_is_what_its_writer_meant(run, docs):
    rows = ["# Heading,a", '"",b', ",c", "'=x,'-d", "'tis,e", '" a\r\n\r\nb ",f', "''=x,g"]
    Path("x.csv").write_bytes("".join(["y,id,x1,x2\n", *(f"{row},0,0\n" for row in rows)]).encode())
    run("upsert docs x.csv --columns x1,x2")
    assert docs.get().ids.tolist() == ["-d", *"abcefg"]
    assert stored(docs)[1] == ["=x", "# Heading", "", None, "'tis", " a\r\n\r\nb ", "'=x"]


def test_quoted_empty_cells_among_numbers_are_null(run, docs):
    Path("x.csv").write_text('"id","v","y"\n"1","[0, 0]",""\n"2","[0, 0]","5"\n')
    run("upsert docs x.csv")
    assert stored(docs) == ("int", [None, 5])


@pytest.mark.parametrize("name", ["x.csv", "x.parquet"])
def test_repeated_ids_and_null_vectors_need_their_options(cli, refusal, docs, name):
    vectors = [[1, 1], None, [2, 2], [3, 3], None]
    frame = pd.DataFrame({"id": [*"abcaa"], "v": vectors, "y": range(5)})
    getattr(frame, f"to_{name[2:]}")(name)
    assert "(id 'b') has no vector; pass --skip-missing" in refusal(f"upsert docs {name}")
    status, _, error = cli.call(f"collection upsert docs {name} --skip-missing")
    assert (status, docs.count()) == (1, 0)
    assert "rows 0 and 3 both have the id 'a'; pass --keep-last" in error
    assert cli.call(f"collection upsert docs {name} --skip-missing --keep-last")[0] == 0
    rows = docs.get(vectors=True)
    assert (rows.ids.tolist(), rows.vectors.tolist()) == (["a", "c"], [[3, 3], [2, 2]])
    assert stored(docs) == ("int", [3, 2])


def test_a_numeric_id_is_no_coordinate_of_numbered_rows(refusal, docs):
    Path("x.csv").write_text("id,x\n5,1\n")
    assert "'id') may be ids or a coordinate" in refusal("upsert docs x.csv --first-id 0")


def test_nan_in_a_later_batch_is_refused_by_id_before_any_is_sent(refusal, docs):
    Path("x.csv").write_text("id,x,y\na,0,0\nb,0,nan\n")
    assert refusal("upsert docs x.csv") == "x.csv: the vector of id 'b' has NaN or infinity"
    assert docs.count() == 0


def test_a_header_in_capitals_fills_the_fields_that_exist(run, docs):
    run(table(["old"]))
    Path("x.csv").write_text('ID,V,Y\n0,"[0, 0]",new\n')
    run("upsert docs x.csv")
    assert (docs.info().fields, stored(docs)[1]) == ({"y": "string"}, ["new"])
