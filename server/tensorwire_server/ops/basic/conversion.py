"""Changes a tensor's type by the rule of `tensorwire.casting`, in tiles and on any back end."""

from typing import Any

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType, Spec
from tensorwire_server.ops.plan import TileScratch
from tensorwire_server.ops.streaming import COPIED_TILE, GPU_COPIED_TILE, Tile, stream, tile_scratch

# The masks that find a value which does not fit.
BYTES_PER_ELEMENT = 4


def scratch(size: int) -> TileScratch:
    return tile_scratch(size, 1, BYTES_PER_ELEMENT, BYTES_PER_ELEMENT)


def cast(ctx: Context, name: str, x: Array, dtype: DType) -> Array:
    """``x`` as ``dtype``. Floats may round but not overflow, and integers must be exact."""
    if x.dtype == dtype:
        return x
    out = ctx.empty(Spec(x.shape, dtype))
    source, target = x.reshape(-1), out.reshape(-1)
    if not convert(ctx, source, target):
        for tile in ctx.tiles(x.size, COPIED_TILE if ctx.xp is np else GPU_COPIED_TILE):
            if (lost := _lost(ctx.xp, source[tile], target[tile])).any():
                value = ctx.backend.to_host(source[tile][int(lost.argmax())])
                raise InvalidArgumentError(f"{name} must fit {dtype}, got {value}")
    return out


@kernel(numba=".conversion_on_numba", cuda=".conversion_on_cuda")
def convert(ctx: Context, x: Array, out: Array) -> bool:
    """Fills one vector from another of a different type, and tells whether every value fits."""
    checked, misfits = not _always_fits(x.dtype, out.dtype), []

    def work(tile: Tile) -> None:
        ctx.xp.copyto(out[tile], x[tile], casting="unsafe")
        if checked:
            misfits.append(_lost(ctx.xp, x[tile], out[tile]).any())

    stream(ctx, x.shape, 1, work, converts=checked)
    return not any(misfits)


def _always_fits(source: DType, target: DType) -> bool:
    only_rounds = source.kind != "f" and target.kind == "f" and target.itemsize >= 4
    return only_rounds or np.can_cast(source, target)


def _lost(xp: Any, values: Array, results: Array) -> Any:
    """Marks the values that their results do not stand for."""
    if results.dtype.kind == "f":
        lost = xp.isinf(results)
        if lost.any():
            lost &= xp.isfinite(values)
        return lost
    least, greatest = _range(results.dtype)
    if values.dtype.kind == "f":
        lost = results != values
        # The largest 64-bit integers compare equal to the power of two just above them.
        if results.itemsize == 8 and values.itemsize > 2:
            lost |= values >= values.dtype.type(greatest + 1)
        return lost
    low, high = _range(values.dtype)
    lost = values < values.dtype.type(max(least, low))
    lost |= values > values.dtype.type(min(greatest, high))
    return lost


def _range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
