"""Two million rows. Work is counted in bytes written, since no test is timed."""

import numpy as np
import psutil
import pytest

from tests.store.harness import MIB, nearest, serving, whole_numbers

ROWS, BATCH, LIMIT = 2_000_000, 100_000, 512 * MIB


def bytes_written(client):
    return psutil.Process(client.server.process.pid).io_counters().write_chars


@pytest.mark.slow
def test_two_million_rows_stay_inside_the_budget_and_a_small_upsert_stays_small(tmp_path, rng):
    vectors = whole_numbers(rng, ROWS, 16)
    flags = "--data-dir", tmp_path, f"--memory-limit={LIMIT}"

    def upsert(numbers):
        fields = {"text": [f"the text of document {n}, in a few words" for n in numbers]}
        ids = [f"document-{n}" for n in numbers]
        collection.upsert(ids, vectors[numbers], fields=fields | {"rest": numbers % 100})

    def check():
        assert collection.count() == ROWS
        hits = collection.search(vectors[:2], 5, where={"rest": 7}, fields=["text"])
        distances, places = nearest(vectors[:2], vectors[7::100], 5)
        assert hits.distances.tolist() == distances.tolist()
        assert hits.ids[0].tolist() == [f"document-{7 + 100 * n}" for n in places[0]]
        assert collection.get(limit=2, after="document-999998").ids.tolist() == ["document-999999"]
        before = bytes_written(client)
        upsert(np.arange(0, 1000, 100))
        assert bytes_written(client) - before < 16 << 10
        assert client.info().memory_used < LIMIT
        assert client.server.peak_resident_bytes() < empty + LIMIT

    with serving(*flags) as client:
        collection = client.create_collection("c", 16, metric="sqeuclidean", dtype="float32")
        upsert(np.arange(1))
        empty = client.server.resident_bytes()
        for numbers in np.arange(ROWS).reshape(-1, BATCH):
            upsert(numbers)
        assert bytes_written(client) < 1.1 * sum(path.stat().st_size for path in tmp_path.iterdir())
        check()
    with serving(*flags) as client:
        collection = client.collection("c")
        check()
