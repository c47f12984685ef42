"""The searches on a GPU. Some queries go over the corpus stage by stage: a screen marks candidates,
the exact routine scores them, and the best so far tighten the limits for the next stage.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tensorwire_server.backends.cuda.kernel import WARP, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.rules import INT64
from tensorwire_server.ops.search import kernels
from tensorwire_server.ops.search.cuda import points, screens, select, strips
from tensorwire_server.ops.search.cuda.queries import CODED_TOGETHER, Queries, query_bytes
from tensorwire_server.ops.search.cuda.screens import SCORE_COST, ByCodes, Marker, Screen
from tensorwire_server.ops.search.cuda.source import TILE_ROWS, TILE_WORDS, WASTED
from tensorwire_server.ops.search.cuda.strips import Stage, Strip
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MATCH_BYTES, Sizes

# A stage has this many times the pairs of a CPU's tile, and so by default 64 MiB of marks.
STAGE_TILES = 512
# A block of queries reads the corpus once. A small corpus takes up to this many, to save launches.
LARGEST_BLOCK = 1 << 15
# Nothing can be pruned from the first stage, so it is only as large as keeps the card busy.
FIRST_PAIRS = 1 << 12
# A stage of g times the rows before it lets about g k through for each query. A small g saves
# scores and costs launches, so it is larger while the scores would leave the card idle anyway.
LEAST_GROWTH, MOST_GROWTH = 7, 255
# With this many pairs, it is worth one wait to learn whether the codes are too coarse for the data.
# That shows once a query has seen this many rows for each that it keeps.
JUDGED_PAIRS, JUDGED_AFTER = 1 << 28, 4096


def _listed(k: int, rows: int) -> int:
    """The matches that a query is expected to list in a stage, where k is too large for a block."""
    return min((LEAST_GROWTH + 2) * k, rows) if k > select.BLOCK_K else 0


def _bytes_each(rows: int, features: int, k: int, picks: int) -> int:
    return query_bytes(features) + _listed(k, picks or rows) * MATCH_BYTES + 8 * picks


def _stage_pairs(sizes: Sizes) -> int:
    return STAGE_TILES * sizes.tile_pairs


def _block_size(sizes: Sizes, rows: int, features: int, k: int, picks: int) -> int:
    wanted = min(max(_stage_pairs(sizes) // max(rows, 1), sizes.block_queries), LARGEST_BLOCK)
    return max(min(wanted, sizes.all_blocks_bytes // _bytes_each(rows, features, k, picks)), 1)


def _block_size_of(search: Search) -> int:
    shape = (search.rows, search.features, search.k or 0, search.candidate_count)
    size = _block_size(search.sizes, *shape)
    if points.suit(search):  # More queries take the place of the marks.
        room = _stage_pairs(search.sizes) // 8 // _bytes_each(*shape)
        return max(size, min(room, LARGEST_BLOCK))
    return size


def _most_row_bytes(features: int) -> int:
    """A row as it is uploaded, with its number, and in the largest form that a screen derives."""
    return 16 * features + 96


def search_scratch(sizes: Sizes, corpus: Shape, queries: int, k: int, picks: int) -> int:
    """The bytes that a search takes, less its matches and its filters."""
    *batch, rows, features = corpus
    block = min(queries, _block_size(sizes, rows, features, k, picks))
    on_queries = block * _bytes_each(rows, features, k, picks) + CODED_TOGETHER * (features + 64)
    row_bytes, stacked = _most_row_bytes(features), math.prod(batch) * rows
    in_strip = min(stacked, strips.strip_rows(sizes, row_bytes)) + WARP

    def marks(rows: int) -> int:
        return min(block * (rows + TILE_ROWS), max(_stage_pairs(sizes), block * TILE_ROWS)) // 8

    # A strip is still there while the next is made.
    two_strips = 2 * (in_strip * row_bytes + marks(min(in_strip, rows)))
    sharing = min(block * blocks(picks or rows, 64), select.SCORING_BLOCKS)
    pool = 16 * k * sharing if k <= select.BLOCK_K else 0
    listed = MATCH_BYTES * select.listed_at_first(sizes, queries * rows)
    return on_queries + marks(rows) + two_strips + pool + listed + rows // 4


def _table(ctx: Context, search: Search, *queries: int) -> Found:
    shape = (*queries, search.k)
    return Found(ctx.xp.empty(shape, search.dtype), ctx.xp.empty(shape, INT64))


@overrides(kernels.nearest)
def nearest(ctx: Context, search: Search) -> Found:
    table = _table(ctx, search, search.count)
    scan = _Scan(ctx, search, _best(ctx, search, search.count))
    for block in scan.blocks():
        scan.answer(block, table if block == slice(0, search.count) else table.at(block))
    return table


@overrides(kernels.within)
def within(ctx: Context, search: Search) -> Found:
    """With a ``k``, a block's matches are what it leaves in its table."""
    matches = select.Matches(ctx, search)
    scan = _Scan(ctx, search, _best(ctx, search, search.count) if search.k else matches)
    for block in scan.blocks():
        if search.k:
            matches.take_table(scan.answer(block, _table(ctx, search, block.stop - block.start)))
        else:
            scan.answer(block, None)
    return matches.found()


@overrides(kernels.nearest_in_batch)
def nearest_in_batch(ctx: Context, search: Search) -> Found:
    """Many small corpora share each launch. One that fills the card is searched on its own."""
    assert search.lengths is not None
    rows, lengths = search.rows, search.lengths
    in_a_strip = strips.strip_rows(search.sizes, _most_row_bytes(search.features)) // max(rows, 1)
    together = min(_block_size_of(search) // search.count, in_a_strip)
    if not together or screens.codes_apply(search):
        return kernels.nearest_in_batch.default(ctx, search)
    corpora = search.corpus.load(ctx)
    given = search.queries.load(ctx)
    table, block = _table(ctx, search, len(lengths), search.count), slice(0, search.count)
    best = _best(ctx, search, len(lengths) * search.count)
    screen = _own_screen(best) or screens.finest(ctx, search, corpora)
    for members in ctx.tiles(len(lengths), together, reports=True):
        lines = table.at(members)
        queries = Queries(ctx, search, block, given[members], lines, screen.form, screen.frame)
        strip = Strip(corpora[members], lengths=ctx.backend.to_device(lengths[members]))
        best.enter(strip, queries)
        for stage, marks in _marked(
            ctx, search, screen, screen.over(strip, queries), queries, rows
        ):
            best.take(stage, marks)
    return table


@overrides(kernels.pad)
def pad(ctx: Context, table: Found, rows: int) -> Found:
    return select.padded(ctx, table, rows)


def _best(ctx: Context, search: Search, queries: int) -> select.Scorer:
    k, picks = search.k or 0, search.candidate_count
    if points.suit(search):
        return points.NearestPoints(ctx, search)
    if k <= select.BLOCK_K:
        return select.Best(ctx, search)
    block = min(queries, _block_size_of(search))
    return select.SortedBest(ctx, search, block * _listed(k, picks or search.rows))


def _own_screen(scorer: select.Scorer) -> Screen | None:
    """What stands in for a screen where the scorer needs none."""
    if isinstance(scorer, points.NearestPoints):
        return screens.InScorer(scorer.ctx, scorer.search)
    return None if scorer.search.candidates is None else Screen(scorer.ctx, scorer.search)


def _marked(
    ctx: Context, search: Search, screen: Screen, mark: Marker | None, queries: Queries, rows: int
) -> Iterator[tuple[Stage, Array | None]]:
    """Each stage of ``rows`` rows with its marks, which last until the next. None marks all."""
    k, count = queries.k, queries.count
    pairs = min(_stage_pairs(search.sizes), screen.stage_pairs)
    most = (pairs if mark else screen.stage_pairs // screen.cost) // count
    # Limits that never tighten gain nothing by small stages, but a trial of the screen does.
    first = min(JUDGED_AFTER * 8, rows // 4) if mark and count * rows >= JUDGED_PAIRS else most
    if k and mark:
        first = max(2 * k + WARP, FIRST_PAIRS // count) * search.rows // search.filter.count
    growth = min(max(FIRST_PAIRS // (count * max(k, 1)), LEAST_GROWTH), MOST_GROWTH)
    words = count * TILE_WORDS * max(min(blocks(rows, TILE_ROWS), most // TILE_ROWS), 1)
    marks = (
        ctx.xp.empty(words, np.uint32)
        if mark and (queries.limited or min(first, most) < rows)
        else None
    )
    for stage in strips.stages(rows, first, growth, most):
        ctx.check()
        if mark and marks is not None and queries.limited:
            mark(stage, marks)
        yield stage, marks if queries.limited else None
        queries.limited = True


class _Scan:
    """Takes one block of queries after another over a corpus, wherever its rows are."""

    def __init__(self, ctx: Context, search: Search, scorer: select.Scorer) -> None:
        self.ctx, self.search, self.scorer = ctx, search, scorer
        corpus = search.corpus
        # Admission has made room for a corpus that is not stored. A stored one may not fit.
        self.loaded = corpus.load(ctx) if corpus.attachments is None else corpus.resident(ctx)
        self.all_queries = self.loaded if search.queries is corpus else search.queries.resident(ctx)
        self.screen = _own_screen(scorer) or screens.cheapest(ctx, search, self.loaded)
        self.on_trial = (
            isinstance(self.screen, ByCodes) and search.count * search.rows >= JUDGED_PAIRS
        )

    def blocks(self) -> Iterator[slice]:
        return self.ctx.tiles(self.search.count, _block_size_of(self.search), reports=True)

    def answer(self, block: slice, table: Found | None) -> Queries:
        """Gives the scorer every pair of these queries that it may want."""
        ctx, search, given = self.ctx, self.search, self.all_queries
        if given is None:
            given = ctx.backend.to_device(search.queries.read(block))
        elif block != slice(0, search.count):
            given = given[block]
        while True:
            queries = Queries(ctx, search, block, given, table, self.screen.form, self.screen.frame)
            if self._finishes(queries):
                self.on_trial = False
                return queries
            self.screen = screens.finest(ctx, search, self.loaded)
            self.scorer.restart()

    def _finishes(self, queries: Queries) -> bool:
        """False if it gave up, because the screen lets too many rows through."""
        if self.search.candidates is not None:
            self._score_candidates(queries)
            return True
        seen, enough = 0, min(JUDGED_AFTER * max(queries.k, 8), self.search.rows // 4)
        for rows in self._progress(queries):
            seen += rows
            if self.on_trial and enough <= seen < self.search.rows:
                self.on_trial = False
                wasted = self.ctx.backend.to_host(queries.counters)[:, WASTED].mean()
                if wasted > seen / SCORE_COST:
                    return False
        return True

    def _progress(self, queries: Queries) -> Iterator[int]:
        """Searches the corpus, and tells of the number of rows in each step."""
        ctx, search, screen = self.ctx, self.search, self.screen
        if not isinstance(screen, ByCodes) or screen.kept is None:
            size = self._strip_rows() if screen.row_bytes or self.loaded is None else search.rows
            everything = strips.consecutive(ctx, search.corpus, self.loaded, size)
            yield from self._search(everything, queries)
            return
        if self.loaded is not None:
            self.scorer.enter(Strip(self.loaded), queries)
        mark = screen.over_stand_ins(screen.kept, queries)
        for stage, marks in _marked(ctx, search, screen, mark, queries, search.rows):
            if self.loaded is not None:
                self.scorer.take(stage, marks)
            else:
                # Only the compact copy is on the device, so the rows that it leaves are fetched.
                rows = screens.marked_rows(ctx, stage, marks, queries.count)
                rows = rows[search.filter.admits(rows)]
                fetched = strips.gathered(ctx, search.corpus, rows, self._strip_rows())
                list(self._search(fetched, queries))
            yield stage.tiles * TILE_ROWS

    def _search(self, parts: Iterable[Strip], queries: Queries) -> Iterator[int]:
        for strip in parts:
            self.scorer.enter(strip, queries)
            mark = self.screen.over(strip, queries)
            for stage, marks in _marked(
                self.ctx, self.search, self.screen, mark, queries, strip.length
            ):
                self.scorer.take(stage, marks)
                yield stage.tiles * TILE_ROWS

    def _strip_rows(self) -> int:
        return strips.strip_rows(self.search.sizes, _most_row_bytes(self.search.features))

    def _score_candidates(self, queries: Queries) -> None:
        ctx, search = self.ctx, self.search
        wanted = search.candidates_of(queries.block)
        if self.loaded is not None:
            parts: Iterable[Strip] = [Strip(self.loaded)]
        else:
            parts = strips.gathered(
                ctx, search.corpus, np.unique(wanted[wanted >= 0]), self._strip_rows()
            )
        for strip in parts:
            picks = wanted
            if strip.numbers is not None:
                picks = np.searchsorted(strip.numbers, wanted).clip(max=strip.length - 1)
                picks[strip.numbers[picks] != wanted] = -1
            self.scorer.enter(strip, queries)
            on_device = ctx.backend.to_device(picks)
            for stage, _ in _marked(ctx, search, self.screen, None, queries, wanted.shape[1]):
                self.scorer.take(stage, None, on_device)
