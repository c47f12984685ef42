"""Launches the kernel that narrows floats. CuPy would round float64 to float16 twice."""

import numpy as np

from tensorwire_server.backends.cuda.kernel import Kernel, Source, blocks
from tensorwire_server.core.context import Context
from tensorwire_server.core.dispatch import overrides
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.basic import conversion

THREADS = 256
# The neighbouring values that a thread converts.
SPAN = 8

SOURCE = Source(__file__, "conversion.cu", THREADS=THREADS, SPAN=SPAN)
NARROW = Kernel(
    SOURCE, "narrow", [(np.float64, np.float32), (np.float64, np.float16), (np.float32, np.float16)]
)


@overrides(conversion.convert)
def convert(ctx: Context, x: Array, out: Array) -> bool:
    if not x.dtype.kind == out.dtype.kind == "f" or x.itemsize < out.itemsize:
        return conversion.convert.default(ctx, x, out)
    lost = ctx.xp.zeros((), np.int32)
    NARROW[x.dtype, out.dtype](ctx, blocks(x.size, THREADS * SPAN), THREADS, x, x.size, out, lost)
    return not lost
