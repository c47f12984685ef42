"""The plans of a collection's searches: those of `knn` and `radius_search`, under a mask."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection.answer import ANSWER, Answer
from tensorwire_server.collection.state import State
from tensorwire_server.collection.vectors import SameBits, check_finite, differ_in_sign_only
from tensorwire_server.collection.where import EVERY_ROW, Where
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.direct import to_host
from tensorwire_server.ops.plan import Outputs, Plan, Sharing
from tensorwire_server.ops.search.plans import knn, radius_search


def search_rows(
    state: State,
    corpus: Operand,
    k: int,
    queries: Operand | None = None,
    where: Where = EVERY_ROW,
    fields: Sequence[str] = (),
    all_fields: bool = False,
) -> Plan:
    op = functools.partial(knn, k=k)
    wanted = state.wanted(fields, all_fields)
    return _Search(state, corpus, queries, op, where.bound(state), wanted).plan()


def radius_search_rows(
    state: State,
    corpus: Operand,
    radius: float = 0.0,
    queries: Operand | None = None,
    where: Where = EVERY_ROW,
    fields: Sequence[str] = (),
    all_fields: bool = False,
    max_neighbors: int | None = None,
) -> Plan:
    op = functools.partial(radius_search, radius=radius, max_neighbors=max_neighbors)
    wanted = state.wanted(fields, all_fields)
    return _Search(state, corpus, queries, op, where.bound(state), wanted).plan()


@dataclass
class _Search:
    state: State
    corpus: Operand
    queries: Operand | None
    # Plans the search of a corpus.
    op: Callable[..., Plan]
    where: Where
    fields: Sequence[str]
    mask: Operand | None = None
    # Queries of packed bits in the collection's type, if theirs has the other sign.
    bits: Operand | None = None

    def plan(self) -> Plan:
        ledger, dim, queries = self.state.ledger, self.state.dim, self.queries
        if queries is not None and (queries.ndim not in (1, 2) or queries.shape[-1] != dim):
            raise InvalidArgumentError(
                f"queries must have shape (Q, {dim}) or ({dim},), got {queries.shape}"
            )
        dtype = self.state.vectors.dtype
        if queries and differ_in_sign_only(ledger.distance.metric, queries.dtype, dtype):
            self.bits = Operand(queries.shape, dtype)
        if self.where.condition is not None or ledger.count < ledger.slots:
            # Named for its filter, as if it were stored, so that calls with that share a pass.
            self.mask = Operand((ledger.slots,), np.dtype(bool), stored=f"where {self.where.key}")
        plan = self._planned(self.corpus, self.mask)
        if queries is not None or self.mask is None:
            return self._wrapped(plan, self_search=queries is None)
        # How many rows will search is known only once the filter has run.
        return Plan({}, self._among_matches, self.where.scratch(ledger), corpus=self.corpus)

    def _planned(self, corpus: Operand, mask: Operand | None) -> Plan:
        distance, queries = self.state.ledger.distance, self.bits or self.queries
        return self.op(corpus, queries=queries, mask=mask, metric=distance.metric, p=distance.p)

    def _wrapped(self, plan: Plan, self_search: bool) -> Plan:
        def run(ctx: Context) -> dict[str, Any]:
            self._prepare(ctx)
            searchers = np.arange(self.state.ledger.slots) if self_search else None
            return self._answer(ctx, to_host(ctx.backend, plan.run(ctx)), searchers)

        sharing, smaller = plan.sharing, plan.smaller
        filtering = self.where.scratch(self.state.ledger) if self.mask else 0
        return replace(
            plan,
            run=run,
            scratch=plan.scratch + filtering + (self.queries.block_bytes if self.queries else 0),
            sharing=sharing and Sharing(sharing.key, (self, sharing), _shared),
            smaller=smaller and (lambda: self._wrapped(smaller(), self_search)),
        )

    def _prepare(self, ctx: Context) -> None:
        """Checks the queries, and gives values to the operands that were made for the op."""
        if self.queries is not None:
            check_finite(ctx, "queries", self.queries)
            if self.bits is not None:
                self.bits.parts = [SameBits(self.queries.part, self.bits.dtype)]
        if self.mask is not None:
            self.mask.hold(self.where.flags(ctx, self.state.ledger))

    def _among_matches(self, ctx: Context) -> dict[str, Any]:
        """If few rows match, they are copied out. Else all search, and the rest are dropped."""
        assert self.mask is not None
        self._prepare(ctx)
        flags = self.mask.host
        slots = np.flatnonzero(flags)
        if 2 * len(slots) < len(flags):
            ctx.reserve(self.state.vectors.with_rows(len(slots)).nbytes)
            matches = Operand.of(self.corpus.part.read(slots))
            found = _run_now(ctx, self._planned(matches, None))
            return self._answer(ctx, found | {"indices": slots[found["indices"]]}, slots)
        found, kept = _run_now(ctx, self._planned(self.corpus, self.mask)), flags
        if "offsets" in found:
            counts = np.diff(found["offsets"])
            found["offsets"] = np.concatenate([[0], counts[slots].cumsum()])
            kept = np.repeat(flags, counts)
        found |= {name: found[name][kept] for name in ("distances", "indices")}
        return self._answer(ctx, found, slots)

    def _answer(
        self, ctx: Context, found: dict[str, Array], searchers: Array | None
    ) -> dict[str, Any]:
        rows = {"rows": self.state.rows(ctx, found.pop("indices").reshape(-1), self.fields)}
        if searchers is not None:
            rows["query_ids"] = self.state.rows(ctx, searchers, ())
        return {ANSWER: Answer(found, rows)}


def _shared(ctx: Context, members: Sequence[tuple[_Search, Sharing[Any]]]) -> list[Outputs]:
    for search, _ in members:
        search._prepare(ctx)
    answers = members[0][1].run(ctx, [sharing.member for _, sharing in members])
    return [
        search._answer(ctx, dict(found), None)
        for (search, _), found in zip(members, answers, strict=True)
    ]


def _run_now(ctx: Context, plan: Plan) -> dict[str, Array]:
    """For a plan that admission has not seen."""
    plan = plan.fitted(ctx.backend, ctx.free_bytes - 2 * plan.output_bytes)
    ctx.reserve(2 * plan.output_bytes)
    ctx.reserve_scratch(plan.scratch_on(ctx.backend))
    ctx.threads = plan.threads_on(ctx.backend)
    return to_host(ctx.backend, plan.run(ctx))
