"""Calls that overlap each see one whole version, and lose no write."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire import FailedPreconditionError
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.store.access import Access
from tests.store.harness import assert_same, serving
from tests.support.servers import eventually

ROWS, FEATURES, ADDED = 6000, 16, 50
WRITES = 30


def race(client, write, version_in):
    """``write(n)`` makes version n. ``version_in`` tells it from all rows' distances to 0."""
    acknowledged, seen = 0, set()

    def search():
        return client.knn(np.zeros(FEATURES), "t", 10 * ROWS, metric="sqeuclidean")

    def read():
        while acknowledged < WRITES:
            least = acknowledged
            found = search()
            version = version_in(found.distances[np.argsort(found.indices)] / FEATURES)
            assert least <= version <= acknowledged + 1
            seen.add(version)

    def is_seen():
        return acknowledged in seen or any(reader.done() for reader in readers)

    search()  # Kernels compile now, and not while the writes go by.
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for version in range(1, WRITES + 1):
                write(version)
                acknowledged = version
                if version % 10 == 5:  # Or all the writes could go by during one search.
                    eventually(is_seen)
        finally:
            acknowledged = WRITES
    for reader in readers:
        reader.result()


@pytest.fixture(params=["numpy", pytest.param("numba", marks=pytest.mark.slow)])
def searcher(request):
    if request.param == "numpy":
        yield request.getfixturevalue("client")
    else:
        with serving(backend="numba") as client:
            yield client


def test_searches_see_whole_appends(searcher):
    searcher.put("t", np.zeros((ROWS, FEATURES), np.float32), persistent=False)

    def version_in(squares):
        version = (len(squares) - ROWS) // ADDED
        expected = np.repeat(np.arange(version + 1), [ROWS] + [ADDED] * version)
        np.testing.assert_array_equal(squares, expected**2)
        return version

    race(searcher, lambda n: searcher.append("t", np.full((ADDED, FEATURES), n)), version_in)


def test_searches_see_whole_updates(searcher):
    ones = np.ones((ROWS, FEATURES), np.float32)
    searcher.put("t", 0 * ones, persistent=False)

    def write(n):
        if n % 5 == 0:
            searcher.put("t", n * ones)
        elif n % 2:
            searcher.add_to_rows("t", np.arange(ROWS), ones)
        else:
            searcher.set_rows("t", np.arange(ROWS), n * ones)

    def version_in(squares):
        np.testing.assert_array_equal(squares, np.full(ROWS, squares[0]))
        return int(np.sqrt(squares[0]))

    race(searcher, write, version_in)


def test_a_put_to_its_own_name_loses_no_append(client, server):
    client.put("t", np.zeros(0, np.int64), persistent=False)

    def write(number):
        client.append("t", [number])
        client.put("t", "t", persistent=True)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(30)))
    assert_same(np.sort(client.get("t")), np.arange(30))
    assert_same(np.load(server.data / "t.npy"), client.get("t"))


def test_one_of_many_conditional_writes_wins(client):
    version = client.put("t", [0], persistent=True).version
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(client.append, "t", [1], if_version=version) for _ in range(8)]
    errors = [type(call.exception()) for call in calls if call.exception()]
    assert errors == [FailedPreconditionError] * 7
    assert_same(client.get("t"), [0, 1])


def test_a_slow_disk_holds_up_no_reader_and_no_other_name(client, server):
    client.put("t", [1], persistent=True)
    server.cue("hold", 0)
    with ThreadPoolExecutor() as pool:
        append = pool.submit(client.append, "t", [2])
        eventually(lambda: server.steps)
        assert_same(client.get("t"), [1])
        client.put("other", [3], persistent=True)
        assert not append.done()
        server.cue()
    assert append.result().shape == (2,)


def test_a_broken_upload_changes_nothing(client):
    def give_up(sent, total):
        if sent > total // 2:
            raise RuntimeError("stop")

    before = client.put("t", [1.0], persistent=True)
    for write in (client.put, client.append):
        with pytest.raises(RuntimeError, match="stop"):
            write("t", np.zeros(1 << 20), progress=give_up)
    eventually(lambda: client.info().memory_used == 8)
    assert client.list_tensors() == [before]


def test_a_reader_of_two_names_is_not_starved():
    access, updates = Access(), 0

    def update(name):
        nonlocal updates
        for _ in range(50):
            hold = access.acquire([name], True, Cancellation(60))
            with counting:
                updates += 1
            access.release(hold)

    def read():
        hold = access.acquire("ab", False, Cancellation(60))
        waited_for = updates
        time.sleep(0.01)
        assert updates == waited_for
        access.release(hold)
        return waited_for

    counting, first = threading.Lock(), access.acquire("ab", True, Cancellation())
    with ThreadPoolExecutor(5) as pool:
        for name in "aabb":
            pool.submit(update, name)
        eventually(lambda: sum(map(len, access._lines.values())) == 6)
        reader = pool.submit(read)
        eventually(lambda: sum(map(len, access._lines.values())) == 8)
        access.release(first)
    assert reader.result() == 4
