"""`local`: a server in a child process, for this process alone."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from tensorwire.errors import InvalidArgumentError, UnavailableError

if TYPE_CHECKING:
    from tensorwire.local_client import LocalClient

# What the child prints once it serves.
READY = "tensorwire-server: ready"
# Variables meant for a public server, which would open a port or lock this client out.
_NOT_INHERITED = ("LISTEN", "HEALTH_LISTEN", "METRICS_LISTEN", "TOKEN", "TLS_")


def local(**settings: object) -> "LocalClient":
    """Starts a private server and gives its client.

    Settings are the flags of ``tensorwire-server``, as in ``local(memory_limit="2GiB")``. The
    server listens on a socket that only this user can reach, and never outlives this process.
    """
    for name in settings:
        if name == "listen" or name.startswith(("token", "tls_")):
            raise InvalidArgumentError(f"local: {name} is no setting of a private server")
    folder = Path(tempfile.mkdtemp(prefix="tensorwire-"))
    address = f"unix:{folder / 'socket'}"
    hidden = tuple(f"TENSORWIRE_{name}" for name in _NOT_INHERITED)
    environment = {"TENSORWIRE_LOG_LEVEL": "warning"} | {
        name: value for name, value in os.environ.items() if not name.startswith(hidden)
    }
    server = subprocess.Popen(
        [
            *(sys.executable, "-P", "-m", "tensorwire_server", f"--listen={address}"),
            *(f"--parent={os.getpid()}", *flags(settings)),
        ],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        # Ctrl-C in a terminal or a notebook interrupts a call, and must not end the server.
        start_new_session=True,
    )
    stop = functools.partial(_stop, server, folder, os.getpid())
    try:
        from tensorwire.local_client import LocalClient

        _await_ready(server)
        return LocalClient(address, server, stop)
    except BaseException:
        stop()
        raise


def flags(settings: dict[str, object]) -> Iterable[str]:
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, bytes | os.PathLike):
            yield f"--{flag}={os.fsdecode(value)}"
        elif value is not None:
            yield f"--{flag}={value}"


def _await_ready(server: "subprocess.Popen[str]") -> None:
    """Waits for the ready line. What comes before it is the error, if it never comes."""
    assert server.stdout is not None
    output = server.stdout
    said = []
    for line in output:
        if line.rstrip() == READY:
            break
        said.append(line)
    else:
        output.close()
        kind = InvalidArgumentError if server.wait() == 2 else UnavailableError
        cause = said[-1].strip().removeprefix("Error: ") if said else f"status {server.returncode}"
        raise kind(f"local: the server did not start: {cause}")

    def relay() -> None:
        with output:
            for line in itertools.chain(said, output):
                print(line, end="", file=sys.stderr)

    threading.Thread(target=relay, name="tensorwire-log", daemon=True).start()


def _stop(server: "subprocess.Popen[str]", folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked child is exiting, and the server is its parent's.
        return
    # No call is left to drain, and every acknowledged write is already on disk.
    server.kill()
    server.wait()
    shutil.rmtree(folder, ignore_errors=True)
