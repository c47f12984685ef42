"""Checks a search's distances and indices, and allows for ties.

Rows at the same distance may come in any order, and any of them may take the last place. So indices
are not compared. Each is replaced by its row's true distance, which must be that of its place.
"""

import numpy as np

# How many queries are checked, spread from the first to the last.
CHECKED = 3
_BLOCK_VALUES = 1 << 17
_BITS_OF_BYTE = np.uint8([byte.bit_count() for byte in range(256)])


def checked(count):
    """The numbers of the checked queries."""
    return np.unique(np.linspace(0, count - 1, CHECKED).astype(int))


def distances(query, rows, metric):
    """From one query to each row, in float64."""
    if metric == "bit_hamming":
        return _BITS_OF_BYTE[(rows ^ query).view(np.uint8)].sum(axis=1, dtype=float)
    query, found = query.astype(float), [np.empty(0)]
    step = max(_BLOCK_VALUES // len(query), 1)
    for start in range(0, len(rows), step):
        block = rows[start : start + step].astype(float)
        if metric == "neg_dot":
            found.append(-(block @ query))
        elif metric == "cosine":
            found.append(1 - block @ query / _lengths(block) / np.linalg.norm(query))
        else:
            block -= query
            order = {"cityblock": 1, "chebyshev": np.inf, "euclidean": None}[metric]
            found.append(np.linalg.norm(block, order, axis=1) if order else _lengths(block))
    return np.concatenate(found)


def _lengths(rows):
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def nearest(query, corpus, metric, eligible=None):
    """The true distances of all eligible rows, in order."""
    found = distances(query, corpus, metric)
    return np.sort(found if eligible is None else found[eligible])


def distances_of(indices, query, corpus, metric, eligible=None):
    """The true distances of the returned rows. They are NaN if one is repeated or not eligible."""
    indices = np.asarray(indices, np.int64)
    valid = ((indices >= 0) & (indices < len(corpus))).all() and len(set(indices)) == len(indices)
    if not valid or (eligible is not None and not eligible[indices].all()):
        return np.full(len(indices), np.nan)
    return distances(query, corpus[indices], metric)


def check(metric, *, k=None, radius=None, searches=None):
    """A workload's fields that check ``knn`` for a ``k``, or ``radius_search`` for a ``radius``.

    ``searches(d)`` gives, for each checked query, its place in the result, itself, its corpus, and
    a mask of the eligible rows or None. By default they come from ``queries``, ``corpus`` and
    ``mask``.
    """

    def usual(d):
        mask = getattr(d, "mask", None)
        return [(at, d.queries[at], d.corpus, mask) for at in checked(len(d.queries))]

    def reference(d):
        lists = [nearest(*search, metric, mask) for _, *search, mask in (searches or usual)(d)]
        true = np.concatenate([row[:k] if radius is None else row[row <= radius] for row in lists])
        return true, true

    def sample(result, d):
        given, true = [], []
        for at, *search, mask in (searches or usual)(d):
            place = at if radius is None else slice(*map(int, result[2][at : at + 2]))
            given.append(result[0][place])
            true.append(distances_of(result[1][place], *search, metric, mask))
        return np.concatenate(given), np.concatenate(true)

    return {"reference": reference, "sample": sample, "tolerance": 1e-6}
