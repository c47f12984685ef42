"""Refuses integers that would change in the type that an op computes in.

float64 holds every integer only up to 2^53, so past that two hashes or times could become equal.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.attachments import Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import DevicePart, Part
from tensorwire_server.core.spec import Array, DType, Spec

# The temporaries of this many elements are too small for a plan to count.
TILE = 1 << 14
# Rows of a stored tensor are read, and extremes are found, this many elements at a time.
BLOCK = 1 << 16


def check_exact(ctx: Context, dtype: DType, **operands: Operand | None) -> None:
    """Refuses an operand that has an integer which ``dtype`` does not hold."""
    for name, operand in operands.items():
        if operand is not None and may_change(operand.dtype, dtype):
            check_part(ctx, dtype, name, operand.part(ctx))


def check_part(ctx: Context, dtype: DType, name: str, part: Part) -> None:
    """`check_exact` for one part. A stored row is read again only after it has been written."""
    if not (may_change(part.dtype, dtype) and part.size):
        return
    check = _Check(name, dtype)
    if isinstance(part, DevicePart):
        check.values(ctx, ctx.xp, part.array)
    elif not part.ndim:
        check.values(ctx, np, part.read())
    elif part.attachment(ctx, check) is None:
        check.fill(ctx, part, slice(0, part.shape[0]))


@functools.cache
def may_change(source: DType, target: DType) -> bool:
    return source.kind in "iu" and np.iinfo(source).max > _exact_up_to(target)


def holds_all(dtype: DType, integers: Array) -> bool:
    """Whether ``dtype`` holds every integer up to the largest magnitude among these."""
    return max(-int(integers.min()), int(integers.max())) <= _exact_up_to(dtype)


def _exact_up_to(dtype: DType) -> int:
    return int(2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max)


@dataclass(frozen=True)
class _Check:
    """An attachment, and its recipe, that holds nothing: a row counts as filled once it passes."""

    name: str
    dtype: DType

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return 0

    def allocate(self, ctx: Context, part: Source, capacity: int) -> Self:
        return self

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        row_size = max(math.prod(part.shape[1:]), 1)
        for block in ctx.tiles(count, max(BLOCK // row_size, 1)):
            if isinstance(rows, slice):
                some = part.read(slice(rows.start + block.start, rows.start + block.stop))
            else:
                some = part.read(rows[block])
            self.values(ctx, np, some)

    def values(self, ctx: Context, xp: Any, array: Array) -> None:
        if holds_all(self.dtype, flat := array.reshape(-1)):
            return
        for tile in ctx.tiles(flat.size, TILE):
            if (changed := self._changed(xp, flat[tile])).any():
                raise InvalidArgumentError(
                    f"{self.name} must be exact in {self.dtype}, in which this op computes, got "
                    f"{flat[tile][int(changed.argmax())].item()}; cast it to a float to round it"
                )

    def _changed(self, xp: Any, values: Array) -> Any:
        limit = np.uint64(_exact_up_to(self.dtype))
        if values.dtype.kind == "i":
            values = xp.abs(values.astype(np.int64))
        magnitudes = values.astype(np.uint64)
        if self.dtype.kind != "f":
            return magnitudes > limit
        # A float holds a number that is less than `limit` times its lowest set bit.
        below_lowest_bit = ~magnitudes & (magnitudes - np.uint64(1))
        return magnitudes // limit > below_lowest_bit
