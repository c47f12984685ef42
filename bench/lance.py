"""LanceDB's hybrid search, with a graph on the vectors and a full-text index."""

import os
import shutil
import time
from functools import partial
from importlib import metadata

import numpy as np

from bench import data, embeddings
from bench.indexes import Index, least_effort, recall, true_neighbors
from bench.workload import Timed

# The graph is searched in bytes, and so many times k of its rows are then scored again.
_REFINED = 2


def _path():
    rows = embeddings.cache_file("minilm")
    return rows.with_name(f"lancedb-{metadata.version('lancedb').replace('.', '-')}-{rows.stem}")


def _build(folder):
    import lancedb
    import pyarrow as pa
    from lancedb.index import FTS, HnswSq

    corpus = data.sentence_embeddings()[embeddings.HELD_OUT :]
    vectors = pa.FixedSizeListArray.from_arrays(corpus.reshape(-1), corpus.shape[1])
    texts = embeddings.sentences()[embeddings.HELD_OUT :]
    shutil.rmtree(folder, ignore_errors=True)
    start, rows = time.perf_counter(), {"id": np.arange(len(corpus)), "vector": vectors}
    table = lancedb.connect(folder).create_table("docs", pa.table(rows | {"text": texts}))
    table.create_index("vector", config=HnswSq("dot", num_partitions=1, ef_construction=100))
    table.create_index("text", config=FTS())
    return {"seconds": time.perf_counter() - start}


INDEX = Index(_path, _build)


def hybrid(d, k):
    """It fuses two short lists by their ranks, so its rows are not the best by any one score."""
    os.environ["LANCEDB_LOG"] = "error"  # Or each search that selects columns prints two warnings.
    import lancedb

    def ids(query, effort):
        query = query.distance_type("dot").ef(max(effort, _REFINED * k)).refine_factor(_REFINED)
        return query.limit(k).select(["id"]).to_arrow()["id"].to_numpy()

    def search(effort):
        asked = zip(d.queries, d.words, strict=True)
        return [ids(table.search(query_type="hybrid").vector(q).text(t), effort) for q, t in asked]

    INDEX.record()
    table = lancedb.connect(_path()).open_table("docs")
    probes, true = true_neighbors(k)
    effort, share = least_effort(lambda e: recall([ids(table.search(p), e) for p in probes], true))
    return Timed(partial(search, effort), np.array, f"recall {share:.1%} at ef {effort}")
