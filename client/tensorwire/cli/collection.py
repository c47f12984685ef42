"""The ``collection`` commands."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import click
import numpy as np

from tensorwire.cli import files, progress, text
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import Command, dtype_option, measure_flags, persistent_option
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.inputs import Inputs, fields_option, input_flags
from tensorwire.cli.outputs import Output, output_flags
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.search import write
from tensorwire.cli.server import Server, server_flags
from tensorwire.cli.where import where_option, with_times
from tensorwire.errors import NotFoundError
from tensorwire.results import Array, CollectionInfo

name_argument = click.argument("name")
ids_argument = click.argument("ids", nargs=-1)


@click.command(cls=Command)
@name_argument
@click.option("--dim", type=int, required=True, help="The length of each vector.")
@measure_flags
@dtype_option("By default uint8 for bit_hamming, float64 up to --dim 16, and else float32.")
@persistent_option
@click.option("--exist-ok", is_flag=True, help="One with this name and these settings will do.")
@server_flags
def create(server: Server, name: str, dim: int, measure: dict[str, Any], **options: Any) -> None:
    """Make the empty collection NAME."""
    server.require_store(create=True)
    if server.is_embedded and options["persistent"] is False:
        raise CommandError("--no-persistent would lose the collection when this command ends")
    made = server.call("create_collection", name, dim, **measure, **options)
    _describe([made.info(timeout=server.timeout)])


@click.command("list", cls=Command)
@server_flags
def list_collections(server: Server) -> None:
    """List the collections, with the types of their ids and fields."""
    server.require_store()
    _describe(server.call("list_collections"))


@click.command("upsert", cls=Command)
@name_argument
@click.argument("source", metavar="INPUT")
@click.option("--id", metavar="COLUMN", help="The column of ids, if it is not id.")
@click.option("--first-id", type=int, metavar="N", help="Number the rows from N, in place of ids.")
@click.option("--keep-last", is_flag=True, help="Of rows with the same id, store the last.")
@fields_option("*", "store")
@input_flags
@server_flags
def upsert_file(server: Server, inputs: Inputs, name: str, source: str, **options: Any) -> None:
    """Add the rows of INPUT to NAME, replacing those with the same ids.

    The file's other columns become fields. It goes in batches, each of which is atomic.
    """
    from tensorwire.cli import upsert

    id, first_id = options["id"], options["first_id"]
    if first_id is None:
        id = id or "id"
    elif id is not None:
        raise click.UsageError("Pass --id or --first-id, not both.")
    found, info = _open(server, name)
    types = {**info.fields, **{text.column_name(n): t for n, t in info.fields.items()}}
    types = {n: t for n, t in {**types, id: info.id_type}.items() if t not in (None, "null")}
    contents = inputs.table(server, source, id=id, fields=options["fields"], stored_types=types)
    vectors = np.atleast_2d(server.values(contents.vectors))
    try:
        if id is not None and contents.ids is None:
            raise CommandError(
                f"it has no column {quoted(id)}; name the ids with --id, or number the rows with "
                "--first-id. For pandas' index, pass --id index"
            )
        if (shape := vectors.shape)[1:] != (info.dim,):
            raise CommandError(f"its vectors have shape {shape}, but {name!r} has dim {info.dim}")
        call = partial(found.upsert, timeout=server.timeout)
        upsert.send(call, contents._replace(vectors=vectors), first_id, options["keep_last"])
    except CommandError as error:
        raise CommandError(f"{files.label(source)}: {error}") from None
    _describe([found.info(timeout=server.timeout)])


@op_command
@name_argument
@click.argument("queries", required=False)
@click.option("-k", type=int, help="Neighbours for each query: 10, or with --radius all.")
@click.option("-r", "--radius", type=float, help="The largest distance to keep.")
@where_option
@fields_option("", "show")
@click.option("--id", metavar="COLUMN", help="The column of the queries' ids.")
def search(job: Job, name: str, queries: str | None, id: str | None, **options: Any) -> None:
    """Find each query's nearest rows among those that match, exactly.

    Without QUERIES, those rows search each other.
    """
    job.output.require_several("ids and distances")
    asked = Contents(None) if queries is None else job.inputs.table(job.server, queries, id=id)
    if id is not None and asked.ids is None:
        raise CommandError(f"--id: the queries have no column named {quoted(id)}")
    found, info = _open(job.server, name)
    k, radius = options.pop("k"), options.pop("radius")
    options |= {"where": with_times(options["where"], info.fields), "timeout": job.server.timeout}
    with progress.bar("search"):
        if radius is None:
            hits = found.search(asked.vectors, 10 if k is None else k, **options)
        else:
            hits = found.radius_search(asked.vectors, radius, max_neighbors=k, **options)
    if hits.query_ids is not None:
        asked = Contents(None, _column(hits.query_ids, info.id_type))
    arrays = {"distances": hits.distances, "ids": hits.ids, "offsets": hits.offsets}
    fields = {name: _column(values, info.fields.get(name)) for name, values in hits.fields.items()}
    write(job.output, asked, arrays, {"id": _column(hits.ids, info.id_type)}, fields)


@click.command(cls=Command)
@name_argument
@ids_argument
@where_option
@fields_option("*", "show")
@click.option("--vectors", is_flag=True, help="Show the vectors too.")
@click.option("--limit", type=int, metavar="N", help="Only the first N rows, in order of id.")
@click.option("--after", metavar="ID", help="Only the rows after this id: the next page.")
@output_flags
@server_flags
def get(server: Server, output: Output, name: str, ids: tuple[str, ...], **options: Any) -> None:
    """Fetch the rows that have these IDS, or all that match."""
    from tensorwire.cli.formats.labels import guessed

    output.require_several("rows with ids")
    found, info = _open(server, name)
    options["where"] = with_times(options["where"], info.fields)
    if options["after"] is not None:
        (options["after"],) = _typed([options["after"]], info)
    with progress.bar("get"):
        rows = found.get(_typed(ids, info) or None, **options, timeout=server.timeout)
    columns = {"id": _column(rows.ids, info.id_type), "vector": rows.vectors}
    fields = {name: _column(values, info.fields.get(name)) for name, values in rows.fields.items()}
    if output.is_json and (names := [n for n in fields if guessed(fields[n]) == "timestamp"]):
        types = dict.fromkeys(map(text.column_name, names), "string")
        columns[text.TYPES_KEY] = _column(np.full(len(rows.ids), types), None)
    output.rows({"ids": rows.ids, "vectors": rows.vectors}, columns, fields)


@click.command(cls=Command)
@name_argument
@ids_argument
@where_option
@server_flags
def delete(server: Server, name: str, ids: tuple[str, ...], where: Any) -> None:
    """Remove rows by their IDS or by a filter, and print how many."""
    if not ids and where is None:
        raise click.UsageError("Pass IDS or --where. To remove the whole collection, use drop.")
    found, info = _open(server, name)
    where = with_times(where, info.fields)
    click.echo(found.delete(_typed(ids, info) or None, where=where, timeout=server.timeout))


@click.command(cls=Command)
@name_argument
@server_flags
def drop(server: Server, name: str) -> None:
    """Remove the collection NAME with all its rows, if there is one."""
    server.require_store()
    server.call("delete_collection", name)


@click.group(commands=[create, list_collections, upsert_file, search, get, delete, drop])
def collection() -> None:
    """Keep rows with ids and fields, and search them under a filter.

    \b
      tensorwire collection create docs --dim 384 --metric cosine
      tensorwire collection upsert docs docs.parquet
      tensorwire collection search docs queries.npy --where '{"year": 2026}' --fields title
    """


def _open(server: Server, name: str) -> tuple[Any, CollectionInfo]:
    server.require_store()
    try:
        found = server.call("collection", name)
    except NotFoundError:
        hint = "see 'tensorwire collection list'"
        raise CommandError(f"no collection is named {quoted(name)}; {hint}") from None
    return found, found.info(timeout=server.timeout)


def _typed(ids: Sequence[str], info: CollectionInfo) -> list[Any]:
    if info.id_type != "int":
        return list(ids)
    if wrong := [each for each in ids if not re.fullmatch(r"0|-?[1-9][0-9]{,18}", each)]:
        raise CommandError(f"the ids of {quoted(info.name)} are integers, got {quoted(wrong[0])}")
    return list(map(int, ids))


def _column(values: Array, kind: str | None) -> Any:
    """In Arrow, which keeps the type of a column that is empty or all null."""
    import pyarrow as pa

    from tensorwire.collection.types import ARROW_TYPES

    return pa.array(values.ravel(), ARROW_TYPES.get(kind or ""))


def _describe(collections: Sequence[CollectionInfo]) -> None:
    lines = [["name", "rows", "dim", "metric", "dtype", "persistent", "ids", "fields"]]
    for info in collections:
        metric = info.metric if info.p in (None, 2) else f"{info.metric} p={info.p:g}"
        fields = " ".join(f"{name}:{kind}" for name, kind in info.fields.items())
        settings = [str(info.dim), metric, info.dtype.name, "yes" if info.persistent else "no"]
        types = [info.id_type or "", text.inert(fields)]
        lines.append([info.name, str(info.count), *settings, *types])
    text.report(lines)
