"""A user's program that follows the release's manual, run with whichever client is on the path.

``python -m tests.release.program ADDRESS OUTPUT.npz EDITION``

The edition ``released`` is the program as it was written. ``upgraded`` also takes the changelog's
steps, and ``server-upgraded`` those that the released client can take.
"""

import asyncio
import dataclasses
import datetime
import sys

import numpy as np

import tensorwire
from tests.release.data import tensor

# Enough rows that a tensor is streamed in more than one chunk.
MANY = 50_000
CLASSES = 6
# A large result is kept as this many of its values, evenly spread.
SAMPLE = 64
# Each upgrade step as the changelog words it, and the arguments that it adds to a call.
STEPS = {
    "strict=False": {"strict": False},
    "min_squared_norm=1e-8": {"min_squared_norm": 1e-8},
    "the first such axis": {"axis": 0},
    'quantize="int8"': {"quantize": "int8"},
    "channel_axis=AXIS": {"channel_axis": 0},
    'dtype="float32"': {"dtype": "float32"},
    "persistent=False": {"persistent": False},
    "tls=False": {"tls": False},
}
# The steps of these results set fields that the released client does not have.
NEEDS_NEW_CLIENT = ("codes of NaN", "square layer")
edition = "upgraded"


def step(name):
    return {} if edition == "released" else STEPS[name]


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
        "take": ((x, labels), {}),
        "topk": ((x, 2), {"largest": True}),
        "reduce": ((x, "mean"), {"axis": 1, "keepdims": True}),
        "combine": ((x, y, "maximum"), {}),
        "reshape": ((x, (3, -1)), {}),
        "cast": ((x, "float32"), {}),
    }


def changed_defaults(client):
    short, square = np.array([1e-6, 0]), tensor(14, "f4", 3, 3)
    yield "short vectors", client.cos_sim(short, short, **step("min_squared_norm=1e-8"))
    yield "two axes of 3", client.cross(square, square.T, **step("the first such axis"))
    codes, max_abs = client.quantize(tensor(15, "f4", 5, 3), dtype="int8", channel_axis=0)
    layer = tensorwire.Quantized(codes, max_abs)
    yield "layer", client.matmul(square, layer, transpose_y=True, **step('quantize="int8"'))
    tensorwire.Client("server.test:1", token="never-sent", **step("tls=False")).close()
    if edition != "server-upgraded":
        yield "codes of NaN", client.quantize([np.nan, 1.0, -0.5], **step("strict=False"))
        layer = tensorwire.Quantized(codes[:3], max_abs[:3], **step("channel_axis=AXIS"))
        product = client.matmul(square, layer, transpose_y=True, **step('quantize="int8"'))
        yield "square layer", product


def store(client, rows):
    table, some = tensor(11, "f4", rows, 3), np.arange(0, rows, 2)
    yield "put", (first := client.put("table", table, if_version="", **step("persistent=False")))
    yield "append", client.append("table", table[::-1], if_version=first.version)
    yield "set_rows", client.set_rows("table", some, tensor(12, "f8", len(some), 3))
    yield "add_to_rows", client.add_to_rows("table", some // 4, table[some], scale=0.5)
    yield "put a copy", client.put("copy", first, persistent=True)
    yield "get", client.get("copy")
    yield "get rows", client.get("table", indices=np.arange(rows)[::-1])
    yield "op on a stored tensor", client.knn(table[:2], "copy", 3)
    yield "stat", client.stat("copy")
    yield "list_tensors", tuple(client.list_tensors())
    yield "stale write", refusal(client.append, "table", table, if_version=first.version)
    yield "update of a file", refusal(client.set_rows, "copy", [0], table[:1])
    yield "wrong shape", refusal(client.cdist, "table", np.ones((rows, 2)))
    client.delete("table")
    client.delete("copy")
    yield "delete", refusal(client.get, "table")


def pipeline(client, rows):
    client.put("weight", tensor(16, "f4", CLASSES - 1, 3), **step("persistent=False"))
    code, p = tensorwire.SimpleCode(np.arange(rows) % CLASSES, CLASSES), client.pipeline()
    x = -(2 * p.cast(tensor(17, "f8", rows, 3), "float32") - 1) / 4 + 0.5
    grads = p.hsigmoid_loss_grad(x, code, "weight", sparse=True)
    update = p.add_to_rows("weight", grads.rows, grads.dweight, scale=-1 / rows)
    yield "pipeline", p.run(update, grads.loss, p.knn(p.take(x, 1), x, k=3), p.stat("weight"))
    yield "after a pipeline", client.get("weight")
    client.delete("weight")


def collection(client, rows):
    docs = client.create_collection("docs", dim=3, p=1, **step('dtype="float32"'))
    ids, vectors, numbers = (
        [f"doc-{n}" for n in range(rows)],
        tensor(18, "f8", rows, 3),
        range(rows),
    )
    fields = {
        "year": 2000 + np.arange(rows) % 25,
        "score": [None if n % 3 else n / 4 for n in numbers],
        "draft": tensor(19, bool, rows),
        "day": np.datetime64("2026-01-01") + np.arange(rows),
        "text": [f"text {n}" for n in numbers],
        "tags": [["x", "y"][: n % 3] for n in numbers],
    }
    docs.upsert(ids, vectors, fields=fields)
    docs.update(ids[:2], {"text": ["new", None]})
    yield "delete rows", docs.delete(ids[:5], where={"year": {"$in": [2003, 2007]}})
    yield "collections", (client.collection("docs").info(), *client.list_collections())
    either = {"$or": [{"tags": {"$contains": "y"}}, {"$not": {"score": {"$gte": 1}}}]}
    yield "count", docs.count(where=either)
    yield "get by id", docs.get(ids[4::-1], vectors=True)
    yield "get a page", docs.get(where={"score": {"$exists": True}}, limit=3, after=ids[0])
    recent = {"day": {"$gt": datetime.date(2026, 1, 2)}, "draft": {"$ne": True}}
    yield "search", docs.search(vectors[:2], k=3, where=recent, fields=None)
    yield "self search", docs.search(None, k=2, where={"$id": {"$in": ids[:6]}})
    yield "radius_search", docs.radius_search(vectors[:2], 1.5, max_neighbors=4, fields=["year"])
    yield "missing id", refusal(docs.update, ["absent"], {"year": [1]})
    yield "unknown field", refusal(docs.count, where={"absent": 1})
    client.delete_collection("docs")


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
        docs = await client.create_collection("async", 3, **step('dtype="float32"'))
        await docs.upsert(np.arange(rows), result.T)
        p = client.pipeline()
        results = result, await docs.search([0, 0, 0], 2), await p.run(p.max_abs(result))
        await client.delete_collection("async")
        return results


def results(address):
    with tensorwire.Client(address) as client:
        yield "info", (client.info().backend, client.info().memory_limit)
        yield from changed_defaults(client)
        for size, rows in (("unary", 8), ("streamed", MANY)):
            for op, (arguments, options) in ops(rows).items():
                yield f"{size} {op}", getattr(client, op)(*arguments, **options)
            for part in (store, pipeline, collection):
                yield from ((f"{size} {name}", result) for name, result in part(client, rows))
            yield f"{size} AsyncClient", asyncio.run(asynchronously(address, rows))


def arrays(name, result):
    """``result`` as named arrays. A tensor's version is left out, since it is random."""
    if isinstance(result, tensorwire.StoredTensor):
        result = str((result.name, result.shape, result.dtype.name, result.persistent))
    elif isinstance(result, tensorwire.CollectionInfo):
        settings = result.name, result.dim, result.metric, result.p, result.dtype.name
        result = str((*settings, result.persistent, result.count, result.id_type, result.fields))
    elif dataclasses.is_dataclass(result):
        result = {key: each for key, each in vars(result).items() if not key.startswith("_")}
    if isinstance(result, tuple | dict):
        for key, field in result.items() if isinstance(result, dict) else enumerate(result):
            yield from arrays(f"{name}[{key}]", field)
    elif result is not None:
        array = np.asarray(result)
        if array.dtype == object or np.ma.isMaskedArray(result):  # A field, whose nulls count.
            name, array = f"{name} {array.dtype}", np.array(repr(result.tolist()))
        yield f"{name} {array.shape}", array.ravel()[:: array.size // SAMPLE + 1]


if __name__ == "__main__":
    address, output, edition = sys.argv[1:]
    np.savez_compressed(output, **dict(pair for each in results(address) for pair in arrays(*each)))
    print(tensorwire.__file__)
