"""The vector primitives, against NumPy."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.testing import assert_array_equal

from tensorwire_server.backends.cpu import simd
from tensorwire_server.backends.cpu.jit import inline

# No register has this many lanes, so LLVM must both split and pad.
ODD = 11
REVERSED = (2, 1, 0)
evens = simd.shuffler(lambda count: range(0, 2 * count, 2))


@inline
def put(out, row, vector):
    simd.store(out, row * out.shape[1], vector)


def test_float_arithmetic():
    @numba.njit
    def kernel(x, y, out):
        a, b = simd.load(x, 0, ODD), simd.load(y, 0, ODD)
        total = a
        total += 0.1
        results = (
            *(a + b, 2 - a, a * b, a / b, -a, abs(a), total, simd.fma(a, 2, b), simd.sqrt(a)),
            *(simd.rint(a), simd.copysign(a, b), simd.minimum(a, b), simd.maximum(a, b)),
            *(simd.select(a < b, a, 7), simd.convert(a != b, x), simd.convert(~(a >= b), x)),
            *(simd.splat(3, a), simd.broadcast(x, 2, ODD), simd.iota(a), simd.zeros(a)),
        )
        for row, result in enumerate(results):
            simd.store(out, row * ODD, result)

    for dtype in (np.float32, np.float64):
        a = np.array([0.5, 1.5, 2.5, -3.25, np.nan, 1, np.inf, -0.0, 9, 1e-3, 4], dtype)
        b = np.array([1, -2, 2.5, 0, 1, np.nan, 3, 5, -9, 7, 4], dtype)
        out = np.empty((20, ODD), dtype)
        kernel(a, b, out)
        with np.errstate(all="ignore"):
            expected = [
                *(a + b, 2 - a, a * b, a / b, -a, abs(a), a + dtype(0.1), a * 2 + b, np.sqrt(a)),
                *(np.rint(a), np.copysign(a, b), np.where(a < b, a, b), np.where(a > b, a, b)),
                *(np.where(a < b, a, 7), a != b, ~(a >= b)),
                *([3] * ODD, [2.5] * ODD, range(ODD), [0] * ODD),
            ]
        assert_array_equal(out, np.array(expected, dtype))


@pytest.mark.parametrize("dtype", [np.int16, np.uint32])
def test_integer_arithmetic_wraps_and_minds_the_sign(dtype, rng):
    @numba.njit
    def kernel(x, y, out):
        a, b = simd.load(x, 0, ODD), simd.load(y, 0, ODD)
        results = (a + b, a - b, a * b, a & b, a | 5, a ^ b, ~a, a << 3, a >> 3, simd.maximum(a, b))
        for row, result in enumerate(results):
            put(out, row, result)

    a, b = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, ODD), dtype)
    out = np.empty((10, ODD), dtype)
    kernel(a, b, out)
    expected = [a + b, a - b, a * b, a & b, a | 5, a ^ b, ~a, a << 3, a >> 3, np.maximum(a, b)]
    assert_array_equal(out, expected)


@numba.njit
def convert(x, out):
    simd.store(out, 0, simd.convert(simd.load(x, 0, 4), out))


@pytest.mark.parametrize(
    ("values", "source", "target"),
    [
        ([-128, -1, 0, 127], np.int8, np.int32),
        ([255, 128, 0, 1], np.uint8, np.int16),
        ([255, 128, 0, 1], np.uint8, np.float32),
        ([-70000, 300, -1, 5], np.int32, np.int8),
        ([-2.75, 2.75, 0, 30000], np.float32, np.int16),
        ([0.1, 1e-30, -np.inf, np.nan], np.float64, np.float32),
        ([0.1, 1e-40, -np.inf, np.nan], np.float32, np.float64),
    ],
)
def test_convert(values, source, target):
    x, out = np.array(values, source), np.empty(4, target)
    convert(x, out)
    assert_array_equal(out, x.astype(target))


def test_every_float16_widens_exactly():
    @numba.njit
    def kernel(bits, out):
        n = simd.lanes(out)
        for i in range(0, bits.size, n):
            simd.store(out, i, simd.from_half(simd.load(bits, i, n)))

    bits, out = np.arange(1 << 16).astype(np.uint16), np.empty(1 << 16, np.float32)
    kernel(bits, out)
    assert_array_equal(out, bits.view(np.float16))
    assert_array_equal(np.signbit(out), bits >> 15)


def test_byte_products(rng):
    @numba.njit
    def kernel(sums, unsigned, signed):
        n = simd.lanes(sums, 2)
        total = simd.load(sums, 0, n)
        total = simd.byte_products(total, simd.load(unsigned, 0, n), simd.load(signed, 0, n))
        simd.store(sums, 0, total)

    unsigned, signed = rng.integers(0, 256, (2, simd.REGISTER_BYTES // 2, 4), np.uint8)
    unsigned[0], signed[0] = 255, 128
    sums = np.full(len(signed), 7, np.int32)
    kernel(sums, unsigned.view(np.int32), signed.view(np.int32))
    assert_array_equal(sums, 7 + (unsigned.astype(int) * signed.view(np.int8)).sum(axis=1))


def test_small_byte_products(rng):
    @numba.njit
    def kernel(sums, unsigned, signed):
        operands = simd.load(sums, 0, 32), simd.load(unsigned, 0, 32), simd.load(signed, 0, 32)
        simd.store(sums, 0, simd.small_byte_products(operands[0], operands[1], operands[2]))

    unsigned = rng.integers(0, 256, (32, 4), np.uint8)
    signed = rng.integers(-simd.SMALL_BYTE, simd.SMALL_BYTE, (32, 4), np.int8, endpoint=True)
    unsigned[:2], signed[0], signed[1] = 255, simd.SMALL_BYTE, -simd.SMALL_BYTE
    sums = np.full(32, 7, np.int32)
    kernel(sums, unsigned.view(np.int32), signed.view(np.int32))
    assert_array_equal(sums, 7 + (unsigned.astype(int) * signed).sum(axis=1))


def test_across_lanes():
    @numba.njit
    def kernel(x, out, halves):
        v, a, b = simd.load(x, 0, ODD), simd.load(x, 0, 3), simd.load(x, 3, 3)
        put(out, 0, simd.shuffle(a, b, (5, 0, 3)))
        put(out, 1, simd.shuffle(a, a, REVERSED))
        put(out, 2, evens(a, b))
        put(out, 3, simd.part(simd.join(b, a), 1, 3))
        simd.store(halves, 0, simd.bitcast(a, np.uint16))
        folds = simd.sum_lanes(v), simd.min_lanes(v), simd.max_lanes(v), simd.lane(v, 4)
        masks = simd.mask_bits(v > 4), simd.any_lane(v > 8), simd.any_lane(v > 9)
        return folds, masks, (simd.lanes(v), simd.lanes(x), simd.lanes(np.int8, 2))

    x = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, -5], np.float32)
    out, halves = np.empty((4, 3), np.float32), np.empty(6, np.uint16)
    folds, masks, widths = kernel(x, out, halves)
    assert_array_equal(out, [[9, 3, 1], [4, 1, 3], [3, 4, 5], [3, 1, 4]])
    assert_array_equal(halves, x[:3].view(np.uint16))
    assert folds == (34, -5, 9, 5)
    assert masks == (0b110110000, True, False)
    assert widths == (ODD, simd.REGISTER_BYTES // 4, simd.REGISTER_BYTES * 2)


def test_polynomial_and_bits():
    @numba.njit
    def kernel(x, out, words):
        v = simd.load(x, 0, 3)
        simd.store(out, 0, simd.polynomial(v, (2.0, -1.0, 0.5)))
        simd.barrier()
        simd.store(words, 0, simd.to_bits(v))

    x, out, words = np.array([-2.0, 0, 3]), np.empty(3), np.empty(3, np.uint64)
    kernel(x, out, words)
    assert_array_equal(out, [10.5, 0.5, 15.5])
    assert_array_equal(words, x.view(np.uint64))


def test_sum_lanes_adds_the_halves_first():
    total = numba.njit(lambda x: simd.sum_lanes(simd.load(x, 0, 4)))
    assert total(np.array([1e20, 1, -1e20, 1], np.float32)) == 2


@numba.njit(boundscheck=True)
def copy_first(x, offset, count, loaded, stored):
    simd.store(loaded, 0, simd.load_first(x, offset, count, 8))
    simd.store_first(stored, offset, count, simd.load(loaded, 0, 8))


@pytest.mark.parametrize("count", [-(2**40), 0, 1, 7, 8, 2**40])
def test_partial_forms_touch_only_their_lanes(count):
    kept = min(max(count, 0), 8)
    x, loaded, stored = np.arange(1.0, kept + 1), np.empty(8), np.full(9, -1.0)
    copy_first(x, 0, count, loaded, stored)
    assert_array_equal(loaded, [*x, *[0] * (8 - kept)])
    assert_array_equal(stored, [*x, *[-1] * (9 - kept)])


@pytest.mark.parametrize(
    ("offset", "count", "loaded", "stored"),
    [(-1, 2, 8, 9), (3, 7, 8, 20), (0, 1, 7, 9), (0, 5, 8, 4)],
)
def test_bounds_checking_sees_every_lane(offset, count, loaded, stored):
    with pytest.raises(IndexError):
        copy_first(np.zeros(9), offset, count, np.empty(loaded), np.empty(stored))


def test_stream_writes_from_the_first_aligned_element():
    @numba.njit
    def kernel(out):
        start = simd.until_aligned(out, 0)
        simd.prefetch(out, 1 << 40)
        simd.stream(out, start, simd.splat(np.float32(1)))
        simd.fence()
        return start

    out = np.zeros(64, np.float32)[1:]
    start = kernel(out)
    assert out[start:].ctypes.data % simd.REGISTER_BYTES == 0
    assert_array_equal(np.flatnonzero(out), start + np.arange(simd.REGISTER_BYTES // 4))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: simd.load(x, 0, x.size), "known at compile time"),
        (lambda x: simd.load(x, 0, 4) + simd.load(x, 0, 8), "vectors of one type"),
        (lambda x: simd.load(x, 0) * 0.5, "vectors of one type"),
        (lambda x: simd.store(x, 0, simd.zeros(np.float32)), "convert it first"),
        (lambda x: simd.store(x[::2], 0, simd.zeros(x)), "C-contiguous"),
    ],
)
def test_misuse_does_not_compile(body, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(body)(np.zeros(64, np.int32))


@pytest.mark.slow
def test_a_cpu_without_extensions_gives_the_same_answers():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", str(Path(__file__))]
    subprocess.run(command, env={**os.environ, "NUMBA_CPU_NAME": "generic"}, check=True)
