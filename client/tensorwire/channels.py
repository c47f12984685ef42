"""How a client reaches its servers: addresses, credentials and gRPC's channel options."""

import ipaddress
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import grpc

from tensorwire.errors import InvalidArgumentError
from tensorwire.paths import user_address, user_path

# The path of a PEM file, or its contents as bytes.
Pem: TypeAlias = str | os.PathLike[str] | bytes

_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    # Find a restarted server within a second, and give up on a silent address after three.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 3000,
    # Notice a server that vanishes during a long call. The server allows pings this often.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.http2.max_pings_without_data": 0,
    # The client retries by itself, whatever the size; gRPC would buffer uploads to do the same.
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,
}
_AMONG_HEALTHY_REPLICAS = json.dumps(
    {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}
)
# One host, perhaps with a port. A name that is looked up at a name server of its own is not one.
_HOST = re.compile(r"(?:dns:(?:///)?|ipv[46]:)?(?:\[(?P<ipv6>[^]]+)\]|(?P<host>[^:]+))(?::\d+)?")


@dataclass(frozen=True)
class TLS:
    """The authority to trust (by default the system's), and the client's own certificate and key.

    Each is the path of a PEM file, or its contents as bytes.
    """

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS: cert and key must be given together, got only one")

    def with_absolute_paths(self) -> Self:
        paths = {name: pem for name, pem in vars(self).items() if not isinstance(pem, bytes | None)}
        return replace(self, **{name: user_path(pem).absolute() for name, pem in paths.items()})

    def __getstate__(self) -> dict[str, Pem | None]:
        pems = self.ca, self.cert  # One file may hold both a certificate and its key.
        if isinstance(self.key, bytes) or any(
            isinstance(pem, bytes) and b"PRIVATE KEY" in pem for pem in pems
        ):
            raise TypeError(
                "cannot pickle a TLS key that was given as bytes, since the pickle would hold the "
                "secret; give key= the path of its file instead"
            )
        return vars(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def addresses(given: Any) -> list[str]:
    """The addresses in a client's first argument."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    found = list(given) if several else [given]
    if not found or not all(isinstance(each, str) and _is_address(each) for each in found):
        raise InvalidArgumentError(
            "address must be text such as 'localhost:50051' or 'unix:PATH', or a list of such, "
            f"got {given!r:.200}"
        )
    return found


def _is_address(text: str) -> bool:
    """gRPC would look up a bare port or a URL as the name of a host."""
    return bool(text) and not text.isdigit() and not text.startswith(("http://", "https://"))


def is_local(address: str) -> bool:
    """Whether its text alone shows that it is a Unix socket or on loopback."""
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    if not (match := _HOST.fullmatch(address)):
        return False
    host = match["ipv6"] or match["host"]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def open_channel(
    api: Any, address: str, secure: grpc.ChannelCredentials | None, *, replicated: bool = False
) -> Any:
    """``api`` is ``grpc`` or ``grpc.aio``. A replica gets calls only while it is healthy."""
    options: dict[str, Any] = dict(_OPTIONS)
    if replicated or address.startswith("dns:"):
        options["grpc.service_config"] = _AMONG_HEALTHY_REPLICAS
    if is_local(address):
        options["grpc.enable_http_proxy"] = 0
    if secure is None:
        return api.insecure_channel(user_address(address), list(options.items()))
    return api.secure_channel(user_address(address), secure, list(options.items()))


def credentials(tls: TLS | bool | None) -> grpc.ChannelCredentials | None:
    if not isinstance(tls, TLS | bool | None):
        raise InvalidArgumentError(
            f"tls must be True or a tensorwire.TLS, such as TLS(ca=PATH), got {type(tls).__name__}"
        )
    if not tls:
        return None
    tls = tls if isinstance(tls, TLS) else TLS()
    return grpc.ssl_channel_credentials(*(_read(tls, name) for name in ("ca", "key", "cert")))


def _read(tls: TLS, name: str) -> bytes | None:
    pem: Pem | None = getattr(tls, name)
    if pem is None:
        return None
    if not isinstance(pem, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"TLS: {name} must be a path or bytes, got {type(pem).__name__}")
    if isinstance(pem, str) and "-----BEGIN " in pem:  # The error of opening it would show a key.
        raise InvalidArgumentError(f"TLS: {name} must be a path or bytes, got PEM text; encode it")
    data = pem if isinstance(pem, bytes) else user_path(pem).read_bytes()
    origin = "its bytes" if isinstance(pem, bytes) else pem
    if b"-----BEGIN " not in data:  # gRPC would only fail to connect.
        raise InvalidArgumentError(f"TLS: {name} must be PEM, and there is none in {origin}")
    return data
