"""Which screens a search tries with Numba, and the one that serves every p-norm."""

import functools
from collections.abc import Iterator

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.tile_on_numpy import fill_tile, relative_error
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.axes import may_have_head
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels, marked_pairs
from tensorwire_server.ops.search.cpu.screens import on_numpy
from tensorwire_server.ops.search.cpu.screens.codes_on_numba import RECIPES, CompactCorpus
from tensorwire_server.ops.search.cpu.screens.compact_on_numba import CompactScreen
from tensorwire_server.ops.search.cpu.screens.on_numpy import (
    NoScreen,
    ScreenMaker,
    reaches,
    worth_screening,
)
from tensorwire_server.ops.search.cpu.screens.product_on_numba import ProductScreen
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL

# Converting a row for a float screen costs about as much as scoring it for this many queries.
MIN_CONVERTING_QUERIES = 3
# The compact screen reads whole panels. With fewer eligible rows in each, reading those rows wins.
MIN_COMPACT_ROWS = 2
# A copy serves once it lacks only one row in this many. Those are scored with no screen.
MISSING_ONE_IN = 16
# A search adds this many values to a copy by itself, which takes a millisecond or two.
MAX_FILLED_VALUES = 1 << 17
# From this many queries on, making a copy is quicker than one search without it. With a rotation,
# it takes so many for each feature.
ENCODING_QUERIES, ROTATING_QUERIES = 57, 2


@overrides(on_numpy.screens)
def screens(ctx: Context, search: Search, density: float) -> list[ScreenMaker]:
    makers: list[ScreenMaker] = []
    metric, shape = search.metric, bounds.region(search.metric)
    if shape is not None and density >= MIN_COMPACT_ROWS and (some := compact(ctx, search)):
        makers.append(functools.partial(CompactScreen, search, shape, *some))
    if worth_screening(search) and search.count * metric.cost >= MIN_CONVERTING_QUERIES:
        if shape is not None:
            makers.append(functools.partial(ProductScreen, ctx, search, shape))
        if metric.of_differences:
            makers.append(functools.partial(DifferenceScreen, ctx, search))
    return makers or [functools.partial(NoScreen, search)]


@overrides(on_numpy.has_compact_copy)
def has_compact_copy(ctx: Context, search: Search) -> bool:
    return compact(ctx, search) is not None


def compact(ctx: Context, search: Search) -> tuple[CompactCorpus, int] | None:
    """A stored corpus's copy and its number of panels, if enough of it is ready."""
    corpus, rows, normalise = search.corpus, search.rows, search.metric.name == "cosine"
    if corpus.attachments is None or bounds.region(search.metric) is None:
        return None
    if not worth_screening(search):
        return None
    some = corpus.ready_attachment(ctx, RECIPES[normalise], MAX_FILLED_VALUES // search.features)
    if (some is None or some[1] * MISSING_ONE_IN < rows * (MISSING_ONE_IN - 1)) and (
        some := _made_now(ctx, search, normalise)
    ) is None:
        return None
    return some[0], (some[1] + (PANEL - 1) * (some[1] == rows)) // PANEL


def _made_now(ctx: Context, search: Search, normalise: bool) -> tuple[CompactCorpus, int] | None:
    """The whole copy, where making it is the quickest way through this very search."""
    corpus = search.corpus
    if search.count * search.filter.count < ENCODING_QUERIES * search.rows:
        return None
    if not rotating_pays(search) and may_have_head(corpus, bounds.Frame.sampled(corpus, normalise)):
        return None
    copy = corpus.attachment(ctx, RECIPES[normalise])
    return None if copy is None else (copy, search.rows)


def rotating_pays(search: Search) -> bool:
    return search.count * search.filter.count >= ROTATING_QUERIES * search.features * search.rows


class DifferenceScreen:
    """Tiles of `cdist`. Their error is relative to the distance, so no cluster is too tight.

    An entry is at most d (1 + e) + t for a true distance d: see `relative_error`. The exact
    routine's sum errs by less than e too, and its root by less than 2⁻⁴⁰. So the entry of a row
    within the reach is at most reach (1 + e)² (1 + 2⁻⁴⁰) + 2 t, and at most that number rounded.
    """

    def __init__(self, ctx: Context, search: Search, queries: Array) -> None:
        self.ctx, self.search = ctx, search
        rounded = queries.astype(search.dtype)
        self.queries = rounded if np.array_equal(rounded, queries, equal_nan=True) else queries
        dtype = self.queries.dtype
        self.gain = (1 + relative_error(search.metric, search.features, dtype)) ** 2 * (1 + 2**-40)
        self.offset = 2 * search.features * float(np.finfo(dtype).smallest_subnormal)

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        for rows in tile.strips(self.search.sizes, *self.queries.shape):
            self.ctx.check()
            yield from self.sift(rows, limits)

    def sift(self, rows: Array, limits: Array) -> Iterator[Pairs]:
        search, dtype = self.search, self.queries.dtype
        strip = search.corpus.read(rows).astype(dtype, copy=False)
        entries = np.empty((len(rows), len(self.queries)), dtype)
        fill_tile(self.ctx, search.metric, strip, self.queries, entries)
        ceilings = (reaches(limits, search) * self.gain + self.offset).astype(dtype)
        return marked_pairs(~(entries > ceilings), rows, search.sizes.listed_pairs)
