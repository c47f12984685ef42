"""`tensorwire.sklearn`, against scikit-learn's own estimators."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pytest
from sklearn import cluster, neighbors
from sklearn.base import clone
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from tensorwire import InvalidArgumentError
from tensorwire.sklearn import DBSCAN, KNeighborsTransformer, RadiusNeighborsTransformer
from tests.support.servers import clean_environment


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [KNeighborsTransformer, RadiusNeighborsTransformer, DBSCAN])
def test_estimator_checks(kind):
    results = check_estimator(kind())
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(
    "options", [{}, {"mode": "connectivity"}, {"p": 1}, {"metric": "cosine", "n_neighbors": 1}]
)
def test_same_graph_as_scikit_learn(client, rng, options):
    rows, queries = rng.standard_normal((200, 6)), rng.standard_normal((30, 6))
    ours = KNeighborsTransformer(client, **options).fit(rows)
    theirs = neighbors.KNeighborsTransformer(**options).fit(rows)
    for x in (rows, queries):
        graph, expected = ours.transform(x), theirs.transform(x)
        np.testing.assert_array_equal(graph.indices, expected.indices)
        np.testing.assert_allclose(graph.toarray(), expected.toarray(), atol=1e-12)
    np.testing.assert_array_equal(ours.kneighbors().indices, theirs.kneighbors()[1])


@pytest.mark.parametrize(
    "options", [{}, {"mode": "connectivity"}, {"metric": "l1"}, {"metric": "cosine", "radius": 0.1}]
)
def test_same_radius_graph_as_scikit_learn(embedded_client, rng, options):
    rows, queries = rng.standard_normal((200, 3)), rng.standard_normal((30, 3))
    ours = RadiusNeighborsTransformer(embedded_client, **options).fit(rows)
    theirs = neighbors.RadiusNeighborsTransformer(**options).fit(rows)
    for x in (rows, queries):
        graph, expected = ours.transform(x), theirs.transform(x)
        np.testing.assert_array_equal(graph.indptr, expected.indptr)
        np.testing.assert_allclose(graph.toarray(), expected.toarray(), atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"metric": "minkowski", "p": 1}, {"min_samples": 9}])
def test_same_clusters_as_scikit_learn(embedded_client, rng, options):
    rows = pd.DataFrame(rng.standard_normal((300, 2)), columns=["east", "north"])
    ours = DBSCAN(0.2, client=embedded_client, **options).fit(rows)
    theirs = cluster.DBSCAN(0.2, **options).fit(rows)
    assert theirs.labels_.max() > 0
    for name in ("labels_", "core_sample_indices_", "components_", "feature_names_in_"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name))


def test_a_radius_graph_feeds_scikit_learns_dbscan(embedded_client, rng):
    rows = rng.standard_normal((300, 2))
    graph = RadiusNeighborsTransformer(embedded_client, radius=0.2)
    labels = make_pipeline(graph, cluster.DBSCAN(0.2, metric="precomputed")).fit_predict(rows)
    np.testing.assert_array_equal(labels, cluster.DBSCAN(0.2).fit_predict(rows))


@pytest.mark.parametrize("radius", [-1, np.nan, "1"])
def test_a_radius_that_is_no_distance_is_refused(radius):
    for estimator in (DBSCAN(radius), RadiusNeighborsTransformer(radius=radius)):
        with pytest.raises(InvalidArgumentError, match="must be a number of 0 or more"):
            estimator.fit([[0.0]])


def test_packed_bits_keep_their_type(client):
    fitted = KNeighborsTransformer(client, metric="bit_hamming").fit(np.uint8([[255, 0], [15, 1]]))
    assert fitted.kneighbors(np.uint8([[15, 1]]), 2).distances.tolist() == [[0, 5]]


@pytest.mark.parametrize(
    "embedding",
    [
        Isomap(n_neighbors=10, metric="precomputed", eigen_solver="dense"),
        TSNE(metric="precomputed", perplexity=5, init="random", random_state=0, max_iter=250),
    ],
    ids=["Isomap", "t-SNE"],
)
def test_same_embedding_in_a_pipeline(embedded_client, rng, embedding):
    rows = rng.standard_normal((80, 5))
    ours, theirs = (
        clone(make_pipeline(graph, embedding)).fit_transform(rows)
        for graph in (
            KNeighborsTransformer(embedded_client, n_neighbors=17),
            neighbors.KNeighborsTransformer(n_neighbors=17),
        )
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_clone_shares_the_client_and_a_pickle_leaves_it_out(client):
    transformer = KNeighborsTransformer(client)
    assert clone(transformer).client is client
    assert pickle.loads(pickle.dumps(transformer)).client is None
    assert transformer.client is client


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_the_client_and_the_fit(client, duplicate):
    transformer = KNeighborsTransformer(client, n_neighbors=1).fit([[0], [1], [3]])
    twin = duplicate(transformer)
    transformer.set_params(client=None).fit([[0], [9]])
    assert twin.client is client
    assert twin.kneighbors().indices.tolist() == [[1], [0], [1]]


def test_without_a_client_it_starts_no_process():
    before = psutil.Process().children()
    transformer = KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [3]])
    assert transformer.kneighbors().indices.tolist() == [[1], [0], [1]]
    assert set(psutil.Process().children()) <= set(before)


def test_forked_children_and_their_parent_all_go_on_searching():
    program = """if True:
        import multiprocessing
        from tensorwire.sklearn import KNeighborsTransformer

        def nearest(x):
            return transformer.kneighbors([[x]]).indices.item()

        transformer = KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [3]])
        before = nearest(0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(before, pool.map(nearest, [3, 1, 0]), nearest(3))
    """
    environment = clean_environment(TENSORWIRE_BACKEND="numpy")
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=120)
    assert printed == b"0 [2, 1, 0] 2\n"


def test_an_address_is_no_client():
    with pytest.raises(ValueError, match=r"client must be a tensorwire\.Client, got 'host:1'"):
        KNeighborsTransformer("host:1").fit(np.eye(5))


def test_too_few_fitted_rows(client):
    with pytest.raises(ValueError, match=r"6 neighbours need more fitted rows, got .* 5"):
        KNeighborsTransformer(client).fit_transform(np.eye(5))


@pytest.mark.parametrize(
    ("frame", "a", "b"),
    [
        (pd.DataFrame, "a", "b"),
        (pd.DataFrame, 0, 1),
        (pl.DataFrame, "a", "b"),
        (pa.table, "a", "b"),
    ],
)
def test_the_fitted_columns_in_another_order_are_refused(client, frame, a, b):
    fitted = KNeighborsTransformer(client, n_neighbors=1).fit(frame({a: [0, 9], b: [9.0, 0.0]}))
    assert fitted.kneighbors(frame({a: [9], b: [0]})).indices.tolist() == [[1]]
    for call in (fitted.kneighbors, fitted.transform):
        with pytest.raises(InvalidArgumentError, match=f"column 0 is {a!r} in one and {b!r}"):
            call(frame({b: [0], a: [9]}))


def test_nullable_frames_work_unless_a_value_is_missing(client):
    bits = pd.DataFrame({"a": [255, 15], "b": [0, 1]}, dtype="UInt8")
    fitted = KNeighborsTransformer(client, n_neighbors=1, metric="bit_hamming").fit(bits)
    assert fitted.kneighbors().distances.tolist() == [[5], [5]]
    for holed in (pl.DataFrame({"a": [1, None]}), pd.DataFrame({"a": [1, None]}, dtype="Int64")):
        with pytest.raises(InvalidArgumentError, match="in column 'a', row 1 is null"):
            KNeighborsTransformer(client).fit(holed)


def test_large_integers_are_not_rounded(client):
    hashes = [[2**63 + 1], [5]]
    for given in (hashes, np.uint64(hashes), pd.DataFrame(np.uint64(hashes))):
        assert KNeighborsTransformer(client).fit(given)._rows.tolist() == hashes
    with pytest.raises(InvalidArgumentError, match=f"would round the integer {2**63 + 1}"):
        KNeighborsTransformer(client).fit([[2**63 + 1, 0.5]])
