"""Search in binary embeddings."""

import numpy as np

from bench import neighbors
from bench.workload import Workload
from bench.workloads.search import K, made, queries

ROWS, BYTES = 1_000_000, 48


def random_bytes(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def in_faiss(d):
    import faiss

    index = faiss.IndexBinaryFlat(8 * BYTES)
    index.add(d.corpus)

    def form(use_heap):
        def search():
            index.use_heap = use_heap
            return index.search(d.queries, K)

        return search

    return {"heaps": form(True), "counting": form(False)}


WORKLOADS = [
    Workload(
        name=f"knn, {queries(count)}, packed bits, 1M × {BYTES} bytes",
        section="Search: packed bits",
        stored=("corpus",),
        data=made(random_bytes, count, ROWS, BYTES),
        ours=lambda ops, d: ops.knn(d.queries, d.corpus, K, metric="bit_hamming"),
        peers={"FAISS": in_faiss},
        target=1.2,
        reads=ROWS * BYTES,
        **neighbors.check("bit_hamming", k=K),
    )
    for count in (1, 256)
]
