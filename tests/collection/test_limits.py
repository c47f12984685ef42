"""Whatever a server has accepted, it can load again, search, delete and compact."""

import contextlib
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire import ResourceExhaustedError, TensorwireError, UnavailableError
from tensorwire_server.collection import compaction, where
from tensorwire_server.core.budget import Claim
from tensorwire_server.store import room
from tests.collection.test_compaction import opened
from tests.store.harness import MIB, refused, serving
from tests.support.servers import eventually
from tests.support.small_disk import fill, small_disk

DIM = 64


def idle_bytes(client):
    """With all that collections import and load."""
    rows = Rows(client.create_collection("idle", DIM)).upsert(np.arange(500), 10)
    rows.delete([0])
    rows.collection.compact()
    rows.check()
    client.delete_collection("idle")
    return client.server.resident_bytes()


class Rows:
    """A collection beside a dictionary of each id's generation, from which its row follows."""

    def __init__(self, collection):
        self.collection, self.known, self.generation = collection, {}, 0

    def upsert(self, ids, length):
        self.generation += 1
        generation = self.generation
        vectors = np.zeros((len(ids), DIM), np.float32)
        vectors[:, 0], vectors[:, 1] = ids, generation
        texts = [f"{n} {generation} ".ljust(length, ".") for n in ids]
        self.collection.upsert(ids, vectors, fields={"text": texts, "g": [generation] * len(ids)})
        self.known |= dict.fromkeys(ids.tolist(), generation)
        return self

    def delete(self, ids):
        assert self.collection.delete(ids) == len(ids)
        for each in ids:
            del self.known[each]

    def seen(self, collection=None):
        ids, _, fields = (collection or self.collection).get(fields=["g"])
        return dict(zip(ids.tolist(), fields["g"].tolist(), strict=True))

    def check(self, collection=None):
        assert self.seen(collection) == self.known
        for key, generation in [*self.known.items()][:: len(self.known) // 3 + 1]:
            query = np.pad([key, generation], (0, DIM - 2))
            hits = (collection or self.collection).search(query, 1, fields=["text"])
            assert (hits.ids[0], hits.distances[0]) == (key, 0)
            assert hits.fields["text"][0].startswith(f"{key} {generation} ")


def follows(replica, rows):
    with contextlib.suppress(TensorwireError):
        return rows.seen(replica.collection("c")) == rows.known


def killed_in_a_write(client, rows, rng, ids, length):
    """Gives the two states that may be found afterwards."""
    before, killer = rows.known.copy(), threading.Timer(rng.random() / 10, client.server.kill)
    killer.start()
    with contextlib.suppress(UnavailableError, ResourceExhaustedError):
        while True:
            rows.upsert(ids, length)
            before = rows.known.copy()
    killer.join()
    return before, before | dict.fromkeys(ids.tolist(), rows.generation)


@pytest.mark.parametrize(
    ("reason", "disk", "persistent", "lives"),
    [
        ("MEMORY_LIMIT", 300 * MIB, True, 2),
        ("DISK_FULL", 32 * MIB, True, 2),
        ("MEMORY_LIMIT", 8 * MIB, False, 1),
        pytest.param("MEMORY_LIMIT", 300 * MIB, True, 4, marks=pytest.mark.slow),
    ],
)
def test_a_full_server_against_a_dictionary(tmp_path, reason, disk, persistent, lives):
    rng, limit, rows, count = np.random.default_rng(lives), 96 * MIB, Rows(None), 800
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(small_disk(tmp_path, disk)) / "data"
        flags, replica, possible = ("--data-dir", folder, f"--memory-limit={limit}"), None, [{}]
        for life in range(lives):
            with serving(*flags) as client:
                if life == 0:
                    idle = idle_bytes(client)
                    client.create_collection("c", DIM, persistent=persistent)
                    replica = persistent and stack.enter_context(
                        serving(*flags, "--read-only", "--follow")
                    )
                rows.collection = client.collection("c")
                rows.known, refusals = rows.seen() if life else {}, 0
                assert rows.known in possible
                while refusals < 3:
                    length, first = int(rng.choice([1000, 2000])), max(rows.known, default=0) + 1
                    replaces = rows.known and rng.random() < 0.3
                    ids = (
                        rng.choice([*rows.known], count)
                        if replaces
                        else np.arange(first, first + count)
                    )
                    try:
                        rows.upsert(ids, length)
                    except ResourceExhaustedError as error:
                        assert error.reason == reason  # noqa: PT017
                        refusals += 1
                        rows.check()
                        rows.delete(rng.choice([*rows.known], 3 * count, replace=False).tolist())
                        rows.upsert(ids, length)
                rows.collection.compact()
                rows.check()
                if replica:
                    eventually(functools.partial(follows, replica, rows))
                    rows.check(replica.collection("c"))
                assert len(rows.known) * 1500 > (
                    limit / 2 if reason == "MEMORY_LIMIT" else disk / 5
                )
                for each in filter(None, (client, replica)):
                    assert each.server.peak_resident_bytes() < idle + 1.2 * limit
                    assert " error " not in each.server.log
                possible = killed_in_a_write(client, rows, rng, ids, length)


def test_deleting_works_on_a_disk_that_another_program_has_filled(tmp_path):
    with small_disk(tmp_path, 12 * MIB) as disk, serving("--data-dir", disk / "data") as client:
        rows = Rows(client.create_collection("c", DIM)).upsert(np.arange(2000), 1300)
        for key in range(20):
            fill(disk)
            with refused(ResourceExhaustedError, "in the data folder", "DISK_FULL"):
                rows.upsert(np.array([key]), 300)
            rows.delete([key])
        rows.check()
        client.delete_collection("c")
        Rows(client.create_collection("c", DIM)).upsert(np.arange(5), 10).check()


def test_tensors_cannot_take_the_room_that_a_collection_needs():
    with serving("--memory-limit=32MiB") as client:
        rows = Rows(client.create_collection("c", DIM)).upsert(np.arange(2000), 100)
        with refused(ResourceExhaustedError, "kept for searching, deleting and compacting"):
            for n in range(32):
                client.put(f"tensor{n}", np.zeros(MIB, np.uint8))
        rows.check()
        rows.delete(list(range(1000)))
        rows.collection.compact()
        rows.check()


def test_vectors_give_way_to_a_large_call_and_come_back(tmp_path):
    with serving("--data-dir", tmp_path, "--memory-limit=48MiB") as client:
        collection = client.create_collection("c", 1024)
        for ids in np.arange(6000).reshape(-1, 500):
            collection.upsert(ids, np.ones((500, 1024), np.float32))
        with refused(ResourceExhaustedError, "the limit is 50,331,648 bytes"):
            client.max_abs(np.zeros(48 * MIB, np.uint8))
        assert client.info().memory_used > 23 * MIB
        assert client.max_abs(np.zeros(28 * MIB, np.uint8)) == 0
        eventually(lambda: "its rows stay in its file" in client.server.log)
        eventually(lambda: "is in memory again" in client.server.log)
        assert client.info().memory_used > 23 * MIB
        assert collection.search(np.ones(1024), 2).ids.tolist() == [0, 1]


def test_a_reply_is_refused_before_it_is_built():
    with serving("--memory-limit=256MiB") as client:
        collection = client.create_collection("c", 1)
        collection.upsert([1], [[1]], fields={f"f{n}": ["x" * 1_000_000] for n in range(12)})
        collection.get([1])
        before = client.server.peak_resident_bytes()
        for repeats in (20, 128):
            with refused(ResourceExhaustedError, "needs|may take"):
                collection.search(np.ones((repeats, 1)), 1, fields=None)
        assert client.server.peak_resident_bytes() < before + 16 * MIB


@pytest.mark.slow
def test_a_million_rows_that_fill_the_budget_are_usable_after_a_restart(tmp_path, rng):
    flags, vectors = (
        ("--data-dir", tmp_path, "--memory-limit=320MiB"),
        rng.random((50_000, DIM), "f4"),
    )
    with serving(*flags) as client:
        collection = client.create_collection("c", DIM)
        for ids in np.arange(1_000_000).reshape(20, -1):
            collection.upsert(ids, vectors)
    with serving(*flags) as client:
        collection = client.collection("c")
        assert collection.get([7, 999_999]).ids.tolist() == [7, 999_999]
        collection.upsert([7], np.full((1, DIM), 9))
        assert collection.delete(where={"$id": {"$gte": 100_000}}) == 900_000
        collection.compact()
        assert collection.search(np.full(DIM, 9), 1).ids.tolist() == [7]


@pytest.mark.slow
def test_sixteen_writers_replace_rows_that_take_two_thirds_of_the_budget(tmp_path):
    limit, count = 192 * MIB, 120_000

    def replace(ids):
        own = Rows(collection)
        for some in [*ids.reshape(-1, 250)] * 3:
            own.upsert(some, 1000)
        return own.known

    with serving("--data-dir", tmp_path, f"--memory-limit={limit}") as client:
        idle, collection = idle_bytes(client), client.create_collection("c", DIM)
        with ThreadPoolExecutor(16) as pool:
            rows = Rows(collection)
            for known in pool.map(replace, np.arange(count).reshape(16, -1)):
                rows.known |= known
        rows.check()
        assert client.server.peak_resident_bytes() < idle + 1.2 * limit


def with_text(collection, megabytes):
    for ids in np.arange(megabytes * 1000).reshape(-1, 250):
        collection.upsert(ids, np.ones((250, 1)), fields={"text": ["x" * 1000] * 250})
    return collection


def test_a_log_that_once_held_more_still_loads_beside_a_collection_that_grew(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "STALE_SHARE", 2)
    with opened(tmp_path, memory_limit=32 * MIB) as client:
        with_text(client.create_collection("shrunk", 1), 16).delete(where={"$id": {"$gt": 0}})
        eventually(lambda: client.info().memory_used < 2 * MIB)
        with_text(client.create_collection("grown", 1), 19)
    with opened(tmp_path, memory_limit=32 * MIB) as client:
        assert [client.collection(name).count() for name in ("grown", "shrunk")] == [19_000, 1]


def test_a_start_keeps_no_values_of_deleted_rows(tmp_path):
    with opened(tmp_path) as client:
        with_text(client.create_collection("c", 1), 2).delete(np.arange(200))
    with opened(tmp_path) as client:
        assert client.info().memory_used < 2_000_000


def test_a_full_server_can_delete_by_a_filter_among_many_rows(monkeypatch):
    """On a small scale, what happens once the rows are so many that the fixed room is little."""
    monkeypatch.setattr(room, "WORKING_BYTES", MIB)
    monkeypatch.setattr(where, "SCANNED_ROWS", 1 << 12)
    with opened(memory_limit=64 * MIB) as client:
        collection, count = client.create_collection("c", 1, dtype="int8"), 0
        for step in (50_000, 2000):
            with contextlib.suppress(ResourceExhaustedError):
                while True:
                    collection.upsert(np.arange(count, count + step), np.ones((step, 1), "int8"))
                    count += step
        assert count > 800_000
        assert collection.delete(where={"$id": {"$lt": 10}}) == 10


@pytest.mark.parametrize(("limit", "share"), [(110 * MIB, 1), (56 * MIB, 0.8)])
def test_a_replica_reads_a_compacted_log_within_its_limit(tmp_path, monkeypatch, limit, share):
    """It has room for the fields twice and not the vectors, or not even for the fields."""
    insist, shares = Claim.insist, []

    def is_current():
        with contextlib.suppress(UnavailableError):
            return replica.collection("c").count() == 29_998

    def noting(claim, nbytes):
        insist(claim, nbytes)
        shares.append(claim.budget.used / claim.budget.limit)

    monkeypatch.setattr(room, "WORKING_BYTES", MIB)
    with opened(tmp_path) as writer:
        collection = writer.create_collection("c", 256)
        for ids in np.arange(30_000).reshape(-1, 5000):
            collection.upsert(ids, np.ones((5000, 256), "f4"), fields={"t": ["x" * 1000] * 5000})
        with opened(tmp_path, read_only=True, follow=True, memory_limit=limit) as replica:
            monkeypatch.setattr(Claim, "insist", noting)
            collection.delete([0])
            collection.compact()
            collection.delete([1])
            eventually(is_current)
    assert max(shares) <= share
