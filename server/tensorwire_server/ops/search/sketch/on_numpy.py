"""The steps of a sketch in array code. BLAS multiplies the integers as float32."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.bounds import WILD, Frame
from tensorwire_server.ops.search.cpu.exact_on_numpy import distances_of
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL, Sizes
from tensorwire_server.ops.search.sketch.codes import Codes, Grid, Side
from tensorwire_server.ops.search.sorting import SORT_STEP

BYTE_LEVELS = 127


class Traits(NamedTuple):
    """What a back end's screen takes. Times are in nanoseconds, for one pair unless they say so."""

    # The largest integer of a head, and the distance in steps from which its sums wrap around.
    levels: int
    wrapping: float
    # To screen by the head: once, and for each of its features.
    pair: float
    feature: float
    # To check by the whole codes, and to score.
    check: float
    score: float
    # To screen as a radius search or `knn` does.
    scan: float
    # To make one row's point, or its whole codes.
    coding: float
    # The bytes of a place in a shortlist.
    place_bytes: int


@kernel(numba=".on_numba")
def traits(ctx: Context, features: int) -> Traits:
    score, scan = 60 + 5 * features, 1.5 + 0.03 * features
    return Traits(BYTE_LEVELS, math.inf, 0.6, 0.03, math.inf, score, scan, 6 * features, 128)


@kernel(numba=".on_numba")
def points_of(ctx: Context, matrix: Array, rows: Array, frame: Frame) -> tuple[Array, Array]:
    """The float32 points of ``rows``, with zeros for wild ones, and their squared lengths."""
    points = frame.points(matrix[rows].astype(np.float64, copy=False)).astype(np.float32)
    squares = bounds.squares(points)
    points[~(squares < WILD**2)] = 0
    return points, squares


@kernel(numba=".on_numba")
def rounded(ctx: Context, grid: Grid, head: Array) -> tuple[Array, Array, Array]:
    """The codes of the first features of ``head``, and the squared lengths of their integers and of
    their rounding. The last is a float32 sum, and so off by less than a thousandth."""
    values = head[:, : grid.features] * np.float32(grid.per_step)
    levels = np.rint(values.clip(-grid.levels, grid.levels, out=values))
    values -= levels
    codes = np.full((len(head), grid.width), grid.levels, np.uint8)
    np.add(levels, grid.levels, out=codes[:, : grid.features], casting="unsafe")
    return codes, bounds.squares(levels).astype(np.int32), np.einsum("ij,ij->i", values, values)


@kernel(numba=".on_numba")
def pair_distances(
    ctx: Context, search: Search, x: Array, of_x: Array, y: Array, of_y: Array
) -> Array:
    """By the exact routine, from each of the rows ``x[of_x]`` to the same of ``y[of_y]``."""
    distances = np.empty(len(of_x))
    for chunk in ctx.tiles(len(of_x), search.sizes.chunk_values // search.features + 1):
        a, b = (rows.astype(np.float64, copy=False) for rows in (x[of_x[chunk]], y[of_y[chunk]]))
        distances[chunk] = distances_of(a, b, search.metric).astype(search.dtype)
    return distances


@kernel(numba=".on_numba")
def survivors(ctx: Context, sizes: Sizes, queries: Side, rows: Side, lead: int) -> Iterator[Pairs]:
    """The places of the pairs that pass the test of `codes`, up to `SORT_STEP` at a time.

    A row meets a query only if its place is less than the query's plus ``lead``.
    """
    head, count = rows.coded.head, len(queries.numbers)
    asking = _factors(queries.coded.head, queries.numbers, True)
    own = queries.coded.head.residuals[queries.numbers]
    most = max(min(sizes.strip_pairs // count, sizes.strip_values // asking.shape[1]), 1)
    # The first strips are short, since radii that fall do so mostly then.
    start, size = 0, min(2 * PANEL, most)
    while start < len(rows.numbers):
        ctx.check()
        numbers, radii = rows.numbers[start : start + size], rows.radii[start : start + size]
        sums, theirs = (
            blas.matmul(_factors(head, numbers, False), asking.T),
            head.residuals[numbers],
        )
        marks = sums <= _bars(queries.radii * head.per_step + own + theirs.max())
        if len(radii):
            marks |= sums <= _bars(radii * head.per_step + theirs + own.max())[:, None]
        marked = np.flatnonzero(marks)
        for step in ctx.tiles(len(marked), SORT_STEP):
            line, query = np.divmod(marked[step], count)
            yield Pairs(query, line + start).at(line + start < query + lead)
        start, size = start + size, min(2 * size, most)


def _bars(distances: Array) -> Array:
    bars: Array = distances * distances / 2 + 1
    return bars


def _factors(head: Codes, numbers: Array, of_queries: bool) -> Array:
    """Rows whose product with the other side's is at most u, however it is rounded.

    The sizes of its terms add up to at most twice the two halves, which give up that error.
    """
    factors = np.ones((len(numbers), head.codes.shape[1] + 2), np.float32)
    np.subtract(head.codes[numbers], BYTE_LEVELS, out=factors[:, 2:], dtype=np.float32)
    if of_queries:
        factors[:, 2:] *= -1
    shrinking = 1 - 2 * bounds.product_error(factors.shape[1] + 2)
    factors[:, int(of_queries)] = head.halves[numbers] * shrinking
    return factors
