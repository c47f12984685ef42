"""Collections with string ids and two fields."""

import itertools
import tempfile
from contextlib import contextmanager
from functools import partial

import numpy as np

import tensorwire
from bench import neighbors, qdrant
from bench.contenders import SETTINGS
from bench.data import TENANTS, gaussian, sentence_embeddings, tenants
from bench.embeddings import HELD_OUT
from bench.process import wait_until_idle
from bench.search_peers import one_at_a_time
from bench.workload import ALONE, ONE_CALL_EMBEDDED, Workload, absolute
from bench.workloads.search import WARM_UPS

SECTION = "Collections"
ROWS, FEATURES, K = 200_000, 384, 10
BARE = "our bare knn"
_BATCH = 50_000

serving = partial(tensorwire.local, **SETTINGS)


def columns(rows, d):
    """The ids and the fields. An id is its row's number, as the check of a search expects."""
    ids = [str(row) for row in rows]
    return ids, {"tenant": d.tenants[rows].tolist(), "text": [f"The text of row {i}." for i in ids]}


def filled(client, d, metric="euclidean"):
    collection = client.create_collection("docs", d.corpus.shape[1], metric=metric)
    for rows in np.array_split(np.arange(len(d.corpus)), -(-len(d.corpus) // _BATCH)):
        ids, fields = columns(rows, d)
        collection.upsert(ids, d.corpus[rows], fields=fields)
    return collection


def with_tenants(share, corpus, **more):
    labels = tenants(len(corpus))
    mask = {"mask": labels == TENANTS[share]} if share else {}
    return {"corpus": corpus, "tenants": labels, **mask, **more}


def sentences(count, share):
    rows = sentence_embeddings()
    return with_tenants(share, rows[HELD_OUT:], queries=rows[:count])


def find(collection, queries, where):
    hits = collection.search(queries, K, where=where)
    return hits.distances, hits.ids


def filter_of(share):
    return {"tenant": TENANTS[share]} if share else None


def warmed_up(search):
    for _ in range(WARM_UPS - 1):
        search()
        wait_until_idle()
    return search


def bare_knn(d):
    with serving() as client:
        corpus = client.put("corpus", d.corpus)
        rows = client.put("rows", np.flatnonzero(d.mask)) if hasattr(d, "mask") else None
        yield warmed_up(partial(client.knn, d.queries, corpus, K, include=rows))


def search(count, share, note="", *, what="200k × 384", metric="euclidean", **more):
    def prepare(ops, d):
        d.collection = filled(ops, d, metric)

    fields = {
        "name": f"collection search, {count} {'query' if count == 1 else 'queries'}, {what}, "
        + (f"{share:.0%} match" if share else "no filter")
        + note,
        "section": SECTION,
        "on": "server",
        "data": lambda scale: with_tenants(
            share, gaussian(ROWS, FEATURES), queries=gaussian(count, FEATURES, seed=1)
        ),
        "prepare": prepare,
        "ours": lambda ops, d: find(d.collection, d.queries, filter_of(share)),
        "warm_ups": WARM_UPS,
        "peers": {BARE: bare_knn},
        "peers_are_ours": True,
        "target": 0.8,
        "handicap": "A collection also finds the rows that match, and looks up the ids of its "
        "hits. The bare knn is given the rows, and gives their numbers.",
        **neighbors.check(metric, k=K),
    }
    return Workload(**fields | more)


def new_filter(share):
    """The same rows match each time, and the server cannot know that."""
    absent = (f"absent{number}" for number in itertools.count())

    def ours(ops, d):
        return find(d.collection, d.queries, {"tenant": {"$in": [TENANTS[share], next(absent)]}})

    return search(1, share, ", a new filter each time", ours=ours, target=None)


def after_an_upsert(share):
    """Rows are replaced by themselves, so that the answer stays the same."""
    rng = np.random.default_rng(3)

    def before(ops, d):
        ids, fields = columns(rows := rng.choice(len(d.corpus), 10, replace=False), d)
        d.collection.upsert(ids, d.corpus[rows], fields=fields)

    def alone(d):
        with serving() as client:
            yield warmed_up(partial(find, filled(client, d), d.queries, filter_of(share)))

    return search(
        1,
        share,
        ", just after an upsert of 10 rows",
        before=before,
        peers={ALONE: alone},
        target=None,
        target_slowdown=(1.25, 0.002),
        handicap="After a write, a search must leave out the replaced rows, and test the new ones.",
    )


def against_qdrant(count, share, batched, target=None, **more):
    def data(scale):
        qdrant.INDEX.ensure_built()
        return sentences(count, share)

    def ours(ops, d):
        search = partial(find, d.collection, where=filter_of(share))
        return search(d.queries) if batched else one_at_a_time(search, d.queries)

    peer = partial(qdrant.peer, k=K, tenant=TENANTS[share], batched=batched)
    return search(
        count,
        share,
        "" if batched else ", one at a time",
        what="100k sentence embeddings",
        metric="cosine",
        data=data,
        ours=ours,
        peers={"Qdrant Edge": peer},
        peers_are_ours=False,
        on="embedded",
        target=target,
        handicap="Qdrant may miss 1% of the neighbours, and its time leaves out its indexing.",
        **more,
    )


def filter_cost(name, where, peer, **more):
    """Both filters match the rows of one tenant. Each call adds a new name, so none is kept."""

    def counting(client, d, where):
        collection, numbers = client.create_collection("docs", 1), itertools.count()
        for rows in np.array_split(np.arange(ROWS), ROWS // _BATCH):
            ids, fields = columns(rows, d)
            fields["text"] = [text * 20 for text in fields["text"]]
            fields["meta"] = [{"owner": {"tenant": each}, "page": 1} for each in fields["tenant"]]
            collection.upsert(ids, d.corpus[rows], fields=fields)
        return lambda: collection.count(where=where([TENANTS[0.01], f"absent{next(numbers)}"]))

    def prepare(ops, d):
        d.count = counting(ops, d, where)

    def other(d):
        with tensorwire.embedded(**SETTINGS) as client:
            yield counting(client, d, of_tenants)

    return Workload(
        name=f"collection count, 200k rows, {name}",
        section=SECTION,
        data=lambda scale: with_tenants(0.01, gaussian(ROWS, 1)),
        prepare=prepare,
        ours=lambda ops, d: d.count(),
        peers={peer: other},
        peers_are_ours=True,
        reference=lambda d: d.mask.sum(),
        error=absolute,
        tolerance=0,
        **more,
    )


def of_tenants(names):
    return {"tenant": {"$in": names}}


def scattered_rows(d):
    """For each upsert, other rows to replace."""
    rng = np.random.default_rng(3)
    while True:
        yield rng.choice(len(d.corpus), len(d.vectors), replace=False)


@contextmanager
def upserting(d):
    def upsert():
        ids, fields = columns(next(picks), d)
        collection.upsert(ids, d.vectors, fields=fields)
        return lambda: (collection.get(ids, vectors=True).vectors, collection.count())

    with (
        tempfile.TemporaryDirectory() as folder,
        tensorwire.embedded(data_dir=folder, **SETTINGS) as client,
    ):
        collection, picks = filled(client, d), scattered_rows(d)
        yield upsert


def in_lancedb(d):
    import lancedb
    import pyarrow as pa

    def arrow(rows, vectors):
        ids, fields = columns(rows, d)
        lists = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
        return pa.table({"id": ids, "vector": lists, **fields})

    def read_back(table, ids):
        found = table.search().where(f"id IN {(*ids,)}").limit(None).to_arrow().to_pydict()
        vectors = dict(zip(found["id"], found["vector"], strict=True))
        return np.array([vectors[key] for key in ids]), table.count_rows()

    def upsert(table, picks):
        rows = arrow(next(picks), d.vectors)
        merge = table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
        merge.execute(rows)
        return lambda: read_back(table, rows["id"].to_pylist())

    with tempfile.TemporaryDirectory() as folder:
        database, everything = lancedb.connect(folder), arrow(np.arange(len(d.corpus)), d.corpus)
        plain, indexed = (database.create_table(name, everything) for name in ("plain", "indexed"))
        indexed.create_scalar_index("id")
        tables = {"no index": plain, "an index on the id": indexed}
        yield {name: partial(upsert, table, scattered_rows(d)) for name, table in tables.items()}


def durable_upsert(count, features, **more):
    def prepare(ops, d):
        with upserting(d) as d.upsert:
            yield

    return Workload(
        name=f"durable upsert, {count:,} rows into 200k × {features}",
        section=SECTION,
        data=lambda scale: with_tenants(
            None, gaussian(ROWS * scale, features), vectors=gaussian(count, features, seed=1)
        ),
        prepare=prepare,
        ours=lambda ops, d: d.upsert(),
        peers={"LanceDB": in_lancedb},
        handicap="An upsert syncs its rows to the disk before it returns.",
        reference=lambda d: (d.vectors, len(d.corpus)),
        sample=lambda read_back, d: read_back(),
        error=absolute,
        tolerance=0,
        **more,
    )


def start_up(features):
    """The first call by id also hashes every id."""

    def prepare(ops, d):
        with tempfile.TemporaryDirectory() as d.folder:
            with serving(data_dir=d.folder) as client:
                filled(client, d)
            yield

    def ours(ops, d):
        with serving(data_dir=d.folder) as client:
            return client.collection("docs").get(["7"], vectors=True).vectors

    return Workload(
        name=f"a server that starts on 200k × {features}, gets a row by id, and stops",
        section=SECTION,
        on="own",
        data=lambda scale: with_tenants(None, gaussian(ROWS * scale, features)),
        prepare=prepare,
        ours=ours,
        reference=lambda d: d.corpus[7:8],
        error=absolute,
        tolerance=0,
        grows=True,
    )


WORKLOADS = [
    *(search(count, share) for count in (1, 16) for share in (None, *TENANTS)),
    *map(new_filter, TENANTS),
    *(after_an_upsert(share) for share in (None, 0.5)),
    against_qdrant(16, 0.5, batched=False, target=1.2, section=ONE_CALL_EMBEDDED),
    against_qdrant(16, 0.01, batched=False, target=0.6, section=ONE_CALL_EMBEDDED, chart=True),
    *(against_qdrant(HELD_OUT, share, batched=True) for share in TENANTS),
    filter_cost(
        "$contains beside a test that leaves 1%",
        lambda names: {"text": {"$contains": "of row"}} | of_tenants(names),
        "that test alone",
        target=0.5,
    ),
    filter_cost(
        "a new filter on a path that was used before",
        lambda names: {"meta.owner.tenant": {"$in": names}},
        "the same filter on a field",
        target=0.9,
    ),
    durable_upsert(1000, FEATURES, target=1),
    durable_upsert(10, 32, grows=True),
    start_up(32),
]
