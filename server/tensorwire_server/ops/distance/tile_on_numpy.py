"""One tile of distances, from two blocks of rows, on the calling thread."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, DType, Shape
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.tiling import BLOCK_ELEMENTS, PairTiling, rows_of, stacked
from tensorwire_server.ops.streaming import Tile

# A kernel that sums in the tile's own type starts afresh after this many terms. At 4096 features
# that makes the sum of a block, and the sum of the blocks, equally short.
SUM_BLOCK = 64
# Rows with more features are never packed: a register tile's worth would outgrow the caches.
PACKED_FEATURES = 1 << 16
# The differences, or products, held at once: enough to hide Python's part, and still in cache.
_PIECE = 1 << 16
# NumPy is slow along a short last axis, so with fewer features the differences lie feature-major.
_FEW_FEATURES = 16
# With fewer rows on one side, centring the other costs more than a matrix product saves.
_PRODUCT_ROWS = 8
# The rows sampled for a centre. It only has to lie among the data.
_CENTRE_SAMPLE = 9
# The product form stands where d² is at least this share of |x|² + |y|², by the tile's item size.
_TRUSTED_SHARE = {4: 2.0**-10, 8: 0.5}
# Once this share of a piece is in doubt, gathering its pairs costs more than doing them all.
_DOUBTFUL_SHARE = 0.25
# Above this, terms that underflowed are too small to matter to a float64 sum of squares.
_LEAST_SQUARES = 2.0**-960
# 1 - <x, y> has an absolute error. So a cosine distance below this, by the item size of the sum, is
# measured again as a search measures it: in float64, and with exactly 0 for equal rows.
SMALL_COSINE = {4: 2.0**-8, 8: 2.0**-30}
# With both rows scaled by this, no float64 inner product overflows on the way.
PRODUCT_SCALE = 2.0**-540

# Takes the x, y and ``out`` of `fill_tile`, with their batch axis.
TileFiller: TypeAlias = Callable[[Array, Array, Array], None]


def relative_error(metric: Metric, features: int, dtype: DType) -> float:
    """A bound e on `fill_tile`, for p-norms and sqeuclidean, on every CPU back end.

    For finite rows at exact distance d, an entry lies in [d / (1 + e) - t, d (1 + e) + t], where t
    is ``features`` times the smallest subnormal. It is infinite only if d (1 + e) overflows.

    With u the unit roundoff and M features, count the roundings as a bound on |log(entry / d)|:

    - A term takes u from its difference and u from any rescaling, which the power makes 2pu. The
      power itself adds at most (3p + 32)u: see ``power.py``.
    - Terms are not negative, so a sum adds u for each addition on the longest path to it. That is
      SUM_BLOCK + M / SUM_BLOCK + 8 with blocks and lanes, or M additions in float64.
    - A sum so small that underflow could matter, or that overflowed, is redone rescaled.
    - The root divides all that by p, adds (3 / p + 32)u, and scaling back adds u.

    That is at most (SUM_BLOCK + M / SUM_BLOCK + 96)u + M 2⁻⁵³, divided by p if p < 1. The product
    form instead errs by 2 (M + 4) 2⁻⁵³ (|x|² + |y|²), of which d² is at least the trusted share.
    """
    error = (SUM_BLOCK + features / SUM_BLOCK + 96) * float(np.finfo(dtype).eps) / 2
    error += (
        (features + 4) * 2.0**-53 * (2 / _TRUSTED_SHARE[dtype.itemsize] if metric.euclidean else 1)
    )
    error /= metric.p if 0 < metric.p < 1 else 1
    return math.expm1(error) if error < 1 else math.inf


def tile_scratch(pairs: int, elements: int, features: int) -> int:
    """The bytes that `fill_tile` takes for so many pairs, from blocks of ``elements`` together."""
    piece = min(pairs * features, max(_PIECE, features))
    blocks = min(elements, 2 * max(BLOCK_ELEMENTS, features))
    # Array code holds float64 copies of a part of the blocks, four arrays the size of a piece, and
    # for each pair of a piece its products and the indices of a doubtful one.
    array_code = 8 * (3 * blocks + 4 * piece + 6 * min(pairs, _PIECE))
    # Numba holds unit rows and their lengths, packed rows padded to four registers, and a mask.
    numba = 16 * (elements + elements // features) + 256 * min(features, PACKED_FEATURES) + pairs
    return max(array_code, numba)


@kernel(numba=".tile_on_numba")
def fill_tile(
    ctx: Context, metric: Metric, x: Array, y: Array, out: Array, whole: Shape | None = None
) -> None:
    """Writes the distances of the rows of x, (P, M), to those of y, (R, M), into ``out``, (P, R).

    All three are non-empty host arrays of one float type, and may share a leading batch axis. x and
    y are row-major. ``out`` may be some of the columns of a row-major array. ``whole`` is the
    shape of the call's other tiles, where the edge of the matrix has cut this one short.
    """
    if not metric.of_differences:
        fill = _from_products
    elif metric.euclidean and min(out.shape[-2:]) >= _PRODUCT_ROWS:
        fill = _from_centred_products
    else:
        _from_differences(ctx, metric, x, y, out)
        return
    for tile in PairTiling(out.shape, x.shape[-1], _PIECE):
        ctx.check()
        fill(ctx, metric, rows_of(x, tile, 0), rows_of(y, tile, 1), out[tile])


@kernel(numba=".centred_on_numba")
def centred_tiles(
    ctx: Context, metric: Metric, x: Array, y: Array, out: Array
) -> TileFiller | None:
    """A quicker `fill_tile` for all the tiles of this call, if one centre suits its rows."""
    return None


@kernel(numba=".tile_on_numba")
def make_symmetric(ctx: Context, x: Array, y: Array, out: Array) -> None:
    """If x equals y, copies the distances above each diagonal of ``out`` to below it.

    They differ in their last bits, since BLAS and the centre round by a pair's place in its tile.
    """
    if x.shape != y.shape:
        return
    x, y = x.reshape(-1), y.reshape(-1)
    if not all(np.array_equal(x[at], y[at], equal_nan=True) for at in ctx.tiles(x.size, _PIECE)):
        return
    matrices, side = stacked(out), math.isqrt(_PIECE)
    size = matrices.shape[-1]
    for some in ctx.tiles(len(matrices), max(_PIECE // size**2, 1)):
        for rows in ctx.tiles(size, side):
            for columns in ctx.tiles(rows.stop, side):
                below = np.c_[rows] > np.r_[columns]
                mirrored = matrices[some, columns, rows].swapaxes(1, 2)
                np.copyto(matrices[some, rows, columns], mirrored, where=below)


@kernel(numba=".tile_on_numba")
def unit_rows(ctx: Context, rows: Array) -> tuple[Array, Array]:
    """The rows at length 1, and their lengths in float64, on a last axis. A zero row stays zero."""
    return rescaled_unit_rows(rows)


def rescaled_unit_rows(rows: Array) -> tuple[Array, Array]:
    """`unit_rows`, in units of each row's largest element, so that no square leaves the range."""
    largest = np.abs(rows).max(-1, keepdims=True)
    units = rows / np.where(largest == 0, 1, largest)
    lengths = np.sqrt(np.square(units).sum(-1, np.float64, keepdims=True))
    units /= np.maximum(lengths, 1).astype(rows.dtype)
    return units, lengths * largest


def differences(ctx: Context, x: Array, y: Array) -> Iterator[tuple[Tile, Array]]:
    """``x[..., i, :] - y[..., j, :]`` as (..., i, j, features), a small tile at a time."""
    features = x.shape[-1]
    for tile in PairTiling((*x.shape[:-1], y.shape[-2]), features, _PIECE // features):
        ctx.check()
        a, b = rows_of(x, tile, 0), rows_of(y, tile, 1)
        if features >= _FEW_FEATURES:
            yield tile, a[..., :, None, :] - b[..., None, :, :]
        else:
            a, b = (np.ascontiguousarray(np.moveaxis(rows, -1, 0)) for rows in (a, b))
            yield tile, np.moveaxis(a[..., :, None] - b[..., None, :], 0, -1)


def norms(metric: Metric, difference: Array) -> Array:
    """The metric of differences that lie along the last axis."""
    size, p = np.abs(difference), metric.p
    if metric.name == "sqeuclidean":
        result = np.square(size, out=size).sum(-1, np.float64)
    elif p == 0:
        result = np.sign(size).sum(-1, np.float64)
    elif p == math.inf:
        result = size.max(-1)
    elif p == 1:
        result = size.sum(-1, np.float64)
    elif p < 1:  # These powers lie nearer to 1 than the differences do, so they stay in range.
        result = np.power(size, p, dtype=np.float64).sum(-1) ** (1 / p)
    else:
        largest = size.max(-1, keepdims=True)
        scale = np.where((largest > 0) & (largest < np.inf), largest, 1)
        size /= scale
        size **= size.dtype.type(p)
        result = np.power(size.sum(-1, np.float64), 1 / p) * scale[..., 0]
    return np.asarray(result)


def _from_differences(ctx: Context, metric: Metric, x: Array, y: Array, out: Array) -> None:
    for tile, difference in differences(ctx, x, y):
        out[tile] = norms(metric, difference)


def _from_products(ctx: Context, metric: Metric, x: Array, y: Array, out: Array) -> None:
    """In float64, since BLAS sums long runs, and float32 would lose too much over them."""
    if metric.name == "cosine":
        x, y = (unit_rows(ctx, rows.astype(np.float64))[0] for rows in (x, y))
        out[...] = np.clip(1 - blas.matmul(x, y.swapaxes(-1, -2)), 0, 2)
        _redo(ctx, out < SMALL_COSINE[x.itemsize], _cosine_distances, x, y, out)
    else:
        x, y = x.astype(np.float64, copy=False), y.astype(np.float64, copy=False)
        out[...] = 0 - blas.matmul(x, y.swapaxes(-1, -2))
        _redo(ctx, ~np.isfinite(out), _negative_products, x, y, out)


def _cosine_distances(x: Array, y: Array) -> Array:
    """With one root for both lengths, so that equal rows give exactly 0."""
    cosines = (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
    distances: Array = 1 - np.minimum(cosines, 1)
    return distances


def _negative_products(x: Array, y: Array) -> Array:
    """Scaled, where the plain sum overflows although the rows are finite."""
    plain, scaled = (x * y).sum(-1), ((x * PRODUCT_SCALE) * (y * PRODUCT_SCALE)).sum(-1)
    overflowed = ~np.isfinite(plain) & np.isfinite(scaled)
    products: Array = np.where(overflowed, scaled / PRODUCT_SCALE / PRODUCT_SCALE, plain)
    return 0 - products


def centre_of(rows: Array) -> Array:
    """A finite point among the rows. It is a median, since one outlier would carry off a mean."""
    sample = np.sort(rows[..., :: -(-rows.shape[-2] // _CENTRE_SAMPLE), :], axis=-2)
    middle = sample[..., sample.shape[-2] // 2, None, :]
    centre: Array = np.where(np.isfinite(middle), middle, 0)
    return centre


def _from_centred_products(ctx: Context, metric: Metric, x: Array, y: Array, out: Array) -> None:
    """|x|² + |y|² - 2<x, y> about a centre, and direct differences wherever that cancels."""
    centre = centre_of(y).astype(np.float64)
    a, b = x - centre, y - centre
    lengths = (
        np.einsum("...k,...k", a, a)[..., :, None] + np.einsum("...k,...k", b, b)[..., None, :]
    )
    squares = blas.matmul(a, b.swapaxes(-1, -2))
    squares *= -2
    squares += lengths
    lengths *= _TRUSTED_SHARE[out.itemsize]
    lengths += _LEAST_SQUARES
    trusted = (squares > lengths) & (squares < np.inf)
    if np.count_nonzero(trusted) < (1 - _DOUBTFUL_SHARE) * out.size:
        _from_differences(ctx, metric, x, y, out)
        return
    out[...] = squares if metric.name == "sqeuclidean" else np.sqrt(squares, out=squares)
    _redo(ctx, ~trusted, lambda a, b: norms(metric, a - b), x, y, out)


def _redo(
    ctx: Context,
    doubtful: Array,
    measure: Callable[[Array, Array], Array],
    x: Array,
    y: Array,
    out: Array,
) -> None:
    """Replaces the ``doubtful`` entries. ``measure`` takes two matrices, and pairs their rows."""
    places = np.nonzero(doubtful)
    for part in ctx.tiles(places[0].size, max(_PIECE // x.shape[-1], 1)):
        *batch, i, j = (index[part] for index in places)
        out[*batch, i, j] = measure(x[*batch, i], y[*batch, j])
