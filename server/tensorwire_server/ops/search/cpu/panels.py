"""The order in which a scan visits the rows, and the pairs that a screen lets through."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.sizes import PANEL, Sizes

# This many neighbouring panels are visited together, which memory streams at full speed.
NEIGHBOURS = 16
# Rows of packed bits are short, so more must go together for that, as far as leaves enough runs.
BIT_NEIGHBOURS, MIN_BIT_RUNS = 256, 128
# A list with fewer of the rows is visited as it is, so that it costs only its own rows.
SHORT_LIST_ONE_IN = 64
_GOLDEN = (math.sqrt(5) - 1) / 2
_LANES = np.arange(PANEL)


class Pairs(NamedTuple):
    """Queries, numbered within their block, and a row of the part for each. Both are int64."""

    queries: Array
    rows: Array

    def at(self, where: Array) -> Pairs:
        return Pairs(self.queries[where], self.rows[where])


class Panels(NamedTuple):
    """Some panels by number, each with a uint16 that has a bit set for each eligible row."""

    numbers: Array
    eligible: Array

    def cut(self, start: int, stop: int) -> Panels:
        return Panels(self.numbers[start:stop], self.eligible[start:stop])

    def rows(self) -> Array:
        bits = np.unpackbits(self.eligible.view(np.uint8), bitorder="little").view(bool)
        rows: Array = (self.numbers[:, None] * PANEL + _LANES).ravel()[bits]
        return rows

    def strips(self, sizes: Sizes, queries: int, features: int) -> Iterator[Array]:
        """The eligible rows, in pieces small enough to convert."""
        rows = self.rows()
        size = max(min(sizes.strip_values // max(features, 1), sizes.strip_pairs // queries), 1)
        return (rows[start : start + size] for start in range(0, len(rows), size))


def visiting_order(eligible: Filter, of_bits: bool = False) -> Panels:
    """Every panel with an eligible row, ordered so that each prefix is spread over the rows.

    Corpora often come sorted, by time or topic. Read from the front, every tile could then be
    nearer than all before it, and no screen would drop a row.
    """
    neighbours = NEIGHBOURS
    if of_bits:
        neighbours = min(max(eligible.rows // (MIN_BIT_RUNS * PANEL), NEIGHBOURS), BIT_NEIGHBOURS)
    if (order := eligible.orders.get(neighbours)) is None:
        order = eligible.orders[neighbours] = _order(eligible, neighbours)
    return order


def spread(count: int) -> Array:
    """``range(count)`` in steps of the golden ratio, which fall in with no period of the rows."""
    stride = int(count * _GOLDEN)
    while math.gcd(stride, count) != 1:
        stride += 1
    return np.arange(count) * stride % count


def _order(eligible: Filter, neighbours: int) -> Panels:
    if (rows := eligible.include) is not None and len(rows) * SHORT_LIST_ONE_IN < eligible.rows:
        firsts = np.flatnonzero(np.diff(rows // PANEL, prepend=-1))
        lanes = np.add.reduceat(1 << rows % PANEL, firsts).astype(np.uint16)
        return Panels(rows[firsts] // PANEL, lanes)
    bits, order = eligible.bits(), spread(-(-eligible.rows // (neighbours * PANEL)))
    words = np.zeros((len(order), neighbours), np.uint16)
    words.view(np.uint8).ravel()[: len(bits)] = bits
    numbers = (order[:, None] * neighbours + np.arange(neighbours)).ravel()
    lanes = words.take(order, axis=0).ravel()
    wanted = lanes != 0
    return Panels(numbers[wanted], lanes[wanted])


def marked_pairs(marks: Array, rows: Array, most: int) -> Iterator[Pairs]:
    """The true entries of ``marks``, which has a line for each of ``rows``, ``most`` at a time."""
    queries = marks.shape[1]
    lines = len(rows) if np.count_nonzero(marks) <= most else most // queries
    for start in range(0, len(rows), lines):
        line, query = np.divmod(np.flatnonzero(marks[start : start + lines]), queries)
        yield Pairs(query, rows[start + line])
