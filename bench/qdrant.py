"""Qdrant's filtered search, embedded. Its index is built once, and kept with its build time."""

import shutil
import time
from contextlib import closing
from functools import partial
from importlib import metadata

import numpy as np

from bench import data, embeddings
from bench.indexes import RECALL, Index, recall, true_neighbors
from bench.workload import THREADS, Timed

_BATCH = 4096


def _path():
    rows = embeddings.cache_file("minilm")
    name = f"qdrant-{metadata.version('qdrant-edge-py').replace('.', '-')}-{rows.stem}"
    return rows.with_name(name)


def _build(folder):
    """One segment with the default graph, an int8 copy, and links within each tenant."""
    import qdrant_edge as q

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
    return {"cpu_seconds": seconds}


INDEX = Index(_path, _build)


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
    seconds, (probes, true) = INDEX.record()["cpu_seconds"], true_neighbors(k, tenant)
    with closing(q.EdgeShard.load(str(_path()))) as shard:
        forms = {}
        for form, tries in efforts.items():
            for effort, params in tries:
                reached = recall(arrays(at_once(requests(probes, params)))[1], true)
                if reached >= RECALL:
                    call = partial(at_once if batched else in_turn, requests(d.queries, params))
                    forms[f"{form}, {effort}, recall {reached:.1%}"] = call
                    break
        yield Timed(forms, arrays, f"indexed in {seconds:.0f} CPU seconds")
