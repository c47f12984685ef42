"""Exact search of a stored corpus, through a real client and server."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tests.benchmarks import hnsw, neighbors
from tests.benchmarks.data import clustered, gaussian, sentence_embeddings, shifted
from tests.benchmarks.embeddings import HELD_OUT
from tests.benchmarks.search_peers import (
    faiss_within,
    in_faiss,
    in_numpy,
    in_panorama,
    peer,
    stacked,
)
from tests.benchmarks.workload import Workload

ROWS, FEATURES, K = 200_000, 384, 10
# By the number of queries, how many times as fast as the fastest peer.
TARGETS = {1: 1.8, 16: 2.5, 256: 1.5}
SHIFTED_TARGETS = SMALL_CORPUS_TARGETS = {1: 0.9, 16: 1.25, 256: 0.55}
EMBEDDING_TARGETS = {1: 1.6, 16: 4, 256: 2.2}
METRICS = {"euclidean": "", "cosine": ", cosine", "neg_dot": ", inner product"}
CLIENTS, CALLS_EACH = 16, 4
# About 20 Gaussian rows of 200,000 are this near to a query.
RADIUS = 24.0

A_CALL = "A search pays for a call to the server, and the peers do not."


def made(make, count, rows=ROWS, features=FEATURES):
    return lambda scale: {
        "corpus": make(rows * scale, features),
        "queries": make(count, features, seed=1),
    }


def queries(count):
    return f"{count:,} {'query' if count == 1 else 'queries'}"


def flat_peers(count, rows, k, metric, batch=None):
    libraries = {"FAISS": in_faiss}
    if metric in METRICS and count * rows <= 16 * ROWS:  # Past that, FAISS is the faster by far.
        libraries["NumPy"] = in_numpy
    return {name: peer(library, k, metric, batch) for name, library in libraries.items()}


def knn(
    count, note="", *, make=gaussian, rows=ROWS, features=FEATURES, k=K, metric="euclidean", **more
):
    label = (METRICS | {"cityblock": ", p = 1", "chebyshev": ", p = infinity"})[metric]
    fields = {
        "name": f"knn, {queries(count)}{label}{note}",
        "section": "Search",
        "on": "server",
        "stored": ("corpus",),
        "data": made(make, count, rows, features),
        "ours": lambda ops, d: ops.knn(d.queries, d.corpus, k, metric=metric),
        "peers": flat_peers(count, rows, k, metric),
        "handicap": A_CALL,
        "reads": 4 * rows * features,
        "flops": 2 * count * rows * features,
        **neighbors.check(metric, k=k),
    }
    return Workload(**fields | more)


def many_clients():
    def start(ops, d):
        d.clients = ThreadPoolExecutor(CLIENTS)

    def concurrently(ops, d):
        return stacked(d.clients.map(lambda query: ops.knn(query, d.corpus, K), d.queries))

    peers = flat_peers(CLIENTS, ROWS, K, "euclidean", batch=CLIENTS)
    return knn(
        CLIENTS * CALLS_EACH,
        name=f"knn, {CLIENTS} clients with single queries, 200k × 384",
        prepare=start,
        ours=concurrently,
        peers={f"{name} in batches of {CLIENTS}": set_up for name, set_up in peers.items()},
        handicap="The peers get full batches. We gather ours from separate calls, as they arrive.",
        target=4,
        chart=True,
    )


def radius_search(count):
    return knn(
        count,
        name=f"radius_search, {queries(count)}, 200k × 384",
        ours=lambda ops, d: ops.radius_search(d.queries, d.corpus, RADIUS),
        peers={"FAISS": partial(faiss_within, radius=RADIUS)},
        target=1,
        **neighbors.check("euclidean", radius=RADIUS),
    )


def filtered(count, share):
    """Our mask is stored, and FAISS's bitmap is ready."""

    def data(scale):
        mask = np.random.default_rng(2).random(ROWS * scale) < share
        return made(gaussian, count)(scale) | {"mask": mask}

    return knn(
        count,
        f", 200k × 384, {share:.0%} of the rows eligible",
        data=data,
        stored=("corpus", "mask"),
        ours=lambda ops, d: ops.knn(d.queries, d.corpus, K, mask=d.mask),
        target=1,
        reads=int(4 * share * ROWS * FEATURES),
        flops=int(2 * share * count * ROWS * FEATURES),
    )


def first_search():
    return knn(
        1,
        ", 200k × 384, the first after a put",
        stored=(),
        before=lambda ops, d: ops.put("corpus", d.corpus),
        ours=lambda ops, d: ops.knn(d.queries, "corpus", K),
        handicap="The first search makes the compact copy that the later ones gain by.",
    )


def embeddings(count, size, target, note="", **more):
    def data(scale):
        rows = sentence_embeddings()[:size]
        return {"corpus": rows[HELD_OUT:], "queries": rows[:count]}

    peers = flat_peers(count, size, K, "cosine")
    peers["FAISS Panorama"] = peer(in_panorama, K, "cosine")
    fields = {"data": data, "peers": peers, "section": "Search: other data"}
    note = f", {size // 1000}k sentence embeddings{note}"
    return knn(count, note, rows=size - HELD_OUT, metric="cosine", target=target, **fields | more)


def against_hnsw():
    def data(scale):
        rows = sentence_embeddings()
        hnsw.ensure_built()
        return {"corpus": rows[HELD_OUT:], "queries": rows[:HELD_OUT]}

    return embeddings(
        HELD_OUT,
        100_000,
        2,
        ", against an approximate index",
        data=data,
        peers={"FAISS HNSW (approximate)": partial(hnsw.peer, k=K)},
        handicap="HNSW misses some neighbours, and its time leaves out the building of its graph.",
    )


OTHER_DATA = {"section": "Search: other data"}
OTHER_SHAPES = {"section": "Search: other shapes", "target": 1}
MANY_QUERIES = OTHER_SHAPES | {
    "rows": 2000,
    "features": 32,
    "target": 1.2,
    "handicap": "The queries and results cross the wire, and each result is scored in float64. "
    "A small corpus leaves the screen little to save.",
}
TIGHT = "On tight clusters the screens rule out few rows, and the rest are scored in float64."

WORKLOADS = [
    *(
        knn(
            count,
            ", 200k × 384",
            metric=metric,
            target=target,
            chart=metric == "euclidean",
            grows=metric == "euclidean" and count == 16,
        )
        for metric in METRICS
        for count, target in TARGETS.items()
    ),
    many_clients(),
    radius_search(16),
    *(filtered(count, share) for count in (1, 16) for share in (0.5, 0.01)),
    first_search(),
    *(
        knn(count, ", shifted", make=shifted, target=target, **OTHER_DATA)
        for count, target in SHIFTED_TARGETS.items()
    ),
    *(embeddings(count, 100_000, target) for count, target in EMBEDDING_TARGETS.items()),
    against_hnsw(),
    *(embeddings(count, 20_000, target) for count, target in SMALL_CORPUS_TARGETS.items()),
    *(
        knn(
            count,
            ", tight clusters",
            make=clustered,
            target=0.5,
            against="FAISS",
            handicap=TIGHT,
            **OTHER_DATA,
        )
        for count in TARGETS
    ),
    knn(16, ", k = 1", k=1, **OTHER_SHAPES),
    knn(16, ", k = 1,000", k=1000, **OTHER_SHAPES),
    knn(256, ", k = 1,000", k=1000, **OTHER_SHAPES),
    knn(16, ", 200k × 384", metric="cityblock", **OTHER_SHAPES),
    knn(37, ", 100,003 × 101", rows=100_003, features=101, **OTHER_SHAPES),
    knn(16, ", 20k × 4096", rows=20_000, features=4096, **OTHER_SHAPES),
    knn(10_000, ", 2,000 × 32", **MANY_QUERIES),
    knn(10_000, ", 2,000 × 32, k = 1", k=1, **MANY_QUERIES),
]
