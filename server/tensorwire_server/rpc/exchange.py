"""One call's messages, in and out, between the phases of its execution."""

import time
from collections.abc import Collection, Iterator
from typing import Any

from tensorwire.arguments import Number
from tensorwire.errors import DeadlineExceededError, Reason, ResourceExhaustedError
from tensorwire.v1.compute_pb2 import Progress, RunResponse
from tensorwire.wire import chunks
from tensorwire.wire.schema import ADMITTED_HEADER, COLLECTION_SERVICE, Method
from tensorwire.wire.tensors import malformed
from tensorwire_server.core import mappings
from tensorwire_server.core.caller import ANYONE
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.core.progress import watched
from tensorwire_server.core.spec import Array, Spec
from tensorwire_server.engine.engine import Engine
from tensorwire_server.engine.execution import Execution
from tensorwire_server.rpc.decoding import Decoded
from tensorwire_server.rpc.encoding import Reply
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


class Exchange:
    """It runs on a thread of gRPC's pool, and so does the engine."""

    caller = ANYONE
    bytes_in = bytes_out = 0
    # While it waits for the client's next message, since when. See `stalls`.
    reading_since: float | None = None
    # Set if it was ended for waiting too long.
    stall: DeadlineExceededError | None = None
    # The steps of a pipeline, for the metrics.
    ops: Collection[str] = ()
    execution: Execution | None = None
    reports_progress = False

    def __init__(
        self, method: Method, requests: Iterator[bytes], context: Any, settings: Settings
    ) -> None:
        self.method, self.context = method, context
        # For errors and metrics. A Run call takes the name of its op.
        self.name = method.name
        self.cancellation = Cancellation()
        self._requests, self._settings = requests, settings

    def replies(self, engine: Engine) -> Iterator[bytes]:
        """Reads the request, has the engine run it, and gives the messages of the reply."""
        request = self._open()
        self.execution = execution = engine.begin(request.call, self.cancellation, self.caller)
        try:
            self._check_fits(execution.prepare(), request)
            execution.reserve()
            if self.method.takes_stream:
                self._receive(request, execution, engine)
            if self.reports_progress:
                result = yield from watched(execution.run, self.cancellation, self._progress)
            else:
                result = execution.run()
            reply = Reply(self.method, self.name, result, request.reply_as_values)
            self._check_fits(reply.specs, request)  # Now, so that a refused call wrote nothing.
            execution.commit()
            if self.method.streams_reply:
                execution.keep_only(result)
            for message in reply.messages():
                self.bytes_out += len(message)
                yield message
        finally:
            request.call.inputs.clear()
            execution.close()

    def stalled(self, failing: str) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"the client {failing} for {self._settings.stall_timeout:g} seconds",
            Reason.STREAM_STALLED,
        )

    def _progress(self, done: int, total: int) -> bytes:
        message = RunResponse(progress=Progress(done=done, total=total)).SerializeToString()
        self.bytes_out += len(message)
        return message

    def _read(self) -> bytes | None:
        self.reading_since = time.monotonic()
        try:
            data = next(self._requests, None)
        finally:
            self.reading_since = None
        if self.stall is not None:
            raise self.stall
        self.bytes_in += len(data or b"")
        return data

    def _open(self) -> Decoded:
        if (data := self._read()) is None:
            raise malformed("a call must have a request, got an empty stream")
        message = parse(self.method.request, data)
        if self.method.takes_stream:
            if (part := message.WhichOneof("part")) in (None, "chunk"):
                raise malformed(
                    f"a stream must start with a request, got {part or 'an empty message'}"
                )
            self.name = part if self.method.carries_others else self.name
            self.reports_progress = getattr(message, "report_progress", False)
            message = getattr(message, part)
        request = Decoded(self.name, message)
        if self.name == "pipeline":
            if self.reports_progress:
                raise malformed("report_progress is for one op, not for a pipeline")
            self.ops = [step.op for step in request.call.steps]
        if self.method.takes_stream:
            return request
        if self.bytes_in > self._settings.max_message_size:
            raise ResourceExhaustedError(
                f"the request takes {self.bytes_in:,} bytes, and a message may have "
                f"{self._settings.max_message_size:,}; {self._remedy}",
                Reason.REQUEST_TOO_LARGE,
            )
        if request.streamed:
            raise malformed("a stream_id belongs in a streamed call, such as Run")
        return request

    def _receive(self, request: Decoded, execution: Execution, engine: Engine) -> None:
        """The chunks go straight into their arrays, or into a file."""
        inputs = request.call.inputs
        specs = {stream_id: inputs[slot] for stream_id, slot in request.streamed.items()}
        if specs:
            self.context.send_initial_metadata(((ADMITTED_HEADER, "1"),))
        if specs and execution.spooled:
            execution.spool(self._pieces(chunks.Tally(specs), engine))
            return
        arrays = {stream_id: mappings.empty(spec) for stream_id, spec in specs.items()}
        assembler = chunks.Assembler(arrays)
        for stream_id, data in self._chunks(engine):
            assembler.add(stream_id, data)
        self._finish(assembler)
        for stream_id, array in arrays.items():
            request.arrived(stream_id, array.view(Number) if specs[stream_id].weak else array)

    def _pieces(self, tally: chunks.Tally, engine: Engine) -> Iterator[bytes | memoryview]:
        for stream_id, data in self._chunks(engine):
            tally.count(stream_id, len(data))
            yield data
        self._finish(tally)

    def _chunks(self, engine: Engine) -> Iterator[tuple[int, bytes | memoryview]]:
        patience = self._settings.stall_timeout
        since, counted = time.monotonic(), self.bytes_in
        while (data := self._read()) is not None:
            if self.bytes_in - counted >= _LEAST_PROGRESS_BYTES:
                since, counted = time.monotonic(), self.bytes_in
            elif 0 < patience < time.monotonic() - since and engine.admission.queue:
                raise self.stalled("kept other calls waiting for memory, and sent under 1 MiB")
            yield chunks.peek(data) or self._parse_chunk(data)
        # gRPC reports a cancellation first as the stream's end, and right after as what it is.
        # A second read waits in line behind that report, so a cancelled write goes no further.
        self._read()

    def _parse_chunk(self, data: bytes) -> tuple[int, bytes]:
        message = parse(self.method.request, data)
        if (part := message.WhichOneof("part")) != "chunk":
            raise malformed(f"only chunks may follow the request, got {part or 'an empty message'}")
        refuse_unknown_fields(message.chunk)
        return message.chunk.stream_id, message.chunk.data

    def _finish(self, tally: chunks.Tally) -> None:
        if tally.received < tally.total:
            time.sleep(_CANCELLATION_LAG_SECONDS)
        if not self.context.is_active():
            raise CallCancelledError
        tally.finish()

    def _check_fits(self, outputs: Collection[Spec | Array], request: Decoded) -> None:
        """Refuses outputs that the reply could not carry."""
        limit, as_values = self._settings.max_message_size, request.reply_as_values
        if self.method.takes_stream:
            if not as_values:
                return
            limit = max(limit, _USUAL_MESSAGE_BYTES)
        size = 0
        for tensor in outputs:
            size += (8 * tensor.size if as_values else tensor.nbytes) + _TENSOR_OVERHEAD
        if size > limit:
            remedy = "leave out reply_as_values" if self.method.takes_stream else self._remedy
            raise ResourceExhaustedError(
                f"the result takes {size:,} bytes, and a message may have {limit:,}; {remedy}",
                Reason.RESULT_TOO_LARGE,
            )

    @property
    def _remedy(self) -> str:
        return "call StreamRows" if self.method.service == COLLECTION_SERVICE else "call Run"
