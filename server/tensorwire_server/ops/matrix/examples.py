"""Calls that reach every compiled kernel of this family."""

from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields


def examples() -> Iterator[tuple[str, Fields]]:
    for dtype in (np.uint8, np.float16, np.float32, np.float64):
        yield "transpose", {"x": (np.arange(130 * 140) % 251).astype(dtype).reshape(130, 140)}
    for dtype in (np.float32, np.float64):
        x = np.arange(5 * 4 * 4, dtype=dtype).reshape(5, 4, 4)
        yield "matmul", {"x": x, "y": x + 1}
    for codes in ("int16", "int8"):
        y = np.linspace(-1, 1, 96 * 96, dtype=np.float32).reshape(96, 96)
        yield "matmul", {"x": y, "y": y, "quantize": codes}
        weights = {"y": (y * 127).astype(codes), "y_max_abs": y[-1]}
        for transposed in (False, True):
            layer = {**weights, "transpose_y": transposed, "y_channel_axis": int(not transposed)}
            yield "matmul", {"x": y[0], **layer, "quantize": codes}
            for floats in (y[0], y[0].astype(np.float64), y):
                yield "matmul", {"x": floats, **layer}
