"""The client of a private server."""

import os
import subprocess
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tensorwire.transports.blocking  # noqa: F401  # `local` has gRPC load while the server starts.
from tensorwire.client import Client


class LocalClient(Client):
    """A `Client` whose server, process ``pid`` at ``address``, ends when it is closed.

    Other processes may use the server, by a fork or a pickle, but only this one ends it.
    """

    def __init__(
        self, address: str, server: "subprocess.Popen[str]", stop: Callable[[], None]
    ) -> None:
        super().__init__(address)
        # A pipeline holds only the transport, and may outlast its client.
        self._stop = weakref.finalize(self._transport, stop)
        self.address = address
        self.pid = server.pid
        self._server = server
        self._owner = os.getpid()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Client, (self.address,)

    @property
    def running(self) -> bool:
        """Whether the server's process is still there."""
        if os.getpid() == self._owner:
            return self._server.poll() is None
        with suppress(ProcessLookupError):  # Only a process's parent can poll it.
            os.kill(self.pid, 0)
            return True
        return False

    def close(self) -> None:
        super().close()
        self._stop()
