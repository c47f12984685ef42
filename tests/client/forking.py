"""Programs that take a client to other processes: ``python -m tests.client.forking NAME ADDRESS``.

They run apart from pytest, whose process has servers and connections of other tests.
"""

import asyncio
import functools
import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import tensorwire

# Large enough to go as a stream.
LARGE = np.arange(400_000, dtype=np.float32)


def connect(address, kind="Client"):
    return getattr(tensorwire, kind)(address, token_env="TEST_TOKEN", timeout=60)


def points(client):
    collection = client.create_collection(f"points-{os.getpid()}", 1)
    collection.upsert(np.arange(20), np.arange(20.0)[:, None])
    return collection


def nearest(collection, x):
    return int(collection.search([x + 0.25], k=1).ids[0])


def work(client):
    name = f"t{os.getpid()}"
    for n in range(3):
        client.put(name, [n])  # A write is never retried, so it shows a connection that breaks.
        assert client.get(name) == n
    assert client.max_abs(LARGE) == LARGE[-1]


async def work_async(client):
    async with client:
        assert await client.max_abs(LARGE) == LARGE[-1]
        with pytest.raises(tensorwire.NotFoundError):
            await client.max_abs("missing")


@contextmanager
def children(task, count=1):
    """Each runs ``task`` and then exits in the usual way, with its finalizers."""
    pids = []
    for _ in range(count):
        if not (pid := os.fork()):
            signal.alarm(60)
            task()
            sys.exit()
        pids.append(pid)
    yield
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * count


def pool(address, method):
    collection = points(connect(address))
    with multiprocessing.get_context(method).Pool(2) as workers:
        assert workers.map(functools.partial(nearest, collection), range(20)) == list(range(20))
    assert nearest(collection, 3) == 3


def pre_forking(address, rounds=3):
    """The parent goes on calling beside its workers, replaces them, and has grandchildren."""

    def serve():
        work(client)
        with children(lambda: work(client)):
            work(client)

    for client in (connect(address), connect(f"dns:///{address}")):
        for _ in range(int(rounds)):
            work(client)
            with children(serve, 2):
                work(client)


def pre_forking_with_asyncio(address):
    gc.disable()  # What is left of a closed client must not matter, however long it lies there.
    asyncio.run(work_async(connect(address, "AsyncClient")))
    unused = connect(address, "AsyncClient")
    with children(lambda: asyncio.run(work_async(unused)), 2):
        asyncio.run(work_async(pickle.loads(pickle.dumps(unused))))


def refused(address, client, cause):
    for each in (client, connect(address)):
        with pytest.raises(tensorwire.FailedPreconditionError, match=f'info: {cause}.*"spawn"'):
            each.info()
    os._exit(0)


def in_flight(address, hooks):
    if hooks == "no-hooks":  # As under a server that forks in C.
        with mock.patch("os.register_at_fork") as register:
            importlib.import_module("tensorwire.forks")
        register.assert_called_once()
    client, begun, forked = connect(address), threading.Event(), threading.Event()

    def pause(done, total):
        if done:  # The first report comes before the call starts.
            begun.set()
            forked.wait()

    upload = threading.Thread(target=lambda: client.put("held", LARGE, progress=pause))
    upload.start()
    begun.wait()
    try:
        with children(lambda: refused(address, client, "a call was in flight")):
            pass
    finally:
        forked.set()
    upload.join()
    np.testing.assert_array_equal(client.get("held"), LARGE)


def connected_with_asyncio(address):
    async def main():
        client = connect(address, "AsyncClient")
        await client.info()
        with children(lambda: refused(address, connect(address), "an AsyncClient was connected")):
            pass
        await work_async(client)

    asyncio.run(main())


def private_server(address):
    def use_and_close():
        work(client)
        assert client.running
        client.close()

    client = tensorwire.local(backend="numpy")
    work(client)
    for task in (use_and_close, lambda: work(client)):
        with children(task):
            pass
    with pickle.loads(pickle.dumps(client)) as twin:
        work(twin)
    assert client.running
    work(client)


class Neighbours:
    def __init__(self, collection):
        self.collection = collection

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return nearest(self.collection, index)


def data_loader(address, method):
    from torch.utils.data import DataLoader

    rows = Neighbours(points(connect(address)))
    loader = DataLoader(rows, batch_size=5, num_workers=2, multiprocessing_context=method)
    for _ in range(2):  # Each epoch starts its workers anew.
        assert [n for batch in loader for n in batch.tolist()] == list(range(20))
        assert rows[7] == 7


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
