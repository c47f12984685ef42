"""Which rows of a corpus are eligible, for all queries alike."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.indices import check_row_numbers, row_numbers
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.rules import check_shape


@dataclass(frozen=True, eq=False)
class Filter:
    """Of ``rows`` rows, those that ``mask`` marks and ``include`` lists, and ``exclude`` does not.

    Filters made of the same stored tensors are equal, which is known as soon as a call is planned.
    To ask which rows are eligible, first take it `evaluated`.
    """

    rows: int
    mask: Operand | None = None
    include: Operand | None = None
    exclude: Operand | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Filter) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> Hashable:
        return self.rows, *(each and (each.stored or each) for each in self._operands)

    @property
    def _operands(self) -> tuple[Operand | None, ...]:
        return self.mask, self.include, self.exclude

    @property
    def absent(self) -> bool:
        return not any(self._operands)

    @property
    def stored(self) -> bool:
        """Whether none of it came with the call, so that other calls can have the same."""
        return all(each.stored for each in self._operands if each)

    @property
    def scratch(self) -> int:
        """A flag for each row, and each list as int64 while it is sorted and cut."""
        listed = sum(each.size for each in (self.include, self.exclude) if each)
        return 40 * listed + (2 * self.rows if self.mask else 0)

    def check_shapes(self) -> None:
        if self.mask is not None:
            check_shape("mask", self.mask, (self.rows,))
            if self.mask.dtype.kind != "b" and self.rows:
                raise InvalidArgumentError(f"mask must hold booleans, got {self.mask.dtype}")
        for name, listed in (("include", self.include), ("exclude", self.exclude)):
            if listed is not None:
                check_row_numbers(name, listed)
                if listed.ndim > 1:
                    raise InvalidArgumentError(
                        f"{name} must be a list of row numbers, got shape {listed.shape}"
                    )

    def evaluated(self) -> "Filter":
        """The same rows as one mask, or one sorted list of distinct rows. Checks the values."""
        if self.absent:
            return self
        mask = self.mask.host.astype(bool, copy=False) if self.mask else None
        exclude = self._sorted("exclude", self.exclude) if self.exclude else None
        if self.include is not None:
            include = self._sorted("include", self.include)
            if exclude is not None:
                include = include[~_among(include, exclude)]
            return _of(self.rows, include=include if mask is None else include[mask[include]])
        if exclude is None or not len(exclude):
            return _of(self.rows, mask=mask)
        if mask is None:
            return _of(self.rows, exclude=exclude)
        mask = mask.copy()
        mask[exclude] = False
        return _of(self.rows, mask=mask)

    def _sorted(self, name: str, listed: Operand) -> Array:
        rows = row_numbers(name, listed.host, self.rows).ravel()
        if (rows[1:] > rows[:-1]).all():
            return rows
        rows = np.sort(rows)
        distinct: Array = rows[np.append(True, rows[1:] > rows[:-1])]
        return distinct

    @cached_property
    def count(self) -> int:
        """The number of eligible rows."""
        if self.mask:
            return int(np.count_nonzero(self.mask.host))
        if self.include:
            return self.include.size
        return self.rows - (self.exclude.size if self.exclude else 0)

    def flags(self) -> Array | None:
        """A boolean for each row, or None if there is no filter."""
        listed = self.include or self.exclude
        if listed is None:
            return self.mask.host if self.mask else None
        flags = np.full(self.rows, listed is self.exclude)
        flags[listed.host] = listed is self.include
        return flags

    def bits(self) -> Array:
        """A bit for each row, from the lowest bit of the first byte on."""
        flags = self.flags()
        return np.packbits(np.ones(self.rows, bool) if flags is None else flags, bitorder="little")

    def numbers(self) -> Array:
        """The eligible rows, in order."""
        if self.include:
            return self.include.host
        flags = self.flags()
        return np.arange(self.rows) if flags is None else np.flatnonzero(flags)

    def admits(self, rows: Array) -> Array:
        """Whether each of ``rows`` is eligible."""
        if self.include:
            return _among(rows, self.include.host)
        if self.exclude:
            return ~_among(rows, self.exclude.host)
        return self.mask.host[rows] if self.mask else np.ones(rows.shape, bool)

    def cut(self, rows: slice) -> "Filter":
        """For a range of the rows, numbered from its first."""
        if rows.stop - rows.start == self.rows:
            return self

        def between(listed: Operand) -> Array:
            first, last = np.searchsorted(listed.host, [rows.start, rows.stop])
            shifted: Array = listed.host[first:last] - rows.start
            return shifted

        return _of(
            rows.stop - rows.start,
            mask=self.mask.host[rows] if self.mask else None,
            include=between(self.include) if self.include else None,
            exclude=between(self.exclude) if self.exclude else None,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A mask travels to a worker as bits."""
        lists = (each and each.host for each in (self.include, self.exclude))
        return _unpacked, (self.rows, self.mask and self.bits(), *lists)


def _of(rows: int, **arrays: Array | None) -> Filter:
    return Filter(rows, **{name: Operand.of(a) for name, a in arrays.items() if a is not None})


def _unpacked(
    rows: int, bits: Array | None, include: Array | None, exclude: Array | None
) -> Filter:
    mask = None if bits is None else np.unpackbits(bits, count=rows, bitorder="little").view(bool)
    return _of(rows, mask=mask, include=include, exclude=exclude)


def _among(rows: Array, ordered: Array) -> Array:
    found: Array = np.searchsorted(ordered, rows, "right") > np.searchsorted(ordered, rows)
    return found
