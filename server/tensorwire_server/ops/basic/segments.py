"""Cuts the long middle axis of an ``(outer, length, inner)`` array into segments.

Segments are worked on apart, and their results are then combined by the same code. So one long axis
keeps every thread busy, and no tile is long.
"""

from collections.abc import Iterator

from tensorwire_server.core.spec import Array
from tensorwire_server.ops.streaming import Tile


def segments_in(x: Array, length: int, tile: Tile) -> Iterator[tuple[slice, Array]]:
    """The segments in a tile of ``(outer, segments, inner)``: the whole ones, then a short last.

    Gives their numbers, and a view of their values as ``(outer, segments, length, inner)``.
    """
    whole, rest = divmod(x.shape[1], length)
    start, stop, _ = tile[1].indices(whole + (rest > 0))
    values = x[tile[0], :, tile[2]]
    if start < (end := min(stop, whole)):
        shape = (len(values), end - start, length, values.shape[2])
        yield slice(start, end), values[:, start * length : end * length].reshape(shape)
    if stop > whole:
        yield slice(whole, stop), values[:, None, whole * length :]
