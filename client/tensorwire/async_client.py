"""The asyncio client."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any, Self

import grpc

from tensorwire.channels import TLS, open_channels
from tensorwire.methods.async_store import AsyncStore
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request
from tensorwire.wire.schema import ADMITTED_HEADER, Method


class AsyncClient(AsyncStore):
    """`Client` for asyncio, with the same arguments and methods.

    It belongs to the event loop of its first call. Cancelling a task cancels its call.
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
        self._tls = tls
        self._channels: list[Any] = []

    async def close(self) -> None:
        """Closes the connection, and cancels the calls in flight."""
        self._closed = True
        for channel in self._channels:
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
        # A channel binds to a loop when it is made, and there may be none yet in __init__.
        self._channels = self._channels or open_channels(grpc.aio, self._addresses, self._tls)
        channel = self._channels[replica]
        options = {"timeout": timeout, "metadata": self._metadata}
        if not request.arrays and not method.streams_reply:
            reply.add(await channel.unary_unary(method.path)(request.header, **options))
            request.report(0)
            return
        call = channel.stream_stream(method.path)(**options)
        try:
            # A write fails once the call has ended, and reading then tells why.
            with contextlib.suppress(asyncio.InvalidStateError):
                await _send(call, request)
            while (message := await call.read()) is not grpc.aio.EOF:
                reply.add(message)
        finally:
            call.cancel()


async def _send(call: Any, request: Request) -> None:
    await call.write(request.header)
    # A write that races with a refusal loses the refusal's status, so wait to be admitted.
    if request.arrays and ADMITTED_HEADER not in await call.initial_metadata():
        return
    for message in request.chunks():
        await call.write(message)
    await call.done_writing()
