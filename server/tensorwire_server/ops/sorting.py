"""Stable sorts of integer keys, in tiles, so that a long one shares threads and can be stopped."""

from typing import Any

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import kernel
from tensorwire_server.core.spec import Array

# The keys that are sorted in one go: some milliseconds.
TILE = 1 << 18
# A key and a place in the sorted tiles, and again in the result.
BYTES_PER_KEY = 32
# The temporaries of sorting one tile or bucket.
BYTES_PER_TILE_KEY = 40


def scratch(count: int) -> int:
    """What `stable_sort` needs, with its result. Each thread needs `thread_scratch` more."""
    return count * BYTES_PER_KEY


def thread_scratch(count: int) -> int:
    return 0 if count <= TILE else 2 * TILE * BYTES_PER_TILE_KEY


def sort_keys(xp: Any, values: Array, descending: bool = False) -> Array:
    """Integers in the order of ``values``, with NaN last either way, and both zeros equal."""
    if values.dtype.kind != "f":
        return ~values if descending else values
    bits = values.view(f"i{values.itemsize}")
    all_but_sign = bits.dtype.type(np.iinfo(bits.dtype).max)
    magnitudes = bits & all_but_sign
    keys = xp.where(bits >= 0 if descending else bits < 0, -magnitudes, magnitudes)
    ordered: Array = xp.where(xp.isnan(values), all_but_sign, keys)
    return ordered


def sort_rows(xp: Any, keys: Array, bits: int | None = None) -> tuple[Array, Array]:
    """Sorts along the last axis in one go. Gives the sorted keys, and the places that they had.

    ``bits`` bounds the keys' magnitudes, where their type would overstate them.
    """
    shift = keys.shape[-1].bit_length()
    if (bits or 8 * keys.itemsize) + shift >= 64:
        places = xp.argsort(keys, axis=-1, kind="stable")
        return xp.take_along_axis(keys, places, -1), places
    # With its place in the low bits each key is distinct, and the fastest sort will do.
    packed = keys.astype(np.int64)
    packed <<= shift
    packed |= xp.arange(keys.shape[-1])
    packed.sort()
    places = packed & ((1 << shift) - 1)
    packed >>= shift
    return packed.astype(keys.dtype, copy=False), places


@kernel(numba=".sorting_on_numba")
def sort_row(ctx: Context, keys: Array, bits: int | None) -> tuple[Array, Array]:
    """`sort_rows` for a vector."""
    return sort_rows(ctx.xp, keys, bits)


def stable_sort(ctx: Context, keys: Array, bits: int | None = None) -> tuple[Array, Array]:
    """`sort_rows` for one long row.

    It is a sample sort. Each tile is sorted, evenly spaced samples of them all choose the borders
    of as many buckets, and each bucket then sorts its slices of the tiles. Keys count as distinct
    by their places, so no bucket has more than about two tiles of them, even if all are equal.
    """
    if len(keys) <= TILE or ctx.backend.device_memory is not None:
        return sort_row(ctx, keys, bits)
    size = -(-len(keys) // (count := -(-len(keys) // TILE)))
    by_tile, places = np.empty_like(keys), np.empty(len(keys), np.int64)

    def sort_tile(tile: slice) -> None:
        by_tile[tile], places[tile] = sort_row(ctx, keys[tile], bits)
        places[tile] += tile.start

    ctx.parallel(len(keys), size, sort_tile)
    samples = np.arange(0, len(keys), max(size // count, 1))
    borders = samples[sort_rows(np, by_tile[samples], bits)[1]][count::count]

    def cuts_of(tile: slice) -> Array:
        """Where each bucket starts in a sorted tile. Equal keys of earlier tiles come first."""
        left = by_tile[tile].searchsorted(by_tile[borders], "left")
        right = by_tile[tile].searchsorted(by_tile[borders], "right")
        within = np.clip(borders, tile.start + left, tile.start + right)
        return np.concatenate([[tile.start], within, [tile.stop]])

    cuts = np.array(ctx.parallel(len(keys), size, cuts_of))
    starts = (cuts - cuts[:, :1]).sum(axis=0)
    sorted_keys, sorted_places = np.empty_like(keys), np.empty_like(places)

    def sort_bucket(buckets: slice) -> None:
        slices = [slice(*pair) for pair in cuts[:, buckets.start : buckets.stop + 1].tolist()]
        target = slice(starts[buckets.start], starts[buckets.stop])
        sorted_keys[target], order = sort_row(ctx, np.hstack([by_tile[s] for s in slices]), bits)
        sorted_places[target] = np.hstack([places[s] for s in slices])[order]

    ctx.parallel(len(borders) + 1, 1, sort_bucket)
    return sorted_keys, sorted_places
