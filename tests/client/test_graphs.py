"""The results of searches as SciPy graphs, and scikit-learn's names of metrics."""

import numpy as np
import pytest
from sklearn.metrics import pairwise_distances

import tensorwire

POINTS = np.array([[0.0, 0], [0, 0], [3, 4], [9, 12]])


def entries(graph):
    coordinates = graph.tocoo()
    return list(zip(coordinates.row, coordinates.col, coordinates.data, strict=True))


def test_a_distance_of_zero_is_an_entry(embedded_client):
    graph = embedded_client.radius_search(None, POINTS, 5).to_csr(4)
    assert graph.shape == (4, 4)
    assert entries(graph) == [(0, 1, 0), (0, 2, 5), (1, 0, 0), (1, 2, 5), (2, 0, 5), (2, 1, 5)]


@pytest.mark.parametrize("n", [4, 6])
def test_padding_is_no_entry(embedded_client, n):
    found = embedded_client.knn(POINTS[:2], POINTS, 2, groups=[0, 1, 1, 1], query_groups=[0, 1])
    assert found.indices[1, 1] == 4
    assert entries(found.to_csr(n)) == [(0, 1, 0), (0, 2, 5), (1, 0, 0)]


def test_one_query_is_one_row_and_the_graph_is_a_copy(embedded_client):
    for search in (embedded_client.knn, embedded_client.radius_search):
        found = search(POINTS[3], POINTS, 20)
        graph = found.to_csr(4)
        graph.sort_indices()
        assert graph.toarray().tolist() == [[15, 15, 10, 0]]
        assert found.distances.tolist() == [0, 10, 15, 15]


def test_what_is_no_graph_of_n_columns_is_refused(embedded_client):
    with pytest.raises(tensorwire.InvalidArgumentError, match="n must be at least 4, got 3"):
        embedded_client.knn(None, POINTS, 3).to_csr(3)
    with pytest.raises(tensorwire.InvalidArgumentError, match="a batch is no one graph"):
        embedded_client.knn(None, POINTS[None], 1).to_csr(4)


@pytest.mark.parametrize(("metric", "p"), [("l1", 1), ("l2", 2)])
def test_l1_and_l2_are_scikit_learns(embedded_client, metric, p):
    expected = pairwise_distances(POINTS, metric=metric)
    np.testing.assert_allclose(embedded_client.cdist(POINTS, POINTS, metric=metric), expected)
    info = embedded_client.create_collection("named", 2, metric=metric).info()
    embedded_client.delete_collection("named")
    assert (info.metric, info.p) == ("minkowski", p)
