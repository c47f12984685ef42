"""Sizes past protobuf's 2 GiB and past what a distance matrix could hold."""

import numpy as np
import pytest

from tests.support.servers import Server

pytestmark = pytest.mark.slow


def test_2_3_gb_go_up_and_come_back_within_1_3_times_their_size():
    count = 2_300_000_000 // 4
    array = np.arange(count, dtype=np.uint32).reshape(-1, 1000)
    with Server() as server, server.client() as client:
        client.put("large", array)
        returned = client.get("large")
        assert server.peak_resident_bytes() <= 1.3 * array.nbytes
    assert (returned.shape, returned.dtype) == (array.shape, array.dtype)
    for start in range(0, len(array), 10_000):
        assert np.array_equal(returned[start : start + 10_000], array[start : start + 10_000])


def test_10_000_queries_in_a_million_rows_need_at_most_256_mib(rng):
    corpus = rng.standard_normal((1_000_000, 32), np.float32)
    queries = rng.standard_normal((10_000, 32), np.float32)
    with Server(backend="numba") as server, server.client() as client:
        client.knn(queries[:300], client.put("corpus", corpus[:20_000]), 10)  # Compiles.
        client.put("corpus", corpus)
        before = server.resident_bytes()
        indices = client.knn(queries, "corpus", 10).indices
        assert server.peak_resident_bytes() - before <= 256 << 20
    for row in (0, 4321, 9999):
        distances = np.linalg.norm(corpus - queries[row].astype(np.float64), axis=1)
        np.testing.assert_array_equal(indices[row], np.argsort(distances)[:10])
