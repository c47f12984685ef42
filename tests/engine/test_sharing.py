"""Concurrent searches of one corpus share a pass. The first is held up, so the rest must wait."""

import numpy as np
import pytest

from tensorwire.v1 import compute_pb2
from tests.support.servers import eventually
from tests.support.service import array_of, operand, refusal

RNG = np.random.default_rng(5)
CORPUS = RNG.standard_normal((3000, 24), np.float32)
QUERIES = RNG.standard_normal((12, 24), np.float32)


def search(queries, k=3, corpus="corpus", **more):
    return compute_pb2.KnnRequest(queries=operand(queries), corpus={"stored": corpus}, k=k, **more)


@pytest.fixture(autouse=True)
def _corpus(client):
    client.put("corpus", CORPUS)


class Crowd:
    """Starts calls, and knows when the server has put them in line."""

    def __init__(self, server):
        self._server = server
        self._passes = server.passes
        self._calls = []  # gRPC cancels a call that nobody refers to.

    def start(self, request, **options):
        server = self._server
        before = server.passes + server.waits
        call = server.compute.Knn.future(request, **options)
        eventually(lambda: server.passes + server.waits > before or call.done())
        self._calls.append(call)
        return call

    def round_trip(self):
        self._server.compute.GetServerInfo(compute_pb2.GetServerInfoRequest())

    def passes(self):
        self._server.until("open_calls", 0)
        return self._server.passes - self._passes


def test_waiting_queries_go_in_one_pass_and_get_the_bits_that_they_get_alone(server):
    requests = [
        search(QUERIES[0]),
        search(QUERIES[1], k=1),
        search(QUERIES[2:5], k=16),
        search(QUERIES[5:6].astype(np.float64) / 3, k=7),
        search(np.full(24, np.nan, np.float32)),
        search(np.arange(24, dtype=np.int8), reply_as_values=True),
    ]
    alone = [server.compute.Knn(request) for request in requests]
    exact = np.linalg.norm(QUERIES[2:5, None].astype(np.float64) - CORPUS, axis=2)
    assert np.array_equal(array_of(alone[2].indices), exact.argsort()[:, :16])
    server.until("open_calls", 0)
    crowd = Crowd(server)
    with server.set("hold"):
        calls = [crowd.start(request) for request in requests]
    assert [call.result() for call in calls] == alone
    assert crowd.passes() == 2


def test_packed_bits_keep_all_64_in_a_shared_pass(server, client):
    rows = np.uint64(2**64 - 1) - np.arange(20, dtype=np.uint64)[:, None]
    client.put("hashes", rows)
    crowd = Crowd(server)
    with server.set("hold"):
        requests = (search(row, 1, "hashes", metric="METRIC_BIT_HAMMING") for row in rows[1:4])
        calls = [crowd.start(request) for request in requests]
    assert [array_of(call.result().indices).item() for call in calls] == [1, 2, 3]
    assert crowd.passes() == 2


def test_each_rider_keeps_its_own_deadline_and_cancellation(server):
    expected = server.compute.Knn(search(QUERIES[1]))
    server.until("open_calls", 0)
    crowd = Crowd(server)
    with server.set("hold"):
        first, cancelled, patient = (crowd.start(search(QUERIES[i])) for i in (0, 2, 1))
        hurried = crowd.start(search(QUERIES[3]), timeout=0.3)
        cancelled.cancel()
        assert hurried.code().name == "DEADLINE_EXCEEDED"
        server.until("open_calls", 2)  # Both have gone, while the pass is still held up.
        first.cancel()
    assert patient.result() == expected
    assert crowd.passes() == 2


def test_a_pass_goes_on_for_those_who_stay(server):
    expected = server.compute.Knn(search(QUERIES[1]))
    server.until("open_calls", 0)
    crowd = Crowd(server)
    shared = server.passes + 2
    with server.set(f"hold-{shared}"):
        with server.set("hold"):
            _first, leaving, staying = (crowd.start(search(QUERIES[i])) for i in (0, 2, 1))
        eventually(lambda: server.passes == shared)
        leaving.cancel()
        crowd.round_trip()
    assert staying.result() == expected
    assert crowd.passes() == 2


def test_other_metrics_and_other_versions_do_not_share(server, client):
    crowd = Crowd(server)
    with server.set("hold"):
        calls = [crowd.start(search(QUERIES[0], k=1)) for _ in range(2)]
        calls.append(crowd.start(search(QUERIES[0], k=1, metric="METRIC_NEG_DOT")))
        client.put("corpus", np.concatenate([CORPUS[1:], QUERIES[:1]]))
        calls.append(crowd.start(search(QUERIES[0], k=1)))
    nearest = np.linalg.norm(CORPUS - QUERIES[0], axis=1).argmin()
    expected = [nearest, nearest, (CORPUS @ QUERIES[0]).argmax(), len(CORPUS) - 1]
    assert [array_of(call.result().indices).item() for call in calls] == expected
    assert crowd.passes() == 4


def test_a_refusal_reaches_every_rider_as_its_own(server, client):
    client.put("gone", [len(CORPUS)])
    crowd = Crowd(server)
    with server.set("hold"):
        calls = [crowd.start(search(row, exclude={"stored": "gone"})) for row in QUERIES[:3]]
    for call in calls:
        with refusal("INVALID_ARGUMENT", "INVALID_ARGUMENT", "^knn: exclude.*3000"):
            call.result()


def test_one_stored_list_as_include_and_as_exclude_makes_two_passes(server, client):
    client.put("listed", [5, 6, 7])
    listed, crowd = {"stored": "listed"}, Crowd(server)
    with server.set("hold"):
        filters = [{"include": listed}, {"include": listed}, {"exclude": listed}]
        calls = [crowd.start(search(CORPUS[9], k=1, **each)) for each in filters]
    found = [array_of(call.result().indices).item() for call in calls]
    assert (found[0] in (5, 6, 7), found[1:]) == (True, [found[0], 9])
