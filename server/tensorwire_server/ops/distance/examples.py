"""Small calls that between them reach every compiled distance kernel."""

import math
from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields

_METRICS: list[Fields] = [
    *({"p": p} for p in (0.0, 1.0, 1.5, 2.0, 3.0, math.inf)),
    *({"metric": name} for name in ("sqeuclidean", "cosine", "neg_dot")),
]


def examples() -> Iterator[tuple[str, Fields]]:
    for dtype in (np.float32, np.float64):
        rows = np.random.default_rng(0).standard_normal((32, 24)).astype(dtype)
        for metric in _METRICS:
            yield "cdist", {"x": rows, "y": rows, **metric}
            yield "cdist", {"x": rows[:1], "y": rows[:2], **metric}
            yield "cdist_grad", {"x": rows, "y": rows, "grad": np.ones((32, 32), dtype), **metric}
    # Large enough for products about a centre.
    rows = np.random.default_rng(0).standard_normal((256, 48)).astype(np.float32)
    yield "cdist", {"x": rows, "y": rows}
    # Both types of result, rows that need padding, and too few rows to pack.
    for bits in (np.ones((8, 3), np.uint8), np.ones((8, 3), np.uint64)):
        yield "cdist", {"x": bits, "y": bits, "metric": "bit_hamming"}
        yield "cdist", {"x": bits, "y": bits[:1], "metric": "bit_hamming"}
