"""A server on the CUDA back end, whose device copies must follow every write to the store."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product

import numpy as np
import pytest

from tests.backends.cuda.backends import cuda_backend
from tests.store.harness import MIB, nearest, whole_numbers
from tests.support.servers import eventually
from tests.support.service import PATIENCE, Rigged, Watched

# Just enough for a compact copy, which takes 5 MiB beside the rows' 16.
ROWS, FEATURES = 33_000, 128


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def serving(request, tmp_path):
    cuda_backend(request.param)

    @contextmanager
    def start(*flags):
        if request.param == "gpu":
            server = Watched(*flags, backend="cuda")
        else:
            server = Rigged(tmp_path, *flags, backend="cuda", env={"RIG_CUDA": "emulated"})
        with server, server.client(timeout=600) as client:
            yield server, client

    return start


def assert_found(found, queries, corpus, eligible):
    rows = np.flatnonzero(eligible)
    distances, places = nearest(queries, corpus[rows], found.indices.shape[1])
    np.testing.assert_array_equal(found.indices, rows[places])
    np.testing.assert_array_equal(found.distances, distances)


@pytest.mark.parametrize(
    ("limit", "least", "most"),
    [(256, 20, 40), (15, 4, 8), (4, 0, 0)],
    ids=["rows", "codes", "none"],
)
def test_a_masked_search_sees_each_write(serving, rng, limit, least, most):
    corpus, queries = whole_numbers(rng, ROWS, FEATURES), whole_numbers(rng, 2, FEATURES)
    alive = rng.random(ROWS) < 0.9

    def search():
        found = client.knn(queries, "rows", 3, metric="sqeuclidean", mask="alive")
        assert_found(found, queries, corpus, alive)
        return found.indices[:, 0].tolist()

    with serving(f"--device-memory-limit={limit}MiB") as (server, client):
        client.put("rows", corpus)
        client.put("alive", alive)
        search()
        server.until("open_calls", 0)
        assert least * MIB <= server.metric("memory_used_bytes", memory="device") <= most * MIB

        # The first append outgrows the copies, and the second goes into their spare room.
        for step in (2, 1):
            (p := client.pipeline()).append("rows", queries + step)
            p.append("alive", [True, False])
            p.run()
            corpus, alive = np.vstack([corpus, queries + step]), np.append(alive, [True, False])
            assert search()[0] == len(corpus) - 2

        # Values far outside those that the codes were scaled for.
        queries[1] *= 50
        corpus[[7, -2]], alive[7] = queries[::-1], True
        client.set_rows("rows", [7, len(corpus) - 2], queries[::-1])
        client.set_rows("alive", [7], True)
        assert search() == [len(corpus) - 2, 7]

        client.delete("rows")
        client.delete("alive")
        server.settle()


def test_searches_beside_appends_each_see_one_version(serving, rng):
    """Each appended row is nearer to the origin than all before it, so an answer shows which."""
    corpus = whole_numbers(rng, ROWS, FEATURES)
    added = np.arange(6, 0, -1, np.float32)[:, None] * np.eye(1, FEATURES, dtype=np.float32)
    whole, origin = np.vstack([corpus, added]), np.zeros((1, FEATURES), np.float32)
    with serving() as (_, client), ThreadPoolExecutor(6) as pool:
        client.put("rows", corpus)
        calls = []
        for row in added:
            client.append("rows", row[None])
            calls += [
                pool.submit(client.knn, origin, "rows", k, metric="sqeuclidean") for k in (3, 4)
            ]
        for number, call in enumerate(calls):
            found = call.result()
            assert found.indices[0, 0] >= ROWS + number // 2
            assert_found(found, origin, whole, np.arange(len(whole)) <= found.indices[0, 0])


def test_a_collection_is_searched_through_writes_and_compaction(serving, rng):
    """Its ids are the rows of ``vectors``, which ties follow as long as upserts go in order."""
    vectors, queries = whole_numbers(rng, ROWS * 3 // 2, FEATURES), whole_numbers(rng, 2, FEATURES)
    ids, odd = np.arange(len(vectors)), np.arange(len(vectors)) % 2 == 1
    vectors[-2:], alive = queries, ids < ROWS

    def upsert(rows):
        collection.upsert(ids[rows], vectors[rows], fields={"odd": odd[rows]})
        alive[rows] = True

    def search(where, eligible):
        hits, rows = collection.search(queries, 3, where=where), np.flatnonzero(eligible)
        distances, places = nearest(queries, vectors[rows], 3)
        np.testing.assert_array_equal(hits.ids, rows[places])
        np.testing.assert_array_equal(hits.distances, distances)
        return hits

    with serving("--log-level=debug") as (server, client):
        collection = client.create_collection("c", FEATURES, metric="sqeuclidean", dtype="float32")
        upsert(ids < ROWS)
        search(None, alive)
        upsert(ids >= ROWS)
        search({"odd": True}, alive & odd)

        # Dropping the first third moves every other row to a new place.
        collection.delete(ids[: ROWS // 2])
        alive[: ROWS // 2] = False
        eventually(lambda: "compacted 'c'" in server.log, PATIENCE)
        hits = search({"odd": False}, alive & ~odd)
        near = collection.radius_search(queries[:1], hits.distances[0, -1], where={"odd": False})
        assert near.ids[:3].tolist() == hits.ids[0].tolist()

        server.until("open_calls", 0)
        assert server.metric("memory_used_bytes", memory="device") >= 20 * MIB
        client.delete_collection("c")
        server.settle()


@pytest.mark.slow
def test_a_served_search_waits_for_the_device_once(tmp_path, rng):
    corpus = whole_numbers(rng, 300, 16)
    server = Rigged(tmp_path, backend="cuda", env={"RIG_CUDA": "emulated"})
    with server, server.client(timeout=600) as client:
        client.put("rows", corpus)
        collection = client.create_collection("c", 16, dtype="float32")
        collection.upsert(np.arange(300), corpus)
        searches = (lambda x: client.knn(x, "rows", 5), lambda x: collection.search(x, 5))
        # Few enough queries to share a pass, and too many.
        for search, count in product(searches, (1, 40)):
            (tmp_path / "downloads").write_text("")
            search(corpus[:count])
            (wait,) = (tmp_path / "downloads").read_text().splitlines()
            assert wait.split() == [str(count * 5 * size) for size in (4, 8)]
