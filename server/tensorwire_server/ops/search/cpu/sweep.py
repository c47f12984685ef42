"""Runs blocks of queries over the corpus on the CPU: screen a tile, score what is left, select.

No answer depends on the tiles, their order or the screen, so all three are chosen for speed.
"""

import copy
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu import sizes
from tensorwire_server.ops.search.cpu.exact_on_numpy import scorer
from tensorwire_server.ops.search.cpu.screens.on_numpy import SCORE_OVERHEAD, ladder
from tensorwire_server.ops.search.cpu.select_on_numpy import Selection
from tensorwire_server.ops.search.cpu.sizes import PANEL
from tensorwire_server.ops.search.cpu.tiles import Pairs, Tile, visiting_order
from tensorwire_server.ops.search.request import Search

T = TypeVar("T")

# Pairs times features between checks for cancellation: 40 ms where each takes a power.
SCORING_STEPS = 1 << 21
# A wave's overhead in Python, as a number of exact scores.
WAVE_SCORES = 1024
# Past this, a wave saved costs more in scores than in overhead, even for one query.
MAX_GROWTH = 15
# Waking a thread pays only for at least this many products.
MIN_TASK_PRODUCTS = 1 << 22
# The needless scores for each query that it takes to give a screen up: about a run of rows.
PATIENCE = 256


class Sweep:
    """What the blocks of one search share."""

    def __init__(self, ctx: Context, search: Search) -> None:
        rows = search.corpus.shape[0]
        self.search = search
        self.order = visiting_order(rows, search.keep)
        self.eligible = rows if search.keep is None else int(np.count_nonzero(search.keep))
        self.ladder = ladder(ctx, search, self.eligible / (PANEL * len(self.order.panels)))

    def blocks(self, ctx: Context, k: int, answer: Callable[[Context, slice], T]) -> list[T]:
        """``answer(ctx, block)`` for each block of queries, each with its share of the threads."""
        count = self.search.queries.shape[0]
        each = sizes.query_bytes(self.search.features, k)
        size = min(max(sizes.BLOCK_BYTES // each, 1), sizes.MAX_BLOCK)
        own = min(size, count // ctx.threads, sizes.ALL_BLOCKS_BYTES // ctx.threads // each)
        if own < sizes.MIN_OWN_BLOCK:
            return [answer(ctx, block) for block in ctx.tiles(count, _even(count, size, 1))]
        alone = copy.copy(ctx)
        alone.threads = 1
        return ctx.parallel(count, _even(count, own, ctx.threads), lambda b: answer(alone, b))


class Scan:
    """A block of queries on its way through the corpus."""

    def __init__(self, ctx: Context, sweep: Sweep, block: slice | Array) -> None:
        search = sweep.search
        self._ctx, self._sweep = ctx, sweep
        self._queries: Array = search.queries.host[block].astype(np.float64)
        self.count, self._features = len(self._queries), max(search.features, 1)
        skip = np.full(self.count, -1) if search.skip is None else search.skip[block]
        self._score = scorer(ctx, search, self._queries, skip)
        self._screen, self._fallbacks = sweep.ladder[0](self._queries), sweep.ladder[1:]
        self._waste = 0.0
        rows = min(
            sizes.TILE_ROWS,
            sizes.TILE_VALUES // self._features,
            sizes.TILE_PAIRS // self.count,
            sizes.TILE_PRODUCTS // (self.count * self._features * search.metric.cost),
        )
        self._tile_panels = max(rows // PANEL, 1)

    def run(self, selection: Selection) -> None:
        """Offers ``selection`` every pair that is within its query's limit."""
        self._wave(self._sweep.order, selection)

    def run_tightening(self, selection: Selection, k: int, share: float = 1) -> None:
        """`run` for a selection of ``k`` rows with no limits yet, on a ``share`` of the corpus.

        The corpus goes in waves of growing size, each screened with what the earlier ones found.
        """
        order = self._sweep.order
        total = math.ceil(len(order.panels) * share)
        # A wave g times the size of all before it lets about g k rows through for each query.
        growth = min(max(WAVE_SCORES // (self.count * k), 1), MAX_GROWTH)
        first = k + max(WAVE_SCORES // (4 * self.count), PANEL)
        start, stop = 0, -(-first * len(order.panels) // self._sweep.eligible)
        while start < total:
            if start >= self._ctx.threads * self._tile_panels or 2 * stop > total:
                stop = total
            self._wave(order.cut(start, stop), selection)
            selection.settle()
            start, stop = stop, stop * (1 + growth)

    def _wave(self, wave: Tile, selection: Selection) -> None:
        panels = len(wave.panels)
        # Reading a value costs about as much as 8 products with it, and a row as 8 more values.
        products = panels * PANEL * (self._features + 8) * (self.count + 8)
        threads = max(min(self._ctx.threads, products // MIN_TASK_PRODUCTS), 1)
        size = _even(panels, self._tile_panels, threads)
        self._ctx.parallel(panels, size, lambda p: self._tile(wave.cut(p.start, p.stop), selection))

    def _tile(self, tile: Tile, selection: Selection) -> None:
        screen, limits = self._screen, selection.limits
        survivors = within = 0
        for pairs in screen.survivors(tile, limits):
            for part in self._ctx.tiles(len(pairs.rows), max(SCORING_STEPS // self._features, 1)):
                scored = self._score(Pairs(pairs.queries[part], pairs.rows[part]), limits)
                selection.offer(scored)
                within += len(scored.rows)
            survivors += len(pairs.rows)
        if screen is self._screen:
            self._judge(len(tile.panels) * PANEL, survivors, within)

    def _judge(self, rows: int, survivors: int, within: int) -> None:
        """Takes the next screen once this one's needless scores have cost more than that would.

        It reads each row, which costs about a score, and takes a float32 product for each pair. A
        score costs four such products, plus its overhead. While limits are loose, many rows lie
        within them and a few times as many just outside, which is no fault of the screen.
        """
        product = (self._features + 8) / (4 * (self._features + SCORE_OVERHEAD))
        self._waste += survivors - 4 * within - rows * (1 + self.count * product)
        if self._waste > PATIENCE * self.count:
            # Other threads go on with the old screen meanwhile, and find nothing to take here.
            fallbacks, self._fallbacks = self._fallbacks, []
            if fallbacks:
                self._screen = fallbacks[0](self._queries)
                self._fallbacks, self._waste = fallbacks[1:], 0.0


def _even(count: int, largest: int, multiple: int) -> int:
    """The size, at most ``largest``, that cuts ``count`` evenly into a ``multiple`` of pieces."""
    pieces = -(-count // (largest * multiple)) * multiple
    return -(-count // pieces)
