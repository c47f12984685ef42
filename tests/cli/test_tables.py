"""Text tables as people save them: the right values, or a message with the place and the fix."""

import re
from pathlib import Path

import numpy as np
import pytest

from tensorwire.cli.formats import spool
from tensorwire.cli.formats.source import SAMPLE_LINES
from tensorwire.cli.inputs import Inputs
from tensorwire.cli.problem import CommandError

pytestmark = pytest.mark.filterwarnings("ignore:.*read as a title")

POINTS = [[500012.25, -4200031.123456], [3.0, 0.5]]
CLEAN = "500012.25,-4200031.123456\n3,0.5\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SPACED = CLEAN.replace(",", " ")


def read(text, **options):
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Inputs(**options).contents("t.csv").vectors


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.strip(),
        "east,north\n" + CLEAN,
        "x1,x2\n" + CLEAN,
        "\ufeff" + CLEAN,
        "\ufeffÖst,Nord\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("-", "−"),
        CLEAN.replace("0.5", "+5E-1"),
        GERMAN,
        "sep=;\neast, in m;north, in m\n" + GERMAN,
        GERMAN.replace(";", "\t"),
        GERMAN.replace(";", " "),
        SPACED,
        "  500012.25   -4200031.123456\n      3 \t 0.5  \n",
        '"east","north"\n"500012.25","-4200031.123456"\n"3","0.5"\n',
        '"500012,25","-4200031,123456"\n3,"0,5"\n',
        '"east\n(m)","north\n(m)"\n' + CLEAN,
        "\n500012.25,-4200031.123456\n\n   \n,\n3,0.5\n,\n\n",
        '# made 2026-01-05; 5" grid\n500012.25,-4200031.123456 # first\n#7,8\n  #gap\n3,0.5\n',
        '# of Ann, "the elder" of two\n' + CLEAN,
        "# east north\n" + SPACED,
        "Survey\n" + CLEAN,
        "Survey of 2026, north field\n\neast,north\n" + CLEAN,
        "Survey,2026\n2026-01-05,\neast,north\n" + CLEAN,
        "Survey 2026\neast north\n" + SPACED,
        "Survey of the north field\neast (m) north (m)\n" + SPACED,
    ],
)
def test_every_spelling_gives_the_same_float64_values(text):
    values = read(text)
    assert values.dtype == np.float64
    assert values.tolist() == POINTS


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1.234\n2.345\n", {}, [[1.234], [2.345]]),
        ("height\n1.5\n-2\n", {}, [[1.5], [-2]]),
        ('"1,5"\n2\n', {}, [[1.5], [2]]),
        ("1,2,3", {}, [[1, 2, 3]]),
        ("0,1,2\n3,4,5\n", {}, [[0, 1, 2], [3, 4, 5]]),
        ("NaN,inf\n-Infinity,1\n", {}, [[np.nan, np.inf], [-np.inf, 1]]),
        ("1,234;2,345\n", {}, [[1.234, 2.345]]),
        ("1,234\t2\n0,5\t3\n", {}, [[1.234, 2], [0.5, 3]]),
        ("1,234\t2\n", {"decimal": "comma"}, [[1.234, 2]]),
        ("1.234;2\n", {"decimal": "point"}, [[1.234, 2]]),
        ("h\n1,5\n2,5\n", {"delimiter": "semicolon"}, [[1.5], [2.5]]),
        ("h\n1,5\n2,5\n", {"delimiter": "comma"}, [[1, 5], [2, 5]]),
        ("0,1\n0.5,2\n", {"header": True}, [[0.5, 2]]),
        ("0,1\n0.5,2\n", {"header": False}, [[0, 1], [0.5, 2]]),
        ("2 points\n1 2\n", {"skip_lines": 1}, [[1, 2]]),
        ("Öst\tb\n1\t2\n".encode("utf-16"), {"encoding": "utf-16"}, [[1, 2]]),
        (",a,b\n0,1.5,2\n", {"columns": "2-"}, [[1.5, 2]]),
        ('town,X,y\n"Elm, upper",1,2\nOak,3,4\n', {"columns": "y, x"}, [[2, 1], [4, 3]]),
        ("Elm,1,2,\nOak,3,4,windy\n", {"columns": "2-3"}, [[1, 2], [3, 4]]),
        ("town,x,y\n,m,m\nElm,1,2\n", {"columns": "2-3", "skip_lines": 2}, [[1, 2]]),
        ("place,at,\ntown,x,y\nElm,1,2\n", {"columns": "x,y"}, [[1, 2]]),
        ("t,x\n# Heading,1\nb,2\n#,3\n", {"columns": "x"}, [[1], [2], [3]]),
        ("# made today\nt,x\n# A,1\n## B,2\n", {"columns": "x"}, [[1], [2]]),
        ("#1,5\n3,6\n", {"columns": "2", "comments": False}, [[5], [6]]),
        ("#1,5\n3,6\n", {"columns": "2", "comments": True}, [[6]]),
        ("t,x\n1,5\n# checked\n2,6\n", {"columns": "x"}, [[5], [6]]),
        ('t, x\n  "a, b" , 1\n', {"columns": "x"}, [[1]]),
        ('t,v\na, "[1, 2]"\n', {}, [[1, 2]]),
        ('t v\na  "[1, 2]"\n', {}, [[1, 2]]),
        ("id,x\n7,1\n", {"columns": "id,x"}, [[7, 1]]),
        ("index\n7\n", {}, [[7]]),
        ("v\n[-5]\n[2]\n", {}, [[-5], [2]]),
        ("v\n[np.float32(5)]\n[2]\n", {}, [[5], [2]]),
        ('"x" "y"\n"1" 0.5 2\n"3" 1 2\n', {"columns": "y,x"}, [[2, 0.5], [2, 1]]),
        ("# id x\n1 0.5\n# checked\n2 3\n", {"columns": "x"}, [[0.5], [3]]),
        ("w,x,y\nthe,1,2\nof,3,4\nsum,0,9\n", {"columns": "x,y"}, [[1, 2], [3, 4], [0, 9]]),
        ('n,x\n"two\n# lines",1\nb,2\n', {"columns": "x"}, [[1], [2]]),
        ("c,x\nred,1\n#ff0000,2\nShop #3,3\n", {"columns": "x"}, [[1], [2], [3]]),
        ("n,x\nFlat # 3,1\nOak,3 # was 5,6\n", {"columns": "x", "comments": True}, [[1], [3]]),
        ("#,x\n1,5\n2,6\n", {"columns": "x"}, [[5], [6]]),
        ("x,y,tags\n1,2,a;b\n3,4,c|d;e\n", {"columns": "x,y"}, [[1, 2], [3, 4]]),
        ("1,5\n2,25\n", {"decimal": "comma"}, [[1.5], [2.25]]),
        ("1,5 2\n2,5e1 3\n", {"decimal": "comma"}, [[1.5, 2], [25, 3]]),
        ('"1,5",2\n3,4\n', {"decimal": "comma"}, [[1.5, 2], [3, 4]]),
        ("Survey\n0,1\n0.5,2\n", {"header": True, "skip_lines": 1}, [[0.5, 2]]),
        (",0,1\n0,5,6\n", {"header": True, "columns": "0,3"}, [[5, 6]]),
        ("9007199254740992,1.2345678901234567e30\n", {}, [[2**53, 1.2345678901234567e30]]),
    ],
)
def test_small_cases_and_options(text, options, expected):
    np.testing.assert_array_equal(read(text, **options), np.array(expected, float), strict=True)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("town,x\nElm,1\n", {}, "line 2, column 'town': 'Elm' is not a number; * --columns"),
        ("x,y\n\n# note\n1,2\n3,\n", {}, "line 5, column 'y': a number is missing"),
        ("1,,3\n4,5,6\n", {}, "line 1, column '2': a number is missing"),
        ("1\t\t3\n4\t5\t\n", {}, "line 1, column '2': a number is missing"),
        ("1,2,\n4,5,6\n", {}, "line 1, column '3': a number is missing"),
        ('x\n1\n""\n2\n', {}, "line 3 has no vector; pass --skip-missing"),
        ("1,2,3\n4,5\n", {}, "line 2 has 2 cells, but line 1 has 3"),
        ("1,2\n3,4,5\n6,7,8\n", {}, "line 2 has 3 cells, but line 1 has 2"),
        ("x,y\n1,5,2,5\n", {}, "line 2 has 4 cells, but line 1 has 2"),
        ("Elm,1\nOak,2,3\nAsh,4,5\n", {"columns": "2"}, "line 2 has 3 cells"),
        # A faulty row is never taken for a header, a title or a comment.
        ("about 3,4\n5,6\n", {}, "line 1, column '1': 'about 3' is not a number"),
        ("x,y\nn/a,n/a\n5,6\n", {}, "line 2, column 'x': 'n/a' is not a number"),
        ("x,y\nnone yet,unknown\n1,2\n", {}, "line 2, column 'x': 'none yet' is not a number"),
        ("x,y\n(null),(N/A)\n1,2\n", {}, "line 2, column 'x': '(null)' is not a number"),
        ("x,y\n-,-\n1,2\n", {}, "line 2, column 'x': '-' is not a number"),
        ("t,x\nm,\nElm,2\n", {"columns": "x"}, "line 2 has no vector"),
        ("t,x\nElm,m\nOak,2\n", {"columns": "x"}, "line 2, column 'x': 'm' is not a number"),
        ("1,2\nx,y\n5,6\n7,8\n", {}, "line 2, column '1': 'x' is not a number"),
        ("1,2\nx,y,z\n5,6,7\n5,6,7\n", {}, "line 2 has 3 cells"),
        ("1,2\n#N/A,4\n", {}, "line 2, column '1': '#N/A' is not a number"),
        ("1\n#N/A\n#DIV/0!\n", {}, "line 2, column '1': '#N/A' is not a number"),
        ("#DIV/0!\n1\n", {}, "line 1, column '1': '#DIV/0!' is not a number"),
        ('"1,234.5","2,345.5"\n1,2\n', {}, "line 1, column '1': * none for thousands"),
        ("t,x,y\nElm,,\nOak,3,4\n", {"columns": "x,y"}, "line 2 has no vector"),
        ("Elm,,\nOak,1,2\n", {"columns": "2-3"}, "line 1 has no vector"),
        ("t,x,y\nElm,?,-\nOak,3,4\n", {"columns": "x,y"}, "line 2, column 'x': '?' is not"),
        ('t,u,x\na,b,1\n# H,"c" d,2\n', {"columns": "x"}, "line 3 has 1 cell"),
        ("t,x\nElm,1\n# checked\n", {"columns": "x"}, "line 3 has 1 cell, * pass --comments"),
        ("nan,9007199254740993\n", {}, "line 1, column '2': float64 would round 9007199254740993"),
        ("1_0,2\n", {}, "line 1, column '1': '1_0' is not a number"),
        ("1,2\n3\x00,4\n", {}, r"line 2, column '1': '3\x00' is not a number"),
        ('1,2\n"3,4\n5,6\n', {}, "line 2 has a quote that does not end its cell"),
        ('x,t\n1,"5 in\n2,b\n3,"c"\n', {"columns": "x"}, "line 2 has a quote that does not end"),
        ('t,x\n"a\n\nb",1\nc,?\n', {"columns": "x"}, "line 5, column 'x'"),
        # What could be read in two ways.
        ("1,234\t2\n", {}, "line 1, column '1': '1,234' may have * pass --decimal comma"),
        ("1.234;2\n", {}, "line 1, column '1': '1.234' may have * pass --decimal point"),
        ("1,5;2\n3;1.000\n", {}, "line 2, column '2': '1.000' does not fit --decimal comma"),
        ("1.5;2\n", {"decimal": "comma"}, "line 1, column '1': '1.5' does not fit"),
        ("height\n1,5\n2,25\n", {}, "line 2: '1,5' may be two columns or one number"),
        ("0,1,2\n0.5,1.5,2.5\n", {}, "line 1 (0, 1, ...) may be a header or a row"),
        ("h\n1,234.5\n3,456.5\n", {}, "line 2: '1,234.5' may be two columns or one number"),
        ("h\n1.234,5\n3,5E-3\n", {}, "line 2: '1.234,5' may be two columns or one number"),
        (",0,1\n0,5,6\n", {"columns": "2-3"}, "line 1 (0, 1, ...) may be a header or a row"),
        ("Survey\n0,1\n0.5,2\n", {}, "line 2 (0, 1, ...) * pass --skip-lines 1, and --header"),
        ("Survey\n0,1\n0.5,2\n", {"header": True}, "line 2 has 2 cells* pass --skip-lines"),
        (",0,1\n0,5,6\n", {"header": True, "columns": "0,1"}, "--columns 1 may be a name* 3-3"),
        ("town,2019,2021\nElm,5,6\n", {"columns": "2-3"}, "line 1 (2019, 2021, ...) may be"),
        (",a,b\n0,1.5,2\n", {}, "column 1 ('') may be ids * --columns* --id index"),
        ("ID,x\n1,1.5\n", {}, "column 1 ('ID') may be ids * --columns* --id ID"),
        ('"x" "y"\n"1" 0.5 2\n"3" 1 2\n', {}, "column 1 ('') may be ids * --id index"),
        ("# id x y\n1 0.5 2\n2 1 2\n", {}, "column 1 ('id') may be ids"),
        ("#x,index\n0.5,1\n", {}, "column 2 ('index') may be ids"),
        ("x,index\n1.5,0\n", {}, "column 2 ('index') may be ids"),
        ("#1,5,6\n3,1,2\n", {"columns": "2-3"}, "line 1 may be a row; pass --comments or --no-"),
        ("t,x\n1,5\n# Heading,6\n", {"columns": "x"}, "line 3 may be a row"),
        ("t,x\nElm,1\nOak,2.51\nTotal,3.5\n", {"columns": "x"}, "line 4 holds totals"),
        ("x,y\n1,2\n", {"columns": "z"}, "it has no column 'z', only 'x', 'y'"),
        ("1,2\n", {"columns": "z"}, "it has no column 'z', only '1', '2'"),
        ("x,x\n1,2\n", {"columns": "x"}, "2 columns are named 'x'"),
        ("1,2\n", {"columns": "0"}, "it has no column '0'"),
        ("1,2\n", {"columns": "2-3"}, "it has no column '2-3'"),
        ("", {}, "it holds no row of numbers"),
        ("x,y\n", {}, "it holds no row of numbers"),
        ("Öst\n1\n".encode("cp1252"), {}, "it is not UTF-8 text; * --encoding"),
        ("x\n1\n".encode("utf-16"), {}, "it is not UTF-8 text; pass --encoding utf-16"),
        ('{"id": 1, "v": [1, 2]}\n', {}, "it is JSON; pass --format jsonl"),
        ('[\n {\n  "v": [1, 2]\n }\n]\n', {}, "it is JSON; save it with an object on each line"),
        (np.float32([0.1, 2, -3]).tobytes(), {}, "it is binary"),
    ],
)
def test_refusals_name_the_file_the_place_and_the_fix(text, options, message):
    pattern = ".*".join(map(re.escape, f"t.csv: {message}".split("*")))
    with pytest.raises(CommandError, match=f"^{pattern}"):
        read(text, **options)


def test_rows_past_the_sample_keep_every_digit_and_their_line_numbers(rng, monkeypatch):
    monkeypatch.setattr(spool, "BLOCK_VALUES", 999)
    values = rng.standard_normal((3 * SAMPLE_LINES, 3)) * 10.0 ** rng.integers(-30, 30, 3)
    text = "a;b;c\n" + "".join(";".join(map(repr, row)) + "\n" for row in values.tolist())
    np.testing.assert_array_equal(read(text.replace(".", ",")), values)
    with pytest.raises(CommandError, match=f"line {len(values) + 2}, column 'b'"):
        read(text + "1;;3\n")


@pytest.mark.parametrize(
    ("text", "options", "note"),
    [
        ("Survey\nx,y\n1,2\n", {}, "line 1 was read as a title"),
        ("x,y\nm,km/h\n1,2\n", {}, "line 2 was read as units"),
        ("x,y\n(yards),-\n1,2\n", {}, "line 2 was read as units"),
        ("town,x,y\n,-,-\nElm,1,2\n", {"columns": "x,y"}, "line 2 was read as units"),
        ("# x,y\n0.5,7\n1,2\n", {"header": True}, "--header left out a line of numbers"),
    ],
)
def test_a_line_that_may_be_a_row_is_noted(text, options, note):
    with pytest.warns(UserWarning, match=f"t.csv: {note}") as notes:
        assert read(text, **options).tolist() == [[1, 2]]
    assert len(notes) == 1


def test_two_tables_with_their_columns_in_different_orders_need_names():
    Path("a.csv").write_text("x,y\n1,2\n")
    Path("b.csv").write_text("Y,X\n2,1\n")
    inputs = Inputs()
    inputs.contents("a.csv")
    with pytest.raises(
        CommandError, match=r"b\.csv: it has the columns of a\.csv in another order"
    ):
        inputs.contents("b.csv")
    named = Inputs(columns="x,y")
    assert (
        named.contents("a.csv").vectors.tolist()
        == named.contents("b.csv").vectors.tolist()
        == [[1, 2]]
    )


def test_the_decimal_mark_holds_from_one_batch_to_the_next(monkeypatch):
    monkeypatch.setattr(spool, "BLOCK_VALUES", 1)
    assert read("1;2\n0,5;3\n1,250;4\n").tolist() == [[1, 2], [0.5, 3], [1.25, 4]]
    with pytest.raises(CommandError, match=r"line 3, column '1': '1\.250' does not fit"):
        read("1;2\n0,5;3\n1.250;4\n")


@pytest.mark.parametrize(
    "text", ["1 2 3 255 0 0\n4 5 6 0 9 0\n", "r,Z,Y,X\n255,3,2,1\n0,6,5,4\n", "1 2 3\n4 5 6\n"]
)
def test_an_xyz_file_gives_x_y_and_z(text):
    Path("c.xyz").write_text(text)
    assert Inputs().contents("c.xyz").vectors.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert Inputs(columns="1-").contents("c.xyz").vectors.size == len(re.findall(r"\d+", text))


def test_without_a_header_the_ids_go_by_their_number():
    Path("t.csv").write_text("town,x\n-,m\nElm,1\n")
    contents = Inputs(skip_lines=2).contents("t.csv", id="1")
    assert (contents.ids.to_pylist(), contents.vectors.tolist()) == (["Elm"], [[1]])
