"""The emulator computes what a GPU would, and catches planted faults."""

import dataclasses

import numpy as np
import pytest

from tensorwire_server.backends.cuda.kernel import Kernel, Source, blocks, packed
from tensorwire_server.core.context import Context
from tensorwire_server.core.dtypes import TYPES
from tests.backends.cuda.emulator.backend import KernelFaultError
from tests.backends.cuda.sanitizers import SANITIZED
from tests.conftest import in_process

THREADS = 64
SOURCE = Source(__file__, "faults.cu", THREADS=THREADS)
COPY = Kernel(SOURCE, "copy")
PASS_ON = Kernel(SOURCE, "pass_on")
READ_SHARED = Kernel(SOURCE, "read_shared")
LOAD_WIDE = Kernel(SOURCE, "load_wide")
COLLECTIVES = Kernel(SOURCE, "collectives")
BYTE_PRODUCT = Kernel(SOURCE, "byte_product", (False, True))
WIDEN = Kernel(SOURCE, "widen", [np.float16, np.int8, np.float32])


def context(target):
    return Context(in_process(target).backend, 1)


@pytest.fixture(params=["emulated", "emulated-reversed"])
def ctx(request):
    return context(request.param)


@pytest.fixture
def any_ctx(cuda_ops):
    """Includes a real GPU, which holds the emulator to the same expectations."""
    with cuda_ops.backend.running():
        yield Context(cuda_ops.backend, 1)


def test_collectives(any_ctx, rng):
    x = rng.integers(0, 1000, THREADS, np.int32)
    out, total = any_ctx.xp.empty((8, THREADS), np.int32), any_ctx.xp.zeros((), np.uint32)
    COLLECTIVES(any_ctx, 1, THREADS, any_ctx.backend.to_device(x), out, total)
    thread = np.arange(THREADS)
    expected = [
        np.full(THREADS, x.sum()),
        np.full(THREADS, x.max()),
        x.reshape(-1, 8).sum(1).repeat(8),
        x[np.where(thread % 32 < 3, thread, thread - 3)],
        x[np.where(thread % 16 >= 13, thread, thread + 3)],
        x[5::32].repeat(32),
        (x % 2).reshape(-1, 32).sum(1).repeat(32),
        np.full(THREADS, (x % 2).sum()),
    ]
    np.testing.assert_array_equal(any_ctx.backend.to_host(out), expected)
    assert any_ctx.backend.to_host(total) == x.sum()


@pytest.mark.parametrize("by_shuffles", [False, True])
def test_a_product_of_bytes_with_and_without_tensor_cores(any_ctx, rng, by_shuffles):
    x, y = (rng.integers(-128, 128, (rows, 32), np.int8) for rows in (16, 8))
    sums = rng.integers(-(10**6), 10**6, (16, 8), np.int32)
    a, b, out = (any_ctx.backend.to_device(each.view(np.int32)) for each in (x, y, sums))
    BYTE_PRODUCT[by_shuffles](any_ctx, 1, 32, a, b, out)
    np.testing.assert_array_equal(any_ctx.backend.to_host(out), sums + x.astype(int) @ y.T)


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
@pytest.mark.parametrize("offset", [0, 1])
def test_every_narrow_value_widens_exactly(any_ctx, dtype, offset):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)[: 2**16]
    device = any_ctx.backend.to_device(x)[offset:]
    out = any_ctx.xp.empty(device.shape, np.float64)
    WIDEN[dtype](any_ctx, blocks(out.size, 4 * THREADS), THREADS, device, out, out.size)
    np.testing.assert_array_equal(any_ctx.backend.to_host(out), x[offset:])
    assert packed(16, device) == (offset == 0)


@pytest.mark.parametrize(
    "target", ["emulated-reversed", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_kernels_flush_subnormal_numbers(target):
    ctx, x = context(target), np.float32([2.0**-127, 2.0**-126])
    with ctx.backend.running():
        out = ctx.xp.empty(2, np.float64)
        WIDEN[x.dtype](ctx, 1, THREADS, ctx.backend.to_device(x), out, 2)
        assert ctx.backend.to_host(out).tolist() == [0, 2.0**-126]
    assert x.tolist() == [2.0**-127, 2.0**-126]


@pytest.mark.parametrize(("step", "caught_by"), [(1, "emulated"), (-1, "emulated-reversed")])
def test_a_missing_barrier_shows_in_one_order(step, caught_by):
    def is_right(target, fault):
        ctx = context(target)
        out = ctx.xp.empty(THREADS, np.int32)
        PASS_ON(ctx, 1, THREADS, out, step, fault)
        return (ctx.backend.to_host(out) == (np.arange(THREADS) + step).clip(0, THREADS - 1)).all()

    for target in ("emulated", "emulated-reversed"):
        assert is_right(target, fault=False)
        assert is_right(target, fault=True) == (target != caught_by)


def test_unwritten_memory_is_poisoned(ctx):
    out = ctx.xp.empty(3, np.float32)
    READ_SHARED(ctx, 2, 1, out, 0)
    written, left_by_another_block, never_written = ctx.backend.to_host(out)
    assert written == 1
    assert not abs(left_by_another_block) < 1e38
    assert not abs(never_written) < 1e38


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("leave_before_barrier", "divergent barrier: thread 0 is at faults.cu:23, and thread 32"),
        ("take_two_barriers", "divergent barrier"),
        ("shuffle_in_a_branch", "divergent warp"),
        ("shuffle_outside_mask", "the mask leaves out a calling lane"),
    ],
)
def test_faults_inside_a_kernel(ctx, name, message):
    with pytest.raises(KernelFaultError, match=message):
        Kernel(SOURCE, name)(ctx, 2, THREADS)
    out = ctx.xp.empty(THREADS, np.int32)
    PASS_ON(ctx, 1, THREADS, out, 0, False)
    np.testing.assert_array_equal(ctx.backend.to_host(out), np.arange(THREADS))


def test_too_much_shared_memory(ctx):
    kernel = Kernel(SOURCE, "take_shared_memory", [24 << 10, 25 << 10])
    kernel[24 << 10](ctx, 2, THREADS)
    with pytest.raises(KernelFaultError, match="more than 48 KiB"):
        kernel[25 << 10](ctx, 2, THREADS)


def test_an_unknown_type_stops_the_kernel(ctx):
    kernel, out = Kernel(LOAD_WIDE.source, "size_of_type"), ctx.xp.empty(1, np.int32)
    for dtype, element in TYPES.items():
        kernel(ctx, 1, 1, element.code, out)
        assert out.item() == dtype.itemsize
    with pytest.raises(KernelFaultError, match="trap"):
        kernel(ctx, 1, 1, 0, out)


def test_a_misaligned_wide_load(ctx):
    x, out = ctx.xp.zeros(8, np.float32), ctx.xp.empty(4, np.float32)
    LOAD_WIDE(ctx, 1, 1, x, out, 4)
    with pytest.raises(KernelFaultError, match="misaligned address"):
        LOAD_WIDE(ctx, 1, 1, x, out, 2)


if not SANITIZED:  # ASan ends the process instead, as test_sanitizers.py shows.

    @pytest.mark.parametrize("shift", [-1, 1])
    def test_a_write_outside_an_array(ctx, shift):
        x, out = ctx.xp.zeros(8, np.float32), ctx.xp.empty(8, np.float32)
        with pytest.raises(KernelFaultError, match="a write outside argument 1"):
            COPY(ctx, 1, THREADS, x, out, 8, shift)


@pytest.mark.parametrize(
    ("grid", "block"),
    [((1, 65_536), 32), (2**31, 32), (-1, 32), (1, 0), (1, (1, 1, 65)), (1, THREADS + 1)],
)
def test_bad_extents(ctx, grid, block):
    with pytest.raises(KernelFaultError, match=r"bad (grid|block)"):
        COPY(ctx, grid, block, None, None, 0, 0)


def misread_arguments(xp):
    x = xp.zeros(8, np.float32)
    size, shift = np.int64(4), np.int32(0)
    return [
        (x, x, size),
        (x.astype(np.float64), x, size, shift),
        (x[::2], x, size, shift),
        (np.zeros(8, np.float32), x, size, shift),
        (x, x, size, np.int64(2**31)),
        (x, x, np.float64(4), shift),
        (x, x, xp.zeros((), np.int64), shift),
        (np.uint64(8), x, size, shift),
    ]


def test_kernels_refuse_misread_arguments(ctx):
    for arguments in misread_arguments(ctx.xp):
        with pytest.raises(TypeError, match=r"copy(: \w+ must| takes)"):
            COPY(ctx, 1, THREADS, *arguments)


def test_the_emulator_notices_a_misread_declaration(ctx):
    misread = dataclasses.replace(COPY[()])
    *others, last = misread.parameters
    vars(misread)["parameters"] = [*others, last._replace(dtype=np.dtype(np.int64))]
    with pytest.raises(KernelFaultError, match="its declaration is misread"):
        misread(ctx, 1, THREADS, None, None, 0, 0)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, x: x + np.ones(3),
        lambda xp, x: np.ones(3) * x,
        lambda xp, x: xp.where(x > 0, x, np.ones(3)),
        lambda xp, x: xp.concatenate([x, np.ones(3)]),
        lambda xp, x: x.__setitem__(slice(None), np.ones(3)),
        lambda xp, x: np.asarray(x),
        lambda xp, x: np.ones(3)[x.astype(np.int64)],
        lambda xp, x: range(x.astype(np.int64).sum()),
        lambda xp, x: xp.add(x, x, where=x > 0),
        lambda xp, x: x.max(initial=0),
        lambda xp, x: xp.errstate,
        lambda xp, x: xp.maximum.reduceat,
    ],
)
def test_arrays_refuse_what_cupy_does(ctx, misuse):
    with pytest.raises((TypeError, AttributeError)):
        misuse(ctx.xp, ctx.xp.ones(3))


def test_arrays_stay_on_the_device(any_ctx):
    x = any_ctx.backend.to_device(np.arange(6, dtype=np.float32).reshape(2, 3))
    x *= np.float32(2)
    total = (np.float32(1) + x.T @ x)[np.array([0, 2]), 1:].sum()
    assert isinstance(total, any_ctx.xp.ndarray)
    host = any_ctx.backend.to_host(total)
    assert (type(host), host.shape, host.dtype, host) == (np.ndarray, (), np.float32, 316)
