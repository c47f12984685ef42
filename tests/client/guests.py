"""Programs that embed an engine. Each needs a process of its own, as `test_guest` gives it."""

import ctypes
import gc
import logging
import os
import random
import signal
import sys
import threading
import time
import timeit

import numpy as np
import pytest

import tensorwire

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
# A search among them has billions of powers to take.
MANY = np.random.default_rng(0).integers(-99, 99, (36_000, 100), np.int8)


def maps_large_blocks():
    """glibc does so by default, and a server tells it not to."""

    class Info(ctypes.Structure):
        _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "mapped", *"efghij")]

    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype, libc.malloc.restype = Info, ctypes.c_void_p
    before = libc.mallinfo2().mapped
    libc.malloc(30 << 20)  # Never freed, which would make glibc raise its own threshold.
    return libc.mallinfo2().mapped > before


def manners(folder):
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)  # The test's own process has it.
    environment = dict(os.environ)
    with tensorwire.embedded(backend="numba") as client:
        client.matmul(TABLE, TABLE.T)
        client.create_collection("docs", 1).upsert([1], [[0]])
    assert dict(os.environ) == environment, "one of the libraries that it imports changed it"

    import numba
    import pyarrow as pa
    from numba.core import event
    from threadpoolctl import threadpool_info, threadpool_limits

    def settings():
        root = logging.getLogger()
        return {
            "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
            "allocator": maps_large_blocks(),
            "signals": [signal.getsignal(each) for each in sorted(signal.valid_signals())],
            "logging": (root.level, root.handlers[:], logging.getLogger("tensorwire_server").level),
            "environment": dict(os.environ),
            "switch interval": sys.getswitchinterval(),
            "Arrow's pool": pa.default_memory_pool().backend_name,
            "Numba's settings": {n: v for n, v in vars(numba.config).items() if n.isupper()},
            "Numba's listeners": {
                kind: some[:] for kind, some in event._registered.items() if some
            },
            "BLAS": threadpool_info()[0]["num_threads"],
            "NumPy's errors": np.geterr(),
        }

    threadpool_limits(2, "blas")
    before, intervals = settings(), []
    assert before["allocator"]
    sys.setswitchinterval = intervals.append
    with tensorwire.embedded(backend="numba", data_dir=folder, log_level="debug") as client:
        client.matmul(TABLE, TABLE.T)
        client.cos_sim(TABLE, TABLE)
        docs = client.create_collection("docs", 3)
        docs.upsert(range(4), TABLE, fields={"n": range(4)})
        assert docs.search(TABLE[0], 1, where={"n": 2}).ids == 2
        assert client.info().backend == "numba"
        assert settings() == before
    assert (settings(), intervals) == (before, [])
    assert not {"grpc", "google.protobuf"} & sys.modules.keys()


def interrupts(folder):
    """Ctrl-C at random moments of reads, row updates, commits and pipelines."""
    client, rng = tensorwire.embedded(data_dir=folder, threads=2), random.Random(0)
    client.put("t", np.zeros((2, 3)), persistent=False)

    def work():
        p = client.pipeline()
        p.add_to_rows("t", [0], p.reduce(TABLE[:1, :2], "sum"))
        p.add_to_rows("t", [1], -1)
        p.run()
        client.knn(TABLE, "t", 1)
        client.put("log", TABLE, persistent=rng.random() < 0.1)
        client.append("log", TABLE)
        client.delete("log")

    work()
    seconds = min(timeit.repeat(work, number=1, repeat=5))
    # The alarm's own handler runs at whatever line the main thread has reached.
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    for _ in range(400):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2 * seconds))
            while True:
                work()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        client.knn(MANY, MANY, 1, p=1.7)

    first, second = client.get("t")
    assert first[0] > 6
    assert (first == -second).all()
    client.set_rows("t", [0], 7, timeout=30)
    assert client.get("t")[0].tolist() == [7] * 3
    client.delete("t")
    client.delete("log")
    assert client.info().memory_used == 0


def own_handlers(folder):
    """A second Ctrl-C does not wait, a program's own handler stays, and one may close it."""
    client, seen = tensorwire.embedded(), []

    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)
        seen.append(signal.getsignal(signal.SIGINT))

    signal.signal(signal.SIGALRM, interrupt)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        client.knn(MANY, MANY, 1, p=1.7)
    assert seen == [signal.default_int_handler]

    client = tensorwire.embedded(data_dir=folder)
    signal.signal(signal.SIGINT, own := lambda *_: client.close())
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(tensorwire.FailedPreconditionError, match="closed"):
        client.knn(MANY, MANY, 1, p=1.7)
    assert seen[1:] == [own]
    tensorwire.embedded(data_dir=folder).close()


def forks(folder):
    """The parent ends without closing, and its child then writes to the folder."""
    client = tensorwire.embedded(data_dir=folder)
    client.put("t", TABLE)
    parent, (told, tell) = os.getpid(), os.pipe()
    if os.fork():
        os.close(tell)
        assert os.read(told, 1) == b"."
        client.append("t", TABLE)
        os._exit(0)
    with pytest.raises(tensorwire.FailedPreconditionError, match=r"fork.*embedded\(\) again"):
        client.get("t")
    client.close()
    with pytest.raises(tensorwire.UnavailableError, match="another server writes"):
        tensorwire.embedded(data_dir=folder)
    os.write(tell, b".")
    while os.getppid() == parent:
        time.sleep(0.01)
    with tensorwire.embedded(data_dir=folder) as own:
        assert own.append("t", TABLE).shape == (12, 3)


def outlives_the_main_thread(folder):
    """Python's thread pools take no work once the main thread has ended."""
    client = tensorwire.embedded(threads=2, memory_limit="64MiB")

    def work():
        threading.main_thread().join()
        x = np.ones((1000, 400))
        print(client.matmul(client.put("x", x), x.T).min(), end=" ")

    threading.Thread(target=work).start()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    globals()[sys.argv[1]](sys.argv[2])
    print("done", end=" ", flush=True)
