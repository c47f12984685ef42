"""Random pipelines give the bits of the same steps called one by one, on every back end."""

import numpy as np
import pytest

import tensorwire
from tensorwire import SimpleCode
from tests.backends.cuda.backends import cuda_backend
from tests.store.harness import assert_same
from tests.support.both_ways import BothWays
from tests.support.servers import Server
from tests.support.service import Rigged

N = 8


def nearest_rows(ops, x, y):
    return ops.take(y, ops.reshape(ops.knn(x, y, 1).indices, -1))


def matches(ops, x, y):
    near = ops.radius_search(x, y, 4.0)
    return ops.combine(x, ops.reduce(ops.take(y, near.indices), "sum", axis=0), "add")


def sparse_gradient(ops, x, y):
    labels = ops.reshape(ops.topk(x, 1).indices, -1)
    grads = ops.hsigmoid_loss_grad(x, SimpleCode(labels, N), y, sparse=True)
    moved = ops.combine(ops.take(y, grads.rows), grads.dweight, "subtract")
    return ops.combine(grads.dx, ops.reduce(moved, "mean", axis=0), "add")


# Each makes an N × N matrix of two others.
CHAINS = [
    lambda ops, x, y: ops.transpose(x),
    # Not y itself: BLAS rounds the product of an array with its own transpose differently.
    lambda ops, x, y: ops.matmul(x, ops.transpose(y), transpose_y=True, alpha=0.25),
    lambda ops, x, y: ops.matmul(x, y, quantize="int8", alpha=0.25),
    lambda ops, x, y: ops.cdist(x, y, p=1),
    lambda ops, x, y: ops.cdist_grad(x, y, x).dy,
    lambda ops, x, y: ops.combine(x, y, "minimum"),
    lambda ops, x, y: ops.combine(x, ops.cos_sim(x, y).similarity, "multiply"),
    lambda ops, x, y: ops.dequantize(*ops.quantize(x, dtype="int8")),
    lambda ops, x, y: ops.topk(x, N, axis=0).values,
    lambda ops, x, y: ops.reshape(ops.reshape(x, -1), (N, N)),
    lambda ops, x, y: ops.knn(x, y, N, metric="cosine").distances,
    lambda ops, x, y: ops.matmul(x, ops.quantize(y, dtype="int8", channel_axis=1), alpha=0.25),
    nearest_rows,
    matches,
    sparse_gradient,
]


@pytest.fixture(
    scope="module",
    params=[
        "numpy",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("numba", "emulated")),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
def served(request, tmp_path_factory):
    if request.param == "emulated":
        server = Rigged(
            tmp_path_factory.mktemp("gpu"), backend="cuda", env={"RIG_CUDA": "emulated"}
        )
    elif request.param == "gpu":
        cuda_backend("gpu")
        server = Server(backend="cuda")
    else:
        server = Server(backend=request.param)
    with server, server.client(timeout=600) as client:
        if request.param in ("numpy", "numba"):
            with tensorwire.embedded(backend=request.param) as embedded:
                yield BothWays(embedded, client)
        else:
            yield client


@pytest.mark.parametrize("seed", range(6))
def test_a_random_pipeline_gives_the_bits_of_its_steps(served, seed):
    rng = np.random.default_rng(seed)
    sent, stored = rng.standard_normal((2, N, N), np.float32)
    served.put("stored", stored)
    pipeline = served.pipeline()
    values, expected = [sent, "stored"], [sent, "stored"]
    for chain in rng.permutation(CHAINS):
        x, y = rng.integers(len(values), size=2)
        values.append(chain(pipeline, values[x], values[y]))
        expected.append(chain(served, expected[x], expected[y]))
    pipeline.put("last", values[-1])
    wanted = rng.permutation(range(2, len(values)))[: len(CHAINS) - seed]
    for got, place in zip(pipeline.run(*(values[i] for i in wanted)), wanted, strict=True):
        assert_same(got, expected[place])
    assert_same(served.get("last"), expected[-1])


@pytest.mark.slow
def test_no_tensor_leaves_the_gpu_between_steps(tmp_path, rng):
    """Only flags and counts may, such as whether the indices are in range."""
    server = Rigged(tmp_path, backend="cuda", env={"RIG_CUDA": "emulated"})
    with server, server.client(timeout=600) as client:
        p = client.pipeline()
        x = p.transpose(rng.standard_normal((N, N), np.float32))
        values = [chain(p, x, x) for chain in CHAINS]
        (tmp_path / "downloads").write_text("")
        assert p.run(values[-1]).nbytes == 4 * N * N
    *between, last = map(int, (tmp_path / "downloads").read_text().split())
    assert [size for size in between if size > 32] == []
    assert last == 4 * N * N
