"""The plans of `knn` and `radius_search`. Only the kernels read the corpus's values."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart, Location, Part
from tensorwire_server.core.spec import Shape, Spec
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.exact_integers import may_change
from tensorwire_server.ops.plan import Outputs, Plan, Scratch, Sharing, with_headroom
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.rules import FLOAT64, INT64, float_type
from tensorwire_server.ops.search import bounds, kernels
from tensorwire_server.ops.search.arguments import Arguments
from tensorwire_server.ops.search.cuda.searches import search_scratch
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.joins import nearest, within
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
# A search that compares no more than this many is small: NumPy answers it within a second.
MAX_SMALL_COORDINATES = 1 << 26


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
    call = Arguments(
        corpus, queries, distance, mask, include, exclude, groups, query_groups, candidates, lengths
    )
    call.check_shapes()
    if k < 1:
        raise InvalidArgumentError(f"k must be at least 1, got {k}")
    rows = _planned_rows(call) if k <= corpus.shape[-2] else corpus.shape[-2]
    k = min(k, call.choices)
    shape = (*call.axes, k)
    outputs = {"distances": Spec(shape, float_type(corpus)), "indices": Spec(shape, INT64)}
    # Cutting off the columns that no query fills takes a copy.
    cut = sum(spec.nbytes for spec in outputs.values()) if call.uneven else 0
    return Plan(
        outputs,
        lambda ctx: _neighbors(ctx, call, k),
        scratch=call.scratch(rows) + cut,
        tile_scratch=functools.partial(tile_scratch, call, rows, k, False),
        sharing=_sharing(call, k),
        reads_in_parts=None if call.batched else corpus,
        bounded=outputs if call.uneven or call.filtered else (),
        attachment_bytes=functools.partial(_compact_bytes, call),
        tolerates=_tolerated(call, rows),
        small=is_small(call, rows),
    )


def _planned_rows(call: Arguments) -> int:
    """More than a stored corpus has, unless other shapes depend on its length."""
    corpus = call.corpus
    may_grow = corpus.stored and corpus.size and call.queries and not (call.uneven or call.batched)
    return with_headroom(corpus.shape[0]) if may_grow else corpus.shape[-2]


def is_small(call: Arguments, rows: int) -> bool:
    """For NumPy, which takes a few nanoseconds for each pair of coordinates."""
    in_memory = call.corpus.location is Location.HOST
    return in_memory and call.count * rows * call.corpus.shape[-1] <= MAX_SMALL_COORDINATES


def _compact_bytes(call: Arguments, backend: Backend) -> int:
    """Without its compact copy, each search reads a whole file, or uploads a whole corpus."""
    corpus, on_gpu = call.corpus, backend.device_memory is not None
    if call.batched or not corpus.stored or bounds.region(call.metric) is None:
        return 0
    if backend.name == "numpy" or corpus.location is not (
        Location.HOST if on_gpu else Location.FILE
    ):
        return 0
    return compact_bytes(*corpus.shape)


def _tolerated(call: Arguments, rows: int) -> dict[Operand, range]:
    """The sizes that go with a corpus of up to ``rows`` rows."""
    now, features = call.corpus.shape[-2:]
    if rows == now:
        return {}
    tolerated = {call.corpus: range(now * features, rows * features + 1)}
    return tolerated | ({call.mask: range(now, rows + 1)} if call.mask else {})


@functools.cache
def sizes_of(of_bits: bool, tile_divisor: int) -> Sizes:
    return (BIT_SIZES if of_bits else DEFAULT_SIZES).divided(tile_divisor)


def _neighbors(ctx: Context, call: Arguments, k: int, queries: Part | None = None) -> Outputs:
    search = call.search(ctx, sizes_of(call.metric.of_bits, ctx.tile_divisor), k, queries)
    axes = call.axes if queries is None else queries.shape[:1]
    # With candidates or groups, a query's own row may not be among the eligible ones anyway.
    own_row = call.queries is None and not call.uneven
    if search.filter.count - own_row < k:
        k = max(search.filter.count - own_row, 0)
        search = replace(search, k=k)
    if not call.count * k:
        shape = (*axes, k)
        found = Found(ctx.empty(Spec(shape, search.dtype)), ctx.empty(Spec(shape, INT64)))
    elif call.batched:
        found = kernels.nearest_in_batch(ctx, search.checked(ctx))
    else:
        found = nearest(ctx, search)
    if call.uneven and found.indices.size:
        found = kernels.pad(ctx, found, search.rows)
    shape = (*axes, found.indices.shape[-1])
    return {"distances": found.distances.reshape(shape), "indices": found.indices.reshape(shape)}


def _sharing(call: Arguments, k: int) -> Sharing[tuple[Arguments, int]] | None:
    """Calls can share a pass when all but their queries and ``k`` is the same."""
    if not (call.corpus.stored and call.queries) or call.uneven or call.batched:
        return None
    if not (0 < call.count <= MAX_SHARING_QUERIES and 0 < k <= MAX_SHARING_K):
        return None
    if may_change(call.queries.dtype, FLOAT64) and not call.metric.of_bits:
        return None  # In a pass they would become floats before they are checked.
    # With k within a factor of 2 of the largest, a member's own scratch covers its share.
    key = call.metric, capacity(k), call.count <= FEW_QUERIES
    common = call.corpus, call.mask, call.include, call.exclude
    return Sharing(key, common, (call, k), _shared_neighbors)


def _shared_neighbors(
    ctx: Context, members: Sequence[tuple[tuple[Arguments, int], Context]]
) -> list[Outputs]:
    """An answer depends on no other query, and is a prefix of that for a larger ``k``."""
    calls = [member for member, _ in members]
    first = calls[0][0]
    dtype = first.corpus.dtype if first.metric.of_bits else FLOAT64
    queries = [np.atleast_2d(call.queries.host(own)) for (call, _), own in members if call.queries]
    together = np.concatenate(queries, dtype=dtype)
    outputs = _neighbors(ctx, first, max(k for _, k in calls), HostPart(together))
    found = dict(zip(outputs, ctx.backend.all_to_host([*outputs.values()]), strict=True))
    answers: list[Outputs] = []
    start = 0
    for call, k in calls:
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
    call = Arguments(corpus, queries, distance, mask, include, exclude, groups, query_groups)
    call.check_radius(radius, radii)
    if max_neighbors is not None and max_neighbors < 1:
        raise InvalidArgumentError(f"max_neighbors must be at least 1, got {max_neighbors}")
    k = max_neighbors if max_neighbors and max_neighbors < call.choices else None
    # The matches start empty, and their memory is reserved as they are found.
    outputs = {
        "distances": Spec((0,), float_type(corpus)),
        "indices": Spec((0,), INT64),
        "offsets": Spec((call.count + 1,), INT64),
    }

    def run(ctx: Context) -> Outputs:
        search = call.search(ctx, sizes_of(distance.of_bits, ctx.tile_divisor), k)
        limits = call.limits(ctx, radius, radii)
        if not call.count * search.filter.count:
            return {name: ctx.xp.zeros(spec.shape, spec.dtype) for name, spec in outputs.items()}
        return within(ctx, replace(search, limits=limits))._asdict()

    rows = _planned_rows(call) if k == max_neighbors else corpus.shape[0]
    return Plan(
        outputs,
        run,
        # With each query's radius, and its counts of matches.
        scratch=call.scratch(rows) + 32 * call.count,
        tile_scratch=functools.partial(tile_scratch, call, rows, k or min(rows, 1), bool(k)),
        reads_in_parts=corpus,
        bounded=("distances", "indices"),
        attachment_bytes=functools.partial(_compact_bytes, call),
        tolerates=_tolerated(call, rows),
        small=is_small(call, rows),
    )


def tile_scratch(call: Arguments, rows: int, k: int, merges: bool, tile_divisor: int) -> Scratch:
    """For keeping ``k`` of ``rows`` rows for each query."""
    corpus, sizes = call.corpus, sizes_of(call.metric.of_bits, tile_divisor)
    # A cluster's answers are claimed once the number of its workers is known.
    if not call.count * k or (corpus.location is Location.CLUSTER and not call.batched):
        return Scratch(scratch=0, thread_scratch=0, gpu_scratch=0)
    in_file = corpus.location is Location.FILE
    planned = Spec((*corpus.shape[:-2], rows, corpus.shape[-1]), corpus.dtype)
    merges |= in_file and not call.batched
    file_bytes = planned.nbytes * in_file
    return part_scratch(planned.shape, file_bytes, call.count, k, call.width, sizes, merges=merges)


def part_scratch(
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
    each = sizes.thread_scratch(queries, rows, features)
    return Scratch(scratch=outside + shared, thread_scratch=each, gpu_scratch=gpu)
