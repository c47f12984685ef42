"""How a search is cut into pieces, and the scratch that follows from that.

No answer depends on these sizes. Byte counts are those of the NumPy versions, whose temporaries
make them the larger.
"""

from dataclasses import astuple, dataclass

# Rows are screened in panels, one to a lane of the vectors and a bit of a uint16.
PANEL = 16
# With this many queries the arithmetic dwarfs reading the corpus, so a thread may have its own.
MIN_OWN_BLOCK = 256
# A match of `radius_search`, in the lists that find it, their sorting, and the result.
MATCH_BYTES = 80
# An entry that is being merged: in the answers that meet, in their sorting, and in the result.
MERGING_BYTES = 96
# Calls that share a pass all pay for the largest k in it, so up to here k is rounded up.
MAX_SHARING_K = 128
# Up to this k, a query's shortlist is small beside the rest of its state.
_SMALL_K = 16


def capacity(k: int) -> int:
    """The k that scratch is planned for."""
    return k if k > MAX_SHARING_K else max(1 << (k - 1).bit_length(), _SMALL_K)


def query_bytes(features: int, k: int, candidates: int = 0) -> int:
    """A query in float64, its stand-ins for the screens, and twice ``k`` entries being sorted."""
    return 56 * features + 128 * capacity(k) + 40 * candidates + 256


def compact_bytes(rows: int, features: int) -> int:
    """About the most for a compact copy: a byte for each feature, some terms a row, and axes."""
    return (rows + PANEL) * (features + -features % 64 + 32) + 5 * features * min(features, 1024)


@dataclass(frozen=True)
class Sizes:
    """The defaults are for speed. A call that is short of memory takes them `divided`."""

    # Queries travel in blocks. Each block reads the corpus once, so a larger one saves reading and
    # converting, until its queries no longer fit in the caches.
    block_queries: int = 1024
    block_bytes: int = 24 << 20
    # For all the blocks that are in progress at once.
    all_blocks_bytes: int = 80 << 20
    # A tile is the rows that a thread takes at a time, for one block. It is large enough to hide
    # Python's overhead, and ends within a few milliseconds so that limits stay fresh.
    tile_rows: int = 1 << 15
    tile_pairs: int = 1 << 20
    # Rows that must be converted or read are taken in strips, which stay in the caches.
    strip_values: int = 1 << 18
    strip_pairs: int = 1 << 18
    # Surviving pairs are listed this many at a time: at least a panel's, for the largest block.
    listed_pairs: int = 1 << 15
    # Array code works on float64 temporaries of this size.
    chunk_values: int = 1 << 15
    # A file that has to be read whole passes through memory in parts of this size.
    part_bytes: int = 16 << 20
    # Where answers have to be merged, queries go in rounds of about this many bytes, in their own
    # values or in their answers. That bounds the memory, and what a lost worker costs.
    round_bytes: int = 4 << 20

    def divided(self, divisor: int) -> "Sizes":
        """By the largest divisor, a block is as small as a panel."""
        return self if divisor == 1 else Sizes(*(size // divisor for size in astuple(self)))

    def shared_scratch(self, queries: int, rows: int, each: int) -> int:
        """For the blocks in progress, at ``each`` bytes a query, and the order of the panels."""
        return 3 * rows + min(queries * each, max(self.all_blocks_bytes, each))

    def thread_scratch(self, queries: int, rows: int, features: int) -> int:
        pairs, values = min(queries, self.block_queries) * rows, rows * features
        tile = 24 * min(rows, self.tile_rows) + min(pairs, self.tile_pairs) // 4
        strip = 16 * min(values, max(self.strip_values, features))
        products = 12 * min(pairs, self.strip_pairs)
        listed = 64 * min(pairs, self.listed_pairs)
        chunk = 40 * min(queries * values, max(self.chunk_values, features))
        unpacked = 4 * PANEL * features
        return tile + strip + products + listed + chunk + unpacked

    def round_queries(self, features: int, k: int, candidates: int = 0) -> int:
        return max(self.round_bytes // (4 * features + 16 * k + 8 * candidates + 256), 1)

    def part_rows(self, row_bytes: int) -> int:
        return max(self.part_bytes // max(row_bytes, 1), 1)


DEFAULT_SIZES = Sizes()
# A row of packed bits takes a few cycles, so a tile needs more of them to hide Python's overhead.
BIT_SIZES = Sizes(tile_rows=1 << 18)
