"""The sums of slopes in cdist's gradients. Shapes alone decide their order, on any card."""

from itertools import product

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, PACK_BYTES, WARP, Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import rows_on_cuda as shared
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, TILE_ROWS, Kind
from tensorwire_server.ops.distance.tiling import PairTiling, extents, rows_of
from tensorwire_server.ops.streaming import Tile

# The other side's rows in shared memory at once. In float64, twice as many would not fit.
SLOPE_ROWS = 16
# The steps of one launch, and the bytes of one side's rows in it.
PIECE_WORK, PIECE_BYTES = 1 << 32, 16 << 20
# A sum is cut into runs that have a block each: short enough for float32's running sum, by item
# size, and shorter yet until there are blocks enough for the largest cards.
LONGEST_RUN, SHORTEST_RUN, ENOUGH_BLOCKS = {4: 256, 8: 1024}, 64, 512

_SLOPES = {
    Kind.CITYBLOCK: "SignSlope",
    Kind.EUCLIDEAN: "LinearSlope",
    Kind.SQEUCLIDEAN: "LinearSlope",
    Kind.CHEBYSHEV: "TiedSlope",
    Kind.MINKOWSKI: "PowerSlope",
    Kind.COSINE: "ProductSlope",
    Kind.NEG_DOT: "ProductSlope",
}
_SOURCE = shared.source(__file__, "grad.cu", SLOPE_ROWS=SLOPE_ROWS)
SUM_SLOPES = Kernel(_SOURCE, "sum_slopes", product(FLOATS, _SLOPES.values()))
THROUGH_NORMALISING = Kernel(_SOURCE, "through_normalising", FLOATS)


def slopes_scratch(whole: PairTiling, features: int, size: int) -> int:
    """The bytes that `add_gradients` takes for any tile of ``whole``."""
    rows = min(whole.elements, max(PIECE_BYTES // size, features)) * size
    steps = min(whole.pairs * features, PIECE_WORK)
    to_fill_the_card = 2 * ENOUGH_BLOCKS * TILE_ROWS * WARP * PACK_BYTES
    runs = max(steps * size // LONGEST_RUN[size], to_fill_the_card)
    runs = min(runs, steps * size // SHORTEST_RUN)
    # Copies of both sides, and their factors; a last run, and the sum of the runs in both types;
    # copies of the weights and the distances.
    return 2 * rows + 4 * rows // features + runs + 4 * rows + 2 * whole.pairs * size


def add_gradients(
    ctx: Context,
    metric: Metric,
    rows: tuple[Array, Array],
    grad: Array,
    distances: Array | None,
    sums: dict[int, Array],
) -> None:
    """Adds to the gradients of x (``sums[0]``) and y (``sums[1]``), where they are given."""
    dtype, features = next(iter(sums.values())).dtype, rows[0].shape[-1]

    def add(piece: Tile) -> None:
        x, y = (shared.block_of(ctx, rows[side], piece, side, dtype) for side in (0, 1))
        factors = [shared.unit_factors(ctx, v) if metric.name == "cosine" else None for v in (x, y)]
        pairs = [
            None if array is None else ctx.xp.ascontiguousarray(array[piece], dtype)
            for array in (grad, distances)
        ]
        for side, total in sums.items():
            _gather(piece, _gradient(ctx, metric, side, (x, y), factors, pairs), total, side)

    most_pairs = PIECE_WORK // (features * metric.cost)
    for piece in PairTiling(grad.shape, features, most_pairs, PIECE_BYTES // dtype.itemsize):
        ctx.check()
        add(piece)


def _gather(piece: Tile, part: Array, total: Array, side: int) -> None:
    """Adds a piece's part to the total, summed over the matrices that are copies of one."""
    target = rows_of(total, piece, side)
    part = part.reshape(extents(piece[:-2]) + part.shape[1:])
    copies = tuple(axis for axis, size in enumerate(part.shape) if size > target.shape[axis])
    target += part.sum(copies, np.float64, keepdims=True) if copies else part


def _gradient(
    ctx: Context,
    metric: Metric,
    side: int,
    rows: tuple[Array, Array],
    factors: list[Array | None],
    pairs: list[Array | None],
) -> Array:
    own, other = rows[side], rows[1 - side]
    (matrices, count, features), other_count = own.shape, other.shape[1]
    grid = matrices * blocks(count, TILE_ROWS) * blocks(features * own.itemsize, WARP * PACK_BYTES)
    run = SHORTEST_RUN * blocks(other_count, SHORTEST_RUN * blocks(ENOUGH_BLOCKS, grid))
    run = min(run, LONGEST_RUN[own.itemsize])
    runs: Array = ctx.xp.empty((blocks(other_count, run), *own.shape), own.dtype)
    steps = (1, count) if side else (other_count, 1)
    SUM_SLOPES[own.dtype, _SLOPES[Kind.of(metric)]](
        ctx,
        (grid, 1, len(runs)),
        THREADS,
        *(own, other, factors[1 - side], *pairs, metric.p),
        *(matrices, count, other_count, features, *steps, run, runs),
    )
    gradient: Array = runs.sum(0, np.float64).astype(own.dtype) if len(runs) > 1 else runs[0]
    if factors[side] is not None:
        arguments = (own, factors[side], matrices * count, features, gradient)
        THROUGH_NORMALISING[own.dtype](ctx, shared.team_grid(matrices * count), THREADS, *arguments)
    return gradient
