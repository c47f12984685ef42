"""The ``collection`` commands."""

import re
from collections.abc import Sequence
from typing import Any

import click
import numpy as np

from tensorwire.cli import files, progress, text
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import Command, dtype_option, measure_flags, persistent_option
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.inputs import Inputs, fields_option, input_flags, read_types
from tensorwire.cli.outputs import Output, output_flags
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.ranking import keywords, ranking_flags, read_pair
from tensorwire.cli.search import write
from tensorwire.cli.server import Server, server_flags
from tensorwire.cli.where import filter_option, where_option
from tensorwire.errors import NotFoundError
from tensorwire.results import Array, CollectionInfo, Hits

name_argument = click.argument("name")
ids_argument = click.argument("ids", nargs=-1)
near_option = click.option("--near", metavar="INPUT", help="Only rows within -r of this vector.")
radius_option = click.option("-r", "--radius", type=float, help="The largest distance to keep.")
DEFAULT_K = 10


@click.command(cls=Command)
@name_argument
@click.option("--dim", type=int, required=True, help="The length of each vector.")
@measure_flags
@dtype_option("By default uint8 for bit_hamming, float64 up to --dim 16, and else float32.")
@persistent_option
@click.option(
    "--field-type",
    "fields",
    multiple=True,
    callback=read_types,
    metavar="NAME=TYPE",
    help="Declare a field, whose type no write then changes.",
)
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
@filter_option("--replace-where", "Also delete the other rows that match, all in one commit.")
@fields_option("*", "store")
@input_flags
@server_flags
def upsert_file(server: Server, inputs: Inputs, name: str, source: str, **options: Any) -> None:
    """Add the rows of INPUT to NAME, replacing those with the same ids.

    The file's other columns become fields. It goes in batches, each of which is atomic.
    With --replace-where it goes as one commit, or not at all.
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
    reading = {"id": id, "fields": options["fields"], "stored_types": types, "dim": info.dim}
    contents = inputs.table(server, source, **reading)
    vectors = np.atleast_2d(server.values(contents.vectors))
    try:
        if id is not None and contents.ids is None:
            raise CommandError(
                f"it has no column {quoted(id)}; name the ids with --id, or number the rows with "
                "--first-id. For pandas' index, pass --id index"
            )
        if (shape := vectors.shape)[1:] != (info.dim,):
            raise CommandError(f"its vectors have shape {shape}, but {name!r} has dim {info.dim}")
        sending = first_id, options["keep_last"], options["replace_where"], server.timeout
        upsert.send(found, info.fields, contents._replace(vectors=vectors), *sending)
    except CommandError as error:
        raise CommandError(f"{files.label(source)}: {error}") from None
    _describe([found.info(timeout=server.timeout)])


@op_command
@name_argument
@click.argument("queries", required=False)
@click.option("-k", type=int, help="Neighbours for each query: 10, or with --radius all.")
@radius_option
@where_option
@fields_option("", "show")
@click.option("--id", metavar="COLUMN", help="The column of the queries' ids.")
@click.option(
    "--match-column",
    callback=read_pair,
    metavar="FIELD=COLUMN",
    help="As --match, with each query's own words from this column.",
)
@ranking_flags
def search(job: Job, name: str, queries: str | None, ranking: Any, **options: Any) -> None:
    """Find each query's best rows among those that match, exactly.

    With --match it is a hybrid search. Without QUERIES, --match is a keyword search, and otherwise
    the rows search each other.
    """
    job.output.require_several("ids and distances")
    id, k, radius, column = map(options.pop, ("id", "k", "radius", "match_column"))
    if radius is not None and (ranking or column):
        raise click.UsageError("--radius ranks by distance alone; pass -k and --max-distance.")
    by_words = queries is None and "match" in ranking
    if (by_words and len(ranking) > 1) or (column and queries is None):
        raise click.UsageError("Without QUERIES, --match goes with no other option of the ranking.")
    asked, match = Contents(None), None
    if queries is not None:
        reading = {"fields": column[1:], "stored_types": {column[1]: "string"}} if column else {}
        asked = job.inputs.table(job.server, queries, id=id, **reading)
    if id is not None and asked.ids is None:
        raise CommandError(f"--id: the queries have no column named {quoted(id)}")
    if column:
        words = asked.fields[column[1]]
        words = words if asked.rows is None else words.take(asked.rows)
        match = column[0], [text.as_text(each) or "" for each in text.plain_values(words)]
    found, info = _open(job.server, name)
    options["timeout"], best = job.server.timeout, DEFAULT_K if k is None else k
    with progress.bar("search"):
        if by_words:
            hits = found.keyword_search(*ranking["match"], best, **options)
        elif radius is None:
            hits = found.search(asked.vectors, best, **options, **keywords(ranking, match))
        else:
            hits = found.radius_search(asked.vectors, radius, max_neighbors=k, **options)
    if hits.query_ids is not None:
        asked = Contents(None, _column(hits.query_ids, info.id_type))
    _write_hits(job.output, info, asked, hits, ranking)


@click.command(cls=Command)
@name_argument
@click.argument("ids", nargs=-1, required=True)
@click.option("-k", type=int, default=DEFAULT_K, show_default=True, help="Rows for each id.")
@where_option
@fields_option("", "show")
@ranking_flags
@output_flags
@server_flags
def similar(
    server: Server, output: Output, name: str, ids: tuple[str, ...], ranking: Any, **options: Any
) -> None:
    """Search with the rows that have these IDS as queries. None finds itself."""
    output.require_several("ids and distances")
    found, info = _open(server, name)
    asked = _column(np.array(_typed(ids, info), object), info.id_type)
    with progress.bar("similar"):
        hits = found.similar(asked, **options, **keywords(ranking), timeout=server.timeout)
    _write_hits(output, info, Contents(None, asked), hits, ranking)


@click.command(cls=Command)
@name_argument
@where_option
@near_option
@radius_option
@input_flags
@server_flags
def count(server: Server, inputs: Inputs, name: str, **options: Any) -> None:
    """Print the number of rows that match."""
    found, _ = _open(server, name)
    click.echo(found.count(**_with_vector(server, inputs, options)))


@op_command
@name_argument
@click.argument("field")
@where_option
@near_option
@radius_option
@click.option("--limit", type=int, metavar="N", help="Only the N commonest values.")
def facet(job: Job, name: str, field: str, **options: Any) -> None:
    """Count the matching rows that have each value of FIELD, the commonest first."""
    job.output.require_several("values and counts")
    found, info = _open(job.server, name)
    counted = found.facet(field, **_with_vector(job.server, job.inputs, options))
    kind = info.fields.get(field, "null").removesuffix("_list")
    values = _column(np.array(list(counted), object), kind)
    counts = np.fromiter(counted.values(), np.int64)
    arrays = {"values": np.asarray(values), "counts": counts}
    job.output.rows(arrays, {"value": values, "count": counts}, {})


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
    if options["after"] is not None:
        (options["after"],) = _typed([options["after"]], info)
    with progress.bar("get"):
        rows = found.get(_typed(ids, info) or None, **options, timeout=server.timeout)
    columns = {"id": _column(rows.ids, info.id_type), "vector": rows.vectors}
    fields = {name: _column(values, info.fields.get(name)) for name, values in rows.fields.items()}
    told = {"timestamp": "string", "json": "json"}
    guesses = {
        n: "json" if text.is_json(c) else guessed(c) for n, c in fields.items() if output.is_json
    }
    if types := {text.column_name(n): told[kind] for n, kind in guesses.items() if kind in told}:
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
    click.echo(found.delete(_typed(ids, info) or None, where=where, timeout=server.timeout))


@click.command(cls=Command)
@name_argument
@server_flags
def drop(server: Server, name: str) -> None:
    """Remove the collection NAME with all its rows, if there is one."""
    server.require_store()
    server.call("delete_collection", name)


@click.command(cls=Command)
@name_argument
@click.argument("fields", nargs=-1, required=True, callback=read_types, metavar="FIELD=TYPE...")
@server_flags
def declare(server: Server, name: str, fields: dict[str, str]) -> None:
    """Give fields types that no write then changes, as in price=float meta=json."""
    found, _ = _open(server, name)
    found.declare_fields(fields, timeout=server.timeout)
    _describe([found.info(timeout=server.timeout)])


@click.command("drop-field", cls=Command)
@name_argument
@click.argument("field")
@server_flags
def drop_field(server: Server, name: str, field: str) -> None:
    """Remove FIELD from every row, and free its name and its type."""
    found, _ = _open(server, name)
    found.drop_field(field, timeout=server.timeout)
    _describe([found.info(timeout=server.timeout)])


@click.command(cls=Command)
@name_argument
@server_flags
def compact(server: Server, name: str) -> None:
    """Rewrite NAME, so that no file holds a deleted row or a dropped field."""
    found, _ = _open(server, name)
    with progress.bar("compact"):
        found.compact(timeout=server.timeout)


@click.command(cls=Command)
@click.argument("old")
@click.argument("new")
@click.option("--replace", is_flag=True, help="Take the place of a collection named NEW.")
@server_flags
def rename(server: Server, old: str, new: str, replace: bool) -> None:
    """Give the collection OLD the name NEW, in one commit."""
    _open(server, old)
    server.call("rename_collection", old, new, replace=replace)


@click.group(
    commands=[
        *(create, list_collections, rename, compact, drop, declare, drop_field),
        *(upsert_file, get, delete, search, similar, count, facet),
    ]
)
def collection() -> None:
    """Keep rows with ids and fields, and search them under a filter.

    \b
      tensorwire collection create docs --dim 384 --metric cosine
      tensorwire collection upsert docs docs.parquet
      tensorwire collection search docs queries.npy --where '{"year": 2026}' --fields title
      tensorwire collection search docs --match 'title=river delta'
    """


def _open(server: Server, name: str) -> tuple[Any, CollectionInfo]:
    server.require_store()
    try:
        found = server.call("collection", name)
    except NotFoundError:
        hint = "see 'tensorwire collection list'"
        raise CommandError(f"no collection is named {quoted(name)}; {hint}") from None
    return found, found.info(timeout=server.timeout)


def _with_vector(server: Server, inputs: Inputs, options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `count` and `facet`, with the file of ``--near`` read."""
    if (options["near"] is None) != (options["radius"] is None):
        raise click.UsageError("--near and --radius go together.")
    if (source := options["near"]) is not None:
        vectors = np.atleast_2d(server.values(inputs.load(server, source)))
        if len(vectors) != 1:
            raise CommandError(
                f"{files.label(source)}: --near takes one vector, got {len(vectors):,}"
            )
        options["near"] = vectors[0]
    return options | {"timeout": server.timeout}


def _write_hits(
    output: Output, info: CollectionInfo, asked: Contents, hits: Hits, ranking: Any
) -> None:
    arrays = {name: getattr(hits, name) for name in ("distances", "scores", "ids", "offsets")}
    fields = {name: _column(values, info.fields.get(name)) for name, values in hits.fields.items()}
    found = {"id": _column(hits.ids, info.id_type)}
    write(output, asked, arrays, found, fields, skipped=ranking.get("offset", 0))


def _typed(ids: Sequence[str], info: CollectionInfo) -> list[Any]:
    if info.id_type != "int":
        return list(ids)
    if wrong := [each for each in ids if not re.fullmatch(r"0|-?[1-9][0-9]{,18}", each)]:
        raise CommandError(f"the ids of {quoted(info.name)} are integers, got {quoted(wrong[0])}")
    return list(map(int, ids))


def _column(values: Array, kind: str | None) -> Any:
    """In Arrow, which keeps the type of a column that is empty or all null."""
    import pyarrow as pa

    from tensorwire.collection.json_text import dumps
    from tensorwire.collection.types import ARROW_TYPES

    items: Any = values.ravel()
    if kind == "json":
        items = [None if value is None else dumps(value) for value in items]
    return pa.array(items, ARROW_TYPES.get(kind or ""))


def _describe(collections: Sequence[CollectionInfo]) -> None:
    lines = [["name", "rows", "dim", "metric", "dtype", "persistent", "ids", "fields"]]
    for info in collections:
        metric = info.metric if info.p in (None, 2) else f"{info.metric} p={info.p:g}"
        fields = " ".join(f"{name}:{kind}" for name, kind in info.fields.items())
        settings = [str(info.dim), metric, info.dtype.name, "yes" if info.persistent else "no"]
        types = [info.id_type or "", text.inert(fields)]
        lines.append([info.name, str(info.count), *settings, *types])
    text.report(lines)
