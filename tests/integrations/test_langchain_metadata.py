"""What the LangChain store keeps of a document's metadata, and how filters find it."""

import operator
import random
import uuid
import zipfile
from datetime import date, datetime
from pathlib import PurePosixPath

import numpy as np
import pytest

import tensorwire
from tensorwire import FailedPreconditionError, InvalidArgumentError
from tests.release import RECORDED
from tests.release.documents import COLLECTIONS, RESTRICTED
from tests.support.servers import Server

pytestmark = pytest.mark.slow


def matching(store, where):
    return sorted(each.id for each in store.similarity_search("x", k=999, filter=where))


def metadatas_of(store, ids):
    return [each.metadata for each in store.get_by_ids(ids)]


def test_metadata_comes_back_as_it_went(make):
    metadatas = [
        {"big": 2**62 + 1, "ok": False, "share": 0.1, "tags": ["a", "é"], "a b.c": ""},
        {"at": datetime(2026, 1, 2, 3, 4, 5, 6), "tags": [], "big": None, "huge": 2**70},
        {"box": [1, 2.5], "owner": {"teams": ["x"]}, "$ref": 1, "": 2, "k" * 129: 3},
        {"page_content": "not the text", "metadata_json": "{", "metadata_json.x": 1},
        {"at": date(2026, 1, 2), "ok": 0, "big": 0.5, "share": 2**53 + 1, "readers": [4, 9]},
        {f"key {number}": number for number in range(300)},
        {},
    ]
    store = make("abcdefg", metadatas)
    assert [each.page_content for each in store.get_by_ids([*"abcdefg"])] == [*"abcdefg"]
    assert metadatas_of(store, [*"abcdefg"]) == metadatas
    for where, expected in [
        ({"tags": {"$contains": "é"}}, "a"),
        ({"a b.c": "", r"a b\.c": ""}, "a"),
        ({"huge": 2**70, "page_content": "b"}, "b"),
        ({"owner.teams": {"$in": ["x"]}, "metadata_json.$ref": 1}, "c"),
        ({"metadata_json.page_content": "not the text"}, "d"),
        ({"at": {"$gte": "2026-01-02"}}, "be"),
        ({"key 0": 0, "key 299": 299}, "f"),
    ]:
        assert matching(store, where) == [*expected], where


def test_other_values_come_back_as_the_nearest_plain_ones(make):
    key, path, day = uuid.UUID(int=1), PurePosixPath("/a"), date(2026, 1, 2)
    given = {"n": np.int64(3), "x": np.float32(4.7), "key": key, "path": path, "title": np.nan}
    store = make("a", [given | {7: {None: (key, path, day)}}])
    plain = {"n": 3, "x": 4.7, "key": str(key), "path": "/a", "title": None}
    expected = plain | {"7": {"null": [str(key), "/a", "2026-01-02"]}}
    assert repr(metadatas_of(store, ["a"])) == repr([expected])
    assert matching(store, {"key": key, "path": path, "7.null": {"$contains": day}}) == ["a"]


def test_a_time_keeps_its_offset_and_is_filtered_as_an_instant(make):
    times = ["2026-01-02T03:00:00+02:00", "2026-01-02T01:00:00+00:00", "2026-01-02T02:00:00"]
    store = make(times, [{"at": datetime.fromisoformat(each)} for each in times])
    assert [each["at"].isoformat() for each in metadatas_of(store, times)] == times
    store.add_texts(["b", "c"], [{"at": "unknown"}, {"at": "2026-01-02T01:00Z"}], ids=["b", "c"])
    assert matching(store, {"at": datetime.fromisoformat(times[0])}) == [*sorted(times[:2]), "c"]
    assert matching(store, {"at": "unknown"}) == ["b"]


def test_a_key_is_a_field_where_it_fits(client, make):
    client.create_collection("docs", 16, fields={"year": "int", "box": "json"})
    store = make("a", [{"page": 3, "price": 20, "year": 2020, "box": 1}])
    make("b", [{"page": "iv", "price": 19.99, "box": {"x": 1}}])
    make("c", [{"year": 2020.5, "page": 3.5}])
    assert [
        (row.pop("page_content"), row.pop("id"), row)[2] for row in store.collection.get().records()
    ] == [
        {"page": 3, "price": 20.0, "year": 2020, "box": 1},
        {"price": 19.99, "box": {"x": 1}, "metadata_json": {"page": "iv"}},
        {"metadata_json": {"year": 2020.5, "page": 3.5}},
    ]
    assert matching(store, {"year": {"$gte": 2020}, "page": {"$lt": 4}}) == ["a", "c"]
    assert matching(store, {"box.x": 1}) == ["b"]


SCALARS = [0, 1, 2, 1.5, 2**70, "", "a", "ab", True, False]
ORDERS = {"$gt": operator.gt, "$lte": operator.le, "$eq": operator.eq, "$ne": operator.ne}


def random_value(rng, depth=0):
    lists = [[], [1, 2], ["a"], [1, "ab", None]]
    if depth < 2 and rng.random() < 0.2:
        return {"x": random_value(rng, depth + 1)}
    return rng.choice([*SCALARS, *lists, None])


def random_filter(rng, depth=0):
    if depth < 3 and rng.random() < 0.5:
        parts = [random_filter(rng, depth + 1) for _ in range(2)]
        return rng.choice([{"$not": parts[0]}, {"$not": parts[0]}, {"$and": parts}, {"$or": parts}])
    name = rng.choice([*ORDERS, "$in", "$nin", "$contains", "$exists"])
    operands = {"$exists": rng.random() < 0.5, "$contains": rng.choice(["a", 1])}
    operands |= dict.fromkeys(("$in", "$nin"), rng.sample(SCALARS, rng.randint(1, 3)))
    test = {name: operands.get(name, rng.choice(SCALARS))}
    key = rng.choice("pqrstu") + rng.choice(["", "", "", ".x", ".x.x"])
    return {key: {"$not": test} if rng.random() < 0.2 else test}


def family(value):
    return float if type(value) is int else type(value)


def truth(where, value):
    """True, False or None, as the manual has it for one plain dictionary."""
    ((key, operand),) = where.items()
    if key == "$not":
        return None if (inner := truth(operand, value)) is None else not inner
    if key in ("$and", "$or"):
        parts, decisive = [truth(each, value) for each in operand], key == "$or"
        return decisive if decisive in parts else None if None in parts else not decisive
    if key[0] != "$":
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return truth(operand, value)
    if key == "$exists":
        return (value is not None) == operand
    wanted = [(family(each), each) for each in (operand if key in ("$in", "$nin") else [operand])]
    if isinstance(value, list) and key not in ORDERS:
        return any((family(item), item) in wanted for item in value) != (key == "$nin")
    if family(value) not in dict(wanted):
        return None
    if key == "$contains":
        return operand in value if isinstance(value, str) else None
    if key in ORDERS:
        return ORDERS[key](value, operand)
    return ((family(value), value) in wanted) != (key == "$nin")


@pytest.mark.parametrize("client", ["embedded"], indirect=True)
def test_filters_agree_with_a_plain_model_wherever_the_values_lie(make):
    rng = random.Random(0)
    model = {"first": {"p": 1, "q": "a", "r": True, "s": ["a"], "t": [1], "u": {}}}
    store = make(model, [*model.values()])
    for _ in range(6):
        added = {
            str(rng.randrange(60)): {key: random_value(rng) for key in rng.sample("pqrstu", 4)}
            for _ in range(20)
        }
        make(added, [*added.values()])
        model |= added
        for _ in range(60):
            where = random_filter(rng)
            expected = sorted(id for id, metadata in model.items() if truth(where, metadata))
            assert matching(store, where) == expected, where
        where = {rng.choice("pqrst"): {"$not": {"$in": [1, "a"]}}}
        store.delete(filter=where)
        model = {id: each for id, each in model.items() if not truth(where, each)}
        assert metadatas_of(store, [*model]) == [*model.values()]


def test_a_key_stays_known_when_its_last_document_is_deleted(make):
    store = make("ab", [{"box": {"x": 1}}, {}])
    for _ in range(2):
        store.delete(filter={"box.x": 1})
    assert matching(store, {"box": {"$exists": False}}) == ["b"]


def test_a_restricted_document_that_comes_during_a_delete_stays(make, monkeypatch):
    store = make(["a", "b"], [{"acl": "staff"}, {}])
    delete = store.collection.delete

    def add_and_delete(*arguments, **options):
        store.add_texts(["c"], [{"acl": [1]}], ids=["c"])
        return delete(*arguments, **options)

    monkeypatch.setattr(store.collection, "delete", add_and_delete)
    store.delete(filter={"acl": {"$exists": False}})
    assert matching(store, None) == ["a", "c"]


def test_an_add_follows_a_type_that_another_writer_has_just_set(make, monkeypatch):
    store = make("a")
    upsert = store.collection.upsert

    def race(*arguments, **options):
        make("b", [{"page": 3}])
        return upsert(*arguments, **options)

    monkeypatch.setattr(store.collection, "upsert", race)
    store.add_texts(["c"], [{"page": "iv"}], ids=["c"])
    assert metadatas_of(store, ["b", "c"]) == [{"page": 3}, {"page": "iv"}]


def test_a_value_that_cannot_be_kept_is_refused_by_id_and_key(make):
    store, loop = make("a", [{"text": "x"}]), []
    loop.append(loop)
    before = store.collection.info()
    for key, value, problem in [
        ("text", "\ud83d", "valid Unicode"),
        ("box", {"x": "\ud83d"}, "valid Unicode"),
        ("box", loop, "64 deep"),
        ("box", [["x" * 1000] * 1000] * 10**6, "1,048,576 bytes"),
        ("text", "x" * 2**21, "1,048,576 bytes"),
        ("box", b"\0", "no bytes"),
        ("box", [np.nan], "no NaN"),
        ("box", {1: "a", "1": "b"}, "two keys are the same"),
    ]:
        with pytest.raises(InvalidArgumentError, match=problem) as refusal:
            make("bc", [{"new": 1}, {key: value}])
        assert all(part in str(refusal.value) for part in (repr(key), "for id 'c'")), refusal.value
    assert store.collection.info() == before


@pytest.fixture
def folder(tmp_path):
    """As the store of release 0.2.0 left it."""
    with zipfile.ZipFile(RECORDED / "langchain.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.fixture
def released(folder, embeddings):
    from tensorwire.langchain import TensorwireVectorStore

    with tensorwire.embedded(data_dir=folder) as client:
        yield lambda name: TensorwireVectorStore(client, name, embeddings)


@pytest.mark.parametrize("writer", ["0.2.0", "now"])
def test_a_key_is_found_in_its_field_and_in_json(released, writer):
    store = released("restricted" if writer == "0.2.0" else "new")
    if writer == "now":
        store.add_texts([*RESTRICTED], [*RESTRICTED.values()], ids=[*RESTRICTED])
    public, private = ["absent", "nested", "null"], ["dict", "field", "list"]
    for where, expected in [
        ({"acl": {"$exists": False}}, public),
        ({"acl": {"$not": {"$exists": True}}}, public),
        ({"$not": {"$or": [{"acl": {"$exists": False}}]}}, private),
        ({"acl": {"$exists": False}, "n": 1, "$id": {"$ne": "x"}}, ["absent"]),
        ({"acl": {"$in": ["staff", 2]}}, ["field", "list"]),
        ({"$not": {"acl": {"$in": ["staff", 3]}}}, ["list"]),
        ({"acl.team": "red"}, ["dict"]),
        ({"box.acl": {"$contains": 1}}, ["nested"]),
    ]:
        assert matching(store, where) == expected, where
    assert metadatas_of(store, [*RESTRICTED]) == [*RESTRICTED.values()]
    with pytest.raises(InvalidArgumentError, match="no field 'alc'"):
        matching(store, {"alc": {"$exists": False}})
    with pytest.raises(InvalidArgumentError, match="a where with a condition"):
        store.delete(filter={"$or": [{"acl": {"$exists": False}}, {}]})
    assert store.delete(filter={"acl": {"$exists": False}})
    assert matching(store, None) == private


@pytest.mark.parametrize("name", COLLECTIONS)
def test_a_collection_of_the_release_takes_any_metadata_and_keeps_its_own(released, name):
    store, held = released(name), COLLECTIONS[name]
    assert matching(store, None) == sorted(map(str, held))
    added = [{"page": "iv", "box": {"y": 1}}, {"page": 5}]
    ids = store.add_texts(["x", "y"], added)
    assert store.collection.info().fields["metadata_json"] == "json"
    assert repr(metadatas_of(store, [*held])) == repr([*held.values()])
    assert metadatas_of(store, ids) == added
    assert matching(store, {"page": {"$in": ["iv", 5]}}) == sorted(ids)
    assert matching(store, {"box.y": 1}) == sorted(ids[:1] + ["a"] * (name == "not-json"))


def test_what_the_release_adds_after_the_upgrade_is_found_too(make):
    store = make("ab", [{"acl": "staff"}, {}])
    as_it_writes = {"page_content": ["c"], "metadata_json": ['{"acl": [1, Infinity]}']}
    store.collection.upsert(["c"], [np.ones(16)], fields=as_it_writes)
    assert matching(store, {"acl": {"$exists": False}}) == ["b"]
    assert matching(store, {"acl": {"$contains": 1}}) == ["c"]
    assert metadatas_of(store, ["c"]) == [{"acl": [1, np.inf]}]


def test_a_replica_serves_a_collection_of_the_release_as_far_as_it_can(folder, embeddings):
    from tensorwire.langchain import TensorwireVectorStore

    with Server("--data-dir", folder, "--read-only") as server, server.client() as client:
        store = TensorwireVectorStore(client, "restricted", embeddings)
        assert metadatas_of(store, [*RESTRICTED]) == [*RESTRICTED.values()]
        assert matching(store, {"n": 1}) == ["absent"]
        with pytest.raises(FailedPreconditionError, match="a client that may write"):
            matching(store, {"acl": {"$exists": False}})


@pytest.mark.parametrize("name", ["numbered", "new"])
def test_an_integer_id_and_its_text_are_one(released, name):
    store = released(name)
    assert store.add_texts([*"abc"], ids=[7, "8", np.int64(9)]) == [*"789"]
    assert [each.page_content for each in store.get_by_ids(["7", 8, "word"])] == ["a", "b"]
    assert matching(store, {"$id": {"$in": [7, "9"]}}) == ["7", "9"]
    store.delete([7, "9", "word"])
    assert matching(store, None) == ["8"]
