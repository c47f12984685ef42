"""The Numba kernels that measure distances. They take their metric as a `Step`.

x is (B, P, M) and y is (B, R, M). ``out`` is flat, and its row ``b P + i`` starts at that multiple
of ``stride``. They return True if `Step.check` asks for some entry to be measured again.
"""

import math
from typing import Any

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.distance.steps import Largest, Power, doubtful_product
from tensorwire_server.ops.distance.tile_on_numpy import PRODUCT_SCALE, SUM_BLOCK

# The register tile is 4 rows of x by `Step.REGISTERS` registers of rows of y. Six rows suit
# products, but slow p = 1 by a third.
TILE_ROWS = 4
# The registers of features in which one pair is summed on its own.
PAIR_REGISTERS = 2
# A panel is a register tile's rows of y, packed feature by feature.
# The panels are read once for every TILE_ROWS rows of x, so they should stay in L2.
_PANELS_BYTES = 192 << 10
_CACHE_LINE = 64

_transpose_4x4 = simd.shuffler(lambda _: np.arange(16).reshape(4, 4).T.ravel().tolist())


@inline
def get(array: Array, at: int, count: int) -> Any:
    """`simd.load_first`, which is slow on CPUs without masked loads, for a tail only."""
    return simd.load(array, at) if count >= simd.lanes(array) else simd.load_first(array, at, count)


@inline
def put(array: Array, at: int, count: int, values: Any) -> None:
    """`simd.store_first`, for a tail only."""
    if count >= simd.lanes(values):
        simd.store(array, at, values)
    else:
        simd.store_first(array, at, count, values)


@inline
def empty_panels(y: Array, n: int) -> tuple[int, Array, int]:
    """How many rows of y to pack at a time, an array for them, and where in it they start."""
    _, width, features = y.shape
    span = n * max(min(_PANELS_BYTES // (n * features * y.itemsize), -(-width // n)), 1)
    panels = np.empty(span * features + n, y.dtype)
    return span, panels, simd.until_aligned(panels, 0)


@inline
def prefetch_tile(out: Array, rows: Any, stride: int, at: int, n: int) -> None:
    """Sends for a register tile's place in the result, which arrives while it is summed."""
    for row in rows:
        for line in range(0, n, _CACHE_LINE // out.itemsize):
            simd.prefetch(out, row * stride + at + line)


@jit
def pack(y: Array, first: int, count: int, n: int, panels: Array, origin: int) -> None:
    """Lays rows of y out feature-major, a register tile's ``n`` at a time. The last row pads."""
    features = y.shape[2]
    last = (first + count - 1) * features
    for row in range(0, -(-count // n) * n, 4):
        a = min((first + row) * features, last)
        b, c, d = min(a + features, last), min(a + 2 * features, last), min(a + 3 * features, last)
        at = origin + (row - row % n) * features + row % n
        for k in range(0, features - 3, 4):
            upper = simd.join(simd.load(y, a + k, 4), simd.load(y, b + k, 4))
            lower = simd.join(simd.load(y, c + k, 4), simd.load(y, d + k, 4))
            block = _transpose_4x4(upper, lower)
            simd.store(panels, at + k * n, simd.part(block, 0, 4))
            simd.store(panels, at + (k + 1) * n, simd.part(block, 1, 4))
            simd.store(panels, at + (k + 2) * n, simd.part(block, 2, 4))
            simd.store(panels, at + (k + 3) * n, simd.part(block, 3, 4))
        for k in range(features - features % 4, features):
            upper1 = simd.join(simd.load(y, a + k, 1), simd.load(y, b + k, 1))
            lower1 = simd.join(simd.load(y, c + k, 1), simd.load(y, d + k, 1))
            simd.store(panels, at + k * n, simd.join(upper1, lower1))


@jit
def across_rows(
    step: Any, p: float, least: float, x: Array, y: Array, out: Array, stride: int
) -> bool:
    """Each lane is one pair, so short rows fill the registers as well as long ones."""
    matrices, height, features = x.shape
    width, n = y.shape[1], simd.lanes(step.zeros(x))
    span, panels, origin = empty_panels(y, n)
    doubt = False
    for matrix in range(matrices):
        last = (matrix + 1) * height - 1
        for left in range(0, width, span):
            columns = min(span, width - left)
            pack(y, matrix * width + left, columns, n, panels, origin)
            for i in range(matrix * height, last + 1, TILE_ROWS):
                # Past the end, the last row is measured and written again.
                rows = i, min(i + 1, last), min(i + 2, last), min(i + 3, last)
                for column in range(0, columns, n):
                    at, count = left + column, columns - column
                    prefetch_tile(out, rows, stride, at, n)
                    panel = origin + column * features
                    t0, t1, t2, t3 = register_tile(step, p, x, rows, panels, panel)
                    doubt |= _write(step, t0, p, least, out, rows[0] * stride + at, count)
                    doubt |= _write(step, t1, p, least, out, rows[1] * stride + at, count)
                    doubt |= _write(step, t2, p, least, out, rows[2] * stride + at, count)
                    doubt |= _write(step, t3, p, least, out, rows[3] * stride + at, count)
    return doubt


@inline
def register_tile(step: Any, p: float, x: Array, rows: Any, panels: Array, panel: int) -> Any:
    """The totals of four rows of x, each against the packed rows that start at ``panel``."""
    t0 = t1 = t2 = t3 = zero = step.zeros(x)
    features, n, k = x.shape[2], simd.lanes(zero), 0
    while k < features:
        s0 = s1 = s2 = s3 = zero
        stop = min(k + SUM_BLOCK, features)
        while k < stop:
            b = simd.load(panels, panel + k * n, n)
            s0 = step.add(s0, simd.broadcast(x, rows[0] * features + k, n), b, p)
            s1 = step.add(s1, simd.broadcast(x, rows[1] * features + k, n), b, p)
            s2 = step.add(s2, simd.broadcast(x, rows[2] * features + k, n), b, p)
            s3 = step.add(s3, simd.broadcast(x, rows[3] * features + k, n), b, p)
            simd.barrier()
            k += 1
        t0, t1 = step.merge(t0, s0), step.merge(t1, s1)
        t2, t3 = step.merge(t2, s2), step.merge(t3, s3)
    return t0, t1, t2, t3


@inline
def _write(step: Any, total: Any, p: float, least: float, out: Array, at: int, count: int) -> Any:
    result, doubtful = step.check(total, step.finish(total, p), least)
    put(out, at, count, result)
    return doubtful


@inline
def pair_total(step: Any, p: float, x: Array, i: int, y: Array, j: int, scale: Any) -> Any:
    """The total of rows i and j, in every lane. A ``scale`` divides the differences."""
    features, n = x.shape[2], simd.lanes(x, PAIR_REGISTERS)
    total, k = simd.zeros(x, n), 0
    while k < features:
        block, stop = simd.zeros(total), min(k + SUM_BLOCK * n, features)
        while k < stop:
            if k + n <= stop:
                a, b = simd.load(x, i * features + k, n), simd.load(y, j * features + k, n)
            else:
                a = simd.load_first(x, i * features + k, stop - k, n)
                b = simd.load_first(y, j * features + k, stop - k, n)
            if scale is not None:
                a, b = (a - b) / scale, simd.zeros(b)
            block = step.add(block, a, b, p)
            k += n
        total = step.merge(total, block)
    return step.merge_lanes(total)


@jit
def along_rows(
    step: Any, p: float, least: float, x: Array, y: Array, out: Array, stride: int
) -> bool:
    """Each lane is one feature. Nothing is packed, so one row meets many at memory speed."""
    height, width = x.shape[1], y.shape[1]
    doubt = False
    for matrix in range(x.shape[0]):
        for outer in range(max(height, width)):  # The longer side is read only once.
            for inner in range(min(height, width)):
                i = matrix * height + (outer if height > width else inner)
                j = inner if height > width else outer
                total = pair_total(step, p, x, i, y, matrix * width + j, None)
                result, doubtful = step.check(total, step.finish(total, p), least)
                out[i * stride + j] = simd.lane(result, 0)
                doubt |= doubtful
    return doubt


@jit
def rescale_doubtful(
    largest: Largest, power: Power, p: float, x: Array, y: Array, out: Array, stride: int
) -> None:
    """Measures the DOUBTFUL entries again, in units of each pair's largest difference."""
    height, width, n = x.shape[1], y.shape[1], simd.lanes(x, 4)
    for i in range(x.shape[0] * height):
        for left in range(0, width, n):
            if left + n <= width and not simd.any_lane(simd.load(out, i * stride + left, n) < 0):
                continue
            for column in range(left, min(left + n, width)):
                if out[i * stride + column] < 0:
                    j = i // height * width + column
                    norm = pair_total(largest, p, x, i, y, j, None)
                    if 0 < simd.lane(norm, 0) < np.inf:
                        norm *= power.finish(pair_total(power, p, x, i, y, j, norm), p)
                    out[i * stride + column] = simd.lane(norm, 0)


@inline
def _wide_products(x: Array, i: int, y: Array, j: int, scale: float) -> tuple[float, float, float]:
    """``<a, b>``, ``<a, a>`` and ``<b, b>`` in float64, for rows i and j times ``scale``."""
    features, n = x.shape[2], simd.lanes(x)
    ab = aa = bb = simd.zeros(np.float64, n)
    for k in range(0, features, n):
        a = simd.convert(get(x, i * features + k, features - k), np.float64) * scale
        b = simd.convert(get(y, j * features + k, features - k), np.float64) * scale
        ab, aa, bb = simd.fma(a, b, ab), simd.fma(a, a, aa), simd.fma(b, b, bb)
    return simd.sum_lanes(ab), simd.sum_lanes(aa), simd.sum_lanes(bb)


@inline
def _wide_distance(cosine: bool, x: Array, i: int, y: Array, j: int) -> float:
    ab, aa, bb = _wide_products(x, i, y, j, 1.0)
    if cosine:
        distance = 1 - ab / math.sqrt(aa * bb)  # One root for both, so that equal rows give 0.
        return 0.0 if distance < 0 else distance
    if not math.isfinite(ab):
        scaled = _wide_products(x, i, y, j, PRODUCT_SCALE)[0]
        if math.isfinite(scaled):
            ab = scaled / PRODUCT_SCALE / PRODUCT_SCALE
    return 0 - ab


@jit
def redo_products(cosine: bool, least: float, x: Array, y: Array, out: Array, stride: int) -> None:
    """Measures the doubtful cosine or neg_dot entries again, in float64."""
    height, width, n = x.shape[1], y.shape[1], simd.lanes(x)
    for i in range(x.shape[0] * height):
        for left in range(0, width, n):
            at = i * stride + left
            if simd.any_lane(doubtful_product(get(out, at, width - left), least)):
                for lane in range(min(n, width - left)):
                    if doubtful_product(out[at + lane], least):
                        j = i // height * width + left + lane
                        out[at + lane] = _wide_distance(cosine, x, i, y, j)
