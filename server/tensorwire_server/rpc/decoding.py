"""Reads any request into a `Call`, by its descriptor, and refuses what it does not know."""

import functools
from collections.abc import Sized
from typing import Any

from google.protobuf.message import Message

from tensorwire.arguments import Number
from tensorwire.call import MAX_STEPS, Arguments, Call, Input, Output, Step, Stored
from tensorwire.errors import InvalidArgumentError, TensorwireError
from tensorwire.v1 import collection_pb2, compute_pb2, tensor_pb2
from tensorwire.wire import tensors
from tensorwire.wire.schema import enum_words
from tensorwire.wire.tensors import malformed
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Array
from tensorwire_server.engine.planner import name_step
from tensorwire_server.rpc.parsing import refuse_unknown_fields

# The most entries of a list of names or numbers, and of a pipeline's inputs and wanted outputs.
_MAX_LISTED = 4096
_OF_COLLECTIONS = (collection_pb2.Rows, collection_pb2.Filter, collection_pb2.Column)


@functools.cache
def _zero_defaults(descriptor: Any) -> dict[str, Any]:
    """Protobuf leaves out a plain number that is 0, yet ``radius=0`` is as good as any other."""
    plain = [field for field in descriptor.fields if not (field.has_presence or field.enum_type)]
    numbers = {f.name: f.default_value for f in plain if isinstance(f.default_value, int | float)}
    numbers.pop("reply_as_values", None)
    return numbers


class Decoded:
    """A request as a `Call`. An input whose bytes are still to come is an `Operand`."""

    def __init__(self, name: str, request: Any) -> None:
        self.reply_as_values: bool = getattr(request, "reply_as_values", False)
        # The numbers of the inputs that are still to come, by stream id.
        self.streamed: dict[int, int] = {}
        self._inputs: list[Any] = []
        self._steps: list[Step] = []
        # A pipeline's own inputs.
        self._listed: list[Input] | None = None
        # A collection's packed rows, by the number of their input.
        self._packed: dict[int, Any] = {}
        if name == "pipeline":
            wanted = self._pipeline(request)
            self.call = Call(name, tuple(self._steps), self._inputs, wanted, owns_arrays=True)
        else:
            step = Step(name, self._message(request))
            self.call = Call(name, (step,), self._inputs, owns_arrays=True)

    def arrived(self, stream_id: int, array: Array) -> None:
        self._inputs[number := self.streamed[stream_id]] = array
        if number in self._packed:
            self._packed.pop(number).arrived(array)

    def _pipeline(self, request: compute_pb2.PipelineRequest) -> tuple[Output, ...]:
        refuse_unknown_fields(request)
        for field, limit in (
            ("steps", MAX_STEPS),
            ("inputs", _MAX_LISTED),
            ("wanted", _MAX_LISTED),
        ):
            _check_length(field, getattr(request, field), limit)
        self._listed = [self._sent(f"input {i}", each) for i, each in enumerate(request.inputs)]
        for number, message in enumerate(request.steps):
            op = "unknown"
            try:
                op, body = _chosen(message, "kind")
                if op == "op":
                    op, body = _chosen(body, "part")
                if op in ("chunk", "pipeline"):
                    raise malformed("a step must be an op, a read or a write")
                if getattr(body, "reply_as_values", False):
                    raise malformed("reply_as_values belongs to the pipeline, not to a step")
                self._steps.append(Step(op, self._message(body)))
            except TensorwireError as error:
                name_step(error, number, op)
                raise
        return tuple(self._output("wanted", output) for output in request.wanted)

    def _message(self, message: Message) -> Arguments:
        refuse_unknown_fields(message)
        fields = _zero_defaults(message.DESCRIPTOR).copy()
        for field, value in message.ListFields():
            if field.name != "reply_as_values":
                fields[field.name] = self._value(field, value)
        return Arguments(fields.items())

    def _value(self, field: Any, value: Any) -> Any:
        if isinstance(value, tensor_pb2.Operand):
            return self._operand(field.name, value)
        if isinstance(value, _OF_COLLECTIONS):
            return self._input(self._of_collection(field.name, value))
        if field.message_type is collection_pb2.Field.DESCRIPTOR:
            from tensorwire_server.rpc.collections import declarations

            return declarations(value)
        if field.message_type is collection_pb2.Boost.DESCRIPTOR:
            from tensorwire_server.rpc.collections import boosts

            return self._input(boosts(value))
        if isinstance(value, Message):
            return self._message(value)
        if field.enum_type is not None:
            if value not in enum_words(field.enum_type):
                raise malformed(f"{field.name} must be a known {field.enum_type.name}, got {value}")
            return enum_words(field.enum_type)[value]
        if isinstance(value, float):
            return value + 0.0  # As in `as_arguments`.
        if isinstance(value, str | int):
            return value
        _check_length(field.name, value, _MAX_LISTED)
        return tuple(value)

    def _of_collection(self, name: str, message: Any) -> Any:
        from tensorwire_server.rpc import collections  # With it comes Arrow, which takes a while.

        if isinstance(message, collection_pb2.Filter):
            return collections.where(message)
        if isinstance(message, collection_pb2.Column):
            return collections.column(name, message)
        if not message.HasField("packed"):
            return collections.rows(name, message)
        number = self._sent(name, message.packed).number
        rows = collections.PackedRows(name, message, self._inputs[number])
        if number in self.streamed.values():
            self._packed[number] = rows
        return rows

    def _operand(self, name: str, message: tensor_pb2.Operand) -> Input | Output:
        refuse_unknown_fields(message)
        source = message.WhichOneof("source")
        if source == "tensor":
            return self._sent(name, message.tensor)
        if source == "stored":
            return self._input(Stored(message.stored))
        if source is None:
            raise malformed(f"{name} must have a tensor or the name of a stored one, got neither")
        if self._listed is None:
            raise malformed(f"{name} may be an {source} only in a pipeline")
        if source == "output":
            return self._output(name, message.output)
        if message.input >= len(self._listed):
            raise InvalidArgumentError(
                f"{name} must be one of the {len(self._listed)} inputs, got input {message.input}"
            )
        return self._listed[message.input]

    def _output(self, name: str, output: tensor_pb2.StepOutput) -> Output:
        refuse_unknown_fields(output)
        if output.step >= len(self._steps):
            raise InvalidArgumentError(
                f"{name} must come from one of the first {len(self._steps)} steps, "
                f"got step {output.step}"
            )
        return Output(output.step, output.name)

    def _sent(self, name: str, tensor: tensor_pb2.Tensor) -> Input:
        refuse_unknown_fields(tensor)
        shape, dtype = tensors.read_spec(name, tensor)
        if not tensor.stream_id:
            array = tensors.read_inline(name, tensor, shape, dtype)
            return self._input(array.view(Number) if tensor.weak else array)
        if tensor.data or tensor.values:
            raise malformed(f"{name} must have elements or a stream_id, got both")
        if tensor.stream_id not in self.streamed:
            self.streamed[tensor.stream_id] = len(self._inputs)
            return self._input(Operand(shape, dtype, weak=tensor.weak))
        first = self._inputs[number := self.streamed[tensor.stream_id]]
        if (first.shape, first.dtype, first.weak) != (shape, dtype, tensor.weak):
            raise malformed(f"{name} must be like the other tensor of stream {tensor.stream_id}")
        return Input(number)

    def _input(self, value: Any) -> Input:
        self._inputs.append(value)
        return Input(len(self._inputs) - 1)


def _check_length(name: str, entries: Sized, limit: int) -> None:
    if len(entries) > limit:
        raise InvalidArgumentError(
            f"{name} may have at most {limit:,} entries, got {len(entries):,}"
        )


def _chosen(message: Message, oneof: str) -> tuple[str, Any]:
    """The name and the value of the field that is set."""
    refuse_unknown_fields(message)
    if (name := message.WhichOneof(oneof)) is None:
        raise malformed("a step must be an op, a read or a write, got an empty message")
    return name, getattr(message, name)
