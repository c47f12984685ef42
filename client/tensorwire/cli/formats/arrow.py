"""Parquet and Arrow files, whose vectors are a column of lists or several columns of numbers."""

import mmap
import re
import uuid
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tensorwire.cli.formats.batches import Batch, gather, of_columns, of_lists
from tensorwire.cli.formats.numbers import BadValueError, Notation, first
from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError, listed, quoted
from tensorwire.collection.types import JSON
from tensorwire.list_columns import is_arrow_list
from tensorwire.results import Array

BATCH_ROWS = 4096
_READING = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
# Their folders keep the files of deleted rows, and only their logs tell which those are.
_TABLE_LOGS = {"Delta": "_delta_log", "Iceberg": "metadata/*.metadata.json", "Hudi": ".hoodie"}
# How a file marks text as JSON. Before release 19, Arrow leaves this among a field's metadata.
_JSON_MARK = {b"ARROW:extension:name": b"arrow.json"}


class Table(NamedTuple):
    """An open file."""

    schema: Any
    # Gives record batches with at least the columns that it is asked for, from the first row.
    read: Callable[[list[str]], Iterator[Any]]
    # The schema's columns that the file does not store: names of folders, and pandas' index.
    cells: Container[str] = ()
    ranges: Mapping[str, range] = {}
    is_stream: bool = False


def parquet(source: Source) -> Contents:
    with open_parquet(source) as table:
        return _read(source, table)


def ipc(source: Source) -> Contents:
    with open_ipc(source) as table:
        return _read(source, table)


@contextmanager
def open_parquet(source: Source) -> Iterator[Table]:
    """A file, or a folder of parts. A folder named like ``year=2024`` gives a column."""
    with source.plain_file() as path:
        parts = _parts(path, source.label) if path.is_dir() else [path]
        schema = pa.unify_schemas(list(map(pq.read_schema, parts)), promote_options="permissive")
        keys = {part: _partition_keys(part.relative_to(path).parent) for part in parts}
        cells = [key for key in dict.fromkeys(chain(*keys.values())) if key not in schema.names]
        ranges = _index(schema)
        added = dict.fromkeys(cells, pa.string()) | dict.fromkeys(ranges, pa.int64())
        schema = pa.schema([*schema, *added.items()], schema.metadata)

        def batches(names: list[str]) -> Iterator[Any]:
            for part in parts:
                yield from _part_batches(part, pa.schema(map(schema.field, names)), keys[part])

        yield Table(schema, batches, cells, ranges)


def _part_batches(path: Path, schema: Any, keys: dict[str, str | None]) -> Iterator[Any]:
    """Not by a dataset's scanner, which decodes a whole row group, however large."""
    _refuse_joined(path, b"PAR1")
    with pq.ParquetFile(path, **_READING) as file:
        held = [name for name in schema.names if name in file.schema_arrow.names]
        # Arrow keeps pandas' record of the index even where rows were taken out.
        start, count = 0, file.metadata.num_rows
        index = {n: rows for n, rows in _index(file.schema_arrow).items() if len(rows) == count}
        for batch in file.iter_batches(BATCH_ROWS, columns=held, use_threads=False):
            rows = slice(start, start := start + len(batch))
            found = {name: pa.repeat(value, len(batch)) for name, value in keys.items()}
            found |= {n: pa.array(index[n][rows]) for n in index} | {n: batch[n] for n in held}
            columns = [found.get(f.name, pa.nulls(len(batch))).cast(f.type) for f in schema]
            yield pa.record_batch(columns, schema=schema)


def _refuse_joined(path: Path, mark: bytes) -> None:
    """A file starts and ends with ``mark``. Of several that `cat` joined, Arrow reads only one."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(b"\0" + mark * 2) >= 0:
            raise CommandError("it is several files joined into one; pass each by itself")


def _index(schema: Any) -> dict[str, range]:
    """An index of evenly spaced integers, of which pandas stores only the ends."""
    return {
        name: range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict)
        and (name := str(index["name"] or "__index_level_0__")) not in schema.names
    }


def _partition_keys(folder: Path) -> dict[str, str | None]:
    pairs = (map(unquote, name.split("=", 1)) for name in folder.parts if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _parts(folder: Path, label: str) -> list[Path]:
    """In order of name, with part 2 before part 10. Writers hide their own files by . and _."""
    names = {path: f"/{path.relative_to(folder).as_posix()}/" for path in folder.rglob("*")}
    paths = {path for path, name in names.items() if not re.search(r"/[._][^=/]*/", name)}
    folders = {path for path in paths if path.is_dir() and not path.is_symlink()}
    for each in (folder, *folder.resolve().parents, *folders):
        for name in (name for name, log in _TABLE_LOGS.items() if any(each.glob(log))):
            problem = "whose files hold deleted rows too; export its rows to Parquet"
            raise CommandError(f"it is in a table of {name}, {problem}")
    if not (parts := set(filter(_is_part, paths))):
        raise CommandError("it is a folder with no Parquet file")
    if others := sorted(p.name for p in paths - parts - folders if p.stem != "README"):
        warnings.warn(f"{label}: left out, as they are not Parquet: {listed(others)}", stacklevel=1)
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _is_part(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in (".parquet", ".parq", ".pq") or file.read(4) == b"PAR1"


@contextmanager
def open_ipc(source: Source) -> Iterator[Table]:
    """Arrow's file format, which is Feather's too, or its stream format. Both go by .arrow."""
    with source.plain_file() as path, pa.memory_map(str(path)) as file:
        if file.read_at(min(6, file.size()), 0) == b"ARROW1":
            _refuse_joined(path, b"ARROW1")
            reader = pa.ipc.open_file(file)
            numbers = range(reader.num_record_batches)
            yield Table(reader.schema, lambda _: map(reader.get_batch, numbers))
            return
        schema = pa.ipc.open_stream(file).schema

        def streams(_: list[str]) -> Iterator[Any]:
            file.seek(0)
            while file.tell() < file.size():  # A reader stops at the end of its own stream.
                if (stream := pa.ipc.open_stream(file)).schema != schema:
                    raise CommandError("it holds several streams, whose columns differ")
                yield from stream

        yield Table(schema, streams, is_stream=True)


def _read(source: Source, table: Table) -> Contents:
    options, schema = source.options, table.schema
    types = {field.name: getattr(field.type, "storage_type", field.type) for field in schema}
    numbers = [name for name, kind in types.items() if _is_number(kind)]
    lists = [n for n, kind in types.items() if is_arrow_list(kind) and _is_number(kind.value_type)]
    # Without rows, pandas cannot tell that a column is one of lists.
    if not lists and not any(map(len, table.read(schema.names[:1]))):
        raise CommandError("it holds no rows")
    # --columns may be meant for another input.
    fits = {*options.picked} <= {*numbers} and options.vector not in lists
    if not (names := options.picked if fits else []) and numbers and not lists:
        raise CommandError(f"it has no lists; with --columns, name some of {listed(numbers)}")

    def length(name: str) -> int | None:
        for batch in table.read([name]):
            batch[name].validate(full=True)
            if len(lengths := pc.list_value_length(_plain(batch[name])).drop_null()):
                return int(lengths[0].as_py())
        return None

    vectors = names or [options.vector_column(schema.names, lists, length)]
    labels = options.label_columns(schema.names, vectors)
    needed = list(dict.fromkeys([*vectors, *labels.values()]))
    marked = {field.name for field in schema if _is_json(field)}

    def batches() -> Iterator[Batch]:
        start = 0
        for batch in filter(len, table.read(needed)):
            _validate(batch.select(needed), labels.get(options.id or ""), start)
            columns = [_plain(batch[name]) for name in vectors]
            items = of_columns(_of_one_type(columns)) if names else of_lists(columns[0])
            found = {name: _plain(batch[key]) for name, key in labels.items()}
            yield Batch(*items, found | {n: found[n].cast(JSON) for n in marked & found.keys()})
            start += len(batch)

    return gather(source, batches(), _numbers, names, table.cells, Notation("point"))


def _is_json(field: Any) -> bool:
    is_marked = _JSON_MARK.items() <= (field.metadata or {}).items()
    return is_marked or getattr(field.type, "extension_name", None) == "arrow.json"


def _validate(batch: Any, id: str | None, start: int) -> None:
    """Arrow trusts a file's offsets and text."""
    for name in sorted(batch.schema.names, key=lambda name: name != id):
        try:
            batch[name].validate(full=True)
        except pa.ArrowInvalid as error:
            if not (found := re.match(r"Invalid UTF8 sequence at string index (\d+)", str(error))):
                raise CommandError(f"column {quoted(name)} is damaged: {error}") from None
            row = int(found[1])
            known = "" if id in (None, name) else f" (id {quoted(batch[id][row].as_py())})"
            raise CommandError(
                f"column {quoted(name)}, row {start + row}{known}: its text is not UTF-8"
            ) from None


def _plain(column: Any) -> Any:
    """A tensor as a list, a UUID as its usual text, and text of any layout as strings."""
    column = getattr(column, "storage", column)
    if column.type == pa.binary(16):
        return pa.array([v and str(uuid.UUID(bytes=v)) for v in column.to_pylist()], pa.string())
    if column.type == JSON:  # These bytes may be anything.
        return column.cast(pa.large_binary())
    if pa.types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    return pa.array(column.to_pylist(), pa.string()) if column.type == pa.string_view() else column


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or kind == pa.bool_())


def _of_one_type(columns: list[Any]) -> list[Any]:
    """Arrow's cast refuses an integer that a float would round."""
    kind = pa.from_numpy_dtype(np.result_type(*(c.type.to_pandas_dtype() for c in columns)))
    return [column.cast(kind) for column in columns]


def _numbers(values: Any) -> Array:
    if values.null_count:
        raise BadValueError(first(values.is_null()) or 0, "a number is missing")
    return np.asarray(values)


def write_parquet(file: IO[bytes], parts: Iterable[Mapping[str, Any]]) -> None:
    def column(values: Any) -> Any:
        if getattr(values, "ndim", 1) == 1:
            return values
        offsets = np.arange(len(values) + 1) * values.shape[1]
        return pa.LargeListArray.from_arrays(offsets, values.ravel())

    def table(part: Mapping[str, Any]) -> Any:
        made = pa.table({name: column(values) for name, values in part.items()})
        fields = [
            pa.field(each.name, pa.string(), metadata=_JSON_MARK) if each.type == JSON else each
            for each in made.schema
        ]
        return made.cast(pa.schema(fields))

    tables = map(table, parts)
    head = next(tables)
    with pq.ParquetWriter(file, head.schema, write_page_checksum=True) as writer:
        for each in chain([head], tables):
            writer.write_table(each)
