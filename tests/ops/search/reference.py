"""Distances in extended precision or exactly, hard data, and a check of an answer against them."""

import decimal
import math

import numpy as np

EUCLIDEAN, COSINE, NEG_DOT = {}, {"metric": "cosine"}, {"metric": "neg_dot"}
PRODUCT_METRICS = [EUCLIDEAN, {"metric": "sqeuclidean"}, COSINE, NEG_DOT]
METRICS = [*PRODUCT_METRICS, *({"p": p} for p in (0, 0.5, 1, 3, math.inf))]


def metric_id(metric):
    return "-".join(map(str, metric.values())) or "euclidean"


def distances(queries, corpus, metric="minkowski", p=2):
    """All distances in float64, for values of moderate size."""
    x, y = np.asarray(queries, float)[:, None], np.asarray(corpus, float)[None]
    with np.errstate(all="ignore"):
        if metric == "neg_dot":
            return -(x * y).sum(-1)
        if metric == "cosine":
            lengths = np.linalg.norm(x, axis=-1) * np.linalg.norm(y, axis=-1)
            return 1 - np.where(lengths == 0, 0, (x * y).sum(-1) / lengths)
        gaps = abs(x - y)
        if metric == "sqeuclidean":
            return (gaps**2).sum(-1)
        if p == 0:
            return np.sign(gaps).sum(-1)
        return gaps.max(-1, initial=0) if p == math.inf else (gaps**p).sum(-1) ** (1 / p)


def exact_distance(x, y, metric="minkowski", p=2):
    """One p-norm or cosine distance to 40 digits, for finite values of any size."""
    with decimal.localcontext(prec=40, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN):
        x, y = ([decimal.Decimal(float(value)) for value in row] for row in (x, y))
        if metric == "cosine":
            squares = sum(a * a for a in x) * sum(b * b for b in y)
            return float(1 - sum(a * b for a, b in zip(x, y, strict=True)) / squares.sqrt())
        p = decimal.Decimal(p)
        return float(sum(abs(a - b) ** p for a, b in zip(x, y, strict=True)) ** (1 / p))


def allowance(queries, corpus, expected, dtype, metric="minkowski", p=2):
    """How far each distance may be from ``expected``: one rounding, and a float64 sum's error."""
    scale = 1 if metric == "cosine" else abs(expected) / min(p or 1, 1)
    if metric == "neg_dot":
        lengths = (np.linalg.norm(np.asarray(rows, float), axis=1) for rows in (queries, corpus))
        scale = np.outer(*lengths)
    slack = 1e-13 * scale + np.finfo(dtype).eps * abs(expected)
    return np.nan_to_num(slack, nan=0, posinf=0)


def assert_in_order(found, indices):
    assert np.array_equal(np.lexsort((indices, found)), np.arange(len(found)))
    assert len(set(indices.tolist())) == len(indices)


def assert_nearest(result, queries, corpus, k, metric=EUCLIDEAN, allowed=None):
    """``allowed`` says which rows each query may have. Only rounding may reorder near-ties."""
    expected = distances(queries, corpus, **metric)
    slack = allowance(queries, corpus, expected, result.distances.dtype, **metric)
    allowed = np.broadcast_to(True if allowed is None else allowed, expected.shape)
    assert result.indices.shape == (len(queries), min(k, allowed.sum(1).min()))
    for found, indices, true, near, mine in zip(*result, expected, slack, allowed, strict=True):
        assert mine[indices].all()
        assert_in_order(found, indices)
        close = np.isclose(found, true[indices], rtol=0, atol=0, equal_nan=True)
        with np.errstate(invalid="ignore"):  # NumPy 1 takes no array as atol beside a NaN.
            close |= np.isfinite(true[indices]) & (abs(found - true[indices]) <= near[indices])
        assert close.all(), (found[~close], true[indices][~close])
        others = mine.copy()
        others[indices] = False
        if np.isnan(found[-1]):
            assert np.isnan(true[others]).all()
        assert not (true[others] + near[others] < found[-1]).any()


def assert_same(result, other):
    """Bit for bit, but for the payloads of NaN."""
    for ours, theirs in zip(result, other, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def _clusters(rng, shape):
    centres = rng.standard_normal((3, shape[1]))
    return centres[rng.integers(3, size=shape[0])] + 1e-4 * rng.standard_normal(shape)


def _with_rows(rng, shape, *values):
    rows = rng.standard_normal(shape)
    for value in values:
        rows[rng.integers(shape[0], size=shape[0] // 10), rng.integers(shape[1])] = value
    return rows


def _with_zeros(rng, shape):
    return rng.standard_normal(shape) * (rng.random((shape[0], 1)) < 0.7)


def _drifting(rng, shape):
    return rng.standard_normal(shape).cumsum(axis=0)


# Each makes float64 rows of a shape, whose squares are in the range of float32.
HARD_DATA = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "far": lambda rng, shape: rng.standard_normal(shape) * 30 + 4.2e6,
    "near-duplicate": lambda rng, shape: rng.random(shape[1]) + 1e-7 * rng.random(shape),
    "clustered": _clusters,
    "constant": lambda rng, shape: np.full(shape, 0.1),
    "tied": lambda rng, shape: rng.integers(-1, 2, shape).astype(float),
    "spiked": lambda rng, shape: _with_rows(rng, shape, 1e7),
    "of-all-sizes": lambda rng, s: rng.standard_normal(s) * 10 ** rng.uniform(-15, 15, (s[0], 1)),
    "zero-rows": _with_zeros,
    "drifting": _drifting,
    "not-finite": lambda rng, shape: _with_rows(rng, shape, np.nan, np.inf, -np.inf),
}
