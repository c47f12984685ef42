"""Some queries go over the corpus stage by stage: a screen marks candidates, the exact routine
scores them, and the best so far tighten the limits for the next stage.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from tensorwire_server.backends.cuda.kernel import WARP, blocks
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cuda import points, screens, select, strips
from tensorwire_server.ops.search.cuda.queries import Queries
from tensorwire_server.ops.search.cuda.screens import SCORE_COST, ByCodes, Marker, Screen
from tensorwire_server.ops.search.cuda.select import Scorer
from tensorwire_server.ops.search.cuda.source import TILE_ROWS, TILE_WORDS, WASTED
from tensorwire_server.ops.search.cuda.strips import Stage, Strip
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.sizes import Sizes

# A stage has this many times the pairs of a CPU's tile, and so by default 64 MiB of marks.
STAGE_TILES = 512
# Nothing can be pruned from the first stage, so it is only as large as keeps the card busy.
FIRST_PAIRS = 1 << 12
# A stage of g times the rows before it lets about g k through for each query. A small g saves
# scores and costs launches, so it is larger while the scores would leave the card idle anyway.
LEAST_GROWTH, MOST_GROWTH = 7, 255
# With this many pairs, it is worth one wait to learn whether the codes are too coarse for the data.
# That shows once a query has seen this many rows for each that it keeps.
JUDGED_PAIRS, JUDGED_AFTER = 1 << 28, 4096


def stage_pairs(sizes: Sizes) -> int:
    return STAGE_TILES * sizes.tile_pairs


def most_row_bytes(features: int) -> int:
    """A row as it is uploaded, with its number, and in the largest form that a screen derives."""
    return 16 * features + 96


def own_screen(scorer: Scorer) -> Screen | None:
    """What stands in for a screen where the scorer needs none."""
    if isinstance(scorer, points.NearestPoints):
        return screens.InScorer(scorer.ctx, scorer.search)
    return None if scorer.search.candidates is None else Screen(scorer.ctx, scorer.search)


def marked(
    scorer: Scorer,
    screen: Screen,
    mark: Marker | None,
    queries: Queries,
    rows: int,
    on_trial: bool = False,
) -> Iterator[tuple[Stage, Array | None]]:
    """Each stage of ``rows`` rows with its marks, which last until the next. None marks all."""
    ctx, search, k, count = scorer.ctx, scorer.search, queries.k, queries.count
    pairs = min(stage_pairs(search.sizes), screen.stage_pairs)
    most = min((pairs if mark else screen.stage_pairs // screen.cost) // count, scorer.most_rows)
    # Limits that never tighten gain nothing by small stages, but a trial of the screen does.
    first = min(JUDGED_AFTER * 8, rows // 4) if on_trial else most
    if k and (mark or k > select.BLOCK_K):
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


class Scan:
    """Takes one block of queries after another over a corpus, wherever its rows are.

    The search is the ``scorer``'s. ``held`` gets the memory of what is derived for this call alone.
    """

    def __init__(self, scorer: Scorer, held: ExitStack) -> None:
        ctx, search, corpus = scorer.ctx, scorer.search, scorer.search.corpus
        self.ctx, self.scorer, self._held = ctx, scorer, held
        # Admission has made room for a corpus that is not stored. A stored one may not fit.
        self.loaded = corpus.load(ctx) if corpus.attachments is None else corpus.resident(ctx)
        self.all_queries = self.loaded if search.queries is corpus else search.queries.resident(ctx)
        self.screen = own_screen(scorer) or screens.cheapest(ctx, search, self.loaded, held)
        self.on_trial = (
            isinstance(self.screen, ByCodes) and search.count * search.rows >= JUDGED_PAIRS
        )

    def given(self, block: slice) -> Array:
        """Some of the search's queries, on the device."""
        search, queries = self.scorer.search, self.all_queries
        if queries is None:
            return self.ctx.backend.to_device(search.queries.read(block))
        return queries if block.stop - block.start == search.count else queries[block]

    def answer(
        self, block: slice, given: Array, table: Found | None, rows: slice | None = None
    ) -> Queries:
        """Gives the scorer every pair of these queries that it may want, perhaps only in ``rows``.

        Those must start with a tile.
        """
        ctx, search = self.ctx, self.scorer.search
        while True:
            queries = Queries(ctx, search, block, given, table, self.screen.form, self.screen.frame)
            if not self._finishes(queries, rows or slice(0, search.rows)):
                self.screen = screens.finest(ctx, search, self.loaded)
                self.scorer.restart()
            elif self.scorer.finish():
                self.on_trial = False
                return queries

    def _finishes(self, queries: Queries, rows: slice) -> bool:
        """False if it gave up, because the screen lets too many rows through."""
        if self.scorer.search.candidates is not None:
            self._score_candidates(queries)
            return True
        screen, length = self.screen, rows.stop - rows.start
        seen, enough = 0, min(JUDGED_AFTER * max(queries.k, 8), length // 4)
        for step in self._steps(queries, rows):
            seen += step
            if self.on_trial and enough <= seen < length:
                self.on_trial = False
                wasted = self.ctx.backend.to_host(queries.counters)[:, WASTED].mean()
                if wasted > seen / SCORE_COST:
                    return False
                if isinstance(screen, ByCodes) and self.loaded is not None:
                    screen.try_heads(queries, seen, self.loaded, self._held)
        return True

    def _steps(self, queries: Queries, rows: slice) -> Iterator[int]:
        """Searches the rows, and tells of the number of them in each step."""
        ctx, scorer, screen, loaded = self.ctx, self.scorer, self.screen, self.loaded
        corpus, length = scorer.search.corpus, rows.stop - rows.start
        if not isinstance(screen, ByCodes) or screen.kept is None:
            size = self._strip_rows() if screen.row_bytes or loaded is None else length
            yield from self._search(strips.consecutive(ctx, corpus, loaded, rows, size), queries)
            return
        if loaded is not None:
            whole = length == len(loaded)
            scorer.enter(Strip(loaded if whole else loaded[rows], rows.start), queries)
        mark = screen.over_kept(rows.start, queries)
        for stage, marks in marked(scorer, screen, mark, queries, length, self.on_trial):
            if loaded is not None:
                scorer.take(stage, marks)
            else:
                # Only the compact copy is on the device, so the rows that it leaves are fetched.
                left = screens.marked_rows(ctx, stage, marks, queries.count) + rows.start
                left = left[scorer.search.filter.admits(left)]
                list(self._search(strips.gathered(ctx, corpus, left, self._strip_rows()), queries))
            yield stage.tiles * TILE_ROWS

    def _search(self, parts: Iterable[Strip], queries: Queries) -> Iterator[int]:
        for strip in parts:
            self.scorer.enter(strip, queries)
            mark = self.screen.over(strip, queries)
            for stage, marks in marked(self.scorer, self.screen, mark, queries, strip.length):
                self.scorer.take(stage, marks)
                yield stage.tiles * TILE_ROWS

    def _strip_rows(self) -> int:
        search = self.scorer.search
        return strips.strip_rows(search.sizes, most_row_bytes(search.features))

    def _score_candidates(self, queries: Queries) -> None:
        ctx, search = self.ctx, self.scorer.search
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
            for stage, _ in marked(self.scorer, self.screen, None, queries, wanted.shape[1]):
                self.scorer.take(stage, None, on_device)
