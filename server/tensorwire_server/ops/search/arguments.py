"""The arguments that both searches take: their rules, and the `Search` that they come to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.indices import check_integers, check_row_numbers, row_numbers
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import DevicePart, HostPart, Part
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.rules import check_shape
from tensorwire_server.ops.search.filter import Filter, FixedMask
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import Sizes
from tensorwire_server.ops.search.sorting import MOVE_STEP


@dataclass(frozen=True)
class Arguments:
    corpus: Operand
    queries: Operand | None
    metric: Metric
    mask: Operand | None = None
    include: Operand | None = None
    exclude: Operand | None = None
    groups: Operand | None = None
    query_groups: Operand | None = None
    candidates: Operand | None = None
    lengths: Operand | None = None

    @cached_property
    def batched(self) -> bool:
        return self.corpus.ndim == 3

    @cached_property
    def axes(self) -> Shape:
        """The axes of the queries, less the features: none for a single vector."""
        return (self.queries or self.corpus).shape[:-1]

    @cached_property
    def count(self) -> int:
        return math.prod(self.axes)

    @cached_property
    def filtered(self) -> bool:
        return bool(self.mask or self.include or self.exclude)

    @cached_property
    def uneven(self) -> bool:
        """Whether queries may differ in how many rows are eligible."""
        return bool(self.groups or self.candidates or self.lengths)

    @cached_property
    def width(self) -> int:
        """The number of each query's candidates, or 0."""
        return self.candidates.shape[-1] if self.candidates else 0

    @cached_property
    def choices(self) -> int:
        """The most rows that a query can have to choose from."""
        listed = [self.include.size] if self.include else []
        listed += self.candidates.shape[-1:] if self.candidates else []
        return max(min([self.corpus.shape[-2] - (self.queries is None), *listed]), 0)

    def scratch(self, rows: int) -> int:
        """For `search` in so many rows: flags for each, and lists as int64, sorted and cut."""
        listed = sum(each.size for each in (self.include, self.exclude) if each)
        numbers = (self.groups, self.query_groups, self.candidates, self.lengths)
        flags = 2 * rows if self.mask else 0
        return flags + 40 * listed + sum(10 * each.size for each in numbers if each)

    def check_shapes(self) -> None:
        if self.batched:
            self._check_batch()
        else:
            self._check_single()
        self.metric.check_rows(queries=self.queries, corpus=self.corpus)

    def check_radius(self, radius: float, radii: Operand | None) -> None:
        """`check_shapes`, for a search within one radius, or within one for each query."""
        if self.corpus.ndim != 2:
            raise InvalidArgumentError(f"corpus must have shape (N, M), got {self.corpus.shape}")
        self.check_shapes()
        if math.isnan(radius):
            raise InvalidArgumentError(f"radius must be a number, got {radius}")
        if radii is not None and radius:
            raise InvalidArgumentError(f"radius must be unset beside radii, got {radius}")
        if radii is not None and radii.ndim:
            check_shape("radius", radii, (self.count,))

    def limits(self, ctx: Context, radius: float, radii: Operand | None) -> Array:
        limits: Array = np.full(
            self.count, radius if radii is None else radii.host(ctx), np.float64
        )
        if np.isnan(limits).any():
            raise InvalidArgumentError("radius must be a number, got nan")
        return limits

    def _check_single(self) -> None:
        rows, features = self.corpus.shape
        queries = self.queries
        if queries is not None and (queries.ndim > 2 or queries.shape[-1:] != (features,)):
            raise InvalidArgumentError(
                f"queries must have shape (Q, {features}) or ({features},) to match the corpus, "
                f"got {queries.shape}"
            )
        if self.lengths is not None:
            raise InvalidArgumentError(
                f"lengths goes only with a corpus of shape (B, N, M), got {self.corpus.shape}"
            )
        self._check_filter(rows)
        if self.query_groups and not self.groups:
            raise InvalidArgumentError("query_groups needs groups, which has one for each row")
        if self.groups and queries and not self.query_groups:
            raise InvalidArgumentError("groups needs query_groups, unless queries is None")
        if self.query_groups and not queries:
            raise InvalidArgumentError("a self-search takes only groups, and no query_groups")
        for name, groups, shape in (
            ("groups", self.groups, (rows,)),
            ("query_groups", self.query_groups, self.axes),
        ):
            if groups is not None:
                check_shape(name, groups, shape)
                check_integers(name, groups)
        if self.candidates is not None:
            check_row_numbers("candidates", self.candidates)
            if not self.candidates.ndim or self.candidates.shape[:-1] != self.axes:
                wanted = f"({self.count}, C)" if self.axes else "(C,)"
                raise InvalidArgumentError(
                    f"candidates must have shape {wanted}, got {self.candidates.shape}"
                )

    def _check_filter(self, rows: int) -> None:
        if self.mask is not None:
            check_shape("mask", self.mask, (rows,))
            if self.mask.dtype.kind != "b" and rows:
                raise InvalidArgumentError(f"mask must hold booleans, got {self.mask.dtype}")
        for name, listed in (("include", self.include), ("exclude", self.exclude)):
            if listed is not None:
                check_row_numbers(name, listed)
                if listed.ndim > 1:
                    raise InvalidArgumentError(
                        f"{name} must be a list of row numbers, got shape {listed.shape}"
                    )

    def _check_batch(self) -> None:
        batch, _, features = self.corpus.shape
        queries = self.queries
        if queries is not None and (queries.ndim != 3 or queries.shape[::2] != (batch, features)):
            raise InvalidArgumentError(
                f"queries must have shape ({batch}, Q, {features}) to match the corpus, "
                f"got {queries.shape}"
            )
        if self.filtered or self.groups or self.query_groups or self.candidates:
            raise InvalidArgumentError(
                f"a batch of corpora, of shape {self.corpus.shape}, takes no filter but lengths"
            )
        if self.lengths is not None:
            check_shape("lengths", self.lengths, (batch,))
            check_row_numbers("lengths", self.lengths)

    def search(
        self, ctx: Context, sizes: Sizes, k: int | None, queries: Part | None = None
    ) -> Search:
        """Checks the values. The search has no limits yet.

        ``queries`` is a matrix that stands in for the call's own.
        """
        whole = self.corpus.part(ctx)
        if queries is None:
            queries = whole if self.queries is None else self.queries.part(ctx)
        if len(queries.shape) == 1:
            queries = _as_matrix(ctx, queries)
        rows, first_query = whole.shape[-2], 0 if self.queries is None else None
        eligible = self._filter(ctx, rows) if self.filtered else Filter.of_all(rows)
        search = Search(whole, queries, self.metric, eligible, k, None, first_query, sizes=sizes)
        if not (self.uneven or self.batched):
            return search
        groups = self.groups.host(ctx).astype(np.int64, copy=False) if self.groups else None
        return replace(
            search,
            groups=groups,
            query_groups=groups if self.queries is None else self._query_groups(ctx),
            candidates=self._candidates(ctx),
            lengths=self._lengths(ctx) if self.batched else None,
        )

    def _filter(self, ctx: Context, rows: int) -> Filter:
        if self.mask is not None:  # A plan outlasts appends, to the corpus or to the mask.
            check_shape("mask", mask := self.mask.part(ctx), (rows,))
            if isinstance(mask, FixedMask) and not (self.include or self.exclude):
                return mask.filter
        given = [o.host(ctx) if o else None for o in (self.mask, self.include, self.exclude)]
        return Filter.of(rows, *given)

    def _query_groups(self, ctx: Context) -> Array | None:
        if self.groups is None or self.query_groups is None:
            return None
        both = self.groups.host(ctx), self.query_groups.host(ctx)
        # As int64, a uint64 past its range would be taken for a negative number.
        huge = any(each.dtype == np.uint64 and int(each.max(initial=0)) >> 63 for each in both)
        if huge and any(each.min(initial=0) < 0 for each in both):
            raise InvalidArgumentError("groups and query_groups must fit in one integer type")
        return both[1].astype(np.int64, copy=False).reshape(-1)

    def _candidates(self, ctx: Context) -> Array | None:
        if self.candidates is None:
            return None
        width = self.width
        rows = row_numbers("candidates", self.candidates.host(ctx), self.corpus.shape[-2])
        rows = rows.reshape(self.count, width)
        for block in ctx.tiles(self.count if width > 1 else 0, MOVE_STEP // (2 * width + 1) + 1):
            ordered = np.sort(rows[block], axis=1)
            if (repeated := ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]]).size:
                raise InvalidArgumentError(
                    f"candidates must be distinct for each query, got {repeated[0]} twice"
                )
        return rows

    def _lengths(self, ctx: Context) -> Array:
        batch, rows, _ = self.corpus.shape
        if self.lengths is None:
            return np.full(batch * bool(self.count), rows)
        return row_numbers("lengths", self.lengths.host(ctx), rows + 1)


def _as_matrix(ctx: Context, vector: Part) -> Part:
    if isinstance(vector, DevicePart):
        return DevicePart(vector.array[None], ctx.backend)
    return HostPart(vector.read()[None])
