"""After ``--warm``, the calls that docs/cuda.md names compile nothing."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import tensorwire
from tensorwire_server.core.dtypes import TYPES
from tensorwire_server.core.parts import DevicePart
from tests.backends.cuda.backends import cuda_backend
from tests.support.in_process import InProcess, Planned
from tests.support.stored import StoredCorpus

SIZES = (1, 2, 3, 127, 128, 129, 1025, 20_000)


def calls(ops, count, dtype):
    """An op's name and a call of it, with ``count`` rows, queries or samples."""
    rng = np.random.default_rng(count)
    x, y = (rng.standard_normal((rows, 32)).astype(dtype) for rows in (count, 300))
    grad, code = x[:, :1].repeat(300, 1), tensorwire.SimpleCode(rng.integers(0, 301, count), 301)
    yield "knn", lambda: ops.knn(x, y, 5)
    yield "knn", lambda: ops.knn(y, x, 1500, metric="cosine")
    yield "knn by groups", lambda: ops.knn(None, x, 5, groups=np.arange(count) % 3)
    yield "radius_search", lambda: ops.radius_search(x, y, 7.0)
    yield "cdist", lambda: ops.cdist(x, y)
    yield "cdist_grad", lambda: ops.cdist_grad(x, y, grad)
    yield "cos_sim_grad", lambda: ops.cos_sim_grad(x, y[0], x[:, 0])
    yield "cross_grad", lambda: ops.cross_grad(x[:, :3], x[:, 3:6], x[:, 6:9], axis=1)
    yield "quantize", lambda: ops.dequantize(*ops.quantize(x, channel_axis=0), channel_axis=0)
    yield "transpose", lambda: ops.transpose(x)
    yield "matmul", lambda: ops.matmul(x, y, transpose_y=True)
    yield "quantized matmul", lambda: ops.matmul(x, y, transpose_y=True, quantize="int8")
    yield "hsigmoid_loss_grad", lambda: ops.hsigmoid_loss_grad(x, code, y, y[:, 0])
    yield "sparse hsigmoid_loss_grad", lambda: ops.hsigmoid_loss_grad(x, code, y, sparse=True)
    yield "hsigmoid_topk", lambda: ops.hsigmoid_topk(x, 301, y, k=3)
    yield "take", lambda: ops.take(x, np.arange(count))
    yield "topk", lambda: ops.topk(x, 100, axis=0)
    yield "reduce", lambda: ops.reduce(x, "mean")
    yield "topk of long rows", lambda: ops.topk(x.T, 100)
    yield "combine by column", lambda: ops.combine(x, x[:, :1], "divide")
    yield "combine with a number", lambda: ops.combine(x, 2, "maximum")
    yield "combine", lambda: ops.combine(x, y[0], "add")
    yield "combine a number", lambda: ops.combine(2, x, "subtract")
    yield "combine a column and a row", lambda: ops.combine(x[:, :1], y[0], "multiply")
    yield "topk of the largest", lambda: ops.topk(x, 200, axis=0, largest=True)
    yield "cast", lambda: ops.cast(x.round(), np.int64)
    yield "take in a pipeline", lambda: take_nearest(ops.backend, x, y)


def take_nearest(backend, x, y):
    indices = backend.to_device(InProcess(backend).knn(x, y, 1).indices)
    Planned("take", {"x": y, "indices": DevicePart(indices, backend)}).run(backend)


def calls_of_any_type(backend, dtype):
    rows = np.random.default_rng(0).integers(0, 2, (300, 32)).astype(dtype)
    ops = StoredCorpus(backend)
    for metric in ("minkowski", "cosine", *["bit_hamming"] * (dtype.kind == "u")):
        yield "knn", partial(ops.knn, rows[:5], rows, 3, metric=metric)
        ops.attachments.mark_stale(np.array([1, 7]))
        yield "radius_search", partial(ops.radius_search, rows[:5], rows, 0.4, metric=metric)
        yield "cdist", partial(InProcess(backend).cdist, rows[:5], rows, metric=metric)


def compiled_after_warming():
    """The calls for which CuPy compiled a kernel, or read one from its cache."""
    from cupy.cuda import compiler

    from tensorwire_server.engine import selection

    backend, late = cuda_backend("gpu"), []
    selection.warm(backend, lambda: False)
    compile_module = compiler._compile_module_with_cache

    def watched(source, *arguments, **options):
        late.append(f"{name}, {count} of {np.dtype(dtype)}: {source.split('__global__')[-1][:60]}")
        return compile_module(source, *arguments, **options)

    compiler._compile_module_with_cache = watched
    for dtype in (np.float32, np.float64):
        for count in SIZES:
            for name, call in calls(InProcess(backend), count, dtype):  # noqa: B007
                call()
    for dtype in TYPES:
        for name, call in calls_of_any_type(backend, dtype):  # noqa: B007
            call()
    name = "the watch itself"
    backend.xp.arcsinh(backend.xp.empty(1))
    return late


@pytest.mark.gpu
def test_nothing_compiles_after_warming():
    cuda_backend("gpu")
    # In a process of its own, where no other test has compiled anything.
    done = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    *late, control = json.loads(done.stdout)
    assert not late, "\n".join(late)
    assert "the watch itself" in control


if __name__ == "__main__":
    print(json.dumps(compiled_after_warming()))
