"""Runs blocks of queries over the corpus on the CPU: screen a tile, score what is left, select.

No answer depends on the tiles, their order or the screen, so all three are chosen for speed.
"""

import copy
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tensorwire_server.backends.context import Context
from tensorwire_server.backends.operand import Array
from tensorwire_server.ops.search import sizes
from tensorwire_server.ops.search.exact_on_numpy import scorer
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.screens_on_numpy import SCORE_OVERHEAD, Rung, ladder
from tensorwire_server.ops.search.select_on_numpy import Selection
from tensorwire_server.ops.search.sizes import PANEL
from tensorwire_server.ops.search.tiles import Pairs, Tile, visiting_order

T = TypeVar("T")

# Pairs times features between checks for cancellation: 40 ms where each takes a power.
SCORING_STEPS = 1 << 21
# A wave's overhead in Python, as a number of exact scores.
WAVE_SCORES = 1024
# Waking a thread pays only for at least this many products.
MIN_TASK_PRODUCTS = 1 << 22
# Fewer rows than this say too little about a screen.
MIN_JUDGED_ROWS = 256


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

    def run(self, ctx: Context, block: slice, selection: Selection, k: int) -> None:
        """Offers ``selection`` every pair of the block that is within its query's limit.

        The limits start loose when ``k`` rows are sought, so the corpus goes in waves of growing
        size, each screened with what the earlier ones found. With ``k = 0`` they are fixed.
        """
        scan = _Scan(ctx, self.search, block, self.ladder, selection)
        count, total = len(scan.queries), len(self.order.panels)
        # Growing by g lets about g k rows through for each query.
        growth = min(max(WAVE_SCORES // (count * max(k, 1)), 1), 15)
        start, stop = 0, -(-(k + PANEL) * total // self.eligible) if k else total
        while start < total:
            scan.wave(ctx, self.order.cut(start, stop))
            selection.settle()
            start, stop = stop, stop * (1 + growth)
            if start >= ctx.threads * scan.tile_panels or 2 * stop > total:
                stop = total


class _Scan:
    """One block of queries on its way through the corpus."""

    def __init__(
        self, ctx: Context, search: Search, block: slice, ladder: list[Rung], selection: Selection
    ) -> None:
        self.selection = selection
        self.queries: Array = search.queries.host[block].astype(np.float64)
        count, self.features = len(self.queries), max(search.features, 1)
        skip = np.full(count, -1) if search.skip is None else search.skip[block]
        self.score = scorer(ctx, search, self.queries, skip)
        rows = min(
            sizes.TILE_ROWS,
            sizes.TILE_VALUES // self.features,
            sizes.TILE_PAIRS // count,
            sizes.TILE_PRODUCTS // (count * self.features),
        )
        self.tile_panels = max(rows // PANEL, 1)
        self.screen = ladder[0](self.queries)
        self.fallbacks = ladder[1:]

    def wave(self, ctx: Context, wave: Tile) -> None:
        panels = len(wave.panels)
        # Reading a value costs about as much as 8 products with it, and a row as 8 more values.
        products = panels * PANEL * (self.features + 8) * (len(self.queries) + 8)
        threads = max(min(ctx.threads, products // MIN_TASK_PRODUCTS), 1)
        size = _even(panels, self.tile_panels, threads)
        ctx.parallel(panels, size, lambda part: self._tile(ctx, wave.cut(part.start, part.stop)))

    def _tile(self, ctx: Context, tile: Tile) -> None:
        screen, limits = self.screen, self.selection.limits
        survivors = within = 0
        for pairs in screen.survivors(tile, limits):
            for part in ctx.tiles(len(pairs.rows), max(SCORING_STEPS // self.features, 1)):
                scored = self.score(Pairs(pairs.queries[part], pairs.rows[part]), limits)
                self.selection.offer(scored)
                within += len(scored.rows)
            survivors += len(pairs.rows)
        if self._wasteful(len(tile.panels) * PANEL, survivors, within) and screen is self.screen:
            self._step_down()

    def _wasteful(self, rows: int, survivors: int, within: int) -> bool:
        """Whether a tile's needless scores cost more than the next screen would.

        That screen reads each row, which costs about a score, and takes a float32 product for
        each pair. A score costs four such products, plus its overhead. While
        limits are loose, many rows lie within them and a few times as many just outside.
        """
        product = (self.features + 8) / (4 * (self.features + SCORE_OVERHEAD))
        allowed = rows * (1 + len(self.queries) * product) + 4 * within
        return rows >= MIN_JUDGED_ROWS and survivors > allowed

    def _step_down(self) -> None:
        # Other threads go on with the old screen meanwhile, and find nothing left to take here.
        fallbacks, self.fallbacks = self.fallbacks, []
        if fallbacks:
            self.screen = fallbacks[0](self.queries)
            self.fallbacks = fallbacks[1:]


def _even(count: int, largest: int, multiple: int) -> int:
    """The size, at most ``largest``, that cuts ``count`` evenly into a ``multiple`` of pieces."""
    pieces = -(-count // (largest * multiple)) * multiple
    return -(-count // pieces)
