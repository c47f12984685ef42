"""How a call reaches a server: as one message or a stream, which replica, and when to try again."""

import itertools
from abc import ABC, abstractmethod
from typing import Any

import grpc

from tensorwire import forks
from tensorwire.call import Call, Result
from tensorwire.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    Reason,
    ResourceExhaustedError,
    UnavailableError,
)
from tensorwire.options import Progress, check_progress
from tensorwire.retries import Attempts, check_timeout
from tensorwire.routes import Connection, routes
from tensorwire.target import Target
from tensorwire.transports.statuses import typed_error
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Request, payload_bytes
from tensorwire.wire.schema import CARRIERS, METHODS, Method
from tensorwire.wire.tensors import INLINE_BYTES

# The size of their results is known only once they have run, and that should not happen twice.
_ALWAYS_STREAMED = {
    *("radius_search", "find_duplicates"),
    *("get_rows", "radius_search_rows", "find_duplicate_rows"),
}
# For each call that may be too large for its own RPC, the one that then takes it.
_CARRIER_OF = {
    name: METHODS[carrier]
    for carrier in CARRIERS.values()
    for name in METHODS[carrier].request.DESCRIPTOR.fields_by_name
}
_PROBE = Call.of("get_server_info", {})


class Remote(ABC):
    """Everything about a call but its I/O, for the blocking and the asyncio client."""

    # ``grpc`` or ``grpc.aio``.
    api: Any

    def __init__(self, target: Target, timeout: float | None) -> None:
        check_timeout("Client", timeout)
        self._target, self._timeout = target, timeout
        self._addresses, self._metadata = target.addresses, target.metadata
        self._routes = routes(self.api, target)
        self._turns = itertools.count()
        self._lost: set[int] = set()
        self._closed = False

    def arguments_to_pickle(self) -> dict[str, Any]:
        return self._target.arguments_to_pickle() | {"timeout": self._timeout}

    async def call(
        self, call: Call, timeout: float | None, progress: Progress | None = None
    ) -> Result:
        """Through the call's own RPC if it is small, and otherwise through a stream."""
        if progress is not None:
            check_progress(call.name, progress)
        seconds = self._timeout if timeout is None else timeout
        attempts = Attempts(call.label, seconds, len(self._addresses))
        send = self._write if call.writes else self._read
        carrier = _CARRIER_OF.get(call.name)
        if carrier is not None and progress is not None:
            progress = _only_rising(progress)
        elif carrier is None or _is_small(call):
            try:
                return await send(call, METHODS[call.name], attempts, progress)
            except ResourceExhaustedError as error:
                too_large = error.reason in (Reason.RESULT_TOO_LARGE, Reason.REQUEST_TOO_LARGE)
                if not too_large or carrier is None:
                    raise
        return await send(call, carrier, attempts, progress)

    @abstractmethod
    async def _exchange(
        self, connection: Connection, request: Request, reply: Reply, timeout: float | None
    ) -> None:
        """Sends ``request`` and feeds ``reply``, or raises ``grpc.RpcError``."""

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def _close_channel(self, channel: Any) -> None: ...

    def _abandon(self) -> list[Any]:
        """Refuses all further calls, and gives the channels that are to be closed."""
        self._closed = True
        return [channel for route in self._routes for channel in route.abandon()]

    async def _read(
        self,
        call: Call,
        method: Method,
        attempts: Attempts,
        progress: Progress | None,
        only: int | None = None,
    ) -> Result:
        """Makes a call that changes nothing: on each replica in turn, until one answers."""
        request = Request(call, method, None, method.carries_others and progress is not None)
        turn = next(self._turns)
        while True:
            replica = turn % len(self._addresses) if only is None else only
            reply = Reply(method.response, progress)
            try:
                await self._attempt(replica, request, reply, attempts)
                return reply.result(call)
            except UnavailableError as error:
                if (pause := attempts.pause_after(error)) is None:
                    raise
            await self._sleep(pause)
            turn += 1

    async def _write(
        self, call: Call, method: Method, attempts: Attempts, progress: Progress | None
    ) -> Result:
        """Makes a call that changes the store: once, and on the first address."""
        if 0 in self._lost:
            # The channel may still be backing off from a server that has since returned.
            await self._read(_PROBE, METHODS[_PROBE.name], attempts, None, only=0)
        reply = Reply(method.response)
        await self._attempt(0, Request(call, method, progress), reply, attempts)
        return reply.result(call)

    async def _attempt(
        self, replica: int, request: Request, reply: Reply, attempts: Attempts
    ) -> None:
        op, route = attempts.op, self._routes[replica]
        forks.check(op)
        with forks.lock:  # So that no connection is opened after `close` has collected them.
            if self._closed:
                raise _closed_error(op)
            connection = route.acquire()
        try:
            request.begin()
            if (seconds := attempts.time_left()) == 0:
                raise DeadlineExceededError(f"{op}: the deadline passed before it was sent")
            await self._exchange(connection, request, reply, seconds)
        except ValueError:  # gRPC's error for a channel that another thread has just closed.
            if self._closed:
                raise _closed_error(op) from None
            raise
        except grpc.RpcError as failure:
            error = typed_error(failure, op, self._addresses[replica], attempts.time_left())
            if error.reason == Reason.UNAVAILABLE:
                self._lost.add(replica)
            raise error from None
        finally:
            for channel in route.release(connection):
                await self._close_channel(channel)
        self._lost.discard(replica)


def _closed_error(op: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"{op}: the client is closed")


def _only_rising(progress: Progress) -> Progress:
    """A call that is tried again starts over, and is silent until it has caught up."""
    furthest = -1

    def report(done: int, total: int) -> None:
        nonlocal furthest
        if done > furthest:
            progress(furthest := done, total)

    return report


def _is_small(call: Call) -> bool:
    ops = [step.op for step in call.steps]
    return payload_bytes(call) <= INLINE_BYTES and _ALWAYS_STREAMED.isdisjoint(ops)
