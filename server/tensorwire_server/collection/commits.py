"""The steps that commit: writes that wait for the same collection go together, in one commit."""

import copy
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

from tensorwire.errors import TensorwireError
from tensorwire_server.collection import lifecycle, writes
from tensorwire_server.collection.batch import Batch
from tensorwire_server.collection.compactor import Compactor
from tensorwire_server.collection.names import tensors_of
from tensorwire_server.collection.state import current
from tensorwire_server.collection.writes import Outputs
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.ops.plan import Plan, Sharing
from tensorwire_server.ops.registry import internal
from tensorwire_server.store.store import Store
from tensorwire_server.store.transaction import Transaction

# A write, and what its call has reserved for the rows that the commit stores.
_Member: TypeAlias = tuple[Callable[[Context, Batch], Outputs], int]


@internal
def write_rows(
    compactor: Operand, collection: str, write: str, scratch: int, stores: int, **arguments: Any
) -> Plan:
    """``write`` names a function of `writes`, which takes the ``arguments``."""
    member = partial(getattr(writes, write), **arguments), stores

    def alone(ctx: Context) -> Outputs:
        keeper: Compactor = compactor.value(ctx)
        attempt = partial(_commit, ctx, keeper.store, collection, [(member, ctx)])
        with ctx.unscheduled():
            return keeper.with_room(attempt, ctx.gate.cancellation)[0] or {}

    def together(ctx: Context, members: Sequence[tuple[_Member, Context]]) -> list[Outputs | None]:
        ctx.gate.calls = [ctx.gate.cancellation]  # Each write stops at its own deadline.
        with ctx.unscheduled():
            return _commit(ctx, compactor.value(ctx).store, collection, members)

    sharing = Sharing(collection, (), member, together)
    vectors = arguments.get("vectors")
    return Plan({}, alone, scratch + stores, sharing=sharing, reads_in_parts=vectors, on_host=True)


@internal
def change_collection(compactor: Operand, change: str, **arguments: Any) -> Plan:
    """``change`` names a function of `lifecycle`, which takes the ``arguments``."""

    def run(ctx: Context) -> Outputs:
        with ctx.unscheduled():
            getattr(lifecycle, change)(ctx, compactor.value(ctx), **arguments)
        return {}

    return Plan({}, run, on_host=True)


def _commit(
    ctx: Context, store: Store, name: str, members: Sequence[tuple[_Member, Context]]
) -> list[Outputs | None]:
    """One of several that fails is left out, with no outputs. It then runs alone, to learn why."""
    with closing(Transaction(store)) as transaction:
        transaction.take_turn(tensors_of(name), ctx.gate.cancellation)
        state = current(store, name)
        batch, outputs = Batch(state, state), list[Outputs | None]()
        for (write, stores), own in members:
            before = copy.copy(batch)
            try:
                own.check()
                outputs.append(write(own, batch))
            except (TensorwireError, CallCancelledError):
                if len(members) == 1:
                    raise
                batch = before
                outputs.append(None)
            if own is not ctx:
                ctx.host_claim.absorb(own.host_claim.split(stores))
        if batch.entries or batch.waiting:
            batch.stage(ctx, transaction)
            transaction.commit(ctx.gate.cancellation, frees_space=not batch.grows)
    return outputs
