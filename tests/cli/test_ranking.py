"""Boosts, words, groups and counts in the ``collection`` commands."""

import csv
import io
import math
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def filled(docs):
    """From the query, the rows lie at the distances 0, 1, 2 and 3."""
    fields = {
        "text": ["red sea", "blue lake", "red river", "blue river"],
        "source": ["x", "x", "x", "y"],
        "score": [0, 0, 5, 1],
        "tags": [["p"], ["p", "q"], [], None],
        "day": [datetime.now(UTC) - timedelta(days=days) for days in (900, 900, 900, 30)],
    }
    docs.upsert([*"abcd"], [[at, 0] for at in range(4)], fields=fields)
    np.save("q.npy", np.zeros(2))


def columns(text):
    header, *rows = csv.reader(io.StringIO(text))
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def test_boosts_add_up_and_the_score_is_a_column(run):
    boosts = """--boost '{"field": "score", "weight": 0.5}'"""
    boosts += """ --boost '{"where": {"source": "y"}, "weight": 4}'"""
    assert run(f"search docs q.npy -k 3 {boosts} --fields score").splitlines() == [
        "query,rank,id,distance,score,field.score",
        *("0,1,d,3.0,1.5,1", "0,2,c,2.0,0.5,5", "0,3,a,0.0,0.0,0"),
    ]
    run(f"search docs q.npy -k 2 {boosts} -o hits.npz")
    with np.load("hits.npz") as hits:
        assert (hits["scores"].tolist(), hits["ids"].tolist()) == ([1.5, 0.5], ["d", "c"])


def test_a_boost_of_recent_rows(run):
    boost = '{"field": "day", "near": "now", "half_life": "30d", "weight": 10}'
    found = columns(run(f"search docs q.npy -k 1 --boost '{boost}'"))
    assert (found["id"], float(*found["score"])) == (["d"], pytest.approx(10 / 2 - 3, abs=1e-3))


def test_keyword_and_hybrid_search(run):
    found = columns(run("search docs --match 'text=Red river'"))
    one_word = math.log(2) / 2.2  # Half the rows have each word, and all are of one length.
    assert (list(found), found["id"]) == (["query", "rank", "id", "score"], [*"cad"])
    assert list(map(float, found["score"])) == pytest.approx([2 * one_word, one_word, one_word])
    found = columns(run("search docs q.npy --match 'text=Red river' --match-weight 10"))
    assert (found["id"], list(map(float, found["score"]))) == ([*"cadb"], [8, 5, 2, -1])
    assert columns(run("search docs q.npy --match text=sea -k 1"))["score"] == ["0.5"]


def test_each_query_may_have_words_of_its_own(run):
    Path("q.csv").write_text('v,words\n"[0, 0]",lake\n"[0, 0]",river\n"[0, 0]",\n')
    found = columns(run("search docs q.csv --match-column text=words --match-weight 9 -k 1"))
    assert found["id"] == [*"bca"]


@pytest.mark.parametrize(
    ("options", "ids", "ranks"),
    [
        ("--group-by source", "ad", "12"),
        ("--group-by source --per-group 2", "abd", "123"),
        ("--offset 1 -k 2", "bc", "23"),
        ("--max-distance 1.5", "ab", "12"),
    ],
)
def test_groups_pages_and_a_largest_distance(run, options, ids, ranks):
    found = columns(run(f"search docs q.npy {options}"))
    assert (found["id"], found["rank"]) == ([*ids], [*ranks])


def test_similar(run):
    assert run("similar docs d a -k 2 --group-by source").splitlines() == [
        "query,query_id,rank,id,distance",
        *("0,d,1,c,1.0", "1,a,1,b,1.0", "1,a,2,d,3.0"),
    ]


def test_count_and_facet(run):
    assert run("count docs") == "4\n"
    assert run("""count docs --near q.npy -r 2 --where '{"text": {"$match": "red"}}'""") == "2\n"
    assert run("facet docs tags") == "value,count\np,2\nq,1\n"
    assert run("facet docs source --near q.npy -r 1") == "value,count\nx,2\n"
    assert run("facet docs score --limit 1") == "value,count\n0,2\n"


def test_options_that_do_not_go_together_are_named(refusal):
    np.save("two.npy", np.zeros((2, 2)))
    for line, message in {
        "search docs q.npy -r 1 --group-by source": "pass -k and --max-distance",
        "search docs --match text=red --offset 1": "no other option of the ranking",
        "search docs q.npy --match red": "it must be FIELD=WORDS",
        "search docs q.npy --match-weight 1": "--match-weight needs --match",
        "search docs q.npy --per-group 2": "--per-group needs --group-by",
        """search docs q.npy --boost '{"half_life": "3m"}'""": "like 30d with one of s, min",
        """search docs q.npy --boost '{"feild": "x"}'""": "got 'feild'",
        "count docs -r 1": "--near and --radius go together",
        "count docs -r 1 --near two.npy": "--near takes one vector, got 2",
        "similar docs gone": "'gone'",
    }.items():
        assert message in refusal(line), line
