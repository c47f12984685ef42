"""A search beside `replace_where` or a rename sees the old rows or the new, never a mixture."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from tensorwire import UnavailableError
from tests.store.harness import OnFaultyDisk, serving
from tests.support.servers import eventually


def chunks(edition):
    """Editions differ in length, and share some ids."""
    ids = range(edition % 3, 4 + edition % 5)
    return [{"id": n, "distance": edition + n, "edition": edition} for n in ids]


def upsert(collection, edition, **options):
    rows = chunks(edition)
    ids, vectors = [row["id"] for row in rows], [[row["distance"]] for row in rows]
    collection.upsert(ids, vectors, fields={"edition": [edition] * len(rows)}, **options)


def by_replace_where(client, edition):
    """Gives the one write that changes what is searched."""
    return lambda: upsert(
        client.collection("live"), edition, replace_where={"edition": {"$gte": 0}}
    )


def by_rename(client, edition):
    client.delete_collection("next")
    upsert(client.create_collection("next", 1), edition)
    return lambda: client.rename_collection("next", "live", replace=True)


def edition_in(collection):
    hits = collection.search(np.zeros(1), 20, fields=None).records()
    assert hits == chunks(hits[0]["edition"])
    return hits[0]["edition"]


def test_on_the_writer_and_on_a_replica(tmp_path):
    done = threading.Event()

    def search(client):
        live, seen, commit = client.collection("live"), [0], 0
        while not done.wait(0.002):
            before, commit = commit, live.info().commit
            seen.append(edition_in(live))
            assert commit >= before
        assert seen == sorted(seen)
        return set(seen)

    with (
        serving("--data-dir", tmp_path) as writer,
        serving("--data-dir", tmp_path, "--read-only", "--follow") as replica,
        ThreadPoolExecutor(2) as pool,
    ):
        upsert(live := writer.create_collection("live", 1), 0)
        eventually(lambda: [each for each in replica.list_collections() if each.count])
        followed = replica.collection("live")
        searchers = [pool.submit(search, client) for client in (writer, replica)]
        try:
            for edition in range(1, 41):
                (by_rename if edition % 4 > 1 else by_replace_where)(writer, edition)()
                if edition % 10 == 0:  # A reader waits for its own write.
                    commit = live.info().commit
                    eventually(lambda commit=commit: followed.info().commit >= commit)
                    assert edition_in(followed) == edition
        finally:
            done.set()
        assert all(len(each.result()) > 2 for each in searchers)


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [by_replace_where, by_rename])
def test_after_kill_9(tmp_path, replacing):
    with OnFaultyDisk(tmp_path) as server, server.client() as client:
        upsert(client.create_collection("live", 1), 0)
        write = replacing(client, 1)
        server.cue()
        write()
        steps = len(server.steps)
    edition, commit, outcomes = 1, 0, []
    for step in [*np.linspace(0, steps - 1, 3).astype(int), None]:
        with OnFaultyDisk(tmp_path) as server, server.client() as client:
            live = client.collection("live")
            outcomes.append(edition_in(live) - edition)
            edition += outcomes[-1]
            assert live.info().commit >= commit
            if replacing is by_rename and len(outcomes) > 1:
                assert len(client.list_collections()) == 2 - outcomes[-1]
            if step is not None:
                write, commit = replacing(client, edition + 1), live.info().commit
                server.cue("kill", step)
                with suppress(UnavailableError):
                    while True:  # The first nearly always has that many steps.
                        write()
                        edition += 1
                        write = replacing(client, edition + 1)
                assert server.process.wait() == -signal.SIGKILL
    assert set(outcomes[1:]) == {0, 1}
