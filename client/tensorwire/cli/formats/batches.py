"""Checks the rows of any table a batch at a time, and gathers its vectors, ids and fields."""

import array
import itertools
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.cli.formats import labels, spool
from tensorwire.cli.formats.numbers import BadValueError, Notation, exact
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.results import Array

T = TypeVar("T")

# The length of a vector that is null.
MISSING = -1


class Batch(NamedTuple):
    lengths: Array
    # The vectors' items, one row after another.
    values: Any
    # Ids and fields, as Arrow columns or lists.
    labels: Mapping[str, Any]
    # Of each row, if the file is text.
    lines: Sequence[int] = ()


class Row(NamedTuple):
    line: int
    vector: Sequence[Any] | None
    labels: Mapping[str, Any] = {}


def of_lists(column: Any) -> tuple[Array, Any]:
    """A batch's lengths and values, from an Arrow column of lists."""
    return np.asarray(pc.list_value_length(column).fill_null(MISSING)), pc.list_flatten(column)


def of_columns(columns: Sequence[Any]) -> tuple[Array, Any]:
    """The same from a column for each coordinate. A vector is null if all of them are."""
    values = pa.concat_arrays(columns)
    present = np.asarray(values.is_valid()).reshape(len(columns), -1).any(axis=0)
    by_row = np.arange(len(values)).reshape(len(columns), -1).T[present]
    return np.where(present, len(columns), MISSING), values.take(by_row.ravel())


def of_rows(rows: Iterable[Row]) -> Iterator[Batch]:
    for some in grouped(rows, lambda row: len(row.vector or ()) + len(row.labels) + 8):
        lines, vectors, records = zip(*some, strict=True)
        yield Batch(
            np.array([MISSING if vector is None else len(vector) for vector in vectors]),
            list(itertools.chain.from_iterable(filter(None, vectors))),
            {n: [r.get(n) for r in records] for n in dict.fromkeys(itertools.chain(*records))},
            lines,
        )


def grouped(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Lists of ``items``, whose sizes add up to about a block."""
    group, total = [], 0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= spool.BLOCK_VALUES:
            yield group
            group, total = [], 0
    if group:
        yield group


def gather(
    source: Source,
    batches: Iterable[Batch],
    convert: Callable[[Any], Array] = exact,
    names: Sequence[str] = (),
    cells: Container[str] = (),
    notation: Notation | None = None,
) -> Contents:
    """``convert`` makes numbers of a batch's values, and ``names`` are those of their columns.

    The ids and fields that ``cells`` names are text that may stand for any type.
    """
    options = source.options
    parts: list[tuple[int, Mapping[str, Any]]] = []
    present, lines = array.array("b"), array.array("q")

    def place(batch: Batch, row: Any) -> str:
        text = f"line {batch.lines[row]}" if batch.lines else f"row {len(present) + row}"
        value = batch.labels[options.id][row] if options.id and options.id in batch.labels else None
        value = value.as_py() if isinstance(value, pa.Scalar) else value
        return text if value is None else f"{text} (id {quoted(value)})"

    def blocks() -> Iterator[Array]:
        width = 0
        for batch in batches:
            rows = np.flatnonzero(has_vector := batch.lengths != MISSING)
            if not (has_vector.all() or options.skip_missing):
                where = place(batch, has_vector.argmin())
                raise CommandError(f"{where} has no vector; pass --skip-missing to leave it out")
            if len(rows):
                width = width or batch.lengths[rows[0]]
                for row in rows[batch.lengths[rows] != (width or MISSING)][:1]:
                    raise CommandError(
                        f"{place(batch, row)}: the vector has length {batch.lengths[row]}"
                        + f", but the first has {width}" * bool(width)
                    )
                try:
                    yield convert(batch.values).reshape(-1, width)
                except BadValueError as error:
                    row, item = divmod(error.index, width)
                    column = f", column {quoted(names[item])}" if names else ""
                    raise CommandError(f"{place(batch, rows[row])}{column}: {error}") from None
            present.frombytes(has_vector.tobytes())
            lines.extend(batch.lines)
            parts.append((len(has_vector), batch.labels))

    vectors = spool.spool(blocks())
    kept = np.flatnonzero(present) if len(vectors) < len(present) else None
    if kept is not None:
        note = f"{source.label}: {len(present) - len(kept):,} of its rows had no vector"
        warnings.warn(note, stacklevel=1)
    fields: dict[str, Any] = {}
    in_order = dict.fromkeys(name for _, part in parts for name in part)
    for name in sorted(in_order, key=lambda name: name != options.id):  # Errors name the ids.
        chunks = [part.get(name, [None] * count) for count, part in parts]
        is_json = isinstance(chunks[0], list)
        values = list(itertools.chain(*chunks)) if is_json else pa.chunked_array(chunks)
        spelling, rows = (
            notation if name in cells else None,
            labels.places(fields.get(options.id or "")),
        )
        fields[name] = labels.typed(name, values, options, spelling, rows)
    ids = fields.get(options.id or "")
    if ids is not None:
        for row in np.flatnonzero(np.asarray(ids.is_null()) & present)[:1]:
            raise CommandError(f"row {row} has no id")
        if not (pa.types.is_integer(ids.type) or labels.is_text(ids)):
            raise CommandError(f"the ids must be integers or strings, got {ids.type}")
    fields = {n: fields[n] for n in in_order if n != options.id or n in (options.fields or ())}
    return Contents(vectors, ids, fields, names, kept, np.asarray(lines) if lines else None)
