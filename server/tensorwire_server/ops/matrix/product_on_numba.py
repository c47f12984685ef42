"""Products of small matrices, where a call of BLAS costs more than the arithmetic."""

import numpy as np

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline, jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array, DType
from tensorwire_server.ops.matrix import product
from tensorwire_server.ops.matrix.product import through_blas

# BLAS wins once any side is longer than this, except on tall matrices that are very thin.
SMALL_SIDE = 32
THIN_SIDE = 8
ROWS = 4


@overrides(product.tile_product)
def tile_product(ctx: Context, x: Array, y: Array, dtype: DType, out: Array | None) -> Array:
    x, y = x.astype(dtype, copy=False), y.astype(dtype, copy=False)
    (rows, depth), columns = x.shape[-2:], y.shape[-1]
    small = max(depth, columns) <= (SMALL_SIDE if rows <= SMALL_SIDE else THIN_SIDE)
    if small and x.ndim == 3 and (out is None or out.flags.c_contiguous):
        left, right = _as_stored(x), _as_stored(y)
        if left and right:
            if out is None:
                out = np.empty((max(len(x), len(y)), rows, columns), dtype)
            _small_products(*left, *right, depth, out)
            return out
    return through_blas(ctx, x, y, out)


def _as_stored(matrices: Array) -> tuple[Array, tuple[int, int, int]] | None:
    """The flat array behind plain or transposed matrices, and their three strides in it."""
    count, rows, columns = matrices.shape
    between = rows * columns * (count > 1)
    if matrices.flags.c_contiguous:
        return matrices.reshape(-1), (between, columns, 1)
    if (swapped := matrices.swapaxes(1, 2)).flags.c_contiguous:
        return swapped.reshape(-1), (between, 1, rows)
    return None


@inline
def _store(out: Array, at: int, count: int, values: Array) -> None:
    """A partial store is slow, so a row spills into what is written after it."""
    if at + simd.lanes(out) <= out.size:
        simd.store(out, at, values)
    else:
        simd.store_first(out, at, count, values)


@jit
def _small_products(
    x: Array,
    x_strides: tuple[int, int, int],
    y: Array,
    y_strides: tuple[int, int, int],
    depth: int,
    out: Array,
) -> None:
    """A vector of columns at a time, from the last to the first, for `ROWS` rows at a time."""
    count, rows, columns = out.shape
    (x_matrix, x_row, x_column), (y_matrix, y_row, y_column) = x_strides, y_strides
    lanes = simd.lanes(out)
    panel = np.zeros(depth * lanes, out.dtype)
    for matrix in range(count):
        first = (columns - 1) // lanes * lanes
        while first >= 0:
            width, corner = min(columns - first, lanes), matrix * y_matrix + first * y_column
            for k in range(depth):
                if y_column == 1:
                    simd.store(panel, k * lanes, simd.load_first(y, corner + k * y_row, width))
                else:
                    for j in range(width):
                        value = y[np.uint64(corner + k * y_row + j * y_column)]
                        panel[np.uint64(k * lanes + j)] = value
            for i0 in range(0, rows, ROWS):
                # Past the last row, that row is done again.
                i1, i2, i3 = min(i0 + 1, rows - 1), min(i0 + 2, rows - 1), min(i0 + 3, rows - 1)
                sum0 = sum1 = sum2 = sum3 = simd.zeros(out)
                for k in range(depth):
                    row, at = simd.load(panel, k * lanes), matrix * x_matrix + k * x_column
                    sum0 = simd.fma(simd.broadcast(x, at + i0 * x_row), row, sum0)
                    sum1 = simd.fma(simd.broadcast(x, at + i1 * x_row), row, sum1)
                    sum2 = simd.fma(simd.broadcast(x, at + i2 * x_row), row, sum2)
                    sum3 = simd.fma(simd.broadcast(x, at + i3 * x_row), row, sum3)
                at = matrix * rows * columns + first
                _store(out, at + i0 * columns, width, sum0)
                _store(out, at + i1 * columns, width, sum1)
                _store(out, at + i2 * columns, width, sum2)
                _store(out, at + i3 * columns, width, sum3)
            first -= lanes
