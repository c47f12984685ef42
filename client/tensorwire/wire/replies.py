"""Reads a reply, whether it comes as one message or as a stream."""

from typing import Any

import numpy as np
from google.protobuf.message import Message

from tensorwire.results import Array, StoredTensor
from tensorwire.v1 import store_pb2
from tensorwire.v1.tensor_pb2 import Tensor
from tensorwire.wire import chunks, tensors
from tensorwire.wire.requests import Progress


class Reply:
    """Collects the messages of one reply, and the tensors in them by the names of their fields."""

    def __init__(self, kind: type[Message], progress: Progress | None = None) -> None:
        self.messages: list[Any] = []
        self.tensors: dict[str, Array] = {}
        self._kind = kind
        self._progress = progress
        self._assembler: chunks.Assembler | None = None

    def add(self, data: bytes) -> None:
        if self._assembler is not None:
            self._assembler.add(*(chunks.peek(data) or self._parse_chunk(data)))
        else:
            self.messages.append(self._kind.FromString(data))
            if streamed := self._read_tensors(self.messages[-1]):
                self._assembler = chunks.Assembler(streamed)
        if self._progress is not None:
            total = sum(array.nbytes for array in self.tensors.values())
            due = self._assembler.total - self._assembler.received if self._assembler else 0
            self._progress(total - due, total)

    def finish(self) -> None:
        if self._assembler is not None:
            self._assembler.finish()

    def _parse_chunk(self, data: bytes) -> tuple[int, bytes]:
        message: Any = self._kind.FromString(data)
        return message.chunk.stream_id, message.chunk.data

    def _read_tensors(self, message: Message) -> dict[int, Array]:
        """Gives those that are still to be filled, by stream id."""
        streamed = {}
        for field, value in message.ListFields():
            if isinstance(value, Tensor):
                spec = tensors.read_spec(field.name, value)
                if value.stream_id:
                    self.tensors[field.name] = streamed[value.stream_id] = np.empty(*spec)
                else:
                    self.tensors[field.name] = tensors.read_inline(field.name, value, *spec)
            elif isinstance(value, Message):
                streamed |= self._read_tensors(value)
        return streamed


def stored_tensor(message: store_pb2.StoredTensor) -> StoredTensor:
    shape, dtype = tuple(message.shape), tensors.DTYPES[message.dtype]
    return StoredTensor(message.name, shape, dtype, message.persistent, message.version)
