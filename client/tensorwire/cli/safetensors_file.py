"""Reads and writes .safetensors files a tensor at a time, in any type.

The library would hold a whole file in memory to write it, and gives NumPy no bfloat16. A file is
the length of its header in 8 bytes, the header as JSON, and then the tensors' bytes with no gaps.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import safetensors

from tensorwire.results import Array

# NumPy has no bfloat16, which is the upper half of a float32.
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
CODES = {"I8": "<i1", "I16": "<i2"}
_METADATA = "__metadata__"
_WIDEST = 8


class Entry(NamedTuple):
    """A tensor in a header. ``dtype`` is the format's word for its type."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int


class Reader:
    def __init__(self, path: Path) -> None:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # The first checks it.
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        self.path = path
        self.metadata: dict[str, str] = header.pop(_METADATA, None) or {}
        self.entries: dict[str, Entry] = {}
        self._offsets: dict[str, int] = {}
        for name, fields in sorted(header.items()):
            begin, end = fields["data_offsets"]
            self.entries[name] = Entry(fields["dtype"], tuple(fields["shape"]), end - begin)
            self._offsets[name] = start + begin

    def bytes(self, name: str) -> Array:
        count, offset = self.entries[name].nbytes, self._offsets[name]
        return np.fromfile(self.path, np.uint8, count, offset=offset)

    def values(self, name: str) -> Array:
        """A tensor of `FLOATS` or `CODES`. bfloat16 becomes float32."""
        dtype, shape, _ = self.entries[name]
        return decode(self.bytes(name).view((FLOATS | CODES)[dtype]), dtype).reshape(shape)


class Writer:
    """Writes the header at once, and then takes each tensor in any order."""

    def __init__(
        self, file: IO[bytes], entries: Mapping[str, Entry], metadata: Mapping[str, str]
    ) -> None:
        header: dict[str, object] = {_METADATA: metadata} if metadata else {}
        offsets, end = {}, 0
        # With no gaps allowed, only the order can align each tensor to the width of its type.
        for name in sorted(entries, key=lambda name: -np.gcd(entries[name].nbytes, _WIDEST)):
            dtype, shape, nbytes = entries[name]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + nbytes]}
            offsets[name], end = end, end + nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _WIDEST)
        file.write(len(text).to_bytes(8, "little") + text)
        self._file = file
        self._offsets = {name: file.tell() + offset for name, offset in offsets.items()}

    def write(self, name: str, array: Array) -> None:
        self._file.seek(self._offsets[name])
        self._file.write(array.ravel().data)


def decode(stored: Array, dtype: str) -> Array:
    return np.left_shift(stored, 16, dtype=np.uint32).view("f4") if dtype == "BF16" else stored


def encode(values: Array, dtype: str) -> Array:
    """Finite float32 ``values`` as a file holds them in one of `FLOATS`, rounded half to even."""
    if dtype != "BF16":
        return values.astype(FLOATS[dtype], copy=False)
    bits = values.view(np.uint32)
    rounded: Array = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return rounded.astype(FLOATS[dtype])
