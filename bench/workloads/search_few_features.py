"""Search in point clouds, where a k-d tree is the library to beat."""

from functools import partial

import numpy as np

from bench import neighbors
from bench.data import gaussian
from bench.search_peers import scipy_within, trees
from bench.workload import ONE_CALL_EMBEDDED
from bench.workloads import search

ROWS, K = 300_000, 8
QUERIES = 30_000
# About 8 rows are this near to a typical query.
RADIUS = 0.065
CLOUDS, CLOUD_POINTS, SELF_ROWS = 16, 2048, 100_000

SHARED = {"section": "Search: few features", "target": 1}


def row(count, features=3, note="", *, rows=ROWS, k=K, metric="euclidean", **more):
    def tree_ready(d, build):
        return partial(build(d.corpus), d.queries, k)

    fields = SHARED | {"peers": trees(metric, tree_ready)} | more
    note = f", {rows // 1000}k × {features}{note}"
    return search.knn(count, note, rows=rows, features=features, k=k, metric=metric, **fields)


def with_build(d, build):
    return lambda: build(d.corpus)(d.queries, K)


def building():
    """So few queries leave the time and the memory to the tree, and still pay for it."""
    return row(
        500,
        note=", the first after a put, which builds the tree",
        stored=(),
        before=lambda ops, d: ops.put("corpus", d.corpus),
        ours=lambda ops, d: ops.knn(d.queries, "corpus", K),
        peers=trees("euclidean", with_build),
        warm_ups=1,
        grows=True,
    )


def self_search():
    def others(d, build):
        """A tree finds each row itself first."""
        search = build(d.corpus)
        return lambda: [part[:, 1:] for part in search(d.corpus, K + 1)]

    def searches(d):
        numbers = np.arange(SELF_ROWS)
        return [(at, d.corpus[at], d.corpus, numbers != at) for at in neighbors.checked(SELF_ROWS)]

    return row(
        SELF_ROWS,
        name=f"knn, self-search, {SELF_ROWS // 1000}k × 3",
        rows=SELF_ROWS,
        ours=lambda ops, d: ops.knn(None, d.corpus, K),
        peers=trees("euclidean", others),
        **neighbors.check("euclidean", k=K, searches=searches),
    )


def clouds():
    def one_by_one(d, build):
        def call():
            pairs = zip(d.queries, d.corpus, strict=True)
            found = [build(corpus)(queries, 1) for queries, corpus in pairs]
            return [np.stack(part)[..., None] for part in zip(*found, strict=True)]

        return call

    def searches(d):
        places = zip(neighbors.checked(CLOUDS), neighbors.checked(CLOUD_POINTS), strict=True)
        return [(at, d.queries[at], d.corpus[at[0]], None) for at in places]

    shape = CLOUDS, CLOUD_POINTS, 3
    return row(
        CLOUDS * CLOUD_POINTS,
        name=f"knn, {CLOUDS} clouds of {CLOUD_POINTS:,} × 3, k = 1, sent",
        rows=CLOUD_POINTS,
        k=1,
        data=lambda scale: {"corpus": gaussian(*shape), "queries": gaussian(*shape, seed=1)},
        stored=(),
        peers=trees("euclidean", one_by_one),
        **neighbors.check("euclidean", k=1, searches=searches),
    )


WORKLOADS = [
    row(QUERIES, target=1.5, chart=True, grows=True),
    row(
        QUERIES,
        note=", sent, against a tree and its build",
        stored=(),
        peers=trees("euclidean", with_build),
        target=1.2,
    ),
    building(),
    row(QUERIES, 2),
    # Trees slow down quickly as features are added.
    row(3000, 6),
    row(1000, 10),
    *(row(QUERIES, metric=metric) for metric in ("cityblock", "chebyshev")),
    row(
        QUERIES,
        name=f"radius_search, {QUERIES:,} queries, 300k × 3",
        ours=lambda ops, d: ops.radius_search(d.queries, d.corpus, RADIUS),
        peers={"SciPy KDTree": partial(scipy_within, radius=RADIUS)},
        **neighbors.check("euclidean", radius=RADIUS),
    ),
    self_search(),
    row(256, 2, rows=200_000, k=10, section=ONE_CALL_EMBEDDED),
    clouds(),
]
