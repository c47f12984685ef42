"""Softplus and sigmoid on vectors of float64, for Numba kernels. Both are good to a few ulps."""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline

# Past this, exp(-a) is no normal number, and counts as 0.
_UNDERFLOW = 708.0
_LOG2_E = math.log2(math.e)
# ln 2 in two parts. The first has 32 bits, so that its products with an exponent are exact.
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
# Adding this rounds a small number to an integer, and leaves that in the low bits.
_ROUNDER = 1.5 * 2.0**52
# exp(r) for |r| ≤ ln(2) / 2. The first term left out is 0.35**14 / 14! < 5e-18.
_EXP_SERIES = tuple(1 / math.factorial(n) for n in reversed(range(14)))
# atanh(s) / s in powers of s² ≤ 1/9. The first term left out is 9**-16 / 33 < 2e-17.
_ATANH_SERIES = tuple(1 / (2 * n + 1) for n in reversed(range(16)))


@inline
def decay(z: Any) -> Any:
    """``exp(-|z|)``, as ``2**-n * exp(r)``. The functions below start from it."""
    a = simd.minimum(_UNDERFLOW, abs(z))
    rounded = simd.fma(a, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    r = simd.fma(n, _LN2_LOW, simd.fma(n, _LN2_HIGH, -a))
    power = simd.bitcast((1023 - simd.bitcast(rounded, np.int64)) << 52, np.float64)
    return simd.select(a >= _UNDERFLOW, 0.0, simd.polynomial(r, _EXP_SERIES) * power)


@inline
def softplus(z: Any, decayed: Any) -> Any:
    """``max(z, 0) + log1p(e)`` for ``e = decay(z)``, where log1p(e) = 2 atanh(e / (2 + e))."""
    s = decayed / (2.0 + decayed)
    return simd.maximum(0.0, z) + (s + s) * simd.polynomial(s * s, _ATANH_SERIES)


@inline
def sigmoid(z: Any, decayed: Any) -> Any:
    return simd.select(z >= 0.0, 1.0, decayed) / (1.0 + decayed)
