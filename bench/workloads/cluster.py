"""Search on a Dask cluster of one-thread workers, through a real client and server."""

import functools
import tempfile
from contextlib import contextmanager
from pathlib import Path

from bench import neighbors
from bench.data import gaussian
from bench.workload import Workload
from bench.workloads.search import FEATURES, ROWS, K


@contextmanager
def sharded_search(d, workers):
    from tests.cluster.harness import Cluster

    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.start_scheduler()
        cluster.start_workers(workers, "numba")
        client = cluster.start_server()
        client.put("corpus", d.corpus, persistent=True)
        yield functools.partial(client.knn, d.queries, "corpus", K)


def one_worker(d):
    with sharded_search(d, 1) as search:
        yield search


def workload(name, workers, queries, rows, **details):
    def prepare(ops, d):
        with sharded_search(d, workers) as d.search:
            yield

    return Workload(
        name=name,
        section="Shards",
        on="own",
        data=lambda scale: {
            "corpus": gaussian(rows, FEATURES),
            "queries": gaussian(queries, FEATURES, seed=1),
        },
        prepare=prepare,
        ours=lambda ops, d: d.search(),
        **neighbors.check("euclidean", k=K),
        **details,
    )


WORKLOADS = [
    workload(
        "knn on two one-thread workers, 1024 queries, 200k × 384",
        workers=2,
        queries=1024,
        rows=ROWS,
        peers={"one worker": one_worker},
        peers_are_ours=True,
        target=1.6,
    ),
    # With so few rows the search itself takes next to nothing.
    *(
        workload(f"the fixed cost of a query on {name}", workers, queries=1, rows=64)
        for workers, name in ((1, "one worker"), (4, "four workers"))
    ),
]
