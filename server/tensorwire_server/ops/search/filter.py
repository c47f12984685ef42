"""Which rows of a corpus are eligible, for all queries alike."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tensorwire_server.core.indices import row_numbers
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Array

# Up to this size, the filter that admits every row is kept, and with it under 1 MiB of `orders`.
MAX_REMEMBERED_ROWS = 1 << 20


@dataclass(frozen=True, eq=False)
class Filter:
    """Of ``rows`` rows, those that a mask marks, or that one sorted list includes or excludes."""

    rows: int
    mask: Array | None = None
    include: Array | None = None
    exclude: Array | None = None
    # The orders in which scans have visited the eligible rows, for the next scan to use.
    orders: dict[int, Any] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of_all(rows: int) -> "Filter":
        return _remembered(rows) if rows <= MAX_REMEMBERED_ROWS else Filter(rows)

    @staticmethod
    def of_sorted(rows: int, listed: Array) -> "Filter":
        """Some distinct rows, in whichever form is the smallest."""
        if len(listed) == rows:
            return Filter.of_all(rows)
        few = Filter(rows, include=listed)
        return few if listed.nbytes < rows else Filter(rows, few.flags())

    @staticmethod
    def of(rows: int, mask: Array | None, include: Array | None, exclude: Array | None) -> "Filter":
        """The rows that pass all three, as a caller gave them. Checks the values."""
        mask = None if mask is None else mask.astype(bool, copy=False)
        exclude = None if exclude is None else _sorted("exclude", exclude, rows)
        if include is not None:
            listed = _sorted("include", include, rows)
            if exclude is not None:
                listed = listed[~_among(listed, exclude)]
            return Filter(rows, include=listed if mask is None else listed[mask[listed]])
        if exclude is None or not len(exclude):
            return Filter(rows, mask)
        if mask is None:
            return Filter(rows, exclude=exclude)
        mask = mask.copy()
        mask[exclude] = False
        return Filter(rows, mask)

    @property
    def absent(self) -> bool:
        return self.mask is None and self.include is None and self.exclude is None

    @cached_property
    def count(self) -> int:
        """The number of eligible rows."""
        if self.mask is not None:
            return int(np.count_nonzero(self.mask))
        if self.include is not None:
            return len(self.include)
        return self.rows - (0 if self.exclude is None else len(self.exclude))

    def flags(self) -> Array | None:
        """A boolean for each row, or None if there is no filter."""
        listed = self.exclude if self.include is None else self.include
        if listed is None:
            return self.mask
        flags = np.full(self.rows, listed is self.exclude)
        flags[listed] = listed is self.include
        return flags

    def bits(self) -> Array:
        """A bit for each row, from the lowest bit of the first byte on."""
        flags = self.flags()
        return np.packbits(np.ones(self.rows, bool) if flags is None else flags, bitorder="little")

    def numbers(self) -> Array:
        """The eligible rows, in order."""
        if self.include is not None:
            return self.include
        flags = self.flags()
        return np.arange(self.rows) if flags is None else np.flatnonzero(flags)

    def admits(self, rows: Array) -> Array:
        """Whether each of ``rows`` is eligible."""
        if self.include is not None:
            return _among(rows, self.include)
        if self.exclude is not None:
            return ~_among(rows, self.exclude)
        return np.ones(rows.shape, bool) if self.mask is None else self.mask[rows]

    def cut(self, rows: slice) -> "Filter":
        """For a range of the rows, numbered from its first."""
        if rows.stop - rows.start == self.rows:
            return self

        def between(listed: Array | None) -> Array | None:
            if listed is None:
                return None
            first, last = np.searchsorted(listed, [rows.start, rows.stop])
            shifted: Array = listed[first:last] - rows.start
            return shifted

        mask = None if self.mask is None else self.mask[rows]
        return Filter(rows.stop - rows.start, mask, between(self.include), between(self.exclude))

    def __reduce__(self) -> tuple[Any, ...]:
        """A mask travels to a worker as bits."""
        bits = None if self.mask is None else self.bits()
        return _unpacked, (self.rows, bits, self.include, self.exclude)


_remembered = lru_cache(maxsize=8)(Filter)


class FixedMask(HostPart):
    """A mask that never changes, so that what a search works out from it can be kept with it."""

    @cached_property
    def filter(self) -> Filter:
        return Filter(len(self.array), self.array)


def _unpacked(
    rows: int, bits: Array | None, include: Array | None, exclude: Array | None
) -> Filter:
    mask = None if bits is None else np.unpackbits(bits, count=rows, bitorder="little").view(bool)
    return Filter(rows, mask, include, exclude)


def _sorted(name: str, listed: Array, count: int) -> Array:
    rows = row_numbers(name, listed, count).ravel()
    if (rows[1:] > rows[:-1]).all():
        return rows
    rows = np.sort(rows)
    distinct: Array = rows[np.append(True, rows[1:] > rows[:-1])]
    return distinct


def _among(rows: Array, ordered: Array) -> Array:
    found: Array = np.searchsorted(ordered, rows, "right") > np.searchsorted(ordered, rows)
    return found
