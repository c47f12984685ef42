"""Tiny calls that reach every compiled kernel."""

from collections.abc import Iterator

import numpy as np

from tensorwire.arguments import Fields


def examples() -> Iterator[tuple[str, Fields]]:
    yield "bit_code_paths", {"labels": np.arange(3), "num_classes": 3}
    code = {
        "custom": {"path_table": np.array([[1, 0], [0, -1]]), "path_code": np.eye(2, dtype=int)}
    }
    for dtype in (np.float32, np.float64):
        matrix = np.arange(4, dtype=dtype).reshape(2, 2)
        along = {"code": code, "tmat": matrix}
        yield "bit_code_sum", along
        for op in ("add", "add_grad"):
            yield f"bit_code_{op}", {**along, "vec": matrix[1]}
        for op in ("mul", "mul_grad_weight", "mul_grad_error"):
            yield f"bit_code_{op}", {**along, "weight": matrix, "x": matrix}
        yield "bit_code_sub", along
        yield "bit_code_mul_grad_weight_sparse", {**along, "x": matrix}
