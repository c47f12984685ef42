"""Launches the kernel that copies slices."""

import math
from typing import Any, cast

from tensorwire_server.backends.cuda.kernel import PACK_BYTES, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.basic import gather as generic

THREADS = 256
# The loads that a thread has in flight.
ROUNDS = 4

SOURCE = Source(__file__, "gather.cu", THREADS=THREADS, ROUNDS=ROUNDS)
GATHER = Kernel(SOURCE, "gather", (1, 2, 4, 8, 16))


@overrides(generic.gather)
def gather(ctx: Context, x: Array, picks: Array, out: Array) -> None:
    width = out.shape[2] * out.itemsize
    word = math.gcd(width, PACK_BYTES, *(cast(Any, array.data).ptr for array in (x, out)))
    size = out.nbytes // word
    grid = blocks(size, THREADS * ROUNDS)
    GATHER[word](ctx, grid, THREADS, x, x.shape[1], picks, len(picks), width // word, size, out)
