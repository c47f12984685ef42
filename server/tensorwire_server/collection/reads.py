"""The plans that describe, count and download rows."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection.answer import ANSWER, Answer
from tensorwire_server.collection.sent import SentRows, checked_ids
from tensorwire_server.collection.state import State
from tensorwire_server.collection.where import EVERY_ROW, Where
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.plan import Plan
from tensorwire_server.store.ledger import ids as index


def describe_collection(state: State, corpus: Operand) -> Plan:
    return _answering(corpus, lambda ctx: Answer(info=state.describe()))


def count_rows(state: State, corpus: Operand, where: Where = EVERY_ROW) -> Plan:
    ledger, where = state.ledger, where.bound(state)
    if where.condition is None:
        return _answering(corpus, lambda ctx: Answer(count=ledger.count))
    return _answering(
        corpus,
        lambda ctx: Answer(count=int(np.count_nonzero(where.flags(ctx, ledger)))),
        where.scratch(ledger),
    )


def get_rows(
    state: State,
    corpus: Operand,
    ids: SentRows | None = None,
    where: Where = EVERY_ROW,
    fields: Sequence[str] = (),
    all_fields: bool = False,
    vectors: bool = False,
    limit: int | None = None,
    after: pa.Array | None = None,
) -> Plan:
    ledger, where, names = state.ledger, where.bound(state), state.wanted(fields, all_fields)
    if limit is not None and limit < 0:
        raise InvalidArgumentError(f"limit must be at least 0, got {limit}")
    if after is not None and len(after) != 1:
        raise InvalidArgumentError(f"after must be one id, got {len(after):,}")
    last = None if after is None else checked_ids("after", after, ledger.types)[0]

    def run(ctx: Context) -> Answer:
        if ids is None:
            slots = index.page(ctx, ledger, where.flags(ctx, ledger), last, limit)
        else:
            slots = chosen(ctx, state, ids, where)
            if limit is not None or last is not None:
                slots = index.in_order(ctx, ledger, np.unique(slots), last)[:limit]
        answer = Answer(rows={"rows": state.rows(ctx, slots, names)})
        if vectors:
            ctx.reserve(state.vectors.with_rows(len(slots)).nbytes)
            answer.tensors["vectors"] = corpus.part.read(slots)
        return answer

    paged = 32 * min(ledger.count, ledger.count if limit is None else limit)
    return _answering(corpus, run, where.scratch(ledger) + (ids.scratch if ids else paged))


def chosen(ctx: Context, state: State, ids: SentRows, where: Where) -> Array:
    """The slots of those of ``ids`` that exist and match, in their order."""
    slots = index.find(ctx, state.ledger, ids.ids(state.ledger.types))
    slots = slots[slots >= 0]
    return slots if where.condition is None else slots[where.flags(ctx, state.ledger)[slots]]


def _answering(corpus: Operand, answer: Callable[[Context], Answer], scratch: int = 0) -> Plan:
    return Plan({}, lambda ctx: {ANSWER: answer(ctx)}, scratch, corpus=corpus, on_host=True)
