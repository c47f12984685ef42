"""Records a pipeline's steps, builds its request, and reads its reply. Nothing here does I/O."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorwire.arguments import Fields, Input, TensorLike, resolve, stored_name
from tensorwire.errors import InvalidArgumentError
from tensorwire.methods.pipeline_ops import PipelineOps
from tensorwire.results import Array, StoredTensor
from tensorwire.v1.compute_pb2 import Step
from tensorwire.values import Deferred, Value
from tensorwire.wire.replies import Reply, stored_tensor
from tensorwire.wire.requests import Request, identity
from tensorwire.wire.schema import MAX_STEPS, METHODS, OPS


class Steps(PipelineOps):
    """The client's ops, reads and writes, each of which records a step.

    Every read, ``stat`` and ``if_version`` sees the store as it was before any of the writes.
    """

    def __init__(self) -> None:
        self.ops: list[str] = []
        self._steps: list[bytes] = []
        # Each array once, with its number, by the memory that it views.
        self._inputs: dict[Hashable, tuple[int, Array]] = {}

    def put(
        self,
        name: str | StoredTensor,
        tensor: TensorLike,
        *,
        persistent: bool | None = None,
        if_version: str | None = None,
    ) -> Deferred[StoredTensor]:
        """Stores ``tensor`` under ``name``, replacing what was there."""
        return self._on_store("put", name, if_version, tensor=Input(tensor), persistent=persistent)

    def append(
        self,
        name: str | StoredTensor,
        values: TensorLike,
        *,
        persistent: bool | None = None,
        if_version: str | None = None,
    ) -> Deferred[StoredTensor]:
        """Adds rows at the end, cast to the stored type, or creates a missing tensor."""
        rows = Input(values)
        return self._on_store("append", name, if_version, values=rows, persistent=persistent)

    def set_rows(
        self,
        name: str | StoredTensor,
        indices: TensorLike,
        values: TensorLike,
        *,
        if_version: str | None = None,
    ) -> Deferred[StoredTensor]:
        """Overwrites rows in place. Of repeated indices, the last wins."""
        rows = {"indices": Input(indices), "values": Input(values)}
        return self._on_store("set_rows", name, if_version, **rows)

    def add_to_rows(
        self,
        name: str | StoredTensor,
        indices: TensorLike,
        values: TensorLike,
        *,
        scale: float = 1.0,
        if_version: str | None = None,
    ) -> Deferred[StoredTensor]:
        """Adds ``scale * values`` to rows in place. Repeated indices add up."""
        rows = {"indices": Input(indices), "values": Input(values)}
        return self._on_store("add_to_rows", name, if_version, scale=scale, **rows)

    def delete(self, name: str | StoredTensor, *, if_version: str | None = None) -> Deferred[None]:
        """Removes a tensor. A missing name is fine."""
        return Deferred(self, self._on_store("delete", name, if_version).step, "")

    def stat(self, name: str | StoredTensor) -> Deferred[StoredTensor]:
        """A stored tensor's description."""
        return self._on_store("stat", name)

    def get(self, name: str | StoredTensor, *, indices: TensorLike | None = None) -> Value:
        """A stored tensor, or its rows ``indices``."""
        return Value(self, self._on_store("get", name, indices=Input(indices)).step, "tensor")

    def _on_store(
        self, op: str, name: str | StoredTensor, if_version: str | None = None, /, **fields: Any
    ) -> Deferred[Any]:
        step = self._record(op, {"name": stored_name(name), "if_version": if_version, **fields})
        return Deferred(self, step, "stored")

    def _compute(self, op: str, /, **fields: Any) -> dict[str, Value]:
        step = self._record(op, fields)
        return {name: Value(self, step, name) for name in _outputs(op)}

    def _record(self, op: str, fields: Fields) -> int:
        number = len(self.ops)
        label = f"pipeline: step {number} ({op})"
        if number == MAX_STEPS:
            raise InvalidArgumentError(f"{label}: a pipeline may have at most {MAX_STEPS} steps")
        known = dict(self._inputs)
        fields = _as_inputs(resolve(op, self._as_references(label, fields), label), known)
        step = {"op": {op: fields}} if op in OPS else {op: fields}
        self._steps.append(Request(label, Step, step).header)
        self.ops.append(op)
        self._inputs = known  # Only now, so that a refused step leaves nothing to be sent.
        return number

    def _as_references(self, label: str, fields: Fields) -> Fields:
        """``fields`` with each `Value`, at any depth, as the fields of an ``Operand``."""
        result = dict(fields)
        for name, field in fields.items():
            if isinstance(field, dict):
                result[name] = self._as_references(label, field)
            elif isinstance(field, Input) and isinstance(value := field.value, Deferred):
                self._check_own(f"{label}: {name}", value)
                if not isinstance(value, Value):
                    raise InvalidArgumentError(
                        f"{label}: {name} must be a tensor, got what step {value.step} "
                        f"({self.ops[value.step]}) gives; pass the Value that was stored"
                    )
                result[name] = {"output": {"step": value.step, "name": value.name}}
        return result

    def _check_own(self, label: str, output: Deferred[Any]) -> None:
        if output.pipeline is not self:
            raise InvalidArgumentError(f"{label} is {output!r} of another pipeline")

    def _request(self, wanted: Sequence[Any]) -> Fields:
        """The fields of a ``PipelineRequest``."""
        outputs = dict.fromkeys(output for each in wanted for output in self._asked(each))
        return {
            "inputs": [array for _, array in self._inputs.values()],
            "steps": self._steps,
            "wanted": [{"step": step, "name": name} for step, name in outputs],
        }

    def _asked(self, wanted: Any) -> Iterator[tuple[int, str]]:
        outputs = [wanted] if isinstance(wanted, Deferred) else _members(wanted).values()
        if not outputs or not all(isinstance(output, Deferred) for output in outputs):
            raise InvalidArgumentError(
                f"pipeline: run takes what the pipeline's steps gave, got {wanted!r:.200}"
            )
        for output in outputs:
            self._check_own("pipeline: an argument of run", output)
            # Of a whole result, only the server knows which fields it will have.
            whole = output is not wanted and {o.step for o in outputs} == {output.step}
            yield output.step, "" if whole else output.name

    def _answer(self, wanted: Sequence[Any], reply: Reply) -> Any:
        message = reply.messages[0]
        found: dict[tuple[int, str], Any] = {}
        for place, result in enumerate(getattr(message, "pipeline", message).results):
            found[result.output.step, result.output.name] = (
                stored_tensor(result.stored)
                if result.HasField("stored")
                else reply.tensors.get(f"{place}.tensor")
            )

        def answer(each: Any) -> Any:
            if isinstance(each, Deferred):
                return found.get((each.step, each.name))
            members = {name: answer(value) for name, value in _members(each).items()}
            # A `Quantized` has more than its members, which `_replace` keeps.
            return getattr(each, "_replace", type(each))(**members)

        answers = tuple(map(answer, wanted))
        return answers if len(answers) > 1 else answers[0] if answers else None


def _outputs(op: str) -> list[str]:
    return list(METHODS[op].response.DESCRIPTOR.fields_by_name)


def _members(result: Any) -> dict[str, Any]:
    """The fields of one of the ops' result types."""
    if dataclasses.is_dataclass(result):
        return vars(result)
    return {name: getattr(result, name) for name in getattr(result, "_fields", ())}


def _as_inputs(fields: Fields, inputs: dict[Hashable, tuple[int, Array]]) -> Fields:
    """``fields`` with each array, at any depth, as its number among ``inputs``."""
    result = dict(fields)
    for name, field in fields.items():
        if isinstance(field, dict):
            result[name] = _as_inputs(field, inputs)
        elif isinstance(field, np.ndarray):
            result[name] = {"input": inputs.setdefault(identity(field), (len(inputs), field))[0]}
    return result
