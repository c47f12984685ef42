"""The formats of the nearest-neighbour benchmark sets. Both are mapped, not loaded."""

import numpy as np

from tensorwire.cli.formats.source import Contents, Source
from tensorwire.cli.problem import CommandError

_TYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
_TYPES |= {".fbin": "<f4", ".i8bin": "i1", ".u8bin": "u1"}


def vecs(source: Source) -> Contents:
    """Each row is its length in 32 bits, and then its values."""
    with source.plain_file() as path, path.open("rb") as file:
        size, dtype = path.stat().st_size, _TYPES[source.extension]
        width = int.from_bytes(file.read(4), "little")
        row_bytes = 4 + width * np.dtype(dtype).itemsize
        if not width or size % row_bytes:
            raise CommandError(
                f"its {size:,} bytes are not whole rows of length {width:,}; "
                "it is cut short, or of another format"
            )
        rows = np.memmap(path, np.uint8, "r").reshape(-1, row_bytes)
    lengths = rows[:, :4].view("<u4")[:, 0]
    if (ragged := lengths != width).any():
        row = int(ragged.argmax())
        raise CommandError(f"row {row} has length {lengths[row]}, but row 0 has {width}")
    return Contents(rows[:, 4:].view(dtype))


def bin_file(source: Source) -> Contents:
    """The numbers of rows and of columns in 32 bits each, and then the values."""
    with source.plain_file() as path, path.open("rb") as file:
        size, dtype = path.stat().st_size, _TYPES[source.extension]
        count, width = (int.from_bytes(file.read(4), "little") for _ in range(2))
        if size != (needed := 8 + count * width * np.dtype(dtype).itemsize):
            raise CommandError(
                f"its header states {count:,} rows of length {width:,}, which take "
                f"{needed:,} bytes, but it has {size:,}"
            )
        return Contents(np.memmap(path, dtype, "r", 8, (count, width)))
