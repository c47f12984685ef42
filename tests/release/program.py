"""A user's program: every op and store method, run with whichever client is on the path.

``python -m tests.release.program ADDRESS OUTPUT.npz``
"""

import asyncio
import dataclasses
import sys

import numpy as np

import tensorwire
from tests.release.data import tensor

# Enough rows that a tensor is streamed in more than one chunk.
MANY = 50_000
CLASSES = 6
# A large result is kept as this many of its values, evenly spread.
SAMPLE = 64


def ops(rows):
    """Each op's arguments and options, with ``rows`` rows in its largest tensors."""
    x, y, grad, tmat = (tensor(seed, "f8", rows, 3) for seed in range(4))
    few, weight, bias = tensor(4, "f8", 4, 3), tensor(5, "f8", 5, 3), tensor(6, "f8", 5)
    labels, mask = np.arange(rows) % CLASSES, tensor(7, bool, rows)
    paths = tensorwire.huffman_paths([3, 3, 4, 4, 8, 9])
    simple, by_class = tensorwire.SimpleCode(labels, CLASSES), tensorwire.ClassCode(labels, paths)
    custom = tensorwire.CustomCode(*(table[labels] for table in paths))
    return {
        "cos_sim": ((x, y), {"min_squared_norm": 0.5}),
        "cos_sim_grad": ((x, y, tensor(8, "f8", rows)), {}),
        "cdist": ((x, few), {"p": 1}),
        "cdist_grad": ((x, few, tensor(9, "f8", rows, 4)), {"wrt": "x"}),
        "knn": ((few, x, rows), {"metric": "cosine", "mask": mask, "exclude": [1]}),
        "radius_search": ((few, x, 1.5), {"metric": "chebyshev"}),
        "cross": ((x, y), {"axis": -1}),
        "cross_grad": ((x, y, grad), {}),
        "max_abs": ((x,), {"channel_axis": 1}),
        "quantize": ((x,), {"dtype": "int8", "max_abs": 0.75}),
        "dequantize": ((tensor(10, "i2", rows, 4), [1, 2, 3, 4]), {"channel_axis": 1}),
        "transpose": ((x,), {"axes": (1, 0)}),
        "matmul": ((x, few), {"transpose_y": True, "alpha": 2, "quantize": "int16"}),
        "bit_code_paths": ((labels, CLASSES), {}),
        "bit_code_add": ((simple, tmat, bias), {}),
        "bit_code_add_grad": ((custom, tmat, bias), {}),
        "bit_code_sum": ((by_class, tmat), {"scale": -2}),
        "bit_code_sub": ((simple, tmat), {}),
        "bit_code_mul": ((custom, tmat, weight, x), {}),
        "bit_code_mul_grad_weight": ((by_class, tmat, weight, x), {}),
        "bit_code_mul_grad_weight_sparse": ((simple, tmat, x), {}),
        "bit_code_mul_grad_error": ((custom, tmat, weight, x), {}),
        "hsigmoid_loss": ((x, simple, weight, bias), {"paddle_compat": True}),
        "hsigmoid_loss_grad": ((x, by_class, weight, bias), {"sparse": True}),
        "hsigmoid_topk": ((x, paths, weight, bias, 2), {}),
    }


def store(client, rows):
    table, some = tensor(11, "f4", rows, 3), np.arange(0, rows, 2)
    yield "put", (first := client.put("table", table, if_version="", persistent=False))
    yield "append", client.append("table", table[::-1], if_version=first.version)
    yield "set_rows", client.set_rows("table", some, tensor(12, "f8", len(some), 3))
    yield "add_to_rows", client.add_to_rows("table", some // 4, table[some], scale=0.5)
    yield "put a copy", client.put("copy", first, persistent=True)
    yield "get", client.get("copy")
    yield "get rows", client.get("table", indices=np.arange(rows)[::-1])
    yield "op on a stored tensor", client.knn(table[:2], "copy", 3)
    yield "list_tensors", tuple(client.list_tensors())
    yield "stale write", refusal(client.append, "table", table, if_version=first.version)
    yield "update of a file", refusal(client.set_rows, "copy", [0], table[:1])
    yield "wrong shape", refusal(client.cdist, "table", np.ones((rows, 2)))
    client.delete("table")
    client.delete("copy")
    yield "delete", refusal(client.get, "table")


def refusal(method, *arguments, **options):
    try:
        method(*arguments, **options)
    except tensorwire.TensorwireError as error:
        return f"{type(error).__name__} {error.reason}"
    return "accepted"


async def asynchronously(address, rows):
    async with tensorwire.AsyncClient(address) as client:
        await client.put("async", tensor(13, "f8", rows, 3))
        result = await client.transpose("async")
        await client.delete("async")
        return result


def results(address):
    with tensorwire.Client(address) as client:
        yield "info", (client.info().backend, client.info().memory_limit)
        for size, rows in (("unary", 8), ("streamed", MANY)):
            for op, (arguments, options) in ops(rows).items():
                yield f"{size} {op}", getattr(client, op)(*arguments, **options)
            for step, result in store(client, rows):
                yield f"{size} {step}", result
            yield f"{size} AsyncClient", asyncio.run(asynchronously(address, rows))


def arrays(name, result):
    """``result`` as named arrays. A tensor's version is left out, since it is random."""
    if isinstance(result, tensorwire.StoredTensor):
        result = str((result.name, result.shape, result.dtype.name, result.persistent))
    elif dataclasses.is_dataclass(result):
        result = tuple(vars(result).values())
    if isinstance(result, tuple):
        for place, field in enumerate(result):
            yield from arrays(f"{name}[{place}]", field)
    elif result is not None:
        array = np.asarray(result)
        yield f"{name} {array.shape}", array.ravel()[:: array.size // SAMPLE + 1]


if __name__ == "__main__":
    address, output = sys.argv[1:]
    np.savez_compressed(output, **dict(pair for each in results(address) for pair in arrays(*each)))
    print(tensorwire.__file__)
