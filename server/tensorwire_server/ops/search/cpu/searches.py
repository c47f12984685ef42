"""The searches of one part on the CPU, for both of its back ends."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorwire_server.core.context import Context, Defer
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.parts import Part
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.search.cpu.scan import BlockScan, Scan
from tensorwire_server.ops.search.cpu.screens.on_numpy import has_compact_copy, worth_screening
from tensorwire_server.ops.search.cpu.select_on_numpy import (
    Matches,
    Shortlist,
    SortedShortlist,
    shortlist,
)
from tensorwire_server.ops.search.found import Found, chained
from tensorwire_server.ops.search.request import Search

# From this k on, the scores that a guessed limit saves outweigh reading this share of the corpus
# twice. That takes a corpus so many times k in size, or most of it is scored anyway.
GUESS_FROM_K = 64
GUESS_SHARE = 1 / 32
GUESS_FROM_SIZE = 16
# With a smaller share of a file's rows wanted, fetching them one by one beats reading it whole.
FEW_ROWS_SHARE = 0.1
# A smaller corpus is searched in a millisecond anyway, and is not worth loading kernels for.
MIN_PREPARED_VALUES = 1 << 20


Scanner: TypeAlias = Callable[[Context, Search], Found]


@kernel(numba=".tree.on_numba")
def by_tree_or_scan(ctx: Context, scan: Scanner, search: Search) -> Found:
    """What ``scan`` would find, through a tree where that is quicker."""
    prepare_later(ctx.defer, search.corpus, search.metric)  # NumPy may be standing in for Numba.
    return scan(ctx, search)


@kernel(numba=".tree.on_numba")
def tree_pays(ctx: Context, search: Search) -> bool:
    """Whether a tree that is built for this search alone would beat the scan."""
    return False


@kernel(numba=".one_pass_on_numba")
def in_one_pass(ctx: Context, search: Search) -> Found | None:
    """`nearest` by one compiled loop, or None where a `Scan` is quicker."""
    return None


@kernel(numba=".batches_on_numba")
def small_batch(ctx: Context, search: Search) -> Found | None:
    """The answer for a batch, or None where searching its corpora one by one does as well."""
    return None


@kernel(numba=".tree.on_numba")
def prepare(ctx: Context, corpus: Part, metric: Metric) -> None:
    """Starts on what searches of a stored corpus will derive from it, before any has come."""


def prepare_later(defer: Defer | None, corpus: Part, metric: Metric) -> None:
    if defer and corpus.attachments and corpus.size >= MIN_PREPARED_VALUES:
        defer(corpus.attachments, metric, functools.partial(prepare, metric=metric))


def reads_few_rows(ctx: Context, search: Search) -> bool:
    """Whether the kernels can search a file where it lies, without reading most of it."""
    if ctx.backend.device_memory is not None or not search.corpus.row_major:
        return False
    wanted = search.filter.count if search.candidates is None else search.candidates.size
    if wanted < FEW_ROWS_SHARE * search.rows:
        return True
    return not tree_pays(ctx, search) and has_compact_copy(ctx, search)


def nearest(ctx: Context, search: Search) -> Found:
    assert search.k is not None
    if found := in_one_pass(ctx, search):
        return found
    found, scan = Found.unfilled((search.count, search.k), search.dtype), Scan(ctx, search)
    large = GUESS_FROM_K <= search.k <= search.filter.count // GUESS_FROM_SIZE
    guessing = large and search.limits is None and search.candidates is None
    guessing = guessing and worth_screening(search)
    fill = _best_by_guessing if guessing else _best
    scan.blocks(ctx, lambda ctx, block: fill(ctx, scan, block, found.at(block)))
    return found


def _best(ctx: Context, scan: Scan, block: slice, out: Found) -> None:
    k = out.indices.shape[1]
    best = shortlist(ctx, scan.search.limits_of(block), k)
    BlockScan(ctx, scan, block).run_tightening(best, k)
    best.write(out)


def _best_by_guessing(ctx: Context, scan: Scan, block: slice, out: Found) -> None:
    """Limits that tighten from nothing admit about k log(N / k) rows. A guess admits under 2 k.

    The guess is a distance from a sample, at a rank four deviations above what the best k would
    have there. If k rows turn up within it, they are the answer. If not, the query starts again.
    """
    k, block_scan = out.indices.shape[1], BlockScan(ctx, scan, block)
    rank = math.ceil(k * GUESS_SHARE + 4 * math.sqrt(k * GUESS_SHARE)) + 2
    sample = shortlist(ctx, scan.search.limits_of(block), rank)
    block_scan.run_tightening(sample, rank, GUESS_SHARE)
    best: Shortlist = SortedShortlist(ctx, sample.limits, k)  # So few rows are sorted just once.
    block_scan.run(best)
    best.write(out)
    (short,) = np.nonzero(np.isnan(out.distances[:, -1]) & ~np.isnan(best.limits))
    del block_scan, sample, best
    if len(short):
        again = Found.unfilled((len(short), k), scan.search.dtype)
        best = shortlist(ctx, np.full(len(short), np.nan), k)
        BlockScan(ctx, scan, block, short).run_tightening(best, k)
        best.write(again)
        out.distances[short], out.indices[short] = again[:2]


def within(ctx: Context, search: Search) -> Found:
    scan = Scan(ctx, search)

    def answer(ctx: Context, block: slice) -> Found:
        matches = Matches(ctx, search, block)
        BlockScan(ctx, scan, block).run(matches)
        return matches.found()

    return chained(ctx, scan.blocks(ctx, answer))
