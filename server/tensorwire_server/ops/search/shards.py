"""The other kind of corpus: one whose rows other machines hold and search."""

from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.indices import check_range
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Shape
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.plan import Outputs
from tensorwire_server.ops.rules import float_type

# For each entry of ``exclude``: its int64 copy, the sorting of that, and its parts by shard.
EXCLUDE_BYTES = 40


@dataclass(frozen=True)
class Question:
    """Like a `Search`, but nothing in it grows with the corpus unless the caller's mask does."""

    # A host array (Q, M), or None for a self-search.
    queries: Array | None
    metric: Metric
    mask: Array | None
    # Sorted, distinct rows that the mask would keep.
    exclude: Array | None
    # The number of rows that both let through.
    eligible: int

    @classmethod
    def of(
        cls,
        corpus: Operand,
        queries: Operand | None,
        metric: Metric,
        mask: Operand | None,
        exclude: Operand | None,
    ) -> "Question":
        rows = corpus.shape[0]
        kept, dropped = None if mask is None else mask.host, None
        eligible = rows if kept is None else int(np.count_nonzero(kept))
        if exclude is not None and exclude.size:
            check_range("exclude", exclude.host, rows)
            dropped = np.unique(exclude.host.astype(np.int64))
            dropped = dropped if kept is None else dropped[kept[dropped]]
            eligible -= len(dropped)
        matrix = None if queries is None else np.atleast_2d(queries.host)
        return cls(matrix, metric, kept, dropped, eligible)


class Shards(Protocol):
    """The two kernels' contracts hold here too, but the results are host arrays."""

    def nearest(self, ctx: Context, question: Question, k: int) -> tuple[Array, Array]: ...

    def within(
        self, ctx: Context, question: Question, radius: float
    ) -> tuple[Array, Array, Array]: ...


def scratch(mask: Operand | None, exclude: Operand | None) -> int:
    """The filters, and the mask's bits as they are packed and sent. Answers are claimed later."""
    return (mask.size // 4 if mask else 0) + (EXCLUDE_BYTES * exclude.size if exclude else 0)


def neighbors(ctx: Context, corpus: Operand, question: Question, batch: Shape, k: int) -> Outputs:
    shape = (*batch, min(k, max(question.eligible - (question.queries is None), 0)))
    shards = cast(Shards, corpus.part)
    if 0 in shape:
        distances, indices = np.empty(shape, float_type(corpus)), np.empty(shape, np.int64)
    else:
        distances, indices = shards.nearest(ctx, question, shape[-1])
    return _outputs(ctx, distances=distances.reshape(shape), indices=indices.reshape(shape))


def matches(ctx: Context, corpus: Operand, question: Question, radius: float) -> Outputs:
    """For at least one query and one row."""
    shards = cast(Shards, corpus.part)
    distances, indices, offsets = shards.within(ctx, question, radius)
    return _outputs(ctx, distances=distances, indices=indices, offsets=offsets)


def _outputs(ctx: Context, **arrays: Array) -> Outputs:
    return {name: ctx.backend.to_device(array) for name, array in arrays.items()}
