"""Every row against every other: duplicates, clusters and graphs, with the rows in the call."""

from functools import partial

import numpy as np

from bench import near_pairs, neighbors, pair_peers
from bench.data import gaussian, sentence_embeddings
from bench.near_pairs import Pairs
from bench.workload import THREADS, Data, Workload, absolute

# The rows that warm our call up. They are enough to take the same kernels as all the rows do.
WARM_UP_ROWS = 30_000
NEIGHBORS = 15
# The rows on which a graph's recall is judged, and those on which clusters of points are checked.
PROBES = 300
GAUSSIAN_ROWS = 50_000


def row(name, ours, **details):
    return Workload(
        name=name,
        section="All pairs",
        once=True,
        ours=ours,
        prepare=lambda ops, d: ours(ops, Data(**vars(d) | {"rows": d.rows[:WARM_UP_ROWS]})),
        **details,
    )


def no_wrong_share(share):
    """The fields of a row whose error is ``share(result, d)``."""
    return {"sample": share, "reference": lambda d: 0, "error": absolute, "tolerance": 0}


def duplicates(title, name, similarity, count=None, **details):
    """Our error is the share of the probes that we got wrong, and a peer's that of the pairs."""
    radius = round(1 - similarity, 6)

    def data(scale):
        rows, pairs = sentence_embeddings(name)[:count], near_pairs.of(name)
        pairs = pairs.at((pairs.distances <= radius) & (pairs.probes < len(rows)))
        return {"rows": rows, "radius": radius, "pairs": pairs}

    def wrong(result, d):
        if not isinstance(result, tuple):
            return result
        asked = near_pairs.probes(name, len(d.rows))
        return near_pairs.wrong_duplicates(result, d.pairs, asked, len(d.rows))

    return row(
        f"find_duplicates, {title}, similarity {similarity}",
        lambda ops, d: ops.find_duplicates(d.rows, radius, metric="cosine"),
        data=data,
        peers={"FAISS HNSW": pair_peers.hnsw_pairs} if "target" in details else {},
        **no_wrong_share(wrong),
        **details,
    )


def own_searches(d):
    """For `neighbors.check`, where each row searches the others."""
    numbers = np.arange(len(d.rows))
    return [(at, d.rows[at], d.rows, numbers != at) for at in neighbors.checked(len(d.rows))]


def graph_data(scale):
    rows = sentence_embeddings()
    probes = np.linspace(0, len(rows) - 1, PROBES).astype(int)
    distances = -rows[probes] @ rows.T
    distances[np.arange(PROBES), probes] = np.inf
    true = np.argpartition(distances, NEIGHBORS)[:, :NEIGHBORS]
    return {"rows": rows, "probes": probes, "true": true}


def embedding_clusters(scale):
    rows, earlier = sentence_embeddings(), near_pairs.of("minilm")
    later = Pairs(earlier.rows, earlier.probes, earlier.distances)
    pairs = Pairs(*map(np.append, earlier, later))
    return {"rows": rows, "min_samples": 5, "pairs": pairs, "probes": np.arange(len(rows))}


def point_clusters(radius, scale):
    rows = gaussian(300_000, 3)
    probes = np.linspace(0, len(rows) - 1, PROBES).astype(int)
    near = [
        np.flatnonzero(neighbors.distances(rows[at], rows, "euclidean") <= radius) for at in probes
    ]
    pairs = Pairs(np.repeat(probes, [*map(len, near)]), *[np.concatenate(near)] * 2)
    pairs = pairs.at(pairs.probes != pairs.rows)
    return {"rows": rows, "min_samples": 8, "pairs": pairs, "probes": probes}


def clusters(title, radius, metric, forms, **details):
    return row(
        f"dbscan, {title}",
        lambda ops, d: ops.dbscan(d.rows, radius, min_samples=d.min_samples, metric=metric),
        peers={"scikit-learn": partial(pair_peers.scikit_learn_dbscan, forms=forms)},
        **no_wrong_share(
            lambda found, d: near_pairs.wrong_clusters(found, d.pairs, d.probes, d.min_samples)
        ),
        **details,
    )


def without_a_head(op, **limit):
    (value,) = limit.values()
    return row(
        f"{op}, 50k Gaussian rows of 128 among themselves",
        lambda ops, d: getattr(ops, op)(None, d.rows, value),
        data=lambda scale: {"rows": gaussian(GAUSSIAN_ROWS, 128)},
        peers={"Tensorwire 0.2.0": partial(pair_peers.last_release, op=op, limit=value)},
        peers_are_ours=True,
        target=1.6,
        **neighbors.check("euclidean", searches=own_searches, **limit),
    )


SENTENCES = "100k sentence embeddings"
TENTH = duplicates("100k static embeddings", "static", 0.95, count=100_000)

WORKLOADS = [
    duplicates(SENTENCES, "minilm", 0.95, target=5, chart=True),
    duplicates(SENTENCES, "minilm", 0.8, target=2.5),
    TENTH,
    duplicates(
        "a million static embeddings",
        "static",
        0.95,
        target=1,
        # As the pairs, and as the rows.
        target_growth=(TENTH.name, 100, 10),
    ),
    row(
        f"the graph of {NEIGHBORS} neighbours, {SENTENCES}",
        lambda ops, d: ops.knn(None, d.rows, NEIGHBORS, metric="cosine"),
        data=graph_data,
        peers={
            "FAISS HNSW": pair_peers.hnsw_graph,
            "PyNNDescent": partial(pair_peers.pynndescent_graph, widths=(30, 45)),
        },
        target=1.5,
        **neighbors.check("cosine", k=NEIGHBORS, searches=own_searches),
    ),
    clusters(
        f"{SENTENCES}, similarity 0.8",
        0.2,
        "cosine",
        {
            "cosine": {"eps": 0.2, "metric": "cosine"},
            "as Euclidean": {"eps": 0.4**0.5, "algorithm": "brute"},
        },
        data=embedding_clusters,
        target=10,
        chart=True,
    ),
    clusters(
        "300k points in 3-D",
        0.1,
        "euclidean",
        {"k-d tree": {"eps": 0.1, "algorithm": "kd_tree", "n_jobs": THREADS}},
        data=partial(point_clusters, 0.1),
        target=3,
    ),
    without_a_head("knn", k=10),
    without_a_head("radius_search", radius=12.5),
]
