"""Prometheus metrics. Labels come from the protos, never from a client's text.

Only a server with ``--metrics-listen`` imports this, and pays for counting.
"""

import functools
import logging
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tensorwire_server.core.backend import Backend
from tensorwire_server.engine.admission import Admission
from tensorwire_server.rpc.addresses import Address
from tensorwire_server.rpc.exchange import Exchange
from tensorwire_server.settings import StartupError

log = logging.getLogger(__name__)

_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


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
    def __init__(self, admission: Admission, backend: Backend) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = functools.partial(Counter, namespace="tensorwire", registry=registry)
        gauge = functools.partial(Gauge, namespace="tensorwire", registry=registry)
        seconds = functools.partial(
            Histogram, namespace="tensorwire", registry=registry, buckets=_SECONDS
        )
        self._calls = counter("calls", "Finished calls.", ["op", "status"])
        self._steps = counter("pipeline_steps", "Steps of finished pipelines.", ["op", "status"])
        self._received = counter("received_bytes", "Bytes of request messages.")
        self._sent = counter("sent_bytes", "Bytes of response messages.")
        self._queued = seconds("queue_seconds", "Waits for memory.", ["op"])
        self._computing = seconds("compute_seconds", "Time in kernels.", ["op"])
        self.open_calls = gauge("open_calls", "Calls in flight.")
        registry.register(_BackendInfo(backend))
        waiting = gauge("queued_calls", "Calls waiting for memory.")
        waiting.set_function(lambda: len(admission.queue))
        for figure, text in (
            ("limit", "The memory budget."),
            ("used", "The part of the budget in use."),
            ("stored", "The part of the budget that stored tensors take."),
        ):
            family = gauge(f"memory_{figure}_bytes", text, ["memory"])
            for memory, budget in zip(("host", "device"), admission.budgets, strict=False):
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

    def count(self, op: str, status: str) -> None:
        self._calls.labels(op, status).inc()
