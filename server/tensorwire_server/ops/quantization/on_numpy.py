"""The quantiser as array code, on row-major ``(outer, channels, inner)`` tiles.

Values are float32, and ``limits`` has the ``max_abs`` of each channel of the tile.
"""

from threading import Lock

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array

# The bits of a float32: all but the sign, infinity, and the least normal number.
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
LEAST_NORMAL = 0x00800000


def top_code(codes: Array) -> np.float32:
    """The code that ``max_abs`` gets."""
    return np.float32(np.iinfo(codes.dtype).max)


@kernel(cuda=".on_cuda")
def as_float32(ctx: Context, x: Array) -> Array:
    """A row-major ``x`` rounded to float32, keeping subnormal results."""
    return x.astype(np.float32, copy=False)


@kernel(cuda=".on_cuda")
def as_float64(ctx: Context, x: Array) -> Array:
    """A row-major float32 ``x`` as float64, keeping subnormal numbers."""
    return x.astype(np.float64)


@kernel(numba=".on_numba", cuda=".on_cuda")
def raise_maxima(ctx: Context, x: Array, ceiling: int, found: Array, merging: Lock) -> None:
    """Raises ``found`` to the bits of each channel's largest magnitude, among those to ``ceiling``.

    Other threads do the same, so ``found`` is written under ``merging``.
    """
    magnitudes = x.view(np.int32) & MAGNITUDE
    magnitudes[magnitudes > ceiling] = 0
    maxima = magnitudes.max(axis=(0, 2))
    with merging:
        np.maximum(found, maxima, out=found)


@kernel(numba=".on_numba", cuda=".on_cuda")
def encode(ctx: Context, x: Array, limits: Array, codes: Array) -> None:
    top = top_code(codes)
    scale = top / _cleaned(limits)
    # Times +inf a negative value gives -inf, and zero gives NaN, which gets the top code.
    scale[np.isinf(scale)] = np.inf
    scaled = _cleaned(x)
    scaled *= scale[:, None]
    scaled[np.isnan(scaled)] = top
    codes[...] = np.rint(scaled.clip(-top, top, out=scaled), out=scaled)


@kernel(numba=".on_numba", cuda=".on_cuda")
def decode(ctx: Context, codes: Array, limits: Array, out: Array) -> None:
    np.multiply(codes, (limits / top_code(codes))[:, None], out=out)


def _cleaned(x: Array) -> Array:
    """A copy with NaN as the infinity of its sign, and subnormal numbers and -0 as +0."""
    cleaned = x.copy()
    nan = np.isnan(x)
    cleaned[nan] = np.copysign(np.float32(np.inf), x[nan])
    cleaned[np.abs(x) < np.finfo(np.float32).smallest_normal] = 0
    return cleaned
