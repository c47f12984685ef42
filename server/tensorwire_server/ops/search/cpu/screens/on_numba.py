"""Which screens a search tries with Numba, and the one that serves every p-norm."""

import functools
import sys
from collections.abc import Iterator

import numpy as np

from tensorwire_server.core.attachments import Attachment
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.tile_on_numpy import fill_tile, relative_error
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels, marked_pairs
from tensorwire_server.ops.search.cpu.screens import on_numpy
from tensorwire_server.ops.search.cpu.screens.coarse_on_numba import CoarseScreen
from tensorwire_server.ops.search.cpu.screens.codes_on_numba import Compact, CompactCorpus
from tensorwire_server.ops.search.cpu.screens.compact_on_numba import CompactScreen
from tensorwire_server.ops.search.cpu.screens.on_numpy import (
    SCORE_OVERHEAD,
    NoScreen,
    ScreenMaker,
    reaches,
    very_few_eligible,
    worth_screening,
)
from tensorwire_server.ops.search.cpu.screens.product_on_numba import ProductScreen
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL

# Converting a row for a float screen costs about as much as scoring it for this many queries.
MIN_CONVERTING_QUERIES = 3
# The compact screen reads whole panels. With fewer of their rows eligible, gathering those wins.
MIN_COMPACT_DENSITY = 0.1
# With one eligible row in this many, reading them in place costs what their panels of codes would.
SPARSE_ONE_IN = 14
# The steps that setting up the float screen for scattered rows is worth.
SPARSE_SETUP_STEPS = 16_000_000
# With more queries, unpacking the planes once for them all saves more than reading less would.
MAX_COARSE_QUERIES = 2
# A search adds a share of (its queries + 7) / 64 to an unfinished copy. That takes about half as
# long as a search without the copy, and from 57 queries on the whole of it pays at once.
FILLING_QUERIES, READING_QUERIES = 64, 7
# Any search may add this many values, which takes about two milliseconds.
MIN_FILLED_VALUES = 1 << 21


@overrides(on_numpy.screens)
def screens(ctx: Context, search: Search, density: float) -> list[ScreenMaker]:
    makers: list[ScreenMaker] = []
    metric, shape = search.metric, bounds.region(search.metric)
    if worth_screening(search) and search.count * metric.cost >= MIN_CONVERTING_QUERIES:
        if shape is not None:
            makers.append(functools.partial(ProductScreen, ctx, search, shape))
        if metric.of_differences:
            makers.append(functools.partial(DifferenceScreen, ctx, search))
    without = makers or [functools.partial(NoScreen, search)]
    if shape is None or density < MIN_COMPACT_DENSITY or not (some := _compact(ctx, search)):
        return without
    copy, ready = some
    screen = CoarseScreen if search.count <= MAX_COARSE_QUERIES else CompactScreen
    first: ScreenMaker = functools.partial(screen, search, shape, copy)
    if ready < search.rows:
        first = functools.partial(PartlyCopied, ready // PANEL, first, without[0])
    return [first, *makers]


@overrides(on_numpy.few_eligible)
def few_eligible(ctx: Context, search: Search) -> bool:
    """Scored several at a time, a feature takes only a quarter more than in the float screen."""
    eligible = search.filter.count
    if bounds.region(search.metric) is not None and search.corpus.in_memory:
        steps = eligible * search.count * (search.features // 4 + SCORE_OVERHEAD)
        if steps < SPARSE_SETUP_STEPS and SPARSE_ONE_IN * eligible < search.rows:
            return True
    return very_few_eligible(search)


@overrides(on_numpy.compact_copy)
def compact_copy(ctx: Context, search: Search) -> Attachment | None:
    some = _compact(ctx, search)
    return None if some is None else some[0]


def _compact(ctx: Context, search: Search) -> tuple[CompactCorpus, int] | None:
    """The copy, and how many rows it has so far."""
    if bounds.region(search.metric) is None or not worth_screening(search):
        return None
    share = search.filter.count * (search.count + READING_QUERIES) // FILLING_QUERIES
    most = max(share, MIN_FILLED_VALUES // search.features)
    if not search.corpus.in_memory:  # Rows that the copy lacks would have to be read anyway.
        most = sys.maxsize
    return search.corpus.some_attachment(ctx, Compact(search.metric.name == "cosine"), most)


class PartlyCopied:
    """One screen for the first ``panels``, which an unfinished copy has, and one for the rest."""

    def __init__(self, panels: int, copied: ScreenMaker, rest: ScreenMaker, queries: Array) -> None:
        self.panels, self.screens = panels, (copied(queries), rest(queries))

    def survivors(self, tile: Panels, limits: Array) -> Iterator[Pairs]:
        copied = tile.numbers < self.panels
        for screen, own in zip(self.screens, (copied, ~copied), strict=True):
            if own.any():
                yield from screen.survivors(Panels(tile.numbers[own], tile.eligible[own]), limits)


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
