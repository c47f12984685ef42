"""Takes blocks of queries through a part on the CPU: screen a tile, score what is left, select.

No answer depends on the tiles, their order or the screen, so all three are chosen for speed.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.bits_on_numpy import bit_scorer, bit_screen
from tensorwire_server.ops.search.cpu.exact_on_numpy import scorer
from tensorwire_server.ops.search.cpu.fetch_on_numpy import fetched
from tensorwire_server.ops.search.cpu.panels import Pairs, Panels, visiting_order
from tensorwire_server.ops.search.cpu.screens.on_numpy import (
    SCORE_OVERHEAD,
    NoScreen,
    ScreenMaker,
    screens,
    worth_screening,
)
from tensorwire_server.ops.search.cpu.select_on_numpy import Selection
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import MIN_OWN_BLOCK, PANEL, query_bytes
from tensorwire_server.ops.search.sorting import SORT_STEP

T = TypeVar("T")

# What a screen reads and multiplies, and the exact routine adds up, in a few milliseconds. That is
# how soon a call can stop, or give way to another.
TILE_VALUES = 1 << 23
TILE_PRODUCTS = 1 << 28
SCORING_STEPS = 1 << 21
# A stage's overhead in Python, as a number of exact scores.
STAGE_SCORES = 1024
# A score costs this many times as much if its row has to be fetched from a file.
FETCH_COST = 4
# Past this, a stage saved costs more in scores than in overhead, even for one query.
MAX_GROWTH = 15
# Waking a thread pays only for at least this many products.
MIN_TASK_PRODUCTS = 1 << 25
# The needless scores for each query that it takes to give a screen up.
PATIENCE = 256


class Scan:
    """What the blocks of one search share."""

    def __init__(self, ctx: Context, search: Search) -> None:
        self.search = search
        # Candidates are all scored, in no order of panels.
        if search.candidates is None:
            self.order = visiting_order(search.filter, search.metric.of_bits)
            density = search.filter.count / len(self.order.numbers)
            if search.metric.of_bits:
                self.screens: list[ScreenMaker] = [functools.partial(bit_screen, ctx, search)]
            else:
                self.screens = screens(ctx, search, density)
        else:
            self.screens = [lambda queries: NoScreen(search, queries)]

    def blocks(self, ctx: Context, answer: Callable[[Context, slice], T]) -> list[T]:
        """``answer(ctx, block)`` for each block of queries, each with its share of the threads."""
        search, count, sizes = self.search, self.search.count, self.search.sizes
        each = query_bytes(search.features, search.k or 1, search.candidate_count)
        size = min(max(sizes.block_bytes // each, 1), sizes.block_queries)
        own = min(size, count // ctx.threads, sizes.all_blocks_bytes // ctx.threads // each)
        if own < MIN_OWN_BLOCK:
            blocks = ctx.tiles(count, even_size(count, size, 1), reports=True)
            return [answer(ctx, block) for block in blocks]
        alone = copy.copy(ctx)
        alone.threads = 1
        own = even_size(count, own, ctx.threads)
        return ctx.parallel(count, own, lambda block: answer(alone, block), reports=True)


class BlockScan:
    """A block of queries, or ``some`` of it, on its way through the part."""

    def __init__(
        self, ctx: Context, scan: Scan, block: slice, some: slice | Array = np.s_[:]
    ) -> None:
        search = self._search = scan.search
        self._ctx, self._scan, self._block = ctx, scan, block
        given, of_bits = search.queries.read(block)[some], search.metric.of_bits
        self._queries: Array = given if of_bits else given.astype(np.float64)
        self._count, self._features = len(self._queries), max(search.features, 1)
        own_rows, groups = search.own_rows(block), search.query_groups
        self._own_rows = None if own_rows is None else own_rows[some]
        self._groups = None if groups is None else groups[block][some]
        self._score = (bit_scorer if of_bits else scorer)(ctx, search, self._queries)
        ctx.check()
        self._screen, self._next_screens = scan.screens[0](self._queries), scan.screens[1:]
        self._regret = 0.0
        steps = self._features * search.metric.cost
        rows = min(
            search.sizes.tile_rows,
            search.sizes.tile_pairs // self._count,
            TILE_VALUES // self._features,
            TILE_PRODUCTS // (self._count * steps),
        )
        self._tile_panels = max(rows // PANEL, 1)
        pairs = min(SCORING_STEPS // steps, SORT_STEP, search.sizes.listed_pairs)
        if not search.corpus.in_memory:
            row_bytes = self._features * search.corpus.dtype.itemsize
            pairs = min(pairs, 8 * search.sizes.strip_values // row_bytes)
        self._scoring_pairs = max(pairs, 1)

    def run(self, selection: Selection) -> None:
        """Offers ``selection`` every eligible pair that is within its query's limit."""
        if self._search.candidates is None:
            self._stage(self._scan.order, selection)
        else:
            self._offer_candidates(selection)

    def _offer_candidates(self, selection: Selection) -> None:
        candidates = self._search.candidates_of(self._block)

        def offer(places: slice) -> None:
            rows = candidates.reshape(-1)[places]
            (present,) = np.nonzero(rows >= 0)
            queries = (present + places.start) // candidates.shape[1]
            self._offer(Pairs(queries, rows[present]), selection)

        self._ctx.parallel(candidates.size, self._scoring_pairs, offer)

    def run_tightening(self, selection: Selection, k: int, share: float = 1) -> None:
        """`run` for a selection of ``k`` rows, on a ``share`` of the part.

        The rows go in stages of growing size, each screened with what the earlier ones found.
        """
        if self._search.candidates is not None or not worth_screening(self._search):
            self.run(selection)
            return
        order = self._scan.order
        total = math.ceil(len(order.numbers) * share)
        overhead = STAGE_SCORES // (1 if self._search.corpus.in_memory else FETCH_COST)
        # A stage g times the size of all before it has about g k rows within a query's limit.
        growth = min(max(overhead // (self._count * k), 1), MAX_GROWTH)
        first = k + max(overhead // (4 * self._count), PANEL)
        start, stop = 0, -(-first * len(order.numbers) // self._search.filter.count)
        while start < total:
            if start >= self._ctx.threads * self._tile_panels or 2 * stop > total:
                stop = total
            offered = self._stage(order.cut(start, stop), selection)
            selection.settle()
            # Limits that came with the search, may prove to be tight already.
            tight = offered * PANEL < self._count * k
            if tight and self._search.limits is not None:
                start, stop = stop, total
            else:
                start, stop = stop, stop * (1 + growth)

    def _stage(self, stage: Panels, selection: Selection) -> int:
        """Gives the number of pairs that were offered."""
        panels = len(stage.numbers)
        # Reading a value costs about as much as 8 products with it, and a row as 8 more values.
        products = panels * PANEL * (self._features + 8) * (self._count + 8)
        threads = max(min(self._ctx.threads, products // MIN_TASK_PRODUCTS), 1)

        def tile(some: slice) -> int:
            return self._tile(stage.cut(some.start, some.stop), selection)

        return sum(self._ctx.parallel(panels, even_size(panels, self._tile_panels, threads), tile))

    def _tile(self, tile: Panels, selection: Selection) -> int:
        screen, scored, offered = self._screen, 0, 0
        for queries, rows in screen.survivors(tile, selection.limits):
            for step in self._ctx.tiles(len(rows), self._scoring_pairs):
                counts = self._offer(Pairs(queries[step], rows[step]), selection)
                scored, offered = scored + counts[0], offered + counts[1]
        if screen is self._screen:
            self._judge(len(tile.numbers) * PANEL, scored, offered)
        return offered

    def _offer(self, pairs: Pairs, selection: Selection) -> tuple[int, int]:
        """Gives how many of the pairs were eligible and scored, and how many within their limit."""
        pairs = self._eligible(pairs)
        if not len(pairs.rows):
            return 0, 0
        matrix, places = fetched(self._ctx, self._search.corpus, pairs.rows)
        scored = self._score(matrix, places, pairs, selection.limits)
        selection.offer(scored)
        return len(pairs.rows), len(scored.rows)

    def _eligible(self, pairs: Pairs) -> Pairs:
        """Without a query's own row, or the rows of its group."""
        groups = self._search.groups
        if self._groups is not None and groups is not None:
            return pairs.at(groups[pairs.rows] != self._groups[pairs.queries])
        if self._own_rows is not None:
            return pairs.at(pairs.rows != self._own_rows[pairs.queries])
        return pairs

    def _judge(self, rows: int, scored: int, offered: int) -> None:
        """Takes the next screen once this one has cost clearly more than that would have.

        Costs are in exact scores. While limits are loose, many rows lie within them and a few times
        as many just outside, which is no fault of the screen.
        """
        self._regret += regret(scored - 4 * offered, rows, self._count, self._features)
        if self._regret > PATIENCE * self._count:
            # Other threads go on with the old screen meanwhile, and find nothing to take here.
            following, self._next_screens = self._next_screens, []
            if following:
                self._screen = following[0](self._queries)
                self._next_screens, self._regret = following[1:], 0.0


def regret(needless_scores: int, rows: int, queries: int, features: int) -> float:
    """What a screen has cost beyond what the next would have, as a number of exact scores."""
    # A score costs four float32 products plus its overhead, and reading a row about a score.
    product = (features + 8) / (4 * (features + SCORE_OVERHEAD))
    return needless_scores - rows * (1 + queries * product)


def even_size(count: int, largest: int, multiple: int) -> int:
    """The size, at most ``largest``, that cuts ``count`` evenly into a ``multiple`` of pieces."""
    pieces = -(-count // (largest * multiple)) * multiple
    return -(-count // pieces)
