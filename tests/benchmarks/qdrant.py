"""Qdrant's filtered search, embedded. Its index is built once, and kept with its build time."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from importlib import metadata, util

import numpy as np

from tests.benchmarks import data, embeddings
from tests.benchmarks.hnsw import RECALL, recall
from tests.benchmarks.workload import THREADS, Timed

_BATCH = 4096


def _files():
    rows = embeddings.cache_file("minilm")
    name = f"qdrant-{metadata.version('qdrant-edge-py').replace('.', '-')}-{rows.stem}"
    return [rows.with_name(each) for each in (name, f"{name}.json")]


def ensure_built():
    if util.find_spec("qdrant_edge") and not _files()[1].exists():
        # Apart, so that its threads are not in the process that contenders fork from.
        subprocess.run([sys.executable, "-m", __name__], check=True)


def _build():
    """One segment with the default graph, an int8 copy, and links within each tenant."""
    import qdrant_edge as q

    folder, time_file = _files()
    corpus = data.sentence_embeddings()[embeddings.HELD_OUT :]
    tenants = data.tenants(len(corpus)).tolist()
    config = q.EdgeConfig(
        q.EdgeVectorParams(corpus.shape[1], q.Distance.Cosine),
        on_disk_payload=False,
        quantization_config=q.ScalarQuantizationConfig(q.ScalarType.Int8, always_ram=True),
        optimizers=q.EdgeOptimizersConfig(default_segment_number=1, max_segment_size=1 << 24),
        max_search_threads=THREADS,
    )
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with closing(q.EdgeShard.create(str(folder), config)) as shard:
        shard.update(q.UpdateOperation.create_field_index("tenant", q.PayloadSchemaType.Keyword))
        for first in range(0, len(corpus), _BATCH):
            rows = enumerate(corpus[first : first + _BATCH].tolist(), first)
            points = [q.Point(at, row, {"tenant": tenants[at]}) for at, row in rows]
            shard.update(q.UpdateOperation.upsert_points(points))
        start = time.process_time()
        shard.optimize()
        seconds = time.process_time() - start
        shard.flush()
    time_file.write_text(json.dumps({"cpu_seconds": seconds}))


def peer(d, k, tenant, batched):
    """Each form gets the least effort that reaches RECALL on the held-out queries."""
    import qdrant_edge as q

    where = q.Filter(must=[q.FieldCondition("tenant", match=q.MatchValue(tenant))])

    def requests(queries, params):
        nearest = map(q.Query.Nearest, queries.tolist())
        return [q.QueryRequest(k, query=each, filter=where, params=params) for each in nearest]

    def in_turn(made):
        return [shard.query(each) for each in made]

    def at_once(made):
        return shard.query_batch(q.QueryBatchRequest(made))

    def arrays(answers):
        distances = [[1 - point.score for point in answer] for answer in answers]
        return np.array(distances), np.array([[point.id for point in a] for a in answers])

    def graph(**quantization):
        options = q.QuantizationSearchParams(**quantization)
        for effort in (round(k * 1.25**step) for step in range(30)):
            yield f"ef {effort}", q.SearchParams(hnsw_ef=effort, quantization=options)

    efforts = {
        "int8 rescored": graph(rescore=True, oversampling=2),
        "float32": graph(ignore=True),
        "scan": [("exact", q.SearchParams(exact=True))],
    }
    probes, eligible = data.sentence_embeddings()[: embeddings.HELD_OUT], np.flatnonzero(d.mask)
    true = eligible[np.argpartition(-probes @ d.corpus[eligible].T, k)[:, :k]]
    folder, time_file = _files()
    with closing(q.EdgeShard.load(str(folder))) as shard:
        forms = {}
        for form, tries in efforts.items():
            for effort, params in tries:
                reached = recall(arrays(at_once(requests(probes, params)))[1], true)
                if reached >= RECALL:
                    call = partial(at_once if batched else in_turn, requests(d.queries, params))
                    forms[f"{form}, {effort}, recall {reached:.1%}"] = call
                    break
        seconds = json.loads(time_file.read_text())["cpu_seconds"]
        yield Timed(forms, arrays, f"indexed in {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    _build()
