"""Takes queries through a tree, nearest child first, and scores the rows that are not ruled out.

A distance is held as its *key*, the bits of its float64. Keys are in the order of an answer, NaN
included, since no distance here is negative. A query's *bar* is the key and row that a row must
come before: its limit at first, and then its k-th best.

A child's *bound* is the key of a sum over the gaps between the query and the child, with the
end of the child's tag in place of its last bits. So one minimum finds the nearest child and its
lane, and of children that are equally near once rounded, it takes the one that would win a tie.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import NAMES
from tensorwire_server.ops.search.cpu.exact_on_numba import MINKOWSKI, distance
from tensorwire_server.ops.search.cpu.exact_on_numpy import WIDTH
from tensorwire_server.ops.search.cpu.tree.layout import LANE_BITS, ROW_MASK, ROW_SHIFT, VACANT
from tensorwire_server.ops.search.found import NO_ROW
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import PANEL

# A shortlist is shifted this many places at a time, so its length is a multiple of this.
SHIFT = 8
NAN_KEY = 0x7FF8 << 48
_SQUARES, _GAPS, _WIDEST = range(3)
# The margin of a result for its exact routine's error, which is below 2⁻⁴³ for any p from 1.
_ERROR = 2.0**-40

# (Q, k) distances in float32 and in float64, of which one is empty, and (Q, k) rows.
Table: TypeAlias = tuple[Array, Array, Array]


class Norm(NamedTuple):
    """The metric, and the 1-, 2- or infinity-norm that stands in for it in a bound."""

    name: int
    p: float
    single: bool
    fold: int
    # A row within the limit has a norm of at most ``gain * limit + offset``: see `_ceiling`.
    gain: float
    offset: float
    # The last bits of a key, which a bound clears: all that a float32 distance does not have.
    spare: int

    @classmethod
    def of(cls, search: Search) -> "Norm":
        p, single = search.metric.p, search.dtype == np.float32
        fold, q = (_GAPS, 1) if p < 1.6 else (_SQUARES, 2) if p < 5 else (_WIDEST, math.inf)
        gain = search.features ** max(1 / q - 1 / p, 0) * (1 + _ERROR + 2.0**-24 * single)
        offset = search.features * 2.0**-150 * single
        spare = (1 << (29 if single else ROW_SHIFT)) - 1
        return cls(NAMES.index(search.metric.name), p, single, fold, gain, offset, spare)


@inline_without_refcounts
def _key(value: float) -> Any:
    return np.float64(value + 0.0).view(np.int64) if value == value else NAN_KEY


@inline_without_refcounts
def _before(key: int, row: int, other_key: int, other_row: int) -> bool:
    return (key < other_key) | ((key == other_key) & (row < other_row))


@inline_without_refcounts
def _ceiling(norm: Norm, bar: int) -> Any:
    """The greatest bound that a child can have, if one of its rows is within the limit.

    Such a row's exact distance is at most the limit before it is rounded to float32, by 2⁻²⁴ of it
    or 2⁻¹⁵⁰. By Hölder's inequality, its q-norm is at most its p-norm times M^(1/q - 1/p), or times
    1 if q > p. No gap to a box is greater than the gap to a row in it, and the tag only replaces
    bits that are all set here. `_ERROR` covers the exact routine, the (M + 2) 2⁻⁵³ of the bound's
    own sum and these few steps, and 2⁻¹⁰⁰⁰ all that they can lose to underflow.
    """
    reach = np.int64(bar).view(np.float64) * norm.gain + norm.offset
    if norm.fold == _SQUARES and norm.name == MINKOWSKI:
        reach *= reach
    return -1 if bar < 0 else _key(reach + 2.0**-1000) | norm.spare


@inline_without_refcounts
def _doubtful_from(norm: Norm, bar: int, bar_row: int, ceiling: int) -> int:
    """The bound from which a child is worth a closer look, as it may at best tie with the bar."""
    limit = np.int64(bar).view(np.float64)
    if bar == NAN_KEY and bar_row == NO_ROW:
        return VACANT
    sharp = (norm.p == 2 or norm.p == 1 or norm.p == math.inf) and 1e-30 < limit < 1e30
    return ceiling - (norm.spare << 8) if sharp else 0


@inline_without_refcounts
def _least_key(norm: Norm, boxes: Array, node: int, lane: int, x: Array, y: Array) -> Any:
    """No row of a child has a lower key. It is that of the box's nearest point, or just below.

    Without it, each query would score all the rows that tie with its bar, such as duplicates. For
    p of 1, 2 and infinity, each step of the exact routine rises with its operands, so the nearest
    point's result needs no margin, unless squares leave the range and it scales them.
    """
    single_point, infinite = True, False
    for j in range(boxes.shape[1]):
        low, high = boxes[node, j, lane], boxes[node, j, PANEL + lane]
        if low > high or x[j] != x[j]:
            return NAN_KEY
        y[j] = min(max(x[j], low), high)
        single_point &= low == high
        infinite |= math.isinf(x[j]) or math.isinf(y[j])
    if infinite:
        return _key(math.inf)
    least = distance(x, 0, y, 0.0, norm.name, norm.p, False)
    rising = norm.p == 1 or norm.p == math.inf or (norm.p == 2 and 1e-139 < least < 1e153)
    if not (rising or single_point):
        least = max(min(least, 1e308) * (1 - _ERROR) - 2.0**-1000, 0.0)
    return _key(np.float64(np.float32(least)) if norm.single else least)


@inline_without_refcounts
def _folded(fold: int, gaps: Any, total: Any) -> Any:
    if fold == _SQUARES:
        return simd.fma(gaps, gaps, total)
    return total + abs(gaps) if fold == _GAPS else simd.maximum(abs(gaps), total)


@inline_without_refcounts
def _tagged(norm: Norm, sums: Any, tags: Array, place: int) -> Any:
    """A sum that is NaN counts as infinite. A vacant lane's bound is above every ceiling."""
    keys = simd.bitcast(simd.minimum(sums, math.inf), np.int64)
    return keys & ~norm.spare | simd.load(tags, place * PANEL, PANEL) & ~ROW_MASK


@inline_without_refcounts
def _row_sums(fold: int, points: Array, leaf: int, x: Array, least: float) -> Any:
    features, total = points.shape[1], simd.splat(least, PANEL)
    for j in range(features):
        values = simd.load(points, (leaf * features + j) * PANEL, PANEL)
        total = _folded(fold, values - simd.broadcast(x, j, PANEL), total)
    return total


@inline_without_refcounts
def _box_sums(fold: int, boxes: Array, node: int, x: Array, least: float) -> Any:
    features, total = boxes.shape[1], simd.splat(least, PANEL)
    for j in range(features):
        at, value = (node * features + j) * 2 * PANEL, simd.broadcast(x, j, PANEL)
        below, above = (
            simd.load(boxes, at, PANEL) - value,
            value - simd.load(boxes, at + PANEL, PANEL),
        )
        total = _folded(fold, simd.maximum(below, simd.maximum(above, 0.0)), total)
    return total


@inline_without_refcounts
def _take_row(points: Array, leaf: int, lane: int, y: Array) -> None:
    """By one vector store, since a vector load would have to wait for several scalar ones."""
    features, row = points.shape[1], simd.zeros(y, WIDTH)
    for j in range(features):
        value = simd.broadcast(points, (leaf * features + j) * PANEL + lane, WIDTH)
        row = simd.select(simd.iota(np.int64, WIDTH) == j, value, row)
    simd.store(y, 0, row)


# The last lane of a, and all but the last of b.
_shifted = simd.shuffler(lambda count: range(count - 1, 2 * count - 1))


@inline_without_refcounts
def _insert(keys: Array, rows: Array, at: int, key: int, row: int) -> None:
    """Into a sorted list, whose last vector in use is ``at``."""
    own_keys, own_rows = simd.load(keys, at, SHIFT), simd.load(rows, at, SHIFT)
    while True:
        if at:
            next_keys = simd.load(keys, at - SHIFT, SHIFT)
            next_rows = simd.load(rows, at - SHIFT, SHIFT)
        else:
            next_keys = next_rows = simd.splat(-1, own_keys)
        left_keys, left_rows = _shifted(next_keys, own_keys), _shifted(next_rows, own_rows)
        moves = _before(key, row, own_keys, own_rows)
        left_moves = _before(key, row, left_keys, left_rows)
        simd.store(keys, at, simd.select(left_moves, left_keys, simd.select(moves, key, own_keys)))
        simd.store(rows, at, simd.select(left_moves, left_rows, simd.select(moves, row, own_rows)))
        if not at or not simd.mask_bits(left_moves) & 1:
            return
        own_keys, own_rows, at = next_keys, next_rows, at - SHIFT


@inline_without_refcounts
def _write(keys: Array, rows: Array, query: int, table: Table) -> None:
    singles, doubles, indices = table
    k = indices.shape[1]
    for at in range(0, k, SHIFT):
        distances, place = simd.bitcast(simd.load(keys, at, SHIFT), doubles), query * k + at
        if singles.size:
            simd.store_first(singles, place, k - at, simd.convert(distances, singles))
        else:
            simd.store_first(doubles, place, k - at, distances)
        simd.store_first(indices, place, k - at, simd.load(rows, at, SHIFT))


@inline_without_refcounts
def _prefetch_leaf(points: Array, row_tags: Array, leaf: int) -> None:
    size = points.shape[1] * PANEL
    for at in range(leaf * size, (leaf + 1) * size, PANEL):
        simd.prefetch(points, at)
        simd.prefetch(points, at + PANEL // 2)
    simd.prefetch(row_tags, leaf * PANEL)
    simd.prefetch(row_tags, leaf * PANEL + PANEL // 2)


@inline_without_refcounts
def _prefetch_query(query: int, queries: Array, table: Table) -> None:
    singles, doubles, indices = table
    place = query * indices.shape[1]
    simd.prefetch(queries, query * queries.shape[1])
    simd.prefetch(indices, place)
    if singles.size:
        simd.prefetch(singles, place)
    else:
        simd.prefetch(doubles, place)


@jit
def walk(
    tree: tuple[Array, Array, Array, Array, Array],
    metric: tuple[int, float, bool, int, float, float, int],
    flags: Array,
    groups: Array,
    queries: Array,
    limits: Array,
    left_out: Array,
    table: Table,
    order: Array,
    lists: Array,
    state: Array,
    steps: int,
) -> int:
    """Takes the queries listed in ``order`` through about ``steps`` leaves, nodes and scores.

    Rows need their flag, if there are ``flags``. A query leaves out one group or, without
    ``groups``, one row. ``limits`` and ``left_out`` may be empty too. ``lists`` has a line of keys,
    one of rows and one of queries. Where ``table`` has columns, that is the shortlist of the query
    at hand. Where it has none, all matches go there, and their number is returned.

    The next call goes on from ``state``, which starts as zeros. It has the place in ``order``, the
    depth and the node, the rows found, and then the bounds of each level's unvisited children.
    """
    points, row_tags, boxes, box_tags, levels = tree
    norm, features, root, k = Norm(*metric), points.shape[1], levels.size - 1, table[2].shape[1]
    keys, rows, pending, fold = lists[0], lists[1], state[PANEL:], norm.fold
    x, y = np.empty(WIDTH), np.zeros(WIDTH)
    turn, level, place, count = state[0], root + 1 - state[1], state[2], state[3] if k else 0
    while turn < order.size:
        query = order[turn]
        _prefetch_query(order[min(turn + 2, order.size - 1)], queries, table)
        asking = simd.load_first(queries, query * features, features, WIDTH)
        simd.store(x, 0, asking)
        # A query that is not finite is infinitely far from every row, at the least.
        least = math.inf if simd.any_lane(~(abs(asking) < math.inf)) else 0.0
        own = left_out[query] if left_out.size else -1
        limit = _key(limits[query]) if limits.size else NAN_KEY
        bar, bar_row = limit, NO_ROW
        if level > root:
            for at in range(0, k, SHIFT):
                simd.store(keys, at, simd.splat(NAN_KEY, SHIFT))
                simd.store(rows, at, simd.splat(NO_ROW, SHIFT))
            level, place, count = root, 0, 0 if k else count
            sums = _box_sums(fold, boxes, levels[root], x, least)
            simd.store(pending, root * PANEL, _tagged(norm, sums, box_tags, levels[root]))
        elif 0 < k <= count:
            bar, bar_row = keys[k - 1], rows[k - 1]
        ceiling = _ceiling(norm, bar)
        while level <= root and steps > 0 and (k or count + PANEL <= keys.size):
            bounds = simd.load(pending, level * PANEL, PANEL)
            if not simd.any_lane(bounds <= ceiling):
                level, place = level + 1, place >> LANE_BITS
                continue
            bound = simd.min_lanes(bounds)
            bounds = simd.select(bounds == bound, VACANT, bounds)
            simd.store(pending, level * PANEL, bounds)
            lane, steps = bound & PANEL - 1, steps - 1
            if bound >= _doubtful_from(norm, bar, bar_row, ceiling):
                node = levels[level] + place
                key = _least_key(norm, boxes, node, lane, x, y)
                if not _before(key, box_tags[node, lane] >> ROW_SHIFT, bar, bar_row):
                    continue
            child = place * PANEL + lane
            if level:
                level, place, node = level - 1, child, levels[level - 1] + child
                sums = _box_sums(fold, boxes, node, x, least)
                simd.store(pending, level * PANEL, _tagged(norm, sums, box_tags, node))
                continue
            _prefetch_leaf(points, row_tags, child - lane + (simd.min_lanes(bounds) & PANEL - 1))
            bounds = _tagged(norm, _row_sums(fold, points, child, x, least), row_tags, child)
            while simd.any_lane(bounds <= ceiling):
                bound, steps = simd.min_lanes(bounds), steps - 1
                bounds = simd.select(bounds == bound, VACANT, bounds)
                row = row_tags[child, bound & PANEL - 1] >> ROW_SHIFT
                if (flags.size and not flags[row]) or (groups[row] if groups.size else row) == own:
                    continue
                _take_row(points, child, bound & PANEL - 1, y)
                key = _key(distance(x, 0, y, 0.0, norm.name, norm.p, norm.single))
                if key > limit:
                    continue
                if k:
                    _insert(keys, rows, min(count, k - 1) & -SHIFT, key, row)
                    steps -= min(count, k) >> 7
                else:
                    keys[count], rows[count], lists[2, count] = key, row, query
                count += 1
                if count == k:
                    ceiling = _ceiling(norm, keys[k - 1])
            # Only now, so that the scores of a leaf need not wait for each other.
            if 0 < k <= count:
                bar, bar_row = keys[k - 1], rows[k - 1]
                ceiling = _ceiling(norm, bar)
        if level <= root:
            break
        _write(keys, rows, query, table)
        turn, steps = turn + 1, steps - 1 - k // SHIFT
    state[0], state[1], state[2], state[3] = turn, root + 1 - level, place, count
    return int(count)


@jit
def locate(axes: Array, cuts: Array, queries: Array, shift: int, cells: Array) -> None:
    """Which run of ``1 << shift`` leaves each query lies in.

    All go down one level before any goes down the next, so that none waits for its own loads.
    """
    cells[:], half = 0, 1
    while 2 * half < axes.size:
        half *= 2
    while half >> shift:
        for query in range(len(queries)):
            leaf = (cells[query] << shift) + half
            if leaf < axes.size:
                cells[query] += (queries[query, axes[leaf]] >= cuts[leaf]) * (half >> shift)
        half //= 2


@jit
def by_cell(cells: Array, count: int) -> Array:
    """The stable order of ``cells``, which are below ``count``."""
    places, order = np.zeros(count + 1, np.int64), np.empty(cells.size, np.int64)
    for cell in cells:
        places[cell + 1] += 1
    for cell in range(count):
        places[cell + 1] += places[cell]
    for query in range(cells.size):
        order[places[cells[query]]] = query
        places[cells[query]] += 1
    return order
