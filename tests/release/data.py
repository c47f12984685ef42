"""Test data with the same bits on every CPU and NumPy: it needs no random stream and no libm."""

import math

import numpy as np


def uniform(seed, *shape):
    """Float64 in [-1, 1) with all 53 bits in use, so that the order of a sum shows."""
    bits = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(seed << 32)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits *= np.uint64(multiplier)
        bits ^= bits >> np.uint64(29)
    return ((bits >> np.uint64(11)).astype(np.float64) / 2**52 - 1).reshape(shape)


def tensor(seed, dtype, *shape):
    """Floats in [-1, 1), or integers in a range that 8 bits hold."""
    values, kind = uniform(seed, *shape), np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(values > 0)
    return np.asarray(
        values if kind == "f" else np.floor(100 * values + 100 * (kind == "u")), dtype
    )
