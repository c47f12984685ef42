"""Writes a `Call` as a request: one message, or a stream."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from tensorwire.arguments import Number, identity
from tensorwire.call import Arguments, Call, Input, Output, Stored
from tensorwire.collection.boosts import Boosts
from tensorwire.collection.plain import ID, Filter
from tensorwire.options import Progress
from tensorwire.results import Array
from tensorwire.v1 import collection_pb2
from tensorwire.wire import chunks, tensors
from tensorwire.wire.rows import boost_fields, declared_fields, filter_fields
from tensorwire.wire.schema import METHODS, OPS, Method, enum_numbers

_FIELD = collection_pb2.Field.DESCRIPTOR


def payload_bytes(call: Call) -> int:
    """About what its inputs take in a message."""
    return sum([value.nbytes for value in call.inputs if type(value) is not Stored])


class Request:
    """A serialised request. If ``method`` takes a stream, large arrays follow as chunks.

    It is built whole before anything is sent, since gRPC hides errors raised while streaming.
    Messages are put together as dictionaries, which protobuf then reads in one go.
    """

    def __init__(
        self,
        call: Call,
        method: Method,
        progress: Progress | None = None,
        report_progress: bool = False,
    ) -> None:
        """``progress`` follows the upload, and ``report_progress`` asks for that of the op."""
        self.method, self._progress, self._inputs = method, progress, call.inputs
        self._total = payload_bytes(call) if method.takes_stream else 0
        self._streamed = self._total > tensors.INLINE_BYTES
        self.arrays: list[Array] = []
        self._stream_ids: dict[Hashable, int] = {}
        # For each array of a pipeline, its place among the message's inputs.
        self._listed: dict[int, int] = {}
        if call.name == "pipeline":
            fields = self._pipeline(call)
        else:
            fields = self._fields(METHODS[call.name].arguments, call.steps[0].arguments)
        if method.takes_stream:
            fields = {call.name if method.carries_others else "header": fields}
        if report_progress:
            fields["report_progress"] = True
        if self._streamed:
            self._total = sum(array.nbytes for array in self.arrays)
        self.header = method.request(**fields).SerializeToString()

    def begin(self) -> None:
        """Reports the bytes that go with the header. Call it before sending that."""
        if self._progress is not None:
            self._report(sum(array.nbytes for array in self.arrays))

    def chunks(self) -> Iterator[bytes]:
        """The messages after the header."""
        unsent = sum(array.nbytes for array in self.arrays)
        for stream_id, array in enumerate(self.arrays, 1):
            for message, size in chunks.encode(stream_id, array):
                unsent -= size
                self._report(unsent)
                yield message

    def _report(self, unsent: int) -> None:
        """Bytes are reported before they go, so a callback that raises leaves the request short."""
        if self._progress is not None:
            self._progress(self._total - unsent, self._total)

    def _pipeline(self, call: Call) -> dict[str, Any]:
        arrays = [n for n, value in enumerate(call.inputs) if isinstance(value, np.ndarray)]
        self._listed = {number: place for place, number in enumerate(arrays)}
        steps = []
        for op, arguments in call.steps:
            step = {op: self._fields(METHODS[op].arguments, arguments)}
            steps.append({"op": step} if op in OPS else step)
        return {
            "inputs": [self._tensor(call.inputs[number]) for number in arrays],
            "steps": steps,
            "wanted": [output._asdict() for output in call.wanted],
        }

    def _fields(self, descriptor: Any, arguments: Arguments) -> dict[str, Any]:
        fields = {}
        for name, value in arguments:
            kind = type(value)
            if kind is Input:
                value = self._input(value.number)
            elif kind is str and (enum := descriptor.fields_by_name[name].enum_type):
                value = enum_numbers(enum)[value]
            elif kind is Arguments:
                value = self._fields(descriptor.fields_by_name[name].message_type, value)
            elif kind is Output:
                value = {"output": value._asdict()}
            elif kind is tuple and descriptor.fields_by_name[name].message_type is _FIELD:
                value = declared_fields(value)
            fields[name] = value
        return fields

    def _input(self, number: int) -> Any:
        value = self._inputs[number]
        if number in self._listed:
            return {"input": self._listed[number]}
        if isinstance(value, np.ndarray):
            return {"tensor": self._tensor(value)}
        if isinstance(value, Stored):
            return {"stored": value.name}
        if isinstance(value, Filter):
            return filter_fields(value.condition)
        if isinstance(value, Boosts):
            return list(map(boost_fields, value.terms))
        return self._of_arrow(value)

    def _tensor(self, array: Array) -> dict[str, Any]:
        if not self._streamed:
            return tensors.inline_fields(array)
        if (key := identity(array)) not in self._stream_ids:
            self.arrays.append(array)
            self._stream_ids[key] = len(self.arrays)
        return {
            "dtype": tensors.DATA_TYPES[array.dtype],
            "shape": array.shape,
            "weak": isinstance(array, Number),
            "stream_id": self._stream_ids[key],
        }

    def _of_arrow(self, value: Any) -> Any:
        """One column, or a table. A large table is packed, so that it can be streamed."""
        from tensorwire.collection.tables import Table
        from tensorwire.wire.columns import write_column, write_rows

        if not isinstance(value, Table):
            write_column(column := collection_pb2.Column(), value)
            return column
        ids = {} if value.ids is None else {ID: value.ids}
        write_rows(rows := collection_pb2.Rows(), ids | value.fields)
        if not self._streamed or len(data := rows.SerializeToString()) <= tensors.INLINE_BYTES:
            return rows
        return {"packed": self._tensor(np.frombuffer(data, np.uint8))}
