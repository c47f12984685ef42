"""Copies the slices of a tensor that some indices name."""

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import Location
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops import rules
from tensorwire_server.ops.streaming import Tile, around, stream

# A slice of more elements than this is too long for one tile.
LONG_SLICE = 1 << 20
# What one read of a tensor that is not in memory brings in, unless a single row is larger.
READ_BYTES = 4 << 20
# The indices of such a read, and what a part makes of them to find their rows.
BYTES_PER_READ_ROW = 64


def scratch(x: Operand, indices: Spec, axis: int) -> int:
    needs = rules.converted_bytes(rules.INT64, indices)
    if axis == 0 and x.location in (Location.FILE, Location.CLUSTER):
        per_row = _bytes_per_read_row(x)
        needs += min(indices.size, max(READ_BYTES // per_row, 1)) * per_row
    return needs


def take(ctx: Context, x: Operand, indices: Operand, axis: int) -> Array:
    """The slices of ``x``, as ``(outer, indices, inner)``."""
    outer, count, inner = around(x.shape, axis)
    picks = rules.checked_indices(ctx, "indices", indices, count).reshape(-1)
    out = ctx.empty(Spec((outer, indices.size, inner), x.dtype))
    if out.size == 0:
        return out
    if not x.part(ctx).in_memory:
        _read_rows(ctx, x, ctx.backend.to_host(picks), out[0])
    elif inner > LONG_SLICE and ctx.backend.device_memory is None:
        _copy_long_slices(ctx, x.host(ctx).reshape(outer, count, inner), picks, out)
    else:
        gather(ctx, x.load(ctx).reshape(outer, count, inner), picks, out)
    return out


@kernel(numba=".gather_on_numba", cuda=".gather_on_cuda")
def gather(ctx: Context, x: Array, picks: Array, out: Array) -> None:
    """``out[i, j] = x[i, picks[j]]``, for arrays of three axes and int64 picks in range."""

    def work(tile: Tile) -> None:
        # In its default mode NumPy fills a temporary, in case an index is out of range.
        np.take(x[tile[0]], picks[tile[1]], axis=1, out=out[tile], mode="clip")

    stream(ctx, out.shape[:2], out.shape[2], work, converts=False)


def _copy_long_slices(ctx: Context, x: Array, picks: Array, out: Array) -> None:
    def work(tile: Tile) -> None:
        for j in range(len(picks))[tile[1]]:
            out[tile[0], j, tile[2]] = x[tile[0], picks[j], tile[2]]

    stream(ctx, out.shape, 1, work, converts=False)


def _bytes_per_read_row(x: Spec) -> int:
    """A row as it is read, and again as it is put in order."""
    return 2 * Spec(x.shape[1:], x.dtype).nbytes + BYTES_PER_READ_ROW


def _read_rows(ctx: Context, x: Operand, rows: Array, out: Array) -> None:
    """Reads only the rows that are wanted, of a tensor that may be larger than memory."""
    for tile in ctx.tiles(len(rows), max(READ_BYTES // _bytes_per_read_row(x), 1)):
        values = x.part(ctx).read(rows[tile])
        out[tile] = ctx.backend.to_device(values.reshape(len(values), -1))
