"""Exact search of a stored corpus, through a real client and server."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from tests.benchmarks import hnsw, neighbors
from tests.benchmarks.data import clustered, gaussian, sentence_embeddings, shifted
from tests.benchmarks.embeddings import HELD_OUT, SETS
from tests.benchmarks.search_peers import (
    faiss_within,
    in_faiss,
    in_numpy,
    in_panorama,
    peer,
    stacked,
)
from tests.benchmarks.workload import Workload, absolute

ROWS, FEATURES, K = 200_000, 384, 10
# By the number of queries, how many times as fast as the fastest peer.
TARGETS = {1: 1.8, 16: 2.5, 256: 1.5}
SHIFTED_TARGETS = SMALL_CORPUS_TARGETS = {1: 0.9, 16: 1.25, 256: 0.55}
EMBEDDING_TARGETS = {1: 1.6, 16: 4, 256: 2.2}
METRICS = {"euclidean": "", "cosine": ", cosine", "neg_dot": ", inner product"}
CLIENTS, CALLS_EACH = 16, 4
# About 20 Gaussian rows of 200,000 are this near to a query.
RADIUS = 24.0
APPENDED = 100

A_CALL = "A search pays for a call to the server, and the peers do not."


def made(make, count, rows=ROWS, features=FEATURES):
    return lambda scale: {
        "corpus": make(rows * scale, features),
        "queries": make(count, features, seed=1),
    }


def queries(count):
    return f"{count:,} {'query' if count == 1 else 'queries'}"


def searches_to_copy(count, share=1):
    """After so many searches, with this share of the rows eligible, the compact copy is whole."""
    return math.ceil(64 / (count + 7) / share)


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
        "warm_ups": searches_to_copy(count),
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
        warm_ups=2,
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
        warm_ups=searches_to_copy(count, max(share, 0.5)),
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
        warm_ups=1,
        handicap="The first search scans the rows, and makes an eighth of the compact copy.",
    )


def after_an_append():
    """The new rows are too far out to be in the answer, so it can still be checked."""

    def data(scale):
        return made(gaussian, 1)(scale) | {"more": 3 * gaussian(APPENDED, FEATURES, seed=2)}

    return knn(
        1,
        f", 200k × 384, the first after an append of {APPENDED} rows",
        data=data,
        before=lambda ops, d: ops.append("corpus", d.more),
        ours=lambda ops, d: ops.knn(d.queries, "corpus", K),
        target=TARGETS[1],
    )


def building(name, count, **shape):
    """With no server, so that the peak memory is that of what is built."""
    return knn(
        count,
        name=name,
        section="Search: what is built",
        on="process",
        before=lambda ops, d: ops.forget(),
        warm_ups=1,
        peers={},
        reads=0,
        flops=0,
        grows=True,
        **shape,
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


def other_embeddings(name, label, count, target, rows=None, **more):
    rows = rows or SETS[name]

    def data(scale):
        vectors = sentence_embeddings(name)[: rows * scale]
        return {"corpus": vectors[HELD_OUT:], "queries": vectors[:count]}

    row = embeddings(count, rows, target, data=data, section="Search: other models", **more)
    # Some lines have the same tokens, and a distance of 0 has no relative error.
    return replace(row, name=f"knn, {queries(count)}, cosine, {label}", error=absolute)


def million(count, target):
    # With a batch, Panorama takes several times as long as the flat index.
    peers = {} if count < 256 else {"peers": flat_peers(count, SETS["static"], K, "cosine")}
    return other_embeddings("static", "1M static embeddings", count, target, **peers)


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
    after_an_append(),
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
    *(other_embeddings("e5", "50k e5 embeddings", count, 1) for count in TARGETS),
    other_embeddings("static", "100k static embeddings", 16, 1, rows=100_000, grows=True),
    *(million(count, target) for count, target in EMBEDDING_TARGETS.items()),
    knn(16, ", k = 1", k=1, **OTHER_SHAPES),
    knn(16, ", k = 1,000", k=1000, **OTHER_SHAPES),
    knn(256, ", k = 1,000", k=1000, **OTHER_SHAPES),
    knn(16, ", 200k × 384", metric="cityblock", **OTHER_SHAPES),
    knn(37, ", 100,003 × 101", rows=100_003, features=101, **OTHER_SHAPES),
    knn(16, ", 20k × 4096", rows=20_000, features=4096, **OTHER_SHAPES),
    knn(10_000, ", 2,000 × 32", **MANY_QUERIES),
    knn(10_000, ", 2,000 × 32, k = 1", k=1, **MANY_QUERIES),
    building("the whole compact copy of 200k × 384, and 1 query", 1),
    building("the k-d tree of 300k × 3, and 500 queries", 500, rows=300_000, features=3, k=8),
]
