"""Products of codes with x86's 16-bit multiply-add, at twice the rate of the floats that hold them.

Other CPUs, and matrices too small to repay packing, use the floats.
"""

from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.matrix import quantized
from tensorwire_server.ops.matrix.quantized import through_floats

# A block of sums is 4 rows by 2 vectors of 8 lanes: half of the registers.
ROWS, LANES = 4, 8
# A panel holds bytes, at most 128 in size: int8 codes, or the two halves of int16 codes. So a sum
# of 512 products is at most 512 * 128 * 32767, which is below 2^31. Where x has the code -32768,
# which the quantiser never gives, panels are half as deep.
PANEL_DEPTH = 512
# This many panels take 256 KiB, and stay in the second cache while all rows pass by.
PANELS = 16
# Below these, packing costs more than it saves.
MIN_SIDE = 32
MIN_WORK = 1 << 19


@overrides(quantized.code_product)
def code_product(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    (rows, depth), columns = x.shape[-2:], y.shape[-1]
    pays = min(rows, depth, columns) >= MIN_SIDE and rows * depth * columns >= MIN_WORK
    if not (pays and "avx2" in simd.FEATURES):
        return through_floats(ctx, x, y, dtype, out)
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    left, right = _padded(x, ROWS, 2), _padded(y, 2, 2 * LANES)
    sums = np.zeros((*batch, left.shape[-2], right.shape[-1]))
    step = PANEL_DEPTH // (4 if left.min() == np.iinfo(np.int16).min else 2)
    for index in np.ndindex(batch):
        pairs, codes = (array[tuple(np.mod(index, array.shape[:-2]))] for array in (left, right))
        _add_products(pairs.view(np.int32), codes, x.dtype == np.int16, step, sums[index])
    return sums[..., :rows, :columns]


def _padded(codes: Array, row_multiple: int, column_multiple: int) -> Array:
    *batch, rows, columns = codes.shape
    shape = (*batch, rows + -rows % row_multiple, columns + -columns % column_multiple)
    padded = np.zeros(shape, np.int16)
    padded[..., :rows, :columns] = codes
    return padded


@inline
def _bytes(y: Array, at: int, split: bool) -> tuple[Any, Any]:
    """Two vectors of columns; or with ``split``, one as ``low + 256 * high``."""
    codes = simd.convert(simd.load(y, at, LANES), np.int32)
    if split:
        low = (codes << 24) >> 24
        return low, (codes - low) >> 8
    return codes, simd.convert(simd.load(y, at + LANES, LANES), np.int32)


@inline
def _step(sums: tuple[Any, Any], x: Array, at: int, panel: tuple[Any, Any]) -> tuple[Any, Any]:
    pair = simd.bitcast(simd.broadcast(x, at, LANES), np.int16)
    first, second = simd.bitcast(panel[0], np.int16), simd.bitcast(panel[1], np.int16)
    return sums[0] + simd.pair_products(pair, first), sums[1] + simd.pair_products(pair, second)


@inline
def _add(out: Array, at: int, sums: tuple[Any, Any], split: bool) -> None:
    first, second = simd.convert(sums[0], np.float64), simd.convert(sums[1], np.float64)
    if split:
        first += 256 * second
    else:
        simd.store(out, at + LANES, simd.load(out, at + LANES, LANES) + second)
    simd.store(out, at, simd.load(out, at, LANES) + first)


@inline
def _add_block(
    x: Array,
    row: int,
    start: int,
    count: int,
    panels: Array,
    panel: int,
    split: bool,
    out: Array,
    column: int,
) -> None:
    """Adds the products of `ROWS` rows, over ``count`` pairs from ``start``, with one panel."""
    zero = simd.zeros(np.int32, LANES)
    sums0 = sums1 = sums2 = sums3 = zero, zero
    pairs, columns = x.shape[1], out.shape[1]
    for k in range(count):
        at, here = row * pairs + start + k, (panel * count + k) * 2 * LANES
        both = simd.load(panels, here, LANES), simd.load(panels, here + LANES, LANES)
        sums0 = _step(sums0, x, at, both)
        sums1 = _step(sums1, x, at + pairs, both)
        sums2 = _step(sums2, x, at + 2 * pairs, both)
        sums3 = _step(sums3, x, at + 3 * pairs, both)
    _add(out, row * columns + column, sums0, split)
    _add(out, (row + 1) * columns + column, sums1, split)
    _add(out, (row + 2) * columns + column, sums2, split)
    _add(out, (row + 3) * columns + column, sums3, split)


@jit
def _add_products(x: Array, y: Array, split: bool, step: int, out: Array) -> None:
    """``out += x @ y``, ``step`` elements of ``x`` at a time. Each is a pair of codes."""
    (rows, pairs), columns = x.shape, y.shape[1]
    width = LANES if split else 2 * LANES
    panels = np.empty((PANELS * PANEL_DEPTH + 1) * LANES, np.int32)
    panels = panels[simd.until_aligned(panels, 0) % LANES :]
    for start in range(0, pairs, step):
        count = min(step, pairs - start)
        for first in range(0, columns, PANELS * width):
            packed = min(PANELS, (columns - first) // width)
            for panel in range(packed):
                for k in range(count):
                    at = 2 * (start + k) * columns + first + panel * width
                    even, odd = _bytes(y, at, split), _bytes(y, at + columns, split)
                    here = (panel * count + k) * 2 * LANES
                    simd.store(panels, here, (even[0] & 0xFFFF) | (odd[0] << 16))
                    simd.store(panels, here + LANES, (even[1] & 0xFFFF) | (odd[1] << 16))
            for row in range(0, rows, ROWS):
                for panel in range(packed):
                    _add_block(
                        x, row, start, count, panels, panel, split, out, first + panel * width
                    )
