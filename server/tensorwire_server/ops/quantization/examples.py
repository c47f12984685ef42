"""Calls that reach every compiled kernel of this family."""

from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields


def examples() -> Iterator[tuple[str, Fields]]:
    x = np.linspace(-1, 1, 3 * 64).reshape(3, 64)
    yield "quantize", {"x": x * [[1], [0], [1e-36]], "channel_axis": 0}
    for axis in (0, 1):
        yield "max_abs", {"x": x, "channel_axis": axis}
        for dtype in ("int16", "int8"):
            yield "quantize", {"x": x, "dtype": dtype, "channel_axis": axis}
            codes, limits = (x * 127).astype(dtype), np.ones(x.shape[axis], np.float32)
            yield "dequantize", {"codes": codes, "max_abs": limits, "channel_axis": axis}
