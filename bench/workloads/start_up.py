"""From a new Python process to its first answer."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from bench.chroma import NO_TELEMETRY
from bench.workload import ONE_CALL_EMBEDDED, Workload

LOCAL = """
import numpy, tensorwire
with tensorwire.local() as client:
    print(client.cos_sim(numpy.float32([3, 4]), numpy.float32([4, 3])).similarity)
"""
EMBEDDED = """
import tensorwire
with tensorwire.embedded() as client:
    docs = client.create_collection("docs", 2, metric="sqeuclidean")
    docs.upsert(["a", "b", "c"], [[1.0, 0.0], [0.0, 2.0], [3.0, 4.0]])
    print(*docs.search([3.0, 3.0], 3).distances)
"""
CHROMA = """
import chromadb
docs = chromadb.EphemeralClient().create_collection("docs", embedding_function=None)
docs.upsert(["a", "b", "c"], [[1.0, 0.0], [0.0, 2.0], [3.0, 4.0]])
print(*docs.query([3.0, 3.0], n_results=3)["distances"][0])
"""


def printed_by(program, **variables):
    command, env = [sys.executable, "-c", program], os.environ | variables
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(run.stderr)
    return np.array(run.stdout.split(), float)


def with_an_empty_cache(ops, d):
    with tempfile.TemporaryDirectory() as folder:
        return printed_by(EMBEDDED, NUMBA_CACHE_DIR=folder)


WORKLOADS = [
    Workload(
        name="a new process with an empty kernel cache: create, upsert 3 rows, search",
        section=ONE_CALL_EMBEDDED,
        on="own",
        data=lambda scale: {},
        ours=with_an_empty_cache,
        peers={"Chroma's ephemeral client": lambda d: partial(printed_by, CHROMA, **NO_TELEMETRY)},
        target=1,
        reference=lambda d: np.array([1, 10, 13]),
        tolerance=1e-6,
        chart=True,
    ),
    Workload(
        name="a new Python process to the first answer of local(), warm cache",
        section="The wire and start-up",
        on="own",
        data=lambda scale: {},
        ours=lambda ops, d: printed_by(LOCAL),
        target_seconds=2,
        reference=lambda d: np.array([24 / 25]),
        tolerance=1e-6,
    ),
]
