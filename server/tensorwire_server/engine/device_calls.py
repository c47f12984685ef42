"""Calls of an embedded client whose caller has arrays on the engine's own GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from tensorwire.arguments import MAX_RANK, WIRE_DTYPES, OnDevice, check_numbers, exportable
from tensorwire.call import Arguments, Call, Input, Result
from tensorwire.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from tensorwire_server.backends.cuda.backend import CudaBackend
from tensorwire_server.core.cancellation import Cancellation
from tensorwire_server.core.parts import DevicePart
from tensorwire_server.engine.engine import Engine, public_error
from tensorwire_server.ops import registry


@dataclass(slots=True)
class DeviceCall(Call):
    """It runs on its caller's stream, and its results stay on the device."""

    stream: Any = None

    def run(self, engine: Engine, cancellation: Cancellation) -> Result:
        with cast(CudaBackend, engine.backend).on_stream(self.stream):
            return engine.run(self, cancellation)


def adopted(call: Call, backend: CudaBackend) -> Call:
    """With each `OnDevice` input as an operand. The first one's library names the stream.

    Stored tensors and collections are on the host, so a call that is only about them takes a copy.
    """
    inputs = call.inputs.copy()
    slots = [slot for slot, value in enumerate(inputs) if type(value) is OnDevice]
    try:
        stream = backend.callers_stream(inputs[slots[0]].stream)
    except FailedPreconditionError as error:
        raise public_error(call.name, error) from None
    for slot in slots:
        inputs[slot] = DevicePart(_read(call, slot, backend, stream), backend)
    if call.name == "pipeline" or call.name in registry.planners():
        return DeviceCall(call.name, call.steps, inputs, call.wanted, stream=stream)
    with backend.on_stream(stream):
        for slot in slots:
            inputs[slot] = inputs[slot].read()
    return replace(call, inputs=inputs)


def _read(call: Call, slot: int, backend: CudaBackend, stream: Any) -> Any:
    """Refuses what the client refuses of a host array."""
    given = call.inputs[slot].array
    try:
        array = backend.adopt(exportable(given), stream)
    except ResourceExhaustedError as error:
        raise public_error(call.name, error) from None
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        fault = f"cannot be read as a tensor: {error}"
        raise InvalidArgumentError(f"{call.label}: {_name(call, slot)} {fault}") from error
    if array.dtype not in WIRE_DTYPES:
        check_numbers(call.label, _name(call, slot), given, array)
    if array.ndim > MAX_RANK:
        fault = f"may have at most {MAX_RANK} axes, got {array.ndim}"
        raise InvalidArgumentError(f"{call.label}: {_name(call, slot)} {fault}")
    return array


def _name(call: Call, slot: int) -> str:
    """Of the first argument that is this input."""

    def names(arguments: Arguments) -> Iterator[str]:
        for name, value in arguments:
            if isinstance(value, Arguments):
                yield from names(value)
            elif isinstance(value, Input) and value.number == slot:
                yield name

    return next(name for step in call.steps for name in names(step.arguments))
