"""Launches the cross product kernels."""

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, PACK_BYTES, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.geometry import on_numpy

THREADS = 256
# From here on, a component's stretch is several whole cache lines.
LONG_INNER = 64

TYPES = (*FLOATS, np.uint32, np.uint64)
SOURCE = Source(__file__, "cross.cu", THREADS=THREADS)
PLANES = Kernel(SOURCE, "cross_planes", TYPES)
INTERLEAVED = Kernel(SOURCE, "cross_interleaved", TYPES)


@overrides(on_numpy.cross)
def cross(ctx: Context, x: Array, y: Array, out: Array) -> None:
    if out.dtype.kind == "i":
        x, y, out = (array.view(f"u{out.itemsize}") for array in (x, y, out))
    _launch(ctx, [x, y], [out])


@overrides(on_numpy.both_gradients)
def both_gradients(ctx: Context, x: Array, y: Array, grad: Array, dx: Array, dy: Array) -> None:
    _launch(ctx, [x, y, grad], [dx, dy])


def _launch(ctx: Context, inputs: list[Array], outputs: list[Array]) -> None:
    # Only the small tiles of a call that converts are ever strided, and copied here.
    x, y, grad, *_ = *map(ctx.xp.ascontiguousarray, inputs), None
    first, second, *_ = results = [*map(ctx.xp.ascontiguousarray, outputs), None]
    (outer, _, inner), pack = x.shape, PACK_BYTES // x.itemsize
    if inner >= LONG_INNER:
        grid = blocks(outer * blocks(inner, pack), THREADS)
        PLANES[x.dtype](ctx, grid, THREADS, x, y, grad, outer, inner, first, second)
    else:
        per_block = THREADS // inner * pack  # Whole packs keep every block aligned.
        grid = blocks(outer, per_block)
        INTERLEAVED[x.dtype](ctx, grid, THREADS, x, y, grad, outer, inner, per_block, first, second)
    for output, result in zip(outputs, results, strict=False):
        if not output.flags.c_contiguous:
            output[...] = result
