"""The blocking client."""

import functools
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import grpc

from tensorwire.channels import TLS
from tensorwire.methods.sync_collections import SyncCollections
from tensorwire.routes import routes
from tensorwire.target import Target
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request
from tensorwire.wire.schema import Method


class Client(SyncCollections):
    """A connection to a Tensorwire server, which threads may share.

    ``address`` is ``host:port`` or ``unix:path``. A ``dns:///host:port`` name or a list spreads
    calls over replicas. The token is given as text, or is read from the file ``token_file`` or the
    variable ``token_env``. ``tls`` is True for the system's roots, or a `TLS`; only False lets a
    token leave this machine in the clear. ``timeout`` is a call's default deadline, in seconds.

    It connects again after a fork, and can be pickled unless it was given a token or key itself.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        token_env: str | None = None,
        tls: TLS | bool | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(Target(address, token, token_file, token_env, tls), timeout)
        self._routes = routes(grpc, self._target)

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
