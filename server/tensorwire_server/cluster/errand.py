"""What the server sends to a worker."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.store.npy import Layout


@dataclass(frozen=True)
class Source:
    """One version of a tensor, as a file that the server and its workers all see."""

    path: Path
    layout: Layout
    rows: int
    modified_ns: int


@dataclass(frozen=True)
class Filter:
    """A search's ``mask`` and ``exclude`` for one shard."""

    # A bit for each row.
    mask: Array | None
    exclude: Array | None

    @classmethod
    def of(cls, shard: range, mask: Array | None, exclude: Array | None) -> "Filter":
        """``exclude`` is sorted."""
        if exclude is not None:
            first, last = np.searchsorted(exclude, [shard.start, shard.stop])
            exclude = exclude[first:last] - shard.start
        return cls(None if mask is None else np.packbits(mask[shard.start : shard.stop]), exclude)

    def fields(self, rows: int) -> dict[str, Array]:
        """As arguments of a search of the shard's ``rows`` rows."""
        mask = None if self.mask is None else np.unpackbits(self.mask, count=rows).view(np.bool_)
        both = {"mask": mask, "exclude": self.exclude}
        return {name: array for name, array in both.items() if array is not None}


@dataclass(frozen=True, kw_only=True)
class Errand:
    """One worker's part in the search for a block of queries."""

    source: Source
    # All that the worker is to hold, even those that this version of the tensor does not reach.
    shards: dict[range, Filter]
    # In a self-search, their row numbers.
    queries: Array | range
    metric: Metric
    # One or the other.
    k: int | None
    radius: float | None
