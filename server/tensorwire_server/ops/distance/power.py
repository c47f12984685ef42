"""A vectorised power, for Numba kernels."""

import math
from typing import Any

import numpy as np
from numba.extending import overload

from tensorwire_server.backends.cpu import simd

# Terms of the two series, by the bits of a lane. Each stops where the next is below one rounding.
_LOG_TERMS = {32: 5, 64: 10}
_EXP_TERMS = {32: 6, 64: 12}
# Multiplying by this, and taking the rest away again, leaves a float64's 12 leading bits.
_SPLITTER = 2.0**41 + 1


def power(base: Any, exponent: float) -> Any:
    """``base ** exponent``, for lanes that are not negative and an exponent in [1e-30, 1e30].

    1, 0, infinity and NaN stay as they are. With base = m 2ᵉ and m in [√½, √2), this is the square
    of 2ᵗ, where t = h (e + log₂ m) for h = exponent / 2. Squaring last lets the result overflow and
    underflow as a product does.

    The relative error is at most (3 exponent + 32)u, for unit roundoff u, however large e is. The
    product of e and h's 12 leading bits is exact, and t's integer part is taken from that. The rest
    of t, h log₂ m, is at most h / 2 and has under 8 roundings: 4hu in t, which is 4 ln 2 exponent u
    in the square. Reducing t, the series for 2ᵗ and its cut-off add at most 12u before squaring.
    """
    raise NotImplementedError("only kernels can call this")


@overload(power, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _power(base: Any, exponent: Any) -> Any:
    info = np.finfo(str(base.dtype))
    fraction_bits, bias, smallest = int(info.nmant), int(info.maxexp) - 1, float(info.tiny)
    one, root_half = (
        int(np.array(v, info.dtype).view(f"i{info.bits // 8}")) for v in (1, 0.5**0.5)
    )
    # From here to twice as much, floats are the whole numbers, and their low bits count them.
    whole = 2.0**fraction_bits
    whole_bits = (bias + fraction_bits) << fraction_bits
    # log₂ m = 2 atanh(s) / ln 2, for s = (m - 1) / (m + 1).
    log_series = tuple(2 / math.log(2) / (2 * k + 1) for k in range(_LOG_TERMS[info.bits]))[::-1]
    exp_series = tuple(
        math.log(2) ** k / math.factorial(k) for k in range(_EXP_TERMS[info.bits] + 1)
    )[::-1]

    def compute(base: Any, exponent: Any) -> Any:
        half = exponent / 2
        leading = half * _SPLITTER - (half * _SPLITTER - half)

        subnormal = base < smallest
        word = simd.to_bits(simd.select(subnormal, base * whole, base)) + (one - root_half)
        origin = simd.select(
            subnormal, simd.splat(whole + bias + fraction_bits, base), whole + bias
        )
        e = simd.bitcast((word >> fraction_bits) | whole_bits, base) - origin
        m = simd.bitcast((word & ((1 << fraction_bits) - 1)) + root_half, base)
        s = (m - 1) / (m + 1)

        exact = e * leading
        rest = simd.fma(s * half, simd.polynomial(s * s, log_series), e * (half - leading))
        t = exact + rest
        # Adding `whole` rounds t, and leaves the exponent field of that power of 2 in the low bits.
        rounded = simd.minimum(simd.maximum(t, 1 - bias), bias - 1) + (whole + bias)
        fraction = (exact - (rounded - (whole + bias))) + rest
        # Only a t that was clamped leaves more than a half. Its square is out of range anyway.
        fraction = simd.minimum(simd.maximum(fraction, -1), 1)
        scale = simd.bitcast(simd.to_bits(rounded) << fraction_bits, base)
        root = simd.polynomial(fraction, exp_series) * scale
        return simd.select((base > 0) & (base < np.inf), root * root, base)

    return compute
