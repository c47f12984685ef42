"""Runs ``dask ...``, ``records ADDRESS`` or else the server, with nothing aimed beyond 127.0.0.1.

A worker with ``WORKER_FOLDER`` makes the file ``busy`` there when it computes, waits while
there is a file ``hold``, and loses its device if there is ``broken``.
Its cuda back end is the emulator.
"""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

HOST = "127.0.0.1"


def refuse_other_hosts(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = arguments[1]
        if isinstance(address, tuple) and address[0] != HOST:
            print(f"beyond loopback: {event} {address}", file=sys.stderr, flush=True)
            os._exit(70)


def keep_to_loopback():
    sys.addaudithook(refuse_other_hosts)
    import distributed.utils

    # Dask finds its own address by looking up the route to a public one.
    distributed.utils._get_ip = lambda *arguments, **options: HOST


def steer(folder):
    from tensorwire_server.core.backend import Backend, BackendBrokenError
    from tensorwire_server.engine.selection import CANDIDATES

    class Steered(Backend):
        @contextmanager
        def running(self):
            (folder / "busy").touch()
            while (folder / "hold").exists():
                time.sleep(0.01)
            if (folder / "broken").exists():
                raise BackendBrokenError("an illegal access")
            yield

    def emulated(threads):
        from tests.backends.cuda.backends import cuda_backend

        return cuda_backend("emulated")

    CANDIDATES["numpy"] = (lambda threads: Steered("numpy", threads), "")
    CANDIDATES["cuda"] = (emulated, "")


def print_records():
    def count(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        return len(spans) + sum(len(span.groups) for span in spans)

    import distributed

    with distributed.Client(sys.argv[2]) as client:
        print(client.run_on_scheduler(count))


if __name__ == "__main__":
    keep_to_loopback()
    if folder := os.environ.get("WORKER_FOLDER"):
        steer(Path(folder))
    if sys.argv[1] == "dask":
        del sys.argv[1]
        from dask.__main__ import main
    elif sys.argv[1] == "records":
        main = print_records
    else:
        from tensorwire_server.main import main
    main()
