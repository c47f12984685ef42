"""FAISS's HNSW index of the sentence embeddings. It is built once, and kept with its build time."""

import json
import subprocess
import sys
import time
from importlib import metadata

import numpy as np

from tests.benchmarks import data, embeddings
from tests.benchmarks.workload import THREADS, Timed

# FAISS's usual graph: 32 links a row, and its default effort in building.
KIND = "HNSW32,Flat"
RECALL = 0.99


def _files():
    name = f"hnsw-{embeddings.SETS['minilm']}-faiss-{metadata.version('faiss-cpu')}"
    folder = embeddings.cache_file("minilm").parent
    return [folder / f"{name}.{suffix}" for suffix in ("index", "json")]


def ensure_built():
    if not _files()[1].exists():
        # Apart, so that OpenMP's threads are not in the process that contenders fork from.
        subprocess.run([sys.executable, "-m", __name__], check=True)


def _build():
    """On one thread, which gives the same graph every time."""
    import faiss

    faiss.omp_set_num_threads(1)
    corpus = data.sentence_embeddings()[embeddings.HELD_OUT :]
    index = faiss.index_factory(corpus.shape[1], KIND, faiss.METRIC_INNER_PRODUCT)
    start = time.process_time()
    index.add(corpus)
    seconds = time.process_time() - start
    index_file, time_file = _files()
    faiss.write_index(index, str(index_file))
    time_file.write_text(json.dumps({"cpu_seconds": seconds}))


def recall(found, true):
    """The share of the true neighbours that were found."""
    return np.mean([np.isin(wanted, row) for row, wanted in zip(found, true, strict=True)])


def peer(d, k):
    """With the least ``efSearch`` that reaches RECALL on these very queries, which favours it."""
    import faiss

    faiss.omp_set_num_threads(THREADS)
    index_file, time_file = _files()
    index = faiss.read_index(str(index_file))
    true = np.argpartition(-d.queries @ d.corpus.T, k)[:, :k]
    for step in range(48):
        index.hnsw.efSearch = effort = round(16 * 1.125**step)
        if (reached := recall(index.search(d.queries, k)[1], true)) >= RECALL:
            seconds = json.loads(time_file.read_text())["cpu_seconds"]
            note = f"recall {reached:.1%} at efSearch {effort}, built in {seconds:.0f} CPU seconds"
            return Timed(lambda: index.search(d.queries, k), lambda r: (1 - r[0], r[1]), note)
    raise RuntimeError(f"recall is only {reached:.1%} at efSearch {effort}")


if __name__ == "__main__":
    _build()
