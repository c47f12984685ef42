"""Calls that reach every compiled kernel of this family."""

from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields


def examples() -> Iterator[tuple[str, Fields]]:
    for dtype in (np.float32, np.float64, np.int32, np.int64):
        x = np.arange(300, dtype=dtype).reshape(100, 3)
        for vectors in (x, x.T):
            yield "cross", {"x": vectors, "y": vectors + 1}
            yield "cross_grad", {"x": vectors, "y": vectors + 1, "grad": vectors - 1}
            if x.dtype.kind == "f":
                yield "cross", {"x": vectors, "y": np.full_like(vectors, np.inf)}
