"""Tiny calls that reach every compiled kernel."""

from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields
from tensorwire_server.ops.hsigmoid.topk import MIN_GROUP


def examples() -> Iterator[tuple[str, Fields]]:
    code = {"simple": {"labels": np.array([0, 2]), "num_classes": 3}}
    for dtype in (np.float32, np.float64):
        matrix = np.array([[1, -2], [-1, 3]], dtype)
        model = {"x": matrix, "weight": matrix}
        yield "hsigmoid_loss", {**model, "code": code}
        yield "hsigmoid_loss_grad", {**model, "code": code, "bias": matrix[0], "sparse": True}
        group = matrix.repeat(MIN_GROUP, axis=0)
        yield "hsigmoid_topk", {**model, "x": group, "bias": matrix[0], "num_classes": 3, "k": 2}
    yield "hsigmoid_topk", {"x": matrix, "weight": matrix.astype(np.float16), "num_classes": 3}
