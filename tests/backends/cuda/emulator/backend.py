"""The emulator as a back end."""

import ctypes
import functools
import math
import re
import threading

import numpy as np

from tensorwire_server.backends.cuda.backend import CudaBackend, leading_dimension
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
        require(len(arguments) == entry.count, f"{len(arguments)} arguments for {entry.count}")
        slots = np.zeros(entry.count, np.uint64)
        for place, argument in enumerate(arguments):
            value = _as_passed(entry.parameters[place], argument)
            require(value is not None, f"argument {place} would be misread")
            slots[place:].view(value.dtype)[0] = value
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


def _as_passed(parameter, argument):
    """The scalar that a driver would copy, or None if the kernel expects something else."""
    expected = (parameter.kind.decode(), parameter.size)
    if not isinstance(argument, DeviceArray | np.generic):
        return None
    matches = expected in ((argument.dtype.kind, argument.dtype.itemsize), ("V", 0))
    if isinstance(argument, DeviceArray):
        readable = parameter.is_pointer and matches and argument.flags.c_contiguous
        return np.uint64(argument.data.ptr) if readable else None
    if parameter.is_pointer:
        return argument if argument.dtype == np.uint64 and argument == 0 else None
    return argument if matches else None
