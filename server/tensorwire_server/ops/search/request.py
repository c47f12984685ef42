"""What a search kernel is asked."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart, Part
from tensorwire_server.core.spec import Array, DType, Spec
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.exact_integers import check_part, may_change
from tensorwire_server.ops.rules import FLOAT64, float_type
from tensorwire_server.ops.search.filter import Filter
from tensorwire_server.ops.search.sizes import DEFAULT_SIZES, Sizes
from tensorwire_server.ops.search.sorting import Scored

# Is handed pairs that are within their limit, up to `SORT_STEP` at a time, and may keep the arrays.
Take: TypeAlias = Callable[[Scored], None]


@dataclass(slots=True)
class Search:
    """Queries, some rows of a corpus, and which of those may answer which query.

    Every value has been checked, and every plain array is on the host. Kernels number rows from
    the first of ``corpus``, as the methods here do. It is never changed, but `replace`d.
    """

    # (N, M), of any type. In a batch, (B, N, M).
    corpus: Part
    # (Q, M), of any type. In a batch, (B, Q, M).
    queries: Part
    metric: Metric
    # The rows that are eligible for all queries.
    filter: Filter
    # The most rows to find for each query, or None for all that are within its limit.
    k: int | None
    # (Q,) float64: the distance past which a query wants no row, or NaN where it has none.
    limits: Array | None = None
    # In a self-search, which row of the whole tensor the first query is. See `own_rows`.
    first_query: int | None = None
    # (N,) and (Q,) int64. A row of the query's own group is not eligible.
    groups: Array | None = None
    query_groups: Array | None = None
    # (Q, C) int64 rows of the whole tensor, outside which none is eligible. See `candidates_of`.
    candidates: Array | None = None
    # In a batch, (B,) int64: how many rows of each corpus count. No other filter applies there.
    lengths: Array | None = None
    sizes: Sizes = DEFAULT_SIZES
    # On the CPU, this gets the matches of one part in place of the answer, which stays empty.
    take: Take | None = None
    # The type that distances are rounded to, before they are compared.
    dtype: DType = field(init=False)
    # Q, N and M.
    count: int = field(init=False)
    rows: int = field(init=False)
    features: int = field(init=False)

    def __post_init__(self) -> None:
        self.dtype, self.count = _result_type(self.corpus.dtype), self.queries.shape[-2]
        self.rows, self.features = self.corpus.shape[-2:]

    @property
    def candidate_count(self) -> int:
        return 0 if self.candidates is None else int(self.candidates.shape[1])

    @property
    def symmetric(self) -> bool:
        """Whether all rows search each other, with the same limit."""
        same = self.limits is None or bool((self.limits == self.limits[:1]).all())
        return self.queries is self.corpus and self.first_query is not None and same

    def checked(self, ctx: Context) -> "Search":
        """Itself, unless float64, in which distances are summed, would change an integer."""
        changing = may_change(self.corpus.dtype, FLOAT64) or may_change(self.queries.dtype, FLOAT64)
        if changing and not self.metric.of_bits:
            check_part(ctx, FLOAT64, "corpus", self.corpus)
            check_part(ctx, FLOAT64, "queries", self.queries)
        return self

    def limits_of(self, block: slice) -> Array:
        """A new array of the limits of some queries."""
        if self.limits is None:
            return np.full(block.stop - block.start, np.nan)
        return self.limits[block].copy()

    def own_rows(self, block: slice) -> Array | None:
        """In a self-search, the row that each of these queries leaves out. It may lie elsewhere."""
        if self.first_query is None:
            return None
        return np.arange(block.start, block.stop) + (self.first_query - self.corpus.start)

    def left_out(self, block: slice) -> Array | None:
        """A new array of each query's group or, without groups, of its `own_rows`."""
        groups = self.query_groups
        return self.own_rows(block) if groups is None else groups[block].copy()

    def candidates_of(self, block: slice) -> Array:
        """These queries' candidates, with -1 for those in other parts or outside the filter."""
        assert self.candidates is not None
        rows = self.candidates[block] - self.corpus.start
        here = (rows >= 0) & (rows < self.rows)
        here[here] = self.filter.admits(rows[here])
        return np.where(here, rows, -1)

    def of_part(self, part: Part) -> "Search":
        """The same search in ``part``, which holds some of these rows."""
        if part is self.corpus:
            return self
        start = part.start - self.corpus.start
        rows = slice(start, start + part.shape[0])
        return replace(
            self, corpus=part, filter=self.filter.cut(rows), groups=_at(self.groups, rows)
        )

    def of_queries(self, block: slice) -> "Search":
        """The same search for some of the queries, which are read into host memory."""
        return replace(
            self,
            queries=HostPart(self.queries.read(block)),
            limits=_at(self.limits, block),
            first_query=None if self.first_query is None else self.first_query + block.start,
            query_groups=_at(self.query_groups, block),
            candidates=_at(self.candidates, block),
        )


@functools.cache
def _result_type(corpus: DType) -> DType:
    return float_type(Spec((), corpus))


def _at(array: Array | None, where: slice) -> Array | None:
    return None if array is None else array[where]
