"""Searches whose answers depend on no C library and no version of NumPy, as a digest of each."""

import functools
import hashlib

import numpy as np

from tests.release.data import tensor

METRICS = {
    **{name: {"metric": name} for name in ("euclidean", "cityblock", "chebyshev")},
    **{name: {"metric": name} for name in ("sqeuclidean", "cosine", "neg_dot")},
    **{f"p={p}": {"p": p} for p in (0, 0.5, 3)},
}
# The last bits of `pow` vary with the CPU and the C library. Rounding to float32 removes them.
POWERS = ("p=0.5", "p=3")
# The type, the rows and the features: few and many, and no multiple of a vector's width.
CORPORA = [
    ("float32", 3000, 37),
    ("float32", 3000, 3),
    ("float64", 600, 150),
    ("float64", 3000, 2),
    ("float16", 600, 19),
    ("int8", 600, 19),
    ("uint8", 600, 3),
    ("int64", 600, 19),
]


def digests(client, dtype, rows, features):
    corpus = tensor(1, dtype, rows, features)
    corpus[50:60], corpus[7] = corpus[40:50], 0  # Ties, and a row with no direction.
    if corpus.dtype.kind == "f":
        corpus[-20:] += 1000
        corpus[90, 0], corpus[91, 1] = np.nan, np.inf
    queries = np.concatenate([tensor(2, dtype, 17, features), corpus[[41, 7, -1]]])
    unrounded = tensor(3, "float64", features)
    filters = {"mask": tensor(4, bool, rows), "exclude": np.arange(40, 55)}
    first_rows = {"mask": filters["mask"][:100], "exclude": [3, 41]}
    client.put("corpus", corpus)
    client.put("first", corpus[:100])

    found = {}
    for name, metric in METRICS.items():
        for place, whole, first in (("sent", corpus, corpus[:100]), ("stored", "corpus", "first")):
            nearest = client.knn(queries, whole, 10, **metric)
            radius = float(nearest.distances[0, -1])  # A row lies exactly on the boundary.
            answers = {
                "knn": nearest,
                "knn of a float64 vector": client.knn(unrounded, whole, rows, **metric),
                "filtered knn": client.knn(queries[:3], whole, 200, **metric, **filters),
                "self knn": client.knn(None, first, 4, **metric, **first_rows),
                "radius": client.radius_search(queries, whole, radius, **metric),
                "filtered radius": client.radius_search(
                    queries[:3], whole, radius, **metric, **filters
                ),
                "self radius": client.radius_search(None, first, radius, **metric),
            }
            for kind, answer in answers.items():
                found.setdefault(f"{name} {kind}", {})[place] = _digest(answer, name in POWERS)
    for case, places in found.items():
        assert places["sent"] == places["stored"], f"{case}: storing the corpus changed the answer"
    return {case: places["sent"] for case, places in found.items()}


def digests_of_narrower_searches(client):
    """Where each query has rows of its own, batches, packed bits, and a collection."""
    corpus, queries = tensor(5, "float32", 600, 37), tensor(6, "float32", 9, 37)
    clouds, bits = tensor(7, "float32", 4, 50, 3), tensor(8, "uint8", 600, 24)
    groups, some = np.arange(600) % 7, np.arange(0, 600, 5)
    collection = client.create_collection("rows", 37, metric="cosine", dtype="float32")
    collection.upsert(np.arange(600), corpus, fields={"group": groups})
    collection.delete(some)
    narrow = collection.search(queries, 10, where={"group": 3})
    around = collection.radius_search(queries, 0.75)
    answers = {
        "include": client.knn(queries, corpus, 10, include=some),
        "candidates": client.knn(queries, corpus, 4, candidates=some[:72].reshape(9, 8)),
        "groups": client.knn(queries, corpus, 10, groups=groups, query_groups=groups[:9]),
        "max_neighbors": client.radius_search(queries, corpus, 4.5, max_neighbors=6),
        "batch": client.knn(None, clouds, 5, lengths=[50, 3, 20, 49]),
        "bits": client.knn(bits[:9] ^ 5, bits, 10, metric="bit_hamming"),
        "collection": (narrow.distances, narrow.ids),
        "collection radius": (around.distances, around.ids, around.offsets),
    }
    client.delete_collection("rows")
    return {case: _digest(answer, rounded=False) for case, answer in answers.items()}


CASES = {
    f"{dtype} {rows}x{features}": functools.partial(
        digests, dtype=dtype, rows=rows, features=features
    )
    for dtype, rows, features in CORPORA
} | {"narrower searches": digests_of_narrower_searches}


def _digest(answer, rounded):
    digest = hashlib.sha256(repr([(each.dtype.name, each.shape) for each in answer]).encode())
    distances, *integers = answer
    distances = distances.astype(np.float32) if rounded else distances.copy()
    distances[np.isnan(distances)] = np.nan  # The sign and payload of a NaN mean nothing.
    for array in (distances, *integers):
        digest.update(array.tobytes())
    return digest.hexdigest()[:12]
