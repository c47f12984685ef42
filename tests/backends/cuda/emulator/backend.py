"""The emulator as a back end."""

import contextlib
import ctypes
import functools
import math
import re
import threading

import numpy as np

from tensorwire_server.backends.cuda.backend import CudaBackend, as_operand, leading_dimension
from tests.backends.cuda.emulator import build
from tests.backends.cuda.emulator.arrays import GUARD_BYTES, ArrayModule, DeviceArray

MAX_GRID = (2**31 - 1, 65_535, 65_535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
# A longer sum would take Python too long, one feature at a time.
LONGEST_RUNNING_SUM = 2048

# The scheduler's state and the kernels' shared memory are static.
_one_launch_at_a_time = threading.Lock()


class KernelFaultError(AssertionError):
    """A launch that a GPU would refuse, misread, or hang in."""


class EmulatedBackend(CudaBackend):
    """``reverse`` turns round the order of blocks, warps and lanes, and flushes subnormals."""

    # The host's memory, so that PyTorch's CPU tensors can stand in for its CUDA tensors.
    dlpack_device = (1, 0)

    def __init__(self, reverse):
        # One poison reads as NaN and -1, which a comparison may let by, and the other as huge.
        # Guard bytes would hide a stray read from ASan.
        xp = ArrayModule(0x7F if reverse else 0xFF, 0 if build.SANITIZED else GUARD_BYTES)
        # The two differ in size, like cards, so that a result that depends on it shows.
        super().__init__(xp, "emulated GPU", memory=8 << 30, processors=3 if reverse else 2)
        self.reverse = reverse

    def to_device(self, array):
        if not isinstance(array, np.ndarray | np.generic):
            raise TypeError(f"to_device takes a host array, got {type(array).__name__}")
        return self.xp.asarray(array)

    def to_host(self, array):
        return array.memory.copy(order="C")

    def callers_stream(self, address):
        return address

    def adopt(self, array, stream):
        return as_operand(DeviceArray(np.from_dlpack(array)))

    def on_stream(self, stream):
        return contextlib.nullcontext()

    def multiply(self, x, y, out, add=False):
        assert x.dtype == y.dtype == out.dtype
        assert x.ndim == y.ndim == out.ndim in (2, 3)
        assert leading_dimension(out)
        assert all(leading_dimension(a) or leading_dimension(a, transposed=True) for a in (x, y))
        x, y = x.memory, y.memory
        if (self.reverse or x.shape[-1] > LONGEST_RUNNING_SUM) and not add:
            np.matmul(x, y, out=out.memory)
            return
        # One running sum, as in cuBLAS. A CPU's BLAS keeps several, which hides rounding errors.
        sums = np.zeros(out.shape, out.dtype)
        for feature in range(x.shape[-1]):
            sums += x[..., feature, None] * y[..., feature, None, :]
        out.memory[...] = out.memory + sums if add else sums

    def compile(self, variant):
        return build.entry(variant)

    def launch(self, variant, grid, block, arguments):
        def require(condition, fault):
            if not condition:
                raise KernelFaultError(f"{variant.expression}: {fault}")

        require(_within(grid, MAX_GRID), f"bad grid {grid}")
        fits = _within(block, MAX_BLOCK) and math.prod(block) <= _launch_bound(variant)
        require(fits, f"bad block {block}")
        entry = self.compile(variant)
        require(_is_read_as_compiled(variant), "its declaration is misread")
        slots = np.frombuffer(variant.pack(DeviceArray, arguments), np.uint64)
        addresses = slots.ctypes.data + np.arange(entry.count, dtype=np.uint64) * np.uint64(8)
        extents = [(ctypes.c_uint * 3)(*extent) for extent in (grid, block)]
        with _one_launch_at_a_time:
            fault = build.runtime()(
                entry.call, addresses.ctypes.data, *extents, self.reverse, self.xp.poison
            )
        require(fault is None, fault and fault.decode())
        for place, argument in enumerate(arguments):
            overrun = isinstance(argument, DeviceArray) and self.xp.was_overrun(argument)
            require(not overrun, f"a write outside argument {place}")


def _within(extent, limits):
    return all(1 <= size <= limit for size, limit in zip(extent, limits, strict=True))


@functools.cache
def _launch_bound(variant):
    """The most threads that the kernel is declared for, where that is a number or a constant."""
    text = variant.kernel.source.text
    bound = re.search(rf"__launch_bounds__\((\w+)(?:,[^)]*)?\)\s+{variant.kernel.name}\(", text)
    if bound and not bound[1].isdigit():
        bound = re.search(rf"constexpr int {bound[1]} = (\d+);", text)
    return int(bound[1]) if bound else MAX_THREADS


@functools.cache
def _is_read_as_compiled(variant):
    """Whether the parameters that arguments are packed for are those that g++ has found."""
    entry = build.entry(variant)
    compiled = [(p.is_pointer, p.kind.decode(), p.size) for p in entry.parameters[: entry.count]]
    return compiled == [
        (is_pointer, *(("V", 0) if dtype is None else (dtype.kind, dtype.itemsize)))
        for _, is_pointer, dtype in variant.parameters
    ]
