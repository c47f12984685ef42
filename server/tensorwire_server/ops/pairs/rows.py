"""What the ops need to know of their rows before they compare them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.attachments import Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import DevicePart, Part
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.distance.ranges import any_outside
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.found import NO_ROW
from tensorwire_server.ops.search.request import Search

# Rows are read this many values at a time, whose temporaries are too small for a plan to count.
BLOCK_VALUES = 1 << 16
# A sample of 2 √Q rows has so many repeats once copies bring the queries a few pairs for each row.
MIN_REPEATS = 8
# With fewer queries, looking for copies would take longer than their pairs do.
MIN_QUERIES = 1024


def check_finite(ctx: Context, name: str, part: Part, used: Filter | None = None) -> None:
    """Rows that are not ``used`` may hold anything, as a collection's deleted ones do."""
    try:
        _check_all(ctx, name, part)
    except InvalidArgumentError:
        if used is None:
            raise
        _FiniteCheck(name).fill(ctx, part, used.numbers())


def _check_all(ctx: Context, name: str, part: Part) -> None:
    """A stored row is read again only after it has been written."""
    check = _FiniteCheck(name)
    if isinstance(part, DevicePart) and part.dtype.char in "fd":
        limits = [(part.array, 0.0, float(np.finfo(part.dtype).max))]
        if not any_outside(ctx, limits):  # They come to the host only to name the bad one.
            return
    if part.dtype.kind == "f" and part.size and part.attachment(ctx, check) is None:
        check.fill(ctx, part, slice(0, part.shape[0]))


@dataclass(frozen=True)
class _FiniteCheck:
    """An attachment, and its recipe, that holds nothing: a row counts as filled once it passes."""

    name: str

    def nbytes(self, spec: Spec, capacity: int) -> int:
        return 0

    def allocate(self, ctx: Context, part: Source, capacity: int) -> Self:
        return self

    def fill(self, ctx: Context, part: Source, rows: slice | NDArray[np.int64]) -> None:
        listed = range(part.shape[0])[rows] if isinstance(rows, slice) else rows
        for block in ctx.tiles(len(listed), BLOCK_VALUES // part.shape[1] + 1):
            some = listed[block]
            values = part.read(slice(some.start, some.stop) if isinstance(some, range) else some)
            if not (finite := np.isfinite(values)).all():
                row, feature = np.argwhere(~finite)[0]
                raise InvalidArgumentError(
                    f"{self.name} must be finite, got {values[row, feature]} in row {some[row]}"
                )


def has_copies(ctx: Context, search: Search) -> bool:
    """Whether the pairs among equal rows seem to be worth a pass over the eligible ones."""
    if min(search.count, search.filter.count) < MIN_QUERIES or not search.features:
        return False
    eligible, rng = search.filter.numbers(), np.random.default_rng(0)
    # At random, since even steps would pass over runs of copies.
    picks = rng.choice(eligible, min(2 * math.isqrt(search.count), len(eligible)), replace=False)
    factors = _factors(rng, search)
    hashes = [_hashes(values, factors) for _, values in _blocks(ctx, search, np.sort(picks))]
    return len(picks) - len(np.unique(np.concatenate(hashes))) >= MIN_REPEATS


def without_zeros(ctx: Context, search: Search) -> Search:
    """By cosine, a row of zeros is at 1 from every row. No screen can tell that of its copies."""
    assert search.limits is not None
    if search.metric.name != "cosine" or (search.limits >= 1).any():
        return search
    mask = np.zeros(search.rows, bool)
    for rows, values in _blocks(ctx, search, search.filter.numbers()):
        mask[rows] = values.any(axis=1)
    return replace(search, filter=Filter.of_sorted(search.rows, np.flatnonzero(mask)))


def first_copies(ctx: Context, search: Search) -> Array:
    """For each eligible row the first such with its bytes, which can stand for it. Others stay.

    A slot of a hash table goes to the first row that asks for it. Those that differ from that row
    try again in a new table, which leaves ever fewer.
    """
    firsts, left, rng = np.arange(search.rows), search.filter.numbers(), np.random.default_rng(0)
    while len(left):
        owners, factors, lost = np.full(search.filter.count, NO_ROW), _factors(rng, search), []
        for rows, values in _blocks(ctx, search, left):
            slots = _hashes(values, factors) % len(owners)
            np.minimum.at(owners, slots, rows)
            later = owners[slots] < rows
            rows, earlier = rows[later], owners[slots[later]]
            equal = (_words(values[later]) == _words(search.corpus.read(earlier))).all(axis=1)
            firsts[rows[equal]] = earlier[equal]
            lost.append(rows[~equal])
        left = np.concatenate(lost)
    return firsts


def _blocks(ctx: Context, search: Search, rows: Array) -> Iterator[tuple[Array, Array]]:
    """Some of the rows at a time, with their values."""
    for block in ctx.tiles(len(rows), BLOCK_VALUES // (search.features + 8) + 1):
        yield rows[block], search.corpus.read(rows[block])


def _words(values: Array) -> Array:
    """Of at most 32 bits, so that each bit has a say in a hash."""
    return np.ascontiguousarray(values).view(f"u{min(values.itemsize, 4)}")


def _factors(rng: np.random.Generator, search: Search) -> Array:
    """One for each of a row's words."""
    words = search.features * -(-search.corpus.dtype.itemsize // 4)
    return rng.integers(1 << 64, size=words, dtype=np.uint64)


def _hashes(values: Array, factors: Array) -> Array:
    """By multiply-shift, to 32 bits."""
    sums: Array = np.einsum("ij,j->i", _words(values), factors)
    return (sums >> 32).view(np.int64)
