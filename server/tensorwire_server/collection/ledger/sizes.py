"""What a row takes in the log: a width that the types fix, and the bytes of its own values."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tensorwire_server.core.spec import Array

_OFFSET_BITS = 32


def width(types: Iterable[pa.DataType]) -> int:
    """For each column a number or an offset, and a bit for nulls."""
    bits = [
        1 + (_OFFSET_BITS if _varies(kind) else kind.bit_width)
        for kind in types
        if kind != pa.null()
    ]
    return -(-sum(bits) // 8)


def value_bytes(values: pa.Array) -> Array:
    """The bytes of each string or list, with 4 for each item of a list. Other values count 0."""
    if not (len(values) and _varies(values.type)):
        return np.zeros(len(values), np.int64)
    offsets = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
    if values.type == pa.string():
        return np.diff(offsets).astype(np.int64)
    before = np.concatenate([[0], (value_bytes(values.values) + 4).cumsum()])
    return np.diff(before[offsets])


def _varies(kind: pa.DataType) -> bool:
    return bool(kind == pa.string() or pa.types.is_list(kind))
