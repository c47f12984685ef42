"""Search of a corpus that exceeds the memory budget, beside a server that holds it whole."""

import os
import tempfile
from pathlib import Path

import tensorwire
from bench import neighbors
from bench.contenders import as_peer
from bench.data import gaussian
from bench.workload import THREADS, Workload
from bench.workloads.search import FEATURES, ROWS, WARM_UPS, K, knn, made, queries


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
        on="own",
        data=made(gaussian, count, ROWS, FEATURES),
        prepare=prepare,
        ours=lambda ops, d: d.client.knn(d.queries, "corpus", K),
        warm_ups=WARM_UPS,
        peers={"the same in memory": as_peer(knn(count, on="server"))},
        peers_are_ours=True,
        handicap="The rows that no screen rules out are read from the file.",
        **neighbors.check("euclidean", k=K),
        **details,
    )


WORKLOADS = [
    *(workload(count, 3, "file in the page cache", target=1 / 1.5) for count in (1, 16, 256)),
    workload(16, 3, "cold page cache", before=evict_from_page_cache),
    workload(16, 10, "streamed from the page cache"),
]
