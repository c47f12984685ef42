"""The writes to a collection's rows and fields. Each adds its entries to a batch."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tensorwire.collection.plain import ID
from tensorwire.collection.types import ARROW_TYPES, WORDS
from tensorwire.errors import InvalidArgumentError, NotFoundError
from tensorwire_server.collection import sent
from tensorwire_server.collection.batch import Batch, Columns, in_entries
from tensorwire_server.collection.ledger import entries
from tensorwire_server.collection.ledger import ids as index
from tensorwire_server.collection.ledger.ledger import ROW_COPIES, Ledger
from tensorwire_server.collection.ledger.sizes import value_bytes, width
from tensorwire_server.collection.reads import chosen
from tensorwire_server.collection.state import State
from tensorwire_server.collection.vectors import as_stored, check_finite
from tensorwire_server.collection.where import filter_of
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.store.writes import Cast

Outputs: TypeAlias = dict[str, Any]
# The changes of type that `declare_fields` may make, beside giving a first type.
_DECLARABLE = {("int", "float"), ("string", "json")}


def upsert_rows(
    ctx: Context,
    batch: Batch,
    rows: Operand,
    vectors: Operand,
    replace_where: Operand | None = None,
) -> Outputs:
    given, ledger = rows.value(ctx), batch.state.ledger
    count = count_vectors(batch.state, vectors)
    ids, fields = sent.checked_rows(given, ledger.types, _fixed(ctx, batch), ctx.check)
    if len(ids) != count:
        raise InvalidArgumentError(
            f"vectors must have a row for each of the {len(ids):,} ids, got {count:,}"
        )
    if count:
        check_finite(ctx, "vectors", vectors)
        part = as_stored(vectors.part(ctx), batch.state.metric, batch.state.vectors.dtype)
        # Now, so that it fails no other write.
        Cast(part, batch.state.vectors.dtype, "vectors").check()
        _set_types(ctx, batch, _types({ID: ids, **fields}))
    if replace_where is not None:
        matching = filter_of(ctx, replace_where).flags(ctx, batch.settled(ctx))
        batch.add(entries.dead(np.flatnonzero(matching)))
    if count:
        batch.upsert(ctx, {ID: ids, **fields}, given.nbytes, part)
    return {}


def count_vectors(state: State, vectors: Spec) -> int:
    if vectors.shape[1:] != (state.dim,) and vectors.shape[:1] != (0,):
        raise InvalidArgumentError(
            f"vectors must have shape (N, {state.dim}), the dim of {state.name!r}, "
            f"got {vectors.shape}"
        )
    return vectors.shape[0]


def update_rows(ctx: Context, batch: Batch, rows: Operand, where: Operand | None = None) -> Outputs:
    given, now, fixed = rows.value(ctx), batch.settled(ctx), _fixed(ctx, batch)
    if where is None:
        ids, fields = sent.checked_rows(given, now.ledger.types, fixed, ctx.check)
        slots, nbytes = index.find(ctx, now.ledger, ids), given.nbytes
        if len(missing := np.flatnonzero(slots < 0)):
            raise NotFoundError(
                f"{now.name!r} has no row with the id {ids[missing[0]].as_py()!r:.100}"
            )
    else:
        fields = sent.checked_values(given, now.ledger.types, fixed, ctx.check)
        slots = np.flatnonzero(filter_of(ctx, where).flags(ctx, now))
        each = sum(width(value.type) + int(value_bytes(value)[0]) for value in fields.values())
        ctx.reserve(ROW_COPIES * (nbytes := (each + entries.SLOT_BYTES) * len(slots)))
    if len(slots) and fields:
        _set_types(ctx, batch, _types(fields))
        if where is None:
            runs = in_entries(ctx, fields, nbytes)
            batch.add([entries.updates(slots[rows], some) for rows, some in runs])
        else:
            batch.add(
                _same_values(slots, fields, max(entries.ENTRY_BYTES * len(slots) // nbytes, 1))
            )
        batch.grows = True
    return {"count": len(np.unique(slots))}


def delete_rows(
    ctx: Context, batch: Batch, ids: Operand | None = None, where: Operand | None = None
) -> Outputs:
    now, matching = batch.settled(ctx), filter_of(ctx, where)
    if ids is None:
        slots = np.flatnonzero(matching.flags(ctx, now))
    else:
        slots = np.unique(chosen(ctx, now, ids.value(ctx), matching))
    batch.add(entries.dead(slots))
    return {"count": len(slots)}


def declare_fields(ctx: Context, batch: Batch, fields: tuple[tuple[str, str], ...] = ()) -> Outputs:
    ledger, types = batch.settled(ctx).ledger, declared_types(fields)
    sent.check_declared(ledger.types, types)
    for name, kind in types.items():
        old, new = WORDS[ledger.types.get(name, pa.null())], WORDS[kind]
        is_open = old == "null" or (old == "string_list" and name not in _fixed(ctx, batch))
        if not (old == new or (old, new) in _DECLARABLE or (is_open and _holds(old, new))):
            raise InvalidArgumentError(
                f"field {name!r} is of type {old}, which cannot become {new}; drop it first"
            )
    _set_types(ctx, batch, types, ledger.declared.union(types))
    return {}


def declared_types(fields: tuple[tuple[str, str], ...]) -> dict[str, pa.DataType]:
    if len(types := {name: ARROW_TYPES[word] for name, word in fields}) < len(fields):
        raise InvalidArgumentError("fields must each come once")
    if pa.null() in types.values():
        raise InvalidArgumentError("a field must be declared with a type other than null")
    return types


def drop_field(ctx: Context, batch: Batch, name: str = "") -> Outputs:
    now = batch.settled(ctx)
    if name not in now.ledger.fields:
        raise now.no_such_field(name)
    types = {other: kind for other, kind in now.ledger.types.items() if other != name}
    batch.add([entries.fields(types, now.ledger.declared - {name})])
    return {}


def _holds(old: str, new: str) -> bool:
    """Whether a field that has had only nulls or empty lists can take the ``new`` type."""
    return old == "null" or new in ("int_list", "json")


def _fixed(ctx: Context, batch: Batch) -> frozenset[str]:
    """The fields that no write may widen. Lists count as of strings until one has an item."""
    strings, ledger = ARROW_TYPES["string_list"], batch.state.ledger
    lists = [name for name, kind in ledger.types.items() if kind == strings]
    if not all(ledger.columns[name].has_items for name in lists):
        ledger = batch.settled(ctx).ledger
    return ledger.declared.union(name for name in lists if ledger.columns[name].has_items)


def _types(columns: Columns) -> dict[str, pa.DataType]:
    return {name: values.type for name, values in columns.items()}


def _set_types(
    ctx: Context,
    batch: Batch,
    new: Mapping[str, pa.DataType],
    declared: frozenset[str] | None = None,
) -> None:
    """Adds fields and widens others, unless that would change a value."""
    ledger = batch.state.ledger
    declared = ledger.declared if declared is None else declared
    changed = {name: kind for name, kind in new.items() if ledger.types.get(name) != kind}
    if not changed and declared == ledger.declared:
        return
    ledger, nulled = batch.settled(ctx).ledger, []
    for name, kind in changed.items():
        if len(slots := _check_conversion(ctx, ledger, name, kind)):
            nulled.append(entries.updates(slots, {name: pa.nulls(len(slots), kind)}))
    batch.add([entries.fields(ledger.types | changed, declared), *nulled])
    batch.grows = True


def _check_conversion(ctx: Context, ledger: Ledger, name: str, kind: pa.DataType) -> Array:
    """Gives the slots that the new type makes null, as JSON does the text "null"."""
    column, nulled = ledger.column(name), [np.empty(0, np.int64)]
    if not column.count:
        return nulled[0]
    ctx.reserve(0 if column.kind == pa.string() else column.nbytes)  # Text stays where it is.
    for piece in column.pieces:
        ctx.check()
        current = np.flatnonzero(column.current(piece, ledger.live))
        slots, values = piece.slots()[current], piece.values.take(current)
        converted = sent.as_declared(name, values, kind, ledger.take(ID, slots), ctx.check)
        nulled.append(slots[np.asarray(converted.is_null()) & np.asarray(values.is_valid())])
    return np.concatenate(nulled)


def _same_values(slots: Array, values: Columns, step: int) -> list[entries.Entry]:
    """Entries of ``step`` rows, which share their columns."""
    repeated = {name: pa.repeat(value[0], min(step, len(slots))) for name, value in values.items()}
    runs = [slots[at : at + step] for at in range(0, len(slots), step)]
    return [entries.updates(run, {n: v[: len(run)] for n, v in repeated.items()}) for run in runs]
