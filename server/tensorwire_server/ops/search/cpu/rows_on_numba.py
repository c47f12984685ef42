"""Reads a row of any wire type as float64, so that each kernel is compiled once for them all."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline_without_refcounts
from tensorwire_server.backends.cpu.vector import Definition, primitive
from tensorwire_server.core.dtypes import TYPES, type_code
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu.exact_on_numpy import LEAST_SAFE_SQUARE, WIDTH

# Rows are fetched this far ahead of their use, which covers the latency of memory.
ROWS_AHEAD = 3
_CACHE_LINE = 64
# The hardware follows a row by itself once its start is under way.
_PREFETCH_BYTES = 2048

_KINDS = {dtype: type_code(dtype) for dtype in TYPES}
_BOOL = type_code(np.bool_)
_I8, _I16, _I32, _I64 = map(type_code, (np.int8, np.int16, np.int32, np.int64))
_U8, _U16, _U32, _U64 = map(type_code, (np.uint8, np.uint16, np.uint32, np.uint64))
_F16, _F32, _F64 = map(type_code, (np.float16, np.float32, np.float64))


class Rows(NamedTuple):
    """A matrix as its bytes."""

    raw: Array
    kind: int
    features: int
    row_bytes: int


def as_rows(matrix: Array) -> tuple[Array, int, int, int]:
    """The fields of `Rows`. Numba takes a plain tuple far more quickly than a named one."""
    features, raw = matrix.shape[1], matrix.ravel().view(np.uint8)
    return raw, _KINDS[matrix.dtype], features, features * matrix.itemsize


@primitive
def _typed(raw: Any, like: Any) -> Definition:
    """Bytes as numbers, for `simd` to load. Unlike a view it checks and counts nothing."""
    target = types.Array(like.dtype, 1, "C")

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        source = context.make_array(raw)(context, builder, value)
        view = context.make_array(target)(context, builder)
        view.data = builder.bitcast(source.data, view.data.type)
        view.nitems = builder.udiv(source.nitems, source.nitems.type(like.dtype.bitwidth // 8))
        return view._getvalue()

    return target(raw, like), emit


@primitive
def _unchanged(values: Any) -> Definition:
    return values(values), lambda context, builder, value: value


def _widener(decode: Callable[..., Any]) -> Callable[..., None]:
    @inline_without_refcounts
    def widen(values: Array, start: int, count: int, out: Array) -> None:
        whole = count - count % WIDTH
        for i in range(0, whole, WIDTH):
            simd.store(out, i, simd.convert(decode(simd.load(values, start + i, WIDTH)), out))
        if whole < count:
            tail = simd.load_first(values, start + whole, count - whole, WIDTH)
            simd.store(out, whole, simd.convert(decode(tail), out))

    return widen


_widen, _widen_halves = _widener(_unchanged), _widener(simd.from_half)


@inline_without_refcounts
def padded(features: int) -> int:
    return (features + WIDTH - 1) // WIDTH * WIDTH


@inline_without_refcounts
def read(rows: Rows, row: int, out: Array) -> None:
    """Widens a row into ``out``, whose size is `padded`."""
    raw, kind, count, _ = rows
    start = row * count
    if kind == _F32:
        _widen(_typed(raw, np.float32), start, count, out)
    elif kind == _F64:
        _widen(_typed(raw, np.float64), start, count, out)
    elif kind == _F16:
        _widen_halves(_typed(raw, np.uint16), start, count, out)
    elif kind == _I8:
        _widen(_typed(raw, np.int8), start, count, out)
    elif kind == _I16:
        _widen(_typed(raw, np.int16), start, count, out)
    elif kind == _I32:
        _widen(_typed(raw, np.int32), start, count, out)
    elif kind == _I64:
        _widen(_typed(raw, np.int64), start, count, out)
    elif kind == _U16:
        _widen(_typed(raw, np.uint16), start, count, out)
    elif kind == _U32:
        _widen(_typed(raw, np.uint32), start, count, out)
    elif kind == _U64:
        _widen(_typed(raw, np.uint64), start, count, out)
    elif kind in (_U8, _BOOL):
        _widen(_typed(raw, np.uint8), start, count, out)
        if kind == _BOOL:  # As in NumPy, any byte but 0 is true.
            for i in range(0, out.size, WIDTH):
                simd.store(out, i, simd.minimum(simd.load(out, i, WIDTH), 1.0))


@inline_without_refcounts
def prefetch(rows: Rows, row: int) -> None:
    start = row * rows.row_bytes
    for offset in range(0, min(rows.row_bytes + _CACHE_LINE - 1, _PREFETCH_BYTES), _CACHE_LINE):
        simd.prefetch(rows.raw, start + offset)


def lanewise(step: Callable[..., Any]) -> Callable[..., Any]:
    """Makes ``fold(x, at, y)``, which runs ``total = step(x[at + i], y[i], total)`` by lanes."""

    @inline_without_refcounts
    def fold(x: Array, at: int, y: Array) -> Any:
        total = simd.zeros(y, WIDTH)
        for i in range(0, y.size, WIDTH):
            total = step(simd.load(x, at + i, WIDTH), simd.load(y, i, WIDTH), total)
        return total

    return fold


# Not `simd.fma`, which NumPy and some CPUs lack.
products = lanewise(inline_without_refcounts(lambda x, y, total: total + x * y))
_peaks = lanewise(inline_without_refcounts(lambda _, y, peak: simd.maximum(abs(y), peak)))


@inline_without_refcounts
def safe_square(row: Array) -> float:
    """A widened row's squared length, after scaling it in place if that leaves the range."""
    square: float = simd.sum_lanes(products(row, 0, row))
    if square < LEAST_SAFE_SQUARE or square > 1 / LEAST_SAFE_SQUARE:
        peak = simd.max_lanes(_peaks(row, 0, row))
        if peak > 0:
            for i in range(0, row.size, WIDTH):
                simd.store(row, i, simd.load(row, i, WIDTH) / peak)
            square = simd.sum_lanes(products(row, 0, row))
    return square
