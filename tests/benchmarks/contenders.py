"""Sets up our call or a peer's, in the process that will time it."""

import contextlib
import dataclasses
import inspect
import os

import numpy as np

import tensorwire
from tensorwire_server.core.backend import Backend
from tests.benchmarks.kernels import Kernels
from tests.benchmarks.meters import GpuMeter, HostMeter, ServerMeter
from tests.benchmarks.workload import THREADS, Data


class Contender:
    def __init__(self, workload, d, meter, call, convert=lambda result: result):
        self._meter = meter
        self._call = call
        # The first call compiles and fills caches, so it doubles as the warm-up.
        picked = workload.sample(on_host(convert(call())), d)
        self._sample = [np.array(array, np.float64) for array in as_tuple(picked)]

    def sample(self):
        return self._sample

    def times(self, seconds):
        """The times of as many calls as it takes to fill ``seconds``."""
        times, spent = [], 0.0
        while not times or spent < seconds:
            times.append(self._meter.seconds(self._call))
            spent += times[-1]
        return times

    def peak(self):
        return self._meter.peak(self._call)


def ours(workload, d, on, cleanup):
    mine = Data(**vars(d))
    if on == "server":
        ops = cleanup.enter_context(tensorwire.local(backend="numba", threads=THREADS))
        meter = ServerMeter()
        for name in workload.stored:
            setattr(mine, name, ops.put(name, getattr(d, name)))
    elif on == "gpu":
        from tensorwire_server.backends.cuda.cupy_backend import CupyBackend

        arrays = [value for value in vars(d).values() if isinstance(value, np.ndarray)]
        ops, meter = Kernels(CupyBackend(THREADS), arrays), GpuMeter()
    else:
        from threadpoolctl import threadpool_limits

        threadpool_limits(1, "blas")  # As in the server, whose own threads share out the tiles.
        arrays = [getattr(d, name) for name in workload.stored]
        ops, meter = Kernels(Backend("numba", THREADS), arrays), HostMeter()
    _entered(workload.prepare(ops, mine), cleanup)
    return Contender(workload, d, meter, lambda: workload.ours(ops, mine))


def peer(workload, d, name, cleanup):
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = str(THREADS)  # Read when the peer is imported.
    if workload.on != "gpu":
        from threadpoolctl import threadpool_limits

        threadpool_limits(THREADS)  # NumPy's BLAS is loaded already.
    made = _entered(workload.peers[name](d), cleanup)
    meter = GpuMeter() if workload.on == "gpu" else HostMeter()
    return Contender(workload, d, meter, *as_tuple(made))


def _entered(made, cleanup):
    """What a set-up function returned, or what it yields before it cleans up."""
    if inspect.isgenerator(made):
        return cleanup.enter_context(contextlib.contextmanager(lambda: made)())
    return made


def as_tuple(value):
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def on_host(result):
    """``result`` with every PyTorch, Paddle or CuPy tensor in it as a NumPy array."""
    if hasattr(result, "detach"):
        return result.detach().cpu().numpy()
    if hasattr(result, "__cuda_array_interface__"):
        return result.get()
    if dataclasses.is_dataclass(result):
        return type(result)(**{name: on_host(value) for name, value in vars(result).items()})
    if isinstance(result, tuple | list):
        return getattr(result, "_make", tuple)(map(on_host, result))
    return result
