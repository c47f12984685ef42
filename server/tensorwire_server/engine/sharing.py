"""Lets concurrent queries on one corpus share a pass over it.

There is no timer. A query that finds no pass running starts one at once, and those that arrive
during a pass go together in the next.
"""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tensorwire.errors import TensorwireError
from tensorwire_server.core.context import CallCancelledError, Context
from tensorwire_server.core.waiting import outlast
from tensorwire_server.engine.exchange import Output
from tensorwire_server.engine.workers import Job, Results, Workers
from tensorwire_server.ops.plan import Plan, Sharing

# By this many, the pass is bound by arithmetic and not by memory, and more would only add delay.
MAX_RIDERS = 64


@dataclass(eq=False)
class _Rider:
    job: Job
    plan: Plan
    sharing: Sharing[Any]
    # None sends the job to run by itself.
    outputs: "asyncio.Future[Results | None]" = field(default_factory=asyncio.Future)


class SharedPasses:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        # A key is here while a pass runs for it, with the riders of the next.
        self._waiting: dict[Hashable, list[_Rider]] = {}

    async def run(self, key: Hashable, job: Job, plan: Plan) -> Results:
        assert plan.sharing is not None
        key, rider = (key, plan.sharing.key), _Rider(job, plan, plan.sharing)
        if key in self._waiting:
            self._waiting[key].append(rider)
        else:
            self._waiting[key] = [rider]
            self._depart(key)

        def cancel() -> None:
            self._workers.stop(job)
            if rider in self._waiting.get(key, ()):
                self._waiting[key].remove(rider)
                rider.outputs.cancel()

        outputs = await outlast(rider.outputs, cancel)
        return await self._workers.run(job) if outputs is None else outputs

    def _depart(self, key: Hashable) -> None:
        waiting = self._waiting[key]
        if not waiting:
            del self._waiting[key]
            return
        riders, waiting[:MAX_RIDERS] = waiting[:MAX_RIDERS], []
        jobs = [rider.job for rider in riders]

        def run(ctx: Context) -> list[Results]:
            if len(jobs) == 1:
                return [jobs[0].run(ctx)]
            ctx.threads = min(rider.plan.threads_on(ctx.backend) for rider in riders)
            answers = riders[0].sharing.run(ctx, [rider.sharing.member for rider in riders])
            return [{Output(0, name): array for name, array in each.items()} for each in answers]

        def arrive(done: "asyncio.Future[list[Results]]") -> None:
            self._depart(key)
            error = CallCancelledError() if done.cancelled() else done.exception()
            for seat, rider in enumerate(riders):
                if error is None:
                    rider.outputs.set_result(done.result()[seat])
                elif isinstance(error, TensorwireError) and len(riders) > 1:
                    rider.outputs.set_result(None)  # One rider's refusal is not the others'.
                else:
                    rider.outputs.set_exception(error)

        ended = self._workers.start(jobs, run)
        if ended.done():
            arrive(ended)
        else:
            ended.add_done_callback(arrive)
