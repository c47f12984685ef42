"""How a client reaches its servers: addresses, credentials and gRPC's channel options."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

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
_LOOPBACK = ("localhost:", "127.", "[::1]:")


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


def open_channel(
    api: Any, address: str, secure: grpc.ChannelCredentials | None, *, replicated: bool = False
) -> Any:
    """``api`` is ``grpc`` or ``grpc.aio``. A replica gets calls only while it is healthy."""
    options: dict[str, Any] = dict(_OPTIONS)
    if replicated or address.startswith("dns:"):
        options["grpc.service_config"] = _AMONG_HEALTHY_REPLICAS
    if address.removeprefix("dns:///").startswith(_LOOPBACK):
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


def authorization(token: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata that carries ``token``, less the newline that it had in its file."""
    if not isinstance(token, str | None):
        raise InvalidArgumentError(f"token must be text, got {type(token).__name__}")
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("token must be printable ASCII")
    return (("authorization", f"Bearer {token}"),) if token else ()
