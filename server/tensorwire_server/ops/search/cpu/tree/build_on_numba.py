"""Builds a tree, in steps of about a millisecond and with little memory beside the tree's own.

A range of rows is cut across its widest feature, after the largest power of 2 that it has. What is
moved is an *item*, one integer with a row's value in that feature and its number. Items are
distinct, so duplicates halve like any other rows. They wait in the place of the rows' tags.
"""

import copy
import math
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.tree.layout import (
    LANE_BITS,
    ROW_MASK,
    ROW_SHIFT,
    VACANT,
    Tree,
)
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.sizes import PANEL

# Up to this many rows are copied out, and ordered within the caches by one call of a kernel.
SUBTREE_ROWS = 1 << 14
# A longer range is cut in steps of this many rows.
STEP_ROWS = 1 << 16
# The widest feature is judged from this many rows.
SAMPLE = 24
# So few items are sorted in vectors.
FEW = 32


def building_bytes(rows: int, features: int, threads: int) -> int:
    """The scratch of `build`: what each thread copies out."""
    copied = 32 * min(rows, STEP_ROWS) + 16 * features * min(rows, SUBTREE_ROWS)
    return threads * copied


def build(ctx: Context, matrix: Array, eligible: Filter) -> Tree:
    """The tree of the eligible rows, of which there must be one."""
    count = eligible.count
    tree = Tree.unfilled(count, matrix.shape[1])
    order, done = tree.row_tags.reshape(-1)[:count], 0
    for step in ctx.tiles(len(matrix), STEP_ROWS):
        rows = eligible.cut(step).numbers()
        np.add(rows, step.start, out=order[done : done + len(rows)])
        done += len(rows)
    alone = copy.copy(ctx)
    alone.threads = 1
    ranges = [(0, count)]

    def divide(task: slice) -> list[tuple[int, int]]:
        start, stop = ranges[task.start]
        if stop - start > SUBTREE_ROWS:
            middle = _cut(alone, tree, matrix, start, stop)
            return [(start, middle), (middle, stop)]
        rows = order[start:stop] & _row_mask(matrix)
        values = matrix.take(rows, axis=0).astype(np.float64, copy=False)
        _fill_subtree(values, rows, start // PANEL, *tree[:2], tree.axes, tree.cuts)
        return []

    while ranges:
        ranges = [half for halves in ctx.parallel(len(ranges), 1, divide) for half in halves]
    _fit_boxes(ctx, tree)
    return tree


def restricted(ctx: Context, tree: Tree, flags: Array) -> Tree:
    """The same leaves with only the flagged rows, and boxes that have shrunk to those."""
    own = {name: np.empty_like(getattr(tree, name)) for name in ("row_tags", "boxes", "box_tags")}
    narrow = tree._replace(**own)

    def vacate(leaves: slice) -> None:
        tags = tree.row_tags[leaves]
        kept = flags.take(tags >> ROW_SHIFT, mode="clip")
        narrow.row_tags[leaves] = np.where(kept, tags, VACANT)

    ctx.parallel(len(tree.points), SUBTREE_ROWS // PANEL, vacate)
    _fit_boxes(ctx, narrow)
    return narrow


def _cut(ctx: Context, tree: Tree, matrix: Array, start: int, stop: int) -> int:
    """Cuts a long range in two, and tells where."""
    count, items = stop - start, tree.row_tags.reshape(-1)[start:stop]
    mask = _row_mask(matrix)
    sample = matrix[items[:: count // SAMPLE] & mask].astype(np.float64)
    axis, origin = _widest_feature(sample, np.arange(len(sample)), 0, len(sample))
    column = matrix[:, axis]
    for step in ctx.tiles(count, STEP_ROWS):
        _sort_by(items[step], mask, column[items[step] & mask].astype(np.float64), origin)
    rank, progress = 1 << (count - 1).bit_length() - 1, (0, count, 0, 0)
    while progress[1] - progress[0] > 1:
        ctx.check()
        progress = _select(items, rank, *progress, 8 * STEP_ROWS)
    leaf = (start + rank) // PANEL
    tree.axes[leaf], tree.cuts[leaf] = axis, column[items[rank] & mask]
    return start + rank


def _row_mask(matrix: Array) -> int:
    return (1 << len(matrix).bit_length()) - 1


def _fit_boxes(ctx: Context, tree: Tree) -> None:
    def fit(children: Array, tags: Array, nodes: slice) -> None:
        boxes, box_tags = tree.boxes[nodes], tree.box_tags[nodes]
        ctx.parallel(
            len(boxes),
            STEP_ROWS // PANEL**2,
            lambda some: _fit(children, tags, some.start, some.stop, boxes, box_tags),
        )

    children, tags = tree.points, tree.row_tags
    for first in tree.levels.tolist():
        nodes = slice(first, first + -(-len(children) // PANEL))
        fit(children, tags, nodes)
        children, tags = tree.boxes[nodes], tree.box_tags[nodes]


@jit
def _fit(
    children: Array, tags: Array, start: int, stop: int, boxes: Array, box_tags: Array
) -> None:
    """Fills some nodes of a level. Their children are leaves, or the nodes of the level below."""
    count, features, width = children.shape
    for child in range(start * PANEL, stop * PANEL):
        node, lane = child // PANEL, child % PANEL
        if child >= count:
            box_tags[node, lane] = VACANT
            for j in range(features):
                boxes[node, j, lane] = boxes[node, j, PANEL + lane] = 0
            continue
        own = simd.load(tags, child * PANEL, PANEL)
        lowest = simd.min_lanes(own)
        box_tags[node, lane] = VACANT if lowest == VACANT else lowest & ROW_MASK | lane
        for j in range(features):
            at = (child * features + j) * width
            lows = simd.minimum(simd.load(children, at, PANEL), math.inf)
            highs = simd.maximum(simd.load(children, at + width - PANEL, PANEL), -math.inf)
            boxes[node, j, lane] = simd.min_lanes(simd.select(own != VACANT, lows, math.inf))
            highs = simd.select(own != VACANT, highs, -math.inf)
            boxes[node, j, PANEL + lane] = simd.max_lanes(highs)
    for node in range(start, stop):
        own = simd.load(box_tags, node * PANEL, PANEL)
        ranks = simd.zeros(own, PANEL)
        for lane in range(PANEL):
            ranks += simd.convert(own > box_tags[node, lane], own)
        simd.store(box_tags, node * PANEL, own | ranks << LANE_BITS)


@inline_without_refcounts
def _item(value: float, origin: float, number: int, mask: int) -> Any:
    """Integers that are in the order of the values, with NaN last, and have ``number`` at the end.

    It takes the place of the last bits. Measured from a typical value, the rest tell enough.
    """
    gap = value - origin
    bits = np.float64(gap if gap < math.inf else math.inf).view(np.int64)
    return (bits ^ (bits >> 63 & VACANT)) & ~mask | number


@jit
def _sort_by(items: Array, mask: int, values: Array, origin: float) -> None:
    for i in range(items.size):
        items[i] = _item(values[i], origin, items[i] & mask, mask)


@jit
def _fill_subtree(
    values: Array,
    rows: Array,
    first_leaf: int,
    points: Array,
    row_tags: Array,
    axes: Array,
    cuts: Array,
) -> None:
    """Orders some rows, and fills their leaves. Here an item ends with a place in ``values``."""
    count, features = values.shape
    items, mask, half = np.arange(count), SUBTREE_ROWS - 1, SUBTREE_ROWS // 2
    while half >= PANEL:
        for start in range(0, count - half, 2 * half):
            stop, middle = min(start + 2 * half, count), start + half
            axis, origin = _widest_feature(values, items, start, stop)
            for i in range(np.uint64(start), np.uint64(stop)):
                place = items[i] & mask
                items[i] = _item(values[place, np.uint64(axis)], origin, place, mask)
            _select(items, middle, start, stop, start, start, count * count)
            leaf = first_leaf + middle // PANEL
            axes[leaf], cuts[leaf] = axis, values[items[middle] & mask, axis]
        half //= 2
    for i in range(-(-count // PANEL) * PANEL):
        leaf, lane, place = first_leaf + i // PANEL, i % PANEL, items[min(i, count - 1)] & mask
        row_tags[leaf, lane] = rows[place] << ROW_SHIFT | lane if i < count else VACANT
        point = simd.load_first(values, place * features, features, PANEL)
        has_nan = simd.any_lane(point != point)
        for j in range(features):
            points[leaf, j, lane] = math.nan if has_nan else values[place, j]


@jit
def _widest_feature(values: Array, items: Array, start: int, stop: int) -> tuple[int, float]:
    """In which the finite values of some rows lie furthest apart, and one of those values."""
    features, typical = values.shape[1], simd.zeros(values, PANEL)
    lows, highs = simd.splat(math.inf, PANEL), simd.splat(-math.inf, PANEL)
    for i in range(start, stop, (stop - start) // SAMPLE + 1):
        point = simd.load_first(values, (items[i] & SUBTREE_ROWS - 1) * features, features, PANEL)
        finite = abs(point) < math.inf
        typical, point = simd.select(finite, point, typical), simd.select(finite, point, math.nan)
        lows, highs = simd.minimum(point, lows), simd.maximum(point, highs)
    widths, widest = highs - lows, 0
    for j in range(1, features):
        widest = j if simd.lane(widths, j) > simd.lane(widths, widest) else widest
    return widest, simd.lane(typical, widest)


@inline_without_refcounts
def _pivot(items: Array, low: int, high: int) -> int:
    """The median of three places, which are scattered so that no order of the rows is slow."""
    mixed, count = (low + 31 * high) * 0x2545F4914F6CDD1D, high - low
    a = low + ((mixed >> 16 & 0xFFFF) * count >> 16)
    b = low + ((mixed >> 32 & 0xFFFF) * count >> 16)
    c = low + ((mixed >> 48 & 0xFFFF) * count >> 16)
    ab, bc, ac = items[a] < items[b], items[b] < items[c], items[a] < items[c]
    return b if ab == bc else c if ab == ac else a


@inline_without_refcounts
def _sort_few(items: Array, start: int, count: int) -> None:
    """Up to `FEW`. Each goes to the place that the count of lesser ones gives, with no branch."""
    own, places = simd.load_first(items, start, count, FEW), simd.zeros(items, FEW)
    for i in range(start, start + count):
        places += simd.convert(own > simd.broadcast(items, i, FEW), own)
    for lane in range(count):
        items[start + simd.lane(places, lane)] = simd.lane(own, lane)


@jit
def _select(
    items: Array, rank: int, low: int, high: int, less: int, seen: int, steps: int
) -> tuple[int, int, int, int]:
    """Quickselect: puts the item that belongs at ``rank`` there, with all lesser ones before it.

    It stops after ``steps``, and gives the arguments from ``low`` to ``seen`` to go on with. The
    pivot waits at the end of the range, and of the places up to ``seen``, those up to ``less`` come
    before it.
    """
    while high - low > FEW:
        if steps <= 0:
            return low, high, less, seen
        last = high - 1
        if seen == low:
            chosen = _pivot(items, low, high)
            items[chosen], items[last] = items[last], items[chosen]
        pivot, stop = items[last], seen + min(last - seen, steps)
        front = np.uint64(less)  # Unsigned indices need no test for being negative.
        for i in range(np.uint64(seen), np.uint64(stop)):
            item = items[i]
            items[i], items[front] = items[front], item
            front += np.uint64(item < pivot)
        less, seen, steps = int(np.int64(front)), stop, steps - (stop - seen)
        if seen == last:
            items[less], items[last] = pivot, items[less]
            low, high = (less + 1 if less <= rank else low), (less if less >= rank else high)
            less = seen = low
    _sort_few(items, low, high - low)
    return rank, rank, rank, rank
