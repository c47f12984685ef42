"""Search of a corpus that exceeds the memory budget, beside a server that holds it whole."""

import functools
import os
import tempfile
from pathlib import Path

import tensorwire
from tests.benchmarks import neighbors
from tests.benchmarks.data import gaussian
from tests.benchmarks.workload import THREADS, Workload
from tests.benchmarks.workloads.search import FEATURES, ROWS, K, made, queries, searches_to_copy


def in_memory(d):
    with tensorwire.local(backend="numba", threads=THREADS) as client:
        search = functools.partial(client.knn, d.queries, client.put("corpus", d.corpus), K)
        for _ in range(searches_to_copy(len(d.queries))):
            search()
        yield search


def evict_from_page_cache(ops, d):
    """A folder on tmpfs has no other place for its pages, so point TMPDIR at a disk."""
    with d.file.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def workload(count, times, note, **details):
    def prepare(ops, d):
        options = {"backend": "numba", "threads": THREADS, "memory_limit": d.corpus.nbytes // times}
        with (
            tempfile.TemporaryDirectory() as folder,
            tensorwire.local(data_dir=folder, **options) as d.client,
        ):
            d.client.put("corpus", d.corpus, persistent=True)
            d.file = Path(folder, "corpus.npy")
            yield

    return Workload(
        name=f"knn, {queries(count)}, {times} times the budget, {note}",
        section="Beyond memory",
        data=made(gaussian, count, ROWS, FEATURES),
        prepare=prepare,
        ours=lambda ops, d: d.client.knn(d.queries, "corpus", K),
        peers={"the same in memory": in_memory},
        handicap="The rows that no screen rules out are read from the file.",
        **neighbors.check("euclidean", k=K),
        **details,
    )


WORKLOADS = [
    *(workload(count, 3, "file in the page cache", target=1 / 1.5) for count in (1, 16, 256)),
    workload(16, 3, "cold page cache", before=evict_from_page_cache),
    workload(16, 10, "streamed from the page cache"),
]
