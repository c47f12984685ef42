"""Word vectors, in which no word is special."""

from pathlib import Path

import pytest

from tensorwire.cli.inputs import Inputs

WORDS = ["a b", "the", '"', "#", "3", "nan", ". . .", "\xa0", "\x85", '"', "-", "é", " ", " x"]
LINES = "".join(f"{word} {number} -1e-05 \n" for number, word in enumerate(WORDS))


@pytest.mark.parametrize(
    "text",
    [LINES, f"{len(WORDS)} 2\n{LINES}\n", "\ufeff" + LINES.replace(" \n", "\r\n")],
    ids=["GloVe", "fastText", "Windows"],
)
@pytest.mark.parametrize(("name", "options"), [("w.vec", {}), ("w.txt", {"format": "words"})])
def test_each_word_is_a_row(text, name, options):
    Path(name).write_bytes(text.encode())
    contents = Inputs(**options).contents(name)
    assert contents.ids.to_pylist() == WORDS
    assert contents.vectors.tolist() == [[number, -1e-5] for number in range(len(WORDS))]


def test_the_words_are_the_ids_of_a_search(cli, served):
    Path("w.txt").write_text("2 2\nroute 66 0 0\n# 3 4\n")
    Path("q.csv").write_text("3,3\n")
    assert cli.ok("knn q.csv w.txt --format words -k 2").startswith(
        "query,rank,index,id,distance\n0,1,1,#,1.0\n0,2,0,route 66,4.2"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3 2\na 1 2\nb 3 4\n", "line 1 states 3 words, but it holds 2; pass --skip-lines 1"),
        ("1 999999999\na 1 2\n", "line 2 is too short for a word and 999999999 numbers"),
        ("a 1 2\nb 3\n", "line 2 is too short for a word and 2 numbers"),
        ("a 1 2\nb 3 4 5\n", "line 2 has more than 2 numbers"),
        ("1 2\nb 0.5 4 5\n", "line 2 has more than 2 numbers"),
        ("a 1 2\nb 0,5 4\n", "line 2 (id 'b'): '0,5' is not a number"),
        ("just words\n", "line 1 is not a word and then numbers"),
        ("\n", "it holds no rows"),
    ],
)
def test_a_faulty_file_is_refused_by_line(cli, text, message):
    Path("w.vec").write_text(text)
    assert cli.error("transpose w.vec").startswith(f"w.vec: {message}")


@pytest.mark.parametrize("words", ["the # of", 'the " of "'])
def test_read_as_a_table_they_point_to_the_option(cli, served, words):
    Path("w.txt").write_text("".join(f"{word} 0.1 0.2\n" for word in [*words.split(), "end"]))
    assert cli.error("transpose w.txt").endswith("for word vectors, pass --format words")
    assert cli.error("transpose w.txt --columns 2-3").endswith("pass --format words")


def test_the_first_word_may_be_a_space():
    Path("w.vec").write_text("  1 2\nthe 3 4\n")
    contents = Inputs().contents("w.vec")
    assert (contents.ids.to_pylist(), contents.vectors.tolist()) == ([" ", "the"], [[1, 2], [3, 4]])
