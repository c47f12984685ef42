"""Launches the kernel that keeps a row's best values in a warp. For a larger k, CuPy sorts."""

from itertools import product

from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.basic import selection
from tensorwire_server.ops.rules import INT64, float_type

THREADS = 128
# The loads that a thread has in flight.
ROUNDS = 4
# How many of the best values a lane may hold.
DEPTHS = (1, 4)

SOURCE = Source(__file__, "selection.cu", THREADS=THREADS, ROUNDS=ROUNDS)
SELECT = Kernel(SOURCE, "select_best", product(FLOATS, DEPTHS))


@overrides(selection.best_of_rows)
def best_of_rows(ctx: Context, rows: Array, k: int, largest: bool) -> tuple[Array, Array]:
    depth = next((depth for depth in DEPTHS if k <= depth * WARP), None)
    # No float type holds every 64-bit integer.
    if depth is None or (rows.dtype.kind != "f" and rows.itemsize == 8):
        return selection.best_of_rows.default(ctx, rows, k, largest)
    floats = rows.astype(float_type(Spec(rows.shape, rows.dtype)), copy=False)
    values, places = (ctx.empty(Spec((len(rows), k), dtype)) for dtype in (floats.dtype, INT64))
    grid = blocks(len(rows) * WARP, THREADS)
    SELECT[floats.dtype, depth](ctx, grid, THREADS, floats, *rows.shape, k, largest, values, places)
    return values.astype(rows.dtype, copy=False), places
