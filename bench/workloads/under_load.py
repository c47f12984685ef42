"""The latency of a short call beside two long ones, against the same call on an idle server."""

import contextlib
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from bench.data import gaussian
from bench.workload import ALONE, THREADS, Workload
from tensorwire.v1 import compute_pb2, compute_pb2_grpc
from tests.support.servers import Server, eventually

CALLERS = 2
# The load runs for this long before it is first met, and then before each short call.
HEAD_START_SECONDS, RUN_UP_SECONDS = 0.5, 0.02
K = 10


@contextlib.contextmanager
def serving(d, **env):
    server = Server("--threads", THREADS, backend="numba", env=env)
    with server, server.client() as client:
        client.put("corpus", d.corpus)
        yield server, client


@contextlib.contextmanager
def loaded(server, search):
    """Repeats ``search`` from each caller, and cancels it at the end. Gives their futures."""

    def repeat():
        while True:
            for _ in run(iter([compute_pb2.RunRequest(knn=search)])):
                pass

    with ThreadPoolExecutor(CALLERS) as callers, server.channel() as channel:
        grpc.channel_ready_future(channel).result()
        run = compute_pb2_grpc.ComputeServiceStub(channel).Run
        yield [callers.submit(repeat) for _ in range(CALLERS)]


def beside(name, data, search, short, reference, cold=False):
    """Contenders take turns, so the loaded server is stopped except around its own calls."""

    def prepare(ops, d):
        with contextlib.ExitStack() as stack:
            env = {"NUMBA_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
            d.server, d.client = stack.enter_context(serving(d, **(env if cold else {})))
            short(d.client, d)
            if not cold:
                d.client.knn(d.corpus[:512], "corpus", K)  # Loads the kernels of a large search.
            logged = len(d.server.log)
            d.load = stack.enter_context(
                loaded(d.server, {"corpus": {"stored": "corpus"}} | search)
            )
            stack.callback(d.server.process.send_signal, signal.SIGCONT)
            eventually(lambda: not cold or "compiling" in d.server.log[logged:])
            time.sleep(HEAD_START_SECONDS)
            yield

    def before(ops, d):
        for caller in d.load:
            if caller.done():
                caller.result()  # Raises what ended the load.
        d.server.process.send_signal(signal.SIGCONT)
        time.sleep(RUN_UP_SECONDS)

    def ours(ops, d):
        result = short(d.client, d)
        d.server.process.send_signal(signal.SIGSTOP)
        return result

    def alone(d):
        with serving(d) as (_, client):
            yield lambda: short(client, d)

    return Workload(
        name=name,
        section="Latency under load",
        data=lambda scale: data(),
        on="own",
        prepare=prepare,
        before=before,
        ours=ours,
        peers={ALONE: alone},
        peers_are_ours=True,
        target_slowdown=(5, 0.05),
        reference=reference,
        tolerance=1e-5,
    )


def nearest(client, d):
    return client.knn(d.queries, "corpus", K).distances


def exact_nearest(d):
    corpus, queries = d.corpus.astype(float), d.queries.astype(float)
    squares = (queries**2).sum(1)[:, None] + (corpus**2).sum(1) - 2 * queries @ corpus.T
    return np.sqrt(np.sort(squares)[:, :K])


def searched(rows, features, queries=1):
    return lambda: {
        "corpus": gaussian(rows, features),
        "queries": gaussian(queries, features, seed=1),
    }


WORKLOADS = [
    beside(
        "knn, 16 queries, beside two self-searches of 100k × 384",
        searched(100_000, 384, queries=16),
        {"k": K},
        nearest,
        exact_nearest,
    ),
    beside(
        "knn, 1 query, beside two self-searches of 16,000 × 2 with k = 1,000",
        searched(16_000, 2),
        {"k": 1000},
        nearest,
        exact_nearest,
    ),
    beside(
        "max_abs of one number, beside two searches of 2M × 1 with k = 2M",
        searched(2_000_000, 1),
        {"k": 2_000_000, "queries": {"tensor": {"shape": [1], "values": [0.5]}}},
        lambda client, d: client.max_abs([1.0]),
        lambda d: np.float64(1),
    ),
    beside(
        "cos_sim of two vectors, beside two first searches that compile",
        searched(20_000, 64),
        {"k": K},
        lambda client, d: client.cos_sim(np.float32([3, 4]), np.float32([4, 3])).similarity,
        lambda d: np.float64(24 / 25),
        cold=True,
    ),
]
