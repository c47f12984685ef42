"""Points as small integers on one grid, whose distance bounds that of the rows from below.

Rows become points as in `bounds`, so a pair within its limit has |a - b| <= R. Two maps follow, and
neither lengthens any distance: the projection to a head, which is some orthonormal axes or just
the first features, and clipping each coordinate to a range. In steps of the grid, they take a to
a', which is rounded to the integers A. Its *residual* s >= |a' - A| is the measured rounding, plus
all that float32 can have moved the point by on the way: see `axes` for a product's share. Hence

    |A - B|  <=  S  =  R / step + s + r,

and a pair is dropped only if that fails. With h(A) = ceil(|A|² / 2), the integer

    u  =  h(A) + h(B) - <A, B>

lies from |A - B|² / 2 to 1 more than that, so the test is ``u <= S² / 2 + 1``. As u is never
negative, its remainder modulo 2¹⁶ is at most u. So sums may wrap around in 16 bits: that can let a
far pair through, and never drops a near one.

S² is computed in float32 with fewer than 16 roundings, which `MARGIN` on R, s and r covers. An
outlier is clipped, and costs nothing. A point that is wild or NaN has an infinite residual, and a
limit of NaN an infinite R, so all their pairs are scored.
"""

from typing import NamedTuple

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Part
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.axes import rotation_error
from tensorwire_server.ops.search.bounds import FLOAT32_RESIDUAL, FLOOR, SLACK, Frame
from tensorwire_server.ops.search.cpu.screens.on_numpy import reaches
from tensorwire_server.ops.search.request import Search

MARGIN = 1 + 16 * SLACK
# Up to here, a sum of squared differences of codes fits in 30 bits.
MAX_FEATURES = 1 << 13
# Lines of codes are padded to whole quads in a head, and to whole vectors of bytes otherwise.
QUAD, VECTOR = 4, 32


class Codes(NamedTuple):
    """Some points on a `Grid`."""

    # (N, width) uint8: the integers, each plus the largest that there may be.
    codes: Array
    # (N,) int32: h of the integers.
    halves: Array
    # (N,) float32, in steps.
    residuals: Array
    per_step: float

    @classmethod
    def unfilled(cls, rows: int, width: int, per_step: float) -> "Codes":
        terms = np.empty(rows, np.int32), np.zeros(rows, np.float32)
        return cls(np.empty((rows, width), np.uint8), *terms, per_step)


class Grid(NamedTuple):
    """The map from points to integers. Any is right, and a good one drops more pairs."""

    # (M, features) float32, or None for the first features as they are.
    axes: Array | None
    features: int
    # With the padding.
    width: int
    # The largest size of an integer.
    levels: int
    # A float32 number.
    per_step: float

    @property
    def error(self) -> float:
        """As a share of its length, how far rounding, projecting and scaling can move a point."""
        return 2 * FLOAT32_RESIDUAL + (0 if self.axes is None else rotation_error(self.axes))


class Balls:
    """Turns the limits of a search into R, the radii of balls around its queries' points.

    For `neg_dot`, |q - x|² = |q|² + |x|² - 2 <q, x>, and the longest row stands in for x. That is
    tight where all rows have one length. `SLACK` covers the error of the float64 sums.
    """

    def __init__(self, ctx: Context, search: Search, frame: Frame) -> None:
        self._search, self._shape = search, bounds.region(search.metric)
        self._squares, unit = None, np.float64(frame.unit)
        if self._shape == bounds.HALF_SPACE:
            of_rows = _squared_lengths(ctx, search.corpus)
            same = search.queries is search.corpus
            of_queries = of_rows if same else _squared_lengths(ctx, search.queries)
            self._squares = (of_queries + np.fmax.reduce(of_rows)) * (1 + SLACK)
        ball = bounds.BALL if self._shape == bounds.BALL else bounds.ROOT_BALL
        gain, self._offset, tame = bounds.scales(
            ball, frame.normalise, search.features, unit, 1, 0, 0
        )
        self._gain = gain if tame else np.nan

    def radii(self, queries: Array, limits: Array) -> Array:
        """As float32."""
        reach = reaches(limits, self._search)
        if self._squares is not None:
            # With what underflow can take from two squares and two products.
            reach = self._squares[queries] + 2 * reach + self._search.features * 2.0**-1070
        level = np.maximum(self._gain * reach + self._offset, 0)
        radii = (level if self._shape == bounds.BALL else np.sqrt(level)) * MARGIN + FLOOR
        bounded: Array = np.fmin(radii, np.inf).astype(np.float32)
        return bounded


def _squared_lengths(ctx: Context, part: Part) -> Array:
    tiles = ctx.tiles(part.shape[0], (1 << 16) // part.shape[1] + 1)
    return np.concatenate([bounds.squares(part.read(t).astype(np.float64)) for t in tiles])


class Coded(NamedTuple):
    """Each row's head, and perhaps all its features, to check the pairs that the head leaves."""

    head: Codes
    whole: Codes


class Side(NamedTuple):
    """The queries or the rows of a tile. A pair survives within the larger of its two radii."""

    coded: Coded
    numbers: Array
    # R for each, or none for rows that have no limits. They may fall while a tile is screened.
    radii: Array


NO_CODES, NO_RADII = Codes.unfilled(0, 0, 1.0), np.empty(0, np.float32)
