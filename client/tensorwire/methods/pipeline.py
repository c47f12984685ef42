"""Pipelines: they record steps, and run them as one call."""

import dataclasses
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar, overload

from tensorwire import results as r
from tensorwire.arguments import Device, Fields, OnDevice, identity
from tensorwire.call import ALL, MAX_STEPS, Arguments, Call, Input, Output, Result, Step, Stored
from tensorwire.errors import InvalidArgumentError
from tensorwire.methods.kinds import Recording
from tensorwire.methods.ops import Ops
from tensorwire.methods.store import Store
from tensorwire.options import Progress
from tensorwire.signatures import RPCS, step_of
from tensorwire.values import Deferred, Value

T = TypeVar("T")
U = TypeVar("U")
Seconds: TypeAlias = float | None
V: TypeAlias = Value
# An array of up to so many elements is compared whole, and a larger one at so many places.
_SAMPLED = 1021


class Steps(Recording, Ops, Store):
    """The client's ops, reads and writes, each of which records a step.

    Every read, ``stat`` and ``if_version`` sees the store as it was before any of the writes.
    """

    def __init__(self, device: Device | None = None) -> None:
        self._device = device
        self.ops: list[str] = []
        self._steps: list[Step] = []
        # Each input once, with its number and its `_sample`. An array is known by its memory.
        self._inputs: dict[Hashable, tuple[Input, Any, bytes]] = {}

    def __reduce__(self) -> NoReturn:
        """It knows its arrays by their addresses, and its transport holds the client's token."""
        raise TypeError("cannot pickle a pipeline; pickle its client, and record the steps anew")

    def _perform(
        self,
        op: str,
        fields: Fields,
        answer: Callable[..., Any],
        timeout: float | None,
        progress: Progress | None = None,
    ) -> Any:
        number = len(self.ops)
        label = f"pipeline: step {number} ({op})"
        if number == MAX_STEPS:
            raise InvalidArgumentError(f"{label}: a pipeline may have at most {MAX_STEPS} steps")
        if timeout is not None or progress is not None:
            raise InvalidArgumentError(f"{label}: a step has no timeout or progress of its own")
        given: list[Any] = []
        arguments = step_of(label, op, fields, given, Deferred, self._device).arguments
        known = dict(self._inputs)
        self._steps.append(Step(op, self._linked(label, arguments, given, known)))
        self.ops.append(op)
        self._inputs = known  # Only now, so that a refused step leaves nothing to be sent.
        if (outputs := RPCS[op]["gives"]) in ([], ["stored"]):
            return Deferred(self, number, outputs[0] if outputs else ALL)
        return answer(**{name: Value(self, number, name) for name in outputs})

    def _linked(
        self, label: str, arguments: Arguments, given: Sequence[Any], known: dict[Hashable, Any]
    ) -> Arguments:
        """With the pipeline's inputs and outputs in place of the step's own inputs."""
        linked = dict(arguments)
        for name, argument in arguments:
            if isinstance(argument, Arguments):
                linked[name] = self._linked(label, argument, given, known)
            elif isinstance(argument, Input):
                if isinstance(value := given[argument.number], Deferred):
                    linked[name] = self._output(f"{label}: {name}", value)
                elif isinstance(value, Stored):
                    linked[name] = Input(len(known))
                    known[len(known)] = linked[name], value, b""
                else:
                    entry = Input(len(known)), value, (sample := _sample(value))
                    linked[name], _, earlier = known.setdefault(identity(value), entry)
                    if sample != earlier:
                        raise InvalidArgumentError(
                            f"{label}: {name} has changed since an earlier step took it, and both "
                            "would get the last values; pass each step a copy"
                        )
        return Arguments(linked.items())

    def _output(self, label: str, value: Deferred[Any]) -> Output:
        self._check_own(label, value)
        if not isinstance(value, Value):
            raise InvalidArgumentError(
                f"{label} must be a tensor, got what step {value.step} "
                f"({self.ops[value.step]}) gives; pass the Value that was stored"
            )
        return Output(value.step, value.name)

    def _check_own(self, label: str, output: Deferred[Any]) -> None:
        if output.pipeline is not self:
            raise InvalidArgumentError(f"{label} is {output!r} of another pipeline")

    def _call(self, wanted: Sequence[Any]) -> Call:
        outputs = dict.fromkeys(output for each in wanted for output in self._asked(each))
        inputs = [value for _, value, _ in self._inputs.values()]
        return Call("pipeline", tuple(self._steps), inputs, tuple(outputs))

    def _asked(self, wanted: Any) -> Iterator[Output]:
        outputs = [wanted] if isinstance(wanted, Deferred) else _members(wanted).values()
        if not outputs or not all(isinstance(output, Deferred) for output in outputs):
            raise InvalidArgumentError(
                f"pipeline: run takes what the pipeline's steps gave, got {wanted!r:.200}"
            )
        for output in outputs:
            self._check_own("pipeline: an argument of run", output)
            # Of a whole result, only the engine knows which fields it will have.
            whole = output is not wanted and {o.step for o in outputs} == {output.step}
            yield Output(output.step, ALL if whole else output.name)


class Pipeline(Steps):
    """Ops and writes that run as one call. What a step gives stays in the engine for the next.

    The writes commit together at the end, or not at all. Arrays are read when it runs.
    """

    def __init__(
        self, run_call: Callable[[Call, float | None], Result], device: Device | None = None
    ) -> None:
        super().__init__(device)
        self._run_call = run_call

    @overload
    def run(self, *, timeout: Seconds = None) -> None: ...
    @overload
    def run(self, a: Deferred[T], /, *, timeout: Seconds = None) -> T: ...
    @overload
    def run(self, a: Deferred[T], b: Deferred[U], /, *, timeout: Seconds = None) -> tuple[T, U]: ...
    @overload
    def run(self, a: r.CosSim[V], /, *, timeout: Seconds = None) -> r.CosSim: ...
    @overload
    def run(self, a: r.Grads[V], /, *, timeout: Seconds = None) -> r.Grads: ...
    @overload
    def run(self, a: r.Neighbors[V, V], /, *, timeout: Seconds = None) -> r.Neighbors: ...
    @overload
    def run(self, a: r.Matches[V, V], /, *, timeout: Seconds = None) -> r.Matches: ...
    @overload
    def run(self, a: r.Quantized[V, V], /, *, timeout: Seconds = None) -> r.Quantized: ...
    @overload
    def run(self, a: r.Top[V, V], /, *, timeout: Seconds = None) -> r.Top: ...
    @overload
    def run(self, a: r.SparseRows[V, V], /, *, timeout: Seconds = None) -> r.SparseRows: ...
    @overload
    def run(self, a: r.Classes[V, V], /, *, timeout: Seconds = None) -> r.Classes: ...
    @overload
    def run(self, a: r.HSigmoidGrads[V, V], /, *, timeout: Seconds = None) -> r.HSigmoidGrads: ...
    @overload
    def run(self, *wanted: Any, timeout: Seconds = None) -> Any: ...
    def run(self, *wanted: Any, timeout: float | None = None) -> Any:
        """Runs all the steps, and gives None, the one thing wanted, or a tuple of them.

        A `Value` gives its array, a whole result its usual type, and a write or ``stat`` what the
        client's method gives. A pipeline that writes is never retried.
        """
        return _answers(wanted, self._run_call(self._call(wanted), timeout))


class AsyncPipeline(Steps):
    """`Pipeline` for asyncio. Only its ``run`` is awaited."""

    def __init__(self, run_call: Callable[[Call, float | None], Awaitable[Result]]) -> None:
        super().__init__()
        self._run_call = run_call

    @overload
    async def run(self, *, timeout: Seconds = None) -> None: ...
    @overload
    async def run(self, a: Deferred[T], /, *, timeout: Seconds = None) -> T: ...
    @overload
    async def run(
        self, a: Deferred[T], b: Deferred[U], /, *, timeout: Seconds = None
    ) -> tuple[T, U]: ...
    @overload
    async def run(self, a: r.CosSim[V], /, *, timeout: Seconds = None) -> r.CosSim: ...
    @overload
    async def run(self, a: r.Grads[V], /, *, timeout: Seconds = None) -> r.Grads: ...
    @overload
    async def run(self, a: r.Neighbors[V, V], /, *, timeout: Seconds = None) -> r.Neighbors: ...
    @overload
    async def run(self, a: r.Matches[V, V], /, *, timeout: Seconds = None) -> r.Matches: ...
    @overload
    async def run(self, a: r.Quantized[V, V], /, *, timeout: Seconds = None) -> r.Quantized: ...
    @overload
    async def run(self, a: r.Top[V, V], /, *, timeout: Seconds = None) -> r.Top: ...
    @overload
    async def run(self, a: r.SparseRows[V, V], /, *, timeout: Seconds = None) -> r.SparseRows: ...
    @overload
    async def run(self, a: r.Classes[V, V], /, *, timeout: Seconds = None) -> r.Classes: ...
    @overload
    async def run(
        self, a: r.HSigmoidGrads[V, V], /, *, timeout: Seconds = None
    ) -> r.HSigmoidGrads: ...
    @overload
    async def run(self, *wanted: Any, timeout: Seconds = None) -> Any: ...
    async def run(self, *wanted: Any, timeout: float | None = None) -> Any:
        """See `Pipeline.run`."""
        return _answers(wanted, await self._run_call(self._call(wanted), timeout))


def _answers(wanted: Sequence[Any], result: Result) -> Any:
    def answer(each: Any) -> Any:
        if isinstance(each, Deferred):
            return result[each.step].get(each.name)
        members = {name: answer(value) for name, value in _members(each).items()}
        # A `Quantized` has more than its members, which `_replace` keeps.
        return getattr(each, "_replace", type(each))(**members)

    answers = tuple(map(answer, wanted))
    return answers if len(answers) > 1 else answers[0] if answers else None


def _members(result: Any) -> dict[str, Any]:
    """The fields of one of the ops' result types."""
    if dataclasses.is_dataclass(result):
        return vars(result)
    return {name: getattr(result, name) for name in getattr(result, "_fields", ())}


def _sample(array: r.Array | OnDevice) -> bytes:
    """Enough of its elements to tell that a buffer was refilled, at a cost that does not grow."""
    if isinstance(array, OnDevice):  # Looking would mean a wait, but PyTorch counts the writes.
        return b"%d" % array.writes
    return array.flat[:: array.size // _SAMPLED + 1].tobytes()
