"""Rows that have the same value of a field: the best of each group, and how many each has."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire_server.collection.ledger.column import Column
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array

# Counting a value takes it a few times over, and beside that its counts and a place in a table.
_COUNTING_COPIES, _COUNTED_VALUE_BYTES = 4, 96


class Groups:
    """Keeps ``size`` rows for each value of a column. A null is a group of its own."""

    def __init__(self, column: Column, size: int) -> None:
        self.column, self.size = column, size

    def scratch(self, rows: int) -> int:
        return _COUNTING_COPIES * min(rows * self.column.largest, self.column.nbytes)

    def places(self, slots: Array) -> Array:
        """For each slot, how many of its group come before it."""
        encoded = _comparable(self.column.take(slots)).dictionary_encode()
        numbers = encoded.indices.to_numpy(zero_copy_only=False)  # With NaN for a null.
        order = numbers.argsort(kind="stable")
        ordered, places = numbers[order], np.empty(len(slots), np.int64)
        places[order] = np.arange(len(slots)) - ordered.searchsorted(ordered)
        if encoded.null_count:
            places[np.isnan(numbers)] = 0
        return places

    def last_of_own_group(self, ctx: Context, kept: Array, slots: Array) -> Array:
        """For each of the ascending ``slots``: where in ``kept`` its group is full, or else -1."""
        (lasts,) = np.nonzero(self.places(kept) == self.size - 1)
        full = _comparable(self.column.take(kept[lasts]))
        lasts, places = np.append(lasts, -1), np.full(len(slots), -1)
        # Each look-up hashes all of `full` again, so it is given at least as much to look up.
        for batch in self._batches(slots, full.nbytes):
            ctx.check()
            values = _comparable(pa.chunked_array([each for _, each in batch]))
            groups = lasts[pc.index_in(values, full, skip_nulls=True).fill_null(-1).to_numpy()]
            done = 0
            for own, each in batch:
                places[own] = groups[done : (done := done + len(each))]
        return places

    def _batches(self, slots: Array, nbytes: int) -> Iterator[list[tuple[Array | slice, pa.Array]]]:
        """Places among ``slots`` with their values, from pieces that have ``nbytes`` together."""
        batch: list[tuple[Array | slice, pa.Array]] = []
        size = 0
        for found in self.column.selections(slots):
            batch.append((found.places, values := found.values))
            if (size := size + values.nbytes) >= nbytes:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def value_counts(ctx: Context, column: Column, slots: Array) -> tuple[pa.Array, Array]:
    """The values of ascending slots and how many have each: commonest first, then smallest."""
    is_list = pa.types.is_list(column.kind)
    listed = [pa.nulls(0, column.kind.value_type if is_list else column.kind)]
    counted = [np.empty(0, np.int64)]
    for found in column.selections(slots):
        ctx.check()
        rows = found.values
        encoded = _comparable(rows.flatten() if is_list else rows.drop_null()).dictionary_encode()
        distinct, numbers = encoded.dictionary, encoded.indices.to_numpy()
        if is_list:  # An item that one row repeats counts once.
            numbers = (
                np.unique(pc.list_parent_indices(rows).to_numpy() << 32 | numbers) & 0xFFFFFFFF
            )
        ctx.host_claim.grow(
            _COUNTING_COPIES * distinct.nbytes + _COUNTED_VALUE_BYTES * len(distinct)
        )
        listed.append(distinct)
        counted.append(np.bincount(numbers))
    if not sum(map(len, listed)):
        return listed[0], counted[0]
    encoded = pa.concat_arrays(listed).dictionary_encode()
    counts = np.bincount(encoded.indices.to_numpy(), np.concatenate(counted)).astype(np.int64)
    ctx.check()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    order = order[np.argsort(-counts[order], kind="stable")]
    return encoded.dictionary.take(order), counts[order]


def _comparable(values: pa.Array) -> pa.Array:
    """Arrow hashes a float's bits, which differ between the two zeros, and among NaNs."""
    if values.type != pa.float64():
        return values
    return pc.if_else(pc.is_nan(values), math.nan, pc.add(values, 0.0))
