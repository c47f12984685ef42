"""The real server with mock back ends: ``python -m tests.support.rigged``.

``RIG_CUDA`` picks the cuda back end. Files in the folder ``RIG_FOLDER`` steer the numpy one:
``hold`` pauses every pass, ``hold-N`` the Nth, and ``broken`` and ``faulty`` make them fail. It
adds a byte to ``passes`` for each, and to ``waits`` for each call that is in line for one. The
emulated GPU lists its downloads' bytes in ``downloads``, a line for each wait.
"""

import itertools
import os
import time
from contextlib import contextmanager
from pathlib import Path

from tensorwire_server.core.backend import Backend, BackendBrokenError
from tensorwire_server.engine.selection import CANDIDATES
from tensorwire_server.engine.sharing import SharedPasses
from tensorwire_server.main import main

SELF_CHECKS = 2


class Steered(Backend):
    _runs = itertools.count()

    @contextmanager
    def running(self):
        folder = Path(os.environ["RIG_FOLDER"])
        if next(self._runs) >= SELF_CHECKS:
            with (folder / "passes").open("ab", buffering=0) as passes:
                passes.write(b".")
                holds = [folder / "hold", folder / f"hold-{passes.tell()}"]
            while any(hold.exists() for hold in holds):
                time.sleep(0.01)
            if (folder / "broken").exists():
                raise BackendBrokenError("an illegal access")
            if (folder / "faulty").exists():
                raise RuntimeError("a private detail\nerror: a forged line")
        yield


class Wrong(Backend):
    device_memory = 1 << 30

    def to_host(self, array):
        return array + 0.01


def cuda(threads):
    if os.environ["RIG_CUDA"] == "wrong":
        return Wrong("numpy", threads)
    from tests.backends.cuda.backends import cuda_backend

    backend = cuda_backend("emulated")
    to_host = backend.to_host

    def counted(arrays):
        with (Path(os.environ["RIG_FOLDER"]) / "downloads").open("a") as downloads:
            downloads.write("".join(f"{array.nbytes} " for array in arrays) + "\n" * bool(arrays))
        return [to_host(array) for array in arrays]

    backend.all_to_host, backend.to_host = counted, lambda array: counted([array])[0]
    return backend


def noting(wait):
    def noted(*arguments):
        with (Path(os.environ["RIG_FOLDER"]) / "waits").open("ab") as waits:
            waits.write(b".")
        wait(*arguments)

    return noted


if __name__ == "__main__":
    SharedPasses._wait = noting(SharedPasses._wait)
    CANDIDATES["numpy"] = (lambda threads: Steered("numpy", threads), CANDIDATES["numpy"][1])
    CANDIDATES["cuda"] = (cuda, CANDIDATES["cuda"][1])
    main()
