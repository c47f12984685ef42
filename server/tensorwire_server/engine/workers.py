"""Runs admitted calls off the event loop, and stops them when nobody is waiting."""

import asyncio
import bisect
import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.spec import Array
from tensorwire_server.core.waiting import outlast
from tensorwire_server.engine.exchange import Timing
from tensorwire_server.ops import direct
from tensorwire_server.ops.plan import Outputs, Plan

# Calls wait only behind others of their kind: up to a millisecond or so of steps, up to a
# fraction of a second (one search of a large corpus), and the rest.
LANE_LIMITS = (1 << 21, 1 << 29)
# Searches on a cluster wait for other machines, perhaps for minutes, so they have a last lane.
REMOTE_LANE, REMOTE_THREADS = -1, 16
# A pass of so few steps is nearly all Python, so the event loop could not run beside it anyway.
# Waiting for it in place is quicker than being called back. The wait is bounded, since any call
# may turn out to compile a kernel.
BRIEF_WORK = 1 << 18
BRIEF_SECONDS = 0.001

HostOutputs: TypeAlias = dict[str, Array]


@dataclass(eq=False)
class Job:
    """An admitted call whose operands have their values."""

    plan: Plan
    claims: Sequence[Claim]
    work: int
    timing: Timing
    cancelled: bool = False
    since: float = field(default_factory=time.perf_counter)

    @property
    def lane(self) -> int:
        return REMOTE_LANE if self.plan.remote else bisect.bisect_left(LANE_LIMITS, self.work)

    def reserve(self, nbytes: int) -> None:
        """For a result, which is on the device and then on the host."""
        for claim in self.claims:
            claim.grow(nbytes)


class Workers:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # At least two, so that one long call does not hold up every other.
        threads = max(backend.threads.count, 2)
        # The smallest calls mostly hold the GIL, so more threads would not help them.
        sizes = 2, threads, threads, REMOTE_THREADS
        self._lanes = [ThreadPoolExecutor(size, "tensorwire-call") for size in sizes]
        # The passes that the event loop has left to run. While there are any, it waits for none.
        self._background: set[Future[list[HostOutputs]]] = set()

    async def run(self, job: Job) -> HostOutputs:
        started = self.start([job], lambda ctx: [job.plan.run(ctx)])
        if started.done():
            return started.result()[0]

        def cancel() -> None:
            job.cancelled = True
            started.cancel()

        return (await outlast(asyncio.wrap_future(started), cancel))[0]

    def start(
        self, jobs: Sequence[Job], run: Callable[[Context], Sequence[Outputs]]
    ) -> Future[list[HostOutputs]]:
        """Submits one pass for ``jobs`` of one lane. It stops early only if all are cancelled.

        A brief pass is usually done when this returns.
        """
        backend = self._backend
        threads = min(job.plan.threads_on(backend) for job in jobs)
        ctx = Context(backend, threads, lambda: all(job.cancelled for job in jobs), jobs[0].reserve)
        ctx.reserve_scratch = jobs[0].claims[-1].grow

        def work() -> list[HostOutputs]:
            start = time.perf_counter()
            try:
                with direct.running(ctx):
                    return [direct.to_host(backend, outputs) for outputs in run(ctx)]
            finally:
                for job in jobs:
                    job.timing.queued += start - job.since
                    job.timing.computing += time.perf_counter() - start

        brief = not self._background and sum(job.work for job in jobs) <= BRIEF_WORK
        started = self._lanes[jobs[0].lane].submit(work)
        if brief:
            with contextlib.suppress(TimeoutError):
                started.exception(BRIEF_SECONDS)
                return started
        self._background.add(started)
        started.add_done_callback(self._background.discard)
        return started
