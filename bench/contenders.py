"""Sets up our call or a peer's, in the process that will time it."""

import contextlib
import dataclasses
import gc
import importlib
import inspect
import os
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import tensorwire
from bench import blas
from bench.meters import HostMeter, ServerMeter
from bench.process import wait_until_idle
from bench.workload import THREADS, Data, Timed

# Each form of a peer is tried for this long, and at least once.
TRIAL_SECONDS = 0.03
SETTINGS = {"backend": "numba", "threads": THREADS}


class Contender:
    def __init__(self, workload, d, meter, timed, before=lambda: None):
        self._meter, self._before, self._timed = meter, before, timed
        self._pick = lambda result: workload.sample(as_arrays(timed.convert(result)), d)
        self._forms = timed.call if isinstance(timed.call, Mapping) else {"": timed.call}
        # The first call compiles and fills caches, so it doubles as the warm-up.
        self._samples = {name: self._sample_of(call) for name, call in self._forms.items()}
        self._form = next(iter(self._forms))

    def settle(self):
        """Keeps the fastest form. Gives its sample, a note on it, and this process's BLAS."""
        if len(self._forms) > 1:
            trials = {
                name: statistics.median(self._times(call, TRIAL_SECONDS))
                for name, call in self._forms.items()
            }
            self._form = min(trials, key=trials.get)
        note = ", ".join(filter(None, (self._form, self._timed.note)))
        return self._samples[self._form], note, blas.loaded()

    def times(self, seconds):
        """The times of as many calls as it takes to fill ``seconds``."""
        if self._timed.seconds is not None:
            return [self._timed.seconds]
        return self._times(self._forms[self._form], seconds)

    def peak(self):
        if self._timed.seconds is not None:
            return self._timed.peak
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


def preload():
    """Imports, once for all forks, what is slowest to import. Neither starts a thread yet."""
    _set_thread_counts()
    for name in ("numba", "torch"):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    gc.freeze()  # Or each fork's collector would copy their pages, in the middle of a call.


def ours(workload, d, on, cleanup):
    call, before = _warmed_up(workload, d, on, cleanup)
    meter = HostMeter() if on == "embedded" else ServerMeter()
    if workload.once:
        result, seconds, peak = meter.once(call)
        return Contender(workload, d, meter, Timed(lambda: result, seconds=seconds, peak=peak))
    return Contender(workload, d, meter, Timed(call), before)


def as_peer(workload):
    """A peer that makes our own call of ``workload``."""

    def set_up(d):
        with contextlib.ExitStack() as cleanup:
            yield _warmed_up(workload, d, workload.on, cleanup)[0]

    return set_up


def _warmed_up(workload, d, on, cleanup):
    """Our call, and what must run before it."""
    if on == "own":
        client = None
    else:
        start = tensorwire.embedded if on == "embedded" else tensorwire.local
        client = cleanup.enter_context(start(**SETTINGS))
    mine = Data(**vars(d) | {name: client.put(name, getattr(d, name)) for name in workload.stored})
    _entered(workload.prepare(client, mine), cleanup)
    call, before = (partial(step, client, mine) for step in (workload.ours, workload.before))
    for _ in range(workload.warm_ups - 1):
        before()
        call()
        wait_until_idle()
    return call, before


def counted(workload, d, cleanup):
    """Counts the Python calls and the kernel launches of one embedded call, on all threads."""
    from numba.core.dispatcher import Dispatcher

    entered = Counter()

    def note(frame, event, argument):
        if event == "call":
            entered[frame.f_code] += 1

    threading.setprofile(note)
    call, _ = _warmed_up(workload, d, "embedded", cleanup)
    call()
    entered.clear()
    sys.setprofile(note)
    call()
    sys.setprofile(None)
    counts = entered.copy()
    # Numba tells a profiler of each launch, as a call of the kernel's Python function.
    kernels = {kept.__code__ for kept in gc.get_objects() if issubclass(type(kept), Dispatcher)}
    launches = sum(count for code, count in counts.items() if code in kernels)
    return Data(counts=lambda: [counts.total() - launches, launches])


def peer(workload, d, name, cleanup):
    _set_thread_counts()
    if kernels := blas.fitting_kernels():
        os.environ["OPENBLAS_CORETYPE"] = kernels[0]
    threadpool_limits(THREADS)  # NumPy's BLAS is loaded already.
    made = _entered(workload.peers[name](d), cleanup)
    return Contender(workload, d, HostMeter(), Timed(*as_tuple(made)))


def _set_thread_counts():
    """These are read when a library is imported."""
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = str(THREADS)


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
