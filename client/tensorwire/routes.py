"""The connection to each address, and its renewal where a name stands for changing replicas."""

import functools
import time
from collections.abc import Callable
from typing import Any

import grpc

from tensorwire import forks
from tensorwire.channels import open_channel
from tensorwire.target import Target

# How long a channel to a ``dns:`` name is used before the name is looked up again.
RENEWAL_SECONDS = 30.0
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"


class Connection:
    """A channel, and the number of calls that are using it."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        # Making a stub anew would add a few percent to a small call.
        self.unary = functools.cache(channel.unary_unary)
        self.opened = time.monotonic()
        self.calls = 0
        self.is_blocking = isinstance(channel, grpc.Channel)

    def probe(self) -> Any:
        """Starts a call that is ``done()`` once the channel has reached a healthy server."""
        stub = self.unary(_HEALTH_CHECK)
        start = stub.future if self.is_blocking else stub
        return start(b"", wait_for_ready=True)


class Route:
    """Lends out the connection to one address. Its client closes channels, blocking or awaiting.

    gRPC looks up a name only when a connection drops, so a channel never learns of a new replica.
    A route that ``renews`` opens a successor now and then. It moves over only when that one works,
    so a failing name server costs nothing, and calls in flight end where they began.
    """

    def __init__(self, connect: Callable[[], Any], renews: bool) -> None:
        self._connect = connect
        self._renews = renews
        # Opened by the first call, since an asyncio channel binds to the loop that is running.
        self._current: Connection | None = None
        self._successor: Connection | None = None
        self._probe: Any = None
        self._retired: list[Connection] = []
        forks.watch(self)

    def acquire(self) -> Connection:
        """Starts a call. Hold `forks.lock`."""
        self._current = self._current or Connection(self._connect())
        if self._renews:
            self._current = self._renewed(self._current)
        self._current.calls += 1
        return self._current

    def release(self, connection: Connection) -> list[Any]:
        """Ends a call, and gives the channels that are now to be closed."""
        with forks.lock:
            connection.calls -= 1
            if not self._retired:
                return []
            unused = [each.channel for each in self._retired if not each.calls]
            self._retired = [each for each in self._retired if each.calls]
        return unused

    def abandon(self) -> list[Any]:
        """Gives every channel, to be closed."""
        with forks.lock:
            if self._probe is not None:  # A call keeps its socket open for as long as it is held.
                self._probe.cancel()
            return [each.channel for each in self.disown()[0]]

    def disconnect(self) -> None:
        if self._current:
            # It has no socket until its first call. Without any channel gRPC would begin to shut
            # down, and a fork at that moment can abort the process.
            unconnected = Connection(self._connect())
            for channel in self.abandon():
                channel.close()
            self._current = unconnected

    def obstacle(self) -> str | None:
        if any(each.calls for each in self._connections()):
            return forks.IN_FLIGHT
        if not all(each.is_blocking for each in self._connections()):
            return forks.ASYNCIO_IN_USE
        return None

    def disown(self) -> tuple[list[Connection], Any]:
        held = self._connections(), self._probe
        self._current = self._successor = self._probe = None
        self._retired = []
        return held

    def _connections(self) -> list[Connection]:
        return [each for each in (self._current, self._successor, *self._retired) if each]

    def _renewed(self, current: Connection) -> Connection:
        if self._successor is not None and self._probe.done():
            self._retired.append(current)
            current, self._successor = self._successor, None
        if self._successor is None and time.monotonic() - current.opened >= RENEWAL_SECONDS:
            self._successor = Connection(self._connect())
            self._probe = self._successor.probe()
        return current


def routes(api: Any, target: Target) -> list[Route]:
    """A route to each address. ``api`` is ``grpc`` or ``grpc.aio``."""
    replicated = len(target.addresses) > 1
    return [
        Route(
            functools.partial(
                open_channel, api, address, target.credentials, replicated=replicated
            ),
            renews=address.startswith("dns:"),
        )
        for address in target.addresses
    ]
