"""Calls that are large enough for the fast paths, which the families' small examples stay under."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tensorwire.arguments import Fields
from tensorwire_server.core.attachments import Recipe, Source
from tensorwire_server.core.context import Context
from tensorwire_server.core.parts import HostPart, KeepRows
from tensorwire_server.core.spec import Array
from tensorwire_server.ops.search.examples import Unkept


class _NoRoomForRows(Unkept):
    """As on a GPU that holds only a corpus's compact copy."""

    def get(self, ctx: Context, recipe: Recipe[Any], part: Source) -> Any:
        return None if isinstance(recipe, KeepRows) else super().get(ctx, recipe, part)


def calls(on_gpu: bool = True) -> Iterator[tuple[str, Fields]]:
    for dtype in (np.float32, np.float64):
        normal = partial(_normal, np.random.default_rng(0), dtype)
        for family in (_searches, _distances, _row_by_row, _trees, _small_ops):
            yield from family(normal)
    yield from _packed_bits(np.random.default_rng(0))
    if on_gpu:
        yield from _rows_with_a_head(np.random.default_rng(0))


def _normal(rng: np.random.Generator, dtype: type, *shape: int) -> Array:
    return rng.standard_normal(shape).astype(dtype)


def _searches(normal: "partial[Array]") -> Iterator[tuple[str, Fields]]:
    corpus, queries, points = normal(33_001, 128), normal(130, 128), normal(4, 1500, 3)
    stored = HostPart(corpus, attachments=Unkept())
    groups = {"groups": np.arange(1500) % 7, "mask": np.arange(1500) % 5 > 0}
    for metric in ("minkowski", "cosine", "neg_dot"):
        for count in (1, 17):
            yield "knn", {"queries": queries[:count], "corpus": stored, "k": 10, "metric": metric}
        yield "knn", {"queries": queries[:5], "corpus": corpus, "k": 10, "metric": metric}
    yield "knn", {"queries": queries, "corpus": corpus, "k": 3}
    yield "knn", {"queries": queries[:2], "corpus": stored, "k": 1500}
    yield (
        "knn",
        {"queries": queries[:2], "corpus": HostPart(corpus, attachments=_NoRoomForRows()), "k": 10},
    )
    yield "knn", {"queries": queries[:3], "corpus": corpus, "k": 10, "p": 1.0}
    for p in (0.0, 3.0, np.inf):
        yield "knn", {"queries": queries.round(), "corpus": corpus[:300].round(), "k": 3, "p": p}
    for features, p, k in product((3, 7), (1.0, 2.0, np.inf), (4, 20)):
        yield "knn", {"corpus": normal(300, features), "k": k, "p": p}
    yield "knn", {"corpus": points[0, :90], "k": 60, "groups": np.arange(90) % 2}
    for k in (8, 40):
        yield "knn", {"corpus": points[0], "k": k, **groups}
    yield "knn", {"corpus": points, "k": 2, "lengths": np.array([1500, 2, 700, 129])}
    candidates = np.arange(130 * 200).reshape(130, 200)
    yield "knn", {"queries": queries, "corpus": stored, "k": 5, "candidates": candidates}
    yield "radius_search", {"queries": queries, "corpus": stored, "radius": 13.5}
    yield "radius_search", {"corpus": points[0], "radius": 0.4, "max_neighbors": 20}


def _rows_with_a_head(rng: np.random.Generator) -> Iterator[tuple[str, Fields]]:
    """With the fewest pairs for which a GPU tries heads."""
    rows = (rng.standard_normal((1 << 15, 128)) * 0.9 ** np.arange(128)).astype(np.float32)
    rows[::8] = 1.01 * rows[1::8]
    yield "radius_search", {"corpus": HostPart(rows, attachments=Unkept()), "radius": 0.5}


def _packed_bits(rng: np.random.Generator) -> Iterator[tuple[str, Fields]]:
    for width in (48, 7):  # Whole words, and rows that need padding.
        rows = rng.integers(256, size=(20_001, width), dtype=np.uint8)
        search = {"queries": rows[:70], "corpus": rows, "metric": "bit_hamming"}
        yield "knn", {**search, "k": 10}
        yield "radius_search", {**search, "radius": 2.5 * width}
        yield "cdist", {"x": rows[:70], "y": rows[:300], "metric": "bit_hamming"}


def _distances(normal: "partial[Array]") -> Iterator[tuple[str, Fields]]:
    # The first two are past the size from which a GPU takes matrix products.
    large = normal(2048, 1024)
    yield "cdist", {"x": large, "y": normal(2049, 1024), "metric": "cosine"}
    yield "cdist", {"x": large, "y": large}
    for x, y in ((normal(130, 70), normal(600, 70)), (normal(5, 1, 9, 3), normal(4, 70, 3))):
        grad = normal(*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2])
        for p in (1.0, 2.0, 3.0):
            yield "cdist", {"x": x, "y": y, "p": p}
            yield "cdist_grad", {"x": x, "y": y, "grad": grad, "p": p}


def _row_by_row(normal: "partial[Array]") -> Iterator[tuple[str, Fields]]:
    x = normal(3000, 384)
    for y in (normal(3000, 384), normal(384)):
        yield "cos_sim", {"x": x, "y": y}
        yield "cos_sim_grad", {"x": x, "y": y, "grad": normal(3000)}
    for shape in ((100_001, 3), (3, 100_001)):
        yield "cross", {"x": normal(*shape), "y": normal(*shape)}
        yield "cross_grad", {"x": normal(*shape), "y": normal(*shape), "grad": normal(*shape)}
    for axis in ({}, {"channel_axis": 0}, {"channel_axis": 1}):
        yield "max_abs", {"x": x, **axis}
        yield "quantize", {"x": x, "dtype": "int8", **axis}
    yield "quantize", {"x": x.astype(np.float16)}
    yield "dequantize", {"codes": (x * 999).astype(np.int16), "max_abs": np.array(3, np.float32)}
    yield "transpose", {"x": x}
    yield "transpose", {"x": x.reshape(30, 100, 128, 3), "axes": (0, 3, 1, 2)}
    yield "matmul", {"x": x, "y": x[:500], "transpose_y": True, "alpha": 0.5}
    yield "matmul", {"x": x.reshape(30, 100, 384), "y": normal(30, 384, 17)}
    for codes in ("int8", "int16"):
        yield "matmul", {"x": x[:300], "y": x[:200], "transpose_y": True, "quantize": codes}


def _trees(normal: "partial[Array]") -> Iterator[tuple[str, Fields]]:
    samples, classes = 4000, 5000
    labels = np.arange(samples) * 7919 % classes
    x, weight, bias = normal(samples, 32), normal(classes - 1, 32) / 6, normal(classes - 1)
    code, tmat = {"simple": {"labels": labels, "num_classes": classes}}, normal(samples, 13)
    model = {"x": x, "weight": weight, "bias": bias}
    yield "hsigmoid_loss", {**model, "code": code}
    for sparse in (False, True):
        yield "hsigmoid_loss_grad", {**model, "code": code, "sparse": sparse}
    yield "hsigmoid_topk", {**model, "x": x[:40], "num_classes": classes, "k": 5}
    yield "bit_code_paths", {"labels": labels, "num_classes": classes}
    along = {"code": code, "tmat": tmat}
    for op in ("sum", "sub"):
        yield f"bit_code_{op}", along
    for op in ("add", "add_grad"):
        yield f"bit_code_{op}", {**along, "vec": bias}
    for op in ("mul", "mul_grad_weight", "mul_grad_error"):
        yield f"bit_code_{op}", {**along, "weight": weight, "x": x}
    yield "bit_code_mul_grad_weight_sparse", {**along, "x": x}


def _small_ops(normal: "partial[Array]") -> Iterator[tuple[str, Fields]]:
    x = normal(700, 3001)
    for axis in (0, 1):
        yield "take", {"x": x, "indices": np.arange(0, 700, 3), "axis": axis}
        for k in (5, 300):
            yield "topk", {"x": x, "k": k, "axis": axis, "largest": not axis}
        for how in ("sum", "min"):
            yield "reduce", {"x": x, "how": how, "axis": axis}
    for long, axis in ((normal(20_000, 32), 0), (normal(32, 20_000), 1)):
        for k in (1, 100, 300):
            yield "topk", {"x": long, "k": k, "axis": axis}
    # CuPy has a kernel for each operation and each way to broadcast.
    shapes = (x[:9], x[9], x[1:10, :1], np.array(x[0, 0]))
    for how in ("add", "subtract", "multiply", "divide", "minimum", "maximum"):
        for left, right in product(shapes, shapes):
            yield "combine", {"x": left, "y": right, "how": how}
    yield "cast", {"x": x, "dtype": "float16"}
    for whole in ("int32", "int64"):
        yield "cast", {"x": np.rint(99 * x[:9]), "dtype": whole}
