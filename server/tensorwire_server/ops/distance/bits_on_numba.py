"""Counts differing bits, for cdist and the searches.

A panel of 16 rows is packed so that one vector holds the same 32-bit word of each. A lane is then
one pair, and no sum has to cross lanes. Packing is cheap enough to pay for a single query.
"""

from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, inline_without_refcounts, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance import bits_on_numpy
from tensorwire_server.ops.distance.bits_on_numpy import PACKED_BYTES
from tensorwire_server.ops.distance.micro import put
from tensorwire_server.ops.distance.tiling import flat

PANEL = 16
# Rows are packed this many bytes at a time, which is four words.
CHUNK = 16
# With fewer rows of y, most of a panel's lanes would be idle.
_PACKED_ROWS = 3


def _within_fours(*pattern: int) -> Any:
    """A shuffle of every four lanes alike. In ``pattern``, 4 to 7 are the second vector's."""
    return simd.shuffler(
        lambda n: [at + i % 4 + i // 4 * n for at in range(0, n, 4) for i in pattern]
    )


_low_words, _high_words = _within_fours(0, 4, 1, 5), _within_fours(2, 6, 3, 7)
_low_pairs, _high_pairs = _within_fours(0, 1, 4, 5), _within_fours(2, 3, 6, 7)


def as_bytes(rows: Array) -> Array:
    """Always read-only, so that each kernel is compiled once."""
    view = np.ascontiguousarray(rows).view(np.uint8)
    view.flags.writeable = False
    return view


def padded_words(rows: Array) -> Array:
    """Rows of bytes as 32-bit words, with zeros up to a whole chunk."""
    width = rows.shape[-1]
    padded = np.zeros((*rows.shape[:-1], width + -width % CHUNK), np.uint8)
    padded[..., :width] = rows
    return padded.view(np.uint32)


@inline
def panel_buffers(width: int) -> tuple[Array, Array, Array]:
    """For rows of ``width`` bytes: a packed panel, and the ``own`` and ``spare`` of `pack`."""
    size = width + -width % CHUNK
    buffer, own = np.empty((size // 4 + 1) * PANEL, np.uint32), np.zeros(size, np.uint8)
    for byte in range(width):
        own[byte] = 255
    return buffer[simd.until_aligned(buffer, 0) :], own, np.zeros(PANEL * width + CHUNK, np.uint8)


@inline_without_refcounts
def pack(rows: Array, at: int, width: int, packed: Array, own: Array, spare: Array) -> None:
    """Packs the panel that starts at byte ``at``. Lanes past the last row get any value.

    A row's last chunk reaches into the next row, so ``own`` has the bits set that are to stay. At
    the end of ``rows`` it would reach outside, so that panel is read from a ``spare`` copy.
    """
    if at + spare.size <= rows.size:
        _transpose(rows, at, width, packed, own)
        return
    for byte in range(min(spare.size, rows.size - at)):
        simd.store(spare, byte, simd.load(rows, at + byte, 1))
    _transpose(spare, 0, width, packed, own)


@inline_without_refcounts
def _transpose(rows: Array, at: int, width: int, packed: Array, own: Array) -> None:
    for byte in range(0, width, CHUNK):
        start, to, mask = at + byte, byte // 4 * PANEL, _four_chunks(own, byte, 0)
        a = _four_chunks(rows, start, 4 * width) & mask
        b = _four_chunks(rows, start + width, 4 * width) & mask
        c = _four_chunks(rows, start + 2 * width, 4 * width) & mask
        d = _four_chunks(rows, start + 3 * width, 4 * width) & mask
        ab, cd = _low_words(a, b), _low_words(c, d)
        simd.store(packed, to, _low_pairs(ab, cd))
        simd.store(packed, to + PANEL, _high_pairs(ab, cd))
        ab, cd = _high_words(a, b), _high_words(c, d)
        simd.store(packed, to + 2 * PANEL, _low_pairs(ab, cd))
        simd.store(packed, to + 3 * PANEL, _high_pairs(ab, cd))


@inline_without_refcounts
def _four_chunks(rows: Array, at: int, step: int) -> Any:
    low = simd.join(simd.load(rows, at, CHUNK), simd.load(rows, at + step, CHUNK))
    high = simd.join(simd.load(rows, at + 2 * step, CHUNK), simd.load(rows, at + 3 * step, CHUNK))
    return simd.bitcast(simd.join(low, high), np.uint32)


@inline_without_refcounts
def panel_counts(packed: Array, words: Array, row: int) -> Any:
    """The bits in which a row of `padded_words` differs from each row of a packed panel."""
    length, word = words.shape[-1], 0
    counts = simd.zeros(packed, PANEL)
    while word < length:
        for each in range(4):
            other = simd.broadcast(words, row * length + word + each, PANEL)
            counts += simd.count_bits(simd.load(packed, (word + each) * PANEL, PANEL) ^ other)
        simd.barrier()
        word += 4
    return counts


@inline_without_refcounts
def pair_count(x: Array, i: int, y: Array, j: int) -> Any:
    """The bits in which two rows of bytes differ, with no packing."""
    width, n = x.shape[-1], simd.lanes(x)
    counts = simd.zeros(np.uint64)
    for at in range(0, width - n + 1, n):
        differing = simd.load(x, i * width + at) ^ simd.load(y, j * width + at)
        counts += simd.count_bits(simd.bitcast(differing, counts))
    at, left = width - width % n, width % n
    differing = simd.load_first(x, i * width + at, left) ^ simd.load_first(y, j * width + at, left)
    return simd.sum_lanes(counts + simd.count_bits(simd.bitcast(differing, counts)))


@overrides(bits_on_numpy.fill_tile)
def fill_tile(ctx: Context, x: Array, y: Array, out: Array) -> None:
    x, y = as_bytes(x), as_bytes(y)
    if y.shape[1] >= _PACKED_ROWS and y.shape[2] <= PACKED_BYTES:
        _by_panels(padded_words(x), y, *flat(out))
    else:
        _by_pairs(x, y, *flat(out))


@jit
def _by_panels(x: Array, y: Array, out: Array, stride: int) -> None:
    height, (matrices, columns, width) = x.shape[1], y.shape
    packed, own, spare = panel_buffers(width)
    for matrix in range(matrices):
        for left in range(0, columns, PANEL):
            pack(y, (matrix * columns + left) * width, width, packed, own, spare)
            for i in range(matrix * height, (matrix + 1) * height):
                counts = simd.convert(panel_counts(packed, x, i), out)
                simd.prefetch(out, i * stride + left + 2 * PANEL)
                put(out, i * stride + left, columns - left, counts)


@jit
def _by_pairs(x: Array, y: Array, out: Array, stride: int) -> None:
    height, columns = x.shape[1], y.shape[1]
    for i in range(x.shape[0] * height):
        for column in range(columns):
            out[i * stride + column] = pair_count(x, i, y, i // height * columns + column)
