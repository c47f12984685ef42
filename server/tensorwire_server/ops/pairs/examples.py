"""Small calls that between them reach every kernel that a join compiles."""

from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields


def examples() -> Iterator[tuple[str, Fields]]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40, 3), np.float32)
    yield "radius_count", {"queries": x[:4], "corpus": x, "radius": 1.0}
    yield "find_duplicates", {"x": x, "radius": 1.0}
    yield "dbscan", {"x": x, "radius": 1.0, "min_samples": 3}
    # Enough pairs for a sketch.
    yield "find_duplicates", {"x": rng.standard_normal((8000, 32), np.float32), "radius": 3.0}
