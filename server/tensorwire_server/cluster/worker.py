"""What runs on a Dask worker: it keeps its shards in memory, and searches them as parts."""

import functools
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from distributed import get_worker

from tensorwire.call import Call
from tensorwire.errors import TensorwireError, UnavailableError
from tensorwire_server.core.backend import BackendBrokenError
from tensorwire_server.core.budget import Budget
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.parts import HostPart, KeepRows, Part
from tensorwire_server.core.spec import Shape
from tensorwire_server.engine.engine import Engine
from tensorwire_server.ops.plan import Outputs, Plan, Scratch
from tensorwire_server.ops.registry import internal
from tensorwire_server.ops.search.corpus import in_turn
from tensorwire_server.ops.search.found import Found
from tensorwire_server.ops.search.plans import part_scratch
from tensorwire_server.ops.search.request import Search
from tensorwire_server.ops.search.sizes import DEFAULT_SIZES, MERGING_BYTES
from tensorwire_server.settings import StartupError
from tensorwire_server.store.attachments import Attachments

log = logging.getLogger(__name__)

# Starts an engine, given the threads and perhaps a memory limit.
StartEngine: TypeAlias = Callable[[int, int | None], Engine]

# Past this share of a worker's --memory-limit Dask starts to spill, which would drop shards.
MEMORY_SHARE = 0.6
_LOOK_SECONDS = 0.05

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

    def __init__(self, budgets: Sequence[Budget]) -> None:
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

    def __init__(self, start_engine: StartEngine) -> None:
        self._start_engine = start_engine
        self._kept: dict[range, _Kept] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """If Dask moves or spills it, the rows stay behind: the file has them."""
        return Shards, (self._start_engine,)

    def search(self, task: Task) -> list[Found] | None:
        """What Dask runs. It gives None if the server has lost interest."""
        worker = get_worker()
        state = worker.state.tasks[worker.get_current_task()]
        try:
            return self._search(task, _TaskCancellation(state))
        except CallCancelledError:
            return None
        except BackendBrokenError:
            log.exception("the device has failed; leaving this worker's rows to the others")
            os._exit(1)
        except TensorwireError as error:
            refusal = type(error)(f"the worker {worker.address}: {error}", error.reason)
        raise refusal  # Outside the handler, since Dask keeps an error and all its frames.

    def _search(self, task: Task, cancellation: Cancellation) -> list[Found]:
        with _lock:
            engine = _engine(self._start_engine)
            budgets = engine.store.budgets
            self._kept = {rows: self._kept.get(rows) or _Kept(budgets) for rows in task.shards}
            kept = {rows.start: each for rows, each in self._kept.items()}
        largest = max(task.searches, key=lambda search: search.rows)
        fields = {
            "shards": [(search, kept[search.corpus.start]) for search in task.searches],
            "shape": largest.corpus.shape,
            "file_bytes": largest.corpus.nbytes,
            "queries": largest.count,
            "k": largest.k or 1,
            "candidates": largest.candidate_count,
        }
        (outputs,) = engine.run(Call.of(search_shards.__name__, fields), cancellation)
        return [Found(**outputs)] if outputs else []


@internal
def search_shards(
    shards: Operand, shape: Shape, file_bytes: int, queries: int, k: int, candidates: int
) -> Plan:
    """One search in several shards, the largest of which has ``shape``.

    The outputs are the fields of the answer, or none if no row is eligible.
    """

    def run(ctx: Context) -> Outputs:
        ctx.defer = None  # The builder reads only the store, and shards are not in it.
        sizes = DEFAULT_SIZES.divided(ctx.tile_divisor)
        loaded = (
            replace(search, corpus=kept.part(ctx, search.corpus), sizes=sizes)
            for search, kept in shards.value(ctx)
        )
        answers = [found.to_device(ctx)._asdict() for found in in_turn(ctx, loaded)]
        return {name: each for found in answers for name, each in found.items() if each is not None}

    def tiles(divisor: int) -> Scratch:
        sizes = DEFAULT_SIZES.divided(divisor)
        return part_scratch(shape, file_bytes, queries, k, candidates, sizes, merges=False)

    return Plan({}, run, queries * k * MERGING_BYTES, tile_scratch=tiles)


class _TaskCancellation(Cancellation):
    """Dask tells a running task nothing, so its state is looked at instead."""

    def __init__(self, state: Any) -> None:
        self._state = state
        super().__init__()

    @property
    def deadline(self) -> float:
        """Always a little ahead until then, so that a wait ends and looks again."""
        return -math.inf if self._state.state == "cancelled" else time.monotonic() + _LOOK_SECONDS

    @deadline.setter
    def deadline(self, value: float) -> None:
        """Only Dask cancels it."""


@functools.cache
def _engine(start_engine: StartEngine) -> Engine:
    worker = get_worker()
    limit = worker.memory_manager.memory_limit
    try:
        return start_engine(worker.state.nthreads, int(limit * MEMORY_SHARE) if limit else None)
    except StartupError as error:
        raise UnavailableError(str(error)) from None
