"""The blocking client."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

from tensorwire.arguments import Device, Fields
from tensorwire.call import Call, Result
from tensorwire.methods.client import ClientMethods
from tensorwire.methods.collections import Collection
from tensorwire.methods.kinds import R
from tensorwire.methods.pipeline import Pipeline
from tensorwire.options import Progress
from tensorwire.signatures import call_of

if TYPE_CHECKING:
    from tensorwire.channels import TLS


class Transport(Protocol):
    """Has calls made: by a server, or by an engine in this process."""

    def run(
        self, call: Call, timeout: float | None, progress: Progress | None = None
    ) -> Result: ...

    def close(self) -> None: ...

    def arguments_to_pickle(self) -> dict[str, Any]:
        """Those that make another client like this one."""


class Client(ClientMethods[Collection]):
    """A connection to a Tensorwire server, which threads may share.

    ``address`` is ``host:port`` or ``unix:path``. A ``dns:///host:port`` name or a list spreads
    calls over replicas. The token is given as text, or is read from the file ``token_file`` or the
    variable ``token_env``. ``tls`` is True for the system's roots, or a `TLS`; only False lets a
    token leave this machine in the clear. ``timeout`` is a call's default deadline, in seconds.

    It connects again after a fork, and can be pickled unless it was given a token or key itself.
    """

    _collection = Collection
    # Arrays on this device need no copy.
    _device: Device | None = None

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        token_env: str | None = None,
        tls: "TLS | bool | None" = None,
        timeout: float | None = None,
    ) -> None:
        # Here, so that an embedded client does without gRPC.
        from tensorwire.target import Target
        from tensorwire.transports.blocking import BlockingRemote

        target = Target(address, token, token_file, token_env, tls)
        self._transport: Transport = BlockingRemote(target, timeout)

    def pipeline(self) -> Pipeline:
        """An empty pipeline: several ops and writes, run as one call."""
        return Pipeline(self._transport.run, self._device)

    def close(self) -> None:
        """Closes the connection, and cancels the calls in flight."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _perform(
        self,
        op: str,
        fields: Fields,
        answer: Callable[..., R],
        timeout: float | None,
        progress: Progress | None = None,
    ) -> R:
        call = call_of(op, fields, self._device)
        return answer(**self._transport.run(call, timeout, progress)[0])
