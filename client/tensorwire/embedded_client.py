"""`embedded`: the engine in this process, behind the client's methods."""

from tensorwire.arguments import Device
from tensorwire.client import Client, Transport
from tensorwire.errors import InvalidArgumentError
from tensorwire.private_server import flags

# The beginnings of the server's settings that are about addresses, security and metrics.
_ONLY_FOR_SERVERS = ("listen", "health_listen", "metrics_listen", "token", "tls_", "allow_anon")


class EmbeddedClient(Client):
    """A `Client` whose calls run on the threads that make them."""

    def __init__(self, transport: Transport, device: Device | None = None) -> None:
        self._transport, self._device = transport, device

    def close(self) -> None:
        """Cancels the open calls, ends the threads, and gives back the memory and the folder."""
        super().close()


def embedded(**settings: object) -> Client:
    """Opens an engine in this process, with no socket and no copy on the way in.

    Settings are those of `local`, as in ``embedded(data_dir="vectors", memory_limit="2GiB")``.
    The memory limit is half the machine's by default.
    """
    from tensorwire_server.embedding import Embedded  # The client's only import of the server.

    for name in settings:
        if name.startswith(_ONLY_FOR_SERVERS):
            raise InvalidArgumentError(f"embedded: {name} is no setting of an embedded client")
    transport = Embedded(list(flags(settings)))
    return EmbeddedClient(transport, transport.device)
