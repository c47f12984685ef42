"""Parquet and Arrow files, whose vectors are a column of lists or several columns of numbers."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorwire import list_columns
from tensorwire.cli.formats.options import ReadOptions
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.formats.spool import spool
from tensorwire.cli.problem import CommandError, listed, quoted
from tensorwire.results import Array

BATCH_ROWS = 4096


def parquet(source: Source) -> Contents:
    """A file, or a folder of parts. A folder named like ``year=2024`` gives a column."""
    import pyarrow as pa
    import pyarrow.dataset as ds

    with source.plain_file() as path:
        whole = ds.dataset(
            list(map(str, _parts(path) if path.is_dir() else [path])),
            format="parquet",
            partitioning="hive" if path.is_dir() else None,
            partition_base_dir=str(path),
        )
        # Its own schema has only the first part's columns and types.
        schemas = [whole.schema, *(part.physical_schema for part in whole.get_fragments())]
        schema = pa.unify_schemas(schemas, promote_options="permissive")

        def batches(names: list[str]) -> Iterator[Any]:
            for part in whole.get_fragments():
                yield from _part_batches(part, pa.schema(map(schema.field, names)))

        return _read(schema, batches, source.options)


def _part_batches(part: Any, schema: Any) -> Iterator[Any]:
    """Not by the part's own scanner, which decodes a whole row group, however large."""
    import pyarrow as pa
    import pyarrow.dataset as ds
    import pyarrow.parquet as pq

    keys = ds.get_partition_keys(part.partition_expression)
    held = [name for name in schema.names if name in part.physical_schema.names]
    with pq.ParquetFile(part.path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(BATCH_ROWS, columns=held, use_threads=False):
            columns = [
                batch[name].cast(kind)
                if name in held
                else pa.repeat(pa.scalar(keys.get(name), kind), len(batch))
                for name, kind in zip(schema.names, schema.types, strict=True)
            ]
            yield pa.record_batch(columns, names=schema.names)


def _parts(folder: Path) -> list[Path]:
    """In order of name, with part 2 before part 10. Writers hide their own files by . and _."""
    parts = [
        path
        for path in folder.rglob("*.[pP][aA][rR][qQ][uU][eE][tT]")
        if path.is_file()
        and not any(name.startswith((".", "_")) for name in path.relative_to(folder).parts)
    ]
    if not parts:
        raise CommandError("it is a folder with no .parquet file")
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def ipc(source: Source) -> Contents:
    """Arrow's file format, which is Feather's too, or its stream format. Both go by .arrow."""
    import pyarrow as pa

    with source.plain_file() as path, pa.memory_map(str(path)) as file:
        if file.read_at(min(6, file.size()), 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(file)
        return _read(reader.schema, lambda _: batches, source.options)


def vector_column(names: list[str], lists: list[str], wanted: str | None) -> str:
    """``wanted``, or else the only one of ``lists``, the columns that hold lists of numbers."""
    if wanted in lists or (wanted is None and len(lists) == 1):
        return lists[0] if wanted is None else wanted
    if not lists:
        raise CommandError(f"none of its columns, {listed(names)}, holds lists of numbers")
    if wanted is None:
        raise CommandError(f"{listed(lists)} all hold lists of numbers; pick one with --vector")
    raise CommandError(f"it has no column of lists named {quoted(wanted)}, only {listed(lists)}")


def _read(
    schema: Any, batches: Callable[[list[str]], Iterable[Any]], options: ReadOptions
) -> Contents:
    import pyarrow as pa

    vectors = _vector_columns(schema, options)
    ids = [name for name in schema.names if name == options.id]
    fields = options.field_names(schema.names, [*vectors, *ids])
    kept: dict[str, list[Any]] = {name: [] for name in (*ids, *fields)}
    names = list(dict.fromkeys([*vectors, *kept]))
    if repeated := [name for name in names if schema.names.count(name) > 1]:
        raise CommandError(f"several columns are named {quoted(repeated[0])}")

    def blocks() -> Iterator[Array]:
        count, width = 0, None
        for batch in filter(len, batches(names)):
            batch.select(names).validate(full=True)  # Arrow trusts a file's offsets and text.
            for name, chunks in kept.items():
                chunks.append(batch[name])
            block = _matrix(batch, vectors, count, width)
            count, width = count + len(block), block.shape[1]
            yield block

    matrix = spool(blocks())
    columns = {name: pa.chunked_array(chunks) for name, chunks in kept.items()}
    return Contents(
        matrix,
        columns[ids[0]] if ids else None,
        {name: columns[name] for name in fields},
        names=vectors if _is_number(schema.field(vectors[0]).type) else (),
    )


def _vector_columns(schema: Any, options: ReadOptions) -> list[str]:
    """One column of lists, or those of ``--columns``, which may be meant for another input."""
    numbers = [field.name for field in schema if _is_number(field.type)]
    lists = [
        field.name
        for field in schema
        if list_columns.is_arrow_list(field.type) and _is_number(field.type.value_type)
    ]
    picked = [name.strip() for name in options.columns.split(",")] if options.columns else []
    if picked and set(picked) <= set(numbers) and options.vector not in lists:
        return picked
    if numbers and not lists:
        raise CommandError(
            f"it has no column of lists; with --columns, name some of {listed(numbers)}"
        )
    return [vector_column(schema.names, lists, options.vector)]


def _is_number(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind))


def _matrix(batch: Any, names: list[str], first_row: int, width: int | None) -> Array:
    pieces = []
    for name in names:
        column = batch[name]
        try:
            if list_columns.is_arrow_list(column.type):
                return list_columns.from_arrow(column, first_row, width)
            list_columns.refuse_nulls(column, first_row)
        except ValueError as error:
            raise CommandError(f"column {quoted(name)}: {error}") from None
        pieces.append(np.asarray(column))
    return np.column_stack(pieces)
