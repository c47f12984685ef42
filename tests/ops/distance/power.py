"""The vectorised power, on whole arrays."""

import numba
import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.ops.distance.power import power


@numba.njit
def powers(bases, exponent):
    out = np.empty_like(bases)
    for at in range(0, bases.size, simd.lanes(bases)):
        left = bases.size - at
        simd.store_first(out, at, left, power(simd.load_first(bases, at, left), exponent))
    return out
