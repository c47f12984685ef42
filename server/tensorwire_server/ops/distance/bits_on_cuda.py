"""bit_hamming on a GPU, in the tile of the other metrics."""

import numpy as np

from tensorwire_server.backends.cuda.kernel import FLOATS, Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.distance import bits_on_numpy
from tensorwire_server.ops.distance.on_cuda import PIECE_BYTES, PIECE_WORK
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, block_of, source, tile_grid
from tensorwire_server.ops.distance.tiling import PairTiling

_SOURCE = source(__file__, "bits.cu")
PAD_WORDS = Kernel(_SOURCE, "pad_words")
DISTANCES = Kernel(_SOURCE, "bit_distances", FLOATS)


def padding_bytes(row_bytes: int) -> int:
    """What `as_words` takes for each row."""
    return 4 * blocks(row_bytes, 4) if row_bytes % 4 else 0


def as_words(ctx: Context, rows: Array) -> Array:
    """Row-major rows as 32-bit words: a view, or a copy where they need zeros at the end."""
    width = rows.shape[-1] * rows.itemsize
    if not width % 4:
        return rows.view(np.uint32)
    length = blocks(width, 4)
    words: Array = ctx.xp.empty((*rows.shape[:-1], length), np.uint32)
    arguments = (rows.view(np.uint8), width, length, words.size, words)
    PAD_WORDS(ctx, blocks(words.size, THREADS), THREADS, *arguments)
    return words


def _pieces(shape: Shape, row_bytes: int) -> PairTiling:
    width = 4 * blocks(row_bytes, 4)
    return PairTiling(shape, width, PIECE_WORK // (width + 32), PIECE_BYTES)


def distance_scratch(shape: Shape, row_bytes: int) -> int:
    """The bytes that `distances` takes: a piece's rows as they are broadcast, and padded."""
    return _pieces(shape, row_bytes).elements * (bool(shape[:-2]) + bool(row_bytes % 4))


@overrides(bits_on_numpy.distances)
def distances(ctx: Context, x: Array, y: Array, out: Array) -> None:
    for piece in _pieces(out.shape, x.shape[-1] * x.itemsize):
        ctx.check()
        a = as_words(ctx, block_of(ctx, x, piece, 0, x.dtype))
        b = as_words(ctx, block_of(ctx, y, piece, 1, y.dtype))
        (matrices, height, length), width = a.shape, b.shape[1]
        corner = int(np.ravel_multi_index([part.start for part in piece], out.shape))
        target = (height, width, out.reshape(-1)[corner:], out.shape[-1])
        grid = matrices * tile_grid(height, width)
        DISTANCES[out.dtype](ctx, grid, THREADS, a, b, length, *target)
        del a, b  # Before the next piece's are made.
