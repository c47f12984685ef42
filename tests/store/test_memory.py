"""What the store holds of the budget: tensors, spare rows, attachments and names."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire
from tensorwire import InvalidArgumentError, ResourceExhaustedError
from tensorwire.v1 import store_pb2, store_pb2_grpc
from tests.store.harness import (
    MIB,
    assert_same,
    assert_search,
    names,
    refused,
    serving,
    whole_numbers,
)
from tests.support.in_process import wait_for_every_builder
from tests.support.servers import eventually
from tests.support.service import operand


def test_a_full_store_refuses_and_evicts_nothing(client):
    block = np.arange(20 * MIB, dtype=np.uint8)
    client.put("a", block, persistent=False)
    client.put("b", "a", persistent=False)
    for call in (
        lambda: client.put("c", block, persistent=False),
        lambda: client.put("a", block),
        lambda: client.append("a", block[: MIB * 9]),
    ):
        with refused(ResourceExhaustedError, "limit is 67,108,864 bytes.*take 41,943,040"):
            call()
    assert names(client) == ["a", "b"]
    client.delete("a")
    client.put("c", block, persistent=False)
    assert_same(client.get("b"), block)


def test_a_slow_download_of_some_rows_does_not_keep_a_deleted_tensor():
    with serving() as client, client.server.channel() as channel:
        client.put("t", np.ones((100, MIB), np.uint8), persistent=False)
        request = store_pb2.GetRequest(header={"name": "t", "indices": operand(np.arange(30))})
        download = store_pb2_grpc.StoreServiceStub(channel).Get(iter([request]))
        next(download)
        before = client.server.resident_bytes()
        client.delete("t")
        assert 30 * MIB <= client.info().memory_used < 50 * MIB
        eventually(lambda: before - client.server.resident_bytes() > 80 * MIB, 5)


def test_appends_copy_a_small_tensor_seldom(client):
    row = np.ones((1, 64), np.float32)
    used = []
    for _ in range(200):
        client.append("t", row, persistent=False)
        used.append(client.info().memory_used)
    # In the heap, it is copied whenever its buffer changes size.
    copied = sum(before for before, after in itertools.pairwise(used) if after != before)
    assert 0 < copied <= 3 * 200 * row.nbytes
    assert all(rows <= size / row.nbytes <= 1.5 * rows for rows, size in enumerate(used, 1))


def test_spare_rows_give_way_when_memory_is_short(client):
    client.put("t", np.zeros(30 * MIB, np.uint8), persistent=False)
    client.append("t", [7])
    assert 30 * MIB < client.info().memory_used <= 34 * MIB
    assert_same(client.get("t", indices=[0, 30 * MIB]), np.uint8([0, 7]))


@pytest.mark.parametrize(
    "first", [1, *(pytest.param(rows * 1024, marks=pytest.mark.slow) for rows in (9, 80))]
)
def test_a_tensor_grows_to_nine_tenths_of_the_budget_and_deleting_returns_it(first):
    limit, rows = 128 * MIB, np.arange(MIB // 2, dtype=np.float32).reshape(-1, 256)
    with serving(f"--memory-limit={limit}") as client:
        idle = client.server.resident_bytes()
        stored = client.put("t", np.ones((first, 256), np.float32))
        while stored.shape[0] * 1024 < 0.9 * limit:
            stored = client.append("t", rows)
        assert client.server.peak_resident_bytes() < idle + 1.1 * limit
        assert client.info().memory_used <= stored.shape[0] * 1024 + 2 * MIB
        picked = client.get("t", indices=[first - 1, first, stored.shape[0] - 1])
        assert_same(picked, np.vstack([np.ones(256, np.float32), rows[0], rows[-1]]))
        client.delete("t")
        eventually(lambda: client.server.resident_bytes() < idle + 0.15 * limit, 5)


@pytest.mark.parametrize("step", [300_000, 512_000])
def test_spare_rows_do_not_cost_a_tensor_its_last_move(step):
    limit, values = 64 * MIB, np.zeros(step, np.uint8)
    with serving(f"--memory-limit={limit}") as client:
        for _ in range(int(0.75 * limit) // step):
            stored = client.append("t", values)
        assert stored.shape[0] > 0.7 * limit


def test_a_refused_append_gives_back_what_it_grew_by(client):
    before = client.put("t", np.zeros(10 * MIB, np.uint8), persistent=False)
    used = client.info().memory_used
    values = np.full(3 * MIB, 7, np.int16)
    values[-1] = 256
    with refused(InvalidArgumentError, "256"):
        client.append("t", values)
    assert (client.stat("t"), client.info().memory_used) == (before, used)
    client.append("t", values[:-1])
    assert_same(client.get("t")[10 * MIB - 1 :], np.append(0, values[:-1]).astype(np.uint8))


@pytest.mark.slow
def test_resident_memory_stays_near_the_budget_under_churn(rng):
    """Again and again, tensors fill the store, most go, and some of another size follow."""
    limit, values = 384 * MIB, np.ones(100 * MIB, np.uint8)
    with serving(f"--memory-limit={limit}") as client:
        idle, held = client.server.resident_bytes(), []
        fresh = (f"t{number}" for number in itertools.count())

        def fill(most):
            refusals = 0
            while refusals < 6:
                size = int(most * 2 ** rng.uniform(-2 if most == MIB else -6, 0))
                name = str(rng.choice(held)) if held and rng.random() < 0.4 else next(fresh)
                try:
                    (client.put if rng.random() < 0.5 else client.append)(name, values[:size])
                    held.extend({name} - set(held))
                except ResourceExhaustedError:
                    refusals += 1

        for most in (6 * MIB, 100 * MIB, MIB, 60 * MIB):
            fill(most)
            for name in rng.permutation(held)[len(held) // 4 :].tolist():
                client.delete(name)
                held.remove(name)
        peak = client.server.peak_resident_bytes() - idle
        assert 0.8 * limit < peak < 1.1 * limit


def test_the_number_of_names_is_bounded(client):
    def put(number):
        try:
            return client.put(f"t{number}", [number], persistent=True).name
        except ResourceExhaustedError as error:
            assert "limit of 12 tensors" in str(error)  # noqa: PT017
            return None

    with ThreadPoolExecutor(20) as pool:
        stored = sorted(filter(None, pool.map(put, range(20))))
    assert names(client) == stored
    assert len(stored) == 12
    with refused(ResourceExhaustedError, "--max-tensors"):
        client.append("more", [1])
    client.put(stored[0], [0])
    client.delete(stored[0])
    client.append("more", [1])


@pytest.mark.slow
def test_searches_stay_right_as_attachments_come_and_go(rng):
    """With the Numba back end, whose kernels may have to compile. See also test_attachments.py."""
    corpus, queries = whole_numbers(rng, 40_000, 64), whole_numbers(rng, 2, 64)
    with tensorwire.embedded(memory_limit="96MiB", threads=1, backend="numba") as client:

        def attached_by_search():
            """The bytes that a search left behind."""
            before = client.info().memory_used
            assert_search(client, "t", queries, corpus)
            wait_for_every_builder()
            return client.info().memory_used - before

        client.put("t", corpus)
        assert attached_by_search() > corpus.size
        assert attached_by_search() == 0
        for grows in (True, False):
            corpus = np.vstack([corpus, queries])
            client.append("t", queries)
            assert (attached_by_search() > 0) == grows
        corpus[[5, 77]] = queries
        client.set_rows("t", [5, 77], queries)
        assert attached_by_search() == 0
        client.add_to_rows("t", [9], [queries[0] - corpus[9]])
        corpus[9] = queries[0]
        assert attached_by_search() == 0

        info = client.info()
        fillers = [f"filler{n}" for n in range((info.memory_limit - info.memory_used) // MIB - 1)]
        for name in fillers:
            client.put(name, np.zeros(MIB, np.uint8))
        for name in fillers:
            client.delete(name)
        assert client.info().memory_used < info.memory_used - corpus.size
        assert attached_by_search() > corpus.size
        client.delete("t")
        eventually(lambda: client.info().memory_used == 0)
