"""Reads any request into plain fields, by its descriptor, and refuses what it does not know."""

import functools
from typing import Any

from google.protobuf.message import Message

from tensorwire.errors import InvalidArgumentError
from tensorwire.v1 import collection_pb2, compute_pb2, tensor_pb2
from tensorwire.wire import tensors
from tensorwire.wire.schema import MAX_STEPS, enum_words
from tensorwire.wire.tensors import malformed
from tensorwire_server.core.operand import Operand
from tensorwire_server.engine.steps import ALL, Step
from tensorwire_server.rpc.parsing import refuse_unknown_fields
from tensorwire_server.store.names import check_name

# The most inputs that a pipeline may have, and the most outputs that it may want.
_MAX_LISTED = 4096
_OF_COLLECTIONS = (collection_pb2.Rows, collection_pb2.Filter, collection_pb2.Column)


@functools.cache
def _zero_defaults(descriptor: Any) -> dict[str, Any]:
    """Protobuf leaves out a plain number that is 0, yet ``radius=0`` is as good as any other."""
    plain = [field for field in descriptor.fields if not (field.has_presence or field.enum_type)]
    return {f.name: f.default_value for f in plain if isinstance(f.default_value, int | float)}


class Decoded:
    """A request as steps with plain fields, and the operands that come with it."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.sent: list[Operand] = []
        # Those of `sent` whose bytes are still to come, by stream id.
        self.streamed: dict[int, Operand] = {}
        self.reply_as_values = False
        self._inputs: list[Operand] = []

    def decode(self, name: str, request: Any) -> None:
        self.reply_as_values = getattr(request, "reply_as_values", False)
        if name == "pipeline":
            self._pipeline(request)
        else:
            self._add(Step(name, wanted={ALL}), request)

    def _pipeline(self, request: compute_pb2.PipelineRequest) -> None:
        refuse_unknown_fields(request)
        for field, limit in (
            ("steps", MAX_STEPS),
            ("inputs", _MAX_LISTED),
            ("wanted", _MAX_LISTED),
        ):
            if (count := len(getattr(request, field))) > limit:
                raise InvalidArgumentError(
                    f"{field} may have at most {limit:,} entries, got {count:,}"
                )
        self._inputs = [self._sent(f"input {i}", each) for i, each in enumerate(request.inputs)]
        for number, message in enumerate(request.steps):
            with (step := Step("unknown", number)):
                step.op, body = _chosen(message, "kind")
                if step.op == "op":
                    step.op, body = _chosen(body, "part")
                if step.op in ("chunk", "pipeline"):
                    raise malformed("a step must be an op, a read or a write")
                if getattr(body, "reply_as_values", False):
                    raise malformed("reply_as_values belongs to the pipeline, not to a step")
                self._add(step, body)
        for output in request.wanted:
            self._giver("wanted", output, len(self.steps)).wanted.add(output.name)

    def _add(self, step: Step, request: Message) -> None:
        self.steps.append(step)
        step.fields = self._message(request)
        step.fields.pop("reply_as_values", None)
        # Here, since the store itself also takes the names of a collection's tensors.
        for name in [each.stored for each in step.operands] + [getattr(request, "name", None)]:
            if name is not None:
                check_name(name)
        if hasattr(request, "collection"):
            step.collection = step.fields.pop("collection", "")

    def _message(self, message: Message) -> dict[str, Any]:
        refuse_unknown_fields(message)
        fields = dict(_zero_defaults(message.DESCRIPTOR))
        for field, value in message.ListFields():
            fields[field.name] = self._value(field, value)
        return fields

    def _value(self, field: Any, value: Any) -> Any:
        if isinstance(value, tensor_pb2.Operand):
            self.steps[-1].operands.append(operand := self._operand(field.name, value))
            return operand
        if isinstance(value, _OF_COLLECTIONS):
            return self._of_collection(field.name, value)
        if isinstance(value, Message):
            return self._message(value)
        if field.enum_type is not None:
            if value not in enum_words(field.enum_type):
                raise malformed(f"{field.name} must be a known {field.enum_type.name}, got {value}")
            return enum_words(field.enum_type)[value]
        return value if isinstance(value, str | int | float) else tuple(value)

    def _of_collection(self, name: str, message: Any) -> Any:
        from tensorwire_server.rpc import collections  # With it comes Arrow, which takes a while.

        if isinstance(message, collection_pb2.Filter):
            return collections.where(message)
        if isinstance(message, collection_pb2.Column):
            return collections.column(name, message)
        packed = self._sent(name, message.packed) if message.HasField("packed") else None
        if packed is not None:
            self.steps[-1].operands.append(packed)
        return collections.rows(name, message, packed)

    def _operand(self, name: str, message: tensor_pb2.Operand) -> Operand:
        refuse_unknown_fields(message)
        source = message.WhichOneof("source")
        if source == "stored":
            return Operand.named(message.stored)
        if source == "tensor":
            return self._sent(name, message.tensor)
        if source is None:
            raise malformed(f"{name} must have a tensor or the name of a stored one, got neither")
        if (number := self.steps[-1].number) is None:
            raise malformed(f"{name} may be an {source} only in a pipeline")
        if source == "output":
            passed_on = self._giver(name, message.output, number).passed_on
            return passed_on.setdefault(message.output.name, Operand.named())
        if message.input >= len(self._inputs):
            raise InvalidArgumentError(
                f"{name} must be one of the {len(self._inputs)} inputs, got input {message.input}"
            )
        return self._inputs[message.input]

    def _giver(self, name: str, output: tensor_pb2.StepOutput, before: int) -> Step:
        refuse_unknown_fields(output)
        if output.step >= before:
            raise InvalidArgumentError(
                f"{name} must come from one of the first {before} steps, got step {output.step}"
            )
        return self.steps[output.step]

    def _sent(self, name: str, tensor: tensor_pb2.Tensor) -> Operand:
        refuse_unknown_fields(tensor)
        operand = Operand(*tensors.read_spec(name, tensor), weak=tensor.weak)
        if not tensor.stream_id:
            operand.hold(tensors.read_inline(name, tensor, operand.shape, operand.dtype))
        elif tensor.data or tensor.values:
            raise malformed(f"{name} must have elements or a stream_id, got both")
        elif (first := self.streamed.setdefault(tensor.stream_id, operand)) is not operand:
            if (first.shape, first.dtype, first.weak) != (
                operand.shape,
                operand.dtype,
                operand.weak,
            ):
                raise malformed(
                    f"{name} must be like the other tensor of stream {tensor.stream_id}"
                )
            return first
        self.sent.append(operand)
        return operand


def _chosen(message: Message, oneof: str) -> tuple[str, Any]:
    """The name and the value of the field that is set."""
    refuse_unknown_fields(message)
    if (name := message.WhichOneof(oneof)) is None:
        raise malformed("a step must be an op, a read or a write, got an empty message")
    return name, getattr(message, name)
