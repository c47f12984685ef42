"""Puts the server together, runs it, and drains it."""

import contextlib
import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from tensorwire.private_server import READY
from tensorwire.wire.chunks import MAX_CHUNK_BYTES
from tensorwire.wire.schema import COLLECTION_SERVICE, COMPUTE_SERVICE, STORE_SERVICE
from tensorwire_server.assembly import assemble_in_own_process
from tensorwire_server.engine import selection
from tensorwire_server.engine.engine import Engine
from tensorwire_server.rpc import security
from tensorwire_server.rpc.addresses import Address
from tensorwire_server.rpc.handlers import Handlers
from tensorwire_server.rpc.health import Health
from tensorwire_server.rpc.tokens import Tokens
from tensorwire_server.settings import Settings
from tensorwire_server.store.disk.folder import Folder
from tensorwire_server.store.disk.lock import LockLostError
from tensorwire_server.store.store import Follower

if TYPE_CHECKING:
    from tensorwire_server.rpc.metrics import Metrics

log = logging.getLogger(__name__)

_SERVICES = (COMPUTE_SERVICE, STORE_SERVICE, COLLECTION_SERVICE)
_PARENT_POLL_SECONDS = 0.25
_SIGNAL_POLL_SECONDS = 0.05
_FOLDER_POLL_SECONDS = 1.0
# For the last replies to leave, once their handlers have returned.
_FLUSH_SECONDS = 1.0
# Each call has a thread, made when it is needed. The spare ones turn calls away, and wait on
# downloads that have stalled.
_THREADS_PER_CALL, _SPARE_THREADS = 4, 64


def _options(settings: Settings) -> list[tuple[str, int]]:
    largest_message = max(settings.max_message_size, 2 * MAX_CHUNK_BYTES)
    return [
        ("grpc.max_receive_message_length", largest_message),
        # Otherwise a second server shares the port without a word.
        ("grpc.so_reuseport", 0),
        # A call that is refused or waiting may buffer one chunk, and no more.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", MAX_CHUNK_BYTES),
        ("grpc.http2.max_frame_size", MAX_CHUNK_BYTES),
        # Notice a client that vanishes, in a call or between calls, and let clients do the same.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ]


def serve(settings: Settings) -> int:
    """Serves until a signal, a broken device or a lost lock, and gives the exit status."""
    address = Address.parse("--listen", settings.listen)
    security.check_exposure(address, settings)
    credentials = security.credentials(settings)
    tokens = Tokens(settings.token, settings.tokens) if settings.token or settings.tokens else None
    stopped: queue.SimpleQueue[int] = queue.SimpleQueue()  # A signal handler may put in it.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopped.put(0))
    if tokens and settings.tokens:
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=tokens.reload).start())
    if settings.parent is not None:
        watched = settings.parent, address
        threading.Thread(target=_exit_with_parent, args=watched, daemon=True).start()

    engine = assemble_in_own_process(settings)
    backend, store = engine.backend, engine.store
    if store.has_folder:
        threading.Thread(target=_maintain, args=(store.folder, stopped), daemon=True).start()
    metrics = _metrics_port(settings, engine)
    handlers = Handlers(engine, settings, tokens, metrics, lambda: stopped.put(1))
    checks: list[grpc.ServerInterceptor] = [security.TokenCheck(tokens, metrics)] if tokens else []
    threads = ThreadPoolExecutor(_THREADS_PER_CALL * settings.max_calls + _SPARE_THREADS, "call")
    server = grpc.server(threads, [handlers], checks, _options(settings))
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(  # type: ignore[no-untyped-call]
        _Reflection(), server
    )
    address = address.bind(server, credentials)
    servers = [server, *_health_port(settings)]

    probe = Health(_SERVICES)
    for each in servers:
        probe.add_to(each)
        each.start()
    if settings.warm:
        selection.warm(backend, lambda: not stopped.empty())
    if stopped.empty():
        _set_serving(probe, store.follower)
        log.info("serving on %s with %s (%s)", address, backend.name, backend.device)
        if settings.parent is not None:
            print(READY, flush=True)

    status = _wait(stopped, lambda: _set_serving(probe, store.follower))
    log.info("stopping: calls in flight have %g seconds", settings.grace_period)
    _drain(servers, handlers, probe, settings.grace_period, healthy=status == 0)
    if store.has_folder:
        store.folder.sync_headers()
    threads.shutdown()  # Calls that were cut off remove their drafts.
    return status


def _set_serving(probe: Health, follower: Follower | None) -> None:
    probe.set(serving=True, is_stale=follower is not None and follower.is_stale)


def _wait(stopped: "queue.SimpleQueue[int]", meanwhile: Callable[[], None]) -> int:
    """A signal may go to any thread, and its handler runs only once the main one wakes."""
    while True:
        with contextlib.suppress(queue.Empty):
            return stopped.get(timeout=_SIGNAL_POLL_SECONDS)
        meanwhile()


def _maintain(folder: Folder, stopped: "queue.SimpleQueue[int]") -> None:
    """On a thread of its own, since NFS may keep it waiting."""
    try:
        while True:
            time.sleep(_FOLDER_POLL_SECONDS)
            folder.maintain()
    except LockLostError as error:
        log.error("%s", error)
        stopped.put(1)


def _drain(
    servers: list[grpc.Server], handlers: Handlers, probe: Health, seconds: float, healthy: bool
) -> None:
    """Finishes the calls in flight, then closes the port and finishes those that came meanwhile.

    The port stays open at first so that health can be read there, and so that a client which
    has yet to hear of it gets answers.
    """
    deadline, in_flight = time.monotonic() + seconds, handlers.open_calls()
    probe.shut_down()
    if healthy:
        handlers.wait_for(in_flight, deadline)
    # This alone would wait out the whole period for a client that watches health.
    servers[0].stop(seconds + _FLUSH_SECONDS)
    handlers.wait_for(handlers.open_calls(), deadline)
    for closed in [each.stop(_FLUSH_SECONDS) for each in servers]:
        closed.wait()


class _Reflection(reflection.ReflectionServicer):
    """On threads of its own, as a client may keep its stream open for as long as it likes."""

    def __init__(self) -> None:
        super().__init__((*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME))

    def ServerReflectionInfo(self, request_iterator: Any, context: Any) -> Any:  # noqa: N802
        return super().ServerReflectionInfo(request_iterator, context)

    ServerReflectionInfo.experimental_thread_pool = ThreadPoolExecutor(  # type: ignore[attr-defined]
        _SPARE_THREADS, "reflection"
    )


def _health_port(settings: Settings) -> list[grpc.Server]:
    if settings.health_listen is None:
        return []
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 4096)]
    server = grpc.server(ThreadPoolExecutor(1), options=options)
    log.info("health on %s", Address.parse("--health-listen", settings.health_listen).bind(server))
    return [server]


def _metrics_port(settings: Settings, engine: Engine) -> "Metrics | None":
    if settings.metrics_listen is None:
        return None
    from tensorwire_server.rpc.metrics import Metrics

    metrics = Metrics(engine)
    metrics.serve(Address.parse("--metrics-listen", settings.metrics_listen, allow_unix=False))
    return metrics


def _exit_with_parent(parent: int, address: Address) -> None:
    """Ends a private server with its parent, however that ends.

    A pipe would stay open in the parent's forks, and PR_SET_PDEATHSIG follows a thread.
    """
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    with contextlib.suppress(OSError):
        socket = Path(address.host)
        socket.unlink(missing_ok=True)
        socket.parent.rmdir()
    os._exit(0)
