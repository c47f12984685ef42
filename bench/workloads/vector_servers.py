"""A collection on our server beside pgvector and Chroma's server, all over loopback TCP."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from bench import chroma, neighbors, postgres
from bench.contenders import as_peer
from bench.data import TENANTS, gaussian
from bench.search_peers import one_at_a_time
from bench.workload import ONE_CALL_SERVED, THREADS, Workload, absolute
from bench.workloads.collections import FEATURES, K, filled, filter_of, find, sentences

PEERS = {"pgvector": postgres, "Chroma": chroma}
# Several, so that a graph does not find its one path in the CPU's cache.
QUERIES = 16
WRITERS, UPSERTS = 16, 64


@contextmanager
def durable_server():
    from tests.support.servers import Server

    with (
        tempfile.TemporaryDirectory() as folder,
        Server("--threads", THREADS, "--data-dir", folder, backend="numba") as server,
        server.client() as client,
    ):
        yield client


def with_indexes(share, count, afresh=False):
    def data(scale):
        for module in PEERS.values():
            module.INDEX.ensure_built(afresh)
        return sentences(count, share)

    return data


def loading():
    """The peers load once, one after the other, and the searches below use what they built."""

    def prepare(ops, d):
        with durable_server() as d.client:
            yield

    def empty(ops, d):
        for collection in d.client.list_collections():
            d.client.delete_collection(collection.name)

    def loaded(module, d):
        for timed in module.peer(d, K):
            note = "timed once"
            yield timed._replace(seconds=module.INDEX.record()["seconds"], note=note)

    return Workload(
        name="loading 100k sentence embeddings durably, until they can be searched",
        section=ONE_CALL_SERVED,
        on="own",
        data=with_indexes(None, 1, afresh=True),
        prepare=prepare,
        before=empty,
        ours=lambda ops, d: find(filled(d.client, d, "cosine"), d.queries, None),
        peers={name: partial(loaded, module) for name, module in PEERS.items()},
        **neighbors.check("cosine", k=K),
    )


def search(share, target, **more):
    def prepare(ops, d):
        with durable_server() as client:
            d.search = partial(find, filled(client, d, "cosine"), where=filter_of(share))
            yield

    matching = f"{share:.0%} match" if share else "no filter"
    return Workload(
        name=f"served search, {QUERIES} queries, 100k sentence embeddings, {matching}, "
        "one at a time",
        section=ONE_CALL_SERVED,
        on="own",
        data=with_indexes(share, QUERIES),
        prepare=prepare,
        ours=lambda ops, d: one_at_a_time(d.search, d.queries),
        warm_ups=3,
        peers={
            name: partial(module.peer, k=K, tenant=TENANTS.get(share))
            for name, module in PEERS.items()
        },
        target=target,
        handicap="An HNSW index may miss 1% of the neighbours, and our search misses none.",
        **neighbors.check("cosine", k=K),
        **more,
    )


def upserts(writers):
    def prepare(ops, d):
        with durable_server() as client, ThreadPoolExecutor(writers) as d.writers:
            d.collection, d.numbers = client.create_collection("docs", FEATURES), itertools.count()
            yield

    def ours(ops, d):
        ids = [str(number) for number in itertools.islice(d.numbers, UPSERTS)]
        list(d.writers.map(lambda key, row: d.collection.upsert([key], row[None]), ids, d.vectors))
        return lambda: d.collection.get(ids, vectors=True).vectors

    return Workload(
        name=f"{UPSERTS} durable upserts of one row, from {writers} writers",
        section=ONE_CALL_SERVED,
        on="own",
        data=lambda scale: {"vectors": gaussian(UPSERTS, FEATURES)},
        prepare=prepare,
        ours=ours,
        reference=lambda d: d.vectors,
        sample=lambda read_back, d: read_back(),
        error=absolute,
        tolerance=0,
    )


WORKLOADS = [
    loading(),
    search(None, 1.5, chart=True),
    search(0.5, 4, chart=True),
    search(0.01, 1, against="pgvector"),
    replace(
        upserts(WRITERS), peers={"one writer": as_peer(upserts(1))}, peers_are_ours=True, target=4
    ),
]
