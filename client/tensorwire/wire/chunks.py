"""Streamed tensors: arrays to chunks and back, with one copy each way.

Protobuf's own classes would copy a chunk's bytes twice more in each direction. Every streamed
message keeps its chunk in field 1, so one small codec serves them all.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorwire.results import Array
from tensorwire.wire.tensors import Shaped, malformed, to_native

MAX_CHUNK_BYTES = 2 << 20
# Small enough to stay in cache from one copy to the next.
CHUNK_BYTES = 1 << 20

_CHUNK_TAG, _ID_TAG, _DATA_TAG = b"\x0a", b"\x08", b"\x12"


def _varint(number: int) -> bytes:
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])


def _prefix(stream_id: int, size: int) -> bytes:
    """What comes before ``size`` bytes of data, in a message that is one chunk."""
    fields = _ID_TAG + _varint(stream_id) + _DATA_TAG + _varint(size)
    return _CHUNK_TAG + _varint(len(fields) + size) + fields


def encode(stream_id: int, array: Array) -> Iterator[tuple[bytes, int]]:
    """Each serialised message of ``array``, and the bytes of data in it.

    Any strides and byte order will do, and are converted a chunk at a time.
    """
    pieces: Any = np.nditer(  # type: ignore[call-overload]
        array,
        flags=["buffered", "external_loop", "zerosize_ok"],
        op_flags=[["readonly", "contig"]],
        op_dtypes=[array.dtype.newbyteorder("<")],
        order="C",
        buffersize=CHUNK_BYTES // array.itemsize,
    )
    for piece in pieces:
        data = memoryview(piece)
        yield b"".join((_prefix(stream_id, data.nbytes), data)), data.nbytes


def peek(message: bytes) -> tuple[int, memoryview] | None:
    """The id and data of a chunk in the usual encoding. Anything else is for protobuf to parse."""
    numbers, at = [], 0
    for _ in range(3):  # The chunk's length, its id and its data's length, each after a tag.
        at += 1
        number = 0
        for place, byte in enumerate(message[at : at + 5]):
            number |= (byte & 0x7F) << 7 * place
            at += 1
            if byte < 0x80:
                break
        numbers.append(number)
    _, stream_id, size = numbers
    if len(message) == at + size and message[:at] == _prefix(stream_id, size):
        return stream_id, memoryview(message)[at:]
    return None


class Tally:
    """Counts the chunks of the declared streams, and refuses bytes that do not add up."""

    def __init__(self, declared: Mapping[int, Shaped]) -> None:
        self.declared = declared
        self._sent = dict.fromkeys(declared, 0)
        self.total = sum(tensor.nbytes for tensor in declared.values())
        self.received = 0

    def count(self, stream_id: int, size: int) -> slice:
        """Where a chunk of ``size`` bytes belongs in its stream."""
        if stream_id not in self._sent:
            raise malformed(f"a chunk must belong to a declared stream, got id {stream_id}")
        if not 0 < size <= MAX_CHUNK_BYTES:
            raise malformed(f"a chunk must have 1 to {MAX_CHUNK_BYTES} bytes, got {size}")
        start = self._sent[stream_id]
        self._sent[stream_id] += size
        if start + size > self.declared[stream_id].nbytes:
            raise self._mismatch(stream_id)
        self.received += size
        return slice(start, start + size)

    def finish(self) -> None:
        """A cancelled stream looks like one that ended, so only the count of bytes can tell."""
        for stream_id, tensor in self.declared.items():
            if self._sent[stream_id] < tensor.nbytes:
                raise self._mismatch(stream_id)

    def _mismatch(self, stream_id: int) -> Exception:
        tensor = self.declared[stream_id]
        return malformed(
            f"stream {stream_id} must have {tensor.nbytes} bytes for {tensor.dtype} of shape "
            f"{tensor.shape}, got {self._sent[stream_id]}"
        )


class Assembler(Tally):
    """Fills arrays from their chunks."""

    def __init__(self, arrays: Mapping[int, Array]) -> None:
        super().__init__(arrays)
        self._arrays = arrays
        self._bytes = {key: array.reshape(-1).view(np.uint8) for key, array in arrays.items()}

    def add(self, stream_id: int, data: bytes | memoryview) -> None:
        place = self.count(stream_id, len(data))
        self._bytes[stream_id][place] = np.frombuffer(data, np.uint8)

    def finish(self) -> None:
        super().finish()
        for array in self._arrays.values():
            to_native(array)
