"""Servers that can be watched and steered, and calls through the generated stubs."""

import functools
import re
import subprocess
import threading
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tensorwire.v1 import compute_pb2, compute_pb2_grpc, store_pb2_grpc, tensor_pb2
from tensorwire.wire.schema import REASON_TRAILER
from tests.support.servers import Server, clean_environment, eventually, server_command

ROOT = Path(__file__).parents[2]
MIB = 1 << 20
# Against hanging. No test is timed by it.
PATIENCE = 60
SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


class Watched(Server):
    """Has two threads, metrics, and stubs on a channel of its own."""

    def __init__(self, *flags, **options):
        super().__init__("--threads", 2, "--metrics-listen", "127.0.0.1:0", *flags, **options)
        self.connect()

    def connect(self):
        self.raw = self.channel()
        self.compute = compute_pb2_grpc.ComputeServiceStub(self.raw)
        self.store = store_pb2_grpc.StoreServiceStub(self.raw)

    def __exit__(self, *exception):
        self.raw.close()
        super().__exit__(*exception)

    def address_of(self, service):
        return re.search(rf"{service} on ([\d.:]+)", self.log)[1]

    def metrics_page(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.address_of('metrics')}/metrics") as page:
            return page.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have ``labels``."""
        lines = self.metrics_page().splitlines()
        wanted = "\n".join(x for x in lines if re.match(rf"tensorwire_{name}\b", x))
        families = text_string_to_metric_families(wanted)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def until(self, name, value, **labels):
        eventually(lambda: self.metric(name, **labels) == value, PATIENCE)

    def settle(self, used=0):
        """Waits until no call is open, and checks that none has left memory reserved."""
        self.until("open_calls", 0)
        assert self.metric("memory_used_bytes") == used

    def cpu_seconds(self):
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])


class Rigged(Watched):
    """See `tests.support.rigged`."""

    module = "tests.support.rigged"

    def __init__(self, folder, *flags, env=None, **options):
        self.folder = folder
        env = {"RIG_FOLDER": str(folder), **(env or {})}
        super().__init__(*flags, env=env, cwd=ROOT, **options)

    @contextmanager
    def set(self, switch):
        (self.folder / switch).touch()
        try:
            yield
        finally:
            (self.folder / switch).unlink()

    @property
    def passes(self):
        """How many times a worker has begun to compute."""
        return self._count("passes")

    @property
    def waits(self):
        """How many calls have got in line for a shared pass."""
        return self._count("waits")

    def _count(self, name):
        count = self.folder / name
        return count.stat().st_size if count.exists() else 0


def refused_start(*flags, module="tensorwire_server", **variables):
    """The message of a server that must not start."""
    ended = subprocess.run(
        server_command("--listen=127.0.0.1:0", "--backend=numpy", *flags, module=module),
        env=clean_environment(**variables),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert ended.returncode == 1, ended.stderr
    assert "Traceback" not in ended.stderr
    return ended.stderr


def health(channel, service=""):
    request = health_pb2.HealthCheckRequest(service=service)
    return health_pb2_grpc.HealthStub(channel).Check(request, PATIENCE).status


def plaintext(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def verdict(error):
    """The status and the reason of a call that has ended."""
    return error.code().name, dict(error.trailing_metadata() or ()).get(REASON_TRAILER)


@contextmanager
def refusal(code, reason, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert verdict(caught.value) == (code, reason), caught.value.details()
    assert re.search(text, caught.value.details()), caught.value.details()


def operand(array=None, **tensor):
    """An array, or the fields of a tensor that is float32 unless they say otherwise."""
    if array is not None:
        dtype = f"DATA_TYPE_{array.dtype.name.upper()}"
        tensor = {"dtype": dtype, "shape": array.shape, "data": array.tobytes()}
    return tensor_pb2.Operand(tensor={"dtype": "DATA_TYPE_FLOAT32", **tensor})


def array_of(tensor):
    dtype = tensor_pb2.DataType.Name(tensor.dtype).removeprefix("DATA_TYPE_").lower()
    return np.frombuffer(tensor.data, dtype).reshape(tensor.shape)


@functools.cache
def endless():
    """A request that needs little memory, and has 10 billion powers to take."""
    rows = np.random.default_rng(0).integers(-99, 99, (36_000, 100), np.int8)
    return compute_pb2.KnnRequest(queries=operand(rows[:3000]), corpus=operand(rows), k=1, p=1.7)


class Upload:
    """A ``max_abs`` of ``mib`` MiB of ones. It sends ``first`` MiB, and the rest on `finish`."""

    def __init__(self, stub, mib, first=0, **options):
        self._resume = threading.Event()
        self.call = stub.Run(self._messages(mib, first), **options)
        self.call.add_done_callback(lambda call: self._resume.set())

    def _messages(self, mib, first):
        size = int(mib * MIB)
        yield compute_pb2.RunRequest(max_abs={"x": operand(shape=[size // 4], stream_id=1)})
        data = np.ones(MIB // 4, np.float32).tobytes()
        for sent in range(0, size, MIB):
            if sent == first * MIB:
                self._resume.wait()
            yield compute_pb2.RunRequest(chunk={"stream_id": 1, "data": data[: size - sent]})

    def admitted(self):
        assert "tensorwire-admitted" in dict(self.call.initial_metadata())
        return self

    def finish(self):
        self._resume.set()
        (reply,) = self.call
        assert array_of(reply.max_abs.result) == 1


def empty(client):
    for tensor in client.list_tensors():
        client.delete(tensor.name)
    for collection in client.list_collections():
        client.delete_collection(collection.name)
