"""FAISS's HNSW index of the sentence embeddings. It is built once, and kept with its build time."""

import time
from functools import partial
from importlib import metadata

from bench import data, embeddings
from bench.indexes import Index, least_effort, recall, true_neighbors
from bench.search_peers import one_at_a_time
from bench.workload import THREADS, Timed

# FAISS's usual graph: 32 links a row, and its default effort in building.
KIND = "HNSW32,Flat"


def _path():
    name = f"hnsw-{embeddings.SETS['minilm']}-faiss-{metadata.version('faiss-cpu')}.index"
    return embeddings.cache_file("minilm").with_name(name)


def _build(path):
    """On one thread, which gives the same graph every time."""
    import faiss

    faiss.omp_set_num_threads(1)
    corpus = data.sentence_embeddings()[embeddings.HELD_OUT :]
    index = faiss.index_factory(corpus.shape[1], KIND, faiss.METRIC_INNER_PRODUCT)
    start = time.process_time()
    index.add(corpus)
    seconds = time.process_time() - start
    faiss.write_index(index, str(path))
    return {"cpu_seconds": seconds}


INDEX = Index(_path, _build)


def peer(d, k, batched):
    """With the least ``efSearch`` that reaches RECALL on the held-out queries, which favours it."""
    import faiss

    def search(threads):
        faiss.omp_set_num_threads(threads)
        call = partial(index.search, k=k)
        return call(d.queries) if batched else one_at_a_time(call, d.queries)

    def reached(effort):
        index.hnsw.efSearch = effort
        return recall(index.search(probes, k)[1], true)

    seconds, index = INDEX.record()["cpu_seconds"], faiss.read_index(str(_path()))
    probes, true = true_neighbors(k)
    index.hnsw.efSearch, share = least_effort(reached)
    note = f"recall {share:.1%} at efSearch {index.hnsw.efSearch}"
    forms = {"": partial(search, THREADS), "one thread": partial(search, 1)}
    note += f", built in {seconds:.0f} CPU seconds"
    return Timed(forms, lambda found: (1 - found[0], found[1]), note)
