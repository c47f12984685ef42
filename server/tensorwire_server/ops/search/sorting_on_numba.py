"""The two inner loops of sorting."""

import numpy as np

from tensorwire_server.backends.cpu.jit import inline, jit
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
    _merge_sort(entries, offsets)


@inline
def before(a: complex, b: complex) -> bool:
    """The order of entries. It has no branches, since no processor could predict them."""
    x, y = a.real, b.real
    nearer = (not x >= y) & (x == x)
    tied = (x == y) | ((x != x) & (y != y))
    return nearer | (tied & (a.imag < b.imag))


@jit
def _deal(queries: Array, rows: Array, distances: Array, places: Array, entries: Array) -> None:
    for i in range(queries.size):
        entries[places[queries[i]]] = complex(distances[i], rows[i])
        places[queries[i]] += 1


@jit
def _merge_sort(entries: Array, offsets: Array) -> None:
    spare = np.empty(offsets[-1] - offsets[0], entries.dtype)
    for number in range(offsets.size - 1):
        own = entries[offsets[number] : offsets[number + 1]]
        source, target, width, swapped = own, spare, 1, False
        while width < own.size:
            for start in range(0, own.size, 2 * width):
                middle, stop = min(start + width, own.size), min(start + 2 * width, own.size)
                _merge(source, start, middle, stop, target)
            source, target, width, swapped = target, source, 2 * width, not swapped
        for i in range(own.size if swapped else 0):
            own[i] = spare[i]


@inline
def _merge(source: Array, start: int, middle: int, stop: int, target: Array) -> None:
    left, right, place = start, middle, start
    while left < middle and right < stop:
        from_right = before(source[right], source[left])
        target[place] = source[left + from_right * (right - left)]
        left, right, place = left + 1 - from_right, right + from_right, place + 1
    rest = left if left < middle else right
    for i in range(stop - place):
        target[place + i] = source[rest + i]
