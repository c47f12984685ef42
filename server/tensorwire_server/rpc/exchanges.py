"""One call's messages, in the two forms that the engine's `Exchange` takes: unary and streamed."""

import asyncio
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any

import grpc
import numpy as np

from tensorwire.errors import DeadlineExceededError, Reason, ResourceExhaustedError
from tensorwire.results import StoredTensor
from tensorwire.wire import chunks, tensors
from tensorwire.wire.schema import ADMITTED_HEADER, COLLECTION_SERVICE, Method
from tensorwire.wire.tensors import malformed
from tensorwire_server.collection.answer import Answer
from tensorwire_server.core import mappings
from tensorwire_server.core.caller import Caller
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.core.waiting import outlast
from tensorwire_server.engine.exchange import Blocks, Output, Result, Timing
from tensorwire_server.rpc.decoding import Decoded
from tensorwire_server.rpc.parsing import parse, refuse_unknown_fields
from tensorwire_server.settings import Settings

# A bound on what a tensor takes in a message beyond its elements: tags, lengths and 32 extents.
_TENSOR_OVERHEAD = 384
# A streamed reply cannot split `values`, so they must fit what any client accepts by default.
_USUAL_MESSAGE_BYTES = 4 << 20
# A cancelled upload first looks like one that ended short. Waiting this long for the cancellation
# keeps it from being counted as a malformed request.
_CANCELLATION_LAG_SECONDS = 0.005
# While others wait for memory, an upload must move this much in each stall timeout. A download
# always must, as that is one of its chunks.
_LEAST_PROGRESS_BYTES = chunks.CHUNK_BYTES
_ANYONE = Caller()


def describe(message: Any, stored: StoredTensor) -> None:
    message.name, message.version = stored.name, stored.version
    message.dtype, message.persistent = tensors.DATA_TYPES[stored.dtype], stored.persistent
    message.shape.extend(stored.shape)


class Call(Decoded, ABC):
    """What both forms share: messages in and out, each within the stall timeout."""

    def __init__(self, method: Method, context: Any, settings: Settings) -> None:
        super().__init__()
        self.method = method
        # For errors and metrics. A Run call takes the name of its op.
        self.name = method.name
        self.caller = _ANYONE
        self.timing = Timing()
        self.is_contended: Callable[[], bool] = bool
        self.bytes_in = self.bytes_out = 0
        # The reply, unless that is a stream.
        self.response: Any = method.response()
        self._context = context
        self._settings = settings

    async def read(self) -> bytes | None:
        data = await self._in_time(self._context.read(), "sent nothing, nor ended its stream,")
        if data is grpc.aio.EOF:
            return None
        self.bytes_in += len(data)
        return bytes(data)

    async def write(self, data: bytes) -> None:
        self.bytes_out += len(data)
        await self._in_time(self._context.write(data), "read nothing")

    @abstractmethod
    def expect(self, outputs: Collection[Spec | Array]) -> None:
        """Refuses outputs that the reply could not carry."""

    async def receive_pieces(self) -> AsyncIterator[bytes | memoryview]:
        for operand in () if self.streamed else self.sent:
            yield operand.host.astype(operand.dtype.newbyteorder("<"), copy=False).tobytes()

    async def send(self, results: Mapping[Output, Result]) -> None:
        """Fills the response. If that is a stream, sends it and then the chunks of its tensors."""
        body = getattr(self.response, self.name) if self.method.carries_others else self.response
        body.SetInParent()
        found: list[tuple[Any, Array | Blocks]] = []
        rows: list[Spec] = []
        for output, result in results.items():
            if isinstance(result, Answer):
                found += await self._fill(body, result)
                rows.append(Spec((body.ByteSize() // 8,), np.dtype(np.float64)))
            elif isinstance(result, StoredTensor):
                describe(self._place(body, output, "stored"), result)
            else:
                found.append((self._place(body, output, "tensor"), result))
        self.expect([*rows, *(tensor for _, tensor in found)])
        size = sum([tensor.nbytes for _, tensor in found])
        inline = not self._streams_tensors or size <= tensors.INLINE_BYTES
        following: list[Array | Blocks] = []
        for message, tensor in found:
            if inline:
                write = tensors.write_values if self.reply_as_values else tensors.write_data
                write(message, await _whole(tensor))
            else:
                following.append(tensor)
                tensors.describe(message, tensor)
                message.stream_id = len(following)
        if self.method.streams_reply:
            await self.write(self.response.SerializeToString())
        for stream_id, tensor in enumerate(following, 1):
            async for block in _blocks(tensor):
                for data, _ in chunks.encode(stream_id, block):
                    await self.write(data)

    @property
    def _streams_tensors(self) -> bool:
        return self.method.streams_reply and not self.reply_as_values

    def _place(self, body: Any, output: Output, kind: str) -> Any:
        if self.name == "pipeline":
            return getattr(body.results.add(output=output._asdict()), kind)
        return getattr(body, output.name)

    async def _fill(self, body: Any, answer: Answer) -> list[tuple[Any, Array]]:
        from tensorwire_server.rpc.collections import fill

        work = functools.partial(fill, body, answer, self._streams_tensors)
        if answer.row_bytes <= tensors.INLINE_BYTES:
            return work()
        return await outlast(asyncio.get_running_loop().run_in_executor(None, work))

    async def _first_message(self) -> Any:
        data = await self.read()
        if data is None:
            raise malformed("a call must have a request, got an empty stream")
        return parse(self.method.request, data)

    async def _in_time(self, step: Awaitable[Any], failing: str) -> Any:
        try:
            async with asyncio.timeout(self._settings.stall_timeout or None):
                return await step
        except TimeoutError:
            raise self._stalled(failing) from None

    def _stalled(self, failing: str) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"the client {failing} for {self._settings.stall_timeout:g} seconds",
            Reason.STREAM_STALLED,
        )

    def _check_fits(self, outputs: Collection[Spec | Array], limit: int, remedy: str) -> None:
        sizes = (8 * t.size if self.reply_as_values else t.nbytes for t in outputs)
        size = sum(sizes) + _TENSOR_OVERHEAD * len(outputs)
        if size > limit:
            raise ResourceExhaustedError(
                f"the result takes {size:,} bytes, and a message may have {limit:,}; {remedy}",
                Reason.RESULT_TOO_LARGE,
            )


class UnaryCall(Call):
    """A request of one message."""

    async def open(self) -> None:
        self.decode(self.name, await self._first_message())
        if self.bytes_in > self._settings.max_message_size:
            raise ResourceExhaustedError(
                f"the request takes {self.bytes_in:,} bytes, and a message may have "
                f"{self._settings.max_message_size:,}; {self._remedy}",
                Reason.REQUEST_TOO_LARGE,
            )
        if self.streamed:
            raise malformed("a stream_id belongs in a streamed call, such as Run")

    def expect(self, outputs: Collection[Spec | Array]) -> None:
        self._check_fits(outputs, self._settings.max_message_size, self._remedy)

    async def receive(self) -> None:
        """The operands came with the request."""

    @property
    def _remedy(self) -> str:
        return "call StreamRows" if self.method.service == COLLECTION_SERVICE else "call Run"


class StreamedCall(Call):
    """A request of a header and then chunks."""

    async def open(self) -> None:
        message = await self._first_message()
        part = message.WhichOneof("part")
        if part in (None, "chunk"):
            raise malformed(f"a stream must start with a request, got {part or 'an empty message'}")
        if self.method.carries_others:
            self.name = part
        self.decode(self.name, getattr(message, part))

    def expect(self, outputs: Collection[Spec | Array]) -> None:
        if self.reply_as_values:
            limit = max(self._settings.max_message_size, _USUAL_MESSAGE_BYTES)
            self._check_fits(outputs, limit, "leave out reply_as_values")

    async def receive(self) -> None:
        for operand in self.streamed.values():
            operand.hold(mappings.empty(operand))
        assembler = chunks.Assembler({key: item.host for key, item in self.streamed.items()})
        async for stream_id, data in self._chunks():
            assembler.add(stream_id, data)
        await _finish(assembler)

    async def receive_pieces(self) -> AsyncIterator[bytes | memoryview]:
        tally = chunks.Tally(self.streamed)
        async for stream_id, data in self._chunks():
            tally.count(stream_id, len(data))
            yield data
        await _finish(tally)
        async for data in super().receive_pieces():
            yield data

    async def _chunks(self) -> AsyncIterator[tuple[int, bytes | memoryview]]:
        if self.streamed:
            await self._context.send_initial_metadata(((ADMITTED_HEADER, "1"),))
        patience = self._settings.stall_timeout
        since, counted = time.monotonic(), self.bytes_in
        while (data := await self.read()) is not None:
            if self.bytes_in - counted >= _LEAST_PROGRESS_BYTES:
                since, counted = time.monotonic(), self.bytes_in
            elif 0 < patience < time.monotonic() - since and self.is_contended():
                raise self._stalled("kept other calls waiting for memory, and sent under 1 MiB")
            yield chunks.peek(data) or self._parse_chunk(data)
        # gRPC reports a cancellation first as the stream's end, and right after as what it is.
        # A second read waits in line behind that report, so a cancelled write goes no further.
        await self.read()

    def _parse_chunk(self, data: bytes) -> tuple[int, bytes]:
        message = parse(self.method.request, data)
        if (part := message.WhichOneof("part")) != "chunk":
            raise malformed(f"only chunks may follow the request, got {part or 'an empty message'}")
        refuse_unknown_fields(message.chunk)
        return message.chunk.stream_id, message.chunk.data


async def _finish(tally: chunks.Tally) -> None:
    if tally.received < tally.total:
        await asyncio.sleep(_CANCELLATION_LAG_SECONDS)
    tally.finish()


async def _blocks(tensor: Array | Blocks) -> AsyncIterator[Array]:
    if isinstance(tensor, Blocks):
        async for block in tensor.blocks:
            yield block
    else:
        yield tensor


async def _whole(tensor: Array | Blocks) -> Array:
    if not isinstance(tensor, Blocks):
        return tensor
    flat = [block.reshape(-1) async for block in tensor.blocks]
    return np.concatenate([np.empty(0, tensor.dtype), *flat]).reshape(tensor.shape)
