"""The standard health service, on threads of its own, so that no call can starve it.

gRPC's own servicer deadlocks a threaded server. It holds a lock while a message leaves, which
needs the server's one event thread, and that thread takes the lock when any watcher goes away.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from grpc_health.v1.health import SERVICE_NAME
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

# Waiting for a client's request, or for it to take a message, holds a thread and needs no token.
# So the wait is short, and each port has many threads, which are made only when needed.
_CLIENT_SECONDS = 5.0
_THREADS = 1024
# How long a server that stops waits for its watchers to hear of it.
_FAREWELL_SECONDS = 1.0
# The name that ignores a replica's lag, which a restart would only add to.
LIVENESS = "liveness"


class Health:
    """One thread sets it, and any may ask."""

    def __init__(self, services: Sequence[str]) -> None:
        self._services, self._serving = ("", *services), dict[str, bool]()
        # Each with its port's threads.
        self._watchers: dict[_Watcher, ThreadPoolExecutor] = {}
        self.set(serving=False)

    def set(self, serving: bool, is_stale: bool = False) -> list[Future[None]]:
        """Watchers hear only of changes. It does not wait for them, and gives the means to."""
        wanted = dict.fromkeys(self._services, serving and not is_stale) | {LIVENESS: serving}
        if wanted == self._serving:
            return []
        self._serving = wanted
        return [threads.submit(each.tell) for each, threads in self._watchers.copy().items()]

    def shut_down(self) -> None:
        wait(self.set(serving=False), _FAREWELL_SECONDS)

    def add_to(self, server: grpc.Server) -> None:
        threads = ThreadPoolExecutor(_THREADS, "health")
        check: Any = partial(self._check)  # Unlike a method, it can take attributes.
        watch: Any = partial(self._watch, threads)
        check.experimental_thread_pool = watch.experimental_thread_pool = threads
        watch.experimental_non_blocking = True  # A watcher holds no thread between changes.
        # As streams of requests, so that they can stop waiting for the first.
        codecs = HealthCheckRequest.FromString, _serialize
        handlers = {
            "Check": grpc.stream_unary_rpc_method_handler(check, *codecs),
            "Watch": grpc.stream_stream_rpc_method_handler(watch, *codecs),
        }
        service = grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
        server.add_generic_rpc_handlers([service])

    def _status(self, service: str) -> Any:
        if (is_up := self._serving.get(service)) is None:
            return HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse.SERVING if is_up else HealthCheckResponse.NOT_SERVING

    def _check(self, requests: Iterator[Any], context: Any) -> HealthCheckResponse:
        status = self._status(_service(requests, context))
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            context.abort(grpc.StatusCode.NOT_FOUND, "no service has that name")
        return HealthCheckResponse(status=status)

    def _watch(
        self, threads: ThreadPoolExecutor, requests: Iterator[Any], context: Any, send: Any
    ) -> None:
        watcher = _Watcher(partial(self._status, _service(requests, context)), context, send)
        self._watchers[watcher] = threads
        if context.add_callback(partial(self._watchers.pop, watcher)):
            watcher.tell()
        else:  # It has gone already.
            del self._watchers[watcher]


class _Watcher:
    def __init__(self, status: Callable[[], Any], context: Any, send: Any) -> None:
        self._status, self._context, self._send = status, context, send
        self._told = None
        self._sending = threading.Lock()

    def tell(self) -> None:
        with self._sending:
            if (status := self._status()) != self._told:
                self._told = status
                with _in_time(self._context):
                    self._send(HealthCheckResponse(status=status))


def _serialize(response: Any) -> bytes:
    data: bytes = response.SerializeToString()
    return data


def _service(requests: Iterator[Any], context: Any) -> str:
    with _in_time(context):
        request: Any = next(requests, None)
    if request is None:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a health check must have a request")
    return str(request.service)


@contextmanager
def _in_time(context: Any) -> Iterator[None]:
    """Cancels the call if its client keeps it waiting inside."""
    timer = threading.Timer(_CLIENT_SECONDS, context.cancel)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
