"""Exact search of a stored corpus."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from bench import hnsw, neighbors
from bench.data import clustered, gaussian, sentence_embeddings, shifted
from bench.embeddings import HELD_OUT, SETS
from bench.search_peers import (
    faiss_within,
    in_faiss,
    in_numpy,
    in_panorama,
    one_at_a_time,
    one_unit_query_in_numpy,
    peer,
    stacked,
)
from bench.workload import ONE_CALL_EMBEDDED, ONE_CALL_SERVED, Workload, absolute

ROWS, FEATURES, K = 200_000, 384, 10
# By the number of queries, how many times as fast as the fastest peer.
TARGETS = {1: 1.8, 16: 2.5, 256: 1.5}
SHIFTED_TARGETS = {1: 0.9, 16: 1.25, 256: 0.55}
MILLION_TARGETS = {1: 1.6, 16: 4, 256: 2.2}
METRICS = {"euclidean": "", "cosine": ", cosine", "neg_dot": ", inner product"}
CLIENTS, CALLS_EACH = 16, 4
# About 20 Gaussian rows of 200,000 are this near to a query.
RADIUS = 24.0
APPENDED = 100
# The first search starts the building of the compact copy, and the second is the first to use it.
WARM_UPS = 3
# The most Python calls and kernel launches in a small search.
COUNTS = 150, 3
ONE_CALL = {"section": ONE_CALL_EMBEDDED}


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
        "stored": ("corpus",),
        "data": made(make, count, rows, features),
        "ours": lambda ops, d: ops.knn(d.queries, d.corpus, k, metric=metric),
        "peers": flat_peers(count, rows, k, metric),
        "warm_ups": WARM_UPS,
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
        on="server",
        section=ONE_CALL_SERVED,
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
        warm_ups=1,
        handicap="The first search after a put scans the rows, while the compact copy is built.",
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


def building(name, count, k=K, **shape):
    """The first search after a put, and all that it leaves to the background."""

    def ours(ops, d):
        found = ops.knn(d.queries, "corpus", k)
        for thread in threading.enumerate():
            if thread.name == "tensorwire-builder":
                thread.join()
        return found

    return knn(
        count,
        name=name,
        section="Search: what is built",
        k=k,
        stored=(),
        before=lambda ops, d: ops.put("corpus", d.corpus),
        ours=ours,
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


def few_embeddings():
    return embeddings(
        1,
        2000 + HELD_OUT,
        0.5,
        name="knn, 1 query, cosine, 2,000 sentence embeddings",
        peers={"NumPy": partial(one_unit_query_in_numpy, k=K)},
        target_counts=COUNTS,
        chart=True,
        **ONE_CALL,
    )


def against_hnsw(count, target, batched):
    """Single queries are several too, so that HNSW does not find its one path in the cache."""

    def data(scale):
        hnsw.INDEX.ensure_built()
        rows = sentence_embeddings()
        return {"corpus": rows[HELD_OUT:], "queries": rows[:count]}

    def ours(ops, d):
        def search(queries):
            return ops.knn(queries, d.corpus, K, metric="cosine")

        return search(d.queries) if batched else one_at_a_time(search, d.queries)

    return embeddings(
        count,
        100_000,
        target,
        f"{'' if batched else ', one at a time'}, against an approximate index",
        data=data,
        ours=ours,
        peers={"FAISS HNSW": partial(hnsw.peer, k=K, batched=batched)},
        handicap="HNSW misses some neighbours, and its time leaves out the building of its graph.",
        chart=True,
        **ONE_CALL,
        **{} if batched else {"reads": 0, "flops": 0},
    )


OTHER_DATA = {"section": "Search: other data"}
OTHER_SHAPES = {"section": "Search: other shapes", "target": 1}
MANY_QUERIES = OTHER_SHAPES | {
    "rows": 2000,
    "features": 32,
    "target": 1.2,
    "handicap": "Each result is scored in float64, and a small corpus leaves little to screen.",
}
TIGHT = "On tight clusters the screens rule out few rows, and the rest are scored in float64."

WORKLOADS = [
    few_embeddings(),
    embeddings(1, 20_000, 1.5, target_counts=COUNTS, **ONE_CALL),
    embeddings(1, 100_000, 2.5, against="FAISS Panorama", chart=True, **ONE_CALL),
    against_hnsw(16, 0.7, batched=False),
    embeddings(256, 100_000, 5, against="FAISS", **ONE_CALL),
    against_hnsw(HELD_OUT, 3.5, batched=True),
    *(
        knn(
            count,
            ", 200k × 384",
            metric=metric,
            target=target,
            chart=metric == "euclidean" and count != 16,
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
    embeddings(16, 100_000, 4),
    embeddings(16, 20_000, 1.25),
    embeddings(256, 20_000, 0.55),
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
    *(million(count, target) for count, target in MILLION_TARGETS.items()),
    knn(16, ", k = 1", k=1, **OTHER_SHAPES),
    knn(16, ", k = 1,000", k=1000, **OTHER_SHAPES),
    knn(256, ", k = 1,000", k=1000, **OTHER_SHAPES),
    knn(16, ", 200k × 384", metric="cityblock", **OTHER_SHAPES),
    knn(37, ", 100,003 × 101", rows=100_003, features=101, **OTHER_SHAPES),
    knn(16, ", 20k × 4096", rows=20_000, features=4096, **OTHER_SHAPES),
    knn(10_000, ", 2,000 × 32", **MANY_QUERIES),
    knn(10_000, ", 2,000 × 32, k = 1", k=1, **MANY_QUERIES | ONE_CALL),
    building("the whole compact copy of 200k × 384, and 1 query", 1),
    building("the k-d tree of 300k × 3, and 500 queries", 500, rows=300_000, features=3, k=8),
]
