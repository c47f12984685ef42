"""Prometheus metrics. Labels come from the protos, never from a client's text.

Only a server with ``--metrics-listen`` imports this, and pays for counting.
"""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorwire.errors import Reason
from tensorwire_server.collection.names import collections_in
from tensorwire_server.core.backend import Backend
from tensorwire_server.engine.engine import Engine
from tensorwire_server.rpc.addresses import Address
from tensorwire_server.rpc.exchange import Exchange
from tensorwire_server.settings import StartupError
from tensorwire_server.store.disk import system

log = logging.getLogger(__name__)

_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)

# A name, which ends in _total for a counter, its help, and what reads its number. That gives None
# where the figure does not apply, as a writer's do not on a replica.
_Figure: TypeAlias = tuple[str, str, Callable[[], Any]]


def _figures(engine: Engine) -> list[_Figure]:
    store = engine.store
    follower, folder = store.follower, store.folder if store.has_folder else None

    def set_aside(is_damaged: bool) -> int:
        errors = store.unusable.copy().values()
        return sum((error.reason == Reason.DAMAGED_FILE) == is_damaged for error in errors)

    return [
        ("queued_calls", "Calls waiting for memory.", lambda: len(engine.admission.queue)),
        ("damaged_names", "Names set aside for damage.", lambda: set_aside(True)),
        ("unloaded_names", "Names set aside for another cause.", lambda: set_aside(False)),
        ("replica_lag_seconds", "Since it was last current.", lambda: follower and follower.lag),
        ("replica_stale", "Whether it refuses reads.", lambda: follower and follower.is_stale),
        ("disk_free_bytes", "In the data folder.", lambda: folder and folder.reserve.free_bytes),
        (
            "disk_reserve_missing_bytes",
            "What the reserve has given up.",
            lambda: folder and folder.reserve.missing_bytes,
        ),
        ("lock_lost", "Whether another writer took over.", lambda: folder and folder.lock.is_lost),
        ("commits_total", "Commits to the data folder.", lambda: folder and folder.commits),
        ("syncs_total", "Syncs of files and folders.", lambda: folder and system.syncs),
    ]


def _collection_figures(engine: Engine) -> list[_Figure]:
    store, compactor = engine.store, engine.compactor

    def stale_bytes() -> int:
        if not (states := compactor.states()):
            return 0
        from tensorwire_server.collection import compaction  # Arrow is slow to import.

        return sum(map(compaction.stale_bytes, states))

    def oldest_deleted() -> float:
        now, since = time.time(), [s.stale_since for s in compactor.states()]
        return now - min([now, *(each for each in since if each is not None)])

    def names() -> set[str]:
        with store.lock:
            files = [*store.versions, *store.unusable]
        return collections_in(files)

    def unusable() -> int:
        # Names are listed before and after, as a collection may come or go meanwhile.
        return len((names() - {state.name for state in compactor.states()}) & names())

    def kept_disk() -> int | None:
        with store.lock:
            return store.room.disk() if store.has_folder else None

    return [
        ("unusable_collections", "Collections that are damaged or not loaded.", unusable),
        ("stale_bytes", "What compacting every collection would free.", stale_bytes),
        ("oldest_deleted_seconds", "The age of the oldest deleted value on disk.", oldest_deleted),
        ("compactions_total", "Finished compactions.", lambda: compactor.compactions["finished"]),
        (
            "compaction_failures_total",
            "Failed compactions.",
            lambda: compactor.compactions["failed"],
        ),
        ("memory_spare_bytes", "What can still be stored in memory.", lambda: store.spare_bytes),
        ("disk_kept_bytes", "What writes leave free for a compaction.", kept_disk),
    ]


class _Figures(Collector):
    """Read at each scrape, so the engine counts nothing for them."""

    def __init__(self, figures: list[_Figure]) -> None:
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        for name, text, read in self._figures:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"tensorwire_{name}", text, labels=[])
            with suppress(OSError):  # The others matter most when the disk has failed.
                if (value := read()) is not None:
                    family.add_metric([], float(value))
            yield family


class _BackendInfo(Collector):
    """Read at each scrape, since a back end that is checked late may change."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels, on = ["backend", "device", "gpu_failure"], self._backend
        info = GaugeMetricFamily("tensorwire_backend_info", "What kernels run on.", labels=labels)
        info.add_metric([on.name, on.device, on.gpu_failure], 1)
        yield info


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = functools.partial(Counter, namespace="tensorwire", registry=registry)
        gauge = functools.partial(Gauge, namespace="tensorwire", registry=registry)
        seconds = functools.partial(
            Histogram, namespace="tensorwire", registry=registry, buckets=_SECONDS
        )
        self._calls = counter("calls", "Finished calls.", ["op", "status"])
        self._refusals = counter("refusals", "Failed calls, by their errors' reason.", ["reason"])
        for reason in Reason:  # A series that starts at 1 would show no increase.
            self._refusals.labels(reason)
        self._steps = counter("pipeline_steps", "Steps of finished pipelines.", ["op", "status"])
        self._received = counter("received_bytes", "Bytes of request messages.")
        self._sent = counter("sent_bytes", "Bytes of response messages.")
        self._queued = seconds("queue_seconds", "Waits for memory.", ["op"])
        self._computing = seconds("compute_seconds", "Time in kernels.", ["op"])
        self.open_calls = gauge("open_calls", "Calls in flight.")
        registry.register(_BackendInfo(engine.backend))
        registry.register(_Figures(_figures(engine) + _collection_figures(engine)))
        for figure, text in (
            ("limit", "The memory budget."),
            ("used", "The part of the budget in use."),
            ("stored", "The part of the budget that stored tensors take."),
        ):
            family = gauge(f"memory_{figure}_bytes", text, ["memory"])
            for memory, budget in zip(("host", "device"), engine.store.budgets, strict=False):
                family.labels(memory).set_function(functools.partial(getattr, budget, figure))

    def serve(self, address: Address) -> None:
        try:
            http, _ = start_http_server(address.port or 0, address.host, self._registry)
        except OSError as error:
            raise StartupError(f"cannot listen on {address}: {error.strerror}") from None
        log.info("metrics on %s", Address(address.host, http.server_port))

    def record(self, call: Exchange, status: str) -> None:
        self.count(call.name, status)
        for op in call.ops:
            self._steps.labels(op, status).inc()
        self._received.inc(call.bytes_in)
        self._sent.inc(call.bytes_out)
        execution = call.execution
        self._queued.labels(call.name).observe(execution.queued if execution else 0)
        if execution and execution.computing:
            self._computing.labels(call.name).observe(execution.computing)

    def count_refusal(self, reason: str) -> None:
        self._refusals.labels(reason).inc()

    def count(self, op: str, status: str) -> None:
        self._calls.labels(op, status).inc()
