"""Reads a reply, whether it comes as one message or as a stream."""

import dataclasses
from typing import Any

import numpy as np
from google.protobuf.message import Message

from tensorwire.call import Call, Result
from tensorwire.errors import FailedPreconditionError
from tensorwire.options import Progress
from tensorwire.results import Array, ServerInfo, StoredTensor
from tensorwire.v1 import collection_pb2, compute_pb2, store_pb2
from tensorwire.v1.tensor_pb2 import Tensor
from tensorwire.wire import chunks, tensors
from tensorwire.wire.rows import collection_info, read_rows
from tensorwire.wire.schema import METHODS, OPS

_STEP_RESULT = compute_pb2.StepResult.DESCRIPTOR
_GIVE_ONLY_TENSORS = {*OPS, "get"}


class Reply:
    """Collects the messages of one reply, and the tensors in them by the names of their fields.

    In a pipeline's results, the name has the result's place in front, as in ``"0.tensor"``.
    That of packed rows has their field's, as in ``"rows.packed"``.
    It passes over what a newer server may add: fields, their streams, and kinds of message.
    """

    def __init__(self, kind: type[Message], progress: Progress | None = None) -> None:
        self.messages: list[Any] = []
        self.tensors: dict[str, Array] = {}
        self._kind = kind
        self._has_chunks = "chunk" in kind.DESCRIPTOR.fields_by_name
        # It follows the op's work on Run, and otherwise the download.
        self._progress, self._is_of_run = progress, kind is compute_pb2.RunResponse
        self._assembler: chunks.Assembler | None = None

    def add(self, data: bytes) -> None:
        if self._has_chunks and (chunk := chunks.peek(data)):
            self._add_chunk(*chunk)
        else:
            self._add_message(self._kind.FromString(data))
        if self._progress is not None and self.tensors and not self._is_of_run:
            total = sum(array.nbytes for array in self.tensors.values())
            due = self._assembler.total - self._assembler.received if self._assembler else 0
            self._progress(total - due, total)

    def result(self, call: Call) -> Result:
        """Once all its messages have come."""
        if self._assembler is not None:
            self._assembler.finish()
        name, messages = call.name, self.messages
        if name in _GIVE_ONLY_TENSORS:
            return [self.tensors]
        if name == "list_tensors":
            return [{"tensors": [stored_tensor(t) for page in messages for t in page.tensors]}]
        if name == "list_collections":
            return [{"collections": [collection_info(page.info) for page in messages]}]
        (body,) = messages
        if self._kind is not METHODS[name].response:
            body = getattr(body, name)
        if name == "pipeline":
            return self._of_pipeline(body, len(call.steps))
        if name == "get_server_info":
            fields = [getattr(body, field.name) for field in dataclasses.fields(ServerInfo)]
            return [{"info": ServerInfo(*fields)}]
        if name in ("count_rows", "update_rows", "delete_rows"):
            return [{"count": body.count}]
        return [{field.name: self._output(field.name, value) for field, value in body.ListFields()}]

    def _of_pipeline(self, body: compute_pb2.PipelineResponse, steps: int) -> Result:
        result: Result = [{} for _ in range(steps)]
        for place, each in enumerate(body.results):
            result[each.output.step][each.output.name] = (
                stored_tensor(each.stored)
                if each.HasField("stored")
                else self.tensors.get(f"{place}.tensor")
            )
        return result

    def _output(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.tensors[name]
        if isinstance(value, store_pb2.StoredTensor):
            return stored_tensor(value)
        if isinstance(value, collection_pb2.CollectionInfo):
            return collection_info(value)
        if value.HasField("packed"):
            value = collection_pb2.Rows.FromString(self.tensors.pop(f"{name}.packed").tobytes())
        return read_rows(value)

    def _add_message(self, message: Any) -> None:
        if self._has_chunks and message.HasField("chunk"):
            self._add_chunk(message.chunk.stream_id, message.chunk.data)
        elif self._progress is not None and self._is_of_run and message.HasField("progress"):
            self._progress(message.progress.done, message.progress.total)
        elif not self._has_chunks or message.WhichOneof("part"):
            self.messages.append(message)
            if streamed := self._read_tensors(message):
                self._assembler = chunks.Assembler(streamed)

    def _add_chunk(self, stream_id: int, data: bytes | memoryview) -> None:
        if self._assembler is not None and stream_id in self._assembler.declared:
            self._assembler.add(stream_id, data)

    def _read_tensors(self, message: Message, prefix: str = "") -> dict[int, Array]:
        """Gives those that are still to be filled, by stream id."""
        streamed = {}
        for field, value in message.ListFields():
            if isinstance(value, Tensor):
                if value.dtype not in tensors.DTYPES:
                    raise FailedPreconditionError(
                        f"the server's {field.name} has the data type {value.dtype}, which this "
                        "client does not know; upgrade the package tensorwire"
                    )
                spec = tensors.read_spec(field.name, value)
                if value.stream_id:
                    self.tensors[prefix + field.name] = streamed[value.stream_id] = np.empty(*spec)
                else:
                    self.tensors[prefix + field.name] = tensors.read_inline(
                        field.name, value, *spec
                    )
            elif isinstance(value, collection_pb2.Rows):
                if value.HasField("packed"):
                    streamed |= self._read_tensors(value, f"{field.name}.")
            elif isinstance(value, Message):
                streamed |= self._read_tensors(value)
            elif field.message_type is _STEP_RESULT:
                for place, result in enumerate(value):
                    streamed |= self._read_tensors(result, f"{place}.")
        return streamed


def stored_tensor(message: store_pb2.StoredTensor) -> StoredTensor:
    """A type that only a newer server knows is ``void``. Its name still works as an argument."""
    shape, dtype = tuple(message.shape), tensors.DTYPES.get(message.dtype, np.dtype(np.void))
    return StoredTensor(message.name, shape, dtype, message.persistent, message.version)
