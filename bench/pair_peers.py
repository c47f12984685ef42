"""The peers of the ops on all pairs. They take long, so each times one call as it is set up."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from bench import cells, embeddings
from bench.hnsw import KIND
from bench.indexes import EFFORTS, RECALL, least_effort, recall
from bench.meters import HostMeter
from bench.workload import THREADS, Timed

once = HostMeter().once

# A search's time follows its queries, so past this many it is timed on a sample, and scaled.
TIMED_QUERIES = 100_000
# An effort is judged on up to this many of the true pairs.
JUDGED_PAIRS = 2000
# Quicker to build and search than with float32 or float16 rows, and than USearch with any type.
PAIRS_INDEX = "HNSW16,SQ8"
# A row with hundreds of copies needs more, but then a million searches would take an hour.
MOST_EFFORT = 128
# More than 8-bit codes change a similarity by. What passes is scored again in float32.
CODE_ERROR = 0.01
# The commit of release 0.2.0.
RELEASE = "e1be939"


def _built(rows, kind):
    import faiss

    def build():
        index = faiss.index_factory(rows.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
        index.train(rows[:TIMED_QUERIES])
        index.add(rows)
        return index

    return once(build)[:2]


def hnsw_pairs(d):
    """Builds an index, and searches it for every row. It gives the share of the pairs it missed.

    A pair counts if either of its rows finds the other. FAISS's ``range_search`` of a graph aborts
    on many queries, so it takes all the candidates of a plain search.
    """

    def near(numbers):
        """Each pair that these rows find, as one integer."""
        keys = []
        for block in np.array_split(numbers, len(numbers) // 4096 + 1):
            similarities, found = index.search(d.rows[block], index.hnsw.efSearch)
            close = (similarities >= 1 - d.radius - CODE_ERROR) & (found != block[:, None])
            a, b = block[close.nonzero()[0]], found[close]
            within = np.einsum("ij,ij->i", d.rows[a], d.rows[b]) >= 1 - d.radius - 1e-6
            keys.append((np.maximum(a, b) * count + np.minimum(a, b))[within])
        return np.concatenate(keys)

    def reached(effort):
        index.hnsw.efSearch = effort
        found = near(np.union1d(judged.probes, judged.rows))
        return np.isin(judged.probes * count + judged.rows, found).mean()

    count = len(d.rows)
    judged = d.pairs.at(np.random.default_rng(0).permutation(len(d.pairs.rows))[:JUDGED_PAIRS])
    index, building = _built(d.rows, PAIRS_INDEX)
    efforts = [*range(2, EFFORTS[0], 2), *(effort for effort in EFFORTS if effort <= MOST_EFFORT)]
    index.hnsw.efSearch, share = least_effort(reached, efforts)
    step = -(-count // TIMED_QUERIES)
    searching = step * once(partial(near, np.arange(0, count, step)))[1]
    note = f"{share:.1%} of the pairs, by {PAIRS_INDEX} at efSearch {index.hnsw.efSearch}"
    note += f", with 1 in {step} of the searches timed" * (step > 1)
    return Timed(lambda: 1 - share, note=note, seconds=building + searching)


def _graph_recall(found, true):
    """``found`` has each probe's own row too."""
    return recall(found[:, : true.shape[1] + 1], true)


def hnsw_graph(d):
    def reached(effort):
        index.hnsw.efSearch = effort
        return _graph_recall(index.search(d.rows[d.probes], k)[1], d.true)

    k, (index, building) = d.true.shape[1] + 1, _built(d.rows, KIND)
    index.hnsw.efSearch, share = least_effort(reached)
    (similarities, found), searching, _ = once(partial(index.search, d.rows, k))
    note = f"recall {share:.1%} at efSearch {index.hnsw.efSearch}"
    graph = 1 - similarities[:, 1:], found[:, 1:]
    return Timed(lambda: graph, note=note, seconds=building + searching)


def pynndescent_graph(d, widths):
    """Its effort is the width of the graph that it builds. Each try is a whole run."""
    from pynndescent import NNDescent

    def graph(rows, width):
        index = NNDescent(rows, "dot", n_neighbors=width, low_memory=False, n_jobs=THREADS)
        return index.neighbor_graph

    graph(d.rows[:5000], widths[0])  # It compiles on its first call.
    for width in widths:
        (found, distances), seconds, _ = once(partial(graph, d.rows, width))
        if (share := _graph_recall(found[d.probes], d.true)) >= RECALL:
            break
    others = np.s_[:, 1 : d.true.shape[1] + 1]
    note = f"recall {share:.1%} with {width} neighbours"
    return Timed(lambda: (distances[others], found[others]), note=note, seconds=seconds)


def scikit_learn_dbscan(d, forms):
    """``forms`` are its options, by name. The fastest on a tenth of the rows gets them all."""
    from sklearn.cluster import DBSCAN

    def fit(rows, name):
        return once(lambda: DBSCAN(min_samples=d.min_samples, **forms[name]).fit(rows))

    name = min(forms, key=lambda name: fit(d.rows[::10].copy(), name)[1])
    fitted, seconds, peak = fit(d.rows, name)
    core = np.isin(np.arange(len(d.rows)), fitted.core_sample_indices_)
    note = f"{name}, peak memory {cells.memory(peak)}"
    return Timed(lambda: (fitted.labels_, core), note=note, seconds=seconds)


# That release has no embedded client, so it gets a stored corpus, which is searched once untimed.
_IN_THE_RELEASE = """
import sys, time, numpy as np, tensorwire
op, limit, threads, file = sys.argv[1:]
with tensorwire.local(backend="numba", threads=int(threads)) as client:
    client.put("rows", np.load(file)["rows"])
    for _ in range(2):
        start = time.perf_counter()
        found = getattr(client, op)(None, "rows", int(limit) if op == "knn" else float(limit))
        seconds = time.perf_counter() - start
np.savez(file, seconds, *found)
"""


def last_release(d, op, limit):
    """A self-search by release 0.2.0, which is taken from this repository's history."""
    folder = embeddings.cache_file("minilm").with_name(f"tensorwire-{RELEASE}")
    if not folder.exists():  # It is kept, and so are the kernels that it compiles.
        command = ["git", "archive", RELEASE, "client", "server"]
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(unfinished := folder.with_suffix(".partial"), filter="data")
        unfinished.replace(folder)
    path = os.pathsep.join(str(folder / part) for part in ("client", "server"))
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(file := Path(scratch, "search.npz"), rows=d.rows)
        command = [sys.executable, "-c", _IN_THE_RELEASE, op, str(limit), str(THREADS), file]
        subprocess.run(command, cwd=scratch, env=os.environ | {"PYTHONPATH": path}, check=True)
        seconds, *found = np.load(file).values()
    return Timed(lambda: tuple(found), note="stored, on its server", seconds=float(seconds))
