"""The order in which a sweep visits the corpus, and the lists that pass between its steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.sizes import BATCH_PAIRS, PANEL, STRIP_PAIRS, STRIP_VALUES

# Panels are visited in runs of neighbours, which memory streams at full speed.
RUN = 16
# Making the order is a twentieth of a single query. Up to this size, it takes under 1 MiB to keep.
MAX_REMEMBERED_ROWS = 1 << 20
_GOLDEN = (math.sqrt(5) - 1) / 2
_LANES = np.arange(PANEL)


class Pairs(NamedTuple):
    """Queries, numbered within their block, and a row of the corpus for each. Both are int64."""

    queries: Array
    rows: Array


class Scored(NamedTuple):
    """Pairs with their distances: rounded to the result type, and held as float64."""

    queries: Array
    rows: Array
    distances: Array

    @classmethod
    def joined(cls, parts: list[Scored]) -> Scored:
        none = cls(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))

    def at(self, where: Array | slice) -> Scored:
        return Scored(self.queries[where], self.rows[where], self.distances[where])


class Tile(NamedTuple):
    """Some panels by number, each with a uint16 that has a bit set for each eligible row."""

    panels: Array
    eligible: Array

    def cut(self, start: int, stop: int) -> Tile:
        return Tile(self.panels[start:stop], self.eligible[start:stop])

    def rows(self) -> Array:
        bits = np.unpackbits(self.eligible.view(np.uint8), bitorder="little").view(bool)
        rows: Array = (self.panels[:, None] * PANEL + _LANES).ravel()[bits]
        return rows

    def strips(self, queries: int, features: int) -> Iterator[Array]:
        """The eligible rows, in pieces small enough to convert."""
        rows = self.rows()
        size = max(min(STRIP_VALUES // max(features, 1), STRIP_PAIRS // queries), 1)
        return (rows[start : start + size] for start in range(0, len(rows), size))


def visiting_order(rows: int, keep: Array | None) -> Tile:
    """Every panel with an eligible row, ordered so that each prefix is spread over the corpus.

    Corpora often come sorted, by time or topic. Read from the front, every tile could then be
    nearer than all before it, and no screen would drop a row.
    """
    if keep is None and rows <= MAX_REMEMBERED_ROWS:
        return _whole_order(rows)
    return _order(rows, keep)


@functools.lru_cache(maxsize=4)
def _whole_order(rows: int) -> Tile:
    return _order(rows, None)


def _order(rows: int, keep: Array | None) -> Tile:
    runs = -(-rows // (RUN * PANEL))
    bits = np.packbits(np.ones(rows, bool) if keep is None else keep, bitorder="little")
    eligible = np.zeros((runs, RUN), np.uint16)
    eligible.view(np.uint8).ravel()[: len(bits)] = bits
    stride = int(runs * _GOLDEN)
    while math.gcd(stride, runs) != 1:
        stride += 1
    order = np.arange(runs) * stride % runs
    panels = (order[:, None] * RUN + np.arange(RUN)).ravel()
    lanes = eligible.take(order, axis=0).ravel()
    wanted = lanes != 0
    return Tile(panels[wanted], lanes[wanted])


def marked_pairs(marks: Array, rows: Array) -> Iterator[Pairs]:
    """Lists the true entries of ``marks``, which has a line for each of ``rows``."""
    queries = marks.shape[1]
    lines = len(rows) if np.count_nonzero(marks) <= BATCH_PAIRS else BATCH_PAIRS // queries
    for start in range(0, len(rows), lines):
        line, query = np.divmod(np.flatnonzero(marks[start : start + lines]), queries)
        yield Pairs(query, rows[start + line])
