"""The client of a private server."""

import subprocess
import weakref
from collections.abc import Callable

from tensorwire.client import Client


class LocalClient(Client):
    """A `Client` whose server, process ``pid`` at ``address``, ends when it is closed."""

    def __init__(
        self, address: str, server: "subprocess.Popen[str]", stop: Callable[[], None]
    ) -> None:
        self._stop = weakref.finalize(self, stop)
        super().__init__(address)
        self.address = address
        self.pid = server.pid
        self._server = server

    @property
    def running(self) -> bool:
        """Whether the server's process is still there."""
        return self._server.poll() is None

    def close(self) -> None:
        super().close()
        self._stop()
