"""Ends calls whose client has stopped sending, or stopped reading.

gRPC's threaded server has no timeout on one message, so a thread looks at the open calls.
"""

import logging
import threading
import time
from collections.abc import Collection, Generator
from typing import Any, NoReturn

import grpc
from grpc import _server

from tensorwire.errors import TensorwireError
from tensorwire.wire.schema import REASON_TRAILER
from tensorwire_server.rpc.exchange import Exchange

log = logging.getLogger(__name__)

# Error text is metadata, where a character may take 12 bytes and 8 KiB change the status.
MAX_ERROR_CHARS = 600
# A stall is noticed at most this share of the timeout late.
_LOOK_SHARE = 1 / 8
# The status of a stalled download waits behind the message that the client is not reading, and
# holds a thread meanwhile. After this long the call is cancelled instead.
_STATUS_WAIT_SECONDS = 60.0


def set_status(context: Any, error: TensorwireError) -> None:
    context.set_code(grpc.StatusCode[error.code])
    context.set_details(str(error)[:MAX_ERROR_CHARS])
    context.set_trailing_metadata(((REASON_TRAILER, str(error.reason)),))


def leave_ended_call(context: Any) -> NoReturn:
    """Ends a handler whose call has its status already, without gRPC sending a second."""
    _server._raise_rpc_error(context._state)
    raise AssertionError


class Download:
    """A streamed reply. While gRPC waits to send a message, another thread can end the rest."""

    def __init__(self, exchange: Exchange, messages: Generator[bytes, None, None]) -> None:
        self.exchange, self._messages = exchange, messages
        self.sending_since: float | None = None
        self._lock = threading.Lock()

    def __iter__(self) -> "Download":
        return self

    def __next__(self) -> bytes:
        with self._lock:
            self.sending_since = None
            message = next(self._messages)
            if not self.exchange.context.is_active():  # `abandon` may have come meanwhile.
                self._messages.close()
            self.sending_since = time.monotonic()
        return message

    def abandon(self) -> None:
        """Frees what the call holds, unless its own thread is at work and so will."""
        if self._lock.acquire(blocking=False):
            try:
                self._messages.close()
            finally:
                self._lock.release()


def watch(exchanges: Collection[Exchange], downloads: Collection[Download], seconds: float) -> None:
    """Runs for the life of the server. The two collections are of the calls in flight."""
    while True:
        time.sleep(min(seconds * _LOOK_SHARE, 1.0))
        try:
            _end_stalled(list(exchanges), list(downloads), time.monotonic() - seconds)
        except Exception:
            log.exception("cannot end a stalled call")


def _end_stalled(exchanges: list[Exchange], downloads: list[Download], limit: float) -> None:
    """Those that have waited since before ``limit``."""
    for exchange in exchanges:
        if (exchange.reading_since or limit) < limit and exchange.stall is None:
            _end_upload(exchange)
    for download in downloads:
        exchange, since = download.exchange, download.sending_since or limit
        if since < limit - _STATUS_WAIT_SECONDS:
            exchange.context.cancel()
        elif since < limit:
            exchange.stall = exchange.stall or exchange.stalled("read nothing")
            download.abandon()


def _end_upload(exchange: Exchange) -> None:
    """The public API can only cancel a call from another thread, which would lose the reason."""
    context = exchange.context
    with context._state.condition:  # The handler cannot wake and go on meanwhile.
        if exchange.reading_since is not None and context.is_active():
            error = exchange.stall = exchange.stalled("sent nothing, nor ended its stream,")
            set_status(context, type(error)(f"{exchange.name}: {error}", error.reason))
            _server._status(context._rpc_event, context._state, None)
