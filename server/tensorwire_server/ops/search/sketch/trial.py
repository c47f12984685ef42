"""Tries heads of many lengths on a sample of the pairs, and codes the rows for the quickest."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import Location, Part
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import axes, bounds
from tensorwire_server.ops.search.bounds import FLOOR, SLACK, WILD, Frame
from tensorwire_server.ops.search.cpu.fetch_on_numpy import fetched
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.cpu.searches import tree_pays
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sketch.codes import (
    MARGIN,
    MAX_FEATURES,
    NO_CODES,
    QUAD,
    VECTOR,
    Balls,
    Coded,
    Codes,
    Grid,
)
from tensorwire_server.ops.search.sketch.on_numpy import (
    BYTE_LEVELS,
    pair_distances,
    points_of,
    rounded,
    traits,
)
from tensorwire_server.ops.search.sorting import SORT_STEP

# A thread takes about so many queries at a time, whose heads stay in the second cache.
BLOCK = 1024
# A trial has so many queries and rows, and fewer rows where they have more than so many values.
TRIAL_QUERIES, TRIAL_ROWS, TRIAL_VALUES = 48, 2048, 1 << 20
# A trial is made if a scan would take so many nanoseconds, and so many more for each feature. Axes
# are fitted if it would take so many for each feature and pair of axes. Both then cost a fraction
# of that scan.
MIN_TIME, MIN_FEATURE_TIME, MIN_FITTING_TIME = 2e7, 1e5, 4
# Fewer features are a short head as they are. With more than the most, finding all the axes could
# not be cancelled for too long, so only the leading ones are found.
MIN_FITTED_FEATURES, MAX_ALL_AXES, LEADING_AXES = 32, 1024, 384
# With fewer queries, coding a row takes longer than its pairs do. A stored corpus has its compact
# copy ready, and so takes more.
MIN_QUERIES, MIN_STORED_QUERIES = 512, 4096
# Fetching a pair's two rows from a file, in nanoseconds.
FETCH_TIME = 3000
# A grid's range holds all the coordinates of this share of the points.
UNCLIPPED = 0.9
# A row with a large residual slows all those beside it, so there may be only one in so many.
WILD_ONE_IN = 512

# What `points_of` gives.
Points: TypeAlias = tuple[Array, Array]


class Sketch(NamedTuple):
    search: Search
    balls: Balls
    queries: Coded
    rows: Coded

    def distances(self, ctx: Context, pairs: Pairs) -> Array:
        """By the exact routine, for the numbers of some queries and rows."""
        search, distances = self.search, np.empty(len(pairs.rows))
        in_memory = search.corpus.in_memory and search.queries.in_memory
        # Rows from a file are copied, a strip at a time. Others only need a check now and then.
        size = search.sizes.strip_values * (16 if in_memory else 1) // (2 * search.features) + 1
        for step in ctx.tiles(len(distances), size):
            queries = fetched(ctx, search.queries, pairs.queries[step])
            rows = fetched(ctx, search.corpus, pairs.rows[step])
            distances[step] = pair_distances(ctx, search, *queries, *rows)
        return distances


def may_pay(ctx: Context, search: Search, queries: int) -> bool:
    """For so many of the queries. It looks at no value."""
    corpus, features, rows = search.corpus, search.features, search.filter.count
    stored = corpus.attachments is not None and search.queries is not corpus
    return (
        queries >= (MIN_STORED_QUERIES if stored else MIN_QUERIES)
        and rows >= MIN_QUERIES
        and 0 < features <= MAX_FEATURES
        and bounds.region(search.metric) is not None
        and ctx.backend.device_memory is None
        and corpus.location is not Location.CLUSTER
        and corpus.row_major
        and _scan_time(ctx, search, queries) >= MIN_TIME + MIN_FEATURE_TIME * features
        and not tree_pays(ctx, search)
    )


def _scan_time(ctx: Context, search: Search, queries: int) -> float:
    return queries * search.filter.count * traits(ctx, search.features).scan


def sketched(
    ctx: Context,
    search: Search,
    queries: Array,
    limits_of: Callable[[Array], Array],
    held: ExitStack,
) -> Sketch | None:
    """For a search that `may_pay`. None if a scan is quicker after all, or if memory is short.

    ``limits_of`` gives the typical limits of some queries, and ``held`` gets the codes' memory.
    """
    features, rows, same = search.features, search.filter.numbers(), search.queries is search.corpus
    count = search.rows + search.count * (not same)
    frame = Frame.sampled(search.corpus, search.metric.name == "cosine")
    wanted = features if features <= MAX_ALL_AXES else LEADING_AXES
    fitting = features >= MIN_FITTED_FEATURES and search.rows >= axes.MIN_ROWS_PER_FEATURE * wanted
    fitting &= _scan_time(ctx, search, len(queries)) >= MIN_FITTING_TIME * features * wanted**2
    sampled = min(TRIAL_ROWS, TRIAL_VALUES // features) + TRIAL_QUERIES
    # The trial's points, codes and distances; an eigendecomposition; and lengths for `neg_dot`.
    nbytes = (
        32 * sampled * (features + TRIAL_QUERIES) + 48 * features * wanted * fitting + 24 * count
    )
    with ctx.borrowed(nbytes) as granted:
        if not granted:
            return None
        picks = queries[bounds.places(len(queries), range(TRIAL_QUERIES))]
        balls = Balls(ctx, search, frame)
        radii = balls.radii(picks, limits_of(picks))
        others = rows[bounds.places(len(rows), range(TRIAL_QUERIES, sampled))]
        both = (
            _points(ctx, *each, frame)
            for each in ((search.queries, picks), (search.corpus, others))
        )
        points, squares = map(np.concatenate, zip(*both, strict=True))
        matrix = None
        if fitting and axes.is_concentrated(search.corpus, frame):
            fit = (
                axes.fitted if wanted == features else functools.partial(axes.leading, count=wanted)
            )
            matrix = fit(ctx, search.corpus, frame, sampled)
        choices = _Trial(ctx, search, points, squares, radii).choices(matrix, len(queries))
        del points, matrix
    for grids in choices:
        # With each thread's queries, as panels or as floats, and its survivors.
        blocks = ctx.threads * (8 * BLOCK * (grids[0].width + 16) + 64 * SORT_STEP)
        if held.enter_context(ctx.borrowed(count * sum(g.width + 16 for g in grids) + blocks)):
            coded = _coded(ctx, search, search.queries, queries, frame, grids)
            of_rows = coded if same else _coded(ctx, search, search.corpus, rows, frame, grids)
            tame = all(_is_tame(each.head) for each in (coded, of_rows))
            return Sketch(search, balls, coded, of_rows) if tame else None
    return None


def _points(ctx: Context, part: Part, rows: Array, frame: Frame) -> Points:
    return points_of(ctx, *fetched(ctx, part, rows), frame)


def _coded(
    ctx: Context, search: Search, part: Part, rows: Array, frame: Frame, grids: tuple[Grid, ...]
) -> Coded:
    outs = [Codes.unfilled(part.shape[0], grid.width, grid.per_step) for grid in grids]
    errors = [grid.error for grid in grids]

    def code(step: slice) -> None:
        points = _points(ctx, part, rows[step], frame)
        for grid, error, out in zip(grids, errors, outs, strict=True):
            _fill(ctx, grid, error, points, out, rows[step])

    ctx.parallel(len(rows), search.sizes.strip_values // (2 * search.features) + 1, code)
    return Coded(*[*outs, NO_CODES][:2])


def _fill(ctx: Context, grid: Grid, error: float, points: Points, out: Codes, at: Array) -> None:
    """``error`` is the grid's."""
    values, squares = points
    head = values if grid.axes is None else blas.matmul(values, grid.axes)
    out.codes[at], integers, misses = rounded(ctx, grid, head)
    out.halves[at] = (integers + 1) // 2
    moved = (error * np.sqrt(squares) + FLOOR) * grid.per_step
    residuals = (1.001 * np.sqrt(misses) + moved + SLACK) * MARGIN
    out.residuals[at] = np.where(squares < WILD**2, residuals, np.inf)


def _is_tame(head: Codes) -> bool:
    """Rounding alone leaves a residual of at most half a step in each feature."""
    wild = np.count_nonzero(head.residuals > math.sqrt(head.codes.shape[1]) + 1)
    return bool(wild * WILD_ONE_IN <= len(head.residuals))


class _Trial:
    """The points of some queries, which have ``radii``, and then those of some rows."""

    def __init__(
        self, ctx: Context, search: Search, points: Array, squares: Array, radii: Array
    ) -> None:
        self._ctx, self._search, self._traits = ctx, search, traits(ctx, search.features)
        self._points, self._squares, self._radii = points, squares, radii[:, None]

    def choices(self, matrix: Array | None, queries: int) -> list[tuple[Grid, ...]]:
        """The best head with whole codes and without, if they beat a scan; quickest first."""
        search, costs, points = self._search, self._traits, self._points
        score = costs.score + FETCH_TIME * (not search.corpus.in_memory)
        pairs = queries * search.filter.count / (1 + search.symmetric)
        coding = costs.coding * (queries + search.filter.count * (not search.symmetric)) / pairs
        within = _squared_distances(points) <= np.square(self._radii)
        # A scan for the nearest rows has no triangle. No screen saves the scores of true matches.
        ways = 1 + (search.k is not None)
        scan = ways * (costs.scan + float(within.mean()) * score)
        whole, by_whole = self._tried(points, search.features, BYTE_LEVELS, math.inf, VECTOR)
        rotated = points if matrix is None else blas.matmul(points, matrix)
        best: dict[int, tuple[float, tuple[Grid, ...]]] = {}
        for length in _lengths(search.features):
            self._ctx.check()
            screening = costs.pair + costs.feature * length + coding * (1 + length / 256)
            if screening >= min([scan, *(time for time, _ in best.values())]):
                break
            # All the features make the best head as they are, since their sizes are then even.
            if matrix is None or length > min(matrix.shape[1], search.features - 1):
                head, by_head = self._tried(points, length, costs.levels, costs.wrapping, QUAD)
            else:
                head, by_head = self._tried(rotated, length, costs.levels, costs.wrapping, QUAD)
                head = head._replace(axes=matrix[:, :length].copy())
            checking = by_head.mean() * costs.check + (by_head & by_whole).mean() * score + coding
            for time, grids in ((by_head.mean() * score, (head,)), (checking, (head, whole))):
                if screening + time < best.get(len(grids), (scan,))[0]:
                    best[len(grids)] = screening + time, grids
        return [grids for _, grids in sorted(best.values(), key=lambda each: each[0])]

    def _tried(
        self, points: Array, length: int, levels: int, wrapping: float, multiple: int
    ) -> tuple[Grid, Array]:
        """The finest grid at which few points are clipped or sums wrap, and the pairs it leaves."""
        few = points[: 6 * TRIAL_QUERIES, :length]
        peak = np.quantile(np.abs(few).max(axis=1), UNCLIPPED)
        middle, far = np.sqrt(np.quantile(_squared_distances(few).clip(0), [0.5, 0.98]))
        # Some four and a half deviations above the median.
        step = max(peak / levels, (middle + 2.2 * (far - middle)) / wrapping, FLOOR)
        grid = Grid(None, length, length + -length % multiple, levels, float(np.float32(1 / step)))
        coded = Codes.unfilled(len(points), grid.width, grid.per_step)
        _fill(self._ctx, grid, 0.0, (points, self._squares), coded, np.arange(len(points)))
        own, theirs = np.split(coded.residuals, [TRIAL_QUERIES])
        reach = self._radii * grid.per_step + own[:, None] + theirs
        return grid, _squared_distances(coded.codes - np.float32(levels)) <= reach * reach


def _squared_distances(points: Array) -> Array:
    """From the queries to the rows, roughly."""
    squares = np.einsum("ij,ij->i", points, points)
    products = blas.matmul(points[:TRIAL_QUERIES], points[TRIAL_QUERIES:].T)
    result: Array = squares[:TRIAL_QUERIES, None] + squares[TRIAL_QUERIES:] - 2 * products
    return result


def _lengths(features: int) -> Iterator[int]:
    """8, 16, 24, 32 and on in steps of about a quarter, up to all the features."""
    length = 8
    while length < features:
        yield length
        length += max(length // 32 * 8, 8)
    yield features
