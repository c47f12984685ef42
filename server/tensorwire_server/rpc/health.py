"""The standard health service, on threads of its own, so that no call can starve it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

# A check holds a thread until its request has come, and needs no token. So the wait is short, and
# each port has many threads, which are made only when needed.
_REQUEST_SECONDS = 5.0
_THREADS = 1024
# The name that ignores a replica's lag, which a restart would only add to.
LIVENESS = "liveness"


class Health:
    def __init__(self, services: Sequence[str]) -> None:
        self._servicer, self._services = health.HealthServicer(), ("", *services)
        self._serving = dict[str, bool]()
        self.set(serving=False)

    def set(self, serving: bool, is_stale: bool = False) -> None:
        """Watchers hear only of changes."""
        statuses = health_pb2.HealthCheckResponse
        wanted = dict.fromkeys(self._services, serving and not is_stale) | {LIVENESS: serving}
        for service, is_up in wanted.items() - self._serving.items():
            self._servicer.set(service, statuses.SERVING if is_up else statuses.NOT_SERVING)
        self._serving = wanted

    def shut_down(self) -> None:
        """It is NOT_SERVING for good, and watchers are told."""
        self._servicer.enter_graceful_shutdown()

    def add_to(self, server: grpc.Server) -> None:
        threads = ThreadPoolExecutor(_THREADS, "health")
        check, watch = (_in_time(m, threads) for m in (self._servicer.Check, self._servicer.Watch))
        watch.experimental_non_blocking = True  # A watcher holds no thread between changes.
        codecs = health_pb2.HealthCheckRequest.FromString, _serialize
        handlers = {
            "Check": grpc.stream_unary_rpc_method_handler(check, *codecs),
            "Watch": grpc.stream_stream_rpc_method_handler(watch, *codecs),
        }
        service = grpc.method_handlers_generic_handler(health.SERVICE_NAME, handlers)
        server.add_generic_rpc_handlers([service])


def _serialize(response: Any) -> bytes:
    data: bytes = response.SerializeToString()
    return data


def _in_time(method: Callable[..., Any], threads: ThreadPoolExecutor) -> Any:
    """``method`` as a handler of a stream of requests, which can stop waiting for the first."""

    def handle(requests: Iterator[Any], context: Any, *send: Any) -> Any:
        timer = threading.Timer(_REQUEST_SECONDS, context.cancel)
        timer.start()
        try:
            request = next(requests, None)
        finally:
            timer.cancel()
        if request is None:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a health check must have a request")
        return method(request, context, *send)

    handle.experimental_thread_pool = threads  # type: ignore[attr-defined]
    return handle
