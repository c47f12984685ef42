"""The blocking client."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Self

import grpc

from tensorwire.channels import TLS, open_channels
from tensorwire.methods.sync_store import SyncStore
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request
from tensorwire.wire.schema import Method


class Client(SyncStore):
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
        self._channels = open_channels(grpc, self._addresses, tls)
        # Making a stub anew would add a few percent to a small call.
        self._unary = [functools.cache(channel.unary_unary) for channel in self._channels]

    def close(self) -> None:
        """Closes the connection, and cancels the calls in flight."""
        self._closed = True
        for channel in self._channels:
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
        # On the wire a stream of one message is a unary call, and that needs no second thread.
        if not request.arrays and not method.streams_reply:
            reply.add(self._unary[replica](method.path)(request.header, timeout, self._metadata))
            request.report(0)
            return
        failures: list[Exception] = []

        def messages() -> Iterator[bytes]:
            try:
                yield request.header
                yield from request.chunks()
            except Exception as failure:
                # From the progress callback. gRPC would hide it, so the stream just ends short.
                failures.append(failure)

        channel = self._channels[replica]
        call = channel.stream_stream(method.path)(messages(), timeout, self._metadata)
        try:
            for message in call:
                reply.add(message)
        finally:
            call.cancel()
            if failures:
                raise failures[0] from None
