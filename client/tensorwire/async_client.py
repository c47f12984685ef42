"""The asyncio client."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Self

from tensorwire.arguments import Fields
from tensorwire.channels import TLS
from tensorwire.methods.client import ClientMethods
from tensorwire.methods.collections import AsyncCollection
from tensorwire.methods.kinds import Awaiting
from tensorwire.methods.pipeline import AsyncPipeline
from tensorwire.options import Progress
from tensorwire.signatures import call_of
from tensorwire.target import Target
from tensorwire.transports.awaiting import AsyncRemote


class AsyncClient(Awaiting, ClientMethods[AsyncCollection]):
    """`Client` for asyncio, with the same arguments and methods.

    It belongs to the event loop of its first call. Cancelling a task cancels its call.
    """

    _collection = AsyncCollection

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
        target = Target(address, token, token_file, token_env, tls)
        self._transport: AsyncRemote = AsyncRemote(target, timeout)

    def pipeline(self) -> AsyncPipeline:
        """An empty pipeline: several ops and writes, run as one call."""
        return AsyncPipeline(self._transport.call)

    async def close(self) -> None:
        """Closes the connection, and cancels the calls in flight."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _perform(  # type: ignore[override]
        self,
        op: str,
        fields: Fields,
        answer: Callable[..., Any],
        timeout: float | None,
        progress: Progress | None = None,
    ) -> Any:
        return answer(**(await self._transport.call(call_of(op, fields), timeout, progress))[0])
