"""cdist and its gradients on a GPU: a fast pass, then exact arithmetic where that is in doubt."""

import math
from itertools import product
from typing import cast

import numpy as np

from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, DType, Shape, Spec
from tensorwire_server.ops.distance import on_numpy, ranges
from tensorwire_server.ops.distance import rows_on_cuda as shared
from tensorwire_server.ops.distance.grad_on_cuda import add_gradients, slopes_scratch
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.rows_on_cuda import STEPS, THREADS, Kind, block_of, type_code
from tensorwire_server.ops.distance.tiling import PairTiling, extents, rows_of, stacked

_SOURCE = shared.source(__file__, "cdist.cu")
DIRECT = Kernel(_SOURCE, "direct_distances", product(FLOATS, STEPS.values()))
FROM_PRODUCTS = Kernel(_SOURCE, "distances_from_products", FLOATS)
SETTLE = Kernel(_SOURCE, "settle_doubts", FLOATS)
FLAG_DIFFERENCE = Kernel(_SOURCE, "flag_difference")
MIRROR = Kernel(_SOURCE, "mirror", FLOATS)

# A piece is the pairs of one launch. Its multiply-adds take milliseconds on any card, so that a
# call can be cancelled.
PIECE_WORK = 1 << 35
# The most rows of one side in a launch, and the most bytes where they are copied or centred.
PIECE_ROWS, PIECE_BYTES = 1 << 21, 32 << 20
# Products take one instruction for a step where differences take two, but they add passes over the
# rows and the result, and several launches. These are the least sizes of a matrix that repay those.
# At 128 features, an H200 ran the direct tile in less time than those passes and the products.
PRODUCT_ROWS, PRODUCT_FEATURES, PRODUCT_WORK = 512, 256, 1 << 32
# cuBLAS keeps one running sum, so it gets this many features at a time, by item size. With 4096
# features, float32 then rounds at most 128 + 32 times on any path, for an error below 1e-5.
PRODUCT_DEPTH = {4: 128, 8: 2048}
# An exact distance costs as much as dozens of direct ones, so past this a tile is redone directly.
TOLERATED_DOUBTS = 128
# A gradient holds the distances of this many pairs at a time.
GRADIENT_PAIRS = 1 << 22


def _by_products(metric: Metric, shape: Shape, features: int) -> bool:
    *_, height, width = shape
    return (
        (metric.euclidean or not metric.of_differences)
        and min(height, width) >= PRODUCT_ROWS
        and PRODUCT_FEATURES <= features <= PIECE_BYTES // (8 * PRODUCT_ROWS)
        and height * width * features >= PRODUCT_WORK
    )


def _copied(operand: Spec | Array, out: Spec | Array) -> bool:
    return operand.dtype != out.dtype or operand.shape[:-2] != out.shape[:-2]


def _pieces(metric: Metric, x: Spec | Array, y: Spec | Array, out: Spec | Array) -> PairTiling:
    features, size = x.shape[-1], out.dtype.itemsize
    pairs, elements = PIECE_WORK // (features * metric.cost + 32), PIECE_ROWS * features
    if _by_products(metric, out.shape, features):
        pairs, elements = 2 * pairs, min(elements, PIECE_BYTES // size)
    elif _copied(x, out) or _copied(y, out):
        elements = min(elements, PIECE_BYTES // size)
    return PairTiling(out.shape, features, pairs, elements)


def distance_scratch(metric: Metric, x: Spec, y: Spec, out: Spec) -> int:
    """The bytes that `distances` takes."""
    pieces, features, size = _pieces(metric, x, y, out), x.shape[-1], out.dtype.itemsize
    *batch, height, width = pieces.sizes
    doubts = 4 * math.prod(batch) * shared.tile_grid(height, width)
    rows = pieces.elements // features
    # Each row's factors or squared length, and its copy.
    each = 2 + features * (_copied(x, out) or _copied(y, out))
    if not _by_products(metric, out.shape, features):
        return doubts + rows * each * size
    each += math.prod(_feature_blocks(features, out.dtype))
    return doubts + rows * each * size + 8 * features


@overrides(on_numpy.distances)
def distances(ctx: Context, metric: Metric, x: Array, y: Array, out: Array) -> None:
    by_products = _by_products(metric, out.shape, x.shape[-1])
    for piece in _pieces(metric, x, y, out):
        ctx.check()
        corner = int(np.ravel_multi_index([part.start for part in piece], out.shape))
        rows = block_of(ctx, x, piece, 0, out.dtype), block_of(ctx, y, piece, 1, out.dtype)
        target = out.reshape(-1)[corner:], out.shape[-1]
        if by_products:
            _from_products(ctx, metric, *rows, stacked(out[piece]), *target)
        else:
            _directly(ctx, metric, *rows, *target)
        del rows  # Before the next piece's are copied.
    # Direct sums are symmetric already. Products depend on a piece's centre, and on cuBLAS.
    if by_products and x.shape == y.shape:
        _make_symmetric(ctx, x, y, out)


def _make_symmetric(ctx: Context, x: Array, y: Array, out: Array) -> None:
    """Does nothing unless x equals y. The device decides that, so the host never waits."""
    differ, size = ctx.xp.zeros(1, np.int32), out.shape[-1]
    grid = min(blocks(x.size, 4 * THREADS), shared.STRIDING_BLOCKS)
    FLAG_DIFFERENCE(ctx, grid, THREADS, x, type_code(x), y, type_code(y), x.size, differ)
    grid = min(blocks(out.size, WARP * WARP), shared.STRIDING_BLOCKS)
    MIRROR[out.dtype](ctx, grid, THREADS, out, out.size // size**2, size, differ)


def _directly(
    ctx: Context,
    metric: Metric,
    x: Array,
    y: Array,
    out: Array,
    stride: int,
    doubts: Array | None = None,
) -> None:
    """Fills the start of the flat ``out``, or only mends it if there are ``doubts`` to go by."""
    (matrices, height, features), width, kind = x.shape, y.shape[1], Kind.of(metric)
    grid = matrices * shared.tile_grid(height, width)
    tolerated = 0 if doubts is None else TOLERATED_DOUBTS
    doubts = ctx.xp.empty(grid, np.int32) if doubts is None else doubts
    target = (height, width, out, stride, doubts)
    # For the other metrics, direct products would be in doubt just where cuBLAS's are.
    if not tolerated or metric.of_differences:
        factors = [shared.unit_factors(ctx, v) if kind == Kind.COSINE else None for v in (x, y)]
        launch = DIRECT[out.dtype, STEPS[kind]]
        launch(ctx, grid, THREADS, x, y, *factors, features, kind, metric.p, tolerated, *target)
    SETTLE[out.dtype](ctx, grid, THREADS, x, y, type_code(x), features, kind, metric.p, *target)


def _from_products(
    ctx: Context, metric: Metric, xs: Array, ys: Array, piece: Array, out: Array, stride: int
) -> None:
    """The products go straight into the ``piece``, which starts the flat ``out``."""
    (_, height, features), width = xs.shape, ys.shape[1]
    grid = shared.tile_grid(height, width)
    doubts = ctx.xp.empty(grid, np.int32)
    centre = (ctx.xp.empty if metric.euclidean else ctx.xp.zeros)(features, np.float64)

    def fill(x: Array, y: Array, products: Array, out: Array) -> None:
        if metric.euclidean:
            find = shared.FIND_CENTRE[out.dtype]
            find(ctx, blocks(features, THREADS), THREADS, y, width, features, centre)
        (a, x_squares), (b, y_squares) = (_points(ctx, metric, rows, centre) for rows in (x, y))
        for block in range(len(a)):
            cast(CudaBackend, ctx.backend).inner_products(a[block], b[block], products, block > 0)
        arguments = (x_squares, y_squares, Kind.of(metric), height, width, out, stride, doubts)
        FROM_PRODUCTS[out.dtype](ctx, grid, THREADS, *arguments)
        _directly(ctx, metric, x[None], y[None], out, stride, doubts)

    for matrix in range(len(xs)):
        fill(xs[matrix], ys[matrix], piece[matrix], out[matrix * height * stride :])


def _feature_blocks(features: int, dtype: DType) -> tuple[int, int]:
    """How many equal blocks the features are summed in, and their depth."""
    count = blocks(features, PRODUCT_DEPTH[dtype.itemsize])
    return count, 4 * blocks(features, 4 * count)


def _points(ctx: Context, metric: Metric, rows: Array, centre: Array) -> tuple[Array, Array]:
    count, features = rows.shape
    parts, depth = _feature_blocks(features, rows.dtype)
    points = ctx.xp.empty((parts, count, depth), rows.dtype)
    squares = ctx.xp.empty(count, rows.dtype)
    arguments = (rows, type_code(rows), count, features, metric.name == "cosine", centre)
    launch = shared.MAKE_POINTS[rows.dtype]
    launch(ctx, shared.team_grid(count), THREADS, *arguments, parts, depth, points, squares)
    return points, squares


def _gradient_pieces(shape: Shape, features: int) -> PairTiling:
    return PairTiling(shape, features, GRADIENT_PAIRS, PIECE_ROWS * features)


def gradient_scratch(pairs: Spec, features: int) -> int:
    """The bytes that `gradients` takes."""
    size = pairs.dtype.itemsize
    pieces = _gradient_pieces(pairs.shape, features)
    # Copies and points of both sides, padded; then a product or a count for each pair.
    rows = min(5 * pieces.elements * size // 2, max(4 * PIECE_BYTES, 2 * features * size))
    measuring = rows + 8 * features + pieces.pairs * size
    return pieces.pairs * size + max(measuring, slopes_scratch(pieces, features, size))


@overrides(on_numpy.gradients)
def gradients(
    ctx: Context,
    metric: Metric,
    x: Array,
    y: Array,
    grad: Array,
    dx: Array | None,
    dy: Array | None,
) -> bool:
    sums = {side: out for side, out in enumerate((dx, dy)) if out is not None}
    for out in sums.values():
        out.fill(0)
    for piece in _gradient_pieces(grad.shape, x.shape[-1]):
        rows, measured = (rows_of(x, piece, 0), rows_of(y, piece, 1)), None
        if metric.name == "minkowski" and metric.p != 1:
            measured = ctx.xp.empty(extents(piece), out.dtype)
            distances(ctx, metric, *rows, measured)
        parts = {side: rows_of(total, piece, side) for side, total in sums.items()}
        add_gradients(ctx, metric, rows, grad[piece], measured, parts)
    return ranges.in_range(ctx, out.dtype, (x, y), sums.values())
