"""The screens on a GPU, and which of them a search uses."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from typing import Any, TypeAlias, cast

import numpy as np

from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.backends.cuda.kernel import FLOATS, WARP, Kernel, blocks
from tensorwire_server.core.attachments import A, Recipe
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.distance.bits_on_cuda import as_words, padding_bytes
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.rows_on_cuda import DIFFERENCE_STEPS, THREADS, Kind, tile_grid
from tensorwire_server.ops.rules import FLOAT32, FLOAT64
from tensorwire_server.ops.search import axes, bounds
from tensorwire_server.ops.search.cuda import heads, stand_ins
from tensorwire_server.ops.search.cuda.heads import Heads, KeepHeads, KeepSamples, QueryHeads
from tensorwire_server.ops.search.cuda.queries import CODED_TOGETHER, Queries
from tensorwire_server.ops.search.cuda.source import TILE_ROWS, TILE_WORDS, source
from tensorwire_server.ops.search.cuda.stand_ins import INT8, Frame, KeepCompactCopy, StandIns
from tensorwire_server.ops.search.cuda.strips import Stage, Strip
from tensorwire_server.ops.search.request import Search

# Up to this many queries, the screen on codes is bound by memory, and keeps more loads in flight.
FEW_QUERIES = 16
# The features that a thread holds of a point, and the steps that are cheap enough to gain by it.
POINT_FEATURES, POINT_STEPS = (4, 8), ("Square", "Absolute", "Largest")
# A thread to each query needs at least a warp of them.
POINT_QUERIES = WARP

# Three blocks of four warps leave a thread of the screen on codes the registers for its 64 sums.
CODE_THREADS, CODE_BLOCKS = 128, 3

_SOURCE = source("screens.cu", CODE_THREADS=CODE_THREADS, CODE_BLOCKS=CODE_BLOCKS)
DIRECTLY = Kernel(_SOURCE, "screen_directly", product(FLOATS, DIFFERENCE_STEPS.values()))
AS_POINTS = Kernel(_SOURCE, "screen_points", product(POINT_FEATURES, POINT_STEPS))
BY_BITS = Kernel(_SOURCE, "screen_bits")
BY_PRODUCTS = Kernel(_SOURCE, "screen_products")
BY_CODES = Kernel(_SOURCE, "screen_codes", (FEW_QUERIES, CODED_TOGETHER))
REFINE_MARKS = Kernel(_SOURCE, "refine_marks")
UNITE_MARKS = Kernel(_SOURCE, "unite_marks")

# A smaller corpus takes less time to read than its codes take to launch, and with fewer features
# a row's padded codes and terms are no shorter than the row.
COMPACT_VALUES, COMPACT_FEATURES = 1 << 22, 24
# Making stand-ins for one call takes about as long as scoring a few queries exactly, or as
# screening a hundred directly.
PRODUCT_QUERIES, CODING_QUERIES = 4, 128
# A block on codes takes several turns only while that leaves each multiprocessor this many blocks.
BLOCKS_PER_PROCESSOR, MOST_TURNS = 16, 16
# Up to this many values of wider queries are looked at on the host, to see if float32 holds them.
CHECKED_VALUES = 1 << 20
# A score costs about this many tests of the finest screen.
SCORE_COST = 16
# The steps of one launch: milliseconds on any card, so that a call can be cancelled.
STAGE_WORK = 1 << 37
# The tensor cores do at least this many steps in the time of a plain one.
CODES_SPEEDUP = 8
# The pairs that repay a trial of heads, and those that repay finding the axes for one call alone,
# which takes the host some tens of milliseconds.
HEAD_PAIRS, UNKEPT_HEAD_PAIRS = 1 << 30, 1 << 35
# A trial of heads has up to this many queries.
TRIAL_QUERIES = 256
# By the bytes moved, a pair that a head leaves costs about as much as this many pairs of whole
# codes on the tensor cores, and the pass over the marks as much as this many features more.
SURVIVOR_COST, REFINING_FEATURES = 40, 32

# Fills the marks of a stage.
Marker: TypeAlias = Callable[[Stage, Array], None]


class Screen:
    """The screen that drops nothing, and what every other has to tell."""

    # The form of the queries: see `Queries`.
    form: DType = FLOAT64
    frame: Frame | None = None
    # The bytes that it derives from each row of a strip.
    row_bytes = 0
    # What a pair costs that it does not test, in tests.
    cost = SCORE_COST

    def __init__(self, ctx: Context, search: Search) -> None:
        self.ctx, self.metric, self.features = ctx, search.metric, search.features
        self.stage_pairs = STAGE_WORK // (self.features * self.metric.cost + 32)

    def over(self, strip: Strip, queries: Queries) -> Marker | None:
        return None


class InScorer(Screen):
    """For a scorer that screens for itself, and so can take large stages without marks."""

    cost = 1


def cheapest(ctx: Context, search: Search, loaded: Array | None, held: ExitStack) -> Screen:
    """The screen to try first. ``loaded`` is the corpus, if it is on the device."""
    if codes_apply(search):
        recipe, many = (
            KeepCompactCopy(search.metric.name == "cosine"),
            search.count >= CODING_QUERIES,
        )
        kept = search.corpus.attachment(ctx, recipe)
        if kept is None and many and loaded is not None:
            kept = stand_ins.for_one_call(ctx, loaded, recipe, held)
        if kept is not None:
            return ByCodes(ctx, search, kept.frame, kept)
        if many:
            return ByCodes(ctx, search, Frame.sampled(ctx, search.corpus, loaded, recipe.normalise))
    return finest(ctx, search, loaded)


def codes_apply(search: Search) -> bool:
    return bounds.region(search.metric) is not None and _worth_coding(search.rows, search.features)


def _worth_coding(rows: int, features: int) -> bool:
    return COMPACT_FEATURES <= features <= bounds.MAX_FEATURES and rows * features >= COMPACT_VALUES


def finest(ctx: Context, search: Search, loaded: Array | None) -> Screen:
    """The screen that lets the fewest rows through."""
    if search.features and search.metric.of_bits:
        return ByBits(ctx, search)
    if search.features and search.metric.of_differences:
        return Directly(ctx, search)
    if 0 < search.features <= bounds.MAX_FEATURES and search.count >= PRODUCT_QUERIES:
        normalise = search.metric.name == "cosine"
        return ByProducts(ctx, search, Frame.sampled(ctx, search.corpus, loaded, normalise))
    return Screen(ctx, search)


def direct_error(metric: Metric, features: int, dtype: DType) -> float:
    """The most that a direct distance, if not in doubt, exceeds the exact routine's, relatively.

    With u the unit roundoff, both round at most ``features`` times on a sum's path, and a few times
    for the difference, the root and the ceiling. An approximate float32 power errs by under
    3.6u (|log₂ sum| + log₂ features), by steps.cuh, which is under 300u p; rounding p adds 60u.
    The root divides by p, which matters only for p < 1.
    """
    return (features + 256) * float(np.finfo(dtype).eps) / (min(metric.p, 1) or 1)


class Directly(Screen):
    def __init__(self, ctx: Context, search: Search) -> None:
        super().__init__(ctx, search)
        self.form = FLOAT32 if search.dtype == FLOAT32 and fit_float32(search) else FLOAT64
        self.row_bytes = self.features * self.form.itemsize * (search.corpus.dtype != self.form)

    def over(self, strip: Strip, queries: Queries) -> Marker:
        ctx, features, kind = self.ctx, self.features, Kind.of(self.metric)
        step, height, matrices = DIFFERENCE_STEPS[kind], queries.height, queries.matrices
        error = direct_error(self.metric, features, self.form)
        rows = strip.rows.astype(self.form, copy=False)
        pairs = (queries.screened, rows, features, kind, self.metric.p, error)
        test = (*pairs, height, queries.limits, queries.single)
        widths = [width for width in POINT_FEATURES if width >= features]
        as_points = self.form == FLOAT32 and step in POINT_STEPS and height >= POINT_QUERIES

        def mark(stage: Stage, marks: Array) -> None:
            if as_points and widths:
                grid = (stage.tiles, blocks(height, TILE_ROWS), matrices)
                AS_POINTS[widths[0], step](ctx, grid, TILE_ROWS, *test, *stage, marks)
            else:
                DIRECTLY[self.form, step](ctx, _grid(queries, stage), THREADS, *test, *stage, marks)

        return mark


def fit_float32(search: Search) -> bool:
    """Queries are never rounded. One that float32 would change is not screened in that type."""
    if np.can_cast(search.queries.dtype, FLOAT32):
        return True
    if search.queries.location is not Location.HOST or search.queries.size > CHECKED_VALUES:
        return False
    queries = search.queries.read()
    return np.array_equal(queries, queries.astype(FLOAT32), equal_nan=True)


def _grid(queries: Queries, stage: Stage) -> int:
    return queries.matrices * tile_grid(queries.height, stage.tiles * TILE_ROWS)


class ByBits(Screen):
    def __init__(self, ctx: Context, search: Search) -> None:
        super().__init__(ctx, search)
        width = self.features * search.corpus.dtype.itemsize
        self.row_bytes, self.stage_pairs = padding_bytes(width), STAGE_WORK // (width + 32)

    def over(self, strip: Strip, queries: Queries) -> Marker:
        ctx = self.ctx
        asking, rows = as_words(ctx, queries.screened), as_words(ctx, strip.rows)
        test = (asking, rows, rows.shape[-1], queries.height, queries.limits, queries.single)
        return lambda stage, marks: BY_BITS(
            ctx, _grid(queries, stage), THREADS, *test, *stage, marks
        )


class ByProducts(Screen):
    form: DType = FLOAT32

    def __init__(self, ctx: Context, search: Search, frame: Frame) -> None:
        super().__init__(ctx, search)
        self.frame: Frame = frame
        self.row_bytes = stand_ins.row_bytes(self.features, self.form)

    def over(self, strip: Strip, queries: Queries) -> Marker:
        coded = StandIns(self.ctx, self.frame, self.form, strip.rows.size // self.features)
        coded.write(self.ctx, strip.rows)
        test = self._test(coded, 0, queries, queries.screened, queries.probes)
        return lambda stage, marks: self._launch(queries, stage, (*test, *stage, marks))

    def _test(
        self, rows: StandIns, first: int, queries: Queries, codes: Array, probes: Array | None
    ) -> tuple[Any, ...]:
        """A screen's first arguments, for the rows from ``first`` on."""
        of_rows, terms = (each[first:] if first else each for each in (rows.codes, rows.terms))
        pairs = (codes, of_rows, rows.width, terms, probes)
        return (*pairs, bounds.region(self.metric), queries.height, queries.limits, queries.single)

    def _launch(self, queries: Queries, stage: Stage, arguments: tuple[object, ...]) -> None:
        BY_PRODUCTS(self.ctx, _grid(queries, stage), THREADS, *arguments)


class ByCodes(ByProducts):
    form = INT8
    # The heads of the whole corpus, if a trial has shown that they pay, and the rows that a query
    # must have seen by then. Before that its limit is too loose for them.
    _heads: Heads | None = None
    _heads_after = 0

    def __init__(
        self, ctx: Context, search: Search, frame: Frame, kept: StandIns | None = None
    ) -> None:
        super().__init__(ctx, search, frame)
        # The compact copy of the whole corpus. Without one, it codes each strip.
        self.kept, self._search = kept, search
        self.stage_pairs *= CODES_SPEEDUP

    def over_kept(self, first: int, queries: Queries) -> Marker:
        """For the rows from ``first`` on, which must start a tile."""
        assert self.kept is not None
        whole = self._test(self.kept, first, queries, queries.screened, queries.probes)
        by_heads: list[Any] = []

        def mark(stage: Stage, marks: Array) -> None:
            if (rows := self._heads) is None or stage.first_tile * TILE_ROWS < self._heads_after:
                self._launch(queries, stage, (*whole, *stage, marks))
                return
            if not by_heads:
                asking = QueryHeads(self.ctx, queries, Kind.of(self.metric), rows.axes)
                by_heads.extend(self._test(rows, first, queries, *asking.coded(rows.width)))
            self._launch(queries, stage, (*by_heads, *stage, marks))
            grid = blocks(stage.tiles * TILE_WORDS, THREADS), queries.count
            REFINE_MARKS(self.ctx, grid, THREADS, *whole, *stage, marks)

        return mark

    def try_heads(self, queries: Queries, seen: int, loaded: Array, held: ExitStack) -> None:
        """Takes the cheapest head, if any pays at the limits that ``seen`` rows have given."""
        ctx, search, normalise = self.ctx, self._search, self.frame.normalise
        pairs = search.count * search.rows
        if self.kept is None or pairs < HEAD_PAIRS:
            return

        def derived(recipe: Recipe[A]) -> A | None:
            kept = search.corpus.attachment(ctx, recipe)
            if kept is None and pairs >= UNKEPT_HEAD_PAIRS:
                return stand_ins.for_one_call(ctx, loaded, recipe, held)
            return kept

        if axes.is_large_enough(*loaded.shape) and (samples := derived(KeepSamples(normalise))):
            left = self._shares_left(queries, samples)
            costs = [
                each.width + REFINING_FEATURES + SURVIVOR_COST * share * self.kept.width
                for each, share in zip(samples, left, strict=True)
            ]
            if min(costs) <= axes.MAX_COST_SHARE * self.kept.width:
                best = samples[int(np.argmin(costs))]
                self._heads = derived(KeepHeads(normalise, best.width, best.axes))
                self._heads_after = seen if queries.k else 0

    def _shares_left(self, queries: Queries, samples: list[Heads]) -> list[float]:
        """Of the pairs of the first queries and a sample of rows, for each width of head."""
        ctx, some = self.ctx, queries.some(slice(0, min(queries.count, TRIAL_QUERIES)))
        asking = QueryHeads(ctx, some, Kind.of(self.metric), samples[0].axes)
        stage = Stage(heads.SAMPLE_ROWS, 0, heads.SAMPLE_ROWS // TILE_ROWS, 1)
        marks = ctx.xp.empty((len(samples), some.count * stage.tiles * TILE_WORDS), np.uint32)
        for rows, own in zip(samples, marks, strict=True):
            test = self._test(rows, 0, some, *asking.coded(rows.width))
            self._launch(some, stage, (*test, *stage, own))
        found = ctx.backend.to_host(marks).view(np.uint8)
        return [np.count_nonzero(np.unpackbits(each)) / (8 * len(each)) for each in found]

    def _launch(self, queries: Queries, stage: Stage, arguments: tuple[object, ...]) -> None:
        together = FEW_QUERIES if queries.count <= FEW_QUERIES else CODED_TOGETHER
        down, across = (
            blocks(queries.count, together),
            blocks(stage.tiles * TILE_ROWS, CODE_THREADS),
        )
        enough = BLOCKS_PER_PROCESSOR * cast(CudaBackend, self.ctx.backend).processors
        turns = min(max(down * across // enough, 1), MOST_TURNS)
        BY_CODES[together](self.ctx, down * blocks(across, turns), CODE_THREADS, *arguments, turns)


def marked_rows(ctx: Context, stage: Stage, marks: Array | None, queries: int) -> Array:
    """The rows that any query has marked, sorted and on the host."""
    if marks is None:
        places = np.arange(stage.tiles * TILE_ROWS)
    else:
        united = ctx.xp.empty(stage.tiles * TILE_WORDS, np.uint32)
        UNITE_MARKS(ctx, blocks(len(united), THREADS), THREADS, marks, queries, len(united), united)
        words = ctx.backend.to_host(united)
        (used,) = words.nonzero()
        (bits,) = np.unpackbits(words[used].view(np.uint8), bitorder="little").nonzero()
        places = used[bits // 32] * 32 + bits % 32
    rows = stage.row_at(places)
    return np.sort(rows[rows < stage.rows])
