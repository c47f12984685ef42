"""Derives attachments in the background, so that no search waits for one."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorwire_server.backends.cpu import compiling
from tensorwire_server.collection.names import LOG, VECTORS, collections_in
from tensorwire_server.core.attachments import Attachments
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.core.context import Context
from tensorwire_server.core.gate import Gate
from tensorwire_server.core.parts import Part
from tensorwire_server.engine.scheduler import Scheduler
from tensorwire_server.ops.distance.metric import Metric
from tensorwire_server.ops.search.cpu.searches import prepare_later
from tensorwire_server.store.snapshot import Snapshot
from tensorwire_server.store.store import Store

log = logging.getLogger(__name__)

# Writes are followed this much later, so that a stream of small ones does not start a step each,
# and a program that closes at once loads no kernels.
WRITE_DELAY_SECONDS = 0.1

# Tells whether there is more to do.
Step: TypeAlias = Callable[[Context, Part], object]


class _Job(NamedTuple):
    attachments: Attachments
    step: Step
    # By `time.monotonic`.
    not_before: float
    # Of the tensor, once it has been looked up.
    name: str | None = None


class Builder:
    """One thread takes a step of each job in turn, and exists only while there are jobs.

    While calls fill the cores, it rests after each step for as long as that took. The system's
    priorities would not do: a thread that is starved there may hold the GIL, or a tensor.
    """

    def __init__(self, backend: Backend, store: Store, scheduler: Scheduler) -> None:
        self._backend, self._store, self._scheduler = backend, store, scheduler
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, _Job] = {}
        self._thread: threading.Thread | None = None
        self._working = False
        self._cancellation, self._closing = Cancellation(), threading.Event()

    def defer(self, attachments: Attachments, key: Hashable, step: Step, delay: float = 0) -> None:
        """See `core.context.Defer`. Only Numba's searches derive anything in the background."""
        if self._backend.name == "numba":
            self._add((id(attachments), key), _Job(attachments, step, time.monotonic() + delay))

    def consider(self, names: Iterable[str]) -> None:
        """After these tensors were written or loaded: prepares the searches of collections."""
        versions = self._store.versions
        for name in collections_in(names):
            vectors = versions.get(name + VECTORS)
            ledger: Any = getattr(versions.get(name + LOG), "index", None)
            if ledger is not None and vectors is not None:
                metric = Metric.parse(ledger.distance.metric, ledger.distance.p)
                prepare_later(partial(self.defer, delay=WRITE_DELAY_SECONDS), vectors.part, metric)

    def wait(self) -> None:
        """Until all that was asked for is derived."""
        while (thread := self._thread) is not None and thread.is_alive():
            thread.join()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        self._cancellation.cancel()
        self.wait()

    def _add(self, key: Hashable, job: _Job) -> None:
        with self._lock:
            self._jobs.setdefault(key, job)
            if not (self._working or self._closing.is_set()):
                thread = threading.Thread(target=self._work, name="tensorwire-builder", daemon=True)
                thread.start()
                self._thread, self._working = thread, True

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._closing.is_set() or not self._jobs:
                    self._jobs.clear()
                    self._working = False
                    return
                key, job = min(self._jobs.items(), key=lambda item: item[1].not_before)
            self._closing.wait(job.not_before - time.monotonic())
            with self._lock:  # From here on, a write asks for the job again.
                del self._jobs[key]
            start, job = time.monotonic(), job._replace(name=job.name or self._name_of(job))
            if self._step(job):
                self._add(key, job._replace(not_before=time.monotonic()))
            busy = sum(gate.cores for gate in list(self._scheduler.gates))
            if busy >= self._backend.threads.count:
                self._closing.wait(time.monotonic() - start)

    def _name_of(self, job: _Job) -> str | None:
        with self._store.lock:
            versions = list(self._store.versions.values())
        return next((v.name for v in versions if v.part.attachments is job.attachments), None)

    def _step(self, job: _Job) -> bool:
        """It reads the tensor as a call does. One that has been replaced needs nothing more."""
        if job.name is None or self._closing.is_set():
            return False
        snapshot, claim = Snapshot(self._store, refuses_stale=False), Claim(self._store.budgets[-1])
        ctx = Context(self._backend, 1, None, [claim], Gate(self._cancellation), self.defer)
        try:
            snapshot.find(job.name)
            snapshot.take(self._cancellation)
            version = snapshot.find(job.name)
            if version is None or version.part.attachments is not job.attachments:
                return False
            with self._backend.running(), compiling.giving_way(), np.errstate(all="ignore"):
                return bool(job.step(ctx, version.part))
        except CallCancelledError:
            return False
        except Exception as error:  # Searches go on without, and meet the fault if it is theirs.
            log.warning("cannot prepare searches of %r: %s", job.name, error)
            return False
        finally:
            ctx.release_attachments()
            claim.release()
            snapshot.release()
