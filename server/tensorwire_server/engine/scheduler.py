"""Shares the cores among the running calls.

Nothing is known of how long a call will take. Each starts at once on its caller's thread, and
those that have run the least get the cores. The others pause at their next `Context.check`.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.context import Context
from tensorwire_server.core.gate import Gate

# On a GPU each call that computes holds two streams and 16 MiB of pinned memory.
MAX_GPU_CALLS = 32
# The cores are dealt out anew this often. A call never pauses before it has run this long.
SLICE_SECONDS = 0.01
# One slice in this many goes to the oldest calls, so that they end however many others come.
OLDEST_EVERY = 5
# A call that has not come to its gate for this long compiles, waits or is in one long kernel. It
# could not hand a core back, so none is kept for it.
ABSENT_SECONDS = 0.05


def deal(gates: Sequence[Gate], cores: int, now: float, oldest_first: bool) -> None:
    """Opens as many ``gates`` as fill ``cores``. They come in order of arrival."""
    for gate in gates:
        gate.ran += (now - gate.counted) * (gate.is_open and gate.cores > 0)
        gate.counted = now
    for gate in gates if oldest_first else sorted(gates, key=_level):
        if cores > 0 or gate.ran < SLICE_SECONDS or gate.is_cancelled(now):
            gate.open()
            cores -= gate.cores * (now - gate.passed < ABSENT_SECONDS)
        else:
            gate.close()


def _level(gate: Gate) -> int:
    """Rises each time that `Gate.ran` doubles, so that equal calls do not swap at every slice.

    Calls that share a pass share its time too, as each of them is short.
    """
    return int(gate.ran / SLICE_SECONDS / len(gate.calls)).bit_length()


class Scheduler:
    """A lone call has nobody to give way to, so the scheduler's thread runs only beside several."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Those of the running calls, in order of arrival.
        self.gates: dict[Gate, None] = {}
        self._any_closed = False
        self._slices = 0
        self._lock = threading.Lock()
        self._contended, self._closing = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._gpu_places = threading.Semaphore(MAX_GPU_CALLS)

    def enter(self, gate: Gate) -> None:
        self.gates[gate] = None
        if len(self.gates) > 1 and not self._contended.is_set():
            with self._lock:
                if self._thread is None:
                    name = "tensorwire-scheduler"
                    thread = threading.Thread(target=self._tick, name=name, daemon=True)
                    thread.start()
                    self._thread = thread
            self._contended.set()

    def leave(self, gate: Gate) -> None:
        self.gates.pop(gate, None)
        if self._any_closed:
            self._deal()

    @contextmanager
    def on_gpu(self, ctx: Context) -> Iterator[None]:
        """`Backend.running`, once fewer than `MAX_GPU_CALLS` others are."""
        with ctx.unscheduled():
            while not self._gpu_places.acquire(timeout=ABSENT_SECONDS):
                ctx.check()
        try:
            with self._backend.running():
                yield
        finally:
            self._gpu_places.release()

    def close(self) -> None:
        self._closing.set()
        self._contended.set()
        if self._thread is not None:
            self._thread.join()

    def _tick(self) -> None:
        while not self._closing.is_set() and self._contended.wait():
            self._contended.clear()
            while self._deal() > 1 and not self._closing.wait(SLICE_SECONDS):
                self._slices += 1

    def _deal(self) -> int:
        with self._lock:
            gates, oldest_first = list(self.gates), self._slices % OLDEST_EVERY == OLDEST_EVERY - 1
            deal(gates, self._backend.threads.count, time.monotonic(), oldest_first)
            self._any_closed = not all(gate.is_open for gate in gates)
            return len(gates)
