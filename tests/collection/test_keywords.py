"""Words, BM25 and postings. Work is counted in texts split, since no test is timed."""

import types
import unicodedata

import bm25s
import numpy as np
import pyarrow as pa
import pytest

import tensorwire
from tensorwire_server.collection.state import current
from tensorwire_server.collection.text import postings, segments
from tensorwire_server.collection.text import words as splitting
from tensorwire_server.collection.text.bm25 import Bm25
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tests.collection.ranking import Mirror, bm25, client_on, sentences
from tests.conftest import CPU


def with_texts(client, texts, name="texts", **fields):
    mirror = Mirror(client.create_collection(name, 1))
    mirror.upsert(range(len(texts)), np.zeros((len(texts), 1)), text=texts, **fields)
    return mirror


@pytest.fixture
def inside():
    with client_on(Backend("numpy", 1)) as client:
        yield client


@pytest.fixture
def split_texts(monkeypatch):
    counts, split = [], segments.split
    monkeypatch.setattr(segments, "split", lambda t: (counts.append(len(t)), split(t))[1])
    return counts


def check_against_bm25s(mirror, query, k, where=None):
    rows = [row for row in mirror.matching(where) if row["text"] is not None]
    model = bm25s.BM25(k1=1.2, b=0.75, method="lucene", dtype="float64")
    model.index([row["text"].split() for row in rows], show_progress=False)
    expected = model.get_scores(sorted(set(query.split())))
    hits = mirror.collection.keyword_search("text", query, k, where=where)
    order = np.argsort(-expected.round(11), kind="stable")[: min(k, np.count_nonzero(expected))]
    assert hits.ids.tolist() == [rows[place]["id"] for place in order]
    np.testing.assert_allclose(hits.scores, expected[order], rtol=1e-12)
    assert hits.distances is None


@pytest.mark.parametrize("backend", CPU)
def test_scores_are_those_of_bm25s_through_every_kind_of_write(backend, rng, monkeypatch):
    monkeypatch.setattr(postings, "SEGMENT_BYTES", 20_000)

    def texts(count):
        return [None if rng.random() < 0.1 else text for text in sentences(rng, count, 200, 12)]

    with client_on(Backend(backend, 1)) as client:
        mirror = with_texts(client, texts(1500), n=list(range(1500)))
        for step in range(24):
            count = int(rng.choice([1, 5, 200]))
            some = rng.choice(list(mirror.rows), count, replace=False).tolist()
            if step % 4 == 0:
                ids = [*some, *range(2000 * step + 2000, 2000 * step + 2000 + count)]
                mirror.upsert(ids, np.zeros((2 * count, 1)), text=texts(2 * count), n=ids)
            elif step % 4 == 2:
                mirror.delete(some)
            else:
                mirror.update(some, text=texts(count))
            if step == 14:
                mirror.collection.compact()
            where = {"n": {"$gte": 700}} if step % 3 else None
            query = f"w0 w{step} absent w{step} w{rng.integers(200)}"
            check_against_bm25s(mirror, query, int(rng.choice([1, 10, 5000])), where)
            test = {"text": {"$match": f"w0 w{step % 2 + 1}"}}
            expected = {row["id"] for row in mirror.matching(test)}
            assert set(mirror.collection.get(where=test).ids.tolist()) == expected


def test_both_back_ends_find_the_same_words_and_give_the_same_bits(rng):
    words = ["".join(rng.choice(list("0aéя"), rng.integers(1, 4))) for _ in range(50)]
    texts, answers = [" ".join(rng.choice(words[:40], 5)) for _ in range(9000)], []
    moved = rng.choice(len(texts), 3000, replace=False).tolist()
    for backend in CPU:
        with client_on(Backend(backend, 1)) as client:
            docs = with_texts(client, texts).collection
            asked = [(" ".join(words[n : n + 3]), k) for n in range(50) for k in (1, 128)]
            answers.append([docs.keyword_search("text", *each).records() for each in asked])
            # Early slots come into a later segment, which then joins the first. Many scores tie.
            for ids in (moved[:500], moved[500:], moved[::-1]):
                docs.update(ids, {"text": texts[: len(ids)]})
                answers[-1] += [docs.keyword_search("text", *each).records() for each in asked[:20]]
    assert answers[0] == answers[1]
    assert len(answers[0][1]) == 128


WORDS = {
    "The QUICK, brown_fox's 2nd-try": ["the", "quick", "brown", "fox", "s", "2nd", "try"],
    "Straße ΟΔΟΣ": ["STRASSE", "οδος"],
    "cafe\u0301 \ufb01n \uff21\uff22 x²": ["café", "fin", "ab", "x2"],
    "हिन्दी\u00a0naïve—yes🙂no\0nul": ["हिन्दी", "naïve", "yes", "no", "nul"],
    "東京タワーtower 한국어": ["東", "京", "タ", "ワ", "ー", "tower", "한", "국", "어"],
    "running": ["running"],
    "\u26a0\ufe0fWarning 1\ufe0f\u20e3step don\u00b4t": ["warning", "1", "step", "don", "t"],
    "葛\U000e0100pass ア\u3099go": ["葛", "pass", "ア\u3099", "go"],
}


def test_what_a_word_is(client):
    texts = [*WORDS, "", "?!", None]
    docs = with_texts(client, texts, meta=[{"title": text} for text in texts]).collection
    try:
        spaced = [
            " ".join(f"w{row}x{n}" for n in range(len(w))) for row, w in enumerate(WORDS.values())
        ]
        for row, words in enumerate(WORDS.values()):
            expected = bm25([*spaced, "", "", None], f"w{row}x0")[row]
            for word in words:
                hits = docs.keyword_search("text", word, 9).records()
                assert hits == [{"id": row, "score": pytest.approx(expected)}], word
            for name in ("text", "meta.title"):
                assert docs.get(where={name: {"$match": " ".join(words)}}).ids.tolist() == [row]
        for absent in ("run", "cafe", "ह", "하", "", "?!"):
            assert docs.keyword_search("text", absent, 9).records() == []
            for name in ("text", "meta.title"):
                assert docs.count(where={name: {"$match": absent}}) == 0
        for name in ("text", "meta.title"):
            assert docs.count(where={name: {"$not": {"$match": "fox running"}}}) == len(texts) - 1
        assert docs.delete(where={"text": {"$match": "FOX the"}}) == 1
    finally:
        client.delete_collection("texts")


def test_a_query_has_the_words_that_it_would_have_as_a_stored_text(rng):
    codes = [*range(0xD800), *range(0xE000, 0x10000)]
    texts = ["".join(map(chr, some)) for some in rng.choice(codes, (300, 8)).tolist()]
    texts += [f"{text}\u0301\U00020000é🙂a" for text in texts[:9]]
    words, rows = splitting.split(pa.array(texts))
    for row, text in enumerate(texts):
        stored = {word.encode() for word in words.filter(rows == row).to_pylist()}
        assert splitting.query_words("text", text) == sorted(stored)


@pytest.mark.parametrize("marks", ["\u0301\u0316", "\u0301\uff9e", "\u0f73"])
def test_no_long_run_of_marks_is_normalized(marks, monkeypatch):
    """That takes quadratic time, in which no other call runs."""
    runs = []

    def normalize(form, text):
        runs.extend(map(len, text.split()))
        return unicodedata.normalize(form, text)

    monkeypatch.setattr(splitting, "unicodedata", types.SimpleNamespace(normalize=normalize))
    assert b"end" in splitting.query_words("text", f"x{marks * 2000} end")
    assert max(runs) < 200


def test_a_write_costs_the_postings_only_its_own_rows(inside, rng, split_texts, monkeypatch):
    mirror = with_texts(inside, sentences(rng, 20_000, 2000))
    docs, joined, join = mirror.collection, [], segments.Segment.joined
    docs.keyword_search("text", "w1", 5)
    assert sum(split_texts) == 20_000
    split_texts.clear()

    def counted(ctx, some):
        joined.append(sum(len(each.slots) for each in some))
        return join(ctx, some)

    monkeypatch.setattr(segments.Segment, "joined", counted)
    for step in range(20):
        mirror.upsert([step, 30_000 + step], np.zeros((2, 1)), text=["w1 new", "w1 w2"])
        docs.search([0], 5, boost={"field": "text", "match": "new", "weight": 1})
        mirror.update([100 + step], text=["newer"])
        mirror.delete([200 + step])
        assert docs.count(where={"text": {"$match": "newer"}}) == step + 1
        docs.keyword_search("text", "w1", 5)
    assert split_texts[::2] == [2] * 20
    # The ledger joins small updates, so the few before one may be split again.
    assert all(count <= step + 1 for step, count in enumerate(split_texts[1::2]))
    assert max(joined) <= 100
    check_against_bm25s(mirror, "new newer w1", 50)


def test_an_older_state_is_scored_from_a_later_one_s_postings(inside, rng, split_texts):
    mirror, store = with_texts(inside, texts := sentences(rng, 500)), inside.engine.store
    older = current(store, "texts").ledger
    mirror.update([1, 2], text=["w3 w3", None])
    mirror.delete([3, 4])
    mirror.upsert([5, 600], np.zeros((2, 1)), text=["w3", "w0 w3"])
    check_against_bm25s(mirror, "w0 w3", 600)
    split_texts.clear()
    ctx, words = Context(inside.engine.backend, 1, claims=[Claim(store.budgets[0])]), [b"w0", b"w3"]
    scores = Bm25(ctx, older, "text", words, older.live, None).scores(ctx, words)
    np.testing.assert_allclose(scores, bm25(texts, "w0 w3"), rtol=1e-12)
    check_against_bm25s(mirror, "w0 w3", 600)
    assert split_texts == [5]


def test_postings_count_against_the_budget_in_step_with_the_text(inside, rng):
    taken = []
    for rows in (3000, 30_000):
        texts = sentences(rng, rows, 500, 30)
        docs = with_texts(inside, texts, f"of{rows}").collection
        before = inside.info().memory_used
        docs.keyword_search("text", "w1", 5)
        taken.append(inside.info().memory_used - before)
        assert 1 < taken[-1] / sum(map(len, texts)) < 2.5
    assert 9 < taken[1] / taken[0] < 11
    for rows in (3000, 30_000):
        inside.delete_collection(f"of{rows}")
    assert inside.info().memory_used < 1000


def test_texts_that_are_rewritten_again_and_again_take_no_more_memory(inside, rng, monkeypatch):
    monkeypatch.setattr(postings, "SEGMENT_BYTES", 1)  # So that no segment is ever joined.
    monkeypatch.setattr(postings, "_FEW_POSTINGS", 0)
    mirror, sizes = with_texts(inside, ["a b c"] * 100), []
    for _ in range(12):
        mirror.update(range(100), text=["a b c"] * 100)
        mirror.collection.keyword_search("text", "a", 1)
        ledger = current(inside.engine.store, "texts").ledger
        sizes.append(
            len(
                ledger.derived.get(Context(inside.engine.backend, 1), ("postings", "text")).segments
            )
        )
    assert max(sizes) == 3


def test_without_room_for_postings_the_text_is_read_for_each_search(rng, split_texts):
    texts = [f"{text} {'filler ' * 280}".strip() for text in sentences(rng, 4000)]
    with tensorwire.embedded(memory_limit="20MiB", backend="numpy") as client:
        docs = client.create_collection("texts", 1)
        for ids in np.arange(4000).reshape(-1, 200):
            docs.upsert(ids, np.zeros((200, 1)), fields={"text": [texts[n] for n in ids]})
        expected = bm25(texts, "w1 w5")
        hits = docs.keyword_search("text", "w1 w5", 10)
        np.testing.assert_allclose(hits.scores, np.sort(expected)[::-1][:10], rtol=1e-12)
        hybrid = docs.search([0], 10, boost={"field": "text", "match": "w1 w5", "weight": 1})
        assert hybrid.ids.tolist() == hits.ids.tolist()
        assert sum(split_texts) == 2 * 4000
