"""How a client reaches its servers: addresses, credentials and gRPC's channel options."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from tensorwire.errors import InvalidArgumentError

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


def open_channels(api: Any, addresses: Sequence[str], tls: TLS | bool | None) -> list[Any]:
    """A channel to each address. ``api`` is ``grpc`` or ``grpc.aio``."""
    if not isinstance(tls, TLS | bool | None):
        raise InvalidArgumentError(
            f"tls must be True or a tensorwire.TLS, such as TLS(ca=PATH), got {type(tls).__name__}"
        )
    channels = []
    for address in addresses:
        options: dict[str, Any] = dict(_OPTIONS)
        if len(addresses) > 1 or address.startswith("dns:"):
            options["grpc.service_config"] = _AMONG_HEALTHY_REPLICAS
        if address.removeprefix("dns:///").startswith(_LOOPBACK):
            options["grpc.enable_http_proxy"] = 0
        if tls:
            channels.append(api.secure_channel(address, _credentials(tls), list(options.items())))
        else:
            channels.append(api.insecure_channel(address, list(options.items())))
    return channels


def _credentials(tls: TLS | bool) -> grpc.ChannelCredentials:
    tls = tls if isinstance(tls, TLS) else TLS()
    return grpc.ssl_channel_credentials(*(_read(tls, name) for name in ("ca", "key", "cert")))


def _read(tls: TLS, name: str) -> bytes | None:
    pem: Pem | None = getattr(tls, name)
    if pem is None:
        return None
    data, origin = (pem, "its bytes") if isinstance(pem, bytes) else (Path(pem).read_bytes(), pem)
    if b"-----BEGIN " not in data:  # gRPC would only fail to connect.
        raise InvalidArgumentError(f"TLS: {name} must be PEM, and there is none in {origin}")
    return data


def authorization(token: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata that carries ``token``, less the newline that it had in its file."""
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("token must be printable ASCII")
    return (("authorization", f"Bearer {token}"),) if token else ()
