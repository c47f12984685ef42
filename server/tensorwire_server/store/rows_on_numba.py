"""Adds to rows of floats in one pass, with no copy of the values."""

import numpy as np

from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.store import rows

# The elements of the rows in one tile: well under a millisecond, unless rows repeat.
TILE = 1 << 18


@overrides(rows.sums)
def sums(ctx: Context, matrix: Array, places: Array, update: rows.Update, scale: float) -> Array:
    if update.values.dtype == matrix.dtype and matrix.dtype in (np.float32, np.float64):
        out = np.empty((len(places), matrix.shape[1]), matrix.dtype)

        def add(tile: slice) -> bool:
            starts = update.starts[tile.start : tile.stop + 1]
            terms = update.values, update.sources, starts
            return _add(matrix, places[tile], *terms, scale, out[tile])

        if all(ctx.parallel(len(places), max(TILE // matrix.shape[1], 1), add)):
            return out
    # Array code also tells a sum that overflowed from one that had an infinite term.
    return rows.sums.default(ctx, matrix, places, update, scale)


@jit
def _add(
    matrix: Array,
    places: Array,
    values: Array,
    sources: Array,
    starts: Array,
    scale: float,
    out: Array,
) -> bool:
    """Gives whether every sum is finite."""
    width = matrix.shape[1]
    total = np.empty(width)
    not_finite = 0
    for i in range(places.size):
        old, new, term = matrix[places[i]], out[i], values[sources[starts[i]]]
        for j in range(width):
            total[j] = term[j]
        for source in sources[starts[i] + 1 : starts[i + 1]]:
            term = values[source]
            for j in range(width):
                total[j] += term[j]
        for j in range(width):
            new[j] = total[j] * scale + old[j]
            not_finite += not abs(new[j]) < np.inf
    return not_finite == 0
