"""The machine's own limits: how fast it reads, copies and multiplies matrices."""

import platform
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from bench.meters import HostMeter
from bench.process import Forked
from bench.workload import THREADS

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
        rates = zip(astuple(self)[1:], astuple(other)[1:], strict=True)
        return Rates(self.device, *map(max, rates))

    def floor(self, workload):
        """The seconds that the workload's bytes or its operations need, whichever is more."""
        only_read = max(workload.reads - workload.writes, 0)
        moving = workload.writes / self.copy + only_read / self.read
        return max(moving, workload.flops / self.flops) or None


def measure():
    with Forked(lambda cleanup: _Probe()) as probe:
        return probe.call("rates")


class _Probe:
    def rates(self):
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
        flops = 2 * len(matrix) ** 3 / multiply
        return Rates(device(), source.nbytes / read, source.nbytes / copy, flops)


def _best(meter, call):
    return min(meter.seconds(call) for _ in range(REPEATS))


def device():
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    named = re.search(r"model name\s*: (.*)", text)
    vectors = " with AVX-512" if " avx512bw" in text else " with AVX2" if " avx2" in text else ""
    return f"{named[1] if named else platform.machine()}{vectors}, {THREADS} threads"
