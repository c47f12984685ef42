"""Gets the scattered rows that a screen has let through, wherever their part lies."""

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.parts import Part
from tensorwire_server.core.spec import Array


def fetched(ctx: Context, part: Part, rows: Array) -> tuple[Array, Array]:
    """A matrix in memory that has ``rows``, and the place of each in it."""
    if part.in_memory:
        return part.read(), rows
    # A screen lists the pairs of one row together, so it is read once for them all.
    new = np.append(True, rows[1:] != rows[:-1])
    return from_file(ctx, part, rows[new]), new.cumsum() - 1


@kernel(numba=".fetch_on_numba")
def from_file(ctx: Context, part: Part, rows: Array) -> Array:
    return part.read(rows)
