"""What the CUDA kernels of cdist, its gradient and the searches share."""

import functools
import math
from enum import IntEnum
from pathlib import Path

from tensorwire_server.backends.cuda.kernel import FLOATS, Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dtypes import TYPES
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.tile_on_numpy import PRODUCT_SCALE, SMALL_COSINE
from tensorwire_server.ops.distance.tiling import extents, rows_of, stacked
from tensorwire_server.ops.streaming import Tile

# Eight warps, each with 8 x 4 sums a lane. That is 12 loads from shared memory for 128 steps, and
# few enough registers for two blocks on a multiprocessor, one loading while the other sums.
THREADS, TILE_ROWS, TILE_COLUMNS = 256, 64, 128
# A team is the lanes that share a row. Eight read a whole line of the cache, and need only
# three shuffles to add up.
TEAM = 8
# At 4096 features, the sum of a block and the sum of the blocks are then equally short.
SUM_BLOCK = 64

# A kernel that strides over an array fills any card with this many blocks.
STRIDING_BLOCKS = 2048

_HEADERS = [str(Path(__file__).with_name(f"{name}.cuh")) for name in ("steps", "exact", "tile")]


def source(beside: str, *files: str, **constants: float) -> Source:
    """``files``, after the headers of this folder."""
    sizes = {"THREADS": THREADS, "TILE_ROWS": TILE_ROWS, "TILE_COLUMNS": TILE_COLUMNS}
    limits = {f"SMALL_COSINE_{size}": small for size, small in SMALL_COSINE.items()}
    limits |= {"SUM_BLOCK": SUM_BLOCK, "PRODUCT_SCALE": PRODUCT_SCALE}
    return Source(beside, *_HEADERS, *files, TEAM=TEAM, **sizes, **limits, **constants)


_SOURCE = source(__file__, "rows.cu")
UNIT_FACTORS = Kernel(_SOURCE, "unit_factors", FLOATS)
MAKE_POINTS = Kernel(_SOURCE, "make_points", FLOATS)
FIND_CENTRE = Kernel(_SOURCE, "find_centre", FLOATS)


class Kind(IntEnum):
    """``MetricKind`` of steps.cuh."""

    DIFFERING = 0
    CITYBLOCK = 1
    EUCLIDEAN = 2
    SQEUCLIDEAN = 3
    CHEBYSHEV = 4
    MINKOWSKI = 5
    COSINE = 6
    NEG_DOT = 7
    BIT_HAMMING = 8

    @classmethod
    @functools.lru_cache(maxsize=64)
    def of(cls, metric: Metric) -> "Kind":
        if metric.name != "minkowski":
            return cls[metric.name.upper()]
        special = {0: cls.DIFFERING, 1: cls.CITYBLOCK, 2: cls.EUCLIDEAN, math.inf: cls.CHEBYSHEV}
        return special.get(metric.p, cls.MINKOWSKI)


DIFFERENCE_STEPS = {
    Kind.DIFFERING: "Differing",
    Kind.CITYBLOCK: "Absolute",
    Kind.EUCLIDEAN: "Square",
    Kind.SQEUCLIDEAN: "Square",
    Kind.CHEBYSHEV: "Largest",
    Kind.MINKOWSKI: "Power",
}
STEPS = {**DIFFERENCE_STEPS, Kind.COSINE: "Product", Kind.NEG_DOT: "Product"}


def type_code(array: Array) -> int:
    """How ``load_four`` is told what an array holds."""
    return TYPES[array.dtype].code


def team_grid(rows: int) -> int:
    return blocks(rows * TEAM, THREADS)


def tile_grid(height: int, width: int) -> int:
    return blocks(height, TILE_ROWS) * blocks(width, TILE_COLUMNS)


def block_of(ctx: Context, array: Array, tile: Tile, side: int, dtype: DType) -> Array:
    """A tile's rows of x or y, as a row-major (matrices, rows, features). Copies if it must."""
    rows = rows_of(array, tile, side)
    rows = ctx.xp.broadcast_to(rows, extents(tile[:-2]) + rows.shape[-2:])
    return stacked(ctx.xp.ascontiguousarray(rows, dtype))


def unit_factors(ctx: Context, rows: Array) -> Array:
    """For each row of a float array, two factors that take it to length 1."""
    features = rows.shape[-1]
    count = rows.size // features
    factors: Array = ctx.xp.empty((count, 2), rows.dtype)
    arguments = (rows, type_code(rows), count, features, factors)
    UNIT_FACTORS[rows.dtype](ctx, team_grid(count), THREADS, *arguments)
    return factors
