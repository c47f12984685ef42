"""bit_hamming, the number of bits in which two rows of packed bits differ.

That depends only on the rows' bytes, so each kernel reads them as words of the size that suits it.
"""

import math

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.distance.tiling import PairTiling, block_of, rows_of, stacked

# The bytes that a tile compares, in a few milliseconds. A pair costs this many beyond its own.
_TILE_WORK, _PAIR_WORK = 1 << 26, 32
# The words that array code holds at once: enough to hide Python's part, and still in cache.
_PIECE = 1 << 15
# Longer rows are never packed: sixteen of them would outgrow the caches.
PACKED_BYTES = 1 << 14


def as_words(rows: Array) -> Array:
    """The same bytes, as the widest unsigned type that a row divides into."""
    size = math.gcd(rows.shape[-1] * rows.itemsize, 8)
    return np.ascontiguousarray(rows).view(f"u{size}")


def count_by_halves(words: Array) -> Array:
    """`np.bitwise_count`, which NumPy 1 lacks. Fields of 2, 4 and 8 bits each add up two halves."""
    word, ones = words.dtype.type, int(np.iinfo(words.dtype).max)
    words = words - (words >> word(1) & word(ones // 3))
    words = (words & word(ones // 5)) + (words >> word(2) & word(ones // 5))
    words = (words + (words >> word(4))) & word(ones // 17)
    # The product's top byte is the sum of all the bytes.
    counts: Array = words * word(ones // 255) >> word(8 * words.itemsize - 8)
    return counts


count_bits = getattr(np, "bitwise_count", count_by_halves)


def differing_bits(a: Array, b: Array) -> Array:
    """For rows of words along the last axis. The other axes broadcast."""
    counts: Array = count_bits(a ^ b).sum(-1, np.int64)
    return counts


def _tiling(shape: Shape, row_bytes: int) -> PairTiling:
    return PairTiling(shape, row_bytes, _TILE_WORK // (row_bytes + _PAIR_WORK))


def distance_scratch(shape: Shape, row_bytes: int) -> int:
    """The bytes that each thread of `distances` takes."""
    tiling = _tiling(shape, row_bytes)
    # Array code holds four arrays the size of a piece, and a sum for each of its pairs.
    piece = min(tiling.pairs * (row_bytes + 8), max(8 * _PIECE, row_bytes))
    # Numba pads the rows of x to 16 bytes, and packs 16 rows of y, with a spare copy.
    padded = tiling.elements + 16 * tiling.elements // row_bytes
    return tiling.elements + max(5 * piece, padded + 34 * (min(row_bytes, PACKED_BYTES) + 32))


@kernel(cuda=".bits_on_cuda")
def distances(ctx: Context, x: Array, y: Array, out: Array) -> None:
    """As `on_numpy.distances`, for x and y of one type."""
    tiling = _tiling(out.shape, x.shape[-1] * x.itemsize)

    def fill(task: slice) -> None:
        tile = tiling[task.start]
        blocks = block_of(x, tile, 0, x.dtype), block_of(y, tile, 1, y.dtype)
        fill_tile(ctx, *blocks, stacked(out[tile]))

    ctx.parallel(tiling.count, 1, fill)


@kernel(numba=".bits_on_numba")
def fill_tile(ctx: Context, x: Array, y: Array, out: Array) -> None:
    """x is (B, P, M) and y is (B, R, M). ``out`` may be some columns of a row-major array."""
    x, y = as_words(x), as_words(y)
    for tile in PairTiling(out.shape, x.shape[-1], _PIECE // x.shape[-1]):
        ctx.check()
        out[tile] = differing_bits(rows_of(x, tile, 0)[:, :, None], rows_of(y, tile, 1)[:, None])
