"""The plans that make a write's entries. The engine then appends those, as it would any rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.limits import MAX_DIM
from tensorwire.collection.types import ID
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire_server.collection.answer import ANSWER, Answer
from tensorwire_server.collection.reads import chosen
from tensorwire_server.collection.sent import SentRows
from tensorwire_server.collection.state import State
from tensorwire_server.collection.vectors import (
    SameBits,
    check_finite,
    default_dtype,
    differ_in_sign_only,
)
from tensorwire_server.collection.where import EVERY_ROW, Where
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.search.plans import knn
from tensorwire_server.store.ledger import entries
from tensorwire_server.store.ledger import ids as index
from tensorwire_server.store.ledger.ledger import SLOT_BYTES

BYTES = np.dtype(np.uint8)
# An entry's schema and padding, with few fields.
_ENTRY_BYTES = 2048


def create_collection(
    state: State | None,
    dim: int,
    metric: str = "minkowski",
    p: float | None = None,
    dtype: str | None = None,
    persistent: bool | None = None,
    exist_ok: bool = False,
) -> Plan:
    if not 1 <= dim <= MAX_DIM:
        raise InvalidArgumentError(f"dim must be from 1 to {MAX_DIM:,}, got {dim}")
    unstated = default_dtype(metric, dim) if state is None else state.vectors.dtype
    vectors = np.empty((0, dim), dtype or unstated)
    log = [entries.header(entries.Distance(metric, p), {ID: pa.null()})]
    if state is not None:
        if not exist_ok:
            raise FailedPreconditionError(f"the collection {state.name!r} exists already")
        has, log = state.describe(), []
        for name, own, asked in (
            ("dim", has.dim, dim),
            ("metric", has.metric, metric),
            ("p", 2.0 if has.p is None else has.p, 2.0 if p is None else p),
            ("dtype", has.dtype, vectors.dtype),
            ("persistent", has.persistent, has.persistent if persistent is None else persistent),
        ):
            if own != asked:
                raise FailedPreconditionError(
                    f"the collection {has.name!r} exists with {name} {own}, and not {asked}"
                )
    knn(Operand.of(vectors), 1, metric=metric, p=p)  # It refuses what could not be searched.
    made = {"log": entries.joined(log), "vectors": vectors}
    outputs = {name: Spec(each.shape, each.dtype) for name, each in made.items()}
    return Plan(outputs, lambda ctx: made, on_host=True)


def upsert_rows(state: State, corpus: Operand, rows: SentRows, vectors: Operand) -> Plan:
    ledger, dtype = state.ledger, state.vectors.dtype
    if vectors.ndim != 2 or vectors.shape[1] != state.dim:
        raise InvalidArgumentError(
            f"vectors must have shape (N, {state.dim}), the dim of {state.name!r}, "
            f"got {vectors.shape}"
        )
    count = vectors.shape[0]

    def run(ctx: Context) -> dict[str, Any]:
        ids, fields = rows.checked(ledger.types)
        if len(ids) != count:
            raise InvalidArgumentError(
                f"vectors must have a row for each of the {len(ids):,} ids, got {count:,}"
            )
        if not count:
            return _log([])
        check_finite(ctx, "vectors", vectors)
        if differ_in_sign_only(ledger.distance.metric, vectors.dtype, dtype):
            # For the step that appends them, which has the same operand.
            vectors.dtype, vectors.parts = dtype, [SameBits(vectors.part, dtype)]
        replaced = index.find(ctx, ledger, ids)
        repeated = np.flatnonzero(~_is_last(ids))
        dead = np.concatenate([np.unique(replaced[replaced >= 0]), ledger.slots + repeated])
        return _log([entries.rows({ID: ids, **fields}), *_dead(dead)])

    # With the indexes that the ledger will have for these rows.
    scratch = rows.scratch + 2 * SLOT_BYTES * count + vectors.block_bytes
    return _appending(corpus, run, rows.nbytes + 8 * count, scratch)


def update_rows(state: State, corpus: Operand, rows: SentRows) -> Plan:
    ledger = state.ledger

    def run(ctx: Context) -> dict[str, Any]:
        ids, fields = rows.checked(ledger.types)
        slots = index.find(ctx, ledger, ids)
        if len(missing := np.flatnonzero(slots < 0)):
            raise NotFoundError(
                f"{state.name!r} has no row with the id {ids[missing[0]].as_py()!r:.100}"
            )
        if not (len(ids) and fields):
            return _log([])
        # The entry has the whole rows, so that a filter can test it by itself.
        kept = state.rows(ctx, slots, [name for name in ledger.fields if name not in fields])
        del kept[ID]
        return _log([entries.updates(slots, kept | fields)])

    return _appending(corpus, run, rows.nbytes, rows.scratch)


def delete_rows(
    state: State, corpus: Operand, ids: SentRows | None = None, where: Where = EVERY_ROW
) -> Plan:
    ledger, where = state.ledger, where.bound(state)
    # An empty filter is more likely a program's mistake than a wish to lose every row.
    if ids is None and (where.condition is None or where.condition.settled()):
        raise InvalidArgumentError("ids or a where with a condition is required")

    def run(ctx: Context) -> dict[str, Any]:
        if ids is None:
            slots = np.flatnonzero(where.flags(ctx, ledger))
        else:
            slots = np.unique(chosen(ctx, state, ids, where))
        ctx.reserve(3 * slots.nbytes)
        return _log(_dead(slots)) | {ANSWER: Answer(count=len(slots))}

    return _appending(corpus, run, 0, where.scratch(ledger) + (ids.scratch if ids else 0))


def _is_last(ids: pa.Array) -> Array:
    """Whether no later id is the same."""
    codes = pc.dictionary_encode(ids).indices.to_numpy()
    last = np.zeros(len(ids), np.int64)
    np.maximum.at(last, codes, np.arange(len(ids)))
    flags: Array = last[codes] == np.arange(len(ids))
    return flags


def _dead(slots: Array) -> list[pa.Buffer]:
    return [entries.dead(slots)] if len(slots) else []


def _log(new: list[pa.Buffer]) -> dict[str, Any]:
    return {"log": entries.joined(new)}


def _appending(
    corpus: Operand, run: Callable[[Context], dict[str, Any]], nbytes: int, scratch: int
) -> Plan:
    """``nbytes`` is a guess. The append is planned again once the entries are made."""
    outputs = {"log": Spec((nbytes + _ENTRY_BYTES,), BYTES)}
    return Plan(outputs, run, scratch, corpus=corpus, bounded=outputs, on_host=True)
