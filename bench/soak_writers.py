"""The soak's collection: durable one-row upserts and searches, while compactions run."""

import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

ROWS, FEATURES, TEXT_BYTES = 100_000, 64, 500
WRITERS = 16
# A compaction copies 76 MB, and the next one starts this long after it.
COMPACTION_REST_SECONDS = 1.0
SEARCH_REST_SECONDS = 0.02
GENERATIONS = itertools.count(1)


def vectors_of(ids, generation):
    """Far apart, so that a row is its own nearest neighbour."""
    return np.float32(np.sin(np.outer(ids + 0.5, np.arange(1, FEATURES + 1)) * (generation + 1)))


def upsert(collection, ids, generation):
    fields = {"generation": [generation] * len(ids), "text": ["x" * TEXT_BYTES] * len(ids)}
    collection.upsert(ids, vectors_of(ids, generation), fields=fields)


def filled(client):
    collection = client.create_collection("soaked", FEATURES)
    for ids in np.arange(ROWS).reshape(20, -1):
        upsert(collection, ids, 0)
    return collection


def find(collection, key):
    """Whichever generation of the row it sees, the vector and the fields must be of that one."""
    _, vector, fields = collection.get([key], fields=["generation"], vectors=True)
    assert np.array_equal(vector, vectors_of(np.array([key]), fields["generation"][0]))
    start = time.perf_counter()
    hits = collection.search(vector[0], 10, fields=["generation"])
    seconds = time.perf_counter() - start
    assert (
        hits.distances[0] == 0 or collection.get([key]).fields["generation"] != fields["generation"]
    )
    return seconds


def under_load(collection, writers, seconds):
    """The seconds that each write and each search took, and the number of compactions."""
    stop, last = threading.Event(), {}

    def repeated(step, rest=0.0):
        return [step() for _ in iter(lambda: stop.wait(rest), True)]

    def write(rng, own):
        key, generation = int(rng.integers(ROWS // WRITERS)) * WRITERS + own, next(GENERATIONS)
        start = time.perf_counter()
        upsert(collection, np.array([key]), generation)
        last[key] = generation
        return time.perf_counter() - start

    rng = np.random.default_rng(writers)
    with ThreadPoolExecutor(writers + 2) as pool:
        compactions = pool.submit(repeated, collection.compact, COMPACTION_REST_SECONDS)
        searches = pool.submit(
            repeated, lambda: find(collection, int(rng.integers(ROWS))), SEARCH_REST_SECONDS
        )
        writes = [
            pool.submit(repeated, functools.partial(write, each, own))
            for own, each in enumerate(rng.spawn(writers))
        ]
        time.sleep(seconds)
        stop.set()
    found = collection.get(list(last), fields=["generation"]).fields["generation"]
    assert found.tolist() == list(last.values())
    return (
        [s for each in writes for s in each.result()],
        searches.result(),
        len(compactions.result()),
    )


def report(collection, seconds):
    counts = []
    for writers in (1, WRITERS):
        writes, searches, compactions = under_load(collection, writers, seconds)
        counts.append(len(writes))
        rate = len(writes) / seconds
        print(f"{writers} writers: {rate:,.0f} writes a second, {compactions} compactions")
        for name, times in (("write", writes), ("search", searches)):
            p50, p99 = 1000 * np.percentile(times, [50, 99])
            print(f"  {name}: p50 {p50:.1f} ms, p99 {p99:.1f} ms, {p99 / p50:.1f} times that")
    print(f"{WRITERS} writers do {counts[1] / counts[0]:.1f} times the work of one")
