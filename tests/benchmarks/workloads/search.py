"""Exact search of a stored corpus, through a real client and server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.benchmarks.data import clustered, gaussian, sentence_embeddings, shifted
from tests.benchmarks.workload import THREADS, Workload

ROWS, FEATURES, K = 200_000, 384, 10
# By the number of queries, how many times as fast as the fastest peer.
TARGETS = {1: 1.8, 16: 2.5, 256: 1.1}
METRICS = {"euclidean": "", "cosine": ", cosine", "neg_dot": ", inner product"}
# The queries whose answers are checked.
CHECKED = 2
CLIENTS, CALLS_EACH = 16, 4
# About 20 Gaussian rows of 200,000 are this near to a query.
RADIUS = 24.0


def exact_distances(d, metric):
    """From the checked queries to every row, in float64, in order."""

    def to_rows(query, rows):
        if metric == "neg_dot":
            return -rows @ query
        if metric == "cosine":
            return 1 - rows @ query / np.linalg.norm(rows, axis=1) / np.linalg.norm(query)
        return np.linalg.norm(rows - query, 1 if metric == "cityblock" else 2, axis=1)

    blocks = np.split(d.corpus, range(1024, len(d.corpus), 1024))
    return [
        np.sort(np.concatenate([to_rows(query, rows.astype(float)) for rows in blocks]))
        for query in d.queries[:CHECKED].astype(float)
    ]


def from_scores(metric):
    """Peers rank by a squared distance, or by a similarity with the largest first."""
    finish = {
        "euclidean": lambda squares: np.sqrt(np.maximum(squares, 0)),
        "cosine": lambda cosines: 1 - cosines,
        "neg_dot": np.negative,
    }.get(metric, np.asarray)
    return lambda result: (finish(np.asarray(result[0])), result[1])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def in_numpy(d, k, metric):
    """One matrix product, with the corpus's norms worked out beforehand."""
    corpus = unit(d.corpus) if metric == "cosine" else d.corpus
    half_squares = np.einsum("ij,ij->i", corpus, corpus) / 2

    def search(queries):
        scores = -(unit(queries) if metric == "cosine" else queries) @ corpus.T
        if metric == "euclidean":
            scores += half_squares
        indices = np.argpartition(scores, k - 1)[:, :k]
        indices = np.take_along_axis(indices, np.take_along_axis(scores, indices, 1).argsort(), 1)
        best = np.take_along_axis(scores, indices, 1)
        if metric == "euclidean":
            return 2 * best + np.square(queries).sum(1, keepdims=True), indices
        return -best, indices

    return search


def flat_index(d, metric):
    import faiss

    faiss.omp_set_num_threads(THREADS)
    kinds = {"euclidean": faiss.METRIC_L2, "cityblock": faiss.METRIC_L1}
    index = faiss.IndexFlat(d.corpus.shape[1], kinds.get(metric, faiss.METRIC_INNER_PRODUCT))
    index.add(unit(d.corpus) if metric == "cosine" else d.corpus)
    return index


def in_faiss(d, k, metric):
    index = flat_index(d, metric)
    return lambda queries: index.search(unit(queries) if metric == "cosine" else queries, k)


def in_torch(d, k, metric):
    """On the GPU, in blocks of queries whose scores take a few gigabytes."""
    import torch

    corpus, queries = (torch.from_numpy(rows).cuda() for rows in (d.corpus, d.queries))
    squares = corpus.square().sum(1)

    def block(rows):
        scores, indices = torch.addmm(squares, rows, corpus.T, alpha=-2).topk(k, largest=False)
        return scores + rows.square().sum(1, keepdim=True), indices

    return lambda _: tuple(map(torch.cat, zip(*map(block, queries.split(1024)), strict=True)))


def peer(library, k, metric, one_at_a_time=False):
    def set_up(d):
        search = library(d, k, metric)

        def singly():
            return stacked(search(query[None]) for query in d.queries)

        return singly if one_at_a_time else lambda: search(d.queries), from_scores(metric)

    return set_up


def stacked(answers):
    return tuple(map(np.vstack, zip(*answers, strict=True)))


def made(make, count, rows=ROWS, features=FEATURES):
    return lambda scale: {
        "corpus": make(rows * scale, features),
        "queries": make(count, features, seed=1),
    }


def held_out(count, size):
    def data(scale):
        rows = sentence_embeddings()[:size]
        return {"corpus": rows[max(TARGETS) :], "queries": rows[:count]}

    return data


def queries(count):
    return f"{count:,} {'query' if count == 1 else 'queries'}"


def knn(
    count, note="", *, make=gaussian, rows=ROWS, features=FEATURES, k=K, metric="euclidean", **more
):
    libraries = {"FAISS": in_faiss}
    if metric in METRICS and count * rows <= 16 * ROWS:  # Past that, FAISS is the faster by far.
        libraries["NumPy"] = in_numpy
    fields = {
        "name": f"knn, {queries(count)}{METRICS.get(metric, ', p = 1')}{note}",
        "section": "Search",
        "on": "server",
        "stored": ("corpus",),
        "data": made(make, count, rows, features),
        "ours": lambda ops, d: ops.knn(d.queries, d.corpus, k, metric=metric),
        "peers": {name: peer(library, k, metric) for name, library in libraries.items()},
        "reference": lambda d: np.array([found[:k] for found in exact_distances(d, metric)]),
        "sample": lambda result, d: result[0][:CHECKED],
        "tolerance": 1e-6,
        "reads": 4 * rows * features,
        "flops": 2 * count * rows * features,
    }
    return Workload(**fields | more)


def start_clients(ops, d):
    d.clients = ThreadPoolExecutor(CLIENTS)


def concurrently(ops, d):
    return stacked(d.clients.map(lambda query: ops.knn(query, d.corpus, K), d.queries))


def faiss_within(d):
    index = flat_index(d, "euclidean")

    def convert(result):
        offsets, squares, indices = result
        lists = np.split(np.sqrt(squares), offsets[1:-1].astype(int))
        return np.concatenate([np.sort(found) for found in lists]), indices, offsets

    return lambda: index.range_search(d.queries, RADIUS**2), convert


def radius_search(count):
    def reference(d):
        return np.concatenate([found[found <= RADIUS] for found in exact_distances(d, "euclidean")])

    return knn(
        count,
        name=f"radius_search, {queries(count)}, 200k × 384",
        ours=lambda ops, d: ops.radius_search(d.queries, d.corpus, RADIUS),
        peers={"FAISS": faiss_within},
        reference=reference,
        sample=lambda result, d: result[0][: int(result[2][CHECKED])],
        target=1,
    )


def on_gpu(count):
    peers = {"PyTorch": peer(in_torch, K, "euclidean")}
    return knn(count, ", 1M × 384", rows=10**6, on="gpu", peers=peers, target=1.5)


OTHER_DATA = {"section": "Search: other data"}
OTHER_SHAPES = {"section": "Search: other shapes", "target": 1}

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
    knn(
        CLIENTS * CALLS_EACH,
        name=f"knn, {CLIENTS} clients with single queries, 200k × 384",
        prepare=start_clients,
        ours=concurrently,
        peers={
            name: peer(library, K, "euclidean", one_at_a_time=True)
            for name, library in {"FAISS": in_faiss, "NumPy": in_numpy}.items()
        },
        target=4,
        chart=True,
    ),
    radius_search(16),
    *(knn(n, ", shifted", make=shifted, target=t / 2, **OTHER_DATA) for n, t in TARGETS.items()),
    *(
        knn(
            count,
            f", {size // 1000}k sentence embeddings",
            rows=size - max(TARGETS),
            data=held_out(count, size),
            metric="cosine",
            target=target / 2,
            **OTHER_DATA,
        )
        for size in (100_000, 20_000)
        for count, target in TARGETS.items()
    ),
    *(
        knn(count, ", tight clusters", make=clustered, target=0.5, against="FAISS", **OTHER_DATA)
        for count in TARGETS
    ),
    knn(16, ", k = 1", k=1, **OTHER_SHAPES),
    knn(16, ", k = 1,000", k=1000, **OTHER_SHAPES),
    knn(256, ", k = 1,000", k=1000, **OTHER_SHAPES),
    knn(256, ", 200k × 2", features=2, **OTHER_SHAPES),
    knn(37, ", 100,003 × 101", rows=100_003, features=101, **OTHER_SHAPES),
    knn(16, ", 20k × 4096", rows=20_000, features=4096, **OTHER_SHAPES),
    knn(10_000, ", 2,000 × 32", rows=2000, features=32, **OTHER_SHAPES),
    knn(16, ", 200k × 384", metric="cityblock", **OTHER_SHAPES),
    *map(on_gpu, (1, 16, 256, 4096)),
]
