"""Real ``tensorwire-server`` processes on loopback."""

import os
import queue
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import psutil

import tensorwire

START_SECONDS = 120


def clean_environment(**variables):
    """This process's environment without the settings of whoever runs the tests."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("TENSORWIRE_")}
    return kept | variables


def server_command(*flags, module="tensorwire_server"):
    return [sys.executable, "-m", module, *map(str, flags)]


class Server:
    """A context manager that ends the process, and gives its log as ``log``.

    The default back end is ``numpy``, which starts fastest.
    """

    module = "tensorwire_server"

    def __init__(self, *flags, listen="127.0.0.1:0", backend="numpy", env=None, **popen):
        self.process = subprocess.Popen(
            self.command(listen, backend, flags),
            env=clean_environment(**(env or {})),
            stderr=subprocess.PIPE,
            text=True,
            **popen,
        )
        self.lines = []
        self._addresses = queue.Queue()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        try:
            self.address = self._addresses.get(timeout=START_SECONDS)
            assert self.address, f"the server did not start:\n{self.log}"
        except BaseException:
            self.kill()
            raise

    def command(self, listen, backend, flags):
        return server_command("--listen", listen, "--backend", backend, *flags, module=self.module)

    def _read_log(self):
        with self.process.stderr as stream:
            for line in stream:
                self.lines.append(line)
                if match := re.search(r"serving on (\S+)", line):
                    self._addresses.put(match[1])
        self._addresses.put(None)

    @property
    def log(self):
        return "".join(self.lines)

    def client(self, **options):
        return tensorwire.Client(self.address, **options)

    def channel(self):
        """For the generated stubs."""
        return grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])

    def resident_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def peak_resident_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def eventually(condition, seconds=30):
    """Waits for ``condition()`` to be true. The limit is against hanging, and times nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
