"""Calls that reach every compiled kernel of this family."""

import itertools
from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields


def examples() -> Iterator[tuple[str, Fields]]:
    for width in (1, 2, 4, 8, 16):
        table = np.arange(5 * width, dtype=np.uint8).reshape(5, width)
        yield "take", {"x": table, "indices": np.array([[4, 0], [1, 4]])}
    for dtype in (np.float32, np.float64):
        x = np.sqrt(np.arange(300 * 16, dtype=dtype)).reshape(300, 16)
        for k in (3, 40):
            yield "topk", {"x": x[:, :2], "k": k, "axis": 0, "largest": True}
        yield "reduce", {"x": x, "how": "mean", "axis": 0}
        yield "reduce", {"x": x[:4], "how": "sum", "axis": 1}
        yield "reduce", {"x": x[:4], "how": "max"}
    yield "combine", {"x": x[:3], "y": x[0], "how": "subtract"}
    yield "combine", {"x": table, "y": np.array(3), "how": "multiply"}
    yield "reshape", {"x": table, "shape": (2, -1)}
    for source, target in itertools.permutations(("float16", "float32", "float64"), 2):
        yield "cast", {"x": x[:3].astype(source), "dtype": target}
