"""The plans of `knn` and `radius_search`. Only the kernels read the corpus's values."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location, Part
from tensorwire_server.core.spec import Array, Shape, Spec
from tensorwire_server.ops.direct import to_host
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.exact_integers import may_change
from tensorwire_server.ops.plan import Outputs, Plan, Sharing, Smaller
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.rules import FLOAT64, INT64, check_shape, float_type
from tensorwire_server.ops.search import bounds, kernels
from tensorwire_server.ops.search.arguments import Arguments
from tensorwire_server.ops.search.corpus import in_turn
from tensorwire_server.ops.search.cuda import screens
from tensorwire_server.ops.search.cuda.searches import search_scratch
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import (
    BIT_SIZES,
    DEFAULT_SIZES,
    MAX_SHARING_K,
    MERGING_BYTES,
    Sizes,
    capacity,
    compact_bytes,
    query_bytes,
)

# Past this many queries a pass is bound by arithmetic, so sharing it would only add waiting.
MAX_SHARING_QUERIES = 16
# Calls with up to this many share only with each other, and so never wait for a long pass.
FEW_QUERIES = 4


class Scratch(NamedTuple):
    """The three kinds of a `Plan`."""

    shared: int
    thread: int
    gpu: int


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

    def planned(sizes: Sizes, smaller: Smaller) -> Plan:
        scratch = _scratch(call, k, sizes)
        # Cutting off the columns that no query fills takes a copy.
        cut = sum(spec.nbytes for spec in outputs.values()) if call.uneven else 0
        return Plan(
            outputs,
            lambda ctx: _neighbors(ctx, call, k, sizes),
            scratch=call.scratch + scratch.shared + cut,
            thread_scratch=scratch.thread,
            gpu_scratch=scratch.gpu,
            sharing=_sharing(call, k, sizes),
            corpus=None if call.batched else corpus,
            bounded=outputs if call.uneven or not eligible.absent else (),
            smaller=smaller,
            spare=_spare(call),
        )

    return _shrinking(planned, BIT_SIZES if distance.of_bits else DEFAULT_SIZES)


def _neighbors(ctx: Context, call: Arguments, k: int, sizes: Sizes) -> Outputs:
    corpus, search = call.search(ctx, sizes)
    # With candidates or groups, a query's own row may not be among the eligible ones anyway.
    own_row = call.queries is None and not call.uneven
    k = min(k, max(search.filter.count - own_row, 0))
    if not call.count * k:
        shape = (*call.axes, k)
        found = Found(ctx.empty(Spec(shape, search.dtype)), ctx.empty(Spec(shape, INT64)))
    elif call.batched:
        found = kernels.nearest_in_batch(ctx, replace(search, k=k).checked(ctx))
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
    if may_change(call.queries.dtype, FLOAT64) and not call.metric.of_bits:
        return None  # Such queries may be refused, which must not fail the other calls.

    def run(ctx: Context, members: Sequence[tuple[Arguments, int]]) -> list[Outputs]:
        return _shared_neighbors(ctx, members, sizes)

    # With k within a factor of 2 of the largest, a member's own scratch covers its share.
    key = corpus.stored, call.filter, call.metric, capacity(k), sizes, call.count <= FEW_QUERIES
    return Sharing(key, (call, k), run)


def _shared_neighbors(
    ctx: Context, members: Sequence[tuple[Arguments, int]], sizes: Sizes
) -> list[Outputs]:
    """An answer depends on no other query, and is a prefix of that for a larger ``k``."""
    rows = [np.atleast_2d(call.queries.host) for call, _ in members if call.queries]
    first = members[0][0]
    dtype = first.corpus.dtype if first.metric.of_bits else FLOAT64
    together = replace(first, queries=Operand.of(np.concatenate(rows, dtype=dtype)))
    found = to_host(ctx.backend, _neighbors(ctx, together, max(k for _, k in members), sizes))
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

    def planned(sizes: Sizes, smaller: Smaller) -> Plan:
        scratch = _scratch(call, k or min(corpus.shape[0], 1), sizes, merges=bool(k))
        return Plan(
            outputs,
            lambda ctx: run(ctx, sizes),
            # With each query's radius, and its counts of matches.
            scratch=call.scratch + scratch.shared + 32 * call.count,
            thread_scratch=scratch.thread,
            gpu_scratch=scratch.gpu,
            corpus=corpus,
            bounded=("distances", "indices"),
            smaller=smaller,
            spare=_spare(call),
        )

    return _shrinking(planned, BIT_SIZES if distance.of_bits else DEFAULT_SIZES)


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

    def planned(sizes: Sizes, smaller: Smaller) -> Plan:
        count, k, width = largest.count, largest.k or 1, largest.candidate_count
        part = largest.corpus
        scratch = _part_scratch(part.shape, _file_bytes(part), count, k, width, sizes, merges=False)
        return Plan(
            {},
            lambda ctx: run(ctx, sizes),
            scratch=scratch.shared + count * k * MERGING_BYTES,
            thread_scratch=scratch.thread,
            gpu_scratch=scratch.gpu,
            smaller=smaller,
        )

    return _shrinking(planned, DEFAULT_SIZES)


def _shrinking(planned: Callable[[Sizes, Smaller], Plan], sizes: Sizes) -> Plan:
    """A ``planned`` that named itself would be in a cycle, and keep its tensors after the call."""
    return planned(sizes, None if sizes.least else lambda: _shrinking(planned, sizes.halved()))


def _spare(call: Arguments) -> dict[str, int]:
    """Without its compact copy, each search reads a whole file, or uploads a whole corpus."""
    corpus = call.corpus
    if call.batched or bounds.region(call.metric) is None:
        return {}
    if corpus.location is Location.FILE:
        return {"numba": compact_bytes(*corpus.shape)}
    if corpus.stored and corpus.location is Location.HOST:
        return {"cuda": screens.compact_bytes(corpus)}
    return {}


def _scratch(call: Arguments, k: int, sizes: Sizes, merges: bool = False) -> Scratch:
    """For keeping ``k`` rows for each query."""
    corpus = call.corpus
    # A cluster's answers are claimed once the number of its workers is known.
    if not call.count * k or (corpus.location is Location.CLUSTER and not call.batched):
        return Scratch(0, 0, 0)
    merges |= corpus.location is Location.FILE and not call.batched
    return _part_scratch(
        corpus.shape, _file_bytes(corpus), call.count, k, call.width, sizes, merges=merges
    )


def _file_bytes(part: Operand | Part) -> int:
    return part.nbytes if part.location is Location.FILE else 0


@functools.lru_cache(maxsize=256)  # Working it out is a twentieth of a small search.
def _part_scratch(
    shape: Shape, file_bytes: int, queries: int, k: int, width: int, sizes: Sizes, *, merges: bool
) -> Scratch:
    """For keeping ``k`` rows of a part for each query, perhaps among ``width`` candidates."""
    (rows, features), outside = shape[-2:], 0
    if merges:
        queries = min(queries, sizes.round_queries(features, k, width))
        outside += queries * (8 * features + MERGING_BYTES * k)
    outside += min(file_bytes, max(sizes.part_bytes, file_bytes // max(rows, 1)))
    shared = sizes.shared_scratch(queries, rows, query_bytes(features, k, width))
    gpu = max(search_scratch(sizes, shape, queries, k, width) - shared, 0)
    return Scratch(outside + shared, sizes.thread_scratch(queries, rows, features), gpu)
