"""Another project's server, on a loopback port, for as long as a row needs it."""

import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

HOST = "127.0.0.1"
START_SECONDS, STOP_SECONDS = 60, 8


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, connect, stop_signal, **popen):
    """Gives what ``connect()`` returns once it no longer raises. It signals only its own child."""
    with tempfile.TemporaryFile("w+") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        server = subprocess.Popen(list(map(str, command)), **streams, **popen)
        try:
            yield _connected(server, connect, log)
        finally:
            server.send_signal(stop_signal)
            with suppress(subprocess.TimeoutExpired):
                server.wait(STOP_SECONDS)
            server.kill()
            server.wait()


def _connected(server, connect, log):
    give_up = time.monotonic() + START_SECONDS
    while True:
        try:
            return connect()
        except Exception as error:
            if server.poll() is not None or time.monotonic() > give_up:
                log.seek(0)
                raise RuntimeError(f"the server did not start: {log.read()[-500:]}") from error
            time.sleep(0.1)
