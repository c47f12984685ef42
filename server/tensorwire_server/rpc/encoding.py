"""Writes the engine's result as the messages of a reply."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorwire.call import Result
from tensorwire.results import ServerInfo, StoredTensor
from tensorwire.wire import chunks, tensors
from tensorwire.wire.schema import Method
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.engine.reads import Blocks

# Even with the longest names and shapes, this many fit a message.
TENSORS_PER_PAGE = 2000


class Reply:
    """The response is filled at once but for its tensors' elements, so that its size is known."""

    def __init__(self, method: Method, name: str, result: Result, as_values: bool) -> None:
        self._method, self._as_values = method, as_values
        self._response: Any = method.response()
        # For a listing, the responses in its place.
        self._pages: Iterator[Any] | None = None
        # Each tensor, with the message that is to hold it.
        self._tensors: list[tuple[Any, Array | Blocks]] = []
        # What counts towards the limit on a message.
        self.specs: list[Spec | Array] = []
        body: Any = getattr(self._response, name) if method.carries_others else self._response
        body.SetInParent()
        for step, outputs in enumerate(result):
            for output, value in outputs.items():
                if name == "pipeline":
                    kind = "stored" if isinstance(value, StoredTensor) else "tensor"
                    self._fill(body.results.add(output={"step": step, "name": output}), kind, value)
                else:
                    self._fill(body, output, value)

    def messages(self) -> Iterator[bytes]:
        """The response and, if its tensors are large and it is a stream, their chunks."""
        if self._pages is not None:
            yield from (page.SerializeToString() for page in self._pages)
            return
        if (
            self._streams_tensors
            and sum([t.nbytes for _, t in self._tensors]) > tensors.INLINE_BYTES
        ):
            yield from self._streamed()
            return
        write = tensors.write_values if self._as_values else tensors.write_data
        for message, tensor in self._tensors:
            write(message, tensor.whole() if isinstance(tensor, Blocks) else tensor)
        yield self._response.SerializeToString()

    @property
    def _streams_tensors(self) -> bool:
        return self._method.streams_reply and not self._as_values

    def _streamed(self) -> Iterator[bytes]:
        for stream_id, (message, tensor) in enumerate(self._tensors, 1):
            tensors.describe(message, tensor)
            message.stream_id = stream_id
        yield self._response.SerializeToString()
        for stream_id, (_, tensor) in enumerate(self._tensors, 1):
            for block in tensor.blocks if isinstance(tensor, Blocks) else [tensor]:
                yield from (data for data, _ in chunks.encode(stream_id, block))

    def _fill(self, body: Any, field: str, value: Any) -> None:
        if isinstance(value, np.ndarray | Blocks):
            self._tensors.append((getattr(body, field), value))
            self.specs.append(value)
        elif isinstance(value, StoredTensor):
            _describe(getattr(body, field), value)
        elif isinstance(value, int):
            setattr(body, field, value)
        elif isinstance(value, ServerInfo):
            self._response = self._method.response(**dataclasses.asdict(value))
        elif field == "tensors":
            self._pages = self._tensor_pages(value)
        else:
            self._fill_for_collection(body, field, value)

    def _fill_for_collection(self, body: Any, field: str, value: Any) -> None:
        from tensorwire_server.rpc import collections  # With it comes Arrow, which takes a while.

        if field == "collections":
            self._pages = collections.pages(value)
        elif field == "info":
            collections.describe(body.info, value)
        elif self._streams_tensors and value.wire_bytes > tensors.INLINE_BYTES:
            self._fill(getattr(body, field), "packed", collections.packed(value))
        else:
            collections.write_rows(message := getattr(body, field), value)
            self.specs.append(Spec((message.ByteSize() // 8,), np.dtype(np.float64)))

    def _tensor_pages(self, listed: list[StoredTensor]) -> Iterator[Any]:
        for start in range(0, len(listed), TENSORS_PER_PAGE):
            page: Any = self._method.response()
            for stored in listed[start : start + TENSORS_PER_PAGE]:
                _describe(page.tensors.add(), stored)
            yield page


def _describe(message: Any, stored: StoredTensor) -> None:
    message.name, message.version = stored.name, stored.version
    message.dtype, message.persistent = tensors.DATA_TYPES[stored.dtype], stored.persistent
    message.shape.extend(stored.shape)
