"""The space of replaced and deleted rows comes back, and reclaiming it stays inside the budget."""

import numpy as np
import pytest

from tensorwire import ResourceExhaustedError
from tests.store.harness import MIB, serving
from tests.support.servers import eventually

IDS = np.arange(2000)


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.npy"))


def one_in_ten(ids, length):
    return ["x" * (1 if n % 10 else length) for n in ids]


@pytest.mark.parametrize("rows", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_after_ten_replacements_disk_and_memory_are_within_twice_the_live_size(tmp_path, rng, rows):
    ids = np.array([f"document {n}" for n in range(rows)])
    with serving("--data-dir", tmp_path) as client:
        collection = client.create_collection("c", 64)
        for turn in range(11):
            texts = [f"{turn} {'word ' * 20}"] * (rows // 10)
            for some in np.split(rng.permutation(ids), 10):
                collection.upsert(some, rng.random((len(some), 64)), fields={"text": texts})
        live = rows * (4 * 64 + len(ids[0]) + len(texts[0]))
        eventually(lambda: max(disk_bytes(tmp_path), client.info().memory_used) < 2 * live)
        assert collection.count(where={"text": texts[0]}) == collection.count() == rows


@pytest.mark.parametrize(
    "free",
    [
        lambda collection: collection.delete(IDS[::10]),
        lambda collection: collection.update(IDS[::10], {"text": [None] * 200}),
        lambda collection: collection.upsert(IDS[::10], np.ones((200, 1))),
    ],
    ids=["delete", "update", "upsert"],
)
def test_the_space_of_a_few_large_rows_is_reclaimed(client, free):
    idle, collection = client.info().memory_used, client.create_collection("uneven", 1)
    collection.upsert(IDS, IDS[:, None], fields={"text": one_in_ten(IDS, 10_000)})
    free(collection)
    eventually(lambda: client.info().memory_used - idle < MIB // 4)
    assert collection.count(where={"text": "x"}) == 1800
    client.delete_collection("uneven")


def test_a_tensor_gets_the_memory_that_a_compaction_frees():
    piece = np.ones(MIB // 4, np.uint8)
    with serving("--memory-limit=32MiB") as client:
        collection = client.create_collection("c", 1024)
        for ids in IDS.reshape(10, -1):
            collection.upsert(ids, np.ones((200, 1024), np.float32))
        with pytest.raises(ResourceExhaustedError, match="kept for searching"):
            [client.put(f"t{n}", piece) for n in range(128)]
        collection.delete(IDS[:400])  # Too few for a compaction in the background.
        client.put("more", piece)


@pytest.mark.slow
def test_compacting_rows_of_uneven_size_stays_inside_the_budget():
    limit = 256 * MIB
    with serving(f"--memory-limit={limit}", "--log-level=debug") as client:
        collection = client.create_collection("c", 1)
        collection.upsert([0], [[0]])
        idle = client.server.resident_bytes()
        for ids in np.arange(40_000).reshape(-1, 1000):
            collection.upsert(ids, np.ones((1000, 1)), fields={"text": one_in_ten(ids, 20_000)})
        collection.delete(where={"$or": [{"text": "x"}, {"$id": {"$lt": 12_000}}]})
        eventually(lambda: client.info().memory_used < 60 * MIB)
        assert client.server.peak_resident_bytes() < idle + limit
