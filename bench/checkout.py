"""Times our own calls as another checkout makes them, with that checkout's rows and modules.

This file is also the program that serves them. It then runs with the other checkout on its path, so
it imports the project only inside `_serve`, and only names that release 0.1.0 has.
"""

import importlib
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from types import SimpleNamespace


def package_of(folder):
    """The name of a checkout's benchmark. Up to release 0.2.0 it was among the tests."""
    places = ("bench", "tests/benchmarks")
    found = (place for place in places if (folder / place / "workload.py").exists())
    return next(found, "").replace("/", ".")


class Checkout:
    """One process for the whole run, from which each row's contender is forked."""

    def __init__(self, folder):
        folder = folder.resolve()
        ours, theirs = socket.socketpair()
        path = os.pathsep.join(str(folder / part) for part in ("client", "server", ""))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno()), package_of(folder)],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": path},
                pass_fds=[theirs.fileno()],
            )
        self._pipe = Connection(ours.detach())
        self.keys = self._pipe.recv()

    @contextmanager
    def contender(self, key):
        """Starts to build the row's contender, and gives an object that stands for its `Forked`."""
        with suppress(ConnectionError):
            self._pipe.send(("start", key))  # No reply, so that both sides are built at once.
        try:
            yield self
        finally:
            with suppress(EOFError, ConnectionError):
                self._ask("stop")

    def wait(self):
        self._ask("wait")

    def call(self, method, *args):
        return self._ask("call", method, *args)

    def close(self):
        self._process.terminate()
        self._process.wait()
        self._pipe.close()

    def _ask(self, *request):
        self._pipe.send(request)
        if isinstance(reply := self._pipe.recv(), Exception):
            raise reply
        return reply


def _serve(pipe, package):
    contenders, process, declarations = (
        importlib.import_module(f"{package}.{name}")
        for name in ("contenders", "process", "workload")
    )
    workloads = {key: workload for key, (_, workload) in declarations.discover().items()}
    pipe.send(set(workloads))

    with ExitStack() as stack:
        while True:
            command, *arguments = pipe.recv()
            if command == "start":
                workload, failure = workloads[arguments[0]], None
                try:
                    d = SimpleNamespace(**workload.data(1))
                    build = partial(contenders.ours, workload, d, workload.on)
                    contender = stack.enter_context(process.Forked(build))
                except Exception as error:
                    failure = RuntimeError(repr(error))
            elif command == "stop":
                pipe.send(stack.close())
            else:
                try:
                    pipe.send(failure or getattr(contender, command)(*arguments))
                except Exception as error:  # Only built-in classes are known on both sides.
                    pipe.send(RuntimeError(str(error)))


if __name__ == "__main__":
    with suppress(EOFError, KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])), sys.argv[2])
