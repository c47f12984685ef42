"""The constants that this folder's kernels share with their launch code."""

from tensorwire_server.backends.cuda.kernel import Source
from tensorwire_server.ops.distance import rows_on_cuda as shared
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.found import NO_ROW

# The rows of a tile, and the 32-bit words of one query's marks for it.
TILE_ROWS = shared.TILE_COLUMNS
TILE_WORDS = TILE_ROWS // 32
# The bytes of one row's codes that a warp loads at a time.
CODE_DEPTH = 64
# The length of ``Counter`` in stage.cuh, and the places of those that the host reads.
COUNTERS, WASTED, OVERFLOWS = 4, 2, 3

_BOUNDS = ("SLACK", "FLOOR", "WILD", "FLOAT32_RESIDUAL", "ROOT_BALL", "HALF_SPACE")


def source(file: str, **constants: float) -> Source:
    """``file``, after the headers of the distances and of this folder."""
    constants |= {name: getattr(bounds, name) for name in _BOUNDS}
    constants |= {"CODE_DEPTH": CODE_DEPTH, "COUNTERS": COUNTERS}
    return shared.source(
        __file__, "stage.cuh", file, NO_ROW_BIT=NO_ROW.bit_length() - 1, **constants
    )
