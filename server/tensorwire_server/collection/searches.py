"""The steps before and after a collection's `knn` or `radius_search`."""

import sys
from typing import Any

import numpy as np

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.collection.state import State
from tensorwire_server.collection.vectors import check_finite, checking_bytes
from tensorwire_server.collection.where import filter_of, filter_scratch
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.plan import Plan, with_headroom
from tensorwire_server.ops.registry import internal
from tensorwire_server.ops.rules import INT64

_BOOL = np.dtype(bool)
_ANY_SIZE = range(sys.maxsize)


@internal
def match(
    state: Operand,
    corpus: Operand,
    masks: bool,
    queries: Operand | None = None,
    where: Operand | None = None,
    label: str = "queries",
) -> Plan:
    """Checks the queries, and if it ``masks``, marks the slots that are live and match."""
    slots, dim = corpus.shape
    if queries is not None and (queries.ndim not in (1, 2) or queries.shape[-1] != dim):
        raise InvalidArgumentError(
            f"queries must have shape (Q, {dim}) or ({dim},), got {queries.shape}"
        )

    def run(ctx: Context) -> dict[str, Any]:
        if queries is not None:
            check_finite(ctx, label, queries)
        # The ledger keeps the part, so calls with one filter have the same, and share a pass.
        return {"mask": filter_of(ctx, where).mask(ctx, state.value(ctx))} if masks else {}

    most = with_headroom(slots)
    return Plan(
        {"mask": Spec((slots,), _BOOL)} if masks else {},
        run,
        filter_scratch(most, where) * masks + (checking_bytes(queries) if queries else 0),
        reads_in_parts=corpus,
        tolerates={corpus: range(slots * dim, most * dim + 1)},
        on_host=True,
    )


@internal
def fetch(state: Operand, fields: Operand, indices: Operand) -> Plan:
    """The ids and fields of the slots that a search found."""

    def run(ctx: Context) -> dict[str, Any]:
        slots = indices.host(ctx).reshape(-1)
        return {"rows": state.value(ctx).rows(ctx, slots, fields.value(ctx))}

    return Plan({}, run, tolerates={indices: _ANY_SIZE}, on_host=True)


@internal
def fetch_duplicates(state: Operand, rows: Operand, originals: Operand) -> Plan:
    """The ids of the slots that `find_duplicates` gave."""
    slots = {"rows": rows, "originals": originals}

    def run(ctx: Context) -> dict[str, Any]:
        return {
            name: state.value(ctx).rows(ctx, each.host(ctx), ()) for name, each in slots.items()
        }

    return Plan({}, run, tolerates=dict.fromkeys(slots.values(), _ANY_SIZE), on_host=True)


@internal
def narrow(corpus: Operand, mask: Operand) -> Plan:
    """For matching rows that search each other: a corpus, its mask, and the slot of each row.

    If few rows match, they are copied out. Else all search, and `fetch_own` drops the rest.
    """

    def run(ctx: Context) -> dict[str, Any]:
        flags = mask.host(ctx)
        slots = np.flatnonzero(flags)
        if 2 * len(slots) >= len(flags):
            return {"corpus": corpus.part(ctx), "mask": flags, "slots": np.arange(len(flags))}
        ctx.reserve(corpus.with_rows(len(slots)).nbytes)
        return {"corpus": corpus.part(ctx).read(slots), "mask": flags[slots], "slots": slots}

    outputs = {"corpus": corpus.with_rows(0), "mask": Spec((0,), _BOOL), "slots": Spec((0,), INT64)}
    return Plan(outputs, run, 17 * mask.size, reads_in_parts=corpus, bounded=outputs, on_host=True)


@internal
def fetch_own(
    state: Operand,
    fields: Operand,
    distances: Operand,
    indices: Operand,
    offsets: Operand | None = None,
    mask: Operand | None = None,
    slots: Operand | None = None,
) -> Plan:
    """`fetch` after a self-search, with the ids of the rows that searched."""

    def run(ctx: Context) -> dict[str, Any]:
        now: State = state.value(ctx)
        found: dict[str, Any] = {"distances": distances.host(ctx)}
        rows, searchers = indices.host(ctx), np.arange(now.ledger.slots)
        if offsets is not None:
            found["offsets"] = offsets.host(ctx)
        if mask is not None and slots is not None:
            kept = flags = mask.host(ctx)
            if offsets is not None:
                counts = np.diff(found["offsets"])
                found["offsets"] = np.concatenate([[0], counts[flags].cumsum()])
                kept = np.repeat(flags, counts)
            found["distances"] = found["distances"][kept]
            rows, searchers = slots.host(ctx)[rows[kept]], slots.host(ctx)[flags]
        found["rows"] = now.rows(ctx, rows.reshape(-1), fields.value(ctx))
        return found | {"query_ids": now.rows(ctx, searchers, ())}

    # Their copies, less the rows that are dropped.
    copies = distances.nbytes + 2 * indices.nbytes + (3 * offsets.nbytes if offsets else 0)
    return Plan({}, run, copies, on_host=True)
