"""What a value takes in Arrow: a width that its type fixes, and the bytes of its text or items."""

import itertools

import numpy as np
import pyarrow as pa

from tensorwire_server.core.spec import Array

_OFFSET_BYTES = 4
_ALL = slice(None)


def varies(kind: pa.DataType) -> bool:
    """Whether it is text or a list."""
    return bool(kind.num_buffers == 3 or kind.num_fields)


def width(kind: pa.DataType) -> int:
    """That of a number or an offset. A boolean counts as a byte."""
    if varies(kind):
        return _OFFSET_BYTES
    return 0 if pa.types.is_null(kind) else -(-int(kind.bit_width) // 8)


def value_bytes(values: pa.Array, rows: slice | Array = _ALL) -> Array:
    """The bytes of each text or list in ``rows``, with the width of each item. Others count 0."""
    if not (len(values) and varies(values.type)):
        return np.zeros(len(values), np.int64)[rows]
    offsets = _offsets(values)
    starts, stops = offsets[:-1][rows], offsets[1:][rows]
    sizes: Array = (stops - starts).astype(np.int64)
    if values.type.num_fields:
        items = values.values
        sizes *= width(items.type)
        if len(items) and varies(items.type):
            sizes += (inner := _offsets(items))[stops] - inner[starts]
    return sizes


def cut(sizes: Array, most: int) -> list[slice]:
    """Runs of items that each take less than ``most`` beside their first."""
    ends = np.flatnonzero(np.diff(sizes.cumsum() // most)) + 1
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist(), len(sizes)])))


def _offsets(values: pa.Array) -> Array:
    skipped = _OFFSET_BYTES * values.offset
    return np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, skipped)
