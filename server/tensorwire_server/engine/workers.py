"""Runs admitted calls off the event loop, shares the cores among them, and stops them.

Nothing is known of how long a call will take. Each starts at once on a thread of its own, and
those that have run the least get the cores. The others pause at their next `Context.check`.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorwire_server.core.backend import Backend
from tensorwire_server.core.budget import Claim
from tensorwire_server.core.context import Context
from tensorwire_server.core.gate import Gate
from tensorwire_server.core.waiting import must_not_wait, outlast
from tensorwire_server.engine.exchange import Output, Result, Timing
from tensorwire_server.ops import direct

# Threads are made as needed, and by default every open call can have one. On a GPU each also holds
# two streams and 16 MiB of pinned memory.
MAX_WORKERS, MAX_GPU_WORKERS = 256, 32
# The cores are dealt out anew this often. A pass never pauses before it has run this long.
SLICE_SECONDS = 0.01
# One slice in this many goes to the oldest passes, so that they end however many others come.
OLDEST_EVERY = 5
# A pass that has not come to its gate for this long compiles, waits or is in one long call. It
# could not hand a core back, so none is kept for it.
ABSENT_SECONDS = 0.05
# A pass this brief is nearly all Python, so the event loop could not run beside it anyway, and runs
# it itself: waking a thread would take longer. An op's last pass tells what to expect.
BRIEF_SECONDS = 0.0005

Results: TypeAlias = dict[Output, Result]


@dataclass(eq=False)
class Job:
    """An admitted call whose operands have their values."""

    op: str
    run: Callable[[Context], Results]
    claims: Sequence[Claim]
    timing: Timing
    # Whether it has few elements, so that no tile is long, and may be begun twice.
    small: bool = False
    cancelled: bool = False
    since: float = field(default_factory=time.perf_counter)


@dataclass(eq=False)
class Pass:
    """One run on a worker, for one job or for several that share it."""

    jobs: Sequence[Job]
    gate: Gate = field(default_factory=Gate)
    # The seconds for which its gate was open, up to the time `counted`.
    ran: float = 0.0
    counted: float = field(default_factory=time.monotonic)

    def is_cancelled(self) -> bool:
        return all(job.cancelled for job in self.jobs)

    def level(self) -> int:
        """Rises each time that `ran` doubles, so that equal passes do not swap at every slice.

        Jobs that share a pass share its time too, as each of them is a short call.
        """
        return int(self.ran / SLICE_SECONDS / len(self.jobs)).bit_length()


def deal(passes: Sequence[Pass], cores: int, now: float, oldest_first: bool) -> None:
    """Opens the gates of as many ``passes`` as fill ``cores``. They come in order of arrival."""
    for each in passes:
        each.ran += (now - each.counted) * each.gate.open.is_set()
        each.counted = now
    for each in passes if oldest_first else sorted(passes, key=Pass.level):
        if cores > 0 or each.ran < SLICE_SECONDS or each.is_cancelled():
            each.gate.open.set()
            cores -= each.gate.cores * (now - each.gate.passed < ABSENT_SECONDS)
        else:
            each.gate.open.clear()


class Workers:
    """Its methods are for the event loop, which is also the scheduler."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        size = MAX_WORKERS if backend.device_memory is None else MAX_GPU_WORKERS
        self._threads = ThreadPoolExecutor(size, "tensorwire-call")
        # The passes on workers. While there are any, it runs none itself.
        self._passes: dict[Pass, Future[list[Results]]] = {}
        self._was_brief: dict[str, bool] = {}
        self._slices = 0
        self._ticking = False

    async def run(self, job: Job) -> Results:
        ended = self.start([job], lambda ctx: [job.run(ctx)])
        return (ended.result() if ended.done() else await outlast(ended, lambda: self.stop(job)))[0]

    def start(
        self, jobs: Sequence[Job], run: Callable[[Context], list[Results]]
    ) -> "asyncio.Future[list[Results]]":
        """Starts one pass for ``jobs``. A brief one is done when this returns."""
        if len(jobs) == 1 and (results := self._on_the_loop(jobs[0], run)) is not None:
            ended = asyncio.get_running_loop().create_future()
            ended.set_result(results)
            return ended
        pass_ = Pass(jobs)
        ctx = Context(self._backend, 1, pass_.is_cancelled, gate=pass_.gate)
        started = self._threads.submit(self._work, ctx, jobs, run)
        self._passes[pass_] = started
        ended = asyncio.wrap_future(started)
        ended.add_done_callback(lambda _: self._end(pass_))
        if not self._ticking:
            self._tick()
        return ended

    def stop(self, job: Job) -> None:
        """Ends the job's pass at its next check, unless another job still wants it."""
        job.cancelled = True
        for pass_, started in self._passes.items():
            if job in pass_.jobs and pass_.is_cancelled():
                started.cancel()
                pass_.gate.open.set()

    def _on_the_loop(
        self, job: Job, run: Callable[[Context], list[Results]]
    ) -> list[Results] | None:
        """Gives up, for a worker to start over, if the job runs long or would compile a kernel."""
        brief = job.small and self._was_brief.get(job.op) and not self._passes
        if not (brief and self._backend.runs_on_the_loop):
            return None
        limit = time.perf_counter() + 2 * BRIEF_SECONDS
        ctx = Context(self._backend, 1, lambda: time.perf_counter() > limit)
        token = must_not_wait.set(True)
        try:
            return self._work(ctx, [job], run)
        except Exception:
            return None  # If the fault is the job's own, the worker will meet it again.
        finally:
            must_not_wait.reset(token)

    def _work(
        self, ctx: Context, jobs: Sequence[Job], run: Callable[[Context], list[Results]]
    ) -> list[Results]:
        start = time.perf_counter()
        try:
            with direct.running(ctx.claiming(jobs[0].claims)):
                return run(ctx)
        finally:
            end = time.perf_counter()
            self._was_brief[jobs[0].op] = end - start < BRIEF_SECONDS
            for job in jobs:
                job.timing.queued += start - job.since
                job.timing.computing += end - start
                job.since = end

    def _end(self, pass_: Pass) -> None:
        del self._passes[pass_]
        self._deal()

    def _tick(self) -> None:
        """A lone pass has nobody to give way to, and runs with no timer."""
        self._ticking = len(self._passes) > 1
        if self._ticking:
            self._slices += 1
            self._deal()
            asyncio.get_running_loop().call_later(SLICE_SECONDS, self._tick)

    def _deal(self) -> None:
        oldest_first = self._slices % OLDEST_EVERY == 0
        deal(list(self._passes), self._backend.threads.count, time.monotonic(), oldest_first)
