"""Sets up our call or a peer's, in the process that will time it."""

import contextlib
import dataclasses
import inspect
import os
import time
from collections.abc import Mapping

import numpy as np
from threadpoolctl import threadpool_limits

import tensorwire
from tensorwire_server.core.backend import Backend
from tests.benchmarks import blas
from tests.benchmarks.kernels import Kernels
from tests.benchmarks.meters import HostMeter, ServerMeter
from tests.benchmarks.workload import THREADS, Data, Timed

# Each form of a peer is tried for this long, and at least once.
TRIAL_SECONDS = 0.03


class Contender:
    def __init__(self, workload, d, meter, timed, before=lambda: None):
        self._meter, self._before, self._note = meter, before, timed.note
        self._pick = lambda result: workload.sample(as_arrays(timed.convert(result)), d)
        self._forms = timed.call if isinstance(timed.call, Mapping) else {"": timed.call}
        # The first call compiles and fills caches, so it doubles as the warm-up.
        self._samples = {name: self._sample_of(call) for name, call in self._forms.items()}
        self._form = next(iter(self._forms))

    def settle(self):
        """Keeps the fastest form. Gives its sample, a note on it, and this process's BLAS."""
        if len(self._forms) > 1:
            trials = {
                name: min(self._times(call, TRIAL_SECONDS)) for name, call in self._forms.items()
            }
            self._form = min(trials, key=trials.get)
        note = ", ".join(filter(None, (self._form, self._note)))
        return self._samples[self._form], note, blas.loaded()

    def times(self, seconds):
        """The times of as many calls as it takes to fill ``seconds``."""
        return self._times(self._forms[self._form], seconds)

    def peak(self):
        self._before()
        return self._meter.peak(self._forms[self._form])

    def _sample_of(self, call):
        self._before()
        return [np.array(array, np.float64) for array in as_tuple(self._pick(call()))]

    def _times(self, call, seconds):
        times, end = [], time.monotonic() + seconds
        while not times or time.monotonic() < end:
            self._before()
            times.append(self._meter.seconds(call))
        return times


def ours(workload, d, on, cleanup):
    if on == "server":
        (ops, mine), meter = _served(d, workload.stored, cleanup), ServerMeter()
    else:
        threadpool_limits(1, "blas")  # As in the server, whose own threads share out the tiles.
        arrays = [getattr(d, name) for name in workload.stored]
        ops, mine, meter = Kernels(Backend("numba", THREADS), arrays), Data(**vars(d)), HostMeter()
    _entered(workload.prepare(ops, mine), cleanup)
    timed = Timed(lambda: workload.ours(ops, mine))
    for _ in range(workload.warm_ups - 1):
        workload.before(ops, mine)
        timed.call()
    return Contender(workload, d, meter, timed, lambda: workload.before(ops, mine))


def ours_stored(workload, d, cleanup):
    """Our call as a pipeline, in which every input is stored and so is every result."""
    inputs = [name for name, value in vars(d).items() if isinstance(value, np.ndarray)]
    client, mine = _served(d, inputs, cleanup)

    def call():
        p = client.pipeline()
        result = workload.ours(p, mine)
        puts = [p.put(f"out{number}", value) for number, value in enumerate(as_tuple(result))]
        return p.run(*puts)

    def fetch(stored):
        return client.get(stored) if type(stored) is not tuple else tuple(map(client.get, stored))

    return Contender(workload, d, ServerMeter(), Timed(call, fetch))


def _served(d, names, cleanup):
    """The client of a new server, and ``d`` with the named arrays stored there."""
    client = cleanup.enter_context(tensorwire.local(backend="numba", threads=THREADS))
    return client, Data(**vars(d) | {name: client.put(name, getattr(d, name)) for name in names})


def peer(workload, d, name, cleanup):
    # These are read when the peer is imported.
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = str(THREADS)
    if kernels := blas.fitting_kernels():
        os.environ["OPENBLAS_CORETYPE"] = kernels[0]
    threadpool_limits(THREADS)  # NumPy's BLAS is loaded already.
    made = _entered(workload.peers[name](d), cleanup)
    return Contender(workload, d, HostMeter(), Timed(*as_tuple(made)))


def _entered(made, cleanup):
    """What a set-up function returned, or what it yields before it cleans up."""
    if inspect.isgenerator(made):
        return cleanup.enter_context(contextlib.contextmanager(lambda: made)())
    return made


def as_tuple(value):
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def as_arrays(result):
    """``result`` with every PyTorch or Paddle tensor in it as a NumPy array."""
    if hasattr(result, "detach"):
        return result.detach().numpy()
    if dataclasses.is_dataclass(result):
        return type(result)(**{name: as_arrays(value) for name, value in vars(result).items()})
    if isinstance(result, tuple | list):
        return getattr(result, "_make", tuple)(map(as_arrays, result))
    return result
