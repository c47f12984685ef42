"""The client of a private server."""

import weakref
from collections.abc import Callable

from tensorwire.client import Client


class LocalClient(Client):
    """A `Client` whose server, process ``pid`` at ``address``, ends when it is closed."""

    def __init__(self, address: str, pid: int, stop: Callable[[], None]) -> None:
        self._stop = weakref.finalize(self, stop)
        super().__init__(address)
        self.address = address
        self.pid = pid

    def close(self) -> None:
        super().close()
        self._stop()
