"""What surrounds every call: the cap on open calls, status codes, metrics and the log."""

import asyncio
import functools
import logging
import traceback
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import grpc

from tensorwire.errors import (
    InternalError,
    PermissionDeniedError,
    Reason,
    ResourceExhaustedError,
    TensorwireError,
    UnavailableError,
)
from tensorwire.wire.schema import METHODS, REASON_TRAILER, Method
from tensorwire_server.core.backend import BackendBrokenError
from tensorwire_server.rpc.services import Route
from tensorwire_server.rpc.tokens import Tokens
from tensorwire_server.settings import Settings

if TYPE_CHECKING:
    from tensorwire_server.rpc.metrics import Metrics

log = logging.getLogger(__name__)

# Error text is metadata, where a character may take 12 bytes and 8 KiB change the status.
MAX_ERROR_CHARS = 600
# A client's clock starts first, so it cancels an expired call just before the server's runs out.
_DEADLINE_SLACK_SECONDS = 0.05


async def abort(context: Any, error: TensorwireError) -> None:
    """Ends the call with ``error``. The handler must then return."""
    trailers = ((REASON_TRAILER, str(error.reason)),)
    try:
        await context.abort(grpc.StatusCode[error.code], str(error)[:MAX_ERROR_CHARS], trailers)
    except grpc.aio.AbortError as aborted:
        # gRPC keeps this and raises it again. With our frames in it, the request would be in a
        # cycle, and hold memory outside the budget until the next full collection.
        aborted.__traceback__ = None
    except grpc.aio.BaseError:
        raise asyncio.CancelledError from None  # The client has gone, which is no fault to log.


def _has_expired(context: Any) -> bool:
    left: float | None = context.time_remaining()
    return left is not None and left < _DEADLINE_SLACK_SECONDS


class Handlers(grpc.GenericRpcHandler):
    """Serves all services.

    Every RPC is registered as taking a stream of raw bytes. Clients see no difference, but no
    body is read before its call is let in, and one that does not parse gets a proper status.
    """

    def __init__(
        self,
        routes: Mapping[str, Route],
        settings: Settings,
        tokens: Tokens | None,
        metrics: "Metrics | None",
        on_broken: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._tokens = tokens
        self._metrics = metrics
        self._on_broken = on_broken
        # gRPC's own cap would also turn health checks away.
        self._open: set[Any] = set()
        if metrics:
            metrics.open_calls.set_function(self._open.__len__)
        self._by_path: dict[str, Any] = {}
        for method in METHODS.values():
            serve: Any = functools.partial(self._serve, method, routes[method.name])
            self._by_path[method.path] = (
                grpc.stream_stream_rpc_method_handler(serve)
                if method.streams_reply
                else grpc.stream_unary_rpc_method_handler(serve)
            )

    def service(self, handler_call_details: Any) -> Any:
        return self._by_path.get(handler_call_details.method)

    async def outwait(self) -> None:
        """Waits for the calls that are open now to end."""
        if self._open:
            await asyncio.wait(self._open.copy())

    async def _serve(self, method: Method, route: Route, _: Any, context: Any) -> bytes | None:
        form, respond = route
        call = form(method, context, self._settings)
        status = "CANCELLED"
        self._open.add(task := asyncio.current_task())
        try:
            if self._tokens:
                call.caller = self._tokens.caller(context.invocation_metadata())
            if len(self._open) > self._settings.max_calls:
                raise UnavailableError(
                    f"{self._settings.max_calls} calls are open; try again", Reason.SERVER_BUSY
                )
            await call.open()
            await respond(call)
            data = None if method.streams_reply else call.response.SerializeToString()
            call.bytes_out += len(data or b"")
            status = "OK"
            return data
        except (Exception, asyncio.CancelledError) as cause:
            gone = isinstance(cause, asyncio.CancelledError | grpc.aio.BaseError)
            error = None if gone else self._error_for(call.name, cause)
            # Its frames hold the call's arrays, and may be in a cycle that is collected late.
            traceback.clear_frames(cause.__traceback__)
            if error is None:
                status = "DEADLINE_EXCEEDED" if _has_expired(context) else status
                raise asyncio.CancelledError from None
            status = error.code
            if isinstance(error, PermissionDeniedError):
                log.warning("token %r is refused: %s", call.caller.label, error)
        finally:
            self._open.remove(task)
            if self._metrics:
                self._metrics.record(call, status)
            log.debug("%s: %s in %.1f ms", call.name, status, 1e3 * call.timing.computing)
        await abort(context, error)
        return None

    def _error_for(self, op: str, cause: BaseException) -> TensorwireError:
        if isinstance(cause, TensorwireError):
            return type(cause)(f"{op}: {cause}", cause.reason)
        log.error("%s failed", op, exc_info=cause)
        if isinstance(cause, MemoryError):
            return ResourceExhaustedError(f"{op}: the machine is out of memory")
        if isinstance(cause, BackendBrokenError):
            self._on_broken()
            return UnavailableError(f"{op}: the device has failed, and the server is stopping")
        return InternalError(f"{op}: internal error; the server's log has the details")
