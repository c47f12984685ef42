"""The screens in array code: a float32 matrix product, or none at all."""

import functools
from collections.abc import Callable, Iterator
from typing import Protocol, TypeAlias

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels, marked_pairs
from tensorwire_server.ops.search.request import Search

# What scoring a pair costs beyond its features, as a number of features.
SCORE_OVERHEAD = 80
# Under this many features in all, scoring every pair is quicker than setting a screen up.
MIN_SCREENED_STEPS = 400_000


class Screen(Protocol):
    """Rules out rows for one block of queries. Any thread may use it."""

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        """Each pair with an eligible row, unless its distance is proved to be past the limit."""


# Makes a screen for a float64 block of queries.
ScreenMaker: TypeAlias = Callable[[Array], Screen]


@kernel(numba=".on_numba")
def screens(ctx: Context, search: Search, density: float) -> list[ScreenMaker]:
    """The screens to try, cheapest first. A scan moves on when one lets too much through.

    ``density`` is the mean number of eligible rows in the panels that have any.
    """
    shape = bounds.region(search.metric)
    if shape is None or not worth_screening(search):
        return [functools.partial(NoScreen, search)]
    return [functools.partial(ProductScreen, ctx, search, shape)]


@kernel(numba=".on_numba")
def has_compact_copy(ctx: Context, search: Search) -> bool:
    """Whether a screen can read a copy of a stored part in place of its rows."""
    return False


def worth_screening(search: Search) -> bool:
    steps = search.count * (search.features * search.metric.cost + SCORE_OVERHEAD)
    enough = search.filter.count * steps >= MIN_SCREENED_STEPS
    return enough and 0 < search.features <= bounds.MAX_FEATURES


def reaches(limits: Array, search: Search) -> Array:
    """For each limit, a float64 distance that all which round to it or below are less than."""
    above: Array = np.nextafter(limits.astype(search.dtype), np.inf)
    return above.astype(np.float64)


class NoScreen:
    """Lets every pair through."""

    def __init__(self, search: Search, queries: Array) -> None:
        self._queries, self._most = np.arange(len(queries)), search.sizes.listed_pairs

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        rows, count = tile.rows(), len(self._queries)
        size = self._most // count
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            yield Pairs(np.tile(self._queries, len(some)), some.repeat(count))


class ProductScreen:
    """The test of `bounds` with float32 stand-ins, made a strip at a time, and BLAS."""

    def __init__(self, ctx: Context, search: Search, shape: int, queries: Array) -> None:
        self.ctx, self.search, self.shape = ctx, search, shape
        self.frame = bounds.Frame.sampled(search.corpus, search.metric.name == "cosine")
        asking = bounds.QueryPoints.of(queries, self.frame, shape)
        self.queries = asking.points.astype(np.float32)
        self.table = asking.table(self.queries, bounds.product_error(search.features))

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        for rows in tile.strips(self.search.sizes, *self.queries.shape):
            self.ctx.check()
            yield from self.sift(rows, limits)

    def sift(self, rows: Array, limits: Array) -> Iterator[Pairs]:
        points, terms = self._stand_ins(rows)
        test = bounds.coefficients(self.shape, reaches(limits, self.search), *self.table)
        per_residual, per_length, ceilings = np.array(test, np.float32)
        curved = np.full_like(ceilings, self.shape != bounds.HALF_SPACE)
        floors = blas.matmul(terms, np.array([curved, -per_residual, -per_length]))
        floors -= blas.matmul(points, self.queries.T)
        return marked_pairs(~(floors > ceilings), rows, self.search.sizes.listed_pairs)

    def _stand_ins(self, rows: Array) -> tuple[Array, Array]:
        corpus, features = self.search.corpus, self.search.features
        points = np.empty((len(rows), features), np.float32)
        size = max(self.search.sizes.chunk_values // features, 1)
        for start in range(0, len(rows), size):
            chunk = corpus.read(rows[start : start + size]).astype(np.float64, copy=False)
            points[start : start + size] = self.frame.points(chunk)
        squares = bounds.squares(points)
        terms = np.array(bounds.row_terms(squares, 0.0), np.float32).T
        wild = ~(squares < bounds.WILD**2)
        points[wild] = terms[wild] = 0
        terms[wild, 1] = np.where(np.isnan(squares[wild]), -np.inf, np.inf)
        return points, terms
