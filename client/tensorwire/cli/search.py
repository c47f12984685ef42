"""The ``knn`` and ``radius-search`` commands."""

import math
from typing import Any, NamedTuple

import click
import numpy as np

from tensorwire.cli import progress
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import Flag, flag_set, measure_flags
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.server import Tensor
from tensorwire.results import Array, Matches, Neighbors, StoredTensor

# Queries go in blocks, so that there is progress to show: about a second of products on a CPU,
# and never so few that reading the corpus outweighs them.
BLOCK_PRODUCTS = 1 << 35
MIN_BLOCK_QUERIES = 256

id_option = click.option(
    "--id", "id_column", metavar="COLUMN", help="Show this column beside the numbers of the rows."
)
filter_flags = flag_set(
    Flag.heading,
    "filters",
    dict,
    Flag(["--mask"], metavar="INPUT", help="Search only the rows marked 1, not 0."),
    Flag(["--exclude"], metavar="ROWS", help="Leave these out: a list like 3,10-19, or an input."),
    Flag(["--include"], metavar="ROWS", help="Search only these, given in the same way."),
)


class Ids(NamedTuple):
    queries: Array | None
    corpus: Array | None


@op_command
@click.argument("queries")
@click.argument("corpus", required=False)
@click.option("-k", type=int, default=10, show_default=True, help="Neighbours for each query.")
@id_option
@measure_flags
@filter_flags
def knn(job: Job, k: int, **rest: Any) -> None:
    """Find each query's k nearest rows of the corpus, exactly.

    With one input, each of its rows searches the others. Queries and rows count from 0.
    """
    job.output.require_several("distances and indices")
    parts, ids = _search(job, "knn", k, **rest)
    if not parts:
        return
    distances = np.concatenate([part.distances for part in parts])
    indices = np.concatenate([part.indices for part in parts])
    queries, columns = np.atleast_2d(indices).shape
    _write(job, Neighbors(distances, indices), np.arange(queries + 1) * columns, ids)


@op_command
@click.argument("queries")
@click.argument("corpus", required=False)
@click.option("-r", "--radius", type=float, required=True, help="The largest distance to keep.")
@click.option("--max-neighbors", type=int, metavar="K", help="Keep only each query's K nearest.")
@id_option
@measure_flags
@filter_flags
def radius_search(job: Job, radius: float, **rest: Any) -> None:
    """Find every row of the corpus within a radius of each query.

    With one input, each of its rows searches the others. Queries and rows count from 0.
    """
    job.output.require_several("distances, indices and offsets")
    parts, ids = _search(job, "radius_search", radius, **rest)
    if not parts:
        return
    distances = np.concatenate([part.distances for part in parts])
    indices = np.concatenate([part.indices for part in parts])
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]))
    _write(job, Matches(distances, indices, offsets), offsets, ids)


def _search(
    job: Job,
    op: str,
    limit: float,
    queries: str,
    corpus: str | None,
    id_column: str | None,
    measure: dict[str, Any],
    filters: dict[str, str | None],
    **options: Any,
) -> tuple[list[Any], Ids]:
    """The op's results for consecutive blocks of the queries, or none if they are stored."""
    server = job.server
    asked, rows, ids = _load(job, queries, corpus, id_column)
    options |= measure
    if filters["mask"] is not None:
        options["mask"] = job.inputs.vector(server, filters["mask"], bool)
    for name in ("exclude", "include"):
        if (listed := filters[name]) is not None:
            options[name] = job.inputs.rows(server, listed, math.prod(rows.shape[:1]))
    if job.stores(op, asked, rows, limit, **options):
        return [], ids

    step = max(BLOCK_PRODUCTS // max(math.prod(rows.shape), 1), MIN_BLOCK_QUERIES)
    sent_once = server.private or isinstance(rows, StoredTensor)
    if asked is None or len(asked.shape) != 2 or asked.shape[0] <= step or not sent_once:
        return [server.compute(op, asked, rows, limit, **options)], ids
    asked, parts = server.values(asked), []
    with server.reused(rows) as rows, progress.bar(op, " queries") as report:
        for start in range(0, len(asked), step):
            report(start, len(asked))
            parts.append(server.call(op, asked[start : start + step], rows, limit, **options))
    return parts, ids


def _load(
    job: Job, queries: str, corpus: str | None, id_column: str | None
) -> tuple[Tensor | None, Tensor, Ids]:
    """The queries, which are None in a search of the rows against each other, and the rows."""
    if id_column is not None and job.output.stored is not None:
        raise CommandError("a stored result holds no ids; leave out --id, or write a file")
    asked, query_ids = job.inputs.with_ids(job.server, queries, id_column)
    rows, ids = asked, query_ids
    if corpus is not None:
        rows, ids = job.inputs.with_ids(job.server, corpus, id_column)
    if id_column is not None and query_ids is None and ids is None:
        raise CommandError(f"--id: no input has a column named {quoted(id_column)}")
    return None if corpus is None else asked, rows, Ids(query_ids, ids)


def _write(job: Job, found: Neighbors | Matches, offsets: Any, ids: Ids) -> None:
    arrays, columns = found._asdict(), ranks(offsets, ids.queries)
    columns["index"] = found.indices.ravel()
    if ids.queries is not None:
        arrays["query_ids"] = ids.queries
    if ids.corpus is not None:
        arrays["ids"] = ids.corpus[found.indices]
        columns["id"] = arrays["ids"].ravel()
    job.output.tensors(arrays, columns | {"distance": found.distances.ravel()})


def ranks(offsets: Array, query_ids: Array | None) -> dict[str, Array]:
    """The first columns of a search's table, which has a line for each neighbour."""
    query = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    named = {} if query_ids is None else {"query_id": query_ids[query]}
    return {"query": query, **named, "rank": np.arange(1, len(query) + 1) - offsets[query]}
