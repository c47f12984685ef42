"""What the data folder's checksums cost, beside the same code with none, and beside NumPy."""

import functools
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from tests.benchmarks.data import gaussian
from tests.benchmarks.workload import Workload, absolute

SECTION = "The data folder"
UNSUMMED = "no checksums"
STRIDE = 4099
# Checksums may take 15% of the time.
TARGET = 0.85


@contextmanager
def serving(summed):
    from tests.support.servers import Server

    module = "tensorwire_server" if summed else "tests.benchmarks.unsummed"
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
    from tensorwire_server.core import mappings
    from tensorwire_server.core.spec import Spec
    from tensorwire_server.store.disk.changes import Replace
    from tensorwire_server.store.disk.folder import Folder
    from tensorwire_server.store.disk.replica import Replica
    from tests.benchmarks import unsummed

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


def workload(name, timed, **peers):
    def prepare(ops, d):
        with timed(d, summed=True) as d.call:
            yield

    def unsummed(d):
        with timed(d, summed=False) as call:
            yield call

    return Workload(
        name=name,
        section=SECTION,
        data=lambda scale: {"x": gaussian(1 << 17, 512)},
        prepare=prepare,
        ours=lambda ops, d: d.call(),
        peers={UNSUMMED: unsummed, **peers},
        target=TARGET,
        against=UNSUMMED,
        reference=lambda d: d.x[::STRIDE],
        sample=lambda result, d: (result() if callable(result) else result)[::STRIDE],
        error=absolute,
        tolerance=0,
    )


WORKLOADS = [
    workload("durable put, 256 MiB", putting),
    workload("loading at start-up, 256 MiB from the page cache", loading, NumPy=numpy_load),
]
