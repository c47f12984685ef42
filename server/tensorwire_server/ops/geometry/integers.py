"""Cross products of integers, which are exact or refused, with no wider type.

The kernels wrap, so a component is right unless it is off by k times 2^32 or 2^64. An estimate in
float64 shows a large k. Any other shows modulo an odd number that is larger than k.
"""

from typing import Any

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.geometry import on_numpy

# The estimate of a product of b-bit integers, at most 2^(2b - 2), has three roundings. So that of a
# component is within 2^(2b - 52), and one within 2^(b + 16) of the result leaves |k| below 2^17.
ESTIMATE_SLACK_BITS = 16
MODULUS = 2**19 - 1
# The residues and estimates of one component, which is a third of a tile.
BYTES_PER_ELEMENT = 24


def cross(ctx: Context, x: Array, y: Array, out: Array) -> None:
    """`on_numpy.cross` for int32 or int64 tiles. An ``out`` of floats is rounded once."""
    wrapped = out if out.dtype == x.dtype else ctx.empty(Spec(out.shape, x.dtype))
    on_numpy.cross(ctx, x, y, wrapped)
    _check_overflow(ctx.xp, x, y, wrapped)
    if wrapped is not out:
        out[...] = wrapped


def _check_overflow(xp: Any, x: Array, y: Array, wrapped: Array) -> None:
    """Refuses ``wrapped`` unless it is ``x × y``."""
    limits = np.iinfo(wrapped.dtype)
    if 2 * _magnitude(x) * _magnitude(y) <= limits.max:
        return
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        factors, result = (x[:, j], y[:, k], x[:, k], y[:, j]), wrapped[:, i]
        estimate = _difference(*(factor.astype(np.float64) for factor in factors))
        residue = _difference(*(factor.astype(np.int64) % MODULUS for factor in factors))
        wrong = xp.abs(estimate - result) > 2.0 ** (limits.bits + ESTIMATE_SLACK_BITS)
        wrong |= residue % MODULUS != result % MODULUS
        if wrong.any():
            value = _difference(*(int(f.reshape(-1)[int(wrong.argmax())]) for f in factors))
            raise InvalidArgumentError(
                f"a cross product of integers must fit {wrapped.dtype}, got {value}; "
                "cast to float64 first"
            )


def _magnitude(values: Array) -> int:
    return max(-int(values.min()), int(values.max()))


def _difference(a: Any, b: Any, c: Any, d: Any) -> Any:
    return a * b - c * d
