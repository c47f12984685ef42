"""Copies slices with their successors already on the way, which hides the latency of memory."""

import math

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.basic import gather as generic
from tensorwire_server.ops.streaming import Tile, stream

CACHE_LINE = 64
# How many slices ahead to ask for, and how much of each. The CPU foresees the rest of a long one.
AHEAD, AHEAD_BYTES = 8, 1024


@overrides(generic.gather)
def gather(ctx: Context, x: Array, picks: Array, out: Array) -> None:
    # Only bits are moved, so a slice is read as the widest words that fit it, whatever its type.
    width = out.shape[2] * out.itemsize
    word = f"u{math.gcd(width, x.ctypes.data, 8)}"
    source, target = x.view(word), out.view(word)

    def work(tile: Tile) -> None:
        _gather(source[tile[0]], picks[tile[1]], target[tile])

    # A slice costs at least a cache line, however short it is.
    stream(ctx, out.shape[:2], max(width, CACHE_LINE) // 4, work, converts=False)


@jit
def _gather(x: Array, picks: Array, out: Array) -> None:
    (outer, count, width), lanes = x.shape, simd.lanes(x)
    for i in range(outer):
        first = i * count * width
        if width == 1:
            for j in range(len(picks)):
                out[i, j, 0] = x[i, picks[j], 0]
            continue
        for j in range(len(picks)):
            later = first + picks[min(j + AHEAD, len(picks) - 1)] * width
            for at in range(0, min(width, AHEAD_BYTES // x.itemsize), CACHE_LINE // x.itemsize):
                simd.prefetch(x, later + at)
            if width < lanes:
                for at in range(width):
                    out[i, j, at] = x[i, picks[j], at]
                continue
            source, target = first + picks[j] * width, (i * len(picks) + j) * width
            for at in range(0, width - lanes, lanes):
                simd.store(out, target + at, simd.load(x, source + at))
            # The last vector overlaps the one before it, so none is partial.
            simd.store(out, target + width - lanes, simd.load(x, source + width - lanes))
