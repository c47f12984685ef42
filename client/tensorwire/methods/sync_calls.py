"""Derived from async_calls.py by `make generate`. Do not edit."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import grpc

from tensorwire import forks
from tensorwire.arguments import Fields, resolve
from tensorwire.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    Reason,
    ResourceExhaustedError,
    UnavailableError,
)
from tensorwire.methods.sync_ops import SyncOps
from tensorwire.results import Array, ServerInfo
from tensorwire.retries import Attempts, check_timeout, typed_error
from tensorwire.target import Target
from tensorwire.wire.replies import Reply
from tensorwire.wire.requests import Progress, Request, tensor_bytes
from tensorwire.wire.schema import CARRIERS, METHODS, Method
from tensorwire.wire.tensors import INLINE_BYTES

# The size of their results is known only once they have run, and that should not happen twice.
_ALWAYS_STREAMED = {"radius_search", "get_rows", "radius_search_rows"}
_WRITES = {
    *("put", "append", "set_rows", "add_to_rows", "delete"),
    *("create_collection", "delete_collection", "upsert_rows", "update_rows", "delete_rows"),
}


class SyncCalls(SyncOps):
    """Everything about a call but its I/O."""

    def __init__(self, target: Target, timeout: float | None) -> None:
        check_timeout("Client", timeout)
        self._target = target
        self._addresses, self._metadata = target.addresses, target.metadata
        self._timeout = timeout
        self._turns = itertools.count()
        self._lost: set[int] = set()
        self._closed = False

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A pickle holds the arguments, and makes a new client of them."""
        arguments = self._target.arguments_to_pickle()
        return functools.partial(type(self), **arguments, timeout=self._timeout), ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of whatever holds a client, such as a cloned estimator, shares the connection."""
        return self

    @abstractmethod
    def _exchange(
        self, replica: int, method: Method, request: Request, reply: Reply, timeout: float | None
    ) -> None:
        """Sends ``request`` and feeds ``reply``, or raises ``grpc.RpcError``."""

    @abstractmethod
    def _sleep(self, seconds: float) -> None: ...

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's release, back end and memory budget."""
        method = METHODS["get_server_info"]
        request = Request("info", method.request, {})
        reply = self._read(method, request, self._attempts("info", timeout))
        (info,) = reply.messages
        return ServerInfo(
            info.version,
            info.backend,
            info.device,
            info.memory_limit,
            info.memory_used,
            info.gpu_failure,
        )

    def _compute(self, op: str, timeout: float | None, /, **fields: Any) -> dict[str, Array]:
        return (self._call(op, resolve(op, fields), timeout, [op])).tensors

    def _call(
        self, name: str, fields: Fields, timeout: float | None, steps: Sequence[str]
    ) -> Reply:
        """Through the call's own RPC if it is small, and otherwise through a stream."""
        attempts = self._attempts(name, timeout)
        send = self._read if _WRITES.isdisjoint(steps) else self._write
        method = METHODS[name]
        carrier = METHODS[CARRIERS[method.service]]
        if tensor_bytes(fields) <= INLINE_BYTES and _ALWAYS_STREAMED.isdisjoint(steps):
            try:
                return send(method, Request(name, method.request, fields), attempts)
            except ResourceExhaustedError as error:
                too_large = error.reason in (Reason.RESULT_TOO_LARGE, Reason.REQUEST_TOO_LARGE)
                if not too_large or name not in carrier.request.DESCRIPTOR.fields_by_name:
                    raise
        request = Request(name, carrier.request, {name: fields}, stream_large=True)
        return send(carrier, request, attempts)

    def _attempts(self, op: str, timeout: float | None) -> Attempts:
        return Attempts(op, self._timeout if timeout is None else timeout, len(self._addresses))

    def _read(
        self,
        method: Method,
        request: Request,
        attempts: Attempts,
        progress: Progress | None = None,
        only: int | None = None,
    ) -> Reply:
        """Makes a call that changes nothing: on each replica in turn, until one answers."""
        turn = next(self._turns)
        while True:
            replica = turn % len(self._addresses) if only is None else only
            try:
                return self._attempt(replica, method, request, attempts, progress)
            except UnavailableError as error:
                if (pause := attempts.pause_after(error)) is None:
                    raise
            self._sleep(pause)
            turn += 1

    def _write(self, method: Method, request: Request, attempts: Attempts) -> Reply:
        """Makes a call that changes the store: once, and on the first address."""
        if 0 in self._lost:
            # The channel may still be backing off from a server that has since returned.
            probe = METHODS["get_server_info"]
            self._read(probe, Request(request.op, probe.request, {}), attempts, only=0)
        return self._attempt(0, method, request, attempts)

    def _attempt(
        self,
        replica: int,
        method: Method,
        request: Request,
        attempts: Attempts,
        progress: Progress | None = None,
    ) -> Reply:
        if self._closed:
            raise FailedPreconditionError(f"{request.op}: the client is closed")
        forks.check(request.op)
        if attempts.time_left() == 0:
            raise DeadlineExceededError(f"{request.op}: the deadline passed before it was sent")
        reply = Reply(method.response, progress)
        request.begin()
        try:
            self._exchange(replica, method, request, reply, attempts.time_left())
        except grpc.RpcError as failure:
            error = typed_error(failure, request.op, self._addresses[replica], attempts.time_left())
            if error.reason == Reason.UNAVAILABLE:
                self._lost.add(replica)
            raise error from None
        self._lost.discard(replica)
        reply.finish()
        return reply
