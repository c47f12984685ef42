"""Runs a pipeline. `make generate` derives the sync twin from this file."""

from typing import Any, TypeVar, overload

from tensorwire import results
from tensorwire.methods.async_calls import AsyncCalls
from tensorwire.steps import Steps
from tensorwire.values import Deferred, Value

T = TypeVar("T")
U = TypeVar("U")


class AsyncPipeline(Steps):
    """Ops and writes that run as one call. What a step gives stays on the server for the next.

    The writes commit together at the end, or not at all. Arrays are read when it runs.
    """

    def __init__(self, client: AsyncCalls) -> None:
        super().__init__()
        self._client = client

    @overload
    async def run(self, *, timeout: float | None = None) -> None: ...
    @overload
    async def run(self, wanted: Deferred[T], /, *, timeout: float | None = None) -> T: ...
    @overload
    async def run(
        self, a: Deferred[T], b: Deferred[U], /, *, timeout: float | None = None
    ) -> tuple[T, U]: ...
    @overload
    async def run(
        self, wanted: results.CosSim[Value], /, *, timeout: float | None = None
    ) -> results.CosSim: ...
    @overload
    async def run(
        self, wanted: results.Grads[Value], /, *, timeout: float | None = None
    ) -> results.Grads: ...
    @overload
    async def run(
        self, wanted: results.Neighbors[Value, Value], /, *, timeout: float | None = None
    ) -> results.Neighbors: ...
    @overload
    async def run(
        self, wanted: results.Matches[Value, Value], /, *, timeout: float | None = None
    ) -> results.Matches: ...
    @overload
    async def run(
        self, wanted: results.Quantized[Value, Value], /, *, timeout: float | None = None
    ) -> results.Quantized: ...
    @overload
    async def run(
        self, wanted: results.Top[Value, Value], /, *, timeout: float | None = None
    ) -> results.Top: ...
    @overload
    async def run(
        self, wanted: results.SparseRows[Value, Value], /, *, timeout: float | None = None
    ) -> results.SparseRows: ...
    @overload
    async def run(
        self, wanted: results.Classes[Value, Value], /, *, timeout: float | None = None
    ) -> results.Classes: ...
    @overload
    async def run(
        self, wanted: results.HSigmoidGrads[Value, Value], /, *, timeout: float | None = None
    ) -> results.HSigmoidGrads: ...
    @overload
    async def run(self, *wanted: Any, timeout: float | None = None) -> Any: ...
    async def run(self, *wanted: Any, timeout: float | None = None) -> Any:
        """Sends all the steps, and gives None, the one thing wanted, or a tuple of them.

        A `Value` gives its array, a whole result its usual type, and a write or ``stat`` what the
        client's method gives. A pipeline that writes is never retried.
        """
        reply = await self._client._call("pipeline", self._request(wanted), timeout, self.ops)
        return self._answer(wanted, reply)
