"""The ``collection`` commands."""

from collections.abc import Mapping, Sequence
from typing import Any

import click
import numpy as np

from tensorwire.arguments import WIRE_TYPES
from tensorwire.cli import files, progress, text, upsert
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import Command, Decorator, measure_flags
from tensorwire.cli.formats import labels
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.inputs import Inputs, input_flags
from tensorwire.cli.outputs import Output, output_flags
from tensorwire.cli.problem import CommandError, naming, quoted
from tensorwire.cli.search import ranks
from tensorwire.cli.server import Server, server_flags
from tensorwire.cli.where import where_option, with_times
from tensorwire.errors import NotFoundError
from tensorwire.results import Array, CollectionInfo

# A field of one of these names would hide a column of the results.
_COLUMNS = ("query", "query_id", "rank", "id", "distance", "vector")

name_argument = click.argument("name")
ids_argument = click.argument("ids", nargs=-1)


def _names(context: click.Context, parameter: click.Parameter, text: str) -> tuple[str, ...] | None:
    return None if text == "*" else tuple(filter(None, map(str.strip, text.split(","))))


def fields_option(default: str, verb: str) -> Decorator:
    usual = "all" if default else "none"
    help = f"The fields to {verb}: names, * for all, or '' for none. By default {usual}."
    return click.option("--fields", default=default, callback=_names, metavar="LIST", help=help)


@click.command(cls=Command)
@name_argument
@click.option("--dim", type=int, required=True, help="The length of each vector.")
@measure_flags
@click.option(
    "--dtype",
    type=click.Choice(WIRE_TYPES),
    metavar="TYPE",
    help="Of the vectors. By default uint8 for bit_hamming, float64 up to --dim 16, else float32.",
)
@click.option(
    "--persistent/--no-persistent",
    default=None,
    help="Whether it survives a restart. By default it does, if the server has a data folder.",
)
@click.option("--exist-ok", is_flag=True, help="One with this name and these settings will do.")
@server_flags
def create(server: Server, name: str, dim: int, measure: dict[str, Any], **options: Any) -> None:
    """Make the empty collection NAME."""
    server.require_store(create=True)
    if server.private and options["persistent"] is False:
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
@click.option("--id", "id_column", metavar="COLUMN", help="The column of ids, if it is not id.")
@click.option(
    "--first-id",
    type=int,
    metavar="N",
    help="Number the rows from N, for a file with no ids.",
)
@fields_option("*", "store")
@input_flags
@server_flags
def upsert_file(
    server: Server,
    inputs: Inputs,
    name: str,
    source: str,
    id_column: str | None,
    first_id: int | None,
    fields: tuple[str, ...] | None,
) -> None:
    """Add the rows of INPUT to NAME, replacing those with the same ids.

    The file's other columns become fields. It goes in batches, each of which is atomic.
    """
    if first_id is None:
        id_column = id_column or "id"
    elif id_column is not None:
        raise click.UsageError("Pass --id or --first-id, not both.")
    found, info = _open(server, name)
    if source.startswith("@"):
        contents = Contents(server.values(inputs.load(server, source)))
    else:
        contents = inputs.contents(source, id=id_column, fields=fields)
    with naming(files.label(source)):
        if id_column is not None and contents.ids is None:
            raise CommandError(
                f"it has no column {quoted(id_column)}; name the ids with --id, "
                "or number the rows with --first-id"
            )
        if missing := [field for field in fields or () if field not in contents.fields]:
            raise CommandError(f"it has no column {quoted(missing[0])}")
        upload = upsert.prepare(contents, info, first_id)
    upsert.send(found, upload, server.timeout)
    _describe([found.info(timeout=server.timeout)])


@op_command
@name_argument
@click.argument("queries", required=False)
@click.option("-k", type=int, help="Neighbours for each query: 10, or with --radius all.")
@click.option("-r", "--radius", type=float, help="The largest distance to keep.")
@where_option
@fields_option("", "show")
@click.option("--id", "id_column", metavar="COLUMN", help="The column of the queries' ids.")
def search(
    job: Job,
    name: str,
    queries: str | None,
    k: int | None,
    radius: float | None,
    where: Any,
    fields: tuple[str, ...] | None,
    id_column: str | None,
) -> None:
    """Find each query's nearest rows among those that match, exactly.

    Without QUERIES, those rows search each other.
    """
    _check_output(job.output, "ids and distances")
    asked = query_ids = None
    if queries is not None:
        asked, query_ids = job.inputs.with_ids(job.server, queries, id_column)
    if id_column is not None and query_ids is None:
        raise CommandError(f"--id: the queries have no column named {quoted(id_column)}")
    found, info = _open(job.server, name)
    options = {"where": with_times(where, info.fields), "fields": fields}
    with progress.bar("search"):
        if radius is None:
            hits = found.search(
                asked, 10 if k is None else k, **options, timeout=job.server.timeout
            )
        else:
            hits = found.radius_search(
                asked, radius, max_neighbors=k, **options, timeout=job.server.timeout
            )
    query_ids = hits.query_ids if queries is None else query_ids
    arrays = {"distances": hits.distances, "ids": hits.ids}
    arrays |= {"offsets": hits.offsets, "query_ids": query_ids}
    if (offsets := hits.offsets) is None:
        count, width = np.atleast_2d(hits.distances).shape
        offsets = np.arange(count + 1) * width
    columns = {**ranks(offsets, query_ids), "id": hits.ids.ravel()}
    _write(job.output, arrays, columns | {"distance": hits.distances.ravel()}, hits.fields)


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
def get(
    server: Server,
    output: Output,
    name: str,
    ids: tuple[str, ...],
    where: Any,
    after: str | None,
    **options: Any,
) -> None:
    """Fetch the rows that have these IDS, or all that match."""
    _check_output(output, "rows with ids")
    found, info = _open(server, name)
    options["where"] = with_times(where, info.fields)
    options["after"] = None if after is None else _typed([after], info)[0]
    with progress.bar("get"):
        rows = found.get(_typed(ids, info) or None, **options, timeout=server.timeout)
    columns = {"id": rows.ids} | ({} if rows.vectors is None else {"vector": rows.vectors})
    _write(output, {"ids": rows.ids, "vectors": rows.vectors}, columns, rows.fields)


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
        raise CommandError(
            f"no collection is named {quoted(name)}; see 'tensorwire collection list'"
        ) from None
    return found, found.info(timeout=server.timeout)


def _typed(ids: Sequence[str], info: CollectionInfo) -> list[Any]:
    typed: list[Any] = []
    for each in ids:
        try:
            typed.append(labels.integer(each) if info.id_type == "int" else each)
        except ValueError:
            raise CommandError(
                f"the ids of {quoted(info.name)} are integers, got {quoted(each)}"
            ) from None
    return typed


def _check_output(output: Output, what: str) -> None:
    if output.stored is not None:
        raise CommandError(f"a stored tensor cannot hold {what}; write a file")
    output.require_several(what)


def _write(
    output: Output,
    arrays: Mapping[str, Array | None],
    columns: dict[str, Array],
    fields: Mapping[str, Array],
) -> None:
    if fields and output.holds_several:
        progress.say("note: an archive holds no fields; a .jsonl or .csv file does")
    for name, values in fields.items():
        while name in _COLUMNS or name in columns:
            name = f"field.{name}"
        columns[name] = values.ravel()
    output.tensors({name: array for name, array in arrays.items() if array is not None}, columns)


def _describe(collections: Sequence[CollectionInfo]) -> None:
    lines = [["name", "rows", "dim", "metric", "dtype", "persistent", "ids", "fields"]]
    for info in collections:
        metric = info.metric if info.p in (None, 2) else f"{info.metric} p={info.p:g}"
        fields = " ".join(f"{name}:{kind}" for name, kind in info.fields.items())
        settings = [str(info.dim), metric, info.dtype.name, "yes" if info.persistent else "no"]
        lines.append(
            [info.name, str(info.count), *settings, info.id_type or "", text.inert(fields)]
        )
    text.report(lines)
