"""Makes one matrix of rows that are read a few at a time, however many they are."""

import itertools
import tempfile
from collections.abc import Iterable

import numpy as np

from tensorwire.casting import cast
from tensorwire.cli.problem import CommandError
from tensorwire.results import Array

# How many numbers a reader holds at a time.
BLOCK_VALUES = 1 << 20


def spool(blocks: Iterable[Array]) -> Array:
    """Joins blocks with items of one size. Several go to a temporary file, which is mapped."""
    blocks = iter(blocks)
    head = list(itertools.islice(blocks, 2))
    if not head:
        raise CommandError("it holds no rows")
    if len(head) == 1:
        return head[0]
    count, spans = 0, []
    with tempfile.TemporaryFile() as file:
        for block in itertools.chain(head, blocks):
            file.write(block.ravel().data)
            spans.append((slice(count, count := count + len(block)), block.dtype))
        file.flush()
        # Text gives integers only where float64 would round one, and then all rows must be such.
        dtype = max((dtype for _, dtype in spans), key=lambda dtype: "bfiu".index(dtype.kind))
        whole = np.memmap(file, dtype, "r+", shape=(count, *block.shape[1:]))
    for rows, written in spans:
        if written != dtype:
            name = "beside integers that float64 would round, all numbers"
            whole[rows] = cast(name, whole[rows].view(written), dtype)
    return whole
