"""The steps of a ranked search, of a keyword search, and of counts by value or by distance."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorwire.collection.boosts import Boosts
from tensorwire.collection.limits import MAX_OFFSET, MAX_ROWS_BYTES
from tensorwire.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from tensorwire_server.collection.ledger import ids as index
from tensorwire_server.collection.ranking import rounds
from tensorwire_server.collection.ranking.boosts import Boosting, check_type
from tensorwire_server.collection.ranking.groups import Groups, value_counts
from tensorwire_server.collection.ranking.rounds import Ranked, Ranker
from tensorwire_server.collection.sent import lone_ids
from tensorwire_server.collection.state import Columns, State
from tensorwire_server.collection.text.bm25 import SCORING_BYTES, Bm25
from tensorwire_server.collection.text.words import query_words
from tensorwire_server.collection.where import Where, filter_of, filter_scratch
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.plan import Plan, with_headroom
from tensorwire_server.ops.registry import internal
from tensorwire_server.ops.rules import FLOAT64, INT64, float_type
from tensorwire_server.ops.search.filter import Filter, FixedMask
from tensorwire_server.ops.search.plans import knn, sizes_of
from tensorwire_server.ops.search.request import Search

_ANY_SIZE = range(sys.maxsize)
_SCALARS = ("bool", "int", "float", "string", "timestamp")
# The first round is shared by up to so many queries, with so many places in all.
_SHARING_QUERIES, _SHARED_PLACES = 256, 1 << 18
# A hit has a slot, a distance and a score, in three arrays for its query and then among all.
_HIT_BYTES, _ANSWER_BYTES = 48, 512


@dataclass(frozen=True)
class Options:
    """What a search asks for beyond its nearest rows. It is an input, so it needs no new plan."""

    k: int
    offset: int = 0
    max_distance: float | None = None
    boost: Boosts | None = None
    group_by: str | None = None
    per_group: int = 1

    def check(self, state: State) -> None:
        _check_at_least(1, k=self.k, per_group=self.per_group)
        if not 0 <= self.offset <= MAX_OFFSET:
            raise InvalidArgumentError(
                f"offset must be from 0 to {MAX_OFFSET:,}, got {self.offset}"
            )
        if self.max_distance is not None and math.isnan(self.max_distance):
            raise InvalidArgumentError("max_distance must be a number, got nan")
        if self.group_by is not None:
            check_type(state, "group_by", self.group_by, _SCALARS)
        elif self.per_group != 1:
            raise InvalidArgumentError(f"per_group needs group_by, got {self.per_group} without it")

    def ranker(self, ctx: Context, state: State, where: Where, queries: int) -> Ranker:
        limit = math.nan if self.max_distance is None else self.max_distance
        boosting = Boosting(ctx, state, self.boost.terms, where, queries) if self.boost else None
        groups = None
        if self.group_by is not None:
            groups = Groups(state.ledger.column(self.group_by), self.per_group)
        return Ranker(ctx, self.offset + self.k, limit, boosting, groups)

    @property
    def is_flat(self) -> bool:
        return self.group_by is not None or self.max_distance is not None

    @property
    def first_round(self) -> int:
        reorders = self.boost is not None or self.group_by is not None
        return rounds.first_round(self.offset + self.k, reorders)


def _check_at_least(least: int, **numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and number < least:
            raise InvalidArgumentError(f"{name} must be at least {least}, got {number}")


@internal
def rank(
    state: Operand,
    corpus: Operand,
    options: Operand,
    first_round: int,
    metric: str,
    p: float | None = None,
    queries: Operand | None = None,
    ids: Operand | None = None,
    id_scratch: int = 0,
    where: Operand | None = None,
) -> Plan:
    """Without ``queries`` or ``ids``, the matching rows are the queries."""
    (slots, dim), distance = corpus.shape, Metric.parse(metric, p)
    most = with_headroom(slots)
    taken = min(first_round, most)
    count = queries.size // dim if queries else _SHARING_QUERIES
    sharing = min(max(count, 1), _SHARING_QUERIES, _SHARED_PLACES // taken + 1)
    block = Operand((sharing, dim), (queries or corpus).dtype)

    def run(ctx: Context) -> dict[str, Any]:
        now: State = state.value(ctx)
        asked: Options = options.value(ctx)
        matching, sizes = filter_of(ctx, where), sizes_of(distance.of_bits, ctx.tile_divisor)
        eligible, part = _eligible(ctx, now, matching), corpus.part(ctx)
        own = None if queries else _query_slots(ctx, now, ids, eligible)
        given = np.atleast_2d(queries.host(ctx)) if queries else own
        assert given is not None
        ranker = asked.ranker(ctx, now, matching, len(given))
        if not asked.is_flat:  # Then its size is known, and one too large is refused at once.
            width = min(asked.k, eligible.count - asked.offset)
            ctx.host_claim.budget.check_possible(_HIT_BYTES * len(given) * width)
        ctx.reserve(_ANSWER_BYTES * len(given))
        answers = []
        for tile in ctx.tiles(len(given), sharing):
            rows = given[tile] if queries else part.read(given[tile])
            search = Search(part, HostPart(rows), distance, eligible, taken, sizes=sizes)
            for best in ranker.best(search, tile.start, None if own is None else own[tile]):
                ctx.reserve(_HIT_BYTES * max(len(best.slots) - asked.offset, 0))
                answers.append(best.at(np.arange(asked.offset, len(best.slots))))
        axes = queries.shape[:-1] if queries else given.shape
        outputs = _joined(answers, asked, axes, float_type(corpus))
        outputs |= {} if own is None else {"searchers": own}
        return {name: ctx.backend.to_device(array) for name, array in outputs.items()}

    plan = knn(corpus, taken, block, metric, p)
    outputs = dict.fromkeys(("indices", "offsets", "searchers"), Spec((0,), INT64))
    outputs |= {"distances": Spec((0,), float_type(corpus)), "scores": Spec((0,), FLOAT64)}
    scratch = plan.scratch + plan.output_bytes + block.nbytes + id_scratch
    scratch += 2 * filter_scratch(most, True) + rounds.TAKEN_ROW_BYTES * taken
    scratch += rounds.TESTED_ROW_BYTES * min(most, rounds.TESTED_ROWS)
    small = plan.small and count <= sharing and queries is not None
    return replace(
        plan, outputs=outputs, run=run, scratch=scratch, sharing=None, bounded=outputs, small=small
    )


def _eligible(ctx: Context, state: State, where: Where) -> Filter:
    ledger = state.ledger
    if where.condition is None and ledger.count == ledger.slots:
        return Filter.of_all(ledger.slots)
    mask = where.mask(ctx, state)
    return mask.filter if isinstance(mask, FixedMask) else Filter(ledger.slots, mask.array)


def _query_slots(ctx: Context, state: State, ids: Operand | None, eligible: Filter) -> Array:
    if ids is None:
        ctx.reserve(8 * eligible.count)
        return eligible.numbers()
    wanted = lone_ids(ids.value(ctx), state.ledger.types)
    slots = index.find(ctx, state.ledger, wanted)
    if (slots < 0).any():
        missing = wanted[int(slots.argmin())].as_py()
        raise NotFoundError(f"{state.name!r} has no row with the id {missing!r:.150}")
    return slots


def _joined(
    answers: list[Ranked], asked: Options, axes: tuple[int, ...], dtype: Any
) -> dict[str, Array]:
    """A table with a line for each query, unless their answers may differ in length."""
    none = Ranked(np.empty(0, INT64), np.empty(0, dtype), np.empty(0))
    slots, distances, scores = map(np.concatenate, zip(none, *answers, strict=True))
    outputs = {"indices": slots, "distances": distances} | (
        {"scores": scores} if asked.boost else {}
    )
    counts = [len(each.slots) for each in answers]
    if asked.is_flat or len(set(counts)) > 1:
        return outputs | {"offsets": np.cumsum([0, *counts])}
    return {name: each.reshape(*axes, max(counts, default=0)) for name, each in outputs.items()}


@internal
def fetch_ranked(
    state: Operand,
    fields: Operand,
    indices: Operand,
    searchers: Operand | None = None,
    corpus: Operand | None = None,
) -> Plan:
    """The ids and fields of the hits, and with a ``corpus`` their vectors."""

    def run(ctx: Context) -> dict[str, Any]:
        now: State = state.value(ctx)
        found = indices.host(ctx)
        outputs: dict[str, Any] = {"rows": now.rows(ctx, found.reshape(-1), fields.value(ctx))}
        if searchers is not None:
            outputs["query_ids"] = now.rows(ctx, searchers.host(ctx), ())
        if corpus is not None:
            ctx.reserve(corpus.with_rows(found.size).nbytes)
            vectors = corpus.part(ctx).read(found.reshape(-1))
            outputs["vectors"] = vectors.reshape(*found.shape, now.dim)
        return outputs

    tolerates = dict.fromkeys(filter(None, (indices, searchers, corpus)), _ANY_SIZE)
    return Plan({}, run, reads_in_parts=corpus, tolerates=tolerates, on_host=True)


@internal
def search_keywords(
    state: Operand,
    corpus: Operand,
    fields: Operand,
    field: Operand,
    text: Operand,
    k: int,
    where: Operand | None = None,
) -> Plan:
    _check_at_least(1, k=k)

    def run(ctx: Context) -> dict[str, Any]:
        now: State = state.value(ctx)
        check_type(now, "field", name := field.value(ctx), ("string",))
        words, matching = query_words("text", text.value(ctx)), filter_of(ctx, where)
        bm25 = Bm25(ctx, now.ledger, name, words, matching.flags(ctx, now), matching.key)
        slots, scores = bm25.best(ctx, words, k)
        return {"scores": scores, "rows": now.rows(ctx, slots, fields.value(ctx))}

    return replace(_on_slots(corpus, where, SCORING_BYTES, run), small=True)


@internal
def count_values(
    state: Operand,
    corpus: Operand,
    field: str,
    limit: int | None = None,
    where: Operand | None = None,
    indices: Operand | None = None,
) -> Plan:
    """Among the ``indices`` that a search found, or else the rows that match."""
    _check_at_least(0, limit=limit)

    def run(ctx: Context) -> dict[str, Any]:
        now: State = state.value(ctx)
        check_type(now, "field", field, (*_SCALARS, "string_list", "int_list"))
        if indices is None:
            slots = np.flatnonzero(filter_of(ctx, where).flags(ctx, now))
        else:
            slots = np.sort(indices.host(ctx))
        values, counts = value_counts(ctx, now.ledger.column(field), slots)
        first = np.arange(len(counts))[:limit]
        if (columns := Columns({field: values.take(first)})).wire_bytes > MAX_ROWS_BYTES:
            raise ResourceExhaustedError(
                f"the values of one reply may take {MAX_ROWS_BYTES:,} bytes; give a limit"
            )
        return {"values": columns, "counts": counts[first]}

    plan = _on_slots(corpus, where, 32, run)
    return replace(plan, tolerates={**plan.tolerates, **({indices: _ANY_SIZE} if indices else {})})


@internal
def only_count(counts: Operand) -> Plan:
    return Plan({}, lambda ctx: {"count": int(counts.host(ctx)[0])}, on_host=True)


def _on_slots(corpus: Operand, where: Operand | None, slot_bytes: int, run: Any) -> Plan:
    """The plan of a step that reads no vectors, and has scratch for each slot."""
    most = with_headroom(corpus.shape[0])
    tolerates = {corpus: range(corpus.size, most * corpus.shape[1] + 1)}
    scratch = filter_scratch(most, where) + slot_bytes * most
    return Plan({}, run, scratch, reads_in_parts=corpus, tolerates=tolerates, on_host=True)
