"""The steps that count and download rows."""

from typing import Any

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection.ledger import ids as index
from tensorwire_server.collection.sent import SentRows, checked_ids, lone_ids
from tensorwire_server.collection.state import State
from tensorwire_server.collection.where import Where, filter_of, filter_scratch
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.registry import internal


@internal
def count_matches(state: Operand, corpus: Operand, where: Operand | None = None) -> Plan:
    def run(ctx: Context) -> dict[str, Any]:
        now: State = state.value(ctx)
        if where is None:
            return {"count": now.ledger.count}
        return {"count": int(np.count_nonzero(filter_of(ctx, where).flags(ctx, now)))}

    scratch = filter_scratch(corpus.shape[0], where) if where else 0
    return Plan({}, run, scratch, reads_in_parts=corpus, on_host=True)


@internal
def read_rows(
    state: Operand,
    corpus: Operand,
    fields: Operand,
    id_scratch: int,
    ids: Operand | None = None,
    where: Operand | None = None,
    vectors: bool = False,
    limit: int | None = None,
    after: Operand | None = None,
) -> Plan:
    if limit is not None and limit < 0:
        raise InvalidArgumentError(f"limit must be at least 0, got {limit}")

    def run(ctx: Context) -> dict[str, Any]:
        now: State = state.value(ctx)
        ledger, matching, last = now.ledger, filter_of(ctx, where), None
        if after is not None:
            if len(listed := after.value(ctx)) != 1:
                raise InvalidArgumentError(f"after must be one id, got {len(listed):,}")
            last = checked_ids("after", listed, ledger.types)[0]
        if ids is None:
            slots = index.page(ctx, ledger, matching.flags(ctx, now), last, limit)
        else:
            slots = chosen(ctx, now, ids.value(ctx), matching)
            if limit is not None or last is not None:
                slots = index.in_order(ctx, ledger, np.unique(slots), last)[:limit]
        outputs: dict[str, Any] = {"rows": now.rows(ctx, slots, fields.value(ctx))}
        if vectors:
            ctx.reserve(corpus.with_rows(len(slots)).nbytes)
            outputs["vectors"] = corpus.part(ctx).read(slots)
        return outputs

    slots = corpus.shape[0]
    listing = id_scratch if ids else 32 * min(slots, slots if limit is None else limit)
    scratch = filter_scratch(slots, where) + listing
    return Plan({}, run, scratch, reads_in_parts=corpus, on_host=True)


def chosen(ctx: Context, state: State, ids: SentRows, where: Where) -> Array:
    """The slots of those of ``ids`` that exist and match, in their order."""
    slots = index.find(ctx, state.ledger, lone_ids(ids, state.ledger.types))
    slots = slots[slots >= 0]
    return slots if where.condition is None else slots[where.flags(ctx, state)[slots]]
