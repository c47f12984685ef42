"""Calls that reach every compiled kernel of this family."""

from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields


def examples() -> Iterator[tuple[str, Fields]]:
    for dtype in (np.float32, np.float64):
        for width in (3, 40, 600):  # A GPU gives a row more threads as it grows.
            x = np.arange(2 * width, dtype=dtype).reshape(2, width)
            for y in (x[::-1], x[0]):
                yield "cos_sim", {"x": x, "y": y}
                yield "cos_sim_grad", {"x": x, "y": y, "grad": x[:, 1]}
