"""What runs on a Dask worker: it keeps its shards in memory, and searches them as parts."""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

from distributed import get_worker

from tensorwire.errors import TensorwireError, UnavailableError
from tensorwire_server.core.backend import Backend, BackendBrokenError
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.context import CallCancelledError, Context
from tensorwire_server.core.parts import HostPart, KeepRows, Part
from tensorwire_server.ops import direct
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.plans import plan_in_turn
from tensorwire_server.ops.search.request import Search
from tensorwire_server.settings import StartupError
from tensorwire_server.store.attachments import Attachments

log = logging.getLogger(__name__)

# Starts a back end and its budgets, given the threads and perhaps a memory limit.
Equip: TypeAlias = Callable[[int, int | None], tuple[Backend, list[Budget]]]

# Past this share of a worker's --memory-limit Dask starts to spill, which would drop shards.
MEMORY_SHARE = 0.6

_lock = threading.Lock()


class Task(NamedTuple):
    """One worker's share of a search."""

    # All that it is to hold, even those that this version of the tensor does not reach.
    shards: list[range]
    # One for each that it does reach, whose corpus is those rows of the file.
    searches: list[Search]


class _Kept:
    """What a worker keeps of a shard: its rows in host memory, and what searches derive from them.

    Both are attachments, so they are counted, follow appends, and give way when memory is short.
    """

    def __init__(self, budgets: list[Budget]) -> None:
        self._rows, self._derived = Attachments(budgets[0]), Attachments(budgets[-1])
        for attachments in (self._rows, self._derived):
            weakref.finalize(self, attachments.close)

    def part(self, ctx: Context, shard: Part) -> Part:
        """The shard in memory if it fits, and otherwise in its file."""
        shard.attachments = self._derived
        if (copy := self._rows.get(ctx, KeepRows(on_device=False), shard)) is None:
            return shard
        return HostPart(copy.array[: shard.shape[0]], shard.start, self._derived)


class Shards:
    """A worker's shards of one tensor. It is a task's result, so it lives as long as its future."""

    def __init__(self, equip: Equip) -> None:
        self._equip = equip
        self._kept: dict[range, _Kept] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """If Dask moves or spills it, the rows stay behind: the file has them."""
        return Shards, (self._equip,)

    def search(self, task: Task) -> list[Found] | None:
        """What Dask runs. It gives None if the server has lost interest."""
        worker = get_worker()
        state = worker.state.tasks[worker.get_current_task()]
        try:
            return self._search(task, lambda: state.state == "cancelled")
        except CallCancelledError:
            return None
        except BackendBrokenError:
            log.exception("the device has failed; leaving this worker's rows to the others")
            os._exit(1)
        except TensorwireError as error:
            refusal = type(error)(f"the worker {worker.address}: {error}", error.reason)
        raise refusal  # Outside the handler, since Dask keeps an error and all its frames.

    def _search(self, task: Task, cancelled: Callable[[], bool]) -> list[Found]:
        with _lock:
            backend, budgets = _equipment(self._equip)
            self._kept = {rows: self._kept.get(rows) or _Kept(budgets) for rows in task.shards}
            kept = {rows.start: each for rows, each in self._kept.items()}
        plan = plan_in_turn(task.searches, lambda ctx, shard: kept[shard.start].part(ctx, shard))
        plan = plan.fitted(backend, budgets[-1].limit)
        with ExitStack() as stack:
            claims = [stack.enter_context(Claim(budget)) for budget in budgets]
            claims[-1].resize(plan.scratch_on(backend))
            outputs = direct.run(plan, backend, claims, cancelled)
        return [Found(**outputs)] if outputs else []


@functools.cache
def _equipment(equip: Equip) -> tuple[Backend, list[Budget]]:
    worker = get_worker()
    limit = worker.memory_manager.memory_limit
    try:
        return equip(worker.state.nthreads, int(limit * MEMORY_SHARE) if limit else None)
    except StartupError as error:
        raise UnavailableError(str(error)) from None
