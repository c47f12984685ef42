"""The ``knn`` and ``radius-search`` commands."""

import math
from typing import Any

import click
import numpy as np

from tensorwire.cli import progress
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.flags import Flag, flag_set, measure_flags
from tensorwire.results import Matches, Neighbors, StoredTensor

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


@op_command
@click.argument("queries")
@click.argument("corpus", required=False)
@click.option("-k", type=int, default=10, show_default=True, help="Neighbours for each query.")
@measure_flags
@filter_flags
def knn(job: Job, k: int, **rest: Any) -> None:
    """Find each query's k nearest rows of the corpus, exactly.

    With one input, each of its rows searches the others. Queries and rows count from 0.
    """
    job.output.require_several("distances and indices")
    parts: list[Neighbors] = _search(job, "knn", k, **rest)
    if not parts:
        return
    distances = np.concatenate([part.distances for part in parts])
    indices = np.concatenate([part.indices for part in parts])
    queries, columns = np.atleast_2d(indices).shape
    _write(job, Neighbors(distances, indices), np.arange(queries + 1) * columns)


@op_command
@click.argument("queries")
@click.argument("corpus", required=False)
@click.option("-r", "--radius", type=float, required=True, help="The largest distance to keep.")
@click.option("--max-neighbors", type=int, metavar="K", help="Keep only each query's K nearest.")
@measure_flags
@filter_flags
def radius_search(job: Job, radius: float, **rest: Any) -> None:
    """Find every row of the corpus within a radius of each query.

    With one input, each of its rows searches the others. Queries and rows count from 0.
    """
    job.output.require_several("distances, indices and offsets")
    parts: list[Matches] = _search(job, "radius_search", radius, **rest)
    if not parts:
        return
    distances = np.concatenate([part.distances for part in parts])
    indices = np.concatenate([part.indices for part in parts])
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)]))
    _write(job, Matches(distances, indices, offsets), offsets)


def _search(
    job: Job,
    op: str,
    limit: float,
    queries: str,
    corpus: str | None,
    measure: dict[str, Any],
    filters: dict[str, str | None],
    **options: Any,
) -> list[Any]:
    """The op's results for consecutive blocks of the queries, or none if they are stored."""
    server = job.server
    asked = None if corpus is None else job.load(queries)
    rows = job.load(queries if corpus is None else corpus)
    options |= measure
    if filters["mask"] is not None:
        options["mask"] = job.inputs.vector(server, filters["mask"], bool)
    for name in ("exclude", "include"):
        if (listed := filters[name]) is not None:
            options[name] = job.inputs.rows(server, listed, math.prod(rows.shape[:1]))
    if job.stores(op, asked, rows, limit, **options):
        return []

    step = max(BLOCK_PRODUCTS // max(math.prod(rows.shape), 1), MIN_BLOCK_QUERIES)
    sent_once = server.private or isinstance(rows, StoredTensor)
    if asked is None or len(asked.shape) != 2 or asked.shape[0] <= step or not sent_once:
        return [server.compute(op, asked, rows, limit, **options)]
    asked, parts = server.values(asked), []
    with server.reused(rows) as rows, progress.bar(op, " queries") as report:
        for start in range(0, len(asked), step):
            report(start, len(asked))
            parts.append(server.call(op, asked[start : start + step], rows, limit, **options))
    return parts


def _write(job: Job, found: Neighbors | Matches, offsets: Any) -> None:
    query = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    columns = {
        "query": query,
        "rank": np.arange(1, len(query) + 1) - offsets[query],
        "index": found.indices.ravel(),
        "distance": found.distances.ravel(),
    }
    job.output.tensors(found._asdict(), columns)
