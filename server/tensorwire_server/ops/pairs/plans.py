"""The plans of `radius_count`, `find_duplicates` and `dbscan`."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.exact_integers import check_exact
from tensorwire_server.ops.pairs import clusters, counts, duplicates
from tensorwire_server.ops.pairs.rows import check_finite
from tensorwire_server.ops.plan import Outputs, Plan, Scratch
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.rules import FLOAT64, INT64, float_type
from tensorwire_server.ops.search.arguments import Arguments
from tensorwire_server.ops.search.found import NO_ROW
from tensorwire_server.ops.search.plans import is_small, sizes_of, tile_scratch
from tensorwire_server.ops.search.request import Search


@op
def radius_count(
    corpus: Operand,
    radius: float = 0.0,
    queries: Operand | None = None,
    metric: str = "minkowski",
    p: float | None = None,
    mask: Operand | None = None,
    exclude: Operand | None = None,
    include: Operand | None = None,
    radii: Operand | None = None,
) -> Plan:
    call = Arguments(corpus, queries, Metric.parse(metric, p), mask, include, exclude)
    call.check_radius(radius, radii)
    outputs = {"counts": Spec((call.count,), INT64)}
    # A row has its number, its first copy and a weight. A query has its number and its limit.
    scratch = 40 * corpus.shape[0] + 32 * call.count
    return _plan(call, "corpus", radius, radii, outputs, lambda *a: [counts.count(*a)], scratch)


@op
def find_duplicates(
    x: Operand,
    radius: float = 0.0,
    metric: str = "minkowski",
    p: float | None = None,
    mask: Operand | None = None,
) -> Plan:
    """Only a collection gives a ``mask``. The rows that it leaves out play no part."""
    call = _among(x, radius, metric, p, mask)
    most = (max(x.shape[0] - 1, 0),)
    outputs = {"rows": Spec(most, INT64), "originals": Spec(most, INT64)}
    outputs["distances"] = Spec(most, float_type(x))

    def compute(ctx: Context, search: Search) -> list[Array]:
        found = duplicates.Duplicates(ctx, search)
        rows = np.flatnonzero(found.originals != NO_ROW)
        return [rows, found.originals[rows], found.distances[rows].astype(search.dtype)]

    # A row has its limit, number, original and distance, and passes through two temporaries.
    plan = _plan(call, "x", radius, None, outputs, compute, 48 * x.shape[0], of_duplicates=True)
    return replace(plan, bounded=outputs)


@op
def dbscan(
    x: Operand,
    radius: float = 0.0,
    metric: str = "minkowski",
    p: float | None = None,
    min_samples: int = 5,
) -> Plan:
    call, rows = _among(x, radius, metric, p, None), x.shape[0]
    if min_samples < 1:
        raise InvalidArgumentError(f"min_samples must be at least 1, got {min_samples}")
    outputs = {"labels": Spec((rows,), INT64), "core": Spec((rows,), np.dtype(bool))}
    # Beside the pairs that wait, a row has seven numbers, and passes through two temporaries.
    scratch = 16 * clusters.waiting_pairs(rows, min_samples) + 72 * rows
    compute = functools.partial(clusters.dbscan, min_samples=min_samples)
    return _plan(call, "x", radius, None, outputs, compute, scratch)


def _among(
    x: Operand, radius: float, metric: str, p: float | None, mask: Operand | None
) -> Arguments:
    call = Arguments(x, None, Metric.parse(metric, p), mask)
    if x.ndim != 2:
        raise InvalidArgumentError(f"x must have shape (N, M), got {x.shape}")
    call.metric.check_rows(x=x)
    call.check_radius(radius, None)
    return call


def _plan(
    call: Arguments,
    name: str,
    radius: float,
    radii: Operand | None,
    outputs: dict[str, Spec],
    compute: Callable[[Context, Search], Collection[Array]],
    scratch: int,
    of_duplicates: bool = False,
) -> Plan:
    """``name`` is what the op calls its corpus. ``compute`` gives the outputs, on the host."""
    corpus, rows = call.corpus, call.corpus.shape[0]

    def run(ctx: Context) -> Outputs:
        search = call.search(ctx, sizes_of(call.metric.of_bits, ctx.tile_divisor), None)
        search = replace(search, limits=call.limits(ctx, radius, radii))
        # In a self-search, even a row that is not eligible is a query.
        all_used = not (of_duplicates or call.queries)
        check_finite(ctx, name, search.corpus, None if all_used else search.filter)
        if call.queries:
            check_finite(ctx, "queries", search.queries)
        if not call.metric.of_bits:
            check_exact(ctx, FLOAT64, **{name: corpus, "queries": call.queries})
        return dict(zip(outputs, map(ctx.backend.to_device, compute(ctx, search)), strict=True))

    def tiles(divisor: int) -> Scratch:
        sizes = sizes_of(call.metric.of_bits, divisor)
        needs = tile_scratch(call, rows, min(rows, 1), False, divisor)
        # A block of queries is copied.
        needs["scratch"] += min(sizes.part_bytes, (call.queries or corpus).nbytes + 32 * call.count)
        listed = min(duplicates.listed_pairs(sizes), rows * rows) * of_duplicates
        needs["scratch"] += listed * duplicates.LISTED_BYTES
        return needs

    return Plan(
        outputs,
        run,
        scratch=call.scratch(rows) + scratch,
        tile_scratch=tiles,
        reads_in_parts=corpus,
        small=is_small(call, rows),
    )
