"""Scores the pairs that a screen has marked, and keeps those that a search wants."""

import sys
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from tensorwire_server.backends.cuda.kernel import Kernel, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.rows_on_cuda import THREADS, Kind, type_code
from tensorwire_server.ops.rules import FLOAT32, INT64
from tensorwire_server.ops.search.cuda.queries import Queries
from tensorwire_server.ops.search.cuda.source import TILE_ROWS, source
from tensorwire_server.ops.search.cuda.strips import Stage, Strip
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search

# Up to this k, a block sorts its best entries in shared memory, beside as many new ones.
BLOCK_K = 1024
# Few queries share out this many blocks, which fill any card.
SCORING_BLOCKS = 512
# Listing has nothing to merge, so it takes this many times the blocks. One query may have most of
# the matches, and more blocks to each query spread those over the card.
LISTING_FACTOR = 8

_SOURCE = source("select.cu", BLOCK_K=BLOCK_K, BATCH=BLOCK_K)
SCORE = Kernel(_SOURCE, "score_marked", (False, True))
PAD_TABLE = Kernel(_SOURCE, "pad_table")
COPY_FRONTS = Kernel(_SOURCE, "copy_fronts")


def _sharing_blocks(blocks_in_all: int, queries: int, stage: Stage) -> int:
    """The blocks that share one query's marks. Each takes at least a word of 64."""
    return max(min(blocks_in_all // queries, stage.tiles * TILE_ROWS // 64), 1)


class Scorer(ABC):
    """Takes the marked pairs of one stage after another: see ``score_marked``."""

    # The most rows that it can take in one stage.
    most_rows = sys.maxsize
    # Whether a query scores only the rows before its own, and lists each match both ways.
    mirrored = False

    def __init__(self, ctx: Context, search: Search) -> None:
        self.ctx, self.search = ctx, search
        # The filter's bits on the device, and the rows that they are for.
        self._keep: Array | None = None
        self._kept_rows = range(0)

    @cached_property
    def _flags(self) -> Array | None:
        """Candidates have been filtered already."""
        return self.search.filter.flags() if self.search.candidates is None else None

    @cached_property
    def _groups(self) -> Array | None:
        groups = self.search.groups
        return None if groups is None else self.ctx.backend.to_device(groups)

    def enter(self, strip: Strip, queries: Queries) -> None:
        """Names the rows and the queries of the stages that follow."""
        rows, to_device = strip.rows, self.ctx.backend.to_device
        numbers = keep = None
        if strip.numbers is not None:
            numbers = to_device(strip.numbers)
        elif self._flags is not None:
            if strip.first != self._kept_rows.start or strip.length > len(self._kept_rows):
                self._kept_rows = range(strip.first, strip.first + strip.length)
                bits = np.packbits(self._flags[strip.first :][: strip.length], bitorder="little")
                self._keep = to_device(np.pad(bits, (0, -len(bits) % 8)).view(np.uint64))
            keep = self._keep
        self._queries = queries
        self._rows, self._numbering = rows, (strip.first, numbers, strip.lengths)
        self._filters = (keep, self._groups, queries.groups)

    @abstractmethod
    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None: ...

    def finish(self) -> bool:
        """Completes the table of the present queries. False asks for them to be searched again."""
        return True

    def restart(self) -> None:  # noqa: B027
        """Forgets what the present queries have found, but for their table."""

    def _list(self, stage: Stage, marks: Array | None, picks: Array | None, *into: Any) -> None:
        share = _sharing_blocks(LISTING_FACTOR * SCORING_BLOCKS, self._queries.count, stage)
        self._score(True, (*stage, marks, picks), share, *into)

    def _score(self, listing: bool, work: tuple[Any, ...], share: int, *pool: Any) -> None:
        queries = self._queries
        state = (queries.limits, queries.counters, queries.k, *queries.table)
        search, rows = self.search, (self._rows, type_code(self._rows), *self._numbering)
        metric = (Kind.of(search.metric), search.metric.p, queries.single)
        pairs = (queries.scored, queries.height, search.features, *metric, *rows)
        filters = (*self._filters, queries.first_own, self.mirrored)
        grid = share, queries.count
        SCORE[listing](self.ctx, grid, THREADS, *pairs, *work, *filters, *state, *pool)


class Best(Scorer):
    """Keeps each query's table up to date, in one launch. For a k up to `BLOCK_K`."""

    def take(self, stage: Stage, marks: Array | None, picks: Array | None = None) -> None:
        queries = self._queries
        share = _sharing_blocks(SCORING_BLOCKS, queries.count, stage)
        capacity = share * queries.k
        pool = self.ctx.xp.empty((queries.count, capacity, 2), INT64) if share > 1 else None
        self._score(False, (*stage, marks, picks), share, pool, capacity, None, 0)


def padded(ctx: Context, table: Found, rows: int) -> Found:
    """`kernels.pad`. The host waits for one number, the width."""
    size, k, single = table.indices.size, table.indices.shape[-1], table.distances.dtype == FLOAT32
    longest = ctx.xp.zeros(1, INT64)
    PAD_TABLE(ctx, blocks(size, THREADS), THREADS, size, k, single, *table[:2], rows, longest)
    if (width := int(ctx.backend.to_host(longest)[0])) == k:
        return table
    cut = [ctx.xp.empty((size // k, width), each.dtype) for each in table[:2]]
    size = size // k * width
    COPY_FRONTS(ctx, blocks(size, THREADS), THREADS, size, k, single, *table[:2], width, *cut)
    return Found(*cut)
