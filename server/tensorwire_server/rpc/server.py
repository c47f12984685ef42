"""Puts the server together, runs it, and drains it."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tensorwire.private_server import READY
from tensorwire.wire.chunks import MAX_CHUNK_BYTES
from tensorwire.wire.schema import COLLECTION_SERVICE, COMPUTE_SERVICE, STORE_SERVICE
from tensorwire_server.core.backend import Backend
from tensorwire_server.engine import selection
from tensorwire_server.engine.admission import Admission
from tensorwire_server.engine.assembly import assemble
from tensorwire_server.rpc import security
from tensorwire_server.rpc.addresses import Address
from tensorwire_server.rpc.handlers import Handlers
from tensorwire_server.rpc.services import routes
from tensorwire_server.rpc.tokens import Tokens
from tensorwire_server.settings import Settings

if TYPE_CHECKING:
    from tensorwire_server.rpc.metrics import Metrics

log = logging.getLogger(__name__)

_SERVICES = (COMPUTE_SERVICE, STORE_SERVICE, COLLECTION_SERVICE)
_PARENT_POLL_SECONDS = 0.25
# For the last replies to leave, once their handlers have returned.
_FLUSH_SECONDS = 1.0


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


async def serve(settings: Settings) -> int:
    """Serves until a signal or a broken device, and gives the exit status."""
    address = Address.parse("--listen", settings.listen)
    security.check_exposure(address, settings)
    credentials = security.credentials(settings)
    tokens = Tokens(settings.token, settings.tokens) if settings.token or settings.tokens else None
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[int] = loop.create_future()

    def stop(status: int) -> None:
        if not stopped.done():
            stopped.set_result(status)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop, 0)
    if tokens and settings.tokens:
        loop.add_signal_handler(signal.SIGHUP, tokens.reload)
    if settings.parent is not None:
        threading.Thread(target=_follow, args=(settings.parent, address), daemon=True).start()

    built = assemble(settings)
    metrics = _metrics_port(settings, built.admission, built.backend)
    handlers = Handlers(routes(built.engine), settings, tokens, metrics, lambda: stop(1))
    checks = [security.TokenCheck(tokens, metrics)] if tokens else []
    server = grpc.aio.server(handlers=[handlers], interceptors=checks, options=_options(settings))
    reflection.enable_server_reflection(
        (*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )
    address = address.bind(server, credentials)
    servers = [server, *_health_port(settings)]

    probe = health.aio.HealthServicer()
    await _set_health(probe, health_pb2.HealthCheckResponse.NOT_SERVING)
    for each in servers:
        health_pb2_grpc.add_HealthServicer_to_server(probe, each)
        await each.start()
    if settings.warm:
        await asyncio.to_thread(selection.warm, built.backend, stopped.done)
    if not stopped.done():
        await _set_health(probe, health_pb2.HealthCheckResponse.SERVING)
        log.info("serving on %s with %s (%s)", address, built.backend.name, built.backend.device)
        if settings.parent is not None:
            print(READY, flush=True)

    status = await stopped
    log.info("stopping: calls in flight have %g seconds", settings.grace_period)
    await probe.enter_graceful_shutdown()
    await _drain(servers, handlers, settings.grace_period, healthy=status == 0)
    return status


async def _drain(
    servers: list[grpc.aio.Server], handlers: Handlers, seconds: float, healthy: bool
) -> None:
    """Finishes the calls in flight, then closes the port and finishes those that came meanwhile.

    The port stays open at first so that health can be read there, and so that a client which
    has yet to hear of it gets answers.
    """
    closing = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            if healthy:
                await handlers.outwait()
            # This alone would wait out the whole period for a client that watches health.
            closing.append(asyncio.create_task(servers[0].stop(seconds)))
            await handlers.outwait()
    await asyncio.gather(*closing, *(each.stop(_FLUSH_SECONDS) for each in servers))


async def _set_health(probe: health.aio.HealthServicer, status: Any) -> None:
    for service in ("", *_SERVICES):
        await probe.set(service, status)


def _health_port(settings: Settings) -> list[grpc.aio.Server]:
    if settings.health_listen is None:
        return []
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 4096)]
    server = grpc.aio.server(options=options)
    log.info("health on %s", Address.parse("--health-listen", settings.health_listen).bind(server))
    return [server]


def _metrics_port(settings: Settings, admission: Admission, backend: Backend) -> "Metrics | None":
    if settings.metrics_listen is None:
        return None
    from tensorwire_server.rpc.metrics import Metrics

    metrics = Metrics(admission, backend)
    metrics.serve(Address.parse("--metrics-listen", settings.metrics_listen, allow_unix=False))
    return metrics


def _follow(parent: int, address: Address) -> None:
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
