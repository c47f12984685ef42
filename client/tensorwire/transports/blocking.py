"""The gRPC transport of `Client`."""

import functools
import queue
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from tensorwire.call import Call, Result
from tensorwire.options import Progress
from tensorwire.routes import Connection
from tensorwire.transports.remote import Remote
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request


class BlockingRemote(Remote):
    """Its coroutines block and never suspend, so they need no event loop."""

    api = grpc

    def run(self, call: Call, timeout: float | None, progress: Progress | None = None) -> Result:
        try:
            self.call(call, timeout, progress).send(None)
        except StopIteration as returned:
            result: Result = returned.value
        return result

    def close(self) -> None:
        for channel in self._abandon():
            channel.close()

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _close_channel(self, channel: Any) -> None:
        channel.close()

    async def _exchange(
        self, connection: Connection, request: Request, reply: Reply, timeout: float | None
    ) -> None:
        method = request.method
        # On the wire a stream of one message is a unary call, and that needs no second thread.
        if not request.arrays and not method.streams_reply:
            reply.add(connection.unary(method.path)(request.header, timeout, self._metadata))
        else:
            stub = connection.channel.stream_stream(method.path)
            start = functools.partial(stub, timeout=timeout, metadata=self._metadata)
            _stream(start, request, reply)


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
