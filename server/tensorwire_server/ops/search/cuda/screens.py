"""The screens on a GPU, and which of them a search may use, cheapest first."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.backends.cuda.kernel import FLOATS, PACK_BYTES, Kernel, blocks
from tensorwire_server.core.attachments import Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array, DType, Spec
from tensorwire_server.ops.distance import rows_on_cuda as shared
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.distance.rows_on_cuda import DIFFERENCE_STEPS, THREADS, Kind
from tensorwire_server.ops.rules import FLOAT32, FLOAT64
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.request import Search

INT8 = np.dtype(np.int8)

_BOUNDS = ("SLACK", "FLOOR", "WILD", "FLOAT32_RESIDUAL", "ROOT_BALL", "HALF_SPACE")
_SOURCE = shared.source(__file__, "screens.cu", **{name: getattr(bounds, name) for name in _BOUNDS})
DIRECTLY = Kernel(_SOURCE, "screen_directly", product(FLOATS, DIFFERENCE_STEPS.values()))
MAKE_STAND_INS = Kernel(_SOURCE, "make_stand_ins", (INT8, FLOAT32))
BY_CODES = Kernel(_SOURCE, "screen_codes")
BY_PRODUCTS = Kernel(_SOURCE, "screen_products")

# A screen that converts rows takes this many bytes of them at a time, and this many products.
STRIP_BYTES, STRIP_PAIRS = 32 << 20, 1 << 24
# A smaller corpus takes less time to read than its codes take to launch, and with fewer features
# a row's terms outweigh what its codes save.
COMPACT_VALUES, COMPACT_FEATURES = 1 << 22, 16
# With fewer queries or features, centring the rows costs more than cuBLAS saves over differences.
PRODUCT_QUERIES, PRODUCT_FEATURES = 64, 64


class Lists(NamedTuple):
    """The last arguments of each screen's kernel: what to drop, and where to list the rest."""

    limits: Array
    single: bool
    first_place: int
    keep: Array | None
    places: Array
    counts: Array
    capacity: int


# Lists the candidates among a tile of the corpus. It is given the tile, and its rows on the device.
Screen: TypeAlias = Callable[[slice, Array, Lists], None]
# Makes a screen for some queries, a float64 host array.
ScreenMaker: TypeAlias = Callable[[Array], Screen]


def screens(ctx: Context, search: Search) -> list[ScreenMaker]:
    """Each screen costs more than the one before it, and prunes data that the other cannot."""
    metric, features = search.metric, search.features
    if not (features and (metric.of_differences or features <= bounds.MAX_FEATURES)):
        return [partial(_unscreened, ctx)]
    makers: list[ScreenMaker] = []
    if bounds.region(metric) is not None and features <= bounds.MAX_FEATURES:
        compact = None
        if search.corpus.size >= COMPACT_VALUES and features >= COMPACT_FEATURES:
            compact = search.corpus.attachment(ctx, _KeepCodes(metric.name == "cosine"))
        if compact is not None:
            makers.append(partial(_by_codes, ctx, metric, compact))
        many = search.count >= PRODUCT_QUERIES and features >= PRODUCT_FEATURES
        if many or not metric.of_differences:
            makers.append(partial(_by_products, ctx, search))
    if metric.of_differences:
        makers.append(partial(_directly, ctx, search))
    return makers


def direct_error(metric: Metric, features: int, dtype: DType) -> float:
    """The most that a direct distance, if not in doubt, exceeds the exact routine's, relatively.

    With u the unit roundoff, both round at most ``features`` times on a sum's path, and a few times
    for the difference, the root and the ceiling. An approximate float32 power errs by under
    3.6u (|log₂ sum| + log₂ features), by steps.cuh, which is under 300u p; rounding p adds 60u.
    The root divides by p, which matters only for p < 1.
    """
    return (features + 256) * float(np.finfo(dtype).eps) / (min(metric.p, 1) or 1)


def _directly(ctx: Context, search: Search, queries: Array) -> Screen:
    metric, features, kind = search.metric, search.features, Kind.of(search.metric)
    # Queries are never rounded, nor flushed to 0, so those that float32 would change take float64.
    rounded = queries.astype(search.dtype)
    rounded[np.abs(rounded) < np.finfo(FLOAT32).tiny] = 0
    dtype = search.dtype if np.array_equal(queries, rounded, equal_nan=True) else FLOAT64
    on_device = ctx.backend.to_device(queries.astype(dtype))
    test = (features, kind, metric.p, direct_error(metric, features, dtype))

    def screen(tile: slice, rows: Array, lists: Lists) -> None:
        size = len(rows) if rows.dtype == dtype else STRIP_BYTES // (features * dtype.itemsize)
        for strip in ctx.tiles(len(rows), max(size, 1)):
            pairs = (len(queries), strip.stop - strip.start)
            DIRECTLY[dtype, DIFFERENCE_STEPS[kind]](
                ctx,
                shared.tile_grid(*pairs),
                THREADS,
                *(on_device, rows[strip].astype(dtype, copy=False), *test, *pairs),
                *lists._replace(first_place=strip.start),
            )

    return screen


def _unscreened(ctx: Context, queries: Array) -> Screen:
    """Lists every pair: a direct screen that reads nothing, and whose error is total."""

    def screen(tile: slice, rows: Array, lists: Lists) -> None:
        pairs = (len(queries), len(rows))
        launch = DIRECTLY[FLOAT32, DIFFERENCE_STEPS[Kind.CITYBLOCK]]
        test = (0, Kind.CITYBLOCK, 1, 1)
        launch(ctx, shared.tile_grid(*pairs), THREADS, None, None, *test, *pairs, *lists)

    return screen


def _width(features: int, dtype: DType) -> int:
    """A row of codes is padded to whole 16-byte packs."""
    per_pack = PACK_BYTES // dtype.itemsize
    return blocks(features, per_pack) * per_pack


class _StandIns:
    """Makes the codes and terms of rows, in one frame."""

    def __init__(self, ctx: Context, corpus: Source, normalise: bool, dtype: DType) -> None:
        self.frame = bounds.Frame.sampled(corpus, normalise)
        self.dtype, self.width = dtype, _width(corpus.shape[1], dtype)
        self._centre = ctx.backend.to_device(self.frame.centre)

    def of_rows(self, ctx: Context, rows: Array) -> tuple[Array, Array]:
        codes = ctx.xp.empty((len(rows), self.width), self.dtype)
        terms = ctx.xp.empty((len(rows), 4), FLOAT32)
        MAKE_STAND_INS[self.dtype](
            ctx,
            shared.team_grid(len(rows)),
            THREADS,
            *(rows, shared.type_code(rows), *rows.shape),
            *(self.frame.normalise, self._centre, self.frame.unit, self.width, codes, terms),
        )
        return codes, terms

    def of_queries(self, ctx: Context, queries: Array, metric: Metric) -> tuple[Array, Array]:
        """Their codes, and the table that ``draw_lines`` reads."""
        asking = bounds.QueryPoints.of(queries, self.frame, metric)
        count, features = queries.shape
        codes = np.zeros((count, self.width), self.dtype)
        if self.dtype == INT8:
            steps = np.maximum(np.abs(asking.points).max(1) / 127, bounds.FLOOR).astype(FLOAT32)
            codes[:, :features] = np.rint(asking.points / steps[:, None])
            # The integer product is exact. Converting and scaling it rounds three times.
            error = bounds.product_error(3)
        else:
            steps, error = np.ones(count), bounds.product_error(features)
            codes[:, :features] = asking.points
        stand_ins = codes[:, :features] * steps.astype(FLOAT64)[:, None]
        table = np.vstack([asking.table(stand_ins, error), steps])
        return ctx.backend.to_device(codes), ctx.backend.to_device(table)


def _by_products(ctx: Context, search: Search, queries: Array) -> Screen:
    metric, height = search.metric, len(queries)
    stand_ins = _StandIns(ctx, search.corpus, metric.name == "cosine", FLOAT32)
    points, table = stand_ins.of_queries(ctx, queries, metric)
    size = max(min(STRIP_BYTES // (4 * stand_ins.width + 16), STRIP_PAIRS // height), 1)

    def screen_strip(rows: Array, lists: Lists) -> None:
        codes, terms = stand_ins.of_rows(ctx, rows)
        products = ctx.xp.empty((height, len(rows)), FLOAT32)
        cast(CudaBackend, ctx.backend).inner_products(points, codes, products, add=False)
        arguments = (products, terms, table, bounds.region(metric), *products.shape, *lists)
        BY_PRODUCTS(ctx, shared.tile_grid(*products.shape), THREADS, *arguments)

    def screen(tile: slice, rows: Array, lists: Lists) -> None:
        for strip in ctx.tiles(len(rows), size):
            screen_strip(rows[strip], lists._replace(first_place=strip.start))

    return screen


@dataclass
class _Codes:
    """A stored corpus in int8."""

    stand_ins: _StandIns
    codes: Array
    terms: Array

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        numbers: Any = range(part.shape[0])[rows] if isinstance(rows, slice) else rows
        for strip in ctx.tiles(len(numbers), max(STRIP_BYTES // (part.nbytes // part.shape[0]), 1)):
            some = numbers[strip]
            at = slice(some.start, some.stop) if isinstance(some, range) else some
            coded = self.stand_ins.of_rows(ctx, ctx.backend.to_device(part.read(at)))
            self.codes[at], self.terms[at] = coded


@dataclass(frozen=True)
class _KeepCodes:
    normalise: bool

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return capacity * (_width(spec.shape[1], INT8) + 16) + 8 * spec.shape[1]

    def allocate(self, ctx: Context, part: Source, capacity: int) -> _Codes:
        stand_ins = _StandIns(ctx, part, self.normalise, INT8)
        codes = ctx.xp.empty((capacity, stand_ins.width), INT8)
        return _Codes(stand_ins, codes, ctx.xp.empty((capacity, 4), FLOAT32))


def _by_codes(ctx: Context, metric: Metric, corpus: _Codes, queries: Array) -> Screen:
    codes, table = corpus.stand_ins.of_queries(ctx, queries, metric)
    own, words = codes.view(np.int32), corpus.codes.view(np.int32)

    def screen(tile: slice, rows: Array, lists: Lists) -> None:
        pairs = (len(queries), len(rows))
        test = (words.shape[1], corpus.terms[tile], table, bounds.region(metric))
        BY_CODES(ctx, shared.tile_grid(*pairs), THREADS, own, words[tile], *test, *pairs, *lists)

    return screen
