"""`tensorwire.langchain`, against a real server.

LangChain is imported inside the tests, since `make test` collects this file without it.
"""

import asyncio
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import tensorwire
from tensorwire import InvalidArgumentError

pytestmark = pytest.mark.slow

TEXTS = [f"text {number}" for number in range(200)]


@pytest.fixture
def pair(make, embeddings):
    """Ours and LangChain's own in-memory store, with the same documents."""
    from langchain_core.vectorstores import InMemoryVectorStore

    metadatas = [{"n": n, "tenant": "abc"[n % 3]} for n in range(len(TEXTS))]
    theirs = InMemoryVectorStore.from_texts(TEXTS, embeddings, metadatas, ids=TEXTS)
    return make(TEXTS, metadatas), theirs


def test_the_standard_suite_passes_sync_and_async(tmp_path):
    """It needs pytest-asyncio, which pyproject.toml keeps away from all other tests."""
    suite, report = Path(__file__).with_name("langchain_standard.py"), tmp_path / "report.xml"
    flags = "-o", "addopts=--import-mode=importlib", "--asyncio-mode=auto", f"--junit-xml={report}"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", suite, *flags], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    results = ElementTree.parse(report)
    assert not results.findall(".//skipped")
    names = {case.get("name") for case in results.iter("testcase")}
    assert {"test_get_by_ids[created-server]", "test_get_by_ids_async[absent-embedded]"} <= names


@pytest.mark.parametrize("search_type", ["similarity", "mmr"])
def test_a_filtered_retriever_agrees_with_the_in_memory_store(pair, search_type):
    filters = (
        {"tenant": "b", "n": {"$gte": 50}},
        lambda document: document.metadata["tenant"] == "b" and document.metadata["n"] >= 50,
    )
    ours, theirs = (
        store.as_retriever(search_type=search_type, search_kwargs={"k": 7, "filter": each})
        for store, each in zip(pair, filters, strict=True)
    )
    expected = theirs.invoke("question")
    assert len(expected) == 7
    assert ours.invoke("question") == asyncio.run(ours.ainvoke("question")) == expected
    assert pair[0].search("question", search_type, filter={"tenant": "z"}) == []


@pytest.mark.parametrize("metric", ["cosine", "neg_dot", "euclidean", "sqeuclidean"])
def test_relevance_is_the_cosine_under_the_metric_that_the_collection_has(make, embeddings, metric):
    assert make().similarity_search_with_relevance_scores("question") == []
    make(TEXTS, metric=metric)
    cosines = np.array(embeddings.embed_documents(TEXTS)) @ embeddings.embed_query("question")
    best = np.argsort(-cosines)[:4]
    found = make().similarity_search_with_relevance_scores(
        "question", k=50, score_threshold=cosines[best[2:]].mean()
    )
    assert [document.id for document, _ in found] == [TEXTS[at] for at in best[:3]]
    np.testing.assert_allclose([score for _, score in found], cosines[best[:3]], atol=1e-6)


@pytest.fixture
def ranked(make, embeddings):
    """A store, and each document's cosine distance from the query "text 7"."""
    metadatas = [{"n": n, "source": n % 5, "box": {"odd": n % 2 == 1}} for n in range(len(TEXTS))]
    vectors = np.array(embeddings.embed_documents(TEXTS))
    return make(TEXTS, metadatas), 1 - vectors @ vectors[7]


def numbers(documents):
    return [each.metadata["n"] for each in documents]


def test_a_retriever_takes_hybrid_boosts_groups_and_pages(ranked):
    store, distances = ranked
    rows = np.arange(len(TEXTS))
    # All texts have the word "text" and are of one length, so only its weight in BM25 counts.
    common, rare = np.log(1 + 0.5 / 200.5), np.log(1 + 199.5 / 1.5)
    matches = np.where(rows == 7, 1, common / (common + rare))
    scores = 0.3 * matches + 0.001 * rows + 0.1 * (rows % 2) - distances
    boost = [{"field": "n", "weight": 0.001}, {"where": {"box.odd": True}, "weight": 0.1}]
    options, best = {"hybrid": 0.3, "boost": boost}, np.argsort(-scores).tolist()
    documents, found = zip(*store.similarity_search_with_score("text 7", 9, **options), strict=True)
    assert numbers(documents) == best[:9]
    np.testing.assert_allclose(found, -scores[best[:9]], atol=1e-9)

    kept = [n for at, n in enumerate(best) if sum(m % 5 == n % 5 for m in best[:at]) < 2]
    options |= {"group_by": "source", "per_group": 2, "offset": 1, "k": 20}
    for search_type in ("similarity", "mmr"):
        retriever = store.as_retriever(search_type=search_type, search_kwargs=options)
        assert sorted(numbers(retriever.invoke("text 7"))) == sorted(kept[1:])


def test_a_threshold_comes_before_the_ranking(ranked):
    store, distances = ranked
    near = np.argsort(distances)[:10]
    least = store.similarity_search_with_relevance_scores("text 7", 10)[-1][1]
    boosted = {"boost": {"field": "n", "weight": 1}, "k": 3}
    for search_type, limit in [
        ("similarity_score_threshold", {"score_threshold": least}),
        ("similarity", {"max_distance": distances[near[-1]] + 1e-9}),
    ]:
        retriever = store.as_retriever(search_type=search_type, search_kwargs=boosted | limit)
        assert numbers(asyncio.run(retriever.ainvoke("text 7"))) == sorted(near)[:-4:-1]
    assert len(store.similarity_search("text 7", 99, score_threshold=least)) == 10
    assert store.similarity_search("text 7", score_threshold=1.5) == []


def test_a_search_by_words_alone(make):
    assert make().keyword_search("red") == make().similarity_search("red", hybrid=True) == []
    store = make(["red sea", "red river", "blue lake"], [{"t": "a b"}, {"t": 1}, {"t": ["a"]}])
    found = store.keyword_search("Red River")
    assert [each.id for each, _ in found] == ["red river", "red sea"]
    assert found[1][1] == pytest.approx(np.log(1 + 1.5 / 2.5) / 2.2)
    assert [each.id for each, _ in store.keyword_search("red", filter={"t": 1})] == ["red river"]
    assert matching(store, {"page_content": {"$match": "RED"}, "t": {"$match": "b"}}) == ["red sea"]
    with pytest.raises(InvalidArgumentError, match="the 't' of the document 'blue lake'"):
        store.similarity_search("red", group_by="t")


def test_replace_where_swaps_one_sources_documents(make):
    store, old = make(), {"replace_where": {"file.name": "a"}}
    of_a, of_b = {"file": {"name": "a"}}, {"file": {"name": "b"}}
    store.add_texts([*"123"], [of_a, of_a, of_b], ids=[1, 2, 3], **old)
    store.add_texts([*"24"], [of_a, of_a], ids=[2, 4], **old)
    assert matching(store, None) == [*"234"]
    store.add_documents([], **old)
    assert matching(store, None) == ["3"]


def matching(store, where):
    found = sorted(each.id for each in store.similarity_search("x", k=99, filter=where))
    diverse = store.max_marginal_relevance_search("x", k=99, filter=where)
    assert sorted(each.id for each in diverse) == found
    return found


def test_documents_with_an_empty_id_get_ids_of_their_own(make):
    from langchain_core.documents import Document

    store = make()
    ids = store.add_documents([Document("a", id=""), Document("b", id=""), Document("c", id="c")])
    assert [each.page_content for each in store.get_by_ids(ids)] == ["a", "b", "c"]


def test_a_delete_in_a_missing_collection_gives_false(make):
    store = make(batch_size=5)
    assert store.delete(["a"]) is store.delete(filter={"n": 1}) is False
    store.add_texts(["b"], batch_size=5)
    assert store.delete(["a"]) is True


def test_a_metric_that_the_collection_lacks_is_refused(make):
    make(["a"], metric="euclidean")
    assert matching(make(metric="minkowski"), None) == matching(make(), None) == ["a"]
    for metric in ("cosine", "manhattan"):
        store = make(metric=metric)
        for call, given in ((store.similarity_search, "x"), (store.add_texts, ["x"])):
            with pytest.raises(tensorwire.FailedPreconditionError, match=f"p=2, and not {metric}"):
                call(given)


def test_delete_takes_a_filter_and_never_means_everything(pair):
    store, _ = pair
    for options in ({}, {"filter": {}}):
        with pytest.raises(InvalidArgumentError, match="needs ids or a filter"):
            store.delete(**options)
    store.delete([])
    assert asyncio.run(store.adelete(filter={"tenant": {"$ne": "a"}}))
    assert [each.id for each in store.get_by_ids(TEXTS)] == TEXTS[::3]


def test_the_indexing_api_adds_skips_and_cleans_up(make):
    from langchain_core.documents import Document
    from langchain_core.indexing import InMemoryRecordManager, index

    store, records = make(), InMemoryRecordManager("docs")
    for texts, counts in ((TEXTS[:3], (3, 0, 0)), (TEXTS[1:5], (2, 2, 1))):
        done = index(map(Document, texts), records, store, cleanup="full", key_encoder="sha256")
        assert (done["num_added"], done["num_skipped"], done["num_deleted"]) == counts
    assert sorted(each.page_content for each in store.similarity_search("x", k=9)) == TEXTS[1:5]


def test_a_collection_that_was_filled_without_langchain_is_searched(client, make, embeddings):
    docs = client.create_collection("docs", 16)
    docs.upsert([7, 8], embeddings.embed_documents(TEXTS[:2]), fields={"body": TEXTS[:2]})
    (found,) = make(text_field="body").similarity_search(TEXTS[1], k=1)
    assert (found.id, found.page_content, found.metadata) == ("8", TEXTS[1], {})
    with pytest.raises(InvalidArgumentError, match=r"text_field must be one of .*'body'"):
        make().similarity_search("x")


def test_the_columns_of_a_frame_are_added_and_none_is_no_metadata(make, embeddings):
    store = make()
    store.add_texts(pd.Series(["a", "b"]), pd.Series([{"n": 1}, None]), ids=pd.Series([7, 8]))
    found = store.similarity_search_by_vector(embeddings.embed_query("a"), hybrid=False)
    assert [(each.id, each.metadata) for each in found] == [("7", {"n": 1}), ("8", {})]


def test_bad_input_is_refused_by_name_and_stores_nothing(client, make):
    store = make(["a"], [{"page": 1}])
    for call, problem in [
        (lambda: store.add_texts(["b", "c"], ids=["b"]), "ids must have an entry for each of 2"),
        (lambda: store.add_texts(["b"], [{}, {}]), "metadatas must have an entry"),
        (lambda: store.add_texts("one text"), "texts must be a list, got 'one text'"),
        (lambda: store.add_texts(["b", "c"], ids="bc"), "ids must be a list"),
        (lambda: store.add_texts(["b"], {"page": 1}), "metadatas must be a list"),
        (lambda: store.add_texts(["b"], ["x"]), "metadatas must be dictionaries, got 'x' at row 0"),
        (lambda: store.add_texts(["b", np.nan]), "texts must be strings, got nan at row 1"),
        (lambda: store.delete(7), "ids must be a list, got 7"),
        (lambda: store.similarity_search("a", score_threshold="1"), "threshold must be a number"),
        (lambda: store.add_texts(["b"], [{1: "a", "1": "b"}]), "two keys are the same"),
        (lambda: store.add_texts(["b"], metadata=[{"acl": "x"}]), "got metadata"),
        (lambda: asyncio.run(store.aadd_texts(["b"], namespace="x")), "got namespace"),
        (lambda: store.similarity_search("a", filter=[]), "must be made of dictionaries"),
        (lambda: store.similarity_search("a", where={"page": 2}), "are filter, .* got where"),
        (lambda: store.similarity_search_by_vector([1] * 16, hybrid=1), "needs the query's text"),
        (lambda: store.add_texts(["b"], replace_where={}), "must have a condition"),
        (lambda: store.similarity_search("a", filter={"pgae": 2}), "pgae"),
        (lambda: make(metric="l3"), "metric must be one of"),
        (lambda: make(client=tensorwire.AsyncClient("127.0.0.1:1")), "must be a tensorwire.Cli"),
    ]:
        with pytest.raises(InvalidArgumentError, match=problem):
            call()
    assert client.collection("docs").count() == 1
