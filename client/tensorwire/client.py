"""The blocking client."""

import functools
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import grpc

from tensorwire.channels import TLS, credentials
from tensorwire.methods.sync_collections import SyncCollections
from tensorwire.routes import routes
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request
from tensorwire.wire.schema import Method


class Client(SyncCollections):
    """A connection to a Tensorwire server, which threads may share.

    ``address`` is ``host:port`` or ``unix:path``. A ``dns:///host:port`` name or a list spreads
    calls over replicas. ``tls`` is True for the system's roots, or a `TLS`. ``timeout`` is the
    default deadline of a call, in seconds.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        token: str | None = None,
        tls: TLS | bool | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(address, token, timeout)
        self._routes = routes(grpc, self._addresses, credentials(tls))

    def close(self) -> None:
        """Closes the connection, and cancels the calls in flight."""
        self._closed = True
        for route in self._routes:
            for channel in route.abandon():
                channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of whatever holds a client, such as a cloned estimator, shares the connection."""
        return self

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def _exchange(
        self, replica: int, method: Method, request: Request, reply: Reply, timeout: float | None
    ) -> None:
        route = self._routes[replica]
        connection = route.acquire()
        try:
            # On the wire a stream of one message is a unary call, and that needs no second thread.
            if not request.arrays and not method.streams_reply:
                reply.add(connection.unary(method.path)(request.header, timeout, self._metadata))
            else:
                stub = connection.channel.stream_stream(method.path)
                start = functools.partial(stub, timeout=timeout, metadata=self._metadata)
                _stream(start, request, reply)
        finally:
            for channel in route.release(connection):
                channel.close()


def _stream(start: Callable[[Iterator[bytes]], Any], request: Request, reply: Reply) -> None:
    started: queue.SimpleQueue[Any] = queue.SimpleQueue()
    failures: list[BaseException] = []

    def messages() -> Iterator[bytes]:
        """Runs on a thread of gRPC's, which would hide an error, as from the progress callback."""
        yield request.header
        try:
            yield from request.chunks()
        except GeneratorExit:
            raise
        except BaseException as failure:
            failures.append(failure)
            started.get().cancel()  # Ending the stream would tell the server that all is well.

    call = start(messages())
    try:
        started.put(call)
        for message in call:
            reply.add(message)
    finally:
        call.cancel()
        if failures:
            raise failures[0] from None
