"""Writes that wait for the same collection share a commit, and stay apart in all else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire
from tensorwire import DeadlineExceededError, InvalidArgumentError, NotFoundError
from tensorwire_server.engine.sharing import SharedPasses
from tensorwire_server.store.disk.folder import Folder
from tests.support.servers import eventually


@pytest.fixture
def together(tmp_path, monkeypatch):
    """Has writes queue in order behind a commit. Gives their futures, and how many commits."""
    commit, wait, commits, waiting = Folder.commit, SharedPasses._wait, [], []
    go = threading.Event()

    def held_up(*arguments):
        commits.append(None)
        go.wait()
        return commit(*arguments)

    def run(*writes):
        monkeypatch.setattr(Folder, "commit", held_up)
        monkeypatch.setattr(SharedPasses, "_wait", lambda *a: (waiting.append(None), wait(*a)))
        with ThreadPoolExecutor(len(writes) + 1) as pool:
            pool.submit(collection.upsert, ["first"], [[0]], fields={"n": [0]})
            futures, _ = [], eventually(lambda: commits)
            for write in writes:
                futures.append(pool.submit(write, collection))
                eventually(lambda: len(waiting) == len(futures))
            run.before_going(futures)
            go.set()
        return futures, len(commits) - 1

    def stored():
        with tensorwire.embedded(data_dir=tmp_path, read_only=True, backend="numpy") as reader:
            rows = reader.collection("c").get(vectors=True)
        assert rows.records() == collection.get(vectors=True).records()
        return {
            key: (vector[0], n)
            for key, vector, n in zip(
                rows.ids, rows.vectors, rows.fields["n"].tolist(), strict=True
            )
        }

    with tensorwire.embedded(data_dir=tmp_path, backend="numpy") as client:
        collection = client.create_collection("c", 1, dtype="int8")
        run.before_going, run.stored = lambda futures: None, stored
        yield run


def test_they_take_one_commit_and_each_sees_those_before_it(together):
    futures, commits = together(
        lambda c: c.upsert(["a", "b"], [[1], [2]], fields={"n": [1, 2]}),
        lambda c: c.upsert(["a"], [[3]]),
        lambda c: c.update(["b"], {"n": [2.5]}),
        lambda c: c.upsert(["c", "d"], [[4], [5]], fields={"n": [4, 5]}),
        lambda c: c.delete(where={"n": {"$in": [0, 5]}}),
    )
    assert ([each.result() for each in futures], commits) == ([None, None, 1, None, 2], 1)
    assert together.stored() == {"a": (3, None), "b": (2, 2.5), "c": (4, 4)}


def test_one_that_fails_leaves_nothing_and_fails_no_other(together):
    futures, commits = together(
        lambda c: c.upsert(["a"], [[300]], fields={"n": [1]}),
        lambda c: c.upsert(["b"], [[2]], fields={"n": [2]}),
        lambda c: c.update(["b", "missing"], {"n": [9, 9]}),
        lambda c: c.upsert(["c"], [[3]], fields={"n": [0.5]}, replace_where={"typo": 1}),
        lambda c: c.upsert(["d"], [[4]]),
    )
    errors = [type(each.exception()) for each in futures]
    assert errors == [
        InvalidArgumentError,
        type(None),
        NotFoundError,
        InvalidArgumentError,
        type(None),
    ]
    assert (together.stored(), commits) == ({"first": (0, 0), "b": (2, 2), "d": (4, None)}, 1)


def test_one_whose_deadline_passes_in_the_queue_is_not_made(together):
    together.before_going = lambda futures: futures[0].exception()
    futures, _ = together(
        lambda c: c.upsert(["late"], [[1]], timeout=0.5), lambda c: c.upsert(["b"], [[2]])
    )
    assert [type(each.exception()) for each in futures] == [DeadlineExceededError, type(None)]
    assert together.stored() == {"first": (0, 0), "b": (2, None)}


def test_small_upserts_do_not_rewrite_a_large_log(tmp_path):
    with tensorwire.embedded(data_dir=tmp_path, backend="numpy") as client:
        collection, log = client.create_collection("c", 1), tmp_path / "c@log.npy"
        collection.upsert(np.arange(4000), np.ones((4000, 1)), fields={"text": ["x" * 999] * 4000})
        with log.open() as original:  # Held, so that no other file can get its number.
            for n in range(4000, 4200):
                collection.upsert([n], [[n]], fields={"text": ["small"]})
            assert log.samefile(f"/dev/fd/{original.fileno()}")
