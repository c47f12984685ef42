"""The shape rules of `knn` and `radius_search`. Only the kernels read the corpus's values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.indices import check_integers, check_range
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, Shape, Spec
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.plan import Outputs, Plan, Sharing
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.rules import FLOAT64, INT64, check_shape, float_type
from tensorwire_server.ops.search import shards
from tensorwire_server.ops.search.cpu import sizes
from tensorwire_server.ops.search.cpu.searches import nearest, within
from tensorwire_server.ops.search.cuda.searches import search_scratch
from tensorwire_server.ops.search.request import Search

# Past this many queries a pass is bound by arithmetic, so sharing it would only add waiting.
MAX_SHARING_QUERIES = 16
# Every member of a pass pays for the largest k in it.
MAX_SHARING_K = 128


@dataclass(frozen=True)
class _Call:
    """The arguments that both ops take."""

    corpus: Operand
    queries: Operand | None
    metric: Metric
    mask: Operand | None
    exclude: Operand | None

    def __post_init__(self) -> None:
        if self.corpus.ndim != 2:
            raise InvalidArgumentError(f"corpus must have shape (N, M), got {self.corpus.shape}")
        rows, features = self.corpus.shape
        queries = self.queries
        if queries is not None and (queries.ndim > 2 or queries.shape[-1:] != (features,)):
            raise InvalidArgumentError(
                f"queries must have shape (Q, {features}) or ({features},) to match the corpus, "
                f"got {queries.shape}"
            )
        if self.mask is not None:
            check_shape("mask", self.mask, (rows,))
            if self.mask.dtype.kind != "b" and rows:
                raise InvalidArgumentError(f"mask must hold booleans, got {self.mask.dtype}")
        if self.exclude is not None:
            check_integers("exclude", self.exclude)
            if self.exclude.ndim > 1:
                raise InvalidArgumentError(
                    f"exclude must be a list of row numbers, got shape {self.exclude.shape}"
                )

    @property
    def batch(self) -> Shape:
        """The axes of the queries, less the features: none for a single vector."""
        return (self.queries or self.corpus).shape[:-1]

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    def reachable(self, keep: Array | None = None) -> int:
        """The number of rows that every query has to choose from."""
        rows = self.corpus.shape[0] if keep is None else int(np.count_nonzero(keep))
        return max(rows - (self.queries is None), 0)

    def keep(self) -> Array | None:
        """Checks ``exclude`` and merges it with ``mask``."""
        keep = None if self.mask is None else self.mask.host
        if self.exclude is not None and self.exclude.size:
            rows = self.corpus.shape[0]
            check_range("exclude", self.exclude.host, rows)
            keep = np.ones(rows, bool) if keep is None else keep.copy()
            keep[self.exclude.host] = False
        return keep

    def search(self, keep: Array | None) -> Search:
        if self.queries is None:
            return Search(self.corpus, self.corpus, self.metric, keep, np.arange(self.count))
        queries = self.queries if self.batch else Operand.of(self.queries.host[None])
        return Search(self.corpus, queries, self.metric, keep)

    def question(self) -> shards.Question:
        return shards.Question.of(self.corpus, self.queries, self.metric, self.mask, self.exclude)

    def plan(self, outputs: Mapping[str, Spec], run: Callable[[Context], Outputs], k: int) -> Plan:
        """Adds the scratch and work of keeping ``k`` rows for each query."""
        rows, features = self.corpus.shape
        work = self.count * rows * max(features, 1) * self.metric.cost
        if self.corpus.location is Location.CLUSTER:
            scratch = shards.scratch(self.mask, self.exclude)
            return Plan(outputs, run, scratch, work=work, corpus=self.corpus)
        # The merged filter, and each row's own number in a self-search.
        filters = rows * ((self.exclude is not None) + 8 * (self.queries is None))
        if not self.count * k:
            return Plan(outputs, run, filters)
        shared = sizes.shared_scratch(self.count, rows, features, k)
        return Plan(
            outputs,
            run,
            scratch=filters + shared,
            gpu_scratch=max(search_scratch(self.count, rows, features, k) - shared, 0),
            thread_scratch=sizes.thread_scratch(self.count, rows, features),
            work=work,
        )


@op
def knn(
    corpus: Operand,
    k: int,
    queries: Operand | None = None,
    metric: str = "minkowski",
    p: float | None = None,
    mask: Operand | None = None,
    exclude: Operand | None = None,
) -> Plan:
    call = _Call(corpus, queries, Metric.parse(metric, p), mask, exclude)
    if k < 1:
        raise InvalidArgumentError(f"k must be at least 1, got {k}")
    k = min(k, call.reachable())
    shape = (*call.batch, k)
    outputs = {"distances": Spec(shape, float_type(corpus)), "indices": Spec(shape, INT64)}
    plan = call.plan(outputs, lambda ctx: _neighbors(ctx, call, k), k)
    return replace(plan, sharing=_sharing(call, k), bounded=outputs if mask or exclude else ())


def _neighbors(ctx: Context, call: _Call, k: int) -> Outputs:
    if call.corpus.location is Location.CLUSTER:
        return shards.neighbors(ctx, call.corpus, call.question(), call.batch, k)
    keep = call.keep()
    shape = (*call.batch, min(k, call.reachable(keep)))
    if 0 in shape:
        distances = ctx.empty(Spec(shape, float_type(call.corpus)))
        return {"distances": distances, "indices": ctx.empty(Spec(shape, INT64))}
    distances, indices = nearest(ctx, call.search(keep), shape[-1])
    return {"distances": distances.reshape(shape), "indices": indices.reshape(shape)}


def _sharing(call: _Call, k: int) -> Sharing[tuple[_Call, int]] | None:
    """Calls can share a pass when all but their queries and ``k`` is stored, and the same."""
    common = (call.corpus, call.mask, call.exclude)
    if call.queries is None or any(operand and not operand.stored for operand in common):
        return None
    if not (0 < call.count <= MAX_SHARING_QUERIES and 0 < k <= MAX_SHARING_K):
        return None
    names = tuple(operand and (operand.stored, operand.shape) for operand in common)
    # With k within a factor of 2 of the largest, a member's own scratch covers its part.
    return Sharing((names, call.metric, sizes.capacity(k)), (call, k), _shared_neighbors)


def _shared_neighbors(ctx: Context, members: Sequence[tuple[_Call, int]]) -> list[Outputs]:
    """An answer depends on no other query, and is a prefix of that for a larger ``k``."""
    first = members[0][0]
    rows = [np.atleast_2d(call.queries.host) for call, _ in members if call.queries]
    queries = Operand.of(np.concatenate(rows, dtype=FLOAT64))
    together = _Call(first.corpus, queries, first.metric, first.mask, first.exclude)
    found = _neighbors(ctx, together, max(k for _, k in members))
    answers: list[Outputs] = []
    start = 0
    for call, k in members:
        own = slice(start, start + call.count) if call.batch else start
        answers.append({name: array[own, :k].copy() for name, array in found.items()})
        start += call.count
    return answers


@op
def radius_search(
    corpus: Operand,
    radius: float,
    queries: Operand | None = None,
    metric: str = "minkowski",
    p: float | None = None,
    mask: Operand | None = None,
    exclude: Operand | None = None,
) -> Plan:
    call = _Call(corpus, queries, Metric.parse(metric, p), mask, exclude)
    if math.isnan(radius):
        raise InvalidArgumentError(f"radius must be a number, got {radius}")
    # The matches start empty, and the kernel reserves their memory as it finds them.
    outputs = {
        "distances": Spec((0,), float_type(corpus)),
        "indices": Spec((0,), INT64),
        "offsets": Spec((call.count + 1,), INT64),
    }

    def run(ctx: Context) -> Outputs:
        if corpus.location is Location.CLUSTER and call.count and corpus.shape[0]:
            return shards.matches(ctx, corpus, call.question(), radius)
        keep = call.keep()
        if not call.count or not (corpus.shape[0] if keep is None else keep.any()):
            return {name: ctx.xp.zeros(spec.shape, spec.dtype) for name, spec in outputs.items()}
        return dict(zip(outputs, within(ctx, call.search(keep), radius), strict=True))

    return replace(
        call.plan(outputs, run, min(corpus.shape[0], 1)), bounded=("distances", "indices")
    )
