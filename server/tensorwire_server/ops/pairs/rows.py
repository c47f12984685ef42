"""What the ops need to know of their rows before they compare them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.attachments import Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import DevicePart, Part
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.distance.ranges import any_outside
from tensorwire_server.ops.search import bounds
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.request import Search

# Rows are read this many values at a time, whose temporaries are too small for a plan to count.
BLOCK_VALUES = 1 << 16
# A row is common if it is this often in a sample. The pairs of rarer ones are under 3% of all.
SAMPLE, MIN_REPEATS = 128, 4
# With fewer queries, looking for common rows would take longer than their pairs do.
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


def first_copies(ctx: Context, search: Search) -> Array | None:
    """For each row, the first eligible one with its bytes, if they are common, and else itself.

    The first can then stand for them all. None if a sample has no common row.
    """
    corpus = search.corpus
    if min(search.count, search.rows) < MIN_QUERIES or not 0 < search.features <= BLOCK_VALUES:
        return None
    eligible, size = search.filter.numbers(), BLOCK_VALUES // search.features
    picks = eligible[bounds.places(len(eligible), range(min(SAMPLE, 8 * size, len(eligible))))]
    values, repeats = np.unique(_as_bytes(corpus.read(picks)), return_counts=True)
    if not len(common := values[repeats >= MIN_REPEATS]):
        return None
    firsts, first_of = np.arange(search.rows), np.full(len(common), search.rows)
    for block in ctx.tiles(len(eligible), size):
        values = _as_bytes(corpus.read(eligible[block]))
        which = common.searchsorted(values).clip(max=len(common) - 1)
        equal = common[which] == values
        rows, which = eligible[block][equal], which[equal]
        np.minimum.at(first_of, which, rows)
        firsts[rows] = first_of[which]
    return firsts


def _as_bytes(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
