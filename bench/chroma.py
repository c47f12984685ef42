"""Chroma's server, with its default graph. Its telemetry is off."""

import os
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from functools import partial
from importlib import metadata

import numpy as np

from bench import data, embeddings, loopback
from bench.indexes import EFFORTS, Index, least_effort, recall, true_neighbors
from bench.workload import THREADS, Timed

NO_TELEMETRY = {"ANONYMIZED_TELEMETRY": "False"}
# What the command `chroma` runs, which need not be on the PATH.
_COMMAND = "from chromadb.cli.cli import app; app()"


def _path():
    rows = embeddings.cache_file("minilm")
    return rows.with_name(f"chroma-{metadata.version('chromadb').replace('.', '-')}-{rows.stem}")


@contextmanager
def _client(folder):
    import chromadb

    port = loopback.free_port()
    place = ["--path", folder, "--host", loopback.HOST, "--port", port]
    settings = chromadb.Settings(anonymized_telemetry=False)
    connect = partial(chromadb.HttpClient, loopback.HOST, port, settings=settings)
    command = [sys.executable, "-c", _COMMAND, "run", *place]
    with loopback.serving(
        command, connect, signal.SIGTERM, env=os.environ | NO_TELEMETRY
    ) as client:
        yield client


def _build(folder):
    corpus = data.sentence_embeddings()[embeddings.HELD_OUT :]
    fields = [{"tenant": tenant} for tenant in data.tenants(len(corpus)).tolist()]
    ids = [str(number) for number in range(len(corpus))]
    graph = {"space": "ip", "ef_search": EFFORTS[0], "num_threads": THREADS}
    shutil.rmtree(folder, ignore_errors=True)
    with _client(folder) as client:
        start, step = time.perf_counter(), client.get_max_batch_size()
        docs = client.create_collection(
            "docs", configuration={"hnsw": graph}, embedding_function=None
        )
        for rows in (slice(first, first + step) for first in range(0, len(corpus), step)):
            docs.add(ids[rows], corpus[rows], fields[rows])
        docs.query(corpus[:1], n_results=1)
        return {"seconds": time.perf_counter() - start}


INDEX = Index(_path, _build)


@contextmanager
def _collection(effort):
    """A server reads ``ef_search`` only when it first loads the graph."""
    with _client(_path()) as client:
        docs = client.get_collection("docs", embedding_function=None)
        docs.modify(configuration={"hnsw": {"ef_search": effort}})
        yield docs


def peer(d, k, tenant=None):
    where = {"tenant": tenant} if tenant else None

    def reached(docs, count):
        found = docs.query(probes, n_results=count, where=where, include=[])["ids"]
        return recall([list(map(int, ids[:k])) for ids in found], true)

    def search(docs):
        run = partial(docs.query, n_results=k, where=where, include=["distances"])
        return [run(query) for query in d.queries]

    def arrays(answers):
        return [np.array([answer[key][0] for answer in answers]) for key in ("distances", "ids")]

    INDEX.record()
    probes, true = true_neighbors(k, tenant)
    # To ask for more results than ef_search is to raise it, and that needs no restart.
    with _collection(EFFORTS[0]) as docs:
        effort, _ = least_effort(partial(reached, docs))
    with _collection(effort) as docs:
        share = reached(docs, k)
        yield Timed(partial(search, docs), arrays, f"recall {share:.1%} at ef_search {effort}")
