"""Derived from async_pipeline.py by `make generate`. Do not edit."""

from typing import Any, TypeVar, overload

from tensorwire import results
from tensorwire.methods.sync_calls import SyncCalls
from tensorwire.steps import Steps
from tensorwire.values import Deferred, Value

T = TypeVar("T")
U = TypeVar("U")


class SyncPipeline(Steps):
    """Ops and writes that run as one call. What a step gives stays on the server for the next.

    The writes commit together at the end, or not at all. Arrays are read when it runs.
    """

    def __init__(self, client: SyncCalls) -> None:
        super().__init__()
        self._client = client

    @overload
    def run(self, *, timeout: float | None = None) -> None: ...
    @overload
    def run(self, wanted: Deferred[T], /, *, timeout: float | None = None) -> T: ...
    @overload
    def run(
        self, a: Deferred[T], b: Deferred[U], /, *, timeout: float | None = None
    ) -> tuple[T, U]: ...
    @overload
    def run(
        self, wanted: results.CosSim[Value], /, *, timeout: float | None = None
    ) -> results.CosSim: ...
    @overload
    def run(
        self, wanted: results.Grads[Value], /, *, timeout: float | None = None
    ) -> results.Grads: ...
    @overload
    def run(
        self, wanted: results.Neighbors[Value, Value], /, *, timeout: float | None = None
    ) -> results.Neighbors: ...
    @overload
    def run(
        self, wanted: results.Matches[Value, Value], /, *, timeout: float | None = None
    ) -> results.Matches: ...
    @overload
    def run(
        self, wanted: results.Quantized[Value, Value], /, *, timeout: float | None = None
    ) -> results.Quantized: ...
    @overload
    def run(
        self, wanted: results.Top[Value, Value], /, *, timeout: float | None = None
    ) -> results.Top: ...
    @overload
    def run(
        self, wanted: results.SparseRows[Value, Value], /, *, timeout: float | None = None
    ) -> results.SparseRows: ...
    @overload
    def run(
        self, wanted: results.Classes[Value, Value], /, *, timeout: float | None = None
    ) -> results.Classes: ...
    @overload
    def run(
        self, wanted: results.HSigmoidGrads[Value, Value], /, *, timeout: float | None = None
    ) -> results.HSigmoidGrads: ...
    @overload
    def run(self, *wanted: Any, timeout: float | None = None) -> Any: ...
    def run(self, *wanted: Any, timeout: float | None = None) -> Any:
        """Sends all the steps, and gives None, the one thing wanted, or a tuple of them.

        A `Value` gives its array, a whole result its usual type, and a write or ``stat`` what the
        client's method gives. A pipeline that writes is never retried.
        """
        reply = self._client._call("pipeline", self._request(wanted), timeout, self.ops)
        return self._answer(wanted, reply)
