"""Finds the nearest rows in one compiled loop, which screens, scores and selects.

With no Python between those steps, a small search costs what its kernel does, and each row meets
the very latest limit. It uses the compact copy, and scores the rows that have none as they are.
"""

import copy
import functools
import math
from typing import Any, TypeAlias

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.distance.metric import NAMES, Metric
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.axes import Axes
from tensorwire_server.ops.search.cpu import searches
from tensorwire_server.ops.search.cpu.exact_on_numba import COSINE, distance, prepared, rounded
from tensorwire_server.ops.search.cpu.panels import Panels, visiting_order
from tensorwire_server.ops.search.cpu.rows_on_numba import (
    ROWS_AHEAD,
    Rows,
    as_rows,
    padded,
    prefetch,
    read,
    safe_square,
)
from tensorwire_server.ops.search.cpu.scan import (
    MIN_TASK_PRODUCTS,
    PATIENCE,
    TILE_PRODUCTS,
    even_size,
    regret,
)
from tensorwire_server.ops.search.cpu.screens import codes_on_numba, on_numba
from tensorwire_server.ops.search.cpu.screens.codes_on_numba import (
    NO_ENCODING,
    NO_ROW_CODES,
    CompactCorpus,
    Encoding,
    QueryCodes,
    RowCodes,
    encode_queries,
)
from tensorwire_server.ops.search.cpu.screens.compact_on_numba import (
    no_entries,
    parts_of,
    run_panels,
    sift,
)
from tensorwire_server.ops.search.cpu.screens.on_numpy import SCORE_OVERHEAD
from tensorwire_server.ops.search.cpu.screens.product_on_numba import set_test, surviving
from tensorwire_server.ops.search.cpu.select_on_numba import HEAP_BELOW_K, push
from tensorwire_server.ops.search.found import EMPTY, Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL, query_bytes
from tensorwire_server.ops.search.sorting_on_numba import sort_lists

# With a large k, guessing the limit saves more than its Python costs from this many places on.
MAX_UNGUESSED_PLACES = 2048
# Up to this many steps of the exact routine, a float screen would not repay setting it up.
MAX_UNSCREENED_STEPS = 1 << 21
# It gains less where the rows are scattered, as it has to gather them first.
MAX_SCATTERED_STEPS = 1 << 24
# A step of the exact routine takes as long as this many products of bytes.
SCORE_PRODUCTS = 12
# With this many queries for each thread, they divide the queries and not the rows.
MIN_OWN_QUERIES = 64

_NO_ROWS, _NO_LIMITS = np.empty(0, np.int64), np.empty(0)

# The metric's place in `NAMES`, its p, whether distances are float32, the shape of its
# `bounds.region` or -1, and the steps of one exact score.
Settings: TypeAlias = tuple[int, float, bool, int, int]
# The queries and their squared lengths, as `prepared` gives them, and then the arguments of `push`
# that are arrays. Each query has a heap and a limit for each thread.
Block: TypeAlias = tuple[Array, Array, Array, Array, Array]


class _ScreenTooCoarseError(Exception):
    """So many rows are scored in vain that a scan with a finer screen will be quicker."""


@overrides(searches.in_one_pass)
def in_one_pass(ctx: Context, search: Search) -> Found | None:
    k, count, eligible = search.k, search.count, search.filter.count
    assert k is not None
    if not search.corpus.in_memory or search.candidates is not None or k >= HEAP_BELOW_K:
        return None
    settings = _settings(search.metric, search.dtype, search.features)
    if settings is None or (k >= searches.GUESS_FROM_K and count * k > MAX_UNGUESSED_PLACES):
        return None
    order, steps = visiting_order(search.filter), count * eligible * settings[-1]
    dense = eligible >= on_numba.MIN_COMPACT_ROWS * len(order.numbers)
    try:
        if dense and (some := on_numba.compact(ctx, search)):
            return _nearest(ctx, search, settings, order, *some)
        if steps < (MAX_UNSCREENED_STEPS if dense else MAX_SCATTERED_STEPS) or (
            count * search.metric.cost < on_numba.MIN_CONVERTING_QUERIES
        ):
            return _nearest(ctx, search, settings, order, None, 0)
        if dense and count * eligible >= on_numba.ENCODING_QUERIES * search.rows:
            return _with_own_copy(ctx, search, settings, order)
    except _ScreenTooCoarseError:
        pass
    return None


@functools.lru_cache(maxsize=256)
def _settings(metric: Metric, dtype: DType, features: int) -> Settings | None:
    if metric.of_bits:
        return None
    shape, steps = bounds.region(metric), features * metric.cost + SCORE_OVERHEAD
    name, single = NAMES.index(metric.name), bool(dtype == np.float32)
    return name, metric.p, single, -1 if shape is None else shape, steps


def _with_own_copy(ctx: Context, search: Search, settings: Settings, order: Panels) -> Found | None:
    """For enough queries, a copy that is made for this search alone pays."""
    corpus, normalise = search.corpus, settings[0] == COSINE
    if settings[3] < 0 or not 0 < search.features <= bounds.MAX_FEATURES:
        return None
    with ctx.borrowed(codes_on_numba.RECIPES[normalise].nbytes(corpus, search.rows)) as granted:
        if not granted:
            return None
        frame = bounds.Frame.sampled(corpus, normalise)
        axes = Axes.sampled(ctx, corpus, frame) if on_numba.rotating_pays(search) else None
        own = CompactCorpus.unfilled(corpus, search.rows, frame, axes)
        own.fill(ctx, corpus, slice(0, search.rows))
        return _nearest(ctx, search, settings, order, own, -(-search.rows // PANEL))


def _nearest(
    ctx: Context,
    search: Search,
    settings: Settings,
    order: Panels,
    compact: CompactCorpus | None,
    copied: int,
) -> Found:
    """``compact`` has the first ``copied`` panels."""
    k, count, features, sizes = search.k or 0, search.count, search.features, search.sizes
    codes, encoding = (compact.rows, compact.encoding) if compact else (NO_ROW_CODES, NO_ENCODING)
    # Whether an array may be written to is part of a kernel's signature.
    groups = _NO_ROWS if search.groups is None else np.require(search.groups, None, "W")
    corpus = *as_rows(search.corpus.read()), groups
    found = Found(np.empty((count, k), search.dtype), np.empty((count, k), np.int64))
    # Reading a value costs about as much as 8 products with it, and a row as 8 more values.
    panels = len(order.numbers)
    products = panels * PANEL * (encoding[-2] + 8) * (count + 8)
    if compact is None:
        products = search.filter.count * settings[-1] * (count + 2) * SCORE_PRODUCTS
    threads = max(min(ctx.threads, products // MIN_TASK_PRODUCTS), 1)

    def answer(ctx: Context, block: slice, tasks: int) -> None:
        limits = _NO_LIMITS if search.limits is None else search.limits_of(block)
        queries, asking = as_rows(search.queries.read(block)), block.stop - block.start
        state, coded = _start(queries, asking, limits, settings, encoding, k, tasks)
        left_out = search.left_out(block)
        given = (
            corpus,
            codes,
            copied,
            settings,
            state,
            coded,
            _NO_ROWS if left_out is None else left_out,
        )

        def scan(task: int) -> None:
            own = slice(panels * task // tasks, panels * (task + 1) // tasks)
            numbers, eligible, done, wasted = order.numbers[own], order.eligible[own], 0, 0.0
            while done < len(numbers):
                ctx.check()
                first = done
                done, needless = _scan(*given, task, numbers, eligible, first, TILE_PRODUCTS)
                if done < len(numbers) and asking >= on_numba.MIN_CONVERTING_QUERIES:
                    wasted += regret(needless, (done - first) * PANEL, asking, features)
                    if wasted > PATIENCE * asking:
                        raise _ScreenTooCoarseError

        if tasks == 1:
            scan(0)
        else:
            ctx.parallel(tasks, 1, lambda task: scan(task.start))
        heaps, width = state[2], tasks * k
        if width > 1:
            sort_lists(heaps, np.arange(0, heaps.size + 1, width))
        best = heaps.reshape(asking, width)[:, :k]
        found.distances[block], found.indices[block] = best.real, best.imag

    if count == 1:
        answer(ctx, slice(0, 1), threads)
        return found
    each = query_bytes(features, k)
    size = min(max(sizes.block_bytes // each, 1), sizes.block_queries)
    own = min(size, count // threads, sizes.all_blocks_bytes // threads // each)
    if threads > 1 and own >= MIN_OWN_QUERIES:
        alone = copy.copy(ctx)
        alone.threads = 1
        own = even_size(count, own, threads)
        ctx.parallel(count, own, lambda block: answer(alone, block, 1), reports=True)
    else:
        # A query's scratch has room for the heaps of so many threads.
        tasks = min(threads, each // (32 * k))
        for block in ctx.tiles(count, even_size(count, size, 1), reports=True):
            answer(ctx, block, tasks)
    return found


@jit
def _start(
    queries: Any,
    count: int,
    given: Array,
    settings: Settings,
    encoding: Encoding,
    k: int,
    tasks: int,
) -> tuple[Block, QueryCodes]:
    """For queries `as_rows`, which start from the ``given`` limits, if any."""
    features, (name, _, _, shape, _) = queries[2], settings
    block, squares = prepared(queries, count, name == COSINE)
    heaps = np.empty(count * tasks * k, np.complex128)
    vacant, limits = np.empty(count * tasks, np.int64), np.empty(count * tasks)
    for place in range(heaps.size):
        heaps[place] = EMPTY
    for heap in range(count * tasks):
        vacant[heap], limits[heap] = k, given[heap // tasks] if given.size else math.nan
    return (block, squares, heaps, vacant, limits), encode_queries(block, features, shape, encoding)


@inline_without_refcounts
def _least_limit(limits: Array, query: int, tasks: int) -> Any:
    """Any thread's limit holds for all."""
    limit = math.nan
    for heap in range(query * tasks, (query + 1) * tasks):
        other = limits[heap]
        limit = other if other < limit or limit != limit else limit
    return limit


@inline_without_refcounts
def _renew(tests: Array, query: int, limit: float, settings: Settings, table: Array) -> None:
    """Sets a query's test for a reach that is at least the next number above its limit."""
    _, _, single, shape, _ = settings
    limit = rounded(limit, single)
    margin = abs(limit) * 2.0**-23 + 2.0**-149 if single else abs(limit) * 2.0**-52 + 2.0**-1074
    set_test(tests, query, shape, limit + margin, table)


@inline_without_refcounts
def _is_left_out(groups: Array, left_out: Array, query: int, row: int) -> Any:
    return left_out.size > 0 and left_out[query] == (groups[row] if groups.size else row)


@inline_without_refcounts
def _widen(corpus: Any, row: int, cosine: bool, out: Array) -> float:
    """Gives the row's squared length, if ``cosine`` needs it."""
    raw, kind, features, row_bytes, _ = corpus
    read(Rows(raw, kind, features, row_bytes), row, out)
    return safe_square(out) if cosine else 0.0


@inline_without_refcounts
def _offer(
    state: Block, settings: Settings, task: int, query: int, row: int, y: Array, square: float
) -> bool:
    """Scores a widened row, and keeps it if it is within the limit. Tells whether it was."""
    (block, squares, heaps, vacant, limits), (name, p, single, _, _) = state, settings
    tasks = limits.size // squares.size
    exact = distance(block, query * y.size, y, squares[query] * square, name, p, single)
    if exact > _least_limit(limits, query, tasks):
        return False
    k = heaps.size // limits.size
    push(query * tasks + task, complex(exact, row), heaps, k, vacant, limits)
    return True


@jit
def _scan(
    corpus: Any,
    codes: RowCodes,
    copied: int,
    settings: Settings,
    state: Block,
    coded: QueryCodes,
    left_out: Array,
    task: int,
    panels: Array,
    eligible: Array,
    done: int,
    products: int,
) -> tuple[int, int]:
    """Goes on from panel number ``done`` for about so many ``products``. Gives where it got to, and
    how many more rows the screen let through than it had to.

    ``corpus`` is `as_rows`, with any groups. A query leaves out one group, or else one row.
    Runs start short and double, since each is screened with the limits from those before it.
    """
    raw, kind, features, row_bytes, groups = corpus
    matrix, y = Rows(raw, kind, features, row_bytes), np.empty(padded(features))
    count, limits, table = state[1].size, state[4], coded[3]
    cosine, tasks = settings[0] == COSINE, limits.size // count
    score = settings[4] * SCORE_PRODUCTS
    most = min(run_panels(count), products // (score * PANEL * count) + 1, panels.size)
    most = min(run_panels(count), 8 * most) if copied else most
    tests, entries = np.empty((count, 4), np.float32), no_entries(most * count if copied else 0)
    uncopied, needless, first = np.empty(most * PANEL, np.int64), 0, done
    while done < panels.size and products > 0:
        end = min(done + min(done + 1, most), panels.size)
        run, lanes = panels[done:end], eligible[done:end]
        listed = 0
        if copied:
            for query in range(count if tasks > 1 or done == first else 0):
                _renew(tests, query, _least_limit(limits, query, tasks), settings, table)
            listed = sift(codes, copied, run, lanes, coded, tests, entries)
            products -= run.size * PANEL * (4 * codes[0].shape[1] + 8) * (count + 8)
        for i in range(listed):
            line, _, bits = parts_of(entries[0][min(i + ROWS_AHEAD, listed - 1)])
            prefetch(matrix, run[line] * PANEL + trailing_zeros(bits))
            line, query, bits = parts_of(entries[0][i])
            sums = simd.load(entries[1], i * PANEL, PANEL)
            while bits := bits & np.int64(surviving(sums, codes[1], run[line], tests, query)):
                row = run[line] * PANEL + trailing_zeros(bits)
                bits &= bits - 1
                if _is_left_out(groups, left_out, query, row):
                    continue
                products, needless = products - score, needless + 1
                if _offer(state, settings, task, query, row, y, _widen(corpus, row, cosine, y)):
                    _renew(tests, query, _least_limit(limits, query, tasks), settings, table)
                    needless -= 4  # A few times as many rows lie just outside a limit.
        listed = 0
        for line in range(run.size):
            bits = np.int64(lanes[line]) if run[line] >= copied else 0
            while bits:
                uncopied[listed] = run[line] * PANEL + trailing_zeros(bits)
                listed, bits = listed + 1, bits & bits - 1
        for i in range(listed):
            prefetch(matrix, uncopied[min(i + ROWS_AHEAD, listed - 1)])
            square = _widen(corpus, uncopied[i], cosine, y)
            for query in range(count):
                if not _is_left_out(groups, left_out, query, uncopied[i]):
                    _offer(state, settings, task, query, uncopied[i], y, square)
        done, products = end, products - listed * (count + 2) * score
    return done, needless
