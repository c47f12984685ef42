"""The routine that gives every returned distance. Its bits depend on the two rows alone.

The term of feature ``i`` is rounded to float64, and added to lane ``i % WIDTH`` of a sum. Then the
upper half of the lanes is added to the lower, until one is left. Numba's routine does the same.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sorting import Scored

# Rows are summed in this many lanes, whatever the CPU's registers hold. With AVX2 that is four
# chains of additions, which hides their latency. Powers are slow anyway, and take fewer.
WIDTH, POWER_LANES = 16, 4
# A sum of powers above this lost nothing that matters to underflow.
LEAST_SAFE_SUM = 1e-280
# Squared lengths between this and its inverse have a product that is safe too.
LEAST_SAFE_SQUARE = 1e-140

# Takes a matrix, where in it each pair's row is, the pairs and the limits. Gives the pairs that are
# not past their query's limit, with distances rounded to the result type. It may overwrite them.
Scorer: TypeAlias = Callable[[Array, Array, Pairs, Array], Scored]


@kernel(numba=".exact_on_numba")
def scorer(ctx: Context, search: Search, queries: Array) -> Scorer:
    """The routine for a float64 block of queries."""
    size = max(search.sizes.chunk_values // max(search.features, 1), 1)

    def score(matrix: Array, places: Array, pairs: Pairs, limits: Array) -> Scored:
        distances = np.empty(len(pairs.rows))
        for chunk in ctx.tiles(len(distances), size):
            rows = matrix[places[chunk]].astype(np.float64, copy=False)
            exact = distances_of(queries[pairs.queries[chunk]], rows, search.metric)
            distances[chunk] = exact.astype(search.dtype)
        return Scored(*pairs, distances).at(~(distances > limits[pairs.queries]))

    return score


def distances_of(x: Array, y: Array, metric: Metric) -> Array:
    """The distance of each row of ``x`` to the same row of ``y``. Both may be overwritten."""
    if metric.name == "cosine":
        return _cosine_distances(x, y)
    if metric.name == "neg_dot":
        return 0 - _sums(x * y)
    x -= y
    if metric.name == "sqeuclidean":
        return _sums(np.square(x, out=x))
    return _norms(np.abs(x, out=x), metric.p)


def _sums(terms: Array, lanes: int = WIDTH) -> Array:
    count, features = terms.shape
    whole = features - features % lanes
    # Along any axis but the last, NumPy adds in order.
    sums: Array = terms[:, :whole].reshape(count, whole // lanes, lanes).sum(axis=1)
    sums[:, : features - whole] += terms[:, whole:]
    while lanes := lanes // 2:
        sums = sums[:, :lanes] + sums[:, lanes:]
    return sums[:, 0]


def _peaks(rows: Array) -> Array:
    peaks: Array = np.abs(rows).max(axis=1, initial=0.0)
    return peaks


def _norms(gaps: Array, p: float) -> Array:
    if p == 0:
        return _sums(np.sign(gaps))
    if p == math.inf:
        return _peaks(gaps)
    if p == 1:
        return _sums(gaps)
    sums = _sums(np.square(gaps)) if p == 2 else _powers(gaps, p)
    norms = _root(sums, p)
    if p > 1:  # Otherwise a power is nearer to 1 than its base, and so in range.
        unsafe = np.flatnonzero((sums < LEAST_SAFE_SUM) | (sums == math.inf))
        peaks = _peaks(gaps[unsafe])
        rescaled = peaks * _root(_powers(gaps[unsafe] / peaks[:, None], p), p)
        norms[unsafe] = np.where((peaks == 0) | (peaks == math.inf), peaks, rescaled)
    return norms


def _powers(gaps: Array, p: float) -> Array:
    """Unlike `np.power`, `np.float_power` is the C library's on every CPU, as Numba's power is."""
    return _sums(np.square(gaps) if p == 2 else np.float_power(gaps, p), POWER_LANES)


def _root(sums: Array, p: float) -> Array:
    roots: Array = np.sqrt(sums) if p == 2 else np.float_power(sums, 1 / p)
    return roots


def _cosine_distances(x: Array, y: Array) -> Array:
    squares = _safe_squares(x) * _safe_squares(y)
    cosines = np.where(squares == 0, 0, _sums(x * y) / np.sqrt(squares))
    distances: Array = 1 - np.clip(cosines, -1, 1)
    return distances


def _safe_squares(rows: Array) -> Array:
    """The squared lengths, after scaling in place the rows whose squares leave the range."""
    squares = _sums(np.square(rows))
    unsafe = np.flatnonzero((squares < LEAST_SAFE_SQUARE) | (squares > 1 / LEAST_SAFE_SQUARE))
    peaks = _peaks(rows[unsafe])
    rows[unsafe] /= np.where(peaks == 0, 1, peaks)[:, None]
    squares[unsafe] = _sums(np.square(rows[unsafe]))
    return squares
