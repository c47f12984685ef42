"""Finds slots by id, and lists them in order of id. Each index is made when first needed."""

import bisect

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.plain import ID
from tensorwire_server.collection.ledger.ledger import Ledger
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array

# Ids are hashed this many at a time, and a page looks at as many slots at a time.
_STEP = 1 << 14
# The slots that came since the ids were sorted are scanned for each page, up to this share.
_UNSORTED_SHARE = 1 / 16


def find(ctx: Context, ledger: Ledger, ids: pa.Array) -> Array:
    """The live slot of each id, or -1."""
    found = np.full(len(ids), -1)
    if not (ledger.count and len(ids)):
        return found
    runs, indexed = ledger.by_hash
    if indexed < ledger.slots:
        ctx.reserve(32 * (ledger.slots - indexed))
        slots = np.arange(indexed, ledger.slots)
        keys = _hashes(ctx, ledger.rows.column(ID, ids.type, indexed, ledger.slots))
        live = ledger.live(slots)
        runs = runs.with_pairs(keys[live], slots[live])
        ledger.by_hash = runs, ledger.slots
    places, slots = runs.find(_hashes(ctx, ids))
    live = ledger.live(slots)
    places, slots = places[live], slots[live]
    if ids.type == pa.string():  # Two strings may have one hash.
        same = pc.equal(ledger.take(ID, slots), ids.take(places)).to_numpy(zero_copy_only=False)
        places, slots = places[same], slots[same]
    found[places] = slots
    return found


def _hashes(ctx: Context, ids: pa.Array | pa.ChunkedArray) -> Array:
    keys = np.empty(len(ids), np.int64)
    for tile in ctx.tiles(len(ids), _STEP):
        some = ids[tile].to_numpy(zero_copy_only=False)
        keys[tile] = np.fromiter(map(hash, some), np.int64) if some.dtype == object else some
    return keys


def page(
    ctx: Context, ledger: Ledger, flags: Array, after: pa.Scalar | None, limit: int | None
) -> Array:
    """The first ``limit`` flagged slots whose ids come ``after`` one, in order of id."""
    count, kind = int(np.count_nonzero(flags)), ledger.types[ID]
    limit = count if limit is None else limit
    if count <= _UNSORTED_SHARE * ledger.slots:
        return in_order(ctx, ledger, np.flatnonzero(flags), after)[:limit]
    order = ledger.by_id
    if ledger.slots - len(order) > _UNSORTED_SHARE * ledger.slots:
        ids = ledger.rows.column(ID, kind, 0, ledger.slots)
        ctx.reserve(ids.nbytes + 8 * len(ids))
        order = ledger.by_id = pc.sort_indices(ids.combine_chunks()).to_numpy().view(np.int64)
    if after is not None:
        # Python orders strings by code point, and Arrow by UTF-8, which comes to the same.
        def id_of(slot: np.int64) -> str | int:
            value: str | int = ledger.take(ID, np.array([slot]))[0].as_py()
            return value

        rest = order[bisect.bisect_right(order, after.as_py(), key=id_of) :]
    else:
        rest = order
    candidates, found = [], 0
    for tile in ctx.tiles(len(rest), _STEP):
        candidates.append(rest[tile][flags[rest[tile]]][: limit - found])
        if (found := found + len(candidates[-1])) == limit:
            break
    candidates.append(len(order) + np.flatnonzero(flags[len(order) :]))
    slots = np.concatenate(candidates)
    return in_order(ctx, ledger, slots, after)[:limit] if len(candidates[-1]) else slots


def in_order(ctx: Context, ledger: Ledger, slots: Array, after: pa.Scalar | None) -> Array:
    """Those of ``slots`` whose ids come ``after`` one, in order of id."""
    if not len(slots):
        return slots
    ctx.reserve(32 * len(slots))
    ids = ledger.take(ID, slots)
    if after is not None:
        later = pc.greater(ids, after)
        slots, ids = slots[later.to_numpy(zero_copy_only=False)], ids.filter(later)
    ordered: Array = slots[pc.sort_indices(ids).to_numpy()]
    return ordered
