"""How a search on the CPU is cut into pieces, and the scratch that follows from that.

Byte counts are those of the NumPy versions, whose temporaries make them the larger.
"""

# Rows are screened in panels, one to a lane of the vectors and a bit of a uint16.
PANEL = 16

# Queries travel in blocks. Each block reads the corpus once, so a larger one saves reading and
# converting, until its queries no longer fit in the caches.
MAX_BLOCK = 1024
# With this many queries the arithmetic dwarfs that cost, so each thread may have its own block.
MIN_OWN_BLOCK = 256
BLOCK_BYTES = 24 << 20
# For all the blocks that are in progress at once.
ALL_BLOCKS_BYTES = 80 << 20

# A tile is the rows that a thread takes at a time, for one block. It is large enough to hide
# Python's overhead, and ends within a few milliseconds so that limits stay fresh.
TILE_ROWS = 1 << 15
TILE_VALUES = 1 << 23
TILE_PAIRS = 1 << 20
TILE_PRODUCTS = 1 << 29
# A screen that converts rows takes a tile in strips, which stay in the caches until scored.
STRIP_VALUES = 1 << 18
STRIP_PAIRS = 1 << 18
# Surviving pairs are listed this many at a time: at least a panel's, for the largest block.
BATCH_PAIRS = 1 << 15
# Array code works on float64 temporaries of this size.
CHUNK_VALUES = 1 << 15

# A match of `radius_search`, in the lists that find it, their sorting, and the result.
MATCH_BYTES = 80

# Up to this k, a query's shortlist is small beside the rest of its state.
_SMALL_K = 16


def capacity(k: int) -> int:
    """``k``, rounded up to the size that scratch is planned for."""
    return max(1 << (k - 1).bit_length(), _SMALL_K)


def query_bytes(features: int, k: int) -> int:
    """A query in float64, its stand-ins for the screens, and twice ``k`` entries being sorted."""
    return 56 * features + 128 * capacity(k) + 256


def shared_scratch(queries: int, rows: int, features: int, k: int) -> int:
    each = query_bytes(features, k)
    visiting_order = 3 * rows
    return visiting_order + min(queries * each, max(ALL_BLOCKS_BYTES, each))


def thread_scratch(queries: int, rows: int, features: int) -> int:
    pairs, values = queries * rows, rows * features
    tile = 24 * min(rows, TILE_ROWS) + min(pairs, TILE_PAIRS) // 4
    strip = 16 * min(values, max(STRIP_VALUES, features)) + 12 * min(pairs, STRIP_PAIRS)
    batch = 64 * min(pairs, BATCH_PAIRS)
    chunk = 40 * min(queries * values, max(CHUNK_VALUES, features))
    return tile + strip + batch + chunk
