"""The two inner loops of sorting."""

import numpy as np

from tensorwire_server.backends.cpu.jit import inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search import sorting
from tensorwire_server.ops.search.sorting import Scored


@overrides(sorting.deal)
def deal(ctx: Context, scored: Scored, places: Array, entries: Array) -> None:
    _deal(*scored, places, entries)


@overrides(sorting.sort_short)
def sort_short(ctx: Context, entries: Array, offsets: Array) -> None:
    sort_lists(entries, offsets)


@inline_without_refcounts
def before(a: complex, b: complex) -> bool:
    """The order of entries. Its one branch goes the same way nearly every time."""
    x, y = a.real, b.real
    if abs(x - y) > 0:
        return x < y
    return a.imag < b.imag if (x != x) == (y != y) else y != y


@jit
def _deal(queries: Array, rows: Array, distances: Array, places: Array, entries: Array) -> None:
    for i in range(queries.size):
        entries[places[queries[i]]] = complex(distances[i], rows[i])
        places[queries[i]] += 1


@jit
def sort_lists(entries: Array, offsets: Array) -> None:
    size = offsets[-1] - offsets[0]
    spare, ends = np.empty(size, entries.dtype), np.empty(size + 2, np.int64)
    for number in range(offsets.size - 1):
        start, stop = offsets[number], offsets[number + 1]
        # Distances are seldom far from evenly spread, so most buckets get an entry or two.
        buckets = _into_buckets(entries, start, stop, spare, ends)
        for bucket in range(buckets):
            _merge_sort(entries, start + ends[bucket], start + ends[bucket + 1], spare)


@inline_without_refcounts
def _bucket(distance: float, least: float, scale: float, last: int) -> int:
    """It never falls as the distance grows, and is the last for NaN."""
    place = (distance - least) * scale
    return int(max(place, 0.0)) if place < last else last


@inline_without_refcounts
def _into_buckets(entries: Array, start: int, stop: int, spare: Array, ends: Array) -> int:
    """Orders a list by equal ranges of distance. Gives their number, with their ``ends``."""
    count, least, most = stop - start, np.inf, -np.inf
    for i in range(count):
        spare[i] = entries[start + i]
        if np.isfinite(spare[i].real):
            least, most = min(least, spare[i].real), max(most, spare[i].real)
    scale = count / (most - least)
    if not 0 < scale < np.inf:
        ends[0], ends[1] = 0, count
        return 1
    for bucket in range(count + 2):
        ends[bucket] = 0
    for i in range(count):
        ends[_bucket(spare[i].real, least, scale, count - 1) + 2] += 1
    for bucket in range(count):
        ends[bucket + 2] += ends[bucket + 1]
    for i in range(count):
        bucket = _bucket(spare[i].real, least, scale, count - 1) + 1
        entries[start + ends[bucket]] = spare[i]
        ends[bucket] += 1
    return count


@inline_without_refcounts
def _merge_sort(entries: Array, start: int, stop: int, spare: Array) -> None:
    width = 1
    while width < stop - start:
        for first in range(start, stop - width, 2 * width):
            _merge(entries, first, first + width, min(first + 2 * width, stop), spare)
        width *= 2


@inline_without_refcounts
def _merge(entries: Array, start: int, middle: int, stop: int, spare: Array) -> None:
    count = middle - start
    for i in range(count):
        spare[i] = entries[start + i]
    left, right = 0, middle
    for place in range(start, stop):
        if left == count:
            break
        if right < stop and before(entries[right], spare[left]):
            entries[place], right = entries[right], right + 1
        else:
            entries[place], left = spare[left], left + 1
