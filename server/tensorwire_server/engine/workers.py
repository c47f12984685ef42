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
from tensorwire_server.core.waiting import outlast
from tensorwire_server.engine.exchange import Output, Result, Timing
from tensorwire_server.ops import direct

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

Results: TypeAlias = dict[Output, Result]


@dataclass(eq=False)
class Job:
    """An admitted call whose operands have their values."""

    run: Callable[[Context], Results]
    claims: Sequence[Claim]
    work: int
    timing: Timing
    # Whether it mostly waits for a cluster.
    remote: bool
    cancelled: bool = False
    since: float = field(default_factory=time.perf_counter)

    @property
    def lane(self) -> int:
        return REMOTE_LANE if self.remote else bisect.bisect_left(LANE_LIMITS, self.work)


class Workers:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # At least two, so that one long call does not hold up every other.
        threads = max(backend.threads.count, 2)
        # The smallest calls mostly hold the GIL, so more threads would not help them.
        sizes = 2, threads, threads, REMOTE_THREADS
        self._lanes = [ThreadPoolExecutor(size, "tensorwire-call") for size in sizes]
        # The passes that the event loop has left to run. While there are any, it waits for none.
        self._background: set[Future[list[Results]]] = set()

    async def run(self, job: Job) -> Results:
        started = self.start([job], lambda ctx: [job.run(ctx)])
        if started.done():
            return started.result()[0]

        def cancel() -> None:
            job.cancelled = True
            started.cancel()

        return (await outlast(asyncio.wrap_future(started), cancel))[0]

    def start(
        self, jobs: Sequence[Job], run: Callable[[Context], list[Results]]
    ) -> Future[list[Results]]:
        """Submits one pass for ``jobs`` of one lane. It stops early only if all are cancelled.

        A brief pass is usually done when this returns.
        """
        ctx = Context(self._backend, 1, lambda: all(job.cancelled for job in jobs))
        ctx.claiming(jobs[0].claims)

        def work() -> list[Results]:
            start = time.perf_counter()
            try:
                with direct.running(ctx):
                    return run(ctx)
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
