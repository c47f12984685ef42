"""What surrounds every call: the cap on open calls, status codes, metrics and the log."""

import functools
import logging
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import grpc

from tensorwire.errors import PermissionDeniedError, Reason, UnavailableError
from tensorwire.wire.schema import METHODS, Method
from tensorwire_server.core.backend import BackendBrokenError
from tensorwire_server.core.cancellation import CallCancelledError
from tensorwire_server.engine.engine import Engine, public_error
from tensorwire_server.rpc import stalls
from tensorwire_server.rpc.exchange import Exchange
from tensorwire_server.rpc.stalls import Download
from tensorwire_server.rpc.tokens import Tokens
from tensorwire_server.settings import Settings

if TYPE_CHECKING:
    from tensorwire_server.rpc.metrics import Metrics

log = logging.getLogger(__name__)

# A client's clock starts first, so it cancels an expired call just before the server's runs out.
_DEADLINE_SLACK_SECONDS = 0.05
_DRAIN_POLL_SECONDS = 0.01


class Handlers(grpc.GenericRpcHandler):
    """Serves all services. No RPC needs code of its own: the engine runs them all.

    Every RPC is registered as taking a stream of raw bytes. Clients see no difference, but no
    body is read before its call is let in, and one that does not parse gets a proper status.
    """

    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        tokens: Tokens | None,
        metrics: "Metrics | None",
        on_broken: Callable[[], None],
    ) -> None:
        self._engine, self._settings, self._tokens = engine, settings, tokens
        self._metrics, self._on_broken = metrics, on_broken
        # gRPC's own cap would also turn health checks away.
        self._open: set[Exchange] = set()
        self._opening = threading.Lock()
        self._downloads: set[Download] = set()
        if metrics:
            metrics.open_calls.set_function(self._open.__len__)
        if settings.stall_timeout:
            watched = self._open, self._downloads, settings.stall_timeout
            threading.Thread(target=stalls.watch, args=watched, daemon=True).start()
        self._by_path: dict[str, Any] = {
            method.path: (
                grpc.stream_stream_rpc_method_handler(functools.partial(self._stream, method))
                if method.streams_reply
                else grpc.stream_unary_rpc_method_handler(functools.partial(self._answer, method))
            )
            for method in METHODS.values()
        }

    def service(self, handler_call_details: Any) -> Any:
        return self._by_path.get(handler_call_details.method)

    def open_calls(self) -> set[Exchange]:
        return self._open.copy()

    def wait_for(self, calls: set[Exchange], deadline: float) -> None:
        """Waits for them to end, until a time of `time.monotonic`."""
        while not calls.isdisjoint(self.open_calls()) and time.monotonic() < deadline:
            time.sleep(_DRAIN_POLL_SECONDS)

    def _answer(self, method: Method, requests: Iterator[bytes], context: Any) -> bytes:
        exchange = Exchange(method, requests, context, self._settings)
        if not context.add_callback(exchange.cancellation.cancel):
            exchange.cancellation.cancel()
        return b"".join(self._serve(exchange))

    def _stream(self, method: Method, requests: Iterator[bytes], context: Any) -> Download:
        exchange = Exchange(method, requests, context, self._settings)
        self._downloads.add(download := Download(exchange, self._serve(exchange)))

        def end() -> None:
            self._downloads.discard(download)
            exchange.cancellation.cancel()
            if exchange.reports_progress:  # That waits for its op, and all calls need this thread.
                threading.Thread(target=download.abandon, name="tensorwire-abandon").start()
            else:
                download.abandon()

        if not context.add_callback(end):
            end()
        return download

    def _serve(self, exchange: Exchange) -> Generator[bytes, None, None]:
        """The messages of the reply, or none and an error's status."""
        status, context, sending = "OK", exchange.context, False
        try:
            if self._tokens:
                exchange.caller = self._tokens.caller(context.invocation_metadata())
            with self._opening:
                if len(self._open) >= (most := self._settings.max_calls):
                    raise UnavailableError(f"{most} calls are open; try again", Reason.SERVER_BUSY)
                self._open.add(exchange)
            yield from exchange.replies(self._engine)
        except (Exception, GeneratorExit) as cause:
            sending = isinstance(cause, GeneratorExit)
            status = self._fail(exchange, exchange.stall or cause)
            # Its frames hold the call's arrays, and may be in a cycle that is collected late.
            traceback.clear_frames(cause.__traceback__)
        finally:
            if self._metrics:
                self._metrics.record(exchange, status)
            if log.isEnabledFor(logging.DEBUG):
                seconds = exchange.execution.computing if exchange.execution else 0
                log.debug("%s: %s in %.1f ms", exchange.name, status, 1e3 * seconds)
            self._open.discard(exchange)
        if status != "OK" and not sending:
            if not context.is_active():
                stalls.leave_ended_call(context)
            context.abort(context.code(), context.details().decode())

    def _fail(self, exchange: Exchange, cause: BaseException) -> str:
        """Sets the call's status, and gives its name."""
        context = exchange.context
        if isinstance(cause, CallCancelledError | grpc.RpcError) or not isinstance(
            cause, Exception
        ):
            context.set_code(grpc.StatusCode.CANCELLED)
            context.set_details("the call was cancelled")
            expired = context.time_remaining() < _DEADLINE_SLACK_SECONDS
            return "DEADLINE_EXCEEDED" if expired else "CANCELLED"
        error = public_error(exchange.name, cause)
        stalls.set_status(context, error)
        if self._metrics:
            self._metrics.count_refusal(error.reason)
        if isinstance(cause, BackendBrokenError):
            self._on_broken()
        if isinstance(error, PermissionDeniedError):
            log.warning("token %r is refused: %s", exchange.caller.label, error)
        return error.code
