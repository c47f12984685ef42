"""The writes that made the recorded data folders. That of 0.1.0 has only the tensors."""

import numpy as np

from tests.release.data import tensor
from tests.support.servers import eventually

TYPES = ["bool", "float16", "float32", "float64"]
TYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

TENSORS = {
    **{dtype: tensor(seed, dtype, 5, 3) for seed, dtype in enumerate(TYPES)},
    "scalar": np.array(0.25, np.float32),
    "no-rows": np.zeros((0, 7), np.float32),
    "no-columns": np.zeros((3, 0), np.int64),
    "Rank_4.v2": tensor(20, "float64", 2, 3, 1, 2),
    "special": np.array([np.nan, np.inf, -np.inf, -0.0, 5e-324]),
    "appended": tensor(21, "float32", 120, 8),
    "replaced": tensor(22, "int16", 4),
    "torn": tensor(23, "float32", 2, 4),
}


def write_tensors(client):
    client.put("replaced", np.ones((9, 9)), persistent=True)
    client.put("deleted", [1], persistent=True)
    client.delete("deleted")
    for name, values in TENSORS.items():
        client.put(name, values[:9] if name == "appended" else values, persistent=True)
    client.append("appended", TENSORS["appended"][9:])


def write_collections(client, folder):
    """Their logs have every kind of batch and of field."""
    docs, ids = client.create_collection("docs", 4, metric="cosine"), ["a", "é", "", "d", "e"]
    fields = {
        "flag": [True, None, False, True, False],
        "n": [0, 2**63 - 1, None, -1, 4],
        "price": np.float32([4.7, 0.1, np.nan, 2, 3]),
        "day": np.datetime64("2026-01-02T03:04:05.000006") + np.arange(5),
        "text": ["A", "", None, "line\nbreak", "E"],
        "tags": [["x", ""], [], None, ["y"], ["x"]],
        "none": [None] * 5,
    }
    docs.upsert(ids, tensor(24, "float32", 5, 4), fields=fields)
    docs.update(["é"], {"text": ["new"], "later": [1.5]})
    docs.upsert(["d", "not-finite"], [[1, 2, 3, 4], [np.nan, np.inf, 0, 0]], fields={"n": [7, 8]})
    docs.delete(["e"])

    client.create_collection("empty", 2)
    bits = client.create_collection("bits", 2, metric="bit_hamming", dtype="uint64")
    bits.upsert([-1, 2**63 - 1], np.uint64([[2**64 - 1, 1], [0, 3]]))
    compacted = client.create_collection("compacted", 8, p=3, dtype="float16")
    numbers = np.arange(100_000)
    compacted.upsert(numbers, tensor(25, "float16", len(numbers), 8), fields={"n": numbers})
    compacted.delete(where={"n": {"$gte": 6}})
    eventually(lambda: (folder / "compacted@vectors.npy").stat().st_size < 1000)
    compacted.upsert([3], np.ones((1, 8)))


def leave_debris(folder):
    """What a crash leaves of an append, and of a put."""
    with (folder / "torn.npy").open("ab") as file:
        file.write(b"\xff" * 21)
    (folder / ".tensorwire-0123456789ab.tmp").write_bytes(b"\x93NUMPY")


def described(client):
    """Each tensor's version, and all that each collection holds."""
    found = {each.name: each.version for each in client.list_tensors()}
    for info in client.list_collections():
        collection = client.collection(info.name)
        ids, vectors, fields = collection.get(vectors=True)
        settings = info.dim, info.metric, info.p, info.dtype.name, info.persistent, info.count
        nearest = collection.search(np.ones(info.dim, info.dtype), 3).ids
        columns = {"$id": ids, "$vector": vectors, "$nearest": nearest, **fields}
        found[f"collection {info.name}"] = {
            "$info": repr((*settings, info.id_type, info.fields)),
            **{name: repr(column.tolist()) for name, column in columns.items()},
        }
    return found
