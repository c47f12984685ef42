"""Other libraries' exact searches.

``library(d, k, metric)`` gives a library's forms by name. Each takes queries, and gives scores and
indices. `peer` makes a workload's peer of it.
"""

from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController

from bench.workload import THREADS

_ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


def peer(library, k, metric, batch=None):
    """Searches for all the queries at once, or for a ``batch`` at a time."""

    def set_up(d):
        def in_batches(search):
            return stacked(map(search, np.split(d.queries, len(d.queries) // batch)))

        forms = {
            name: partial(in_batches, search) if batch else partial(search, d.queries)
            for name, search in library(d, k, metric).items()
        }
        return forms, from_scores(metric)

    return set_up


def stacked(answers):
    return tuple(map(np.vstack, zip(*answers, strict=True)))


def one_at_a_time(search, queries):
    """A call of ``search`` for each query, as a batch of one."""
    return stacked(search(queries[at : at + 1]) for at in range(len(queries)))


def from_scores(metric):
    """Peers rank by a squared distance, or by a similarity with the largest first."""
    finish = {
        "euclidean": lambda squares: np.sqrt(np.maximum(squares, 0)),
        "cosine": lambda cosines: 1 - cosines,
        "neg_dot": np.negative,
    }.get(metric, np.asarray)
    return lambda result: (finish(np.asarray(result[0])), result[1])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def blas_forms(search):
    """For one query, waking BLAS's threads may cost more than they save."""
    blas, current = ThreadpoolController().select(user_api="blas"), None

    def run(threads, *arguments):
        nonlocal current
        if threads != current:
            blas.limit(limits=threads)
            current = threads
        return search(*arguments)

    return {"": partial(run, THREADS), "one thread": partial(run, 1)}


def in_numpy(d, k, metric):
    """One matrix product, with the corpus's norms worked out beforehand."""
    corpus = unit(d.corpus) if metric == "cosine" else d.corpus
    half_squares = np.einsum("ij,ij->i", corpus, corpus) / 2

    def search(queries, rows=slice(None), columns=slice(None)):
        scores = (-(unit(queries) if metric == "cosine" else queries) @ corpus[rows].T)[:, columns]
        if metric == "euclidean":
            scores += half_squares[rows][columns]
        indices = np.argpartition(scores, k - 1)[:, :k]
        indices = np.take_along_axis(indices, np.take_along_axis(scores, indices, 1).argsort(), 1)
        best = np.take_along_axis(scores, indices, 1)
        if metric == "euclidean":
            return 2 * best + np.square(queries).sum(1, keepdims=True), indices
        return -best, indices

    def filtered(what, queries):
        eligible = np.flatnonzero(d.mask)
        scores, places = search(queries, **{what: eligible})
        return scores, eligible[places]

    if not hasattr(d, "mask"):
        return blas_forms(search) if len(d.queries) == 1 else {"": search}
    return {
        "filters first": partial(filtered, "rows"),
        "filters last": partial(filtered, "columns"),
    }


def one_unit_query_in_numpy(d, k):
    """With so few rows each NumPy call counts, so this makes no call that it can do without."""
    (query,) = d.queries

    def search():
        scores = d.corpus @ query
        best = scores.argpartition(-k)[-k:]
        best = best[scores[best].argsort()[::-1]]
        return scores[best], best

    return blas_forms(search), lambda found: (1 - found[0][None], found[1][None])


def faiss_forms(search, queries):
    """FAISS's own choice of threads and of BLAS is not always its fastest."""
    import faiss

    usual = faiss.cvar.distance_compute_blas_threshold

    def run(threads, blas_threshold, *arguments):
        faiss.omp_set_num_threads(threads)
        faiss.cvar.distance_compute_blas_threshold = blas_threshold
        return search(*arguments)

    if len(queries) == 1:
        return {"": partial(run, THREADS, usual), "one thread": partial(run, 1, usual)}
    forms = {"": partial(run, THREADS, usual)}
    return forms | ({"by BLAS": partial(run, THREADS, 0)} if queries.size < usual else {})


def flat_index(d, metric):
    import faiss

    kinds = {"euclidean": faiss.METRIC_L2, "cityblock": faiss.METRIC_L1}
    index = faiss.IndexFlat(d.corpus.shape[1], kinds.get(metric, faiss.METRIC_INNER_PRODUCT))
    index.add(unit(d.corpus) if metric == "cosine" else d.corpus)
    return index


def in_faiss(d, k, metric):
    import faiss

    index, options = flat_index(d, metric), {}
    if hasattr(d, "mask"):
        d.bitmap = np.packbits(d.mask, bitorder="little")  # FAISS keeps only its address.
        options["params"] = faiss.SearchParameters(sel=faiss.IDSelectorBitmap(d.bitmap))

    def search(queries):
        return index.search(unit(queries) if metric == "cosine" else queries, k, **options)

    return faiss_forms(search, d.queries)


def in_panorama(d, k, metric):
    """Exact too: it rotates rows to their principal axes, and prunes by bounds. For unit rows."""
    import faiss

    features = d.corpus.shape[1]
    index = faiss.index_factory(features, f"PCA{features},FlatL2Panorama8_1024")
    index.train(d.corpus)
    index.add(d.corpus)

    def search(queries):
        squares, indices = index.search(queries, k)
        return 1 - squares / 2, indices

    forms = faiss_forms(search, d.queries)
    forms.pop("by BLAS", None)  # Panorama has no such path.
    return forms


def faiss_within(d, radius):
    index = flat_index(d, "euclidean")

    def convert(result):
        offsets, squares, indices = result
        return in_order(np.sqrt(squares), indices, offsets.astype(int))

    forms = faiss_forms(index.range_search, d.queries)
    return {name: partial(form, d.queries, radius**2) for name, form in forms.items()}, convert


def in_order(distances, indices, offsets):
    """Each query's matches, nearest first. The peers are spared this sort."""
    order = np.lexsort((distances, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))))
    return distances[order], indices[order], offsets


def pykdtree_forms(metric):
    """Each form builds a tree, and gives its ``search(queries, k)``."""
    from pykdtree.kdtree import KDTree

    return {"": lambda corpus: KDTree(corpus).query}


def scipy_forms(metric):
    from scipy.spatial import KDTree

    def build(corpus, **options):
        return partial(KDTree(corpus, **options).query, p=_ORDERS[metric], workers=THREADS)

    return {"": build, "unbalanced": partial(build, balanced_tree=False, compact_nodes=False)}


def scipy_within(d, radius):
    """It gives no distances, so they are worked out afterwards."""
    from scipy.spatial import KDTree

    tree = KDTree(d.corpus)

    def convert(lists):
        counts = [*map(len, lists)]
        indices = np.concatenate([np.array(row, int) for row in lists])
        gaps = d.corpus[indices].astype(float) - d.queries.repeat(counts, 0)
        return in_order(np.linalg.norm(gaps, axis=1), indices, np.cumsum([0, *counts]))

    return lambda: tree.query_ball_point(d.queries, radius, workers=THREADS), convert


def trees(metric, job):
    """The peers that are trees. ``job(d, build)`` gives the call to time."""

    def set_up(library, d):
        return {name: job(d, build) for name, build in library(metric).items()}

    libraries = {"pykdtree": pykdtree_forms} if metric == "euclidean" else {}
    libraries["SciPy KDTree"] = scipy_forms
    return {name: partial(set_up, library) for name, library in libraries.items()}
