"""A user's program. `mypy --strict` checks it against the installed package, and then it runs."""

import asyncio
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import tensorwire
from tensorwire.v1 import tensor_pb2

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.int64]

CORPUS = np.array([[0, 0], [3, 4], [6, 8]], np.float32)


def search(client: tensorwire.Client) -> list[int]:
    stored = assert_type(client.put("points", CORPUS), tensorwire.StoredTensor)
    assert_type(stored.shape, tuple[int, ...])
    assert_type(client.list_tensors(), list[tensorwire.StoredTensor])
    assert_type(client.info().memory_used, int)
    assert_type(client.cdist(CORPUS, stored, p=1), Floats)
    assert_type(client.cos_sim(CORPUS, [1.0, 0.0]).similarity, Floats)
    assert_type(client.cdist_grad(CORPUS, CORPUS, np.ones((3, 3)), wrt="x").dy, Floats | None)
    assert_type(client.radius_search(None, stored, 5).offsets, Indices)
    assert_type(client.bit_code_paths([0, 1], 4).path_table, Indices)
    codes, max_abs = client.quantize(CORPUS, dtype="int8")
    assert_type(client.dequantize(codes, max_abs), NDArray[np.float32])
    distances, indices = client.knn([5.0, 7.0], "points", k=2)
    assert_type(distances, Floats)
    return [int(row) for row in assert_type(indices, Indices)]


def chain(client: tensorwire.Client) -> None:
    p = assert_type(client.pipeline(), tensorwire.Pipeline)
    found = p.knn([5.0, 7.0], "points", k=2)
    rows = assert_type(p.take("points", found.indices), tensorwire.Value)
    scaled = assert_type(-rows / 2 + 1, tensorwire.Value)
    loss = p.hsigmoid_loss(scaled, tensorwire.SimpleCode(found.indices, 4), CORPUS)
    p.matmul(scaled, p.quantize(CORPUS, dtype="int8"), transpose_y=True)
    assert_type(p.run(), None)
    assert_type(p.run(loss), NDArray[Any])
    assert_type(p.run(found), tensorwire.Neighbors)
    assert_type(p.run(p.put("scaled", scaled)), tensorwire.StoredTensor)
    assert_type(p.run(p.stat("scaled"), loss), tuple[tensorwire.StoredTensor, NDArray[Any]])


async def search_async(address: str) -> list[int]:
    async with tensorwire.AsyncClient(address) as client:
        assert_type(client, tensorwire.AsyncClient)
        assert_type(await client.append("points", [[5, 7]]), tensorwire.StoredTensor)
        assert_type(await client.matmul(CORPUS, CORPUS, transpose_y=True), Floats)
        code = tensorwire.SimpleCode([0, 1, 2], 4)
        grads = await client.hsigmoid_loss_grad(CORPUS, code, CORPUS, sparse=True)
        assert_type(grads.rows, Indices | None)
        p = assert_type(client.pipeline(), tensorwire.AsyncPipeline)
        assert_type(await p.run(p.stat("points")), tensorwire.StoredTensor)
        found = assert_type(await client.knn([5.0, 7.0], "points", k=2), tensorwire.Neighbors)
        return [int(row) for row in found.indices]


async def mistakes(client: tensorwire.Client, later: tensorwire.AsyncClient) -> None:
    """Never called. Strict mode reports an ignore that hides nothing, so each must be caught."""
    client.knn(CORPUS, "points", k="2")  # type: ignore[arg-type]
    client.cdist(CORPUS, CORPUS, metric="cosin")  # type: ignore[arg-type]
    print(later.knn(CORPUS, "points", k=2).indices)  # type: ignore[attr-defined]
    p = client.pipeline()
    p.reduce("points", "median")  # type: ignore[arg-type]
    print(p.knn(CORPUS, "points", k=2).indices.shape)  # type: ignore[attr-defined]
    tensor_pb2.Tensor(data="text")  # type: ignore[arg-type]


if __name__ == "__main__":
    with tensorwire.local(backend="numpy") as private:
        print(search(private), asyncio.run(search_async(private.address)))
        chain(private)
