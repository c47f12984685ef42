"""Gets one answer from each worker that holds rows of a tensor, and starts over if one is lost."""

import asyncio
import logging
import threading
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import TypeVar

import dask
from distributed import Future, KilledWorker

from tensorwire.errors import TensorwireError, UnavailableError
from tensorwire_server.cluster.link import CONNECT_SECONDS, Link, Members
from tensorwire_server.cluster.placement import Placement
from tensorwire_server.cluster.worker import Shards, StartEngine, Task
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.core.spec import Spec
from tensorwire_server.ops.search.corpus import Admit
from tensorwire_server.ops.search.found import Found

log = logging.getLogger(__name__)

T = TypeVar("T")

# How often a waiting search looks whether it was cancelled, or a worker has gone.
CHECK_SECONDS = 0.05
# Past this many, it may be the search itself that ends the workers.
MAX_ATTEMPTS = 5


class _WorkerLostError(Exception):
    """A worker's tasks are pinned to it, so without it they would wait for ever."""


_LOSSES = (_WorkerLostError, KilledWorker, CancelledError, OSError)


@dataclass(frozen=True)
class Round:
    """The search of one tensor for one block of queries."""

    # The same through appends.
    tensor: str
    spec: Spec
    task: Callable[[list[range]], Task]
    # Raises if the call was cancelled.
    check: Callable[[], None]
    admit: Admit | None


@dataclass
class _Held:
    placement: Placement = field(default_factory=Placement)
    shards: dict[str, "Future[Shards]"] = field(default_factory=dict)


class Dispatcher:
    """Any thread may call it. Dask's client and all state live on an event loop of its own."""

    def __init__(self, address: str, start_engine: StartEngine) -> None:
        self._link = Link(address)
        self._start_engine = start_engine
        self._held: dict[str, _Held] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="tensorwire-dask", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Once no search is running. The workers free its shards when its client leaves."""
        asyncio.run_coroutine_threadsafe(self._leave(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run(self, round_: Round) -> list[Found]:
        """Between them the answers cover every row once."""
        return asyncio.run_coroutine_threadsafe(self._run(round_), self._loop).result()

    def count_workers(self, check: Callable[[], None]) -> int:
        members = asyncio.run_coroutine_threadsafe(self._members(check), self._loop).result()
        return len(members.workers)

    def forget(self, tensor: str) -> None:
        """Frees its shards on the workers."""
        self._loop.call_soon_threadsafe(self._held.pop, tensor, None)

    async def _leave(self) -> None:
        self._held.clear()
        await self._link.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=CONNECT_SECONDS)

    async def _run(self, round_: Round) -> list[Found]:
        for _ in range(MAX_ATTEMPTS):
            members = await self._members(round_.check)
            try:
                return await self._attempt(round_, members)
            except (TensorwireError, CallCancelledError):
                raise
            except Exception as error:
                # A client that has lost its scheduler fails in many ways.
                if members.client.status == "running" and not isinstance(error, _LOSSES):
                    raise
                log.warning("a search lost part of the cluster: %r", error)
            self._link.expire_members()
        raise UnavailableError(f"the cluster failed {MAX_ATTEMPTS} times during this search")

    async def _members(self, check: Callable[[], None]) -> Members:
        members = await _checking(self._link.members(), check)
        if not members.workers:
            raise UnavailableError(f"the Dask cluster at {self._link.address} has no workers")
        return members

    async def _attempt(self, round_: Round, members: Members) -> list[Found]:
        client = members.client
        tasks: dict[str, Future[list[Found] | None]] = {}

        async def watching(step: Awaitable[T]) -> T:
            # Never cancelled, as Dask shares a fetch among callers. Releasing the tasks ends it.
            waiting = asyncio.ensure_future(step)
            waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
            while not (await asyncio.wait([waiting], timeout=CHECK_SECONDS))[0]:
                round_.check()
                now = await self._members(round_.check)
                if now.client is not client or not now.workers >= tasks.keys():
                    raise _WorkerLostError(*tasks.keys() - now.workers)
            if waiting.cancelled():
                raise CancelledError
            return waiting.result()

        try:
            tasks = self._submit(round_, members)
            futures = list(tasks.values())
            if round_.admit is not None:
                await watching(asyncio.gather(*(future.exception() for future in futures)))
                sizes = await watching(client.nbytes([f.key for f in futures], summary=False))
                round_.admit(sum(sizes.values()))
            answers: list[list[Found] | None] = await watching(client.gather(futures))
        finally:
            for task in tasks.values():
                task.release()  # This also stops one that is running.
        if any(answer is None for answer in answers):
            raise CancelledError
        return [found for answer in answers for found in answer or ()]

    def _submit(self, round_: Round, members: Members) -> dict[str, "Future[list[Found] | None]"]:
        """A task on each worker that has rows of this version."""
        held = self._place(round_, members)
        shards = held.placement.shards()
        workers = [worker for worker in shards if shards[worker][0].start < round_.spec.shape[0]]
        pinned = {_key(): worker for worker in workers}
        # As one graph, which costs the scheduler far less than one for each worker.
        with dask.annotate(workers=pinned.get):
            futures = members.client.map(
                Shards.search,
                [held.shards[worker] for worker in workers],
                [round_.task(shards[worker]) for worker in workers],
                key=list(pinned),
            )
        return dict(zip(workers, futures, strict=True))

    def _place(self, round_: Round, members: Members) -> _Held:
        held = self._held.setdefault(round_.tensor, _Held())
        held.placement = held.placement.adapted(round_.spec, members.workers)
        shards = held.placement.shards()
        held.shards = {
            worker: future
            for worker, future in held.shards.items()
            if worker in shards
            and future.client is members.client
            and future.status not in ("cancelled", "error")
        }
        for worker in shards.keys() - held.shards.keys():
            held.shards[worker] = members.client.submit(
                Shards, self._start_engine, workers=worker, key=_key()
            )
        return held


def _key() -> tuple[str, str]:
    """The scheduler keeps a record of every group of tasks for ever, so all of ours are in one."""
    return "tensorwire", uuid.uuid4().hex


async def _checking(task: "asyncio.Task[T]", check: Callable[[], None]) -> T:
    while not task.done():
        check()
        await asyncio.wait([task], timeout=CHECK_SECONDS)
    return task.result()
