"""Joins the answers for parts of a corpus into the answer for all of them.

A distance depends on its query and its row alone, and the order is total: by distance with NaN
last, then by index. So the result is the same however the corpus was cut.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorwire_server.core.spec import Array

# The memory that joining takes, as a multiple of the parts': they, their join, and its sorting.
MERGE_FACTOR = 6


class Found(NamedTuple):
    """Rows found for a block of queries: ``counts[0]`` for the first query, and so on."""

    distances: Array
    indices: Array
    counts: Array

    def queries(self) -> Array:
        """Whose each entry is."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def without(self, dropped: Array) -> "Found":
        lost = np.bincount(self.queries()[dropped], minlength=len(self.counts))
        return Found(self.distances[~dropped], self.indices[~dropped], self.counts - lost)

    def first(self, k: int) -> "Found":
        """At most ``k`` entries of each query."""
        starts = np.cumsum(self.counts) - self.counts
        return self.without(np.arange(len(self.indices)) >= np.repeat(starts + k, self.counts))


def merged(parts: Sequence[Found], k: int | None) -> Found:
    """All entries in order, or only each query's best ``k``."""
    if len(parts) == 1:
        return parts[0]
    distances = np.concatenate([part.distances for part in parts])
    indices = np.concatenate([part.indices for part in parts])
    counts = np.sum([part.counts for part in parts], axis=0)
    order = np.lexsort((indices, distances, np.concatenate([part.queries() for part in parts])))
    found = Found(distances[order], indices[order], counts)
    return found if k is None else found.first(k)
