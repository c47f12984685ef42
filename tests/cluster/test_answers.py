"""A sharded search gives what one server gives, and the store's methods keep working."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tensorwire import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from tests.cluster.harness import ROOT, ClusterServer
from tests.collection.model import Model, created
from tests.conftest import in_process
from tests.ops.search import test_bits
from tests.ops.search.test_chosen_rows import check_random_searches, grid
from tests.store.harness import MIB, assert_same, assert_search, refused, serving, whole_numbers
from tests.support.servers import clean_environment, eventually

slow = pytest.mark.slow
ONE = in_process("numpy")


def assert_same_bits(sharded, op, queries, corpus, *arguments, one=ONE, **options):
    """``corpus`` is what is stored as "t"."""
    got = getattr(sharded, op)(queries, "t", *arguments, **options)
    expected = getattr(one, op)(queries, corpus, *arguments, **options)
    for mine, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)


def test_a_collection_stays_on_the_server(sharded, rng):
    model = Model(rng, 4)
    collection = created(sharded, model)
    for _ in range(5):
        model.some_write()(collection)
    model.check(collection)
    assert collection.info().persistent
    assert sharded.info().memory_used >= 16 * len(model.rows)
    sharded.delete_collection("c")


def test_two_workers_answer_as_one_server(shared_cluster, sharded, rng):
    corpus, queries = whole_numbers(rng, 501, 2), whole_numbers(rng, 7, 2)
    sharded.put("t", corpus, persistent=True)
    assert_search(sharded, "t", queries, corpus, k=20)
    assert all(worker.computed() for worker in shared_cluster.workers)
    sharded.append("t", queries)
    corpus = np.vstack([corpus, queries])
    filters = {"mask": rng.random(508) < 0.7, "exclude": [0, 250, 251, 507, 0]}
    for asking in (queries, None):
        assert_same_bits(sharded, "knn", asking, corpus, 9, **filters)
        assert_same_bits(sharded, "radius_search", asking, corpus, 2, **filters)
    assert_same(sharded.get("t"), corpus)
    eventually(lambda: sharded.info().memory_used == 0)

    for node in (*shared_cluster.cluster.nodes, sharded.server):
        sockets = psutil.Process(node.process.pid).net_connections()
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize("measure", [{}, {"p": 1}, {"metric": "cosine"}], ids=str)
def test_two_workers_find_all_pairs_as_one_server(shared_cluster, sharded, rng, measure):
    # More rows than the first blocks of queries have, with ties at the radius and equal rows.
    x = rng.integers(1, 40, (700, 2)).astype(np.float32)
    radius = 1e-5 if measure.get("metric") else 2
    sharded.put("t", x, persistent=True)
    for op in ("find_duplicates", "dbscan"):
        seen = []
        for worker in shared_cluster.workers:
            worker.computed()  # Asking starts its record afresh.
        got = getattr(sharded, op)("t", radius, **measure, progress=lambda *r, s=seen: s.append(r))
        for mine, theirs in zip(got, getattr(ONE, op)(x, radius, **measure), strict=True):
            np.testing.assert_array_equal(mine, theirs, strict=True)
        assert len(np.unique(got[0])) > 2
        assert all(worker.computed() for worker in shared_cluster.workers)
        assert (seen, seen[-1][0]) == (sorted(set(seen)), seen[-1][1])
    for queries in (None, x[:9] + 1):
        options = {"mask": rng.random(700) < 0.7, **measure}
        counts = sharded.radius_count(queries, "t", radius, **options)
        np.testing.assert_array_equal(counts, ONE.radius_count(queries, x, radius, **options))


@slow
def test_a_cluster_takes_more_pairs_than_fit_and_reports_on_the_way(sharded, rng):
    x = rng.random((2000, 2))  # All are near, and their lists would take 61 MiB.
    sharded.put("t", x, persistent=True)
    seen = []
    counts = sharded.radius_count(None, "t", 2, progress=lambda done, total: seen.append(done))
    assert (counts == 1999).all()
    assert len(seen) > 2
    assert sharded.find_duplicates("t", 2).rows.tolist() == list(range(1, 2000))
    assert not sharded.dbscan("t", 2).labels.any()


def test_workers_refuse_integers_that_float64_would_round(sharded):
    sharded.put("t", np.uint64([[1], [2], [3], [2**63 + 1]]), persistent=True)
    with pytest.raises(InvalidArgumentError, match="corpus must be exact in float64"):
        sharded.knn([1], "t", 1, p=0)


def test_packed_bits(sharded, rng):
    corpus = test_bits.random_bits(rng, "u8", 90, 2)
    sharded.put("t", corpus, persistent=True)
    test_bits.check_random_searches(sharded, rng, corpus, "t")


@slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
def test_every_metric_has_the_same_bits(sharded, rng, dtype):
    corpus = (9 * rng.standard_normal((150, 6))).astype(dtype)[rng.integers(0, 150, 700)]
    queries = np.vstack([corpus[:2], rng.standard_normal((3, 6)), np.full((1, 6), np.nan)])
    if dtype != "int8":
        corpus[[3, 400, 699], 1], corpus[[9, 500], 2], corpus[[20, 600]] = np.nan, np.inf, 0
    sharded.put("t", corpus, persistent=True)
    metrics = [{"p": p} for p in (0, 1, 1.7, 2, np.inf)]
    for metric in metrics + [{"metric": name} for name in ("sqeuclidean", "cosine", "neg_dot")]:
        for k in (3, 400, 10_000):
            assert_same_bits(sharded, "knn", queries, corpus, k, **metric)
        radius = ONE.knn(queries[0], corpus, 60, **metric).distances[-1]
        assert_same_bits(sharded, "radius_search", queries, corpus, radius, **metric)
    assert_same_bits(sharded, "knn", None, corpus, 2)
    assert_same_bits(sharded, "knn", None, corpus, 699)


@slow
@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (2, 3), (3, 3), (17, 3), (5, 0)])
def test_small_corpora_and_filters_that_leave_little(sharded, rng, shape):
    corpus, queries = whole_numbers(rng, *shape), whole_numbers(rng, 2, shape[1])
    sharded.put("t", corpus, persistent=True)
    rows = np.arange(len(corpus))
    for filters in (
        {},
        {"exclude": rows},
        {"exclude": rows[1:].astype(np.uint8)},
        {"mask": rows > 10, "exclude": rows[::4]},
    ):
        for asking in (queries, queries[0], queries[:0], None):
            assert_same_bits(sharded, "knn", asking, corpus, 4, **filters)
            assert_same_bits(sharded, "radius_search", asking, corpus, 12, **filters)
    with refused(InvalidArgumentError, "exclude must be in"):
        sharded.knn(queries, "t", 1, exclude=[len(corpus)])


@slow
def test_many_queries_go_in_rounds(sharded, rng):
    corpus = whole_numbers(rng, 300, 2048)
    sharded.put("t", corpus, persistent=True)
    for asking in (None, corpus[::-1]):
        assert_same_bits(sharded, "knn", asking, corpus, 2)
        assert_same_bits(sharded, "radius_search", asking, corpus, 335)


@slow
def test_a_corpus_larger_than_the_servers_memory(shared_cluster, sharded, rng):
    corpus = rng.integers(-9, 10, (500_000, 64), np.int8).astype(np.float32)
    queries = whole_numbers(rng, 3, 64)
    corpus[[7, 249_999, 250_000, 499_999]] = queries[0]
    server, workers = sharded.server, shared_cluster.workers
    sharded.put("t", queries, persistent=True)
    sharded.knn(queries, "t", 1)
    before, idle = server.peak_resident_bytes(), [worker.resident_bytes() for worker in workers]

    with refused(ResourceExhaustedError, "limit is 50,331,648"):
        sharded.put("t", corpus, persistent=False)
    sharded.put("t", corpus)
    sharded.append("t", queries.astype(np.float64))
    corpus = np.vstack([corpus, queries])
    assert corpus.nbytes > 2 * sharded.info().memory_limit
    with serving() as one:
        one.put("t", corpus)
        assert_same_bits(sharded, "knn", queries, "t", 50, one=one, exclude=[7])
        assert_same_bits(sharded, "radius_search", queries, "t", 46, one=one)
    assert_same(sharded.get("t"), corpus)
    picked = rng.integers(0, len(corpus), 9000)
    assert_same(sharded.get("t", indices=picked), corpus[picked])
    sharded.put("copy", "t", persistent=True)
    assert_same(np.load(shared_cluster.cluster.data / "copy.npy"), corpus)
    with refused(ResourceExhaustedError, "cdist: needs"):
        sharded.cdist(queries, "t")
    with refused(ResourceExhaustedError, "radius_search: needs"):
        sharded.radius_search(queries, "t", np.inf)
    assert server.peak_resident_bytes() - before < 48 * MIB

    def held():
        return [worker.resident_bytes() - size for worker, size in zip(workers, idle, strict=True)]

    assert min(held()) > 0.4 * corpus.nbytes
    sharded.delete("t")
    eventually(lambda: max(held()) < 0.4 * corpus.nbytes)


@slow
def test_other_uses_read_the_file(sharded, rng):
    corpus, queries = whole_numbers(rng, 40, 3), whole_numbers(rng, 5, 3)
    sharded.put("t", corpus, persistent=True)
    sharded.put("queries", queries, persistent=True)
    sharded.put("deleted", [4, 5], persistent=True)
    assert sharded.info().memory_used == 16
    assert_same(sharded.cdist("queries", "t"), ONE.cdist(queries, corpus))
    found = sharded.knn("queries", "t", 3, exclude="deleted")
    assert_same(found.indices, ONE.knn(queries, corpus, 3, exclude=[4, 5]).indices)
    assert_same(sharded.knn("t", "t", 2).indices, ONE.knn(corpus, corpus, 2).indices)
    assert_same(sharded.get("t", indices=[]), corpus[:0])
    sharded.append("t", "queries")
    corpus = np.vstack([corpus, queries])
    with refused(FailedPreconditionError, "is persistent"):
        sharded.set_rows("t", [0], queries[:1])
    for persistent in (False, True):
        sharded.put("t", "t", persistent=persistent)
        assert_search(sharded, "t", queries, corpus)


@slow
def test_a_broken_upload_or_a_full_disk_leaves_the_tensor(shared_cluster, sharded):
    def give_up(sent, total):
        if sent > 4 * MIB:
            raise RuntimeError("stop")

    before = sharded.put("t", [[1.0]], persistent=True)
    with pytest.raises(RuntimeError, match="stop"):
        sharded.put("t", np.zeros((MIB, 2)), progress=give_up)
    with refused(ResourceExhaustedError, "are free", "DISK_FULL"):
        sharded.put("t", np.broadcast_to(0.0, (1 << 48, 2)))
    eventually(lambda: not list(shared_cluster.cluster.data.glob("*.tmp")))
    assert sharded.list_tensors() == [before]


@slow
def test_searches_during_writes_see_whole_versions(sharded):
    """Version n is n rows of one value, which changes with each put."""
    sharded.put("t", [[0.0]], persistent=True)
    acknowledged, last = 1, 60

    def read():
        while (least := acknowledged) < last:
            distances, indices = sharded.knn([0.0], "t", 100)
            assert least <= len(indices) <= acknowledged + 1
            assert_same(indices, np.arange(len(indices)))
            assert set(distances) == {len(indices) // 10}

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for n in range(2, last + 1):
                if n % 10:
                    sharded.append("t", [[n // 10]])
                else:
                    sharded.put("t", np.full((n, 1), n / 10))
                acknowledged = n
                assert len(sharded.knn([0.0], "t", 100).indices) == n
        finally:
            acknowledged = last
    for reader in readers:
        reader.result()


@slow
def test_dropped_in_files_are_sharded(shared_cluster, rng, tmp_path):
    corpus, queries = whole_numbers(rng, 301, 5), whole_numbers(rng, 4, 5)
    np.save(tmp_path / "t.npy", np.asfortranarray(corpus.astype(">f4")))
    flags = "--cluster", shared_cluster.cluster.address, "--data-dir", tmp_path
    with ClusterServer(*flags, cwd=ROOT) as server, server.client(timeout=60) as client:
        for _ in range(2):
            assert_search(client, "t", queries, corpus)
            assert_same_bits(client, "knn", None, corpus, 2)
            assert_same(client.get("t", indices=[300, 2]), corpus[[300, 2]])
            client.append("t", queries)
            corpus = np.vstack([corpus, queries])
        np.save(tmp_path / "t.npy", -corpus)
        for call in (lambda: client.knn(queries, "t", 1), lambda: client.get("t")):
            with refused(FailedPreconditionError, "changed by another program", "DAMAGED_FILE"):
                call()
        server.process.terminate()
        assert server.process.wait() == 0


@slow
@pytest.mark.parametrize(("backend", "like"), [("numba", "numba"), ("cuda", "emulated")])
def test_workers_run_their_own_back_end(cluster, rng, backend, like):
    """Each cuda worker has an emulated GPU to itself, and the server runs on NumPy."""
    cluster.start_scheduler()
    workers = cluster.start_workers(2, backend)
    client = cluster.start_server()
    rows = 40_000 if backend == "numba" else 400
    corpus = rng.standard_normal((rows // 2, 24), np.float32)[rng.integers(0, rows // 2, rows)]
    queries = rng.standard_normal((3, 24), np.float32)
    client.put("t", corpus, persistent=True)
    for _ in range(3):
        assert_same_bits(client, "knn", queries, corpus, 6, one=in_process(like))
        client.append("t", queries)
        corpus = np.vstack([corpus, queries])
    assert not any(worker.computed() for worker in workers)  # Only NumPy would have said so.


def test_a_pipeline_searches_on_the_workers_and_runs_the_rest_here(sharded, rng):
    corpus = whole_numbers(rng, 90, 3)
    sharded.put("t", corpus, persistent=True)
    p = sharded.pipeline()
    queries = p.take("t", [0, 89]) + 1
    found = p.knn(queries, "t", 4, exclude=p.reshape(p.knn(queries, "t", 1).indices, -1))
    p.append("t", p.reduce(p.take("t", found.indices), "max", axis=1))
    found = p.run(found)

    queries = corpus[[0, 89]] + 1
    expected = ONE.knn(queries, corpus, 4, exclude=ONE.knn(queries, corpus, 1).indices.ravel())
    assert_same(found.distances, expected.distances)
    grown = np.vstack([corpus, corpus[expected.indices].max(axis=1)])
    assert_same_bits(sharded, "knn", queries, grown, 92)

    p = sharded.pipeline()
    p.delete("other")
    p.add_to_rows("t", [0], 1)
    with refused(FailedPreconditionError, r"step 1 \(add_to_rows\): 't' is persistent"):
        p.run()


def test_chosen_rows_and_batches(sharded, rng):
    corpus = grid(rng, 41, 3)
    sharded.put("t", corpus, persistent=True)
    check_random_searches(sharded, rng, corpus, "t")
    batch = grid(rng, 3, 9, 2)
    sharded.put("t", batch, persistent=True)
    assert_same_bits(sharded, "knn", None, batch, 4, lengths=[9, 2, 0])


@slow
def test_searches_leave_nothing_on_the_scheduler(shared_cluster, sharded):
    sharded.put("t", [[0.0], [1.0]], persistent=True)
    records = []
    for _ in range(2):
        for _ in range(10):
            sharded.knn([0.0], "t", 1)
        records.append(shared_cluster.cluster.scheduler_records())
    assert records[0] == records[1] > 0


def test_an_embedded_client_searches_on_the_cluster_and_leaves_no_thread(shared_cluster, tmp_path):
    program = """if True:
        import sys, threading, tensorwire
        from tests.cluster.loopback import keep_to_loopback

        keep_to_loopback()
        with tensorwire.embedded(cluster=sys.argv[1], data_dir=sys.argv[2]) as client:
            client.put("t", [[0.0], [3.0], [1.0]])
            print(client.knn([0.9], "t", 2).indices)
        print([each.name for each in threading.enumerate() if "tensorwire" in each.name])
    """
    done = subprocess.run(
        [sys.executable, "-c", program, shared_cluster.cluster.address, tmp_path],
        env=clean_environment(TENSORWIRE_BACKEND="numpy"),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.stderr, done.stdout) == ("", "[2 0]\n[]\n")
