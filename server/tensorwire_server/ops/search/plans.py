"""The plans of `knn` and `radius_search`. Only the kernels read the corpus's values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location, Part
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.plan import Outputs, Plan, Sharing
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.rules import FLOAT64, INT64, check_shape, float_type
from tensorwire_server.ops.search import kernels
from tensorwire_server.ops.search.arguments import Arguments
from tensorwire_server.ops.search.corpus import in_turn
from tensorwire_server.ops.search.cuda.searches import search_scratch
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import (
    MAX_SHARING_K,
    MERGING_BYTES,
    Sizes,
    capacity,
    query_bytes,
)

# Past this many queries a pass is bound by arithmetic, so sharing it would only add waiting.
MAX_SHARING_QUERIES = 16


@op
def knn(
    corpus: Operand,
    k: int,
    queries: Operand | None = None,
    metric: str = "minkowski",
    p: float | None = None,
    mask: Operand | None = None,
    exclude: Operand | None = None,
    include: Operand | None = None,
    groups: Operand | None = None,
    query_groups: Operand | None = None,
    candidates: Operand | None = None,
    lengths: Operand | None = None,
) -> Plan:
    distance = Metric.parse(metric, p)
    if corpus.ndim not in (2, 3):
        raise InvalidArgumentError(
            f"corpus must have shape (N, M), or (B, N, M) for a batch, got {corpus.shape}"
        )
    eligible = Filter(corpus.shape[-2], mask, include, exclude)
    call = Arguments(corpus, queries, distance, eligible, groups, query_groups, candidates, lengths)
    call.check_shapes()
    if k < 1:
        raise InvalidArgumentError(f"k must be at least 1, got {k}")
    k = min(k, call.choices)
    shape = (*call.axes, k)
    outputs = {"distances": Spec(shape, float_type(corpus)), "indices": Spec(shape, INT64)}

    def planned(sizes: Sizes) -> Plan:
        plan = _plan(call, outputs, lambda ctx: _neighbors(ctx, call, k, sizes), k, sizes)
        return replace(
            plan,
            # Columns that no query fills are cut off, which takes a copy.
            scratch=plan.scratch + plan.output_bytes * call.uneven,
            sharing=_sharing(call, k, sizes),
            bounded=outputs if call.uneven or not eligible.absent else (),
        )

    return _shrinking(planned, _first_sizes(corpus))


def _neighbors(ctx: Context, call: Arguments, k: int, sizes: Sizes) -> Outputs:
    corpus, search = call.search(ctx, sizes)
    # With candidates or groups, a query's own row may not be among the eligible ones anyway.
    own_row = call.queries is None and not call.uneven
    k = min(k, max(search.filter.count - own_row, 0))
    if not call.count * k:
        shape = (*call.axes, k)
        found = Found(ctx.empty(Spec(shape, search.dtype)), ctx.empty(Spec(shape, INT64)))
    elif call.batched:
        found = kernels.nearest_in_batch(ctx, replace(search, k=k))
    else:
        found = corpus.nearest(ctx, replace(search, k=k))
    if call.uneven and found.indices.size:
        found = kernels.pad(ctx, found, search.rows)
    shape = (*call.axes, found.indices.shape[-1])
    return {"distances": found.distances.reshape(shape), "indices": found.indices.reshape(shape)}


def _sharing(call: Arguments, k: int, sizes: Sizes) -> Sharing[tuple[Arguments, int]] | None:
    """Calls can share a pass when all but their queries and ``k`` is stored, and the same."""
    corpus = call.corpus
    if not (corpus.stored and call.filter.stored and call.queries) or call.uneven or call.batched:
        return None
    if not (0 < call.count <= MAX_SHARING_QUERIES and 0 < k <= MAX_SHARING_K):
        return None

    def run(ctx: Context, members: Sequence[tuple[Arguments, int]]) -> list[Outputs]:
        return _shared_neighbors(ctx, members, sizes)

    # With k within a factor of 2 of the largest, a member's own scratch covers its share.
    return Sharing((corpus.stored, call.filter, call.metric, capacity(k), sizes), (call, k), run)


def _shared_neighbors(
    ctx: Context, members: Sequence[tuple[Arguments, int]], sizes: Sizes
) -> list[Outputs]:
    """An answer depends on no other query, and is a prefix of that for a larger ``k``."""
    rows = [np.atleast_2d(call.queries.host) for call, _ in members if call.queries]
    together = replace(members[0][0], queries=Operand.of(np.concatenate(rows, dtype=FLOAT64)))
    found = _neighbors(ctx, together, max(k for _, k in members), sizes)
    answers: list[Outputs] = []
    start = 0
    for call, k in members:
        own = slice(start, start + call.count) if call.axes else start
        answers.append({name: array[own, :k].copy() for name, array in found.items()})
        start += call.count
    return answers


@op
def radius_search(
    corpus: Operand,
    radius: float = 0.0,
    queries: Operand | None = None,
    metric: str = "minkowski",
    p: float | None = None,
    mask: Operand | None = None,
    exclude: Operand | None = None,
    include: Operand | None = None,
    groups: Operand | None = None,
    query_groups: Operand | None = None,
    radii: Operand | None = None,
    max_neighbors: int | None = None,
) -> Plan:
    distance = Metric.parse(metric, p)
    if corpus.ndim != 2:
        raise InvalidArgumentError(f"corpus must have shape (N, M), got {corpus.shape}")
    eligible = Filter(corpus.shape[0], mask, include, exclude)
    call = Arguments(corpus, queries, distance, eligible, groups, query_groups)
    call.check_shapes()
    if math.isnan(radius):
        raise InvalidArgumentError(f"radius must be a number, got {radius}")
    if radii is not None and radius:
        raise InvalidArgumentError(f"radius must be unset beside radii, got {radius}")
    if radii is not None and radii.ndim:
        check_shape("radius", radii, (call.count,))
    if max_neighbors is not None and max_neighbors < 1:
        raise InvalidArgumentError(f"max_neighbors must be at least 1, got {max_neighbors}")
    k = max_neighbors if max_neighbors and max_neighbors < call.choices else None
    # The matches start empty, and their memory is reserved as they are found.
    outputs = {
        "distances": Spec((0,), float_type(corpus)),
        "indices": Spec((0,), INT64),
        "offsets": Spec((call.count + 1,), INT64),
    }

    def run(ctx: Context, sizes: Sizes) -> Outputs:
        parts, search = call.search(ctx, sizes)
        limits: Array = np.full(call.count, radius if radii is None else radii.host, np.float64)
        if np.isnan(limits).any():
            raise InvalidArgumentError("radius must be a number, got nan")
        if not call.count * search.filter.count:
            return {name: ctx.xp.zeros(spec.shape, spec.dtype) for name, spec in outputs.items()}
        return parts.within(ctx, replace(search, k=k, limits=limits))._asdict()

    def planned(sizes: Sizes) -> Plan:
        rows = k or min(corpus.shape[0], 1)
        plan = _plan(call, outputs, lambda ctx: run(ctx, sizes), rows, sizes, merges=bool(k))
        # Each query's radius, and its counts of matches.
        scratch = plan.scratch + 32 * call.count
        return replace(plan, scratch=scratch, bounded=("distances", "indices"))

    return _shrinking(planned, _first_sizes(corpus))


def plan_in_turn(searches: Sequence[Search], load: Callable[[Context, Part], Part]) -> Plan:
    """For a worker: one search in several parts, each of which it is to ``load`` first.

    The outputs are the fields of the answer, or none if no row is eligible.
    """
    largest = max(searches, key=lambda search: search.rows)

    def run(ctx: Context, sizes: Sizes) -> Outputs:
        loaded = (replace(each, corpus=load(ctx, each.corpus), sizes=sizes) for each in searches)
        answers = [found.to_device(ctx)._asdict() for found in in_turn(ctx, loaded)]
        return {
            name: array for each in answers for name, array in each.items() if array is not None
        }

    def planned(sizes: Sizes) -> Plan:
        count, k, width = largest.count, largest.k or 1, largest.candidate_count
        plan = Plan({}, lambda ctx: run(ctx, sizes), count * k * MERGING_BYTES)
        return _with_scratch(plan, largest.corpus, count, k, width, sizes, merges=False)

    return _shrinking(planned, Sizes())


def _shrinking(planned: Callable[[Sizes], Plan], sizes: Sizes) -> Plan:
    """The plan for ``sizes``, which leads on to those for smaller ones."""
    plan = planned(sizes)
    return (
        plan if sizes.least else replace(plan, smaller=lambda: _shrinking(planned, sizes.halved()))
    )


def _first_sizes(corpus: Operand) -> Sizes:
    return Sizes()


def _plan(
    call: Arguments,
    outputs: Mapping[str, Spec],
    run: Callable[[Context], Outputs],
    k: int,
    sizes: Sizes,
    merges: bool = False,
) -> Plan:
    """Adds the scratch and work of keeping ``k`` rows for each query."""
    corpus = call.corpus
    plan = Plan(outputs, run, call.scratch, corpus=None if call.batched else corpus)
    if not call.count * k:
        return plan
    width = call.candidates.shape[-1] if call.candidates else 0
    work = call.count * (width or corpus.shape[-2]) * max(corpus.shape[-1], 1) * call.metric.cost
    plan = replace(plan, work=work)
    if corpus.location is Location.CLUSTER:
        return plan  # The answers are claimed once the number of workers is known.
    merges |= corpus.location is Location.FILE and not call.batched
    return _with_scratch(plan, corpus, call.count, k, width, sizes, merges=merges)


def _with_scratch(
    plan: Plan,
    part: Operand | Part,
    queries: int,
    k: int,
    width: int,
    sizes: Sizes,
    *,
    merges: bool,
) -> Plan:
    """Adds what it takes to keep ``k`` rows of ``part``, perhaps among ``width`` candidates."""
    (rows, features), scratch = part.shape[-2:], plan.scratch
    if merges:
        queries = min(queries, sizes.round_queries(features, k, width))
        scratch += queries * (8 * features + MERGING_BYTES * k)
    if part.location is Location.FILE:
        scratch += min(part.nbytes, max(sizes.part_bytes, part.nbytes // max(rows, 1)))
    shared = sizes.shared_scratch(queries, rows, query_bytes(features, k, width))
    return replace(
        plan,
        scratch=scratch + shared,
        gpu_scratch=max(search_scratch(sizes, part.shape, queries, k, width) - shared, 0),
        thread_scratch=sizes.thread_scratch(queries, rows, features),
    )
