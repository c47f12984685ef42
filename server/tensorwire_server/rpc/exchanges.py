"""One call's messages, in the two forms that the engine's `Exchange` takes: unary and streamed."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message

from tensorwire.errors import DeadlineExceededError, Reason, ResourceExhaustedError
from tensorwire.wire import chunks, tensors
from tensorwire.wire.schema import ADMITTED_HEADER, Method
from tensorwire.wire.tensors import malformed
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.engine.exchange import Timing
from tensorwire_server.rpc.decoding import Decoded, parse, refuse_unknown_fields
from tensorwire_server.settings import Settings

# A bound on what a tensor takes in a message beyond its elements: tags, lengths and 32 extents.
_TENSOR_OVERHEAD = 384
# A streamed reply cannot split `values`, so they must fit what any client accepts by default.
_USUAL_MESSAGE_BYTES = 4 << 20
# A cancelled upload first looks like one that ended short. Waiting this long for the cancellation
# keeps it from being counted as a malformed request.
_CANCELLATION_LAG_SECONDS = 0.005


class Call(Decoded):
    """What both forms share: messages in and out, each within the stall timeout."""

    def __init__(self, method: Method, context: Any, settings: Settings) -> None:
        super().__init__()
        self.method = method
        # For errors and metrics. A Run call takes the name of its op.
        self.name = method.name
        self.timing = Timing()
        self.bytes_in = self.bytes_out = 0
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

    async def _first_message(self) -> Any:
        data = await self.read()
        if data is None:
            raise malformed("a call must have a request, got an empty stream")
        return parse(self.method.request, data)

    async def _in_time(self, step: Awaitable[Any], failing: str) -> Any:
        seconds = self._settings.stall_timeout
        try:
            async with asyncio.timeout(seconds or None):
                return await step
        except TimeoutError:
            raise DeadlineExceededError(
                f"the client {failing} for {seconds:g} seconds", Reason.STREAM_STALLED
            ) from None

    def _check_fits(self, outputs: Mapping[str, Spec | Array], limit: int, remedy: str) -> None:
        sizes = (8 * t.size if self.reply_as_values else t.nbytes for t in outputs.values())
        size = sum(sizes) + _TENSOR_OVERHEAD * len(outputs)
        if size > limit:
            raise ResourceExhaustedError(
                f"the result takes {size:,} bytes, and a message may have {limit:,}; {remedy}",
                Reason.RESULT_TOO_LARGE,
            )

    def _write_inline(self, tensor: Any, array: Array) -> None:
        (tensors.write_values if self.reply_as_values else tensors.write_data)(tensor, array)


class UnaryCall(Call):
    """One message each way."""

    response: Message

    async def open(self) -> None:
        self.decode(await self._first_message())
        if self.bytes_in > self._settings.max_message_size:
            raise ResourceExhaustedError(
                f"the request takes {self.bytes_in:,} bytes, and a message may have "
                f"{self._settings.max_message_size:,}; call Run",
                Reason.REQUEST_TOO_LARGE,
            )
        if self.streamed:
            raise malformed("a stream_id belongs in a streamed call, such as Run")

    def expect(self, outputs: Mapping[str, Spec | Array]) -> None:
        self._check_fits(outputs, self._settings.max_message_size, "call Run")

    async def receive(self) -> None:
        """The operands came with the request."""

    async def send(self, outputs: Mapping[str, Array]) -> None:
        self.expect(outputs)
        self.response = self.method.response()
        for name, array in outputs.items():
            self._write_inline(getattr(self.response, name), array)


class StreamedCall(Call):
    """A header and then chunks."""

    async def open(self) -> None:
        message = await self._first_message()
        part = message.WhichOneof("part")
        if part in (None, "chunk"):
            raise malformed(f"a stream must start with a request, got {part or 'an empty message'}")
        if self.method.name == "run":
            self.name = part
        self.decode(getattr(message, part))

    def expect(self, outputs: Mapping[str, Spec | Array]) -> None:
        if self.reply_as_values:
            limit = max(self._settings.max_message_size, _USUAL_MESSAGE_BYTES)
            self._check_fits(outputs, limit, "leave out reply_as_values")

    async def receive(self) -> None:
        for operand in self.streamed.values():
            operand.hold(np.empty(operand.shape, operand.dtype))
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
        for operand in () if self.streamed else self.sent:
            yield operand.host.astype(operand.dtype.newbyteorder("<"), copy=False).tobytes()

    async def _chunks(self) -> AsyncIterator[tuple[int, bytes | memoryview]]:
        if self.streamed:
            await self._context.send_initial_metadata(((ADMITTED_HEADER, "1"),))
        while (data := await self.read()) is not None:
            yield chunks.peek(data) or self._parse_chunk(data)

    def _parse_chunk(self, data: bytes) -> tuple[int, bytes]:
        message = parse(self.method.request, data)
        if (part := message.WhichOneof("part")) != "chunk":
            raise malformed(f"only chunks may follow the request, got {part or 'an empty message'}")
        refuse_unknown_fields(message.chunk)
        return message.chunk.stream_id, message.chunk.data

    async def send(self, outputs: Mapping[str, Array]) -> None:
        self.expect(outputs)
        header = self.method.response()
        response = getattr(header, self.name) if self.method.name == "run" else header
        size = sum(array.nbytes for array in outputs.values())
        inline = self.reply_as_values or size <= tensors.INLINE_BYTES
        for stream_id, (name, array) in enumerate(outputs.items(), 1):
            tensor = getattr(response, name)
            if inline:
                self._write_inline(tensor, array)
            else:
                tensors.describe(tensor, array)
                tensor.stream_id = stream_id
        await self.write(header.SerializeToString())
        for stream_id, array in enumerate(() if inline else outputs.values(), 1):
            await self._write_chunks(stream_id, array)

    async def send_blocks(self, name: str, spec: Spec, blocks: AsyncIterator[Array]) -> None:
        self.expect({name: spec})
        if self.reply_as_values or spec.nbytes <= tensors.INLINE_BYTES:
            whole = [block async for block in blocks] or [np.empty(spec.shape, spec.dtype)]
            await self.send({name: np.concatenate(whole)})
            return
        tensor = {"dtype": tensors.DATA_TYPES[spec.dtype], "shape": spec.shape, "stream_id": 1}
        await self.write(self.method.response(**{name: tensor}).SerializeToString())
        async for block in blocks:
            await self._write_chunks(1, block)

    async def _write_chunks(self, stream_id: int, array: Array) -> None:
        for message, _ in chunks.encode(stream_id, array):
            await self.write(message)


async def _finish(tally: chunks.Tally) -> None:
    if tally.received < tally.total:
        await asyncio.sleep(_CANCELLATION_LAG_SECONDS)
    tally.finish()
