"""Random calls against a plain dictionary: alone, at once, and through crashes."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import tensorwire
from tensorwire import UnavailableError
from tests.collection.metadata_model import MetadataModel
from tests.collection.model import Model, contents, created, listed
from tests.store.harness import OnFaultyDisk, serving, whole_numbers
from tests.support.servers import eventually
from tests.support.service import Rigged, Watched

slow = pytest.mark.slow


@pytest.mark.parametrize("id_type", [str, int])
@pytest.mark.parametrize("writes", [25, pytest.param(300, marks=slow)])
def test_every_read_is_that_of_a_dictionary(both, id_type, writes):
    model = Model(np.random.default_rng([writes, id_type is int]), 96, id_type=id_type)
    collection, standing = created(both, model), []
    for step in range(writes):
        model.check(collection)
        model.some_write(most=3 if step % 200 > 90 else 60)(collection)
        # A filter that was used before starts from the mask that it had then.
        standing = [*standing, model.some_filter()][-3:] if step % 5 == 0 else standing
        for where in standing:
            assert collection.get(where=where, fields=()).ids.tolist() == sorted(
                model.matching(where)
            )
    both.delete_collection("c")


def with_metadata(model, writes):
    """Gives the number of filters that matched some rows, and not all."""
    standing, telling = [], 0
    for _ in range(writes):
        fields = model.fields.copy()
        model.write()
        model.check_rows()
        standing = [*(standing[-2:] if fields <= model.fields else ()), model.some_filter()]
        for where in (*standing, model.some_filter(0), model.some_filter(0)):
            telling += 0 < len(model.check_filter(where)) < len(model.rows)
    return telling


def test_metadata_is_that_of_dictionaries_through_both_clients(both):
    model = MetadataModel(random.Random(0), both.create_collection("c", 1))
    assert with_metadata(model, 40) > 40
    both.delete_collection("c")


@pytest.mark.parametrize("lives", [3, pytest.param(15, marks=slow)])
def test_metadata_is_that_of_dictionaries_through_restarts(tmp_path, lives):
    model, commit, telling = None, 0, 0
    for _ in range(lives):
        with tensorwire.embedded(data_dir=tmp_path) as client:
            collection = client.collection("c") if model else client.create_collection("c", 1)
            model = model or MetadataModel(random.Random(lives), collection)
            model.collection = collection
            assert collection.info().commit >= commit
            model.check_rows()
            telling += with_metadata(model, 20)
            commit = collection.info().commit
    assert telling > 20 * lives


@pytest.mark.parametrize("lives", [2, pytest.param(25, marks=slow)])
def test_through_kill_9_restarts_and_compaction(tmp_path, lives):
    rng = np.random.default_rng(17)
    model = before = Model(rng, 256)
    outcomes, compactions = set(), 0
    for _ in range(lives):
        with OnFaultyDisk(tmp_path, "--log-level=debug") as server, server.client() as client:
            collection = created(client, model, exist_ok=True)
            found = contents(collection)
            assert found in (model.contents(), before.contents())
            outcomes.add(found == model.contents())
            model = model if found == model.contents() else before
            for _ in range(12):
                model.some_write()(collection)
            model.check(collection)
            # It strikes in a write, or in the compaction after one.
            server.cue("kill", rng.integers(90))
            with suppress(UnavailableError):
                while True:
                    before = model.copy()
                    model.some_write()(collection)
            assert server.process.wait() == -signal.SIGKILL
            compactions += server.log.count("compacted 'c'")
    assert compactions
    assert lives == 2 or outcomes == {False, True}


@pytest.mark.parametrize("writes", [25, pytest.param(400, marks=slow)])
def test_with_writers_and_searchers_at_once_each_answer_is_of_one_state(tmp_path, writes):
    """Two writers share a collection. Each has its own ids, and so its own series of states."""
    models = [Model(np.random.default_rng(seed), 256) for seed in range(2)]
    query, done = whole_numbers(np.random.default_rng(3), 256), threading.Event()

    def answer(model):
        rank = model.ranked(query, model.rows)[:20]
        return rank, [model.rows[key].get("number") for _, key in rank]

    def write(owner):
        model = models[owner]
        for _ in range(writes):
            send = model.some_write()
            states[owner].append(answer(model))
            send(Owned(collection, owner))
            acknowledged[owner] += 1

    def search(owner):
        seen = set()
        while not done.is_set():
            first = acknowledged[owner]
            hits = collection.search(query, 20, where={"owner": owner}, fields=["number"])
            pairs = list(zip(hits.distances, hits.ids, strict=True))
            assert (pairs, listed(hits.fields)["number"]) in states[owner][first:]
            seen.add(first)
        return seen

    flags = "--data-dir", tmp_path, "--log-level=debug"
    with Watched(*flags) as server, server.client() as client, ThreadPoolExecutor(6) as pool:
        collection = created(client, models[0])
        collection.upsert(["first"], [query], fields={"owner": [None], "number": [None]})
        for owner, model in enumerate(models):
            model.ids = [f"{owner}{key}" for key in model.ids]
        states, acknowledged = [[answer(model)] for model in models], [0, 0]
        searchers = [pool.submit(search, owner) for owner in (0, 0, 1, 1)]
        try:
            list(pool.map(write, (0, 1)))
        finally:
            done.set()
        assert all(len(each.result()) > 1 for each in searchers)
        eventually(lambda: "compacted 'c'" in server.log)
        assert server.metric("calls_total", status="UNAVAILABLE") == 0  # No call was retried.


class Owned:
    """The writes of one writer, kept to the rows that it owns."""

    def __init__(self, collection, owner):
        self.collection, self.owner, self.update = collection, owner, collection.update

    def upsert(self, ids, vectors, fields):
        self.collection.upsert(ids, vectors, fields=fields | {"owner": [self.owner] * len(ids)})

    def delete(self, ids, where):
        return self.collection.delete(ids, where={"$and": [{"owner": self.owner}, where or {}]})


def test_many_small_writes_are_merged_and_no_answer_changes(tmp_path, rng):
    model = Model(rng, 4, ids=5000)
    with serving("--data-dir", tmp_path, "--log-level=debug") as client:
        collection = created(client, model)
        for _ in range(100):
            model.some_write(most=3)(collection)
        for _ in range(5):
            model.check(collection)


@slow
def test_on_the_emulated_gpu(tmp_path, rng):
    model = Model(rng, 8, ids=30)
    with (
        Rigged(tmp_path, backend="cuda", env={"RIG_CUDA": "emulated"}) as server,
        server.client() as client,
    ):
        collection = created(client, model)
        for _ in range(12):
            model.some_write(most=20)(collection)
            model.check(collection)
        model.check_searches(collection, None, self_search=True)
        assert client.info().backend == "cuda"
