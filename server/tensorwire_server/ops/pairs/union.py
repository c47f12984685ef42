"""Disjoint sets of rows, as trees in an array of parents. A set's root is its lowest row."""

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array


@kernel(numba=".union_on_numba")
def unite(ctx: Context, parents: Array, a: Array, b: Array) -> None:
    """Joins the sets of each pair. A round hangs each root under the lowest that it meets."""
    while len(a):
        a, b = roots_of(parents, np.array([a, b]))
        apart = a != b
        a, b = np.maximum(a[apart], b[apart]), np.minimum(a[apart], b[apart])
        np.minimum.at(parents, a, b)


def roots_of(parents: Array, rows: Array) -> Array:
    """All the rows skip a parent at once, so a long path among them takes few steps."""
    found: Array = parents[rows]
    while ((above := parents[found]) != found).any():
        parents[rows] = found = above
    return found
