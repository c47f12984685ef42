"""Products of int8 codes with x86's VNNI, which multiplies and adds four bytes to a lane at once.

The instruction takes one operand unsigned, so 128 is added to each code of ``y``, and 128 times the
sum of a row of ``x`` is taken off again. Sums may wrap on the way, but the true one fits int32.
"""

from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.matrix.factors import Coded

# A block of sums is 6 rows by 4 vectors with AVX-512, or 2 with AVX: three quarters of the
# registers. A panel is the columns of `y` for one block, packed four depths to a lane.
ROWS, LANES = 6, simd.REGISTER_BYTES // 4
WIDTH = LANES * (4 if LANES == 16 else 2)
# A panel of this depth still fits the second cache, and its sums fit int32.
MAX_DEPTH = 1 << 14
# The multiply-adds of one tile: a few milliseconds.
TILE_WORK = 1 << 29
# The rows of `x` in a tile stay in the second cache while the panels pass by, unless they
# would be too few to repay the packing of those.
X_BYTES, MIN_HEIGHT = 1 << 19, 256
# Flipping these adds 128 to each of four codes, and as unsigned bytes they are 128 themselves.
SIGN_BITS = 0x80808080 - (1 << 32)
# Below these, packing costs more than it saves.
MIN_COLUMNS, MIN_WORK = 16, 1 << 19


def pays(x: Array, y: Array) -> bool:
    (rows, depth), columns = x.shape[-2:], y.shape[-1]
    suits = x.dtype == np.int8 and depth <= MAX_DEPTH and simd.HAS_BYTE_PRODUCTS
    return suits and columns >= MIN_COLUMNS and rows * depth * columns >= MIN_WORK


def multiply(ctx: Context, x: Coded, y: Coded, out: Array) -> None:
    """Each operand is one matrix, contiguous or transposed."""
    (rows, depth), columns = x.codes.shape, out.shape[1]
    by_columns = not y.codes.flags.c_contiguous
    stored = y.codes.T if by_columns else y.codes
    x_steps, y_steps = x.steps.reshape(-1), y.steps.reshape(-1)
    height = _even_share(rows, max(X_BYTES // depth, MIN_HEIGHT // ctx.tile_divisor, ROWS), ROWS)
    down = -(-rows // height)
    widest = min(TILE_WORK // (height * depth), -(-columns * down // (2 * ctx.threads)))
    width = _even_share(columns, max(widest, 1), WIDTH)
    across = -(-columns // width)

    def work(numbers: slice) -> None:
        i, j = divmod(numbers.start, across)
        tile = slice(i * height, (i + 1) * height)
        codes = x.codes[tile]
        if depth % 4 or not codes.flags.c_contiguous:
            codes = np.zeros((len(codes), depth + -depth % 4), np.int8)
            codes[:, :depth] = x.codes[tile]
        steps = x_steps[tile] if len(x_steps) > 1 else x_steps
        span = j * width, min((j + 1) * width, columns)
        _multiply(codes.view(np.int32), steps, stored, by_columns, y_steps, *span, out[tile])

    ctx.parallel(down * across, 1, work)


def _even_share(count: int, most: int, multiple: int) -> int:
    share = -(-count // -(-count // most))
    return share + -share % multiple


@inline
def _pack_rows(y: Array, first: int, count: int, panel: Array) -> None:
    """From ``(depth, columns)``. The last row fills up the last lane, where ``x`` is 0."""
    depth, columns = y.shape
    for quad in range(len(panel) // WIDTH):
        words = simd.zeros(panel, WIDTH)
        for byte in range(4):
            at = min(4 * quad + byte, depth - 1) * columns + first
            simd.prefetch(y, at + 16 * columns)
            codes = (
                simd.load(y, at, WIDTH) if count == WIDTH else simd.load_first(y, at, count, WIDTH)
            )
            words = words | (simd.convert(simd.bitcast(codes, np.uint8), panel) << 8 * byte)
        simd.store(panel, quad * WIDTH, words ^ SIGN_BITS)


@inline
def _pack_columns(y: Array, first: int, count: int, panel: Array) -> None:
    """From ``(columns, depth)``, a cache line of each column at a time."""
    depth, quads = y.shape[1], len(panel) // WIDTH
    line = np.empty(16, np.int32)
    for top in range(0, quads, 16):
        for column in range(count):
            at = (first + column) * depth + 4 * top
            simd.prefetch(y, at + 128)
            codes = simd.load_first(y, at, depth - 4 * top, 64)
            simd.store(line, 0, simd.bitcast(codes, panel) ^ SIGN_BITS)
            for quad in range(min(16, quads - top)):
                panel[np.uint64((top + quad) * WIDTH + column)] = line[np.uint64(quad)]


@inline
def _step(sums: Any, x: Array, at: int, panel: Any) -> Any:
    return simd.byte_products(sums, panel, simd.broadcast(x, at, WIDTH))


@jit
def _multiply(
    x: Array,
    x_steps: Array,
    y: Array,
    by_columns: bool,
    y_steps: Array,
    start: int,
    stop: int,
    out: Array,
) -> None:
    """Fills the columns from ``start`` to ``stop``. Each element of ``x`` is four codes."""
    rows, quads = x.shape
    panel = np.zeros((quads + 1) * WIDTH, np.int32)
    panel = panel[simd.until_aligned(panel, 0) % LANES :][: quads * WIDTH]
    offsets, block = np.empty(rows, np.int32), np.empty(ROWS * WIDTH, np.int32)
    for i in range(rows):
        total = simd.zeros(x)
        for k in range(0, quads, LANES):
            codes = simd.load_first(x, i * quads + k, quads - k)
            total = simd.byte_products(total, simd.splat(SIGN_BITS, total), codes)
        offsets[i] = simd.sum_lanes(total)

    for first in range(start, stop, WIDTH):
        count = min(WIDTH, stop - first)
        if by_columns:
            _pack_columns(y, first, count, panel)
        else:
            _pack_rows(y, first, count, panel)
        for top in range(0, rows, ROWS):
            # Past the last row, that row is done again.
            x0, last = top * quads, (rows - 1) * quads
            x1, x2, x3 = min(x0 + quads, last), min(x0 + 2 * quads, last), min(x0 + 3 * quads, last)
            x4, x5 = min(x0 + 4 * quads, last), min(x0 + 5 * quads, last)
            s0 = s1 = s2 = s3 = s4 = s5 = simd.zeros(x, WIDTH)
            for k in range(quads):
                codes4 = simd.load(panel, k * WIDTH, WIDTH)
                s0, s1 = _step(s0, x, x0 + k, codes4), _step(s1, x, x1 + k, codes4)
                s2, s3 = _step(s2, x, x2 + k, codes4), _step(s3, x, x3 + k, codes4)
                s4, s5 = _step(s4, x, x4 + k, codes4), _step(s5, x, x5 + k, codes4)
            for row, sums in enumerate((s0, s1, s2, s3, s4, s5)):
                simd.store(block, row * WIDTH, sums)
            for i in range(top, min(top + ROWS, rows)):
                x_step = x_steps[min(i, len(x_steps) - 1)]
                for j in range(0, count, LANES):
                    steps = simd.broadcast(y_steps, 0, LANES)
                    if len(y_steps) > 1:
                        steps = simd.load_first(y_steps, first + j, count - j, LANES)
                    exact = simd.load(block, (i - top) * WIDTH + j) - offsets[i]
                    scaled = simd.convert(simd.convert(exact, steps) * (x_step * steps), out)
                    simd.store_first(out, i * out.shape[1] + first + j, count - j, scaled)
