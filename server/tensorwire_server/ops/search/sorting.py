"""Puts rows in the order of an answer: by distance with NaN last, then by row number.

An *entry* is a complex number, with a distance as its real part and a row as its imaginary part,
since that is the very order in which NumPy sorts and searches complex numbers. All work goes in
steps of a few milliseconds, however long a list is, so that a call can stop or give way.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array

# The entries that are sorted between two checks, and the larger number that are merely moved.
SORT_STEP = 1 << 13
MOVE_STEP = 1 << 17


class Scored(NamedTuple):
    """Pairs of a query and a row, both int64, with their distances as float64."""

    queries: Array
    rows: Array
    distances: Array

    def at(self, where: Array | slice) -> "Scored":
        return Scored(self.queries[where], self.rows[where], self.distances[where])


class Lists(NamedTuple):
    """A list of entries for each query: number i is from ``offsets[i]`` up to the next offset."""

    entries: Array
    offsets: Array


def in_order(ctx: Context, pieces: Iterable[Scored], counts: Array) -> Lists:
    """Each query's pairs, sorted. Query i has ``counts[i]``, and a piece at most `SORT_STEP`."""
    offsets = np.concatenate(([0], counts.cumsum()))
    lists, places = Lists(np.empty(offsets[-1], np.complex128), offsets), offsets[:-1].copy()
    for piece in pieces:
        ctx.check()
        deal(ctx, piece, places, lists.entries)
    sort(ctx, lists)
    return lists


@kernel(numba=".sorting_on_numba")
def deal(ctx: Context, scored: Scored, places: Array, entries: Array) -> None:
    """Writes each pair to ``entries`` at its query's place, and advances that."""
    queries, rows, distances = scored.at(np.argsort(scored.queries, kind="stable"))
    counts = np.bincount(queries, minlength=len(places))
    where = (places + counts - counts.cumsum())[queries] + np.arange(len(queries))
    entries.real[where], entries.imag[where] = distances, rows
    places += counts


def sort(ctx: Context, lists: Lists) -> None:
    """Sorts each list in place: short ones several at a time, and long ones by merging."""
    entries, offsets = lists
    if len(entries) <= SORT_STEP:
        sort_short(ctx, entries, offsets)
        return
    cuts = [0]
    while cuts[-1] < len(offsets) - 1:
        fitting = int(offsets.searchsorted(offsets[cuts[-1]] + SORT_STEP, "right")) - 1
        cuts.append(max(fitting, cuts[-1] + 1))

    def sort_some(step: slice) -> None:
        ends = offsets[cuts[step.start] : cuts[step.stop] + 1]
        if ends[-1] - ends[0] <= SORT_STEP:
            sort_short(ctx, entries, ends)
        else:
            _sort_long(ctx, entries[ends[0] : ends[-1]])

    ctx.parallel(len(cuts) - 1, 1, sort_some)


@kernel(numba=".sorting_on_numba")
def sort_short(ctx: Context, entries: Array, offsets: Array) -> None:
    """Sorts the lists between ``offsets``, which have at most `SORT_STEP` entries in all."""
    for start, stop in pairwise(offsets.tolist()):
        if stop - start > 1:
            entries[start:stop].sort()


def _sort_long(ctx: Context, entries: Array) -> None:
    for run in ctx.tiles(len(entries), SORT_STEP):
        sort_short(ctx, entries, np.array([run.start, run.stop]))
    source, target, size = entries, np.empty_like(entries), SORT_STEP
    while size < len(entries):
        for pair in ctx.tiles(len(entries), 2 * size):
            _merge(ctx, source[pair][:size], source[pair][size:], target[pair])
        source, target, size = target, source, 2 * size
    if source is not entries:
        copy(ctx, source, entries)


def _merge(ctx: Context, a: Array, b: Array, out: Array) -> None:
    """Each step takes from both sorted lists up to the lesser of two entries that lie ahead."""
    while len(a) and len(b):
        ctx.check()
        a_front, b_front = a[:SORT_STEP], b[:SORT_STEP]
        last = np.sort([a_front[-1], b_front[-1]])[0]
        i, j = a_front.searchsorted(last, "right"), b_front.searchsorted(last, "right")
        out[:i], out[i : i + j] = a[:i], b[:j]
        out[: i + j].sort(kind="stable")  # This finds the two runs, and takes linear time.
        a, b, out = a[i:], b[j:], out[i + j :]
    copy(ctx, a if len(a) else b, out)


def copy(ctx: Context, source: Array, target: Array) -> None:
    """Between flat arrays of any types."""
    for step in ctx.tiles(len(source), MOVE_STEP):
        target[step] = source[step]
