"""The addresses that the server listens on."""

import ipaddress
import socket
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

import grpc

from tensorwire.paths import user_address
from tensorwire_server.settings import StartupError


@dataclass(frozen=True)
class Address:
    """A host and a port, or with no port the path of a Unix socket."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, flag: str, text: str, *, allow_unix: bool = True) -> Self:
        if allow_unix and text.startswith("unix:"):
            return cls(user_address(text).removeprefix("unix:").removeprefix("//"), None)
        try:
            parts = urlsplit(f"//{text}")
            if parts.hostname and parts.port is not None and parts.netloc == text:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        forms = "host:port or unix:path" if allow_unix else "host:port"
        raise StartupError(f"{flag} must be {forms}, got {text!r}")

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it. Any name but localhost may not be."""
        try:
            return self.port is None or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def bind(
        self, server: grpc.Server, credentials: grpc.ServerCredentials | None = None
    ) -> "Address":
        """Gives the address with the port that was picked for a 0."""
        try:
            if self.port is None:
                self._check_socket_is_free()
            if credentials is None:
                port = server.add_insecure_port(str(self))
            else:
                port = server.add_secure_port(str(self), credentials)
        except (OSError, RuntimeError):
            raise StartupError(
                f"cannot listen on {self}: it is in use, or not an address of this machine"
            ) from None
        return self if self.port is None else Address(self.host, port)

    def _check_socket_is_free(self) -> None:
        """gRPC would unlink a live server's socket."""
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(self.host) == 0:
                raise OSError
