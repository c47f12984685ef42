"""The machine's own limits: how fast it reads, copies and multiplies matrices."""

import platform
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from tests.benchmarks.meters import GpuMeter, HostMeter
from tests.benchmarks.process import Forked, MissingError
from tests.benchmarks.workload import THREADS

REPEATS = 5


@dataclass(frozen=True)
class Rates:
    """Bytes and float32 operations per second. A copied byte is read and written."""

    device: str
    read: float
    copy: float
    flops: float

    def __str__(self):
        return (
            f"{self.device}: reads {self.read / 1e9:,.1f} GB/s, "
            f"copies {self.copy / 1e9:,.1f} GB/s, "
            f"float32 matrix products {self.flops / 1e9:,.0f} GFLOP/s"
        )

    def best(self, other):
        """The higher of each rate, since a busy machine only ever lowers them."""
        if other.device != self.device:
            return self
        rates = zip(astuple(self)[1:], astuple(other)[1:], strict=True)
        return Rates(self.device, *map(max, rates))

    def floor(self, workload):
        """The seconds that the workload's bytes or its operations need, whichever is more."""
        only_read = max(workload.reads - workload.writes, 0)
        moving = workload.writes / self.copy + only_read / self.read
        return max(moving, workload.flops / self.flops) or None


def measure(kind):
    """The rates of the "cpu", or of the "gpu", which are None where there is none."""
    with Forked(lambda cleanup: _Probe()) as probe:
        try:
            return probe.call(kind)
        except MissingError:
            return None


class _Probe:
    def cpu(self):
        # Far past any cache, in one part per thread.
        source = np.ones((THREADS, (128 << 20) // THREADS), np.float32)
        target = np.ones_like(source)
        matrix = np.ones((2048, 2048), np.float32)
        product = np.empty_like(matrix)
        meter = HostMeter()
        with ThreadPoolExecutor(THREADS) as pool:
            read = _best(meter, lambda: list(pool.map(np.max, source)))
            copy = _best(meter, lambda: list(pool.map(np.copyto, target, source)))
        multiply = _best(meter, lambda: np.matmul(matrix, matrix, out=product))
        return _rates(f"{_processor()}, {THREADS} threads", source, read, copy, matrix, multiply)

    def gpu(self):
        import cupy

        if not cupy.cuda.is_available():
            return None
        source = cupy.ones(256 << 20, cupy.float32)
        target = cupy.empty_like(source)
        matrix = cupy.ones((8192, 8192), cupy.float32)
        meter = GpuMeter()
        read = _best(meter, source.sum)
        copy = _best(meter, lambda: cupy.copyto(target, source))
        multiply = _best(meter, lambda: matrix @ matrix)
        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        return _rates(name, source, read, copy, matrix, multiply)


def _best(meter, call):
    return min(meter.seconds(call) for _ in range(REPEATS))


def _rates(device, source, read, copy, matrix, multiply):
    return Rates(
        device, source.nbytes / read, source.nbytes / copy, 2 * len(matrix) ** 3 / multiply
    )


def _processor():
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return named[1] if named else platform.machine()
