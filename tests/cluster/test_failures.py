"""Workers and schedulers that come and go, and calls that are given up."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire
from tensorwire import (
    DeadlineExceededError,
    FailedPreconditionError,
    UnavailableError,
)
from tests.cluster.harness import LAUNCHER
from tests.store.harness import assert_same, assert_search, refused, serving, whole_numbers
from tests.support.servers import eventually
from tests.support.service import refused_start

pytestmark = pytest.mark.slow


def test_the_cluster_comes_and_goes(cluster, rng):
    corpus, queries = whole_numbers(rng, 3000, 4), whole_numbers(rng, 5, 4)

    def search():
        assert_search(client, "t", queries, corpus, k=40)

    def search_while_killing(held, victim):
        """Kills ``victim`` while the worker ``held`` is in the middle of its shard."""
        held.computed()
        (held.folder / "hold").touch()
        with ThreadPoolExecutor() as pool:
            searching = pool.submit(search)
            eventually(lambda: held.computed() or searching.done())
            assert not searching.done(), searching.exception()
            victim.kill()
        searching.result()

    def all_are_used(workers):
        for worker in workers:
            worker.computed()
        search()
        return all(worker.computed() for worker in workers)

    cluster.start_scheduler().kill()
    client = cluster.start_server()
    client.put("t", corpus, persistent=True)
    with refused(UnavailableError, f"knn: cannot reach the Dask scheduler at {cluster.address}"):
        search()
    assert_same(client.get("t"), corpus)

    scheduler = cluster.start_scheduler()
    with refused(UnavailableError, "has no workers"):
        search()
    (first,) = cluster.start_workers(1)
    search()
    second, third = cluster.start_workers(2)
    eventually(lambda: all_are_used([first, second, third]))

    search_while_killing(second, second)
    eventually(lambda: "a search lost part of the cluster" in client.server.log)
    (first.folder / "broken").touch()
    search()
    assert first.process.wait() == 1
    with refused(UnavailableError, "has no workers"):
        search_while_killing(third, third)

    (fourth,) = cluster.start_workers(1)
    search()
    with refused(UnavailableError, "cannot reach the Dask scheduler"):
        search_while_killing(fourth, scheduler)
    cluster.start_scheduler()
    cluster.start_workers(1)
    search()
    eventually(lambda: client.info().memory_used == 0)
    assert "Traceback" not in client.server.log


def test_a_call_that_is_given_up_frees_the_workers(shared_cluster, sharded, rng):
    """Each worker has one thread, and the search that is given up would keep it for minutes."""
    corpus = whole_numbers(rng, 200_000, 17)  # Too many features for a tree.
    sharded.put("t", corpus, persistent=True)

    def all_began():
        return all((worker.folder / "busy").exists() for worker in shared_cluster.workers)

    def expire():
        for timeout in (2, 4, 8):  # On a loaded machine it may expire before a worker starts.
            with refused(DeadlineExceededError, "knn"):
                sharded.knn(None, "t", 1, p=1.7, timeout=timeout)
            if all_began():
                break
        assert all_began()

    async def cancel():
        async with tensorwire.AsyncClient(sharded.server.address) as client:
            call = asyncio.create_task(client.knn(None, "t", 1, p=1.7))
            await asyncio.to_thread(eventually, all_began)
            call.cancel()

    for give_up in (expire, lambda: asyncio.run(cancel())):
        assert_search(sharded, "t", corpus[:1], corpus)
        assert all(worker.computed() for worker in shared_cluster.workers)
        give_up()
        eventually(lambda: sharded.info().memory_used == 0)
        assert sharded.knn(corpus[5], "t", 1, timeout=30).distances == 0


def test_searches_that_wait_for_a_worker_hold_up_no_other_op(cluster):
    cluster.start_scheduler()
    (worker,) = cluster.start_workers(1)
    client = cluster.start_server()
    client.put("t", [[1.0], [0.0]], persistent=True)
    (worker.folder / "hold").touch()
    with ThreadPoolExecutor() as pool:
        # Each has a filter of its own, so they share no pass.
        searches = [pool.submit(client.knn, [0.0], "t", 1, exclude=[0]) for _ in range(4)]
        try:
            eventually(worker.computed)
            assert client.max_abs([-2.0], timeout=20) == 2
        finally:
            (worker.folder / "hold").unlink()
    assert [search.result().indices for search in searches] == [1] * 4


def test_a_worker_searches_in_the_file_what_it_cannot_hold(cluster):
    cluster.start_scheduler()
    (worker,) = cluster.start_workers(1, memory_limit="400MiB")
    cluster.data.mkdir()
    huge = np.lib.format.open_memmap(cluster.data / "huge.npy", "w+", np.int8, (1 << 20, 255))
    huge[1_000_000] = 1
    huge.flush()
    client = cluster.start_server()
    found = client.knn(np.ones(255), "huge", 1, include=[3, 500_000, 1_000_000])
    assert (found.distances, found.indices) == (0, 1_000_000)
    assert client.radius_search(np.ones(255), "huge", 1).indices == 1_000_000
    assert worker.resident_bytes() < huge.nbytes


def test_rows_of_a_file_that_was_swapped_in_never_answer(shared_cluster, sharded, tmp_path):
    sharded.put("t", [[0.0], [1.0]], persistent=True)
    path, aside = shared_cluster.cluster.data / "t.npy", tmp_path / "aside"
    path.rename(aside)
    np.save(path, [[7.0], [5.0]])
    with refused(FailedPreconditionError, "changed by another program", "DAMAGED_FILE"):
        sharded.knn([0.0], "t", 2)
    aside.replace(path)  # The workers still hold the other file's rows.
    with refused(FailedPreconditionError, "changed by another program", "DAMAGED_FILE"):
        sharded.knn([0.0], "t", 2)
    sharded.put("t", [[0.0], [1.0]])
    assert_same(sharded.knn([0.0], "t", 2).distances, [0.0, 1.0])


@pytest.mark.slow
def test_a_replica_follows_the_writer_onto_the_same_workers(shared_cluster, sharded):
    def finds(distance, meanwhile):
        try:
            (found,) = replica.knn([9.0], "t", 1).distances
        except UnavailableError:
            found = None
        assert found in (distance, *meanwhile)
        return found == distance

    sharded.put("t", [[0.0], [1.0]], persistent=True)
    replica = shared_cluster.cluster.start_server("--read-only", "--follow")
    assert finds(8, meanwhile=[])
    sharded.append("t", [[7.0]])
    eventually(lambda: finds(2, meanwhile=[8]))
    sharded.put("t", [[4.0]])
    eventually(lambda: finds(5, meanwhile=[2, None]))
    assert replica.stat("t") == sharded.stat("t")
    replica.server.kill()


def test_bad_settings_are_refused_at_start(tmp_path):
    assert "needs --data-dir" in refused_start("--cluster=tcp://127.0.0.1:1", module=LAUNCHER)
    for address in ("127.0.0.1:1", "tcp://127.0.0.1", "tcp://127.0.0.1:99999"):
        message = refused_start("--cluster", address, "--data-dir", tmp_path, module=LAUNCHER)
        assert "must be tcp://HOST:PORT" in message
    flags = "--cluster=tls://127.0.0.1:1", "--data-dir", tmp_path
    missing = {
        f"DASK_DISTRIBUTED__COMM__TLS__{key}": str(tmp_path / "missing.pem")
        for key in ("CA_FILE", "CLIENT__CERT")
    }
    for variables, cause in (({}, "ca-file and client.cert"), (missing, "No such file")):
        message = refused_start(*flags, module=LAUNCHER, **variables)
        assert "distributed.comm.tls" in message
        assert cause in message


def test_only_a_cluster_needs_dask(tmp_path):
    for package in ("dask", "distributed"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('not installed')")
    flags = "--data-dir", tmp_path / "data"
    with serving(*flags, env={"PYTHONPATH": str(tmp_path)}) as client:
        client.put("t", [[1.0], [0.0]], persistent=True)
        assert client.knn([0.0], "t", 1).indices == 1
    message = refused_start("--cluster=tcp://127.0.0.1:1", *flags, PYTHONPATH=str(tmp_path))
    assert "needs the extra [dask]" in message
