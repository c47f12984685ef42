"""`tensorwire.langchain`, against a real server.

LangChain is imported inside the tests, since `make test` collects this file without it.
"""

import asyncio
import json
import subprocess
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tensorwire
from tensorwire import InvalidArgumentError

pytestmark = pytest.mark.slow

TEXTS = [f"text {number}" for number in range(200)]


@pytest.fixture
def embeddings():
    from langchain_core.embeddings import DeterministicFakeEmbedding

    class OfLengthOne(DeterministicFakeEmbedding):
        def embed_query(self, text):
            vector = np.abs(super().embed_query(text))  # So that no cosine is negative.
            return (vector / np.linalg.norm(vector)).tolist()

        def embed_documents(self, texts):
            return [*map(self.embed_query, texts)]

    return OfLengthOne(size=16)


@pytest.fixture
def make(client, embeddings):
    from tensorwire.langchain import TensorwireVectorStore

    def make(texts=(), metadatas=None, **options):
        options = {"client": client, "collection_name": "docs", "ids": list(texts)} | options
        return TensorwireVectorStore.from_texts(list(texts), embeddings, metadatas, **options)

    yield make
    client.delete_collection("docs")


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


def test_metadata_comes_back_as_it_went(make):
    metadatas = [
        {"big": 2**62 + 1, "ok": False, "share": 0.1, "tags": ["a", "é"], "a b.c": ""},
        {"at": datetime(2026, 1, 2, 3, 4, 5, 6), "tags": [], "big": None},
        {"box": [1, 2.5], "owner": {"teams": ["x"]}, "$ref": 1, "": 2},
        {"page_content": "not the text", "metadata_json": "{"},
        {},
    ]
    store = make(TEXTS[:5], metadatas)
    found = store.get_by_ids(TEXTS[:5])
    assert [(each.page_content, each.metadata) for each in found] == [
        *zip(TEXTS, metadatas, strict=False)
    ]
    assert store.similarity_search("x", filter={"tags": {"$contains": "é"}}) == found[:1]
    assert sorted(store.similarity_search("x", k=9), key=lambda each: each.id) == found


def test_numpy_values_come_back_as_plain_ones(make):
    (found,) = make(["a"], [{"n": np.int64(3), "x": np.float32(4.7)}]).get_by_ids(["a"])
    assert repr(found.metadata) == "{'n': 3, 'x': 4.7}"


def test_a_time_keeps_its_offset_and_is_filtered_as_an_instant(make):
    times = ["2026-01-02T03:00:00+02:00", "2026-01-02T01:00:00+00:00", "2026-01-02T02:00:00"]
    store = make(times, [{"at": datetime.fromisoformat(each)} for each in times])
    found = store.get_by_ids(times)
    assert [[at.isoformat() for at in each.metadata.values()] for each in found] == [
        [each] for each in times
    ]
    assert matching(store, {"at": datetime.fromisoformat(times[0])}) == sorted(times[:2])


def matching(store, where):
    found = sorted(each.id for each in store.similarity_search("x", k=99, filter=where))
    diverse = store.max_marginal_relevance_search("x", k=99, filter=where)
    assert sorted(each.id for each in diverse) == found
    return found


@pytest.fixture(params=["0.2.0", "now"])
def restricted(request, client, make, embeddings):
    """A store in which the key acl is in a field, in JSON, nested, null and absent."""
    in_json = {
        "list": {"acl": [1, 2]},
        "dict": {"other": None, "acl": {"acl": None}},
        "nested": {"box": {"acl": [1]}, 'x"acl': [1]},
        "null": {"acl": None},
    }
    ids = [*in_json, "field", "absent"]
    if request.param == "now":
        return make(ids, [*in_json.values(), {"acl": "staff"}, {"n": 1}])
    fields = {
        "page_content": ids,
        "metadata_json": [*map(json.dumps, in_json.values()), None, None],
        "acl": [None] * 4 + ["staff", None],
        "n": [None] * 5 + [1],
    }
    collection = client.create_collection("docs", 16, metric="cosine", dtype="float32")
    collection.upsert(ids, embeddings.embed_documents(ids), fields=fields)
    return make()


def test_exists_sees_values_that_are_kept_as_json(restricted, monkeypatch):
    monkeypatch.setattr("tensorwire.langchain_metadata._PAGE_ROWS", 2)
    public, private = ["absent", "nested", "null"], ["dict", "field", "list"]
    for where, expected in [
        ({"acl": {"$exists": False}}, public),
        ({"acl": {"$exists": True}}, private),
        ({"acl": {"$not": {"$exists": True}}}, public),
        ({"$not": {"$or": [{"acl": {"$exists": False}}]}}, private),
        ({"acl": {"$exists": False}, "n": 1, "$id": {"$ne": "x"}}, ["absent"]),
        ({"box": {"$exists": True}}, ["nested"]),
    ]:
        assert matching(restricted, where) == expected, where
    with pytest.raises(InvalidArgumentError, match="no field 'alc'"):
        matching(restricted, {"alc": {"$exists": False}})
    with pytest.raises(InvalidArgumentError, match="a where with a condition"):
        restricted.delete(filter={"$or": [{"acl": {"$exists": False}}, {}]})
    assert restricted.delete(filter={"acl": {"$exists": False}})
    assert matching(restricted, None) == private


def test_any_other_test_of_a_value_in_json_is_refused(restricted):
    for test in ("staff", {"$ne": "staff"}, {"$nin": []}, {"$not": {"$contains": "1"}}):
        for call in (partial(restricted.similarity_search, "x"), restricted.delete):
            with pytest.raises(InvalidArgumentError, match=r"'acl' only with \$exists.* 'dict'"):
                call(filter={"acl": test})
    restricted.delete(["dict", "list"])
    assert matching(restricted, {"acl": "staff"}) == ["field"]
    assert restricted.collection.count() == 4


@pytest.mark.parametrize(("key", "name"), [("page_content", "page_content"), (7, "7")])
def test_a_plain_value_under_a_key_that_is_no_field_is_not_overlooked(make, key, name):
    store = make(["a", "b"], [{key: "x"}, {"7": "y"}])
    with pytest.raises(InvalidArgumentError, match="the document 'a' has a value"):
        store.delete(filter={name: {"$ne": "x"}})


def test_a_restricted_document_that_comes_during_a_delete_stays(make, monkeypatch):
    store = make(["a", "b"], [{"acl": "staff"}, {}])
    delete = store.collection.delete

    def add_and_delete(*arguments, **options):
        store.add_texts(["c"], [{"acl": [1]}], ids=["c"])
        return delete(*arguments, **options)

    monkeypatch.setattr(store.collection, "delete", add_and_delete)
    store.delete(filter={"acl": {"$exists": False}})
    assert matching(store, None) == ["a", "c"]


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
        for call in (store.similarity_search, store.add_texts):
            with pytest.raises(tensorwire.FailedPreconditionError, match=f"p=2, and not {metric}"):
                call("x")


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


def test_bad_input_is_refused_by_name_and_stores_nothing(client, make):
    store = make(["a"], [{"page": 1}])
    for call, problem in [
        (lambda: store.add_texts(["b", "c"], ids=["b"]), "ids must have an entry for each of 2"),
        (lambda: store.add_texts(["b"], [{}, {}]), "metadatas must have an entry"),
        (lambda: store.add_texts(["b"], [{"page": "iv"}]), "page"),
        (lambda: store.add_texts(["b"], [{"raw": b"\0"}]), "'raw'.*must fit a field or JSON"),
        (lambda: store.add_texts(["b"], [{"box": {1: "a", "1": "b"}}]), "two keys are the same"),
        (lambda: store.add_texts(["b"], [{1: "a", "1": "b"}]), "two keys are the same"),
        (lambda: store.add_texts(["b"], metadata=[{"acl": "x"}]), "is ids, got metadata"),
        (lambda: asyncio.run(store.aadd_texts(["b"], namespace="x")), "is ids, got namespace"),
        (lambda: store.similarity_search("a", filter=[]), "must be made of dictionaries"),
        (lambda: store.similarity_search("a", where={"page": 2}), "only option here is filter"),
        (lambda: store.similarity_search("a", filter={"pgae": 2}), "pgae"),
        (lambda: make(metric="l2"), "metric must be one of"),
        (lambda: make(client=tensorwire.AsyncClient("127.0.0.1:1")), "must be a tensorwire.Cli"),
    ]:
        with pytest.raises(InvalidArgumentError, match=problem):
            call()
    assert client.collection("docs").count() == 1
