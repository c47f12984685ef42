"""Compaction changes no answer, lets writes go on, and leaves no deleted value in any file."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire
from tensorwire import NotFoundError
from tensorwire_server.collection import compaction
from tensorwire_server.store.store import Store
from tests.collection.test_storage import FORMAT_2
from tests.store.harness import MIB, serving
from tests.support.servers import eventually

SECRET = "a text that has to go"


def opened(folder=None, **settings):
    return tensorwire.embedded(data_dir=folder, backend="numpy", **settings)


def held(collection):
    """Each row, in order of upsert, as all are equally near to a query of zeros."""
    hits = collection.search(np.zeros(2), max(collection.count(), 1), fields=None)
    vectors = collection.get(hits.ids, vectors=True).vectors
    return collection.info().fields, hits.records(), vectors.tolist()


def on_disk(folder, text):
    try:
        return any(text.encode() in path.read_bytes() for path in folder.iterdir())
    except FileNotFoundError:  # A draft.
        return True


def some_write(rng):
    ids = [f"row {n}" for n in rng.integers(0, 60, rng.integers(1, 9))]
    values = rng.integers(0, 5, len(ids))
    vectors = np.stack([values, 9 - values], 1)
    some = {"$id": {"$in": ids}}

    def drop_and_add(collection):
        collection.declare_fields({"x": "float"})
        collection.drop_field("x")
        collection.update(fields={"x": 1}, where=some)

    return rng.choice([
        lambda c: c.upsert(ids, vectors, fields={"n": values, "text": ids}),
        lambda c: c.upsert(ids, vectors, fields={"x": values}),
        lambda c: c.upsert(ids, vectors, fields={"x": values + 0.5}),
        lambda c: c.update(fields={"text": None, "n": 7}, where=some),
        lambda c: c.delete(ids),
        drop_and_add,
    ])  # fmt: skip


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_writes_go_on_between_its_rounds_and_none_is_lost(tmp_path, monkeypatch, seed, persistent):
    rng, sync, rounds = np.random.default_rng(seed), compaction._Copy.sync, []

    def write(count):
        for each in [some_write(rng) for _ in range(count)]:
            each(compacted), each(untouched)

    def between_rounds(copy):
        rounds.append(write(2))
        sync(copy)

    monkeypatch.setattr(compaction._Copy, "sync", between_rounds)
    monkeypatch.setattr(compaction, "LAST_ROUND_BYTES", -1)
    monkeypatch.setattr(compaction, "MAX_ROUNDS", 3)
    with opened(tmp_path) as client:
        compacted = client.create_collection("c", 2, p=1, persistent=persistent)
        untouched = client.create_collection("other", 2, p=1, persistent=False)
        for _ in range(3):
            write(12)
            compacted.compact()
            assert held(compacted) == (expected := held(untouched))
        assert len(rounds) >= 6
    with opened(tmp_path) as client:
        assert not persistent or held(client.collection("c")) == expected


def test_it_gives_up_a_collection_that_is_deleted_meanwhile(tmp_path, monkeypatch):
    with opened(tmp_path) as client:
        collection = client.create_collection("c", 1)
        collection.upsert([1, 1], [[1], [2]])
        monkeypatch.setattr(compaction._Copy, "sync", lambda _: client.delete_collection("c"))
        with pytest.raises(NotFoundError):
            collection.compact()
        assert client.info().memory_used == 0
    assert not [*tmp_path.glob("*.npy"), *tmp_path.glob("*.tmp")]


REMOVALS = {
    "delete": lambda collection: collection.delete([1]),
    "upsert": lambda collection: collection.upsert([1], [[1]]),
    "update": lambda collection: collection.update([1], {"text": ["other"]}),
    "drop_field": lambda collection: collection.drop_field("text"),
}


def with_a_secret(client):
    collection = client.create_collection("c", 1)
    collection.upsert([1, 2], [[1], [2]], fields={"text": [SECRET, None], "n": [1, 2]})
    return collection


@pytest.mark.parametrize("removal", REMOVALS)
def test_compact_returns_once_no_file_has_the_text(tmp_path, removal):
    with opened(tmp_path) as client:
        REMOVALS[removal](collection := with_a_secret(client))
        commit = collection.info().commit
        assert on_disk(tmp_path, SECRET)
        collection.compact()
        assert not on_disk(tmp_path, SECRET)
        assert (collection.info().commit, collection.count(where={"n": 2})) == (commit, 1)


def test_a_dropped_field_that_had_no_value_leaves_the_disk_too(tmp_path):
    with opened(tmp_path) as client:
        collection = client.create_collection("c", 1, fields={"diagnosis": "string"})
        collection.drop_field("diagnosis")
        assert on_disk(tmp_path, "diagnosis")
        collection.compact()
        assert not on_disk(tmp_path, "diagnosis")


def test_text_that_is_deleted_just_as_it_begins_is_purged_later(tmp_path, monkeypatch):
    catch_up = compaction._Copy.catch_up

    def after_a_delete(copy):
        monkeypatch.undo()
        collection.delete([1])
        return catch_up(copy)

    with opened(tmp_path) as client:
        (collection := with_a_secret(client)).update([2], {"n": [3]})
        monkeypatch.setattr(compaction._Copy, "catch_up", after_a_delete)
        collection.compact()
    with opened(tmp_path, purge_after=0.01):
        eventually(lambda: not on_disk(tmp_path, SECRET))


def test_deleted_text_goes_within_purge_after(tmp_path):
    with serving("--data-dir", tmp_path, "--purge-after=0.2") as client:
        with_a_secret(client).delete([1])
        eventually(lambda: not on_disk(tmp_path, SECRET))


def test_a_restart_does_not_start_that_time_again(tmp_path, monkeypatch):
    with monkeypatch.context() as clock, opened(tmp_path) as client:
        clock.setattr(time, "time", lambda now=time.time: now() - 3600)
        with_a_secret(client).delete([1])
    assert on_disk(tmp_path, SECRET)
    with opened(tmp_path):
        eventually(lambda: not on_disk(tmp_path, SECRET))


def test_the_deleted_rows_of_format_2_go_at_once(tmp_path):
    folder = shutil.copytree(FORMAT_2, tmp_path / "data")
    assert len(np.load(folder / "docs@vectors.npy")) > 2
    with opened(folder):
        eventually(lambda: len(np.load(folder / "docs@vectors.npy")) == 2)


def test_vectors_with_no_file_and_no_room_for_a_copy_move_up_in_place(rng):
    vectors, ids = rng.random((20_000, 256), np.float32), np.arange(20_000)
    with opened(memory_limit=32 * MIB) as client, ThreadPoolExecutor(1) as beside:
        collection = client.create_collection("c", 256)
        for some in np.split(ids, 20):
            collection.upsert(some, vectors[some])
        searches = beside.map(lambda n: collection.search(vectors[n], 1).ids[0], ids[1::2000])
        collection.delete(ids[::5])
        collection.compact()
        assert [*searches] == ids[1::2000].tolist()
        assert client.info().memory_used < 0.85 * vectors.nbytes
        kept = ids[ids % 5 > 0][::7]
        np.testing.assert_array_equal(collection.get(kept, vectors=True).vectors, vectors[kept])


def test_moving_up_in_place_waits_for_no_search_that_waits_for_it(monkeypatch):
    """The search waits for an update of "t", that for an upsert of "t", and that for the turn."""
    stage, calls = compaction._Copy.stage, []

    def with_the_turn(copy):
        lines = copy._store.readers._lines
        for call in (
            lambda: collection.upsert([3], "t", timeout=20),
            lambda: client.set_rows("t", [0], [[2]], timeout=20),
            lambda: collection.search("t", 1, timeout=20),
        ):
            calls.append(pool.submit(call))
            eventually(lambda: len(lines.get("t", ())) == len(calls))
        stage(copy)

    with opened() as client, ThreadPoolExecutor(3) as pool:
        collection = client.create_collection("c", 1)
        collection.upsert([1, 1, 2], [[0], [1], [2]])
        client.put("t", [[3.0]])
        monkeypatch.setattr(Store, "spare_bytes", 0)
        monkeypatch.setattr(compaction._Copy, "stage", with_the_turn)
        collection.compact()
        assert [call.exception() for call in calls] == [None] * 3
        assert calls[2].result().distances.tolist() == [[0]]
