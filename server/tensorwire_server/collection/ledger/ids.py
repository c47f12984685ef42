"""Finds slots by id, and lists them in order of id. Each index is made when first needed."""

import bisect

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorwire.collection.plain import ID
from tensorwire_server.collection.ledger.ledger import SLOT_SCRATCH, Ledger
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array

# Ids are hashed this many at a time, and a page looks at as many slots at a time.
_STEP = 1 << 14
# The slots that came since the ids were sorted are sorted for each page, up to this share.
_UNSORTED_SHARE = 1 / 16


def find_scratch(ledger: Ledger) -> int:
    """What `find` needs, beside the ids that it is given."""
    return SLOT_SCRATCH * (ledger.slots - ledger.by_hash[1])


def find(ctx: Context, ledger: Ledger, ids: pa.Array) -> Array:
    """The live slot of each id, or -1."""
    found = np.full(len(ids), -1)
    if not (ledger.count and len(ids)):
        return found
    runs, indexed = ledger.by_hash
    if indexed < ledger.slots:
        slots = indexed + np.flatnonzero(ledger.live[indexed:])
        keys = np.empty(len(slots), np.int64)
        for some in ledger.columns[ID].selections(slots):
            keys[some.places] = _hashes(ctx, some.values)
        runs = runs.with_pairs(keys, slots)
        ledger.by_hash = runs, ledger.slots
    places, slots = runs.find(_hashes(ctx, ids))
    live = ledger.live[slots]
    places, slots = places[live], slots[live]
    if ids.type == pa.string() and len(slots):  # Two strings may have one hash.
        same = pc.equal(ledger.take(ID, slots), ids.take(places)).to_numpy(zero_copy_only=False)
        places, slots = places[same], slots[same]
    found[places] = slots
    return found


def _hashes(ctx: Context, ids: pa.Array) -> Array:
    keys = np.empty(len(ids), np.int64)
    for tile in ctx.tiles(len(ids), _STEP):
        some = ids[tile].to_numpy(zero_copy_only=False)
        keys[tile] = np.fromiter(map(hash, some), np.int64) if some.dtype == object else some
    return keys


def page(
    ctx: Context, ledger: Ledger, flags: Array, after: pa.Scalar | None, limit: int | None
) -> Array:
    """The first ``limit`` flagged slots whose ids come ``after`` one, in order of id."""
    count = int(np.count_nonzero(flags))
    limit = count if limit is None else limit
    if count <= _UNSORTED_SHARE * ledger.slots:
        return in_order(ctx, ledger, np.flatnonzero(flags), after)[:limit]
    order, covered = ledger.by_id
    if ledger.slots - covered > _UNSORTED_SHARE * ledger.slots:
        ctx.reserve(SLOT_SCRATCH * ledger.slots)
        pieces = ledger.columns[ID].base
        slots = np.concatenate([piece.slots() for piece in pieces])
        order, covered = ledger.by_id = slots[_order([p.values for p in pieces])], ledger.slots
    if after is not None:
        # Python orders strings by code point, and Arrow by UTF-8, which comes to the same.
        def id_of(slot: np.int64) -> str | int:
            value: str | int = ledger.columns[ID].ids([int(slot)]).items[0]
            return value

        order = order[bisect.bisect_right(order, after.as_py(), key=id_of) :]
    candidates, found = [np.empty(0, np.int64)], 0
    for tile in ctx.tiles(len(order), _STEP):
        candidates.append(order[tile][flags[order[tile]]][: limit - found])
        if (found := found + len(candidates[-1])) == limit:
            break
    slots, later = np.concatenate(candidates), covered + np.flatnonzero(flags[covered:])
    return in_order(ctx, ledger, np.union1d(slots, later), after)[:limit] if len(later) else slots


def in_order(ctx: Context, ledger: Ledger, slots: Array, after: pa.Scalar | None) -> Array:
    """Those of ``slots``, which are ascending, whose ids come ``after`` one, in order of id."""
    column, chunks, kept = ledger.columns[ID], [], [np.empty(0, np.int64)]
    ctx.reserve(SLOT_SCRATCH * len(slots) + int(column.sizes(slots).sum()))
    for found in column.selections(slots):
        ctx.check()
        ids, some = found.values, slots[found.places]
        if after is not None:
            later = pc.greater(ids, after)
            ids, some = ids.filter(later), some[later.to_numpy(zero_copy_only=False)]
        chunks.append(ids)
        kept.append(some)
    ordered: Array = np.concatenate(kept)[_order(chunks)] if chunks else slots[:0]
    return ordered


def _order(chunks: list[pa.Array]) -> Array:
    """They stay apart, since one array of strings holds at most 2 GiB."""
    order: Array = pc.sort_indices(pa.chunked_array(chunks)).to_numpy().view(np.int64)
    return order
