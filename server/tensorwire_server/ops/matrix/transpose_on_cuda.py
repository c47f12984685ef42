"""Launches the transpose kernel."""

from typing import cast

import numpy as np

from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.backends.cuda.kernel import Kernel, Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.matrix import transpose
from tensorwire_server.ops.matrix.permutation import Boxes, strides

# A box of 64 × 64 fits in shared memory for every type.
THREADS, ITEMS = 256, 16
# A multiple of the 1, 2 or 3 blocks that a multiprocessor holds, so the last wave is full.
BLOCKS_PER_PROCESSOR = 6

SOURCE = Source(__file__, "transpose.cu", THREADS=THREADS, ITEMS=ITEMS)
PERMUTE = Kernel(SOURCE, "permute", (np.uint8, np.uint16, np.uint32, np.uint64))


@overrides(transpose.permute)
def permute(ctx: Context, x: Array, axes: Shape, out: Array) -> None:
    boxes = Boxes.of(x.shape, axes, THREADS * ITEMS)
    order = boxes.source_order
    read_strides = np.empty(len(axes), np.int64)
    read_strides[order] = strides([boxes.sides[axis] for axis in order])
    table = np.column_stack([boxes.table(), read_strides, strides(boxes.sides)])

    grid = min(len(boxes), BLOCKS_PER_PROCESSOR * cast(CudaBackend, ctx.backend).processors)
    on_device = ctx.backend.to_device(table)
    PERMUTE[x.dtype](ctx, grid, THREADS, x, on_device, len(axes), boxes.volume, len(boxes), out)
