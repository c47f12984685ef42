"""The connection to the scheduler, and what it says of the workers. For one event loop alone."""

import asyncio
import contextlib
import logging
import math
import re
import time
from dataclasses import dataclass

from distributed import Client, Security

from tensorwire.errors import UnavailableError
from tensorwire_server.settings import StartupError

log = logging.getLogger(__name__)

# A search that finds no scheduler ends after this long.
CONNECT_SECONDS = 2.0
# A scheduler that takes longer to list its workers counts as gone.
ANSWER_SECONDS = 10.0
# Searches share one list of workers for this long, which bounds the delay to see a change.
LIST_SECONDS = 0.25
# Dask's client batches its messages for 10 ms, which suits graphs of many tasks, and would be
# most of a search's fixed cost.
BATCH_SECONDS = 0.0005


@dataclass(frozen=True)
class Members:
    client: Client
    # The addresses of those that take tasks. Dask pauses a worker that is short of memory.
    workers: frozenset[str]


def _check_tls() -> None:
    """Dask would find out only when a search connects."""
    try:
        if Security().get_connection_args("client")["ssl_context"] is None:
            raise ValueError("it must have ca-file and client.cert")
    except (OSError, ValueError) as error:
        raise StartupError(
            f"--cluster cannot use distributed.comm.tls in Dask's configuration: {error}"
        ) from None


class Link:
    """Connects when it is first asked, and again after any failure."""

    def __init__(self, address: str) -> None:
        url = re.fullmatch(r"(?:tcp|tls)://[^/\s]+:(\d{1,5})", address)
        if not url or not 0 < int(url[1]) < 1 << 16:
            raise StartupError(
                f"--cluster must be tcp://HOST:PORT or tls://HOST:PORT, got {address!r}"
            )
        if address.startswith("tls:"):
            _check_tls()
        self.address = address
        self._client: Client | None = None
        self._asking: asyncio.Task[Members] | None = None
        self._answered = -math.inf
        self._known: frozenset[str] = frozenset()

    def members(self) -> "asyncio.Task[Members]":
        """Callers share it, so none may cancel it."""
        asking = self._asking
        if asking is None or (asking.done() and time.monotonic() - self._answered > LIST_SECONDS):
            asking = self._asking = asyncio.create_task(self._ask())
            # Its callers may all have left.
            asking.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asking

    def expire_members(self) -> None:
        """Makes the next caller ask the scheduler again."""
        self._answered = -math.inf

    async def close(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
            await asyncio.wait([self._asking])
        await self._disconnect()

    async def _ask(self) -> Members:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                client = await self._connected()
                workers = frozenset(await client.scheduler.ncores_running())
        except (OSError, ImportError, RuntimeError) as error:
            await self._disconnect()
            cause = str(error) or type(error).__name__
            raise UnavailableError(
                f"cannot reach the Dask scheduler at {self.address}: {cause}"
            ) from None
        if workers != self._known:
            log.info("workers in the cluster: %d", len(workers))
        self._known, self._answered = workers, time.monotonic()
        return Members(client, workers)

    async def _connected(self) -> Client:
        if self._client is None or self._client.status != "running":
            await self._disconnect()
            self._client = Client(
                self.address, timeout=CONNECT_SECONDS, set_as_default=False, asynchronous=True
            )
            await self._client
        self._client.scheduler_comm.interval = BATCH_SECONDS
        return self._client

    async def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(OSError):
                await client.close(timeout=CONNECT_SECONDS)
