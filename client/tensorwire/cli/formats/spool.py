"""Makes one matrix of rows that are read a few at a time, however many they are."""

import array
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorwire.cli.problem import CommandError
from tensorwire.results import Array

# How many numbers a reader holds at a time.
BLOCK_VALUES = 1 << 21


class Row(NamedTuple):
    """A row of a text file."""

    line: int
    vector: Sequence[float]
    id: Any = None
    fields: Mapping[str, Any] = {}


def spool(blocks: Iterable[Array]) -> Array:
    """Joins blocks of one type. Several go to a temporary file, which is mapped."""
    blocks = iter(blocks)
    head = list(itertools.islice(blocks, 2))
    if not head:
        raise CommandError("it holds no rows")
    if len(head) == 1:
        return head[0]
    count = 0
    with tempfile.TemporaryFile() as file:
        for block in itertools.chain(head, blocks):
            file.write(block.ravel().data)
            count += len(block)
        file.flush()
        return np.memmap(file, block.dtype, "r", shape=(count, *block.shape[1:]))


def gather(rows: Iterable[Row]) -> tuple[Array, list[Any] | None, dict[str, list[Any]]]:
    """The vectors as float64, and the ids and fields, with None where a row lacks one."""
    ids: list[Any] = []
    fields: dict[str, list[Any]] = {}

    def noted() -> Iterator[Row]:
        for number, row in enumerate(rows):
            if row.id is not None:
                _pad(ids, number).append(row.id)
            for name, value in row.fields.items():
                _pad(fields.setdefault(name, []), number).append(value)
            yield row

    vectors = spool(_blocks(noted()))
    for column in fields.values():
        _pad(column, len(vectors))
    return vectors, _pad(ids, len(vectors)) if ids else None, fields


def _pad(column: list[Any], length: int) -> list[Any]:
    column.extend([None] * (length - len(column)))
    return column


def _blocks(rows: Iterator[Row]) -> Iterator[Array]:
    if (first := next(rows, None)) is None:
        return
    values, width = array.array("d"), len(first.vector)
    if not width:
        raise CommandError(f"line {first.line}: the vector is empty")
    for row in itertools.chain([first], rows):
        if len(row.vector) != width:
            raise CommandError(
                f"line {row.line}: the vector has length {len(row.vector)}, "
                f"but that of line {first.line} has {width}"
            )
        if len(values) >= BLOCK_VALUES:
            yield np.frombuffer(values).reshape(-1, width)
            values = array.array("d")
        try:
            values.extend(row.vector)
        except (TypeError, OverflowError):
            raise CommandError(f"line {row.line}: the vector must hold only numbers") from None
    yield np.frombuffer(values).reshape(-1, width)
