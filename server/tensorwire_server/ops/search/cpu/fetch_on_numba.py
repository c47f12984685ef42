"""Reads a file's rows in a compiled loop. From Python each would give up and retake the GIL."""

from numba import types

from tensorwire_server.backends.cpu.jit import jit
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.parts import Part
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.cpu import fetch_on_numpy

_pread = types.ExternalFunction(
    "pread", types.intp(types.intc, types.uintp, types.uintp, types.int64)
)


@overrides(fetch_on_numpy.from_file)
def from_file(ctx: Context, part: Part, rows: Array) -> Array:
    return part.gather(rows, read_rows)


@jit
def read_rows(fd: int, offsets: Array, out: Array) -> bool:
    size = out.shape[1]
    for i in range(offsets.size):
        if _pread(fd, out[i].ctypes.data, size, offsets[i]) != size:
            return False
    return True
