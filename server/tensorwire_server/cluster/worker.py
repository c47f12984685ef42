"""What runs on a Dask worker: it loads its shards, keeps them, and runs the usual ops on them."""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from distributed import get_worker

from tensorwire.errors import TensorwireError, UnavailableError
from tensorwire_server.cluster.errand import Errand, Filter, Source
from tensorwire_server.cluster.merging import MERGE_FACTOR, Found, merged
from tensorwire_server.core.backend import Backend, BackendBrokenError
from tensorwire_server.core.budget import Budget, Claim
from tensorwire_server.core.context import CallCancelledError, Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.ops import direct, registry
from tensorwire_server.settings import StartupError
from tensorwire_server.store import files, npy
from tensorwire_server.store.attachments import Attachments

log = logging.getLogger(__name__)

# Starts a back end and its budgets, given the threads and perhaps a memory limit.
Equip: TypeAlias = Callable[[int, int | None], tuple[Backend, list[Budget]]]

# Past this share of a worker's --memory-limit Dask starts to spill, which would drop shards.
MEMORY_SHARE = 0.6
# A load can be cancelled after each step of this size, and keeps what it has read.
LOAD_STEP_BYTES = 32 << 20

_starting = threading.Lock()


@dataclass(frozen=True)
class _Equipment:
    backend: Backend
    # The host's and, with a GPU, the device's.
    budgets: list[Budget]


@functools.cache
def _equipment(equip: Equip) -> _Equipment:
    worker = get_worker()
    limit = worker.memory_manager.memory_limit
    try:
        return _Equipment(
            *equip(worker.state.nthreads, int(limit * MEMORY_SHARE) if limit else None)
        )
    except StartupError as error:
        raise UnavailableError(str(error)) from None


def _read(source: Source, out: Array, start: int) -> None:
    with files.reporting(source.path), files.opened(source.path) as fd:
        if files.modified_ns(fd) < source.modified_ns:
            raise UnavailableError(f"its {source.path.name} is older than the server's")
        npy.read_into(fd, source.layout, out, start)


class _Shard:
    """Rows of a file, which never change. Appended ones are read when a search first needs them."""

    def __init__(self, rows: range, spec: Spec, budgets: list[Budget]) -> None:
        self._start, self._loaded = rows.start, 0
        # Its pages take memory only once they are filled.
        self._buffer = np.empty((len(rows), spec.shape[1]), spec.dtype)
        self._claim, self._attachments = Claim(budgets[0]), Attachments(budgets[-1])
        self._loading = threading.Lock()
        weakref.finalize(self, self._free, self._claim, self._attachments)

    def operand(self, ctx: Context, source: Source) -> Operand:
        array = self._buffer[: source.rows - self._start]
        with self._loading:
            if self._loaded < len(array):
                self._load(ctx, source, array)
        operand = Operand.of(array, self._attachments)
        operand.stored = source.path.stem
        return operand

    def _load(self, ctx: Context, source: Source, array: Array) -> None:
        budget = self._claim.budget
        with budget.lock:
            growth = max(array.nbytes - self._claim.nbytes, 0)
            budget.check_possible(growth)
            self._claim.grow(growth)
            budget.stored += growth
        step = max(LOAD_STEP_BYTES // max(array[0].nbytes, 1), 1)
        while self._loaded < len(array):
            ctx.check()
            rows = array[self._loaded : self._loaded + step]
            _read(source, rows, self._start + self._loaded)
            self._loaded += len(rows)

    @staticmethod
    def _free(claim: Claim, attachments: Attachments) -> None:
        attachments.close()
        with claim.budget.lock:
            claim.budget.stored -= claim.nbytes
            claim.release()


class Holding:
    """A worker's shards of one tensor. It is a task's result, so it lives as long as its future."""

    def __init__(self, equip: Equip) -> None:
        self._equip = equip
        self._shards: dict[range, _Shard] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """If Dask moves or spills it, the rows stay behind: the file has them."""
        return Holding, (self._equip,)

    def search(self, errand: Errand) -> Found | None:
        """The task. It gives None if the server has lost interest."""
        worker = get_worker()
        task = worker.state.tasks[worker.get_current_task()]
        try:
            with _starting:
                equipment = _equipment(self._equip)
            shards = self._keep_only(errand.shards, errand.source, equipment)
            return _Search(equipment, errand, lambda: task.state == "cancelled").run(shards)
        except CallCancelledError:
            return None
        except BackendBrokenError:
            log.exception("the device has failed; leaving this worker's rows to the others")
            os._exit(1)
        except TensorwireError as error:
            refusal = type(error)(f"the worker {worker.address}: {error}", error.reason)
        raise refusal  # Outside the handler, since Dask keeps an error and all its frames.

    def _keep_only(
        self, wanted: Collection[range], source: Source, equipment: _Equipment
    ) -> dict[range, _Shard]:
        with self._lock:
            self._shards = {
                rows: self._shards.get(rows) or _Shard(rows, source.layout.spec, equipment.budgets)
                for rows in wanted
            }
            return self._shards


class _Search:
    """One errand, shard by shard."""

    def __init__(
        self, equipment: _Equipment, errand: Errand, cancelled: Callable[[], bool]
    ) -> None:
        self._backend, self._budgets = equipment.backend, equipment.budgets
        self._errand = errand
        self._cancelled = cancelled

    def run(self, shards: dict[range, _Shard]) -> Found:
        errand, source = self._errand, self._errand.source
        loading = Context(self._backend, 1, self._cancelled)
        queries = self._queries()
        parts: list[Found] = []
        with Claim(self._budgets[0]) as claim:
            for rows, shard in shards.items():
                if rows.start < source.rows:
                    found = self._ask(shard.operand(loading, source), queries, errand.shards[rows])
                    parts.append(found._replace(indices=found.indices + rows.start))
                    claim.resize(MERGE_FACTOR * sum(a.nbytes for part in parts for a in part))
                    if errand.k is not None:
                        parts = [merged(parts, errand.k)]
            return merged(parts, errand.k)

    def _queries(self) -> Array:
        queries, source = self._errand.queries, self._errand.source
        if not isinstance(queries, range):
            return queries
        rows = np.empty((len(queries), source.layout.shape[1]), source.layout.spec.dtype)
        _read(source, rows, queries.start)
        return rows

    def _ask(self, corpus: Operand, queries: Array, kept: Filter) -> Found:
        errand, backend = self._errand, self._backend
        fields = {"corpus": corpus, "queries": queries, "metric": errand.metric.name}
        if errand.metric.name == "minkowski":
            fields["p"] = errand.metric.p
        fields = direct.with_operands(fields | kept.fields(corpus.shape[0]))
        if errand.k is None:
            plan = registry.plan("radius_search", fields | {"radius": errand.radius})
        else:
            plan = registry.plan("knn", fields | {"k": errand.k})
        with Claim(self._budgets[-1]) as claim:
            claim.resize(queries.nbytes + plan.output_bytes + plan.scratch_on(backend))
            ctx = Context(backend, plan.threads_on(backend), self._cancelled, claim.grow)
            with direct.running(ctx):
                found = direct.to_host(backend, plan.run(ctx))
        distances, indices = found["distances"], found["indices"]
        if errand.k is None:
            return Found(distances, indices, np.diff(found["offsets"]))
        return Found(distances.ravel(), indices.ravel(), np.full(len(queries), indices.shape[1]))
