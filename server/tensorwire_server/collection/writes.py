"""The steps that make a write's entries. The store then appends those, as it would any rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.limits import MAX_DIM
from tensorwire.collection.plain import ID
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger import ids as index
from tensorwire_server.collection.ledger.ledger import SLOT_BYTES
from tensorwire_server.collection.reads import chosen
from tensorwire_server.collection.sent import COPIES, checked_rows
from tensorwire_server.collection.state import State
from tensorwire_server.collection.vectors import check_finite, checking_bytes, default_dtype
from tensorwire_server.collection.where import filter_of, filter_scratch
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops.plan import Plan
from tensorwire_server.ops.registry import internal
from tensorwire_server.ops.search.plans import knn

BYTES = np.dtype(np.uint8)
# An entry's schema and padding, with few fields.
_ENTRY_BYTES = 2048


def new_tensors(
    state: State | None,
    dim: int,
    metric: str = "minkowski",
    p: float | None = None,
    dtype: str | None = None,
    persistent: bool | None = None,
    exist_ok: bool = False,
) -> tuple[Array, Array]:
    """The log and the vectors of a new collection. For one that exists and will do, no rows."""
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
    # It refuses what could not be searched.
    knn(Operand(vectors.shape, vectors.dtype), 1, metric=metric, p=p)
    return entries.joined(log), vectors


@internal
def upsert_entries(
    state: Operand, rows: Operand, row_bytes: int, vectors: Operand, dim: int, collection: str
) -> Plan:
    if vectors.ndim != 2 or vectors.shape[1] != dim:
        raise InvalidArgumentError(
            f"vectors must have shape (N, {dim}), the dim of {collection!r}, got {vectors.shape}"
        )
    count = vectors.shape[0]

    def run(ctx: Context) -> dict[str, Any]:
        ledger = state.value(ctx).ledger
        ids, fields = checked_rows(rows.value(ctx), ledger.types)
        if len(ids) != count:
            raise InvalidArgumentError(
                f"vectors must have a row for each of the {len(ids):,} ids, got {count:,}"
            )
        if not count:
            return _log([])
        check_finite(ctx, "vectors", vectors)
        replaced = index.find(ctx, ledger, ids)
        repeated = np.flatnonzero(~_is_last(ids))
        dead = np.concatenate([np.unique(replaced[replaced >= 0]), ledger.slots + repeated])
        return _log([entries.rows({ID: ids, **fields}), *_dead(dead)])

    # With the indexes that the ledger will have for these rows.
    scratch = COPIES * row_bytes + 2 * SLOT_BYTES * count + checking_bytes(vectors)
    return _appending(run, row_bytes + 8 * count, scratch, vectors)


@internal
def update_entries(state: Operand, rows: Operand, row_bytes: int) -> Plan:
    def run(ctx: Context) -> dict[str, Any]:
        now: State = state.value(ctx)
        ledger = now.ledger
        ids, fields = checked_rows(rows.value(ctx), ledger.types)
        slots = index.find(ctx, ledger, ids)
        if len(missing := np.flatnonzero(slots < 0)):
            raise NotFoundError(
                f"{now.name!r} has no row with the id {ids[missing[0]].as_py()!r:.100}"
            )
        if not (len(ids) and fields):
            return _log([])
        # The entry has the whole rows, so that a filter can test it by itself.
        kept = now.rows(ctx, slots, [name for name in ledger.fields if name not in fields])
        del kept[ID]
        return _log([entries.updates(slots, kept | fields)])

    return _appending(run, row_bytes, COPIES * row_bytes)


@internal
def delete_entries(
    state: Operand,
    corpus: Operand,
    id_bytes: int,
    ids: Operand | None = None,
    where: Operand | None = None,
) -> Plan:
    def run(ctx: Context) -> dict[str, Any]:
        now, matching = state.value(ctx), filter_of(ctx, where)
        if ids is None:
            slots = np.flatnonzero(matching.flags(ctx, now))
        else:
            slots = np.unique(chosen(ctx, now, ids.value(ctx), matching))
        ctx.reserve(3 * slots.nbytes)
        return _log(_dead(slots)) | {"count": len(slots)}

    return _appending(run, 0, filter_scratch(corpus.shape[0], where) + COPIES * id_bytes, corpus)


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
    run: Callable[[Context], dict[str, Any]],
    nbytes: int,
    scratch: int,
    in_parts: Operand | None = None,
) -> Plan:
    """``nbytes`` is a guess. The append is planned again once the entries are made."""
    outputs = {"log": Spec((nbytes + _ENTRY_BYTES,), BYTES)}
    return Plan(outputs, run, scratch, reads_in_parts=in_parts, bounded=outputs, on_host=True)
