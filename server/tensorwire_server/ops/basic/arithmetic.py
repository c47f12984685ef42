"""Arithmetic on two tensors. One pass of NumPy's or CuPy's own loops runs at memory speed."""

from typing import Any

import numpy as np

from tensorwire import casting
from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, DType, Spec
from tensorwire_server.ops.basic import conversion
from tensorwire_server.ops.broadcasting import at_rank
from tensorwire_server.ops.exact_integers import check_exact, holds_all
from tensorwire_server.ops.plan import Scratch
from tensorwire_server.ops.rules import FLOAT32, FLOAT64, INT64, converted_bytes
from tensorwire_server.ops.streaming import Tile, cut, stream, tile_scratch

_NOUNS = {"add": "sum", "subtract": "difference", "multiply": "product"}
# The float64 estimate of an integer result, its distance from that result, and a mask.
BYTES_PER_CHECK = 32


def scratch(x: Spec, y: Spec, result: Spec) -> Scratch:
    per_element = BYTES_PER_CHECK if result.dtype.kind != "f" else 0
    needs = tile_scratch(max(x.size, y.size, result.size), 1, per_element, per_element)
    narrowed = [operand for operand in (x, y) if _narrows(operand.dtype, result.dtype)]
    return {"scratch": converted_bytes(result.dtype, *narrowed), **needs}


def combine(ctx: Context, x: Operand, y: Operand, how: str, result: Spec) -> Array:
    out, dtype = ctx.empty(result), _working_type(ctx, x, y, result.dtype)
    if dtype.kind == "f":
        check_exact(ctx, dtype, x=x, y=y)
    shape, function = result.shape or (1,), getattr(ctx.xp, how)
    target = out.reshape(shape)
    left, right = (
        _loaded(ctx, name, operand, dtype).reshape(at_rank(operand.shape, len(shape)))
        for name, operand in (("x", x), ("y", y))
    )
    may_overflow = out.dtype == INT64 and how in _NOUNS

    def work(tile: Tile) -> None:
        a, b, results = cut(left, tile), cut(right, tile), target[tile]
        function(a, b, out=results, dtype=dtype)
        if may_overflow:
            check_overflow(ctx.xp, _NOUNS[how], results, function(a, b, dtype=FLOAT64))

    stream(ctx, shape, 1, work, converts=may_overflow)
    return out


def check_overflow(xp: Any, noun: str, wrapped: Array, estimate: Array) -> None:
    """Refuses int64 results that have wrapped round, given the same results in float64.

    Wrapping moves a result by at least 2^64, and rounding by far less than half of that.
    """
    if (wrong := xp.abs(estimate - wrapped) > 2.0**63).any():
        raise InvalidArgumentError(
            f"a {noun} of integers must fit int64, got about "
            f"{float(estimate.reshape(-1)[wrong.argmax()]):.6g}; cast to float64 first"
        )


def _working_type(ctx: Context, x: Operand, y: Operand, result: DType) -> DType:
    """A plain integer does not widen the result, yet is not rounded to it before it is used."""
    if result == FLOAT32:
        for operand in (x, y):
            plain = operand.weak and operand.dtype.kind != "f" and operand.size
            if plain and not holds_all(result, operand.host(ctx)):
                return FLOAT64
    return result


def _narrows(source: DType, target: DType) -> bool:
    return target.kind != "f" and not np.can_cast(source, target)


def _loaded(ctx: Context, name: str, operand: Operand, dtype: DType) -> Array:
    """The operand in a type that converts to ``dtype`` with no check."""
    if operand.weak:  # It came with the request, so it is on the host.
        return ctx.backend.to_device(casting.cast(name, operand.host(ctx), dtype))
    values = operand.load(ctx)
    return conversion.cast(ctx, name, values, dtype) if _narrows(values.dtype, dtype) else values
