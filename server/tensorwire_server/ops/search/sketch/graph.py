"""The nearest rows of every row, with each pair compared once and offered to both its rows.

The rows are cut into a power of 2 of blocks. In round t, block i meets block i XOR t, so no two
threads ever have the same block. Near rows go into near blocks, which meet in the first rounds, so
the limits are tight for nearly all of the pairs.
"""

import functools
import math
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from tensorwire_server.core import blas
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import bounds, kernels
from tensorwire_server.ops.search.cpu.panels import Pairs
from tensorwire_server.ops.search.cpu.select_on_numpy import shortlist
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sketch.codes import Side
from tensorwire_server.ops.search.sketch.on_numpy import BYTE_LEVELS, survivors, traits
from tensorwire_server.ops.search.sketch.trial import BLOCK, Sketch, may_pay, sketched
from tensorwire_server.ops.search.sorting import MOVE_STEP, Scored

# With a larger k, or fewer rows for each of k, the time goes into scoring and selecting.
MAX_K, MIN_ROWS_PER_K = 256, 64
# Limits start loose, and a pair has the larger of two. So the trial takes this many times k.
TRIAL_RANKS = 2
# Each thread gets so many blocks, unless that makes them small.
BLOCKS_EACH = 8
# A row's first limit comes from the rows that are nearest by so many codes.
GUESSING_CODES = 256
# A block is halved along a direction from so many of its rows, by so many of their codes.
HALVING_ROWS, HALVING_CODES, HALVING_STEPS = 512, 64, 4


def graph(ctx: Context, search: Search) -> Found | None:
    """`kernels.nearest`, or None unless it is a self-search for which this is the quickest way."""
    k, count = search.k or 0, search.count
    if not (may_pay(ctx, search, count) and search.symmetric and search.corpus.in_memory):
        return None
    # Rows that are not eligible are queries all the same, and most of their pairs are wasted.
    few = 2 * search.filter.count < count or search.candidates is not None
    if few or k > min(MAX_K, search.filter.count // MIN_ROWS_PER_K):
        return None
    search = search.checked(ctx)

    def typical_limits(picks: Array) -> Array:
        asking, limits = HostPart(search.corpus.read(picks)), search.limits_of(slice(0, len(picks)))
        some = Search(search.corpus, asking, search.metric, search.filter, TRIAL_RANKS * k + 1)
        found = kernels.nearest(ctx.without_progress(), replace(some, sizes=search.sizes))
        typical: Array = np.fmin(found.distances[:, -1], limits)
        return typical

    with ExitStack() as held:
        # With each row's number, limit, radius and place along a direction.
        nbytes = count * (k * traits(ctx, search.features).place_bytes + 64)
        if not held.enter_context(ctx.borrowed(nbytes)):
            return None
        sketch = sketched(ctx, search, np.arange(count), typical_limits, held)
        return sketch and _nearest(ctx, sketch, k)


def _nearest(ctx: Context, sketch: Sketch, k: int) -> Found:
    search, most = sketch.search, 2 * BLOCK
    size = min(max(search.count // (BLOCKS_EACH * ctx.threads), most // 4), most)
    runs = _runs(ctx, sketch, np.arange(search.count), size)
    blocks = ctx.parallel(len(runs), 1, lambda one: _Block(ctx, sketch, runs[one.start], k))
    for turn in range(len(blocks)):
        meetings = [(a, blocks[i ^ turn]) for i, a in enumerate(blocks) if i <= i ^ turn]
        with ctx.progress_between(turn, turn + 1, len(blocks)):
            ctx.parallel(len(meetings), 1, functools.partial(_meet, ctx, sketch, meetings))
        for block in blocks if turn & turn + 1 == 0 else ():
            block.best.settle()
    found = Found.unfilled((search.count, k), search.dtype)
    for block in blocks:
        table = Found.unfilled((len(block.side.numbers), k), search.dtype)
        block.best.write(table)
        found.distances[block.side.numbers], found.indices[block.side.numbers] = table[:2]
    return found


def _runs(ctx: Context, sketch: Sketch, rows: Array, most: int) -> list[Array]:
    """The rows in a power of 2 of runs, each of near rows, and of no more than ``most``."""
    runs = [rows]
    while len(rows) > most * len(runs):
        runs = [half for run in runs for half in _halves(ctx, sketch.rows.head.codes, run)]
    return runs


def _first_limits(ctx: Context, sketch: Sketch, rows: Array, k: int) -> Array:
    """The farthest of any k eligible rows is a limit. These seem the nearest among ``rows``."""
    search = sketch.search
    if not k < len(rows):
        return np.full(len(rows), np.nan)
    codes = sketch.rows.head.codes[rows, :GUESSING_CODES] - np.float32(BYTE_LEVELS)
    gaps = blas.matmul(codes, -2 * codes.T)
    gaps += np.where(search.filter.admits(rows), bounds.squares(codes), np.inf).astype(np.float32)
    groups = rows if search.groups is None else search.groups[rows]
    gaps[groups[:, None] == groups] = np.inf
    places = gaps.argpartition(k - 1)[:, :k]
    distances = sketch.distances(ctx, Pairs(rows[places.ravel()], rows.repeat(k))).reshape(-1, k)
    enough = np.take_along_axis(gaps, places[:, -1:], 1)[:, 0] < np.inf
    return np.where(enough, distances.max(axis=1), np.nan)


def _halves(ctx: Context, codes: Array, rows: Array) -> list[Array]:
    """At the median along their first principal axis, roughly. Each half is in order."""
    some = codes[rows[:: len(rows) // HALVING_ROWS + 1], :HALVING_CODES].astype(np.float32)
    some -= some.mean(axis=0)
    moments, axis = blas.matmul(some.T, some), some[0]
    for _ in range(HALVING_STEPS):
        axis = blas.matmul(moments, axis / (np.abs(axis).max() + 1))
    along = np.empty(len(rows), np.float32)
    for step in ctx.tiles(len(rows), MOVE_STEP // HALVING_CODES):
        along[step] = blas.matmul(codes[rows[step], :HALVING_CODES].astype(np.float32), axis)
    lower = np.zeros(len(rows), bool)
    lower[along.argpartition(len(rows) // 2)[len(rows) // 2 :]] = True
    return [rows[lower], rows[~lower]]


class _Block:
    """Some rows, with the best that each has met."""

    def __init__(self, ctx: Context, sketch: Sketch, rows: Array, k: int) -> None:
        self._balls, search = sketch.balls, sketch.search
        self._filter = search.filter
        limits = search.limits_of(slice(0, len(rows)))
        for run in _runs(ctx, sketch, rows, math.isqrt(search.sizes.strip_pairs)):
            places = rows.searchsorted(run)
            limits[places] = np.fmin(limits[places], _first_limits(ctx, sketch, run, k))
        self.best = shortlist(ctx, limits, k)
        self.side = Side(sketch.rows, rows, self._balls.radii(rows, self.best.limits))

    def offer(self, scored: Scored) -> None:
        wanted = ~(scored.distances > self.best.limits[scored.queries])
        if not self._filter.absent:
            wanted &= self._filter.admits(scored.rows)
        self.best.offer(scored.at(np.flatnonzero(wanted)))
        self.side.radii[:] = self._balls.radii(self.side.numbers, self.best.limits)


def _meet(ctx: Context, sketch: Sketch, meetings: list[tuple[_Block, _Block]], one: slice) -> None:
    a, b = meetings[one.start]
    groups, lead = sketch.search.groups, 0 if a is b else len(b.side.numbers)
    for places in survivors(ctx, sketch.search.sizes, a.side, b.side, lead):
        pairs = Pairs(a.side.numbers[places.queries], b.side.numbers[places.rows])
        if groups is not None:
            apart = groups[pairs.queries] != groups[pairs.rows]
            places, pairs = places.at(apart), pairs.at(apart)
        if len(pairs.rows):
            distances = sketch.distances(ctx, pairs)
            a.offer(Scored(places.queries, pairs.rows, distances))
            b.offer(Scored(places.rows, pairs.queries, distances))
