"""What checksums cost, beside the same code with none, and how far a replica lags."""

import functools
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from bench.data import gaussian
from bench.workload import Workload, absolute

SECTION = "The data folder"
UNSUMMED = "no checksums"
STRIDE = 4099
# Checksums may take 15% of the time.
TARGET = 0.85


@contextmanager
def serving(summed):
    from tests.support.servers import Server

    module = "tensorwire_server" if summed else "bench.unsummed"
    kind = type("Server", (Server,), {"module": module})
    with (
        tempfile.TemporaryDirectory() as folder,
        kind("--data-dir", folder) as server,
        server.client() as client,
    ):
        yield client


@contextmanager
def putting(d, summed):
    with serving(summed) as client:

        def put():
            client.put("x", d.x, persistent=True)
            return lambda: client.get("x")  # Called only to check the result.

        yield put


@contextmanager
def loading(d, summed):
    """The part of start-up that reads the folder. The rest would only dilute the cost."""
    from bench import unsummed
    from tensorwire_server.core import mappings
    from tensorwire_server.core.spec import Spec
    from tensorwire_server.store.disk.changes import Replace
    from tensorwire_server.store.disk.folder import Folder
    from tensorwire_server.store.disk.replica import Replica

    def load():
        file = Replica(folder.path).changes()["x"]
        array = mappings.empty(file.spec)
        file.load(array)
        return array

    if not summed:
        unsummed.skip_checksums()
    with tempfile.TemporaryDirectory() as path, closing(Folder(Path(path))) as folder:
        with closing(folder.draft("x", Spec(d.x.shape, d.x.dtype))) as draft:
            draft.fill([d.x])
            folder.commit([Replace("x", draft)])
        yield load


def numpy_load(d):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.npy")
        np.save(path, d.x)
        yield functools.partial(np.load, path)


def workload(name, timed, on, **peers):
    def prepare(ops, d):
        with timed(d, summed=True) as d.call:
            yield

    def unsummed(d):
        with timed(d, summed=False) as call:
            yield call

    return Workload(
        name=name,
        on=on,
        section=SECTION,
        data=lambda scale: {"x": gaussian(1 << 16, 512)},
        prepare=prepare,
        ours=lambda ops, d: d.call(),
        peers={UNSUMMED: unsummed, **peers},
        target=TARGET,
        against=UNSUMMED,
        peers_are_ours=not peers,
        reference=lambda d: d.x[::STRIDE],
        sample=lambda result, d: (result() if callable(result) else result)[::STRIDE],
        error=absolute,
        tolerance=0,
    )


def following(ops, d):
    from tests.support.servers import Server

    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        d.writer, d.replica = (
            running.enter_context(
                running.enter_context(Server("--data-dir", folder, *flags)).client()
            )
            for flags in ((), ("--read-only", "--follow"))
        )
        d.writer.put("x", d.x, persistent=True)
        yield


def until_the_replica_shows_it(ops, d):
    """It starts just after a poll, which is the worst time."""
    stored = d.writer.append("x", d.x[:100])
    while stored not in d.replica.list_tensors():
        time.sleep(0.005)
    return d.replica.get("x", indices=[stored.shape[0] - 1])


WORKLOADS = [
    workload("durable put, 128 MiB", putting, "own"),
    workload(
        "loading at start-up, 128 MiB from the page cache", loading, "embedded", NumPy=numpy_load
    ),
    Workload(
        name="an append, until a following replica shows it",
        section=SECTION,
        data=lambda scale: {"x": gaussian(1 << 14, 512)},
        on="own",
        prepare=following,
        ours=until_the_replica_shows_it,
        target_seconds=1,
        reference=lambda d: d.x[99:100],
        error=absolute,
        tolerance=0,
    ),
]
