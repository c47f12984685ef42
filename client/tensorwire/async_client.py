"""The asyncio client."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Any, Self

import grpc

from tensorwire.channels import TLS
from tensorwire.methods.async_collections import AsyncCollections
from tensorwire.routes import routes
from tensorwire.target import Target
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request
from tensorwire.wire.schema import ADMITTED_HEADER, Method


class AsyncClient(AsyncCollections):
    """`Client` for asyncio, with the same arguments and methods.

    It belongs to the event loop of its first call. Cancelling a task cancels its call.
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
        self._routes = routes(grpc.aio, self._target)

    async def close(self) -> None:
        """Closes the connection, and cancels the calls in flight."""
        self._closed = True
        for route in self._routes:
            for channel in route.abandon():
                await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _exchange(
        self, replica: int, method: Method, request: Request, reply: Reply, timeout: float | None
    ) -> None:
        route = self._routes[replica]
        connection = route.acquire()
        options = {"timeout": timeout, "metadata": self._metadata}
        try:
            if not request.arrays and not method.streams_reply:
                reply.add(await connection.unary(method.path)(request.header, **options))
            else:
                call = connection.channel.stream_stream(method.path)(**options)
                await _stream(call, request, reply)
        finally:
            for channel in route.release(connection):
                await channel.close()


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
