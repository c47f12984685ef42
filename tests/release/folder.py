"""The tensors of the recorded data folder, and the writes that made it."""

import numpy as np

from tests.release.data import tensor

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


def write(client, folder):
    client.put("replaced", np.ones((9, 9)), persistent=True)
    client.put("deleted", [1], persistent=True)
    client.delete("deleted")
    for name, values in TENSORS.items():
        client.put(name, values[:9] if name == "appended" else values, persistent=True)
    client.append("appended", TENSORS["appended"][9:])
    # What a crash leaves of an append, and of a put.
    with (folder / "torn.npy").open("ab") as file:
        file.write(b"\xff" * 21)
    (folder / ".tensorwire-0123456789ab.tmp").write_bytes(b"\x93NUMPY")
