"""The ``knn`` and ``radius-search`` commands."""

import math
from collections.abc import Callable
from typing import Any

import click
import numpy as np

from tensorwire.cli import progress
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import Flag, flag_set, measure_flags
from tensorwire.cli.formats.source import Contents
from tensorwire.cli.inputs import fields_option
from tensorwire.cli.outputs import Output
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.server import Server
from tensorwire.cli.text import Columns
from tensorwire.results import StoredTensor

# Queries go in blocks, so that there is progress to show: about a second of products on a CPU,
# and never so few that reading the corpus outweighs them.
BLOCK_PRODUCTS = 1 << 35
MIN_BLOCK_QUERIES = 256

filter_flags = flag_set(
    Flag.heading,
    "filters",
    dict,
    Flag(["--mask"], metavar="INPUT", help="Search only the rows marked 1, not 0."),
    Flag(["--exclude"], metavar="ROWS", help="Leave these out: a list like 3,10-19, or an input."),
    Flag(["--include"], metavar="ROWS", help="Search only these, given in the same way."),
)


def search_command(function: Callable[..., None]) -> click.Command:
    shown = "Show this column beside the numbers of the rows."
    function = fields_option("", "show of the corpus")(measure_flags(filter_flags(function)))
    function = click.option("--id", metavar="COLUMN", help=shown)(function)
    return op_command(click.argument("queries")(click.argument("corpus", required=False)(function)))


@search_command
@click.option("-k", type=int, default=10, show_default=True, help="Neighbours for each query.")
def knn(job: Job, k: int, **rest: Any) -> None:
    """Find each query's k nearest rows of the corpus, exactly.

    With one input, each of its rows searches the others. Queries and rows count from 0.
    """
    _search(job, "knn", k, **rest)


@search_command
@click.option("-r", "--radius", type=float, required=True, help="The largest distance to keep.")
@click.option("--max-neighbors", type=int, metavar="K", help="Keep only each query's K nearest.")
def radius_search(job: Job, radius: float, **rest: Any) -> None:
    """Find every row of the corpus within a radius of each query.

    With one input, each of its rows searches the others. Queries and rows count from 0.
    """
    _search(job, "radius_search", radius, **rest)


def _search(job: Job, op: str, limit: float, queries: str, corpus: str | None, **rest: Any) -> None:
    id, fields, filters = rest.pop("id"), rest.pop("fields"), rest.pop("filters")
    job.output.require_several("distances and indices", storable=id is None and fields == ())
    asked = None if corpus is None else job.inputs.table(job.server, queries, id=id)
    rows = job.inputs.table(job.server, queries if corpus is None else corpus, id=id, fields=fields)
    first = asked or rows
    if id is not None and first.ids is None and rows.ids is None:
        raise CommandError(f"--id: no input has a column named {quoted(id)}")
    has_gaps = first.rows is not None or rows.rows is not None
    if has_gaps and (job.output.stored or any(filters.values())):
        raise CommandError("with rows skipped, filters and -o @NAME would count them wrongly")
    options = rest.pop("measure") | rest
    if filters["mask"] is not None:
        options["mask"] = job.inputs.vector(job.server, filters["mask"], bool)
    count = math.prod(rows.vectors.shape[:1])
    for name in ("exclude", "include"):
        if filters[name] is not None:
            options[name] = job.inputs.rows(job.server, filters[name], count)
    operands = asked and asked.vectors, rows.vectors, limit
    if job.stores(op, *operands, **options):
        return

    parts = _in_blocks(job.server, op, *operands, **options)
    indices = np.concatenate([part.indices for part in parts])
    indices = indices if rows.rows is None else rows.rows[indices]
    arrays = {"distances": np.concatenate([part.distances for part in parts]), "indices": indices}
    if op == "radius_search":
        arrays["offsets"] = np.cumsum(np.concatenate([[0], *(np.diff(p.offsets) for p in parts)]))
    found = {"index": indices.ravel()}
    if rows.ids is not None:
        found["id"] = rows.ids.take(found["index"])
        arrays["ids"] = np.asarray(found["id"]).reshape(indices.shape)
    fields = {name: column.take(found["index"]) for name, column in rows.fields.items()}
    write(job.output, first, arrays, found, fields)


def _in_blocks(server: Server, op: str, asked: Any, rows: Any, limit: float, **options: Any) -> Any:
    """The op's results for consecutive blocks of the queries."""
    step = max(BLOCK_PRODUCTS // max(math.prod(rows.shape), 1), MIN_BLOCK_QUERIES)
    sent_once = server.is_embedded or isinstance(rows, StoredTensor)
    if asked is None or len(asked.shape) != 2 or asked.shape[0] <= step or not sent_once:
        return [server.follow(op, asked, rows, limit, **options)]
    asked, parts = server.values(asked), []
    with server.reused(rows) as rows, progress.bar(op, " queries") as report:
        for start in range(0, len(asked), step):
            report(start, len(asked))
            parts.append(server.call(op, asked[start : start + step], rows, limit, **options))
    return parts


def write(
    output: Output,
    queries: Contents,
    arrays: Columns,
    found: Columns,
    fields: Any,
    skipped: int = 0,
) -> None:
    """An archive gets ``arrays``. A table has a line for each neighbour that was ``found``."""
    measures = {n: a for n in ("distance", "score") if (a := arrays.get(f"{n}s")) is not None}
    if (offsets := arrays.get("offsets")) is None:
        count, width = np.atleast_2d(next(iter(measures.values()))).shape
        offsets = np.arange(count + 1) * width
    counts, arrays = np.diff(offsets), {**arrays, "queries": queries.rows}
    rows = np.arange(len(counts)) if queries.rows is None else queries.rows
    columns = {"query": np.repeat(rows, counts)}
    if queries.ids is not None:
        arrays["query_ids"] = np.asarray(queries.ids.take(rows))
        columns["query_id"] = queries.ids.take(columns["query"])
    columns["rank"] = np.arange(offsets[-1]) + skipped + 1 - np.repeat(offsets[:-1], counts)
    output.rows(arrays, {**columns, **found, **{n: a.ravel() for n, a in measures.items()}}, fields)
