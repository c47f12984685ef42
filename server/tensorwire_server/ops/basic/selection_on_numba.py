"""Keeps the best values of a row in a heap, and skips whole vectors that cannot enter it."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.basic import selection
from tensorwire_server.ops.rules import INT64, float_type

LANES = 32
# A larger heap that takes in much of its row is slower than sorting the row.
SMALL_HEAP = 64


@overrides(selection.best_of_rows)
def best_of_rows(ctx: Context, rows: Array, k: int, largest: bool) -> tuple[Array, Array]:
    sorts_faster = k > SMALL_HEAP and selection.SHRINKAGE * k > rows.shape[1]
    # No float type holds every 64-bit integer.
    if sorts_faster or (rows.dtype.kind != "f" and rows.itemsize == 8):
        return selection.best_of_rows.default(ctx, rows, k, largest)
    floats = rows.astype(float_type(Spec(rows.shape, rows.dtype)), copy=False)
    values, places = np.empty((len(rows), k), floats.dtype), np.empty((len(rows), k), INT64)
    _select(floats, floats.dtype.type(-1 if largest else 1), values, places)
    return values.astype(rows.dtype, copy=False), places


@inline
def _after(key: float, place: int, other_key: float, other_place: int) -> bool:
    return (key > other_key) | ((key == other_key) & (place > other_place))


@inline
def _sift_down(keys: Array, places: Array, size: int, at: int, key: float, place: int) -> None:
    """Puts an entry at or below ``at``, in a heap whose root is its worst."""
    while 2 * at + 1 < size:
        child = 2 * at + 1
        other = min(child + 1, size - 1)
        child += _after(keys[other], places[other], keys[child], places[child])
        if _after(key, place, keys[child], places[child]):
            break
        keys[at], places[at], at = keys[child], places[child], child
    keys[at], places[at] = key, place


@jit
def _select(x: Array, sign: float, values: Array, all_places: Array) -> None:
    (rows, count), k = x.shape, values.shape[1]
    keys, places = np.empty(k, x.dtype), np.empty(k, np.int64)
    for row in range(rows):
        size = j = 0
        while size < k and j < count:
            keys[size], places[size] = sign * x[row, j], j
            size += not np.isnan(x[row, j])
            j += 1
        for at in range(size // 2 - 1, -1, -1):
            _sift_down(keys, places, size, at, keys[at], places[at])

        for start in range(j, count, LANES):
            vector = sign * simd.load_first(x, row * count + start, count - start, LANES)
            better = np.int64(simd.mask_bits(vector < keys[0]))
            while better:
                column = start + trailing_zeros(better)
                better &= better - 1
                if column < count and sign * x[row, column] < keys[0]:
                    _sift_down(keys, places, k, 0, sign * x[row, column], column)

        for last in range(size - 1, -1, -1):
            all_places[row, last] = places[0]
            _sift_down(keys, places, last, 0, keys[last], places[last])
        for column in range(count if size < k else 0):
            if size < k and np.isnan(x[row, column]):
                all_places[row, size] = column
                size += 1
        for at in range(k):
            values[row, at] = x[row, all_places[row, at]]
