"""The gRPC transport of `AsyncClient`."""

import asyncio
import contextlib
from typing import Any

import grpc

from tensorwire.routes import Connection
from tensorwire.transports.remote import Remote
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request
from tensorwire.wire.schema import ADMITTED_HEADER


class AsyncRemote(Remote):
    api = grpc.aio

    async def close(self) -> None:
        for channel in self._abandon():
            await channel.close()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _close_channel(self, channel: Any) -> None:
        await channel.close()

    async def _exchange(
        self, connection: Connection, request: Request, reply: Reply, timeout: float | None
    ) -> None:
        method, options = request.method, {"timeout": timeout, "metadata": self._metadata}
        if not request.arrays and not method.streams_reply:
            reply.add(await connection.unary(method.path)(request.header, **options))
        else:
            await _stream(connection.channel.stream_stream(method.path)(**options), request, reply)


async def _stream(call: Any, request: Request, reply: Reply) -> None:
    failures: list[grpc.RpcError] = []

    def keep_failure(ended: Any) -> None:
        """A write in flight fails just after the call, and gRPC then replaces the call's status
        with "Internal error from Core". So read it at once: on an ended call that never waits."""
        try:
            ended.read().send(None)
        except grpc.RpcError as failure:
            failures.append(failure)
        except (StopIteration, asyncio.CancelledError):
            pass

    call.add_done_callback(keep_failure)
    try:
        # A write to a call that has ended is refused, and reading then tells why it ended.
        with contextlib.suppress(asyncio.InvalidStateError):
            await _send(call, request)
        while (message := await call.read()) is not grpc.aio.EOF:
            reply.add(message)
    except grpc.RpcError as failure:
        raise (failures[0] if failures else failure) from None
    finally:
        call.cancel()


async def _send(call: Any, request: Request) -> None:
    await call.write(request.header)
    # Waiting to be admitted saves sending what would be refused.
    if request.arrays and ADMITTED_HEADER not in await call.initial_metadata():
        return
    for message in request.chunks():
        await call.write(message)
    await call.done_writing()
